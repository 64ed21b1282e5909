"""A recording's head: scores are calibrated on stretches that the atoms have not seen."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.jobs.detection.relations import Relations, fit_relations
from cdl_lightning.jobs.detection.stages import threshold_for
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.recordings.limits import STATISTICS, STRETCHES, Stretches
from cdl_lightning.jobs.recordings.scan import chunk_steps
from cdl_lightning.jobs.recordings.scoring import Steps, Tracer
from cdl_lightning.jobs.recordings.windows import N_FOLDS, Windows, nearest_atoms
from cdl_lightning.training.state import FitState, Outcome

# An atom's spread is pulled toward its member's, as if by this many windows.
_PRIOR_WINDOWS = 5
_LEAST_TAIL = 0.5
# With no share to flag, the threshold is this many tails over the median score.
_MARGIN = 1.5
# Channels are related if the others predict one of them within this share of its spread.
_RELATED = 0.67


def fit_series_head(state: FitState, contamination: float | None, clean: bool) -> Outcome:
    """The final stage: calibrate the residuals, find the limits, and set the threshold."""
    assert state.groups is not None
    windows, atoms = Windows.of(state.split.everything), state.model.atoms
    recording = windows.recording
    head = _calibrated(windows, atoms, state.groups.of_atom, clean)
    head = replace(head, **vars(_relations(windows, state.rng("relations"))))
    blank = np.full((1, 2, len(STATISTICS), windows.grid.shape[1]), -np.inf)
    stretches, norms = Stretches(blank, max(len(windows.grid) // STRETCHES, 1)), []
    for _, steps in _held_out(head, atoms, windows, stretches.length):
        stretches.add(steps.statistics)
        if stretches.filled == stretches.length:
            stretches.begin_next()
        judged = steps.statistics[0][:, (steps.aspects >= 0).any(0)]
        norms.append(np.linalg.norm(np.nan_to_num(judged), axis=0).astype(np.float32))
    # Each aspect's tail is about 1 already; a much longer one is the anomalies' own.
    scores = np.concatenate(norms)
    tail = np.clip(_tail(scores, clean), 0.8, np.inf if clean else 1.3)
    bar = float(np.median(scores) + _MARGIN * tail)
    end = torch.tensor(windows.grid[-head.history :]).double().nan_to_num(torch.inf)
    end = torch.nn.functional.pad(end, (0, 0, head.history - len(end), 0), value=torch.inf)
    head = replace(head, maxima=torch.from_numpy(stretches.maxima), stretch=stretches.length)
    head = replace(head, threshold=bar, bar=bar, last_steps=end, last_time=recording.last_time)
    if contamination is not None:
        parts = _held_out(head, atoms, windows, stretches.length)
        found = (tracer.scores(steps) for tracer, steps in parts)
        scores = np.concatenate([total[(changes >= 0).any(0)] for total, _, changes in found])
        head = replace(head, threshold=threshold_for(scores, contamination))
    state.head = head
    held_out = {"measure": "median anomaly score", "value": float(np.median(scores))}
    held_out |= {"rows": recording.n_steps, "unit": "steps", "split": "time blocks"}
    return Outcome(measured={"held_out": held_out, "threshold": head.threshold})


def _calibrated(windows: Windows, atoms: Tensor, groups: Tensor, clean: bool) -> SeriesHead:
    """Scales each view's residuals, so that held-out ones have a median of 0 and a tail of 1."""
    members, spreads, medians, tails = atoms_by_group(groups), [], [], []
    for number, (view, starts) in enumerate(zip(windows.views, windows.starts, strict=True)):
        own = members[N_FOLDS * number :][:N_FOLDS]
        residuals, chosen = nearest_atoms(windows.rows_of(view, starts), atoms, own)
        for fold, numbers in enumerate(own):
            seen = windows.apart_from(fold, starts, view.span)
            own_atoms = chosen[seen, fold] - int(numbers[0])
            usual = _spreads(residuals[seen, fold], own_atoms, len(numbers), clean)
            spreads.append(usual + windows.least_spreads[number])
        unseen = np.arange(len(starts)), windows.fold_of(starts, view.span)
        relative = (residuals / np.concatenate(spreads[-N_FOLDS:])[chosen - int(own[0][0])])[unseen]
        medians.append(np.median(relative))
        drifts = clean and view.aspect == "level"  # Later levels stray further than those learned.
        tails.append(max(_tail(relative, clean), _LEAST_TAIL) * (2 if drifts else 1))
    return SeriesHead(
        groups=groups,
        windowing=windows.windowing,
        spreads=torch.from_numpy(np.concatenate(spreads)),
        medians=torch.tensor(medians, dtype=torch.float64),
        tails=torch.tensor(tails, dtype=torch.float64),
        clean=clean,
        units=torch.from_numpy(windows.units),
    )


def _spreads(residuals: ndarray, atoms: ndarray, n_atoms: int, clean: bool) -> ndarray:
    """An anomaly among the windows must not make its atom lenient."""
    residuals = residuals.clip(max=3 * np.quantile(residuals, 0.99 if clean else 0.75))
    sums = np.bincount(atoms, residuals, n_atoms) + _PRIOR_WINDOWS * residuals.mean()
    return sums / (np.bincount(atoms, minlength=n_atoms) + _PRIOR_WINDOWS)


def _tail(scores: ndarray, clean: bool) -> float:
    """From the median to the 99th percentile; unless that lies so far out that it is an anomaly."""
    lower, median, upper, high = np.quantile(scores, [0.25, 0.5, 0.75, 0.99])
    most = np.inf if clean else min(8 * (upper - median), 14 * (median - lower))
    return float(min(high - median, most))


def _relations(windows: Windows, rng: np.random.Generator) -> Relations:
    signals, (centre, spread, *_) = windows.signals, windows.units
    x = (signals[:, :: -(-signals.shape[1] // 4000)].T - centre) / spread
    x = torch.from_numpy(x[~np.isnan(x).all(1)].clip(-5, 5))
    relations = fit_relations(x, torch.arange(len(signals)), rng, n_components=1)[0]
    if relations.usual_errors is None:
        return relations
    is_related = (relations.usual_errors < 2 * _RELATED) & (x.nan_to_num().std(0) > 0.5)
    return relations if is_related.any() else Relations()


def _held_out(
    head: SeriesHead, atoms: Tensor, windows: Windows, stretch: int
) -> Iterator[tuple[Tracer, Steps]]:
    """The whole recording, in parts that end with each ``stretch``."""
    tracer = Tracer(head, atoms, held_out=windows.stretch * head.clean)
    tracer.extend(windows.grid, windows.recording.lengths(0, len(windows.grid)))
    while tracer.n_waiting:
        most = min(stretch - tracer.done % stretch, chunk_steps(head))
        yield tracer, tracer.advance(min(most, tracer.n_waiting))
