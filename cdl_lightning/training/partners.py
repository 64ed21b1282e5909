"""Positives for contrastive training: another row from the same class, or from close by."""

from __future__ import annotations

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.edges import edge_features, has_edges
from cdl_lightning.data.preprocessing import principal_axes
from cdl_lightning.data.rows import Examples

# Neighbours are sought within a sample of this size, so the search is linear in the rows.
POOL = 10_000
_AXES, _NEAREST = 40, 10


class ClassPartners:
    """A random row of the same class; an unlabelled row is its own partner."""

    def __init__(self, rows: Examples) -> None:
        self.targets = rows.targets
        self.order = np.argsort(self.targets, kind="stable")
        self.sizes = np.bincount(self.targets + 1)

    def __call__(self, positions: ndarray, rng: np.random.Generator) -> ndarray:
        group = self.targets[positions] + 1
        drawn = (np.cumsum(self.sizes) - self.sizes)[group] + rng.integers(self.sizes[group])
        return np.where(group > 0, self.order[drawn], positions)


class NearPartners:
    """The end of a short random walk over the graph of each row's nearest neighbours.

    The codes can be no better than this graph, so likeness is measured with care: images by
    their edge directions; along the leading principal axes, half whitened; and with a handicap
    for hubs, rows that are near to everything.
    """

    def __init__(self, rows: Examples, rng: np.random.Generator) -> None:
        self.rows = rows
        self.pool = np.sort(rng.choice(len(rows), min(len(rows), POOL), replace=False))
        spread = self._describe(rows[self.pool].sample(rng, 4000))
        self.mean = spread.mean(0)
        axes, variances = principal_axes(spread - self.mean, _AXES)
        self.axes = axes.T * variances**-0.25
        self.points = torch.cat([self._embed(chunk) for chunk in rows[self.pool].chunks()])
        # On few rows, many neighbours and long walks would stray into other clusters.
        self.k = int(np.clip(len(self.pool) // 20, 1, _NEAREST))
        self.hops = 3 if len(self.pool) >= 2000 else 2
        self.handicap = torch.zeros(len(self.pool))
        self.handicap = self._nearest(self.points, own=True)[0].mean(1) / 2
        self.graph = self._nearest(self.points, own=True)[1].numpy()

    def __call__(self, positions: ndarray, rng: np.random.Generator) -> ndarray:
        if len(self.pool) == len(self.rows):
            near = self.graph[positions]
        else:
            near = self._nearest(self._embed(self.rows[positions]), own=False)[1].numpy()
        for _ in range(self.hops):
            reached = near[np.arange(len(near)), rng.integers(self.k, size=len(near))]
            near = self.graph[reached]
        return self.pool[reached]

    def _describe(self, rows: Examples) -> Tensor:
        assert rows.preprocessor is not None
        shape = rows.preprocessor.image_shape
        if has_edges(shape) and not rows.preprocessor.steps.edges:
            return edge_features(rows.raw().float(), shape)
        return unit_rows(rows.load()[0]).float()

    def _embed(self, rows: Examples) -> Tensor:
        return unit_rows((self._describe(rows) - self.mean) @ self.axes)

    def _nearest(self, points: Tensor, own: bool) -> tuple[Tensor, Tensor]:
        # One buffer: fresh ones, between the small results, would fragment the heap.
        found, room = [], points.new_empty(min(len(points), 256), len(self.points))
        for start in range(0, len(points), 256):
            block = points[start : start + 256]
            likeness = torch.addmm(-self.handicap, block, self.points.T, out=room[: len(block)])
            if own:
                likeness.diagonal(start).fill_(-2)
            found.append(likeness.topk(self.k))
        return torch.cat([f.values for f in found]), torch.cat([f.indices for f in found])
