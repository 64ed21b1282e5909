"""Planted convolutional atoms: how well and how fast they come back, beside alphacsc and SPORCO.

With --data and --picture, it draws the atoms and events of a real ECG instead.
"""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path

import harness

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import linear_sum_assignment
from scipy.signal import correlate

from cdl_lightning.jobs.patterns.estimator import ConvDictionaryLearner

N_ATOMS, LENGTH, CHANNELS = 6, 48, 3


def planted(seed: int, n_signals: int, n_steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Signals with one event in 80 steps, of amplitude 1 to 3, in noise of 0.1; and their atoms."""
    rng = np.random.default_rng(seed)
    atoms = gaussian_filter1d(rng.standard_normal((N_ATOMS, LENGTH, CHANNELS)), 2, axis=1)
    atoms *= np.hanning(LENGTH)[:, None]
    atoms /= np.linalg.norm(atoms, axis=(1, 2), keepdims=True)
    x = 0.1 * rng.standard_normal((n_signals, n_steps, CHANNELS))
    for signal in x:
        for start in rng.integers(n_steps - LENGTH + 1, size=n_steps // 80):
            signal[start : start + LENGTH] += rng.uniform(1, 3) * atoms[rng.integers(N_ATOMS)]
    return x, atoms


def match(found: np.ndarray, atoms: np.ndarray) -> float:
    """The mean correlation at the best shift, after Hungarian matching."""
    found = found / np.linalg.norm(found, axis=(1, 2), keepdims=True).clip(1e-12)
    table = np.array([[abs(correlate(f, a)[:, CHANNELS - 1]).max() for f in found] for a in atoms])
    return float(table[linear_sum_assignment(-table)].mean())


def ours(x: np.ndarray, seed: int) -> np.ndarray:
    return ConvDictionaryLearner(N_ATOMS, LENGTH, random_state=seed).fit(x).components_


def alphacsc(x: np.ndarray, seed: int) -> np.ndarray:
    from alphacsc import BatchCDL

    settings = {"rank1": False, "n_iter": 30, "reg": 0.2, "D_init": "chunk", "solver_d": "fista"}
    learner = BatchCDL(N_ATOMS, LENGTH, random_state=seed, verbose=0, **settings)
    learner.raise_on_increase = False  # Its inexact solver may raise the objective slightly.
    return learner.fit(x.swapaxes(1, 2).copy()).D_hat_.swapaxes(1, 2)


def sporco(x: np.ndarray, seed: int) -> np.ndarray:
    """Its l1 weight is near alphacsc's, which is 0.2 of the largest correlation."""
    from sporco.dictlrn.cbpdndl import ConvBPDNDictLearn

    start, weight = np.random.default_rng(seed).standard_normal((LENGTH, CHANNELS, N_ATOMS)), 0.5
    settings = {"MaxMainIter": 200, "CBPDN": {"rho": 3.0}, "CCMOD": {"rho": 10.0}}
    options = ConvBPDNDictLearn.Options(settings, dmethod="cns")
    signals = x.transpose(1, 2, 0).copy()
    learner = ConvBPDNDictLearn(start, signals, weight, options, dmethod="cns", dimK=1, dimN=1)
    return learner.solve().reshape(LENGTH, CHANNELS, N_ATOMS).transpose(2, 0, 1)


def draw_ecg(data: Path, picture: str) -> None:
    from matplotlib.figure import Figure

    with np.load(data / "series" / "ucr" / "apneaecg.npz") as file:
        x, length, shown = np.concatenate([file["train"], file["test"]]).ravel(), 80, 1200
    learner = ConvDictionaryLearner(2, length, random_state=0).fit(x)
    events = learner.events(x)
    counts = np.bincount(events["atom"], minlength=2)
    first = max(events["start"][events["atom"] == counts.argmin()][0] - shown // 2, 0)
    steps = np.arange(first, first + shown)
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1, 3])
    for k, atom in enumerate(learner.components_[:, :, 0]):
        left.plot(atom, label=f"atom {k}: {counts[k]} events")
    left.set(title="Learned atoms", xlabel="step")
    left.legend(fontsize="small", frameon=False)
    right.plot(steps, x[steps], color="0.25", linewidth=0.8)
    for _, start, k, _ in events[np.isin(events["start"], steps)]:
        right.axvspan(start, start + length, color=f"C{k}", alpha=0.2, linewidth=0)
    right.set(title="The ECG, shaded by each event's atom", xlabel="step", xlim=steps[[0, -1]])
    figure.savefig(picture, dpi=110)


def main() -> None:
    settings = {"seeds": 3, "signals": 20, "steps": 5000, "picture": ""}
    needs_data = any(word.startswith(("--data", "--picture")) for word in sys.argv)
    options = harness.options(__doc__, data=needs_data, **settings)
    if options.picture:
        return draw_ecg(options.data, options.picture)
    methods = [ours]
    for peer in (alphacsc, sporco):
        if importlib.util.find_spec(peer.__name__):
            methods.append(peer)
        else:
            print(f"{peer.__name__} is not installed, and is skipped.")
    problems = [planted(seed, options.signals, options.steps) for seed in range(options.seeds)]
    table = harness.Table("", "match", "worst seed", "seconds", "over ours", digits=3)
    for method in methods:
        method(planted(0, 2, 400)[0], 0)  # Imports and compilation are not timed.
        runs = [harness.timed(method, x, seed) for seed, (x, _) in enumerate(problems)]
        matches = [match(run[0], atoms) for run, (_, atoms) in zip(runs, problems, strict=True)]
        seconds = float(np.mean([run[1] for run in runs]))
        ratio = seconds / table.rows[0][3] if table.rows else 1
        table.add(method.__name__, float(np.mean(matches)), min(matches), seconds, f"{ratio:.0f}")


if __name__ == "__main__":
    main()
