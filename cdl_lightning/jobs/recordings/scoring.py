"""A score for each step of a recording, from the residuals of the windows over it."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.coders import code_with
from cdl_lightning.data.preprocessing.preprocessor import masked
from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.jobs.recordings.aspects import WindowBatch, WindowView, is_usable
from cdl_lightning.jobs.recordings.windows import FINE, N_FOLDS
from cdl_lightning.model.model import Dictionary, Head

# About this many windows of each view lie over a step.
_OVERLAP = 8
_CHUNK = 2**15
# Beyond this, an aspect's score grows only as its logarithm.
SOFT_LIMIT = 10.0
# Gives the one member that is to judge each window, from the windows' starts and span.
FoldOf = Callable[[ndarray, int], ndarray]


class Trace(NamedTuple):
    scores: ndarray
    """For each step; 0 where no window could be scored."""
    causes: ndarray
    """For each step, a view of the channel and the aspect that add most to its score; else -1."""
    judged: ndarray
    """(steps, channels): whether any window there could be scored."""


@dataclass(frozen=True, eq=False)
class WindowEnsemble(Head):
    """Each view has a member for each fold, which has learned from the other folds.

    An atom's group is its view times the number of folds, plus its fold.
    """

    spreads: Tensor
    """Each atom's usual residual."""
    medians: Tensor
    """Each view's, of residual over spread, on held-out windows."""
    tails: Tensor
    """From there to about their 99th percentile."""
    clean: bool
    """If not, a member may have learned an anomaly, so the members' highest score counts."""
    threshold: float = math.inf

    @cached_property
    def _members(self) -> tuple[Tensor, ...]:
        return atoms_by_group(self.groups)

    def members_of(self, number: int) -> tuple[Tensor, ...]:
        """Those of the view of this number, as the numbers of their atoms."""
        return self._members[N_FOLDS * number : N_FOLDS * (number + 1)]

    def trace(
        self, dictionary: Dictionary, views: tuple[WindowView, ...], pieces: Iterable[ndarray]
    ) -> Iterator[Trace]:
        """Of consecutive chunks of a recording, which are the same however it comes in pieces."""
        margin = max(view.span for view in views)
        size, held, first, done = max(_CHUNK, 4 * margin), list[ndarray](), 0, 0
        for piece in chain(pieces, [None]):
            held += [] if piece is None else [piece]
            end = first + sum(map(len, held))
            while done < end and (piece is None or done + size + margin <= end):
                grid = held[0] if len(held) == 1 else np.concatenate(held)
                part = self.score(dictionary, views, grid[: done + size + margin - first], first)
                yield Trace(*(values[done - first :][:size] for values in part))
                done += size
                held, first = [grid[done - margin - first :]], done - margin

    def score(
        self,
        dictionary: Dictionary,
        views: tuple[WindowView, ...],
        grid: ndarray,
        first: int = 0,
        fold_of: FoldOf | None = None,
    ) -> Trace:
        """Of a part of the grid that begins at place ``first``.

        Each aspect of each channel gets the mean over its spans; the score is their norm.
        """
        total, highest = np.zeros((2, len(grid)))
        causes, judged = np.full(len(grid), -1, np.int16), np.zeros(grid.shape, bool)
        for channel, own in groupby(range(len(views)), lambda number: views[number].channel):
            signal = np.ascontiguousarray(grid[:, channel], float)
            cut = cache(partial(_cut, signal, first))
            for _, alike in groupby(own, lambda number: views[number].aspect):
                sums, counts = np.zeros((2, len(grid)))
                for number in (number for number in alike if views[number].span <= len(grid)):
                    view, (starts, batch) = views[number], cut(views[number].span)
                    folds = fold_of and fold_of(starts + first, view.span)
                    scores = self._of_windows(dictionary, number, batch.rows(view), folds)
                    scores *= 1 if view.aspect == "shape" else batch.missing_weight
                    means, covered = _over_steps(scores, starts, view.span, len(grid))
                    sums, counts = sums + means, counts + covered
                    judged[:, channel] |= covered
                    cause = number
                excess = SOFT_LIMIT * np.arcsinh((sums / counts.clip(1)).clip(0) / SOFT_LIMIT)
                if counts.any():
                    causes[(excess > highest) | ((causes < 0) & (counts > 0))] = cause
                total, highest = total + excess**2, np.maximum(highest, excess)
        return Trace(np.sqrt(total).astype(np.float32), causes, judged)

    def _of_windows(
        self, dictionary: Dictionary, number: int, rows: ndarray, folds: ndarray | None
    ) -> ndarray:
        usable, scores = is_usable(rows), np.full(len(rows), np.nan)
        rows = rows if usable.all() else rows[usable]
        residuals, atoms = member_residuals(dictionary, self.members_of(number), rows)
        each = (
            (residuals / self.spreads[atoms] - self.medians[number]) / self.tails[number]
        ).numpy()
        if folds is not None:
            scores[usable] = each[np.arange(len(each)), folds[usable]]
        else:
            scores[usable] = each.mean(1) if self.clean else each.max(1)
        return scores


def member_residuals(
    dictionary: Dictionary, members: Iterable[Tensor], rows: ndarray
) -> tuple[Tensor, Tensor]:
    """(rows, members): each member's residual, and the atom that it chose."""
    x, mask = masked(torch.from_numpy(rows))
    residuals, chosen = [], []
    for own in members:
        atoms = dictionary.atoms[own, : x.shape[1]]
        codes = code_with(dictionary.coder, x, atoms, mask)
        left = codes.decode(atoms).sub_(x)
        residuals.append((left if mask is None else left.mul_(mask)).norm(dim=1))
        chosen.append(own[codes.indices[:, 0]])
    known = 1 if mask is None else mask[:, 1:].double().mean(1, keepdim=True)
    return torch.stack(residuals, 1) / known**0.5, torch.stack(chosen, 1)


def _cut(signal: ndarray, first: int, span: int) -> tuple[ndarray, WindowBatch]:
    """Windows at fixed places of the grid; and short ones also flush with each hole and end."""
    stride, last = max(2, span // _OVERLAP), len(signal) - span
    starts = np.arange(-first % stride, last + 1, stride)
    if span <= FINE:
        edges = np.flatnonzero(np.diff(np.isnan(signal), prepend=True, append=True))
        starts = np.union1d(starts, np.append(edges[::2], edges[1::2] - span).clip(0, last))
    return starts, WindowBatch.at(signal, starts, span)


def _over_steps(
    scores: ndarray, starts: ndarray, span: int, length: int
) -> tuple[ndarray, ndarray]:
    """The mean score of the windows over each step, and whether there are any."""
    known = ~np.isnan(scores)
    changes = np.zeros((2, length + 1))
    changes[:, starts[known]] = scores[known], np.ones(known.sum())
    changes[:, starts[known] + span] -= scores[known], np.ones(known.sum())
    sums, counts = changes[:, :-1].cumsum(1)
    return sums / counts.clip(2) * (counts > 0), counts > 0  # One window alone counts half.
