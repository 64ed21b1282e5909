"""A graph of each row's nearest neighbours, under a metric that is chosen without labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import nearest, unit_rows
from cdl_lightning.data.images import edge_features, has_edges
from cdl_lightning.data.preprocessing.steps import Edges
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.statistics import principal_axes

# The k of the kNN graph.
_MAX_NEIGHBOURS = 10
# A point links to at most one in so many points, since more links would leave a small cluster.
_POINTS_PER_NEIGHBOUR = 20
# The metrics are compared on a sample of this many rows.
COMPARED_ROWS = 1500
# Whitened along nearly as many axes as there are rows, all rows would be equally far apart.
_ROWS_PER_AXIS = 10
_MIN_AXES = 2


class _Whitening(NamedTuple):
    n_axes: int
    """The number of leading principal axes."""
    power: float
    """Each component is divided by its variance to this power."""
    head_start: float
    """This is added to the graph's clustering coefficient when the candidates are compared."""


_PARTIAL_WHITENING = _Whitening(n_axes=40, power=0.25, head_start=0.0)
# Full whitening suits rows whose largest differences mean nothing, such as the light on a face.
# Elsewhere it falls far behind.
_FULL_WHITENING = _Whitening(n_axes=100, power=0.5, head_start=0.015)
# The further head start of a metric on the edges of images.
_EDGES_HEAD_START = 0.02


@dataclass(frozen=True, eq=False)
class Metric:
    """Maps rows to unit points, whose inner products are the rows' similarities."""

    describe: Callable[[Rows], Tensor]
    """Gives the rows' features: the unit rows themselves, or the histograms of their edges."""
    mean: Tensor
    """The features' mean."""
    axes: Tensor
    """The features' scaled principal axes, as columns."""

    @property
    def is_of_edges(self) -> bool:
        return self.describe is not _directions

    def __call__(self, rows: Rows) -> Tensor:
        """The rows' points, (rows, axes)."""
        return torch.cat([self.project(self.describe(chunk)) for chunk in rows.chunks()])

    def project(self, features: Tensor) -> Tensor:
        """The points of rows for which ``describe`` gave these features."""
        return unit_rows((features - self.mean) @ self.axes)


class Graph:
    """The kNN graph of unit ``points``, with hubness reduced by local scaling (CSLS).

    A hub is a point that is close to very many others. So a candidate's cosine is lowered by half
    of its mean cosine with its own k nearest points.

    Attributes:
        k: The number of neighbours of each point.
        neighbours: Their indices, (points, k), the nearest first.
    """

    def __init__(self, points: Tensor) -> None:
        self.k = int(np.clip(len(points) // _POINTS_PER_NEIGHBOUR, 1, _MAX_NEIGHBOURS))
        hubness = nearest(points, points, self.k, skip_self=True).products.mean(1, keepdim=True)
        # A query gets a 1 in this last column, so an inner product is the lowered cosine.
        self._candidates = torch.cat([points, -hubness / 2], 1)
        self.neighbours = self.nearest(points, skip_self=True)

    def nearest(self, points: Tensor, skip_self: bool = False) -> ndarray:
        """For each of these unit ``points``, the indices of its k neighbours in the graph.

        With ``skip_self`` they are the graph's own points, and none may find itself.
        """
        queries = F.pad(points, (0, 1), value=1)
        return nearest(queries, self._candidates, self.k, skip_self=skip_self).indices.numpy()

    def clustering(self) -> float:
        """The clustering coefficient: how often a neighbour's neighbour is a neighbour too."""
        two_steps_away = self.neighbours[self.neighbours]  # (points, k, k)
        is_neighbour = (two_steps_away[..., None] == self.neighbours[:, None, None]).any(3)
        return float(is_neighbour.mean())


class _Candidate(NamedTuple):
    metric: Metric
    score: float


def best_metric(rows: Rows, shape: tuple[int, ...] | None, rng: np.random.Generator) -> Metric:
    """The metric whose kNN graph on a sample of the rows has the highest clustering coefficient.

    If the rows are images of this ``shape``, metrics on their edges compete too.
    """
    sample = rows.distinct().sample(rng, COMPARED_ROWS)
    candidates: list[_Candidate] = []
    if has_edges(shape) and not rows.preprocessor.find(Edges):
        describe_edges = partial(_edge_histograms, shape=shape)
        candidates.extend(_candidates(sample, describe_edges, _EDGES_HEAD_START))
    candidates.extend(_candidates(sample, _directions, head_start=0.0))
    return max(candidates, key=lambda candidate: candidate.score).metric


def _candidates(
    rows: Rows, describe: Callable[[Rows], Tensor], head_start: float
) -> Iterator[_Candidate]:
    """A metric for each whitening of the features that ``describe`` gives, with its score."""
    features = describe(rows)
    mean = features.mean(0)
    axes, variances = principal_axes(features - mean, _FULL_WHITENING.n_axes)
    most_axes = max(_MIN_AXES, len(rows) // _ROWS_PER_AXIS)
    for whitening in (_PARTIAL_WHITENING, _FULL_WHITENING):
        scaled_axes = axes.T * variances**-whitening.power
        metric = Metric(describe, mean, scaled_axes[:, : min(whitening.n_axes, most_axes)])
        score = whitening.head_start + head_start
        if len(rows) > 2:
            score += Graph(metric.project(features)).clustering()
        yield _Candidate(metric, score)


def _directions(rows: Rows) -> Tensor:
    """The preprocessed rows at unit length."""
    x, _ = rows.load()
    return unit_rows(x).float()


def _edge_histograms(rows: Rows, shape: tuple[int, ...]) -> Tensor:
    """The edge features of the images as they were before preprocessing."""
    return edge_features(rows.raw().float(), shape)
