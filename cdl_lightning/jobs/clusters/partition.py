"""k-means on points that are averaged over their kNN graph, and the choice of k.

A partition is judged by the share of the graph's edges that it cuts, over that share for rows with
no clusters: a gap statistic. The chosen k has a low ratio and a high ``1 - sum(shares ** 2)``.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import class_means, nearest, unit_rows
from cdl_lightning.dictionary.neighbours import Graph

_CANDIDATES = (*range(2, 13), 14, 16, 19, 22, 26, 30, 35, 40, 47, 55, 65, 77, 90, 105)
_FEWEST_ROWS, _MICRO_CLUSTERS = 10, 400
# Steps of averaging over the graph, and the weight of the codes beside the points.
_DIFFUSION_STEPS, _CODES = 8, 0.5
# Clusters are clear if they cut less than this share of what is cut in rows without any.
CLEAR = 0.55


class Candidate(NamedTuple):
    n_clusters: int
    cut_ratio: float
    merit: float


def diffused(points: Tensor, codes: Tensor) -> Tensor:
    """Unit ``points`` beside their unit ``codes``, averaged over their symmetric kNN graph."""
    x = unit_rows(torch.cat([points, _CODES * codes], 1))
    near = torch.from_numpy(Graph(x).neighbours)
    starts = torch.arange(len(near)).repeat_interleave(near.shape[1])
    for _ in range(_DIFFUSION_STEPS):
        x = unit_rows(F.embedding_bag(near, x, mode="sum").index_add_(0, near.flatten(), x[starts]))
    return x


def k_means(x: Tensor, k: int, rng: np.random.Generator) -> Tensor:
    """The labels of the best of several starts by greedy k-means++, which are drawn together."""
    n_starts, lengths = int(np.clip(200 // k, 2, 10)), x.square().sum(1)
    generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
    starts = torch.arange(n_starts)
    closest, chosen = torch.full((n_starts, len(x)), 4 * float(lengths.max()) + 1), []
    for number in range(k):
        tried = torch.multinomial(closest + 1e-12, 6 if number else 1, True, generator=generator)
        distances = (x[tried] @ x.T).mul_(-2).add_(lengths).add_(lengths[tried, None])
        distances = distances.clamp_min_(0).minimum(closest[:, None])
        best = distances.sum(2).argmin(1)
        closest = distances[starts, best]
        chosen.append(tried[starts, best])
    found = [_lloyd(x, x[seeds], 30) for seeds in torch.stack(chosen, 1)]
    return max(found, key=lambda labels: class_means(x, labels)[labels].square().sum())


def ranked_counts(
    points: Tensor, x: Tensor, null: Tensor, null_x: Tensor, k: int | None, rng: np.random.Generator
) -> list[Candidate]:
    """The numbers of clusters, the best first; or just ``k``.

    ``x`` is what is clustered, and its ``points`` give the graph. The ``null`` has no clusters.
    A table's ``x`` is its ``points``. There a useless column cuts few edges, so cuts count more.
    """
    counts = [k] if k else [c for c in _CANDIDATES if c <= max(len(x) // _FEWEST_ROWS, 2)]
    cuts, variety = _cuts(points, x, counts, rng)
    null_cuts, null_variety = _cuts(null, null_x, counts, rng)
    # A few edges more or less mean nothing.
    ratios = (cuts / variety + 3 / len(x)) / (null_cuts / null_variety + 3 / len(x))
    merits = (1 - ratios) ** (5 if x is points else 1) * variety
    found = map(Candidate, counts, ratios.tolist(), merits.tolist())
    return sorted(found, key=lambda candidate: -candidate.merit)


def _cuts(points: Tensor, x: Tensor, counts: Sequence[int], rng: np.random.Generator) -> ndarray:
    """For each count: the share of the edges that are cut, and that of all pairs of rows."""
    from scipy.cluster.hierarchy import fcluster, linkage

    halves = points.square().sum(1, keepdim=True) / 2
    queries, targets = F.pad(points, (0, 1), value=1), torch.cat([points, -halves], 1)
    near = nearest(queries, targets, int(np.clip(len(x) // 20, 1, 10)), skip_self=True)[1]
    n_micro = min(max(min(len(x) // 3, _MICRO_CLUSTERS), 2 * counts[-1]), len(x))
    micro = _lloyd(x, x[rng.choice(len(x), n_micro, replace=False)])
    tree, found = linkage(class_means(x, micro), "ward") if micro.any() else None, []
    for count in counts:
        merged = torch.tensor([0] if tree is None else fcluster(tree, count, "maxclust"))[micro]
        labels = _lloyd(x, class_means(x, merged.unique(return_inverse=True)[1]))
        variety = 1 - float((labels.bincount() / len(x)).square().sum())
        found.append((float((labels[near] != labels[:, None]).float().mean()), max(variety, 1e-9)))
    return np.array(found).T


def _lloyd(x: Tensor, centres: Tensor, steps: int = 4) -> Tensor:
    """The labels, which skip no number."""
    for _ in range(steps):
        labels = torch.addmm(-centres.square().sum(1) / 2, x, centres.T).numpy().argmax(1)
        labels = torch.from_numpy((np.bincount(labels) > 0).cumsum()[labels] - 1)
        if torch.equal(centres, centres := class_means(x, labels)):
            break
    return labels


def without_clusters(
    x: Tensor,
    rng: np.random.Generator,
    sources: Tensor | None = None,
    discrete: Tensor | None = None,
) -> Tensor:
    """A Gaussian like ``x``; but its ``discrete`` input columns are shuffled, each by itself."""
    values, vectors = torch.linalg.eigh(torch.atleast_2d(x.double().T.cov()))
    noise = torch.from_numpy(rng.standard_normal(x.shape))
    null = (noise @ (vectors * values.clamp_min(0).sqrt()).T).float() + x.mean(0)
    for source in () if sources is None else sources[discrete].unique():
        null[:, sources == source] = x[:, sources == source][rng.permutation(len(x))]
    return null
