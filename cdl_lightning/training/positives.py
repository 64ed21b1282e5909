"""Positives for contrastive training: another row from the same class, or from close by."""

import numpy as np

from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.neighbours import Graph, Metric, best_metric

# Neighbours are sought within a sample of this size, so the search is linear in the rows.
POOL = 12_000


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

    ``rows`` must be in their source's order.
    """

    def __init__(
        self,
        rows: Rows,
        image_shape: tuple[int, ...] | None,
        rng: np.random.Generator,
        metric: Metric | None = None,
    ) -> None:
        distinct = rows.distinct() if len(rows.distinct()) > 2 else rows
        size = min(len(distinct), POOL)
        self.pool = distinct[np.sort(rng.choice(len(distinct), size, replace=False))]
        self.metric = metric or best_metric(self.pool, image_shape, rng)
        self.graph = Graph(self.metric(self.pool))
        self.hops = 4 if len(self.pool) >= 2000 else 2  # On few rows, long walks would stray.

    def __call__(self, rows: Rows, rng: np.random.Generator) -> Rows:
        places = np.searchsorted(self.pool.index, rows.index).clip(0, len(self.pool) - 1)
        near = self.graph.neighbours[places]
        outside = (self.pool.index[places] != rows.index) | (rows.source is not self.pool.source)
        if outside.any():
            near[outside] = self.graph.nearest(self.metric(rows[outside]))
        for _ in range(self.hops):
            reached = near[np.arange(len(near)), rng.integers(self.graph.k, size=len(near))]
            near = self.graph.neighbours[reached]
        return self.pool[reached]
