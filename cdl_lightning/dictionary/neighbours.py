"""A graph of each row's nearest neighbours, under a measure of likeness chosen without labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.edges import edge_features, has_edges
from cdl_lightning.data.preprocessing.steps import Edges
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.statistics import principal_axes

_NEAREST, _JUDGED_ROWS = 10, 1500
# Leading principal axes; the power of its variance by which each is divided; and a head start. The
# second suits rows whose largest differences mean nothing, such as the light on a face, and
# elsewhere falls far behind.
_WHITENINGS = ((40, 0.25, 0.0), (100, 0.5, 0.015))
_EDGES_HEAD_START = 0.02


@dataclass(frozen=True, eq=False)
class Measure:
    """Maps rows to unit points, whose products are their likeness."""

    describe: Callable[[Rows], Tensor]
    mean: Tensor
    axes: Tensor

    def __call__(self, rows: Rows) -> Tensor:
        return torch.cat([self.of(self.describe(chunk)) for chunk in rows.chunks()])

    def of(self, described: Tensor) -> Tensor:
        return unit_rows((described - self.mean) @ self.axes)


class Graph:
    """Among ``points``, with a penalty for hubs: points that are near to everything."""

    def __init__(self, points: Tensor) -> None:
        self.points = points
        self.k = int(np.clip(len(points) // 20, 1, _NEAREST))  # More would leave a small cluster.
        self.penalty = torch.zeros(len(points))
        self.penalty = self._search(points, own=True)[0].mean(1) / 2
        self.neighbours = self._search(points, own=True)[1].numpy()

    def nearest(self, points: Tensor) -> ndarray:
        return self._search(points, own=False)[1].numpy()

    def clustering(self) -> float:
        """How often two neighbours of a point are each other's too."""
        near = self.neighbours
        return float((near[near][:, :, :, None] == near[:, None, None]).any(3).mean())

    def _search(self, points: Tensor, own: bool) -> tuple[Tensor, Tensor]:
        """The best of each group of columns first, as ``topk`` of a whole row is slow."""
        n_groups = max(-(-len(self.points) // 32), min(len(self.points), 4 * self.k))
        padding = -len(self.points) % n_groups
        columns = torch.nn.functional.pad(
            torch.cat([self.points, -self.penalty[:, None]], 1), (0, 0, 0, padding)
        )
        columns[len(self.points) :, -1] = -9
        # One buffer: fresh ones, between the small results, would fragment the heap.
        found, room = [], points.new_empty(min(len(points), 256), len(columns))
        for start in range(0, len(points), 256):
            block = torch.nn.functional.pad(points[start : start + 256], (0, 1), value=1)
            likeness = torch.mm(block, columns.T, out=room[: len(block)])
            if own:
                likeness.diagonal(start).fill_(-9)
            groups = likeness.view(len(block), -1, n_groups).amax(1).topk(self.k).indices
            places = (groups[:, :, None] + torch.arange(0, len(columns), n_groups)).flatten(1)
            values, which = likeness.gather(1, places).topk(self.k)
            found.append((values, places.gather(1, which)))
        return torch.cat([values for values, _ in found]), torch.cat([index for _, index in found])


def best_measure(rows: Rows, shape: tuple[int, ...] | None, rng: np.random.Generator) -> Measure:
    """Neighbours that share their neighbours are mostly of one kind."""
    candidates = _candidates(rows.distinct().sample(rng, _JUDGED_ROWS), shape)
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _candidates(rows: Rows, shape: tuple[int, ...] | None) -> Iterator[tuple[float, Measure]]:
    describers: list[Callable[[Rows], Tensor]] = [_directions]
    if has_edges(shape) and not rows.preprocessor.find(Edges):
        describers.insert(0, partial(_edges, shape=shape))
    for describe in describers:
        x = describe(rows)
        axes, variances = principal_axes(x - x.mean(0), _WHITENINGS[-1][0])
        for count, power, bonus in _WHITENINGS:
            measure = Measure(describe, x.mean(0), (axes.T * variances**-power)[:, :count])
            bonus += _EDGES_HEAD_START * (describe is not _directions)
            yield bonus + (Graph(measure.of(x)).clustering() if len(x) > 2 else 0), measure


def _directions(rows: Rows) -> Tensor:
    return unit_rows(rows.load()[0]).float()


def _edges(rows: Rows, shape: tuple[int, ...]) -> Tensor:
    return edge_features(rows.raw().float(), shape)
