"""Anomalies in recordings: the share found on UCR, ROC-AUC on SKAB, and time beside STUMPY.

--peers 0 leaves STUMPY out. --steps sets the length of the timed recording.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import harness

import numpy as np
from scipy.ndimage import uniform_filter1d

import cdl_lightning as cdl
from cdl_lightning.jobs.recordings.channels import find_periods

# An anomaly of UCR is found if the highest score is within this many steps of it.
TOLERANCE_STEPS = 100
WINDOW_WITHOUT_PERIOD = 100
NEIGHBOUR_SMOOTHING_STEPS = 15
SINE_PERIOD = 100
SINE_NOISE = 0.1

Scorer = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From a training and a test recording to an anomaly score for each step of the latter."""


class Recording(NamedTuple):
    """A normal stretch and a test stretch, each of shape (steps, channels)."""

    train: np.ndarray
    test: np.ndarray
    is_anomalous: np.ndarray
    """For each step of ``test``."""

    def joined(self) -> Recording:
        """The two stretches as one array, which serves both to train and to test."""
        whole = np.concatenate([self.train, self.test])
        is_anomalous = np.concatenate([np.zeros(len(self.train)), self.is_anomalous])
        return Recording(whole, whole, is_anomalous)


def load_recordings(data_folder: Path, archive: str) -> list[Recording]:
    recordings = []
    for path in sorted((data_folder / "series" / archive).glob("*.npz")):
        with np.load(path) as file:
            recordings.append(Recording(file["train"], file["test"], file["anomalous"]))
    return recordings


def share_found(scorer: Scorer, recordings: list[Recording]) -> float:
    """The percentage of the recordings whose highest score is near an anomalous step."""
    is_found = []
    for train, test, is_anomalous in recordings:
        peak = scorer(train, test).argmax()
        distance = np.abs(np.flatnonzero(is_anomalous) - peak).min()
        is_found.append(distance <= TOLERANCE_STEPS)
    return harness.percent(is_found)


def mean_auc(scorer: Scorer, recordings: list[Recording]) -> float:
    """The ROC-AUC over a recording's steps, averaged over the recordings."""
    return fmean(
        harness.roc_auc(is_anomalous, scorer(train, test))
        for train, test, is_anomalous in recordings
    )


def our_scorer(novelty: bool, seed: int) -> Scorer:
    detector = cdl.SeriesDetector(novelty=novelty, random_state=seed)
    return lambda train, test: -detector.fit(train).score_samples(test)


def window_length(signal: np.ndarray) -> int:
    """The period that our detector finds in a signal, or a fixed length if it finds none."""
    period = find_periods(signal).period
    return period or WINDOW_WITHOUT_PERIOD


def at_window_centres(window_scores: np.ndarray, length: int) -> np.ndarray:
    """A score for each step: that of the window centred on it, or 0 near the ends."""
    return np.pad(window_scores, (length // 2, (length - 1) // 2))


def matrix_profile(train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Each test window's distance to the nearest training window, in the first channel.

    If the two are the same array, a window's matches with itself and its overlaps are ignored.
    """
    import stumpy

    length = window_length(train[:, 0])
    test_signal = test[:, 0].astype(float)
    if train is test:
        profile = stumpy.stump(test_signal, length)
    else:
        profile = stumpy.stump(test_signal, length, train[:, 0].astype(float), ignore_trivial=False)
    distances = profile[:, 0].astype(float)
    return at_window_centres(distances, length)


def fifth_neighbour(train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Each test step's standardised distance to its fifth nearest training step, smoothed."""
    mean = train.mean(axis=0)
    scale = train.std(axis=0) + 1e-9
    distances = harness.fifth_neighbour_distances((train - mean) / scale, (test - mean) / scale)
    return uniform_filter1d(distances, NEIGHBOUR_SMOOTHING_STEPS)


def compare_accuracy(data_folder: Path, n_seeds: int, with_peers: bool) -> None:
    """With ``novelty=True`` each method learns from the normal stretch, and otherwise from all."""
    table = harness.Table("", "UCR, share found", "SKAB, ROC-AUC")
    for novelty in (True, False):
        ucr = load_recordings(data_folder, "ucr")
        skab = load_recordings(data_folder, "skab")
        if not novelty:
            ucr = [recording.joined() for recording in ucr]
            skab = [recording.joined() for recording in skab]

        scorers = [our_scorer(novelty, seed) for seed in range(n_seeds)]
        table.add(
            f"`novelty={novelty}`",
            harness.spread([share_found(scorer, ucr) for scorer in scorers]),
            harness.spread([mean_auc(scorer, skab) for scorer in scorers]),
        )
        if with_peers:
            table.add(
                "matrix profile; 5th neighbour",
                share_found(matrix_profile, ucr),
                mean_auc(fifth_neighbour, skab),
            )


def compare_speed(n_steps: int, with_peers: bool) -> None:
    """Time the fit and the scoring of one noisy sine wave."""
    noise = np.random.default_rng(0).standard_normal(n_steps)
    wave = np.sin(np.arange(n_steps) * 2 * np.pi / SINE_PERIOD) + SINE_NOISE * noise
    x = wave[:, None]

    table = harness.Table(f"{n_steps:,} steps", "seconds")
    table.add("ours", harness.timed(our_scorer(novelty=False, seed=0), x, x).seconds)
    if with_peers:
        table.add("STUMPY", harness.timed(matrix_profile, x, x).seconds)


def main() -> None:
    options = harness.options(__doc__, seeds=3, peers=1, steps=500_000)
    with_peers = bool(options.peers)
    compare_accuracy(options.data, options.seeds, with_peers)
    if options.steps:
        compare_speed(options.steps, with_peers)


if __name__ == "__main__":
    main()
