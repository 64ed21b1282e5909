"""k-means on points that are averaged over their kNN graph, and the merit of its partitions.

A partition is judged by a gap statistic: the share of the graph's edges that it cuts, over that
share in reference rows that have no clusters.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from cdl_lightning.base.tensors import class_means, nearest, unit_rows
from cdl_lightning.dictionary.neighbours import Graph

# All counts are cut from one hierarchy of this many small clusters, and then polished.
_MICRO_CLUSTERS = 400
_POLISHING_STEPS = 4
_K_MEANS_STEPS = 30
# Each point is averaged over the kNN graph so many times, which draws each cluster together.
_DIFFUSION_STEPS = 8
# Cuts are counted on a graph of this many neighbours, or with few rows one for every so many. With
# still fewer, a Gaussian cloud falls apart without a cut edge, and no clusters could do better.
_CUT_NEIGHBOURS = 10
_ROWS_PER_NEIGHBOUR = 6
# Clusters are clear if they cut less than this share of what is cut in the reference.
MOST_CLEAR_CUT_RATIO = 0.55


class Cloud(NamedTuple):
    """Rows in the two forms that a partition needs."""

    points: Tensor
    """They give the kNN graph whose cut edges are counted."""
    smoothed: Tensor
    """They are what k-means divides."""

    def part(self, positions: np.ndarray) -> "Cloud":
        return Cloud(self.points[positions], self.smoothed[positions])


class Candidate(NamedTuple):
    n_clusters: int
    cut_ratio: float
    merit: float


class _Cuts(NamedTuple):
    """For each number of clusters."""

    of_edges: np.ndarray
    """The share of the kNN graph's edges that join two clusters."""
    of_pairs: np.ndarray
    """The same share of all pairs of rows: ``1 - sum(cluster shares ** 2)``."""


def diffused(points: Tensor) -> Tensor:
    """Unit rows, averaged again and again over their symmetric kNN graph."""
    x = unit_rows(points)
    neighbours = torch.from_numpy(Graph(x).neighbours)
    edge_starts = torch.arange(len(x)).repeat_interleave(neighbours.shape[1])
    for _ in range(_DIFFUSION_STEPS):
        sums = F.embedding_bag(neighbours, x, mode="sum")
        sums.index_add_(0, neighbours.flatten(), x[edge_starts])  # The same edges, reversed.
        x = unit_rows(sums)
    return x


def k_means(x: Tensor, k: int, rng: np.random.Generator) -> Tensor:
    """The labels of the best of several starts by k-means++."""
    n_starts = int(np.clip(200 // k, 2, 10))
    seed = int(rng.integers(2**32))
    return _labels(KMeans(k, n_init=n_starts, max_iter=_K_MEANS_STEPS, random_state=seed), x)


def _polished(x: Tensor, centres: Tensor) -> Tensor:
    """The labels after a few steps of k-means from these centres."""
    return _labels(KMeans(len(centres), init=centres.numpy(), max_iter=_POLISHING_STEPS), x)


def _labels(estimator: KMeans, x: Tensor) -> Tensor:
    """They skip no number, even if equal rows have left a cluster empty."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        labels = estimator.fit_predict(x.numpy())
    return torch.from_numpy(np.unique(labels, return_inverse=True)[1])


def ranked_counts(
    rows: Cloud, reference: Cloud, counts: Sequence[int], rng: np.random.Generator, power: int = 1
) -> list[Candidate]:
    """These numbers of clusters, the best first.

    The merit is ``(1 - cut ratio) ** power * (1 - sum(cluster shares ** 2))``.
    """
    n_rows = len(rows.points)
    cuts = _cuts(rows, counts, rng)
    reference_cuts = _cuts(reference, counts, rng)

    slack = 3 / n_rows  # A few edges more or less mean nothing.
    relative_cut = cuts.of_edges / cuts.of_pairs + slack
    ratios = relative_cut / (reference_cuts.of_edges / reference_cuts.of_pairs + slack)
    merits = (1 - ratios) ** power * cuts.of_pairs
    candidates = map(Candidate, counts, ratios.tolist(), merits.tolist())
    return sorted(candidates, key=lambda candidate: -candidate.merit)


def _cuts(cloud: Cloud, counts: Sequence[int], rng: np.random.Generator) -> _Cuts:
    x = cloud.smoothed
    neighbours = _euclidean_neighbours(cloud.points)
    usual_n_micro = min(len(x) // 3, _MICRO_CLUSTERS)
    n_micro = min(max(usual_n_micro, 2 * max(counts)), len(x))
    micro_labels = _polished(x, x[rng.choice(len(x), n_micro, replace=False)])
    if not micro_labels.any():  # All rows are equal.
        return _Cuts(np.zeros(len(counts)), np.full(len(counts), 1e-9))
    # Ward's method takes no weights, so a large micro cluster stands in it several times.
    n_copies = (micro_labels.bincount() * n_micro // len(x)).clamp_min(1)
    hierarchy = linkage(class_means(x, micro_labels).repeat_interleave(n_copies, dim=0), "ward")
    leaf_of_row = (n_copies.cumsum(0) - 1)[micro_labels]

    of_edges = []
    of_pairs = []
    for count in counts:
        merged = torch.from_numpy(fcluster(hierarchy, count, "maxclust"))[leaf_of_row]
        labels = _polished(x, class_means(x, merged.unique(return_inverse=True)[1]))
        shares = labels.bincount() / len(x)
        of_edges.append(float((labels[neighbours] != labels[:, None]).float().mean()))
        of_pairs.append(max(1 - float(shares.square().sum()), 1e-9))
    return _Cuts(np.array(of_edges), np.array(of_pairs))


def _euclidean_neighbours(points: Tensor) -> Tensor:
    """The nearest y to x has the largest ``x . y - |y|^2 / 2``, which is one inner product."""
    queries = F.pad(points, (0, 1), value=1)
    candidates = torch.cat([points, -points.square().sum(1, keepdim=True) / 2], 1)
    n_neighbours = int(np.clip(len(points) // _ROWS_PER_NEIGHBOUR, 1, _CUT_NEIGHBOURS))
    return nearest(queries, candidates, n_neighbours, skip_self=True).indices


def gaussian_like(x: Tensor, rng: np.random.Generator) -> Tensor:
    """As many rows from one Gaussian with the mean and the covariance of ``x``."""
    variances, axes = torch.linalg.eigh(torch.atleast_2d(x.double().T.cov()))
    noise = torch.from_numpy(rng.standard_normal(x.shape))
    return (noise @ (axes * variances.clamp_min(0).sqrt()).T).float() + x.mean(0)
