"""Positives for contrastive training: another row from the same class, or from close by."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.edges import edge_features, has_edges
from cdl_lightning.data.preprocessing.steps import Edges
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.statistics import principal_axes

# Neighbours are sought within a sample of this size, so the search is linear in the rows.
POOL = 10_000
_AXES, _NEAREST = 40, 10


Positives = Literal["views", "class", "neighbours"]
Partners = Callable[[Rows, np.random.Generator], Rows]


def partners_among(
    rows: Rows, positives: Positives, shape: tuple[int, ...] | None, rng: np.random.Generator
) -> Partners:
    """A function from any rows to a positive for each. ``rows`` must be in their source's order."""
    if positives == "neighbours" and len(rows) > 2:
        return NearPartners(rows, shape, rng)
    return ClassPartners(rows) if positives == "class" else _themselves


def _themselves(rows: Rows, rng: np.random.Generator) -> Rows:
    return rows


class ClassPartners:
    """A random row of the same class; an unlabelled row is its own partner."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows[np.argsort(rows.targets, kind="stable")]
        self.sizes = np.bincount(rows.targets + 1)

    def __call__(self, rows: Rows, rng: np.random.Generator) -> Rows:
        if rows.source is not self.rows.source:  # A loader's batch finds partners in itself.
            return ClassPartners(rows)(rows, rng)
        group = rows.targets + 1
        drawn = (np.cumsum(self.sizes) - self.sizes)[group] + rng.integers(self.sizes[group])
        return rows.at(np.where(group > 0, self.rows.index[drawn], rows.index))


class NearPartners:
    """The end of a short random walk over the graph of each row's nearest neighbours.

    The codes can be no better than this graph, so likeness is measured with care: images by
    their edge directions; along the leading principal axes, half whitened; and with a penalty
    for hubs, rows that are near to everything.
    """

    def __init__(
        self, rows: Rows, image_shape: tuple[int, ...] | None, rng: np.random.Generator
    ) -> None:
        self.image_shape, self.pool_is_all = image_shape, len(rows) <= POOL
        self.pool = rows[np.sort(rng.choice(len(rows), min(len(rows), POOL), replace=False))]
        spread = self._describe(self.pool.sample(rng, 4000))
        self.mean = spread.mean(0)
        axes, variances = principal_axes(spread - self.mean, _AXES)
        self.axes = axes.T * variances**-0.25
        self.points = torch.cat([self._embed(chunk) for chunk in self.pool.chunks()])
        # On few rows, many neighbours and long walks would stray into other clusters.
        self.k = int(np.clip(len(self.pool) // 20, 1, _NEAREST))
        self.hops = 3 if len(self.pool) >= 2000 else 2
        self.hubness_penalty = torch.zeros(len(self.pool))
        self.hubness_penalty = self._nearest(self.points, own=True)[0].mean(1) / 2
        self.graph = self._nearest(self.points, own=True)[1].numpy()

    def __call__(self, rows: Rows, rng: np.random.Generator) -> Rows:
        if self.pool_is_all and rows.source is self.pool.source:
            near = self.graph[np.searchsorted(self.pool.index, rows.index)]
        else:
            near = self._nearest(self._embed(rows), own=False)[1].numpy()
        for _ in range(self.hops):
            reached = near[np.arange(len(near)), rng.integers(self.k, size=len(near))]
            near = self.graph[reached]
        return self.pool[reached]

    def _describe(self, rows: Rows) -> Tensor:
        if has_edges(self.image_shape) and not rows.preprocessor.find(Edges):
            return edge_features(rows.raw().float(), self.image_shape)
        return unit_rows(rows.load()[0]).float()

    def _embed(self, rows: Rows) -> Tensor:
        return unit_rows((self._describe(rows) - self.mean) @ self.axes)

    def _nearest(self, points: Tensor, own: bool) -> tuple[Tensor, Tensor]:
        # One buffer: fresh ones, between the small results, would fragment the heap.
        found, room = [], points.new_empty(min(len(points), 256), len(self.points))
        for start in range(0, len(points), 256):
            block = points[start : start + 256]
            likeness = torch.addmm(
                -self.hubness_penalty, block, self.points.T, out=room[: len(block)]
            )
            if own:
                likeness.diagonal(start).fill_(-2)
            found.append(likeness.topk(self.k))
        return torch.cat([f.values for f in found]), torch.cat([f.indices for f in found])
