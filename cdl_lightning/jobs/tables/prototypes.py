"""A table's prototypes: the means of small, disjoint clusters of one class's rows.

This is microaggregation. No row is in two clusters, so no sum of the means gives a row back.
"""

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.tensors import class_means
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.tables.head import MaternKernel

# A prototype is the mean of at least this many rows, so that it gives none of them away.
_MIN_CLUSTER_ROWS = 3
# A large class is sampled down to this many rows for each of its prototypes.
_SAMPLED_ROWS_PER_PROTOTYPE = 8


def max_prototypes(class_sizes: np.ndarray) -> np.ndarray:
    """The number of different prototypes that each class's rows can make, which is at least 1."""
    return (class_sizes // _MIN_CLUSTER_ROWS).clip(min=1)


def find_prototypes(
    rows: Rows, quotas: np.ndarray, kernel: MaternKernel, rng: np.random.Generator
) -> Tensor:
    """``quotas[c]`` prototypes for each class c in turn, clustered by the ``kernel``'s distance."""
    prototypes = []
    for class_rows, quota in zip(rows.by_class(), quotas, strict=True):
        sample = class_rows.distinct().thinned(rng).sample(rng, _SAMPLED_ROWS_PER_PROTOTYPE * quota)
        x = _load_floats(sample)
        if len(x) < _MIN_CLUSTER_ROWS:  # So few cannot hide each other.
            x = _nearest_rows_of_any_class(x.mean(0), rows, rng)
        prototypes.append(_cluster_means(x, quota, kernel, rng))
    return torch.cat(prototypes)


def _load_floats(rows: Rows) -> Tensor:
    x, _ = rows.load()
    return x.float()


def _nearest_rows_of_any_class(centre: Tensor, rows: Rows, rng: np.random.Generator) -> Tensor:
    """Just enough rows for one cluster: those of a sample that are nearest to ``centre``."""
    x = _load_floats(rows.distinct().sample(rng))
    nearest_first = (x - centre).norm(dim=1).argsort()
    return x[nearest_first[:_MIN_CLUSTER_ROWS]]


def _cluster_means(
    x: Tensor, n_means: int, kernel: MaternKernel, rng: np.random.Generator
) -> Tensor:
    """The means of ``n_means`` clusters. They repeat if the rows are too few for so many."""
    n_clusters = max(1, min(n_means, len(x) // _MIN_CLUSTER_ROWS))
    points = x * kernel.column_weights.to(x)
    cluster_of_row = _equal_clusters(points.numpy(), n_clusters, rng)
    means = class_means(x, torch.from_numpy(cluster_of_row))
    return means[torch.arange(n_means) % n_clusters]


def _equal_clusters(points: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Each point's cluster, among clusters whose sizes differ by at most one.

    Each cluster in turn takes a random free point, and the free points that are nearest to it.
    """
    n_points = len(points)
    cluster_sizes = np.diff(np.linspace(0, n_points, n_clusters + 1).astype(int))
    squared_lengths = np.square(points).sum(1)
    random_order = iter(rng.permutation(n_points))

    cluster_of_point = np.full(n_points, -1)
    for cluster, size in enumerate(cluster_sizes):
        is_free = cluster_of_point < 0
        centre = next(index for index in random_order if is_free[index])
        # These are squared distances, less the centre's squared length, which changes no order.
        distances = np.where(is_free, squared_lengths - 2 * points @ points[centre], np.inf)
        distances[centre] = -np.inf
        members = np.argpartition(distances, size - 1)[:size]
        cluster_of_point[members] = cluster
    return cluster_of_point
