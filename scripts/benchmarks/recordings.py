"""Anomalies in recordings: the share found on UCR, ROC-AUC on SKAB, and time beside STUMPY.

--peers 0 leaves STUMPY out. --steps sets the length of the timed recording.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness

import numpy as np
from scipy.ndimage import uniform_filter1d
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

import cdl_lightning as cdl
from cdl_lightning.jobs.recordings.windows import find_periods

# From a training and a test recording, to a score for each step of the latter.
Scorer = Callable[[Any, Any], Any]


def recordings(data: Path, name: str, joined: bool = False) -> Iterator[tuple[Any, Any, Any]]:
    for path in sorted((data / "series" / name).glob("*.npz")):
        train, test, anomalous = (np.load(path)[key] for key in ("train", "test", "anomalous"))
        if joined:
            anomalous = np.concatenate([np.zeros(len(train)), anomalous])
            train = test = np.concatenate([train, test])
        yield train, test, anomalous


def share_found(scorer: Scorer, data: Path, joined: bool = False) -> float:
    found = [
        np.abs(np.flatnonzero(anomalous) - scorer(train, test).argmax()).min() <= 100
        for train, test, anomalous in recordings(data, "ucr", joined)
    ]
    return 100 * float(np.mean(found))


def mean_auc(scorer: Scorer, data: Path, joined: bool = False) -> float:
    cases = recordings(data, "skab", joined)
    return 100 * float(np.mean([roc_auc_score(y, scorer(train, test)) for train, test, y in cases]))


def ours(novelty: bool, seed: int) -> Scorer:
    detector = cdl.SeriesDetector(novelty=novelty, random_state=seed)
    return lambda train, test: -detector.fit(train).score_samples(test)


def matrix_profile(train: Any, test: Any) -> Any:
    import stumpy

    window, other = (
        find_periods(train[:, 0])[0] or 100,
        None if train is test else train[:, 0].astype(float),
    )
    profile = stumpy.stump(test[:, 0].astype(float), window, other, ignore_trivial=other is None)
    return np.pad(profile[:, 0].astype(float), (window // 2, (window - 1) // 2))


def fifth_neighbour(train: Any, test: Any) -> Any:
    mean, spread = train.mean(0), train.std(0) + 1e-9
    neighbours = NearestNeighbors(n_neighbors=5).fit((train - mean) / spread)
    return uniform_filter1d(neighbours.kneighbors((test - mean) / spread)[0][:, -1], 15)


def main() -> None:
    options = harness.options(__doc__, seeds=3, peers=1, steps=500_000)
    data, seeds = options.data, range(options.seeds)
    table = harness.Table("", "UCR, share found", "SKAB, ROC-AUC")
    for joined in (False, True):
        scorers = [ours(not joined, seed) for seed in seeds]
        figures = ([f(scorer, data, joined) for scorer in scorers] for f in (share_found, mean_auc))
        table.add(f"`novelty={not joined}`", *(harness.spread(f, len(seeds)) for f in figures))
        if options.peers:
            peers = (
                share_found(matrix_profile, data, joined),
                mean_auc(fifth_neighbour, data, joined),
            )
            table.add("matrix profile; 5th neighbour", *peers)
    if options.steps:
        noise = np.random.default_rng(0).standard_normal(options.steps)
        x = (np.sin(np.arange(options.steps) * 2 * np.pi / 100) + 0.1 * noise)[:, None]
        table = harness.Table(f"{options.steps:,} steps", "seconds")
        table.add("ours", harness.timed(ours(False, 0), x, x)[1])
        if options.peers:
            table.add("STUMPY", harness.timed(matrix_profile, x, x)[1])


if __name__ == "__main__":
    main()
