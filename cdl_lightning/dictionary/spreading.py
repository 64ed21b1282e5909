"""Guessing the labels of unlabelled rows from their neighbours."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.labels import UNLABELLED
from cdl_lightning.data.statistics import principal_axes, shortened

_AXES, _NEAREST, _ROUNDS = 128, 10, 3
# The weight of the neighbours against a row's own guess; the share of guesses that is kept.
_SPREAD, _KEPT = 0.9, 0.7


def embed(x: Tensor) -> Tensor:
    """Unit rows along the leading principal axes, a little whitened."""
    x = shortened(x - x.median(0).values).float()
    x = x - x.mean(0)
    axes, variances = principal_axes(x, _AXES)
    return unit_rows(x @ axes.T * variances**-0.15)


def spread_labels(points: Tensor, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every row's likeliest class; and ``targets`` with the surer ones filled in.

    Each round whitens within the classes as they stand, guesses by the class means, and spreads
    those guesses over the graph of nearest neighbours.
    """
    known, sure = targets >= 0, targets
    given = np.eye(int(targets.max()) + 1)[targets[known]]
    for _ in range(_ROUNDS):
        whitened, own = _guess_by_means(points, torch.from_numpy(sure), given.shape[1])
        own[known], graph = given, _graph(whitened)
        chances = own
        for _ in range(20):
            chances = _SPREAD * (graph @ chances) + (1 - _SPREAD) * own
            chances[known] = given
        for _ in range(4):  # Most of the way to the labels' shares, so no class swallows another.
            chances *= np.sqrt(given.mean(0) / chances.mean(0))
            chances /= chances.sum(1, keepdims=True)
        best, sure = chances.argmax(1), np.full_like(targets, UNLABELLED)
        for group in range(given.shape[1]):
            members = np.flatnonzero(best == group)
            sure[members[np.argsort(-chances[members, group])[: int(_KEPT * len(members))]]] = group
        sure[known] = targets[known]
    return best, sure


def _guess_by_means(points: Tensor, targets: Tensor, n_classes: int) -> tuple[Tensor, np.ndarray]:
    known = targets >= 0
    members = F.one_hot(targets[known], n_classes).T.to(points)
    members /= members.sum(1, keepdim=True)
    within = points[known] - (members @ points[known])[targets[known]]
    variances, axes = torch.linalg.eigh(within.T @ within / len(within))
    ridge = 0.5 * variances.mean() * (1 + 4 * len(variances) / len(within)) + 1e-9
    whitened = unit_rows(points @ axes * (variances + ridge).rsqrt())
    cosines = whitened @ unit_rows(members @ whitened[known]).T
    gap = (cosines.amax(1) - cosines.mean(1)).mean().clamp_min(1e-9)
    return whitened, (10 * cosines / gap).double().softmax(1).numpy()


def _graph(points: Tensor) -> sparse.csr_array:
    """Each row's weights of its neighbours, with a penalty for hubs, which are near to all."""
    cosines, k = (points @ points.T).fill_diagonal_(-2), min(_NEAREST, max(1, len(points) // 20))
    nearest = cosines.sub_(cosines.topk(k).values.mean(1) / 2).topk(k).indices.numpy().ravel()
    starts = k * np.arange(len(points) + 1)
    edges = sparse.csr_array((np.ones(len(nearest)), nearest, starts), cosines.shape)
    edges = edges + edges.T
    return sparse.csr_array(edges / edges.sum(1)[:, None])
