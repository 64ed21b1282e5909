"""Pseudo-labels by label propagation, so that unlabelled rows join a classifier's training."""

import math

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import class_means, unit_rows
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.labels import UNLABELLED
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.split import Split
from cdl_lightning.data.statistics import principal_axes, shortened
from cdl_lightning.dictionary.neighbours import Graph
from cdl_lightning.training.plan import PseudoLabels

# The graph holds the labelled rows and others up to this many in all.
_POOL = 5000
# With up to this many labels a class, too few are held out to judge by.
_FEW = 20


def pseudo_label(
    dataset: Dataset, split: Split, steps: Preprocessing, accuracy: float, seed: int
) -> PseudoLabels | None:
    """None unless most rows are unlabelled, and propagation reaches ``accuracy``."""
    rows, rng = split.everything, numpy_stream(seed, "guesses")
    known = rows.targets >= 0
    if known.mean() > 0.5 or known.sum() > _POOL // 2:
        return None
    others = np.flatnonzero(~known)
    others = rng.choice(others, min(len(others), _POOL - known.sum()), replace=False)
    pool = np.sort(np.concatenate([np.flatnonzero(known), others]))
    raw, targets, held = rows[pool].raw(), rows[pool].targets, split.is_held_out[pool]
    points = embed(steps.fit(raw, None, dataset.schema)(raw)[0])
    best, for_validation = spread_labels(points, np.where(held, UNLABELLED, targets))
    if n_judges := int((judges := held & (targets >= 0)).sum()):
        right = (best == targets)[judges].sum()
        error = math.sqrt((right + 1) * (n_judges - right + 1) / (n_judges + 2) ** 3)
        doubt = 2 * error if known.sum() <= _FEW * (targets.max() + 1) else 0
        if right / n_judges + doubt < accuracy:
            return None

    def filled(labels: np.ndarray) -> np.ndarray:
        whole = rows.all_targets.copy()
        whole[pool] = labels
        return whole

    return PseudoLabels(
        dataset,
        filled(np.where(held, targets, for_validation)),
        filled(spread_labels(points, targets)[1]),
    )


_AXES, _ROUNDS = 128, 3
# The weight of the neighbours against a row's own estimate; the share of labels that is kept.
_SPREAD, _KEPT = 0.9, 0.7


def embed(x: Tensor) -> Tensor:
    """Unit rows along the leading principal axes, a little whitened."""
    x = shortened(x - x.median(0).values).float()
    x = x - x.mean(0)
    axes, variances = principal_axes(x, _AXES)
    return unit_rows(x @ axes.T * variances**-0.15)


def spread_labels(points: Tensor, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every row's likeliest class; and ``targets`` with the surer ones filled in.

    Each round whitens within the present classes, classifies by their means, and propagates
    those probabilities over the kNN graph.
    """
    known, sure = targets >= 0, targets
    given = np.eye(int(targets.max()) + 1)[targets[known]]
    for _ in range(_ROUNDS):
        whitened, own = _by_class_means(points, torch.from_numpy(sure))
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


def _by_class_means(points: Tensor, targets: Tensor) -> tuple[Tensor, np.ndarray]:
    known = targets >= 0
    within = points[known] - class_means(points[known], targets[known])[targets[known]]
    variances, axes = torch.linalg.eigh(within.T @ within / len(within))
    ridge = 0.5 * variances.mean() * (1 + 4 * len(variances) / len(within)) + 1e-9
    whitened = unit_rows(points @ axes * (variances + ridge).rsqrt())
    cosines = whitened @ unit_rows(class_means(whitened[known], targets[known])).T
    gap = (cosines.amax(1) - cosines.mean(1)).mean().clamp_min(1e-9)
    return whitened, (10 * cosines / gap).double().softmax(1).numpy()


def _graph(points: Tensor) -> sparse.csr_array:
    """The symmetrised kNN graph as a stochastic matrix."""
    neighbours = Graph(points).neighbours
    starts = neighbours.shape[1] * np.arange(len(points) + 1)
    edges = sparse.csr_array(
        (np.ones(neighbours.size), neighbours.ravel(), starts), (len(points),) * 2
    )
    edges = edges + edges.T
    return sparse.csr_array(edges / edges.sum(1)[:, None])
