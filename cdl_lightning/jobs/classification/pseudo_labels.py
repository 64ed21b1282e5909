"""Pseudo-labels by label propagation, so that unlabelled rows join a classifier's training."""

import math

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from cdl_lightning.base.linear import whitening_matrix
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import class_means, unit_rows
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.labels import UNLABELLED
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.split import Split
from cdl_lightning.data.statistics import principal_axes, shortened
from cdl_lightning.dictionary.neighbours import Graph
from cdl_lightning.training.fit_data import PseudoLabels

# The graph holds the labelled rows and others up to this many in all.
_POOL = 5000
# With up to this many labels a class, too few are held out to judge by.
_FEW = 20
_AXES, _ROUNDS, _EM_STEPS = 128, 3, 20
# The weight of the neighbours against a row's own estimate; the share of labels that is kept.
_SPREAD, _KEPT = 0.9, 0.7
# Between these total variation distances, estimated class shares take over from the labels' own.
_CLEARLY_DIFFERENT = 0.15, 0.25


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

    final = filled(spread_labels(points, targets)[1])
    return PseudoLabels(dataset, filled(np.where(held, targets, for_validation)), final)


def embed(x: Tensor) -> Tensor:
    """The rows along their leading principal axes, a little whitened."""
    x = shortened(x - x.median(0).values).float()
    x = x - x.mean(0)
    axes, variances = principal_axes(x, _AXES)
    return x @ axes.T * variances**-0.15


def spread_labels(points: Tensor, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every row's likeliest class; and ``targets`` with the surer ones filled in.

    Each round whitens within the present classes, classifies by their means, and propagates
    those probabilities over the kNN graph.
    """
    known, sure = targets >= 0, targets
    given = np.eye(int(targets.max()) + 1)[targets[known]]
    shares, points = _class_shares(points, torch.from_numpy(targets)), unit_rows(points)
    n_scalings = 4 if np.allclose(shares, given.mean(0)) else 40  # They may have far to go.
    for _ in range(_ROUNDS):
        whitened, own = _by_class_means(points, torch.from_numpy(sure))
        own[known], graph = given, _graph(whitened)
        chances = own
        for _ in range(20):
            chances = _SPREAD * (graph @ chances) + (1 - _SPREAD) * own
            chances[known] = given
        for _ in range(n_scalings):  # Toward those shares, so that no class swallows another.
            chances *= np.sqrt(shares / chances.mean(0))
            chances /= chances.sum(1, keepdims=True)
        best, sure = chances.argmax(1), np.full_like(targets, UNLABELLED)
        for group in range(given.shape[1]):
            members = np.flatnonzero(best == group)
            sure[members[np.argsort(-chances[members, group])[: int(_KEPT * len(members))]]] = group
        sure[known] = targets[known]
    return best, sure


def _class_shares(points: Tensor, targets: Tensor) -> np.ndarray:
    """Among all rows, by EM for a Gaussian mixture with one covariance, from the labelled rows on.

    Both its first step and its limit err toward the labelled rows' own shares, so the furthest
    estimate counts. It is noisy, and replaces those shares only where they clearly differ.
    """
    known, points, estimates = targets >= 0, points.double(), []
    given = torch.nn.functional.one_hot(targets[known]).double()
    members, rows = given, points[known]
    for _ in range(_EM_STEPS):
        means = members.T @ rows / members.sum(0)[:, None]
        within = (rows.T @ rows - (means.T * members.sum(0)) @ means) / len(rows)
        shrinkage, variance = 1 + len(within) / len(rows), within.diagonal().mean() + 1e-12
        covariance = (within + shrinkage * variance * torch.eye(len(within))) / (1 + shrinkage)
        slopes = torch.linalg.solve(covariance, means.T)
        logits = points @ slopes - (means * slopes.T).sum(1) / 2 + members.mean(0).log()
        members, rows = logits.softmax(1), points
        members[known] = given
        estimates.append(members.mean(0))
    distances = (torch.stack(estimates) - given.mean(0)).abs().sum(1) / 2
    low, high = _CLEARLY_DIFFERENT
    trust = ((distances.max() - low) / (high - low)).clamp(0, 1)
    return given.mean(0).lerp(estimates[distances.argmax()], trust).numpy()


def _by_class_means(points: Tensor, targets: Tensor) -> tuple[Tensor, np.ndarray]:
    known = targets >= 0
    within = points[known] - class_means(points[known], targets[known])[targets[known]]
    shrinkage = 0.5 * (1 + 4 * points.shape[1] / len(within))
    whitened = unit_rows(
        points @ whitening_matrix(within.T @ within / len(within), shrinkage, 1e-9)
    )
    cosines = whitened @ unit_rows(class_means(whitened[known], targets[known])).T
    gap = (cosines.amax(1) - cosines.mean(1)).mean().clamp_min(1e-9)
    return whitened, (10 * cosines / gap).double().softmax(1).numpy()


def _graph(points: Tensor) -> sparse.csr_array:
    """The symmetrised kNN graph as a stochastic matrix."""
    neighbours = Graph(points).neighbours
    starts = neighbours.shape[1] * np.arange(len(points) + 1)
    shape = len(points), len(points)
    edges = sparse.csr_array((np.ones(neighbours.size), neighbours.ravel(), starts), shape)
    edges = edges + edges.T
    return sparse.csr_array(edges / edges.sum(1)[:, None])
