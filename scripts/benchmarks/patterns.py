"""Planted convolutional atoms: how well and how fast they come back, beside alphacsc and SPORCO.

With --data and --picture, it draws the atoms and events of a real ECG instead.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import harness

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import linear_sum_assignment
from scipy.signal import correlate

import cdl_lightning as cdl

if TYPE_CHECKING:
    from matplotlib.axes import Axes

N_ATOMS = 6
ATOM_LENGTH = 48
N_CHANNELS = 3
STEPS_PER_EVENT = 80
MIN_AMPLITUDE = 1
MAX_AMPLITUDE = 3
NOISE_SIGMA = 0.1
# This is near alphacsc's l1 weight, which is 0.2 of the largest correlation.
SPORCO_L1_WEIGHT = 0.5

ECG_ATOMS = 2
ECG_ATOM_LENGTH = 80
ECG_SHOWN_STEPS = 1200

Method = Callable[[np.ndarray, int], np.ndarray]
"""From (signals, steps, channels) and a seed to atoms of shape (atoms, length, channels)."""


class Problem(NamedTuple):
    x: np.ndarray
    atoms: np.ndarray


def planted_problem(seed: int, n_signals: int, n_steps: int) -> Problem:
    """Smooth random unit atoms, and signals that hold them at random places, in white noise."""
    rng = np.random.default_rng(seed)
    white_atoms = rng.standard_normal((N_ATOMS, ATOM_LENGTH, N_CHANNELS))
    atoms = gaussian_filter1d(white_atoms, sigma=2, axis=1)
    atoms *= np.hanning(ATOM_LENGTH)[:, None]
    atoms /= np.linalg.norm(atoms, axis=(1, 2), keepdims=True)

    x = NOISE_SIGMA * rng.standard_normal((n_signals, n_steps, N_CHANNELS))
    for signal in x:
        for start in rng.integers(n_steps - ATOM_LENGTH + 1, size=n_steps // STEPS_PER_EVENT):
            amplitude = rng.uniform(MIN_AMPLITUDE, MAX_AMPLITUDE)
            atom = atoms[rng.integers(N_ATOMS)]
            signal[start : start + ATOM_LENGTH] += amplitude * atom
    return Problem(x, atoms)


def match_score(learned_atoms: np.ndarray, true_atoms: np.ndarray) -> float:
    """The mean absolute correlation at the best shift, after Hungarian matching."""
    n_channels = true_atoms.shape[-1]
    correlations = np.empty((len(true_atoms), len(learned_atoms)))
    for i, j in np.ndindex(correlations.shape):
        # ``correlate`` shifts the channels too. In this column of its result they are aligned.
        by_shift = correlate(learned_atoms[j], true_atoms[i])[..., n_channels - 1]
        correlations[i, j] = np.abs(by_shift).max() / max(np.linalg.norm(learned_atoms[j]), 1e-12)
    matching = linear_sum_assignment(correlations, maximize=True)
    return float(correlations[matching].mean())


def learn_with_ours(x: np.ndarray, seed: int) -> np.ndarray:
    return cdl.ConvDictionaryLearner(N_ATOMS, ATOM_LENGTH, random_state=seed).fit(x).components_


def learn_with_alphacsc(x: np.ndarray, seed: int) -> np.ndarray:
    """alphacsc has the channels before the steps, in both signals and atoms."""
    from alphacsc import BatchCDL

    learner = BatchCDL(
        N_ATOMS,
        ATOM_LENGTH,
        rank1=False,
        n_iter=30,
        reg=0.2,
        D_init="chunk",
        solver_d="fista",
        random_state=seed,
        verbose=0,
    )
    learner.raise_on_increase = False  # Its inexact solver may raise the objective slightly.
    return learner.fit(x.swapaxes(1, 2).copy()).D_hat_.swapaxes(1, 2)


def learn_with_sporco(x: np.ndarray, seed: int) -> np.ndarray:
    """SPORCO takes (steps, channels, signals), and gives atoms as (length, channels, atoms)."""
    from sporco.dictlrn.cbpdndl import ConvBPDNDictLearn

    dictionary_shape = (ATOM_LENGTH, N_CHANNELS, N_ATOMS)
    start = np.random.default_rng(seed).standard_normal(dictionary_shape)
    settings = {"MaxMainIter": 200, "CBPDN": {"rho": 3.0}, "CCMOD": {"rho": 10.0}}
    options = ConvBPDNDictLearn.Options(settings, dmethod="cns")
    signals = x.transpose(1, 2, 0).copy()
    learner = ConvBPDNDictLearn(
        start, signals, SPORCO_L1_WEIGHT, options, dmethod="cns", dimK=1, dimN=1
    )
    return learner.solve().reshape(dictionary_shape).transpose(2, 0, 1)


def installed_methods() -> dict[str, Method]:
    """Ours, and then each peer that is installed, under the name of its package."""
    methods: dict[str, Method] = {"ours": learn_with_ours}
    for package, method in {"alphacsc": learn_with_alphacsc, "sporco": learn_with_sporco}.items():
        if find_spec(package):
            methods[package] = method
        else:
            print(f"{package} is not installed, and is skipped.")
    return methods


def compare_methods(problems: list[Problem]) -> None:
    """Print each method's match and time. A problem's position in the list is its seed."""
    methods = installed_methods()
    table = harness.Table("", "match", "worst seed", "seconds", "over ours", digits=3)
    mean_seconds = {}
    for name, method in methods.items():
        # A small problem comes first, so that imports and compilation are not timed.
        method(planted_problem(seed=0, n_signals=2, n_steps=400).x, 0)
        matches = []
        times = []
        for seed, problem in enumerate(problems):
            atoms, seconds = harness.timed(method, problem.x, seed)
            matches.append(match_score(atoms, problem.atoms))
            times.append(seconds)

        mean_seconds[name] = fmean(times)
        ratio = mean_seconds[name] / mean_seconds["ours"]
        table.add(name, fmean(matches), min(matches), mean_seconds[name], f"{ratio:.0f}")


def draw_ecg(data_folder: Path, picture_path: str) -> None:
    """Draw the atoms of an ECG, and the stretch around the first event of the rarer atom."""
    from matplotlib.figure import Figure

    with np.load(data_folder / "series" / "ucr" / "apneaecg.npz") as file:
        ecg = np.concatenate([file["train"], file["test"]]).ravel()
    learner = cdl.ConvDictionaryLearner(ECG_ATOMS, ECG_ATOM_LENGTH, random_state=0).fit(ecg)
    events = learner.events(ecg)
    event_counts = np.bincount(events["atom"], minlength=ECG_ATOMS)
    rare_events = events[events["atom"] == event_counts.argmin()]
    first_step = max(rare_events["start"][0] - ECG_SHOWN_STEPS // 2, 0)

    figure = Figure(figsize=(10, 2.6), layout="constrained")
    atom_axes, signal_axes = figure.subplots(1, 2, width_ratios=[1, 3])
    plot_atoms(atom_axes, learner.components_[:, :, 0], event_counts)
    plot_events(signal_axes, ecg, events, np.arange(first_step, first_step + ECG_SHOWN_STEPS))
    figure.savefig(picture_path, dpi=110)


def plot_atoms(axes: Axes, atoms: np.ndarray, event_counts: np.ndarray) -> None:
    for index, atom in enumerate(atoms):
        axes.plot(atom, label=f"atom {index}: {event_counts[index]} events")
    axes.set(title="Learned atoms", xlabel="step")
    axes.legend(fontsize="small", frameon=False)


def plot_events(axes: Axes, ecg: np.ndarray, events: np.ndarray, steps: np.ndarray) -> None:
    """Plot these steps of the ECG, and shade each event in the colour of its atom's curve."""
    axes.plot(steps, ecg[steps], color="0.25", linewidth=0.8)
    for event in events[np.isin(events["start"], steps)]:
        end = event["start"] + ECG_ATOM_LENGTH
        axes.axvspan(event["start"], end, color=f"C{event['atom']}", alpha=0.2, linewidth=0)
    axes.set(title="The ECG, shaded by each event's atom", xlabel="step", xlim=steps[[0, -1]])


def main() -> None:
    needs_data = any(word.startswith(("--data", "--picture")) for word in sys.argv)
    options = harness.options(__doc__, data=needs_data, seeds=3, signals=20, steps=5000, picture="")
    if options.picture:
        draw_ecg(options.data, options.picture)
    else:
        seeds = range(options.seeds)
        compare_methods([planted_problem(seed, options.signals, options.steps) for seed in seeds])


if __name__ == "__main__":
    main()
