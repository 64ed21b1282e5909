"""A graph of each row's nearest neighbours, under a metric that is chosen without labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import nearest, unit_rows
from cdl_lightning.data.images import edge_features, has_edges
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
class Metric:
    """Maps rows to unit points, whose inner products are their similarities."""

    describe: Callable[[Rows], Tensor]
    mean: Tensor
    axes: Tensor

    def __call__(self, rows: Rows) -> Tensor:
        return torch.cat([self.of(self.describe(chunk)) for chunk in rows.chunks()])

    def of(self, described: Tensor) -> Tensor:
        return unit_rows((described - self.mean) @ self.axes)


class Graph:
    """The kNN graph of unit ``points``, with hubness reduced by local scaling (CSLS).

    A candidate's cosine is lowered by half of its mean cosine with its own k nearest points.
    """

    def __init__(self, points: Tensor) -> None:
        self.k = int(np.clip(len(points) // 20, 1, _NEAREST))  # More would leave a small cluster.
        hubness = nearest(points, points, self.k, skip_self=True)[0].mean(1, keepdim=True)
        self._candidates = torch.cat([points, -hubness / 2], 1)
        self.neighbours = self.nearest(points, skip_self=True)

    def nearest(self, points: Tensor, skip_self: bool = False) -> ndarray:
        queries = torch.nn.functional.pad(points, (0, 1), value=1)
        return nearest(queries, self._candidates, self.k, skip_self=skip_self)[1].numpy()

    def clustering(self) -> float:
        """The clustering coefficient: how often two neighbours of a point are linked."""
        near = self.neighbours
        return float((near[near][:, :, :, None] == near[:, None, None]).any(3).mean())


def best_metric(rows: Rows, shape: tuple[int, ...] | None, rng: np.random.Generator) -> Metric:
    """The candidate whose kNN graph has the highest clustering coefficient."""
    candidates = _candidates(rows.distinct().sample(rng, _JUDGED_ROWS), shape)
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _candidates(rows: Rows, shape: tuple[int, ...] | None) -> Iterator[tuple[float, Metric]]:
    describers: list[Callable[[Rows], Tensor]] = [_directions]
    if has_edges(shape) and not rows.preprocessor.find(Edges):
        describers.insert(0, partial(_edges, shape=shape))
    for describe in describers:
        x = describe(rows)
        axes, variances = principal_axes(x - x.mean(0), _WHITENINGS[-1][0])
        for count, power, bonus in _WHITENINGS:
            metric = Metric(describe, x.mean(0), (axes.T * variances**-power)[:, :count])
            bonus += _EDGES_HEAD_START * (describe is not _directions)
            yield bonus + (Graph(metric.of(x)).clustering() if len(x) > 2 else 0), metric


def _directions(rows: Rows) -> Tensor:
    return unit_rows(rows.load()[0]).float()


def _edges(rows: Rows, shape: tuple[int, ...]) -> Tensor:
    return edge_features(rows.raw().float(), shape)
