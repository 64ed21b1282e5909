"""A score for each step of a recording, from the residuals of the windows over it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.coders import code_with
from cdl_lightning.data.preprocessing.preprocessor import masked
from cdl_lightning.data.schema import View
from cdl_lightning.data.series.aspects import Cut, is_usable
from cdl_lightning.data.series.windows import N_FOLDS
from cdl_lightning.dictionary.assignment import atoms_by_group
from cdl_lightning.model.atoms import Dictionary

# About this many windows of each view lie over a step.
_OVERLAP = 8
_CHUNK = 2**15
# Gives the one member that is to judge each window, from the windows' starts and span.
Judges = Callable[[ndarray, int], ndarray]


class Trace(NamedTuple):
    scores: ndarray
    """For each step; 0 where no window could be scored."""
    causes: ndarray
    """For each step, a view of the channel and the aspect that add most to its score; else -1."""


@dataclass(frozen=True, eq=False)
class SeriesHead:
    """Each view has a member for each fold, which has learned from the other folds."""

    groups: Tensor
    """Each atom's member: its view times the number of folds, plus its fold."""
    spreads: Tensor
    """Each atom's usual residual."""
    usual: Tensor
    """Each view's median of residual over spread, on held-out windows."""
    reach: Tensor
    """From there to about their 99th percentile."""
    clean: bool
    """If not, a member may have learned an anomaly, so the members' highest score counts."""
    threshold: float = math.inf

    @cached_property
    def members(self) -> tuple[Tensor, ...]:
        return atoms_by_group(self.groups)

    def nearest(self, dictionary: Dictionary, number: int, rows: ndarray) -> tuple[Tensor, Tensor]:
        """(rows, folds): the residual of each of view ``number``'s members, and its atom."""
        x, mask = masked(torch.from_numpy(rows))
        residuals, chosen = [], []
        for own in self.members[N_FOLDS * number :][:N_FOLDS]:
            atoms = dictionary.atoms[own, : x.shape[1]]
            codes = code_with(dictionary.coder, x, atoms, mask)
            left = codes.decode(atoms).sub_(x)
            residuals.append((left if mask is None else left.mul_(mask)).norm(dim=1))
            chosen.append(own[codes.indices[:, 0]])
        known = 1 if mask is None else mask[:, 1:].double().mean(1, keepdim=True)
        return torch.stack(residuals, 1) / known**0.5, torch.stack(chosen, 1)

    def trace(
        self, dictionary: Dictionary, views: tuple[View, ...], pieces: Iterable[ndarray]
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
        views: tuple[View, ...],
        grid: ndarray,
        first: int = 0,
        judges: Judges | None = None,
    ) -> Trace:
        """Of a part of the grid that begins at place ``first``.

        Each aspect of each channel gets the mean over its spans; the score is their length.
        """
        total, highest, causes = (
            np.zeros(len(grid)),
            np.zeros(len(grid)),
            np.full(len(grid), -1, np.int16),
        )
        for channel, own in groupby(range(len(views)), lambda number: views[number].channel):
            signal, cuts = np.ascontiguousarray(grid[:, channel], float), dict[int, Cut]()
            for _, alike in groupby(own, lambda number: views[number].aspect):
                sums, counts = np.zeros(len(grid)), np.zeros(len(grid))
                for number in alike:
                    view = views[number]
                    stride = max(2, view.span // _OVERLAP)
                    starts = np.arange(-first % stride, len(grid) - view.span + 1, stride)
                    if not len(starts):
                        continue
                    if view.span not in cuts:
                        cuts[view.span] = Cut.at(signal, starts, view.span)
                    judge = judges and judges(starts + first, view.span)
                    scores = self._of_windows(dictionary, number, cuts[view.span].rows(view), judge)
                    scores *= 1 if view.aspect == "shape" else cuts[view.span].trust
                    means, covered = _over_steps(scores, starts, view.span, len(grid))
                    sums, counts = sums + means, counts + covered
                excess = (sums / counts.clip(1)).clip(0)
                causes[(excess > highest) | ((causes < 0) & (counts > 0))] = number
                total, highest = total + excess**2, np.maximum(highest, excess)
        return Trace(np.sqrt(total).astype(np.float32), causes)

    def _of_windows(
        self, dictionary: Dictionary, number: int, rows: ndarray, judge: ndarray | None
    ) -> ndarray:
        usable, scores = is_usable(rows), np.full(len(rows), np.nan)
        residuals, atoms = self.nearest(dictionary, number, rows if usable.all() else rows[usable])
        each = ((residuals / self.spreads[atoms] - self.usual[number]) / self.reach[number]).numpy()
        if judge is not None:
            scores[usable] = each[np.arange(len(each)), judge[usable]]
        else:
            scores[usable] = each.mean(1) if self.clean else each.max(1)
        return scores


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
