"""Calibrating a recording's detector, on the stretches that each member has not seen."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray
from numpy.random import Generator

from cdl_lightning.data.series.aspects import width_of
from cdl_lightning.data.series.windows import N_FOLDS, Windows
from cdl_lightning.model.heads import Detector, SeriesHead
from cdl_lightning.model.model import Model
from cdl_lightning.training.evaluation import Trial, Verdict, score
from cdl_lightning.training.threshold import threshold_for

# An atom's spread is pulled toward its member's, as if by this many windows.
_PRIOR_WINDOWS = 5
_LEAST_SPREAD, _LEAST_REACH = 1e-3, 0.5
# With no share to flag, the threshold is this many reaches over the median score.
_MARGIN = 1.5
_PIECES, _PIECE = 16, 2**15


def evaluate_series(
    model: Model, trial: Trial, rng: Generator, contamination: float | None, clean: bool
) -> Verdict:
    rows = trial.split.everything
    windows, groups = rows.source, model.require(Detector).groups
    spreads = torch.ones(len(groups), dtype=torch.float64)
    usual, reach = torch.zeros(2, len(windows.views), dtype=torch.float64)
    head, errors = SeriesHead(groups, spreads, usual, reach, clean), []
    for number, (view, starts) in enumerate(zip(windows.views, windows.starts, strict=True)):
        x, mask = rows[windows.firsts[number] : windows.firsts[number + 1]].load(spreads)
        x = (x if mask is None else x.masked_fill(~mask, torch.nan))[:, : width_of(view)]
        residuals, atoms = head.nearest(model.dictionary, number, x.contiguous().numpy())
        for fold in range(N_FOLDS):
            seen, own = (
                windows.apart_from(fold, starts, view.span),
                head.members[N_FOLDS * number + fold],
            )
            spreads[own] = _spreads(
                residuals[seen, fold], atoms[seen, fold] - own[0], len(own), clean
            )
        unseen = np.arange(len(x)), windows.fold_of(starts, view.span)
        relative = (residuals / spreads[atoms]).numpy()[unseen]
        usual[number], reach[number] = (
            np.median(relative),
            max(_reach(relative, clean), _LEAST_REACH),
        )
        if view.aspect == "shape":
            errors.append((residuals[unseen].median(), x[:, 1:].nan_to_num().norm(dim=1).median()))
    scores = _held_out_scores(model, head, windows)
    if contamination is None:
        # Each aspect already reaches to about 1; a much wider spread is the anomalies' own.
        width = np.clip(_reach(scores, clean), 0.8, np.inf if clean else 1.3)
        threshold = float(np.median(scores) + _MARGIN * width)
    else:
        threshold = threshold_for(scores, contamination)
    ours, flat = np.mean(errors, 0) if errors else (0, 0)
    result = score(len(scores), "median residual of a shape", ours, "a flat line", flat)
    flagged = float((scores > threshold).mean())
    return replace(head, threshold=threshold), {
        "contamination": flagged,
        "held_out": result | {"unit": "steps"},
    }


def _spreads(
    residuals: torch.Tensor, atoms: torch.Tensor, n_atoms: int, clean: bool
) -> torch.Tensor:
    """An anomaly among the windows must not make its atom lenient."""
    residuals = residuals.clamp_max(3 * residuals.quantile(0.99 if clean else 0.75))
    sums = atoms.bincount(residuals, n_atoms) + _PRIOR_WINDOWS * residuals.mean()
    return sums / (atoms.bincount(minlength=n_atoms) + _PRIOR_WINDOWS) + _LEAST_SPREAD


def _reach(scores: ndarray, clean: bool) -> float:
    """From the median to the 99th percentile; unless that lies so far out that it is an anomaly."""
    lower, median, upper, high = np.quantile(scores, [0.25, 0.5, 0.75, 0.99])
    most = np.inf if clean else min(8 * (upper - median), 14 * (median - lower))
    return float(min(high - median, most))


def _held_out_scores(model: Model, head: SeriesHead, windows: Windows) -> ndarray:
    """Of the whole recording, or of pieces from all over it, where there are samples."""
    grid, views = windows.grid, tuple(windows.views)
    size = max(_PIECE, 16 * max(view.span for view in views))
    starts = np.arange(0, max(len(grid) - size // 2, 1), size)
    stops = np.append(starts[1:], len(grid))
    judges, found = windows.fold_of if head.clean else None, []
    for piece in np.unique(np.linspace(0, len(starts) - 1, _PIECES).round().astype(int)):
        part = grid[starts[piece] : stops[piece]]
        scores = head.score(model.dictionary, views, part, int(starts[piece]), judges).scores
        found.append(scores[~np.isnan(part).all(1)])
    return np.concatenate(found).astype(float)
