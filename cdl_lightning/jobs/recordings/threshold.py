"""Calibrating a recording's detector, on the stretches that each member has not seen."""

from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.jobs.detection.head import Detector
from cdl_lightning.jobs.detection.stages import threshold_for
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.recordings.scoring import member_residuals
from cdl_lightning.jobs.recordings.windows import N_FOLDS, Windows
from cdl_lightning.model.model import Model
from cdl_lightning.training.evaluation import Measured, score
from cdl_lightning.training.state import FitState

# An atom's spread is pulled toward its member's, as if by this many windows.
_PRIOR_WINDOWS = 5
_LEAST_TAIL = 0.5
# What happens this many separate times, and in over a hundredth of the windows, is usual.
_EPISODES = 30
# With no share to flag, the threshold is this many tails over the median score.
_MARGIN = 1.5
_PIECES, _PIECE = 16, 2**15


def evaluate_series(state: FitState, contamination: float | None, clean: bool) -> Measured:
    model = state.model
    windows, groups = Windows.of(state.split.everything), model.require(Detector).groups
    members, spreads, medians, tails, errors = atoms_by_group(groups), [], [], [], []
    for number, (view, starts) in enumerate(zip(windows.views, windows.starts, strict=True)):
        rows, own = windows.rows_of(view, starts), members[N_FOLDS * number :][:N_FOLDS]
        residuals, atoms = member_residuals(model.dictionary, own, rows)
        for fold, numbers in enumerate(own):
            seen = windows.apart_from(fold, starts, view.span)
            usual = _spreads(residuals[seen, fold], atoms[seen, fold] - numbers[0], numbers, clean)
            spreads.append(usual + windows.least_spreads[number])
        unseen = np.arange(len(rows)), windows.fold_of(starts, view.span)
        relative = (residuals / torch.cat(spreads[-N_FOLDS:])[atoms - own[0][0]]).numpy()[unseen]
        medians.append(np.median(relative))
        tails.append(max(_tail(relative, clean, starts // view.span), _LEAST_TAIL))
        if view.aspect == "shape":
            flat = np.median(np.linalg.norm(np.nan_to_num(rows[:, 1:]), axis=1))
            errors.append((float(residuals[unseen].median()), flat))
    calibration = (torch.from_numpy(np.array(values)) for values in (medians, tails))
    head = SeriesHead(
        groups,
        torch.cat(spreads),
        next(calibration),
        next(calibration),
        clean,
        windowing=windows.windowing,
    )
    scores = _held_out_scores(model, head, windows)
    if contamination is None:
        # Each aspect's tail is about 1 already; a much longer one is the anomalies' own.
        tail = np.clip(_tail(scores, clean), 0.8, np.inf if clean else 1.3)
        threshold = float(np.median(scores) + _MARGIN * tail)
    else:
        threshold = threshold_for(scores, contamination)
    ours, flat = np.mean(errors, 0) if errors else (0, 0)
    result = score(state.rows, "median residual of a shape", ours, (), "a flat line", flat)
    measured = {
        "contamination": (scores > threshold).mean(),
        "held_out": result | {"rows": len(scores), "unit": "steps", "split": "time blocks"},
    }
    state.head = replace(head, threshold=threshold)
    return measured


def _spreads(residuals: Tensor, atoms: Tensor, member: Tensor, clean: bool) -> Tensor:
    """An anomaly among the windows must not make its atom lenient."""
    residuals = residuals.clamp_max(3 * residuals.quantile(0.99 if clean else 0.75))
    sums = atoms.bincount(residuals, len(member)) + _PRIOR_WINDOWS * residuals.mean()
    return sums / (atoms.bincount(minlength=len(member)) + _PRIOR_WINDOWS)


def _tail(scores: ndarray, clean: bool, stretches: ndarray | None = None) -> float:
    """From the median to the 99th percentile; unless that lies so far out that it is an anomaly.

    ``stretches`` numbers the short stretch that each score is from, in rising order.
    """
    lower, median, upper, high = np.quantile(scores, [0.25, 0.5, 0.75, 0.99])
    most = np.inf if clean else min(8 * (upper - median), 14 * (median - lower))
    if stretches is not None and most < high - median:
        tops = np.maximum.reduceat(scores, np.unique(stretches // 2, return_index=True)[1])
        around = np.pad(tops, 1)
        peaks = np.sort(tops[(tops > around[:-2]) & (tops >= around[2:])])
        most = max(most, peaks[-_EPISODES] - median if len(peaks) >= _EPISODES else 0)
    return float(min(high - median, most))


def _held_out_scores(model: Model, head: SeriesHead, windows: Windows) -> ndarray:
    """Of the whole recording, or of pieces from all over it, where there are samples."""
    grid, views = windows.grid, tuple(windows.views)
    size = max(_PIECE, 16 * max(view.span for view in views))
    starts = np.arange(0, max(len(grid) - size // 2, 1), size)
    stops = np.append(starts[1:], len(grid))
    fold_of, found = windows.fold_of if head.clean else None, []
    for piece in np.unique(np.linspace(0, len(starts) - 1, _PIECES).round().astype(int)):
        part = grid[starts[piece] : stops[piece]]
        trace = head.score(model.dictionary, views, part, int(starts[piece]), fold_of)
        found.append(trace.scores[trace.causes >= 0])
    return np.concatenate(found).astype(float)
