"""Kernel ridge regression on prototypes (the Nyström approximation), with a Matérn 3/2 kernel.

The kernel is ``k(x, p) = (1 + d) exp(-d)``, where ``d = ||w * (x - p)||`` and w has a weight for
each column. With K the rows' kernel with the prototypes and Kp that among the prototypes, the
coefficients A minimise ``||Y - K A||^2 + ridge * trace(A' Kp A)`` for centred one-hot labels Y.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.linear import solve_ridge
from cdl_lightning.base.tensors import class_means
from cdl_lightning.model.body import ModelBody
from cdl_lightning.model.heads import ClassifyingHead

# A prototype is the mean of at least this many rows.
FEWEST_ROWS = 3
_CACHED_ROWS = 1024


@dataclass(frozen=True, eq=False)
class MaternKernel:
    column_weights: Tensor
    ridge: Tensor
    """The noise that the labels are taken to have."""

    @classmethod
    def plain(cls, x: Tensor) -> Self:
        """Equal column weights, for a typical distance of about 1.4."""
        weight = math.sqrt(1 / max(float(x.var(0, correction=0).sum()), 1e-12))
        return cls(x.new_full(x.shape[1:], weight), x.new_tensor(0.1))

    def __call__(self, x: Tensor, others: Tensor) -> Tensor:
        x, others = x * self.column_weights.to(x), others * self.column_weights.to(x)
        squares = x.square().sum(1, keepdim=True) + others.square().sum(1)
        squares = squares.addmm_(x, others.T, alpha=-2).clamp_min_(8 * torch.finfo(x.dtype).eps)
        decay = (distances := squares.sqrt_()).neg().exp_()
        return decay.addcmul(distances, decay)

    def coefficients(
        self, x: Tensor, labels: Tensor, prototypes: Tensor, weights: Tensor
    ) -> Tensor:
        """(atoms, classes), for ``labels`` whose weighted mean is zero."""
        prototypes = prototypes.double()
        gram, sums = self(prototypes, prototypes).mul_(float(self.ridge)), 0 * labels[:1].double()
        parts = (part.double().split(_CACHED_ROWS) for part in (x, labels, weights))
        for block, targets, weight in zip(*parts, strict=True):
            similarities = self(block, prototypes)
            weighted = similarities.T * weight
            gram, sums = gram.addmm_(weighted, similarities), sums + weighted @ targets
        return solve_ridge(gram, sums, ridge=1e-10 * gram.diagonal().max()).contiguous()

    def leave_one_out(self, x: Tensor, labels: Tensor) -> Tensor:
        """Each row's estimate of its ``labels``, with all the other rows as the atoms."""
        gram = self(x, x) + self.ridge * torch.eye(len(x)).to(x)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        return labels - inverse @ labels / inverse.diagonal()[:, None]


def centred_one_hot(
    targets: np.ndarray, n_classes: int, weights: np.ndarray | None = None
) -> tuple[Tensor, Tensor]:
    """One-hot rows less their mean, and that mean."""
    hot = F.one_hot(torch.as_tensor(targets), n_classes).float()
    mean = torch.from_numpy(np.average(hot, 0, weights)).float()
    return hot - mean, mean


def cluster_means(x: Tensor, count: int, kernel: MaternKernel, rng: np.random.Generator) -> Tensor:
    """The means of ``count`` disjoint clusters of about equally many rows (microaggregation).

    No row is in two clusters, so no sum of the means gives one back. If there are too few rows for
    ``FEWEST_ROWS`` in each, the means repeat.
    """
    n_clusters = max(1, min(count, len(x) // FEWEST_ROWS))
    points = (x * kernel.column_weights.to(x)).numpy()
    lengths, cluster = np.square(points).sum(1), np.full(len(x), -1)
    seeds = iter(rng.permutation(len(x)))
    for number, size in enumerate(np.diff(np.linspace(0, len(x), n_clusters + 1).astype(int))):
        seed = next(row for row in seeds if cluster[row] < 0)
        distances = np.where(cluster < 0, lengths - 2 * points @ points[seed], np.inf)
        distances[seed] = -np.inf
        cluster[np.argpartition(distances, size - 1)[:size]] = number
    return class_means(x, torch.from_numpy(cluster))[torch.arange(count) % n_clusters]


@dataclass(frozen=True, eq=False, kw_only=True)
class PrototypeClassifier(ClassifyingHead):
    """The logits are ``kernel(x, prototypes) @ coefficients + intercept``."""

    prototypes: Tensor
    """Preprocessed rows, each the mean of a few rows of one class."""
    prototype_classes: Tensor
    column_weights: Tensor
    ridge: Tensor
    coefficients: Tensor
    intercept: Tensor
    """The classes' shares among the rows that the coefficients were fitted on."""

    @property
    def kernel(self) -> MaternKernel:
        return MaternKernel(self.column_weights, self.ridge)

    def class_logits(self, model: ModelBody, x: Tensor, mask: Tensor | None) -> Tensor:
        prototypes = self.prototypes.to(x)
        parts = (self.kernel(rows, prototypes) for rows in x.split(_CACHED_ROWS))
        return torch.cat([part @ self.coefficients for part in parts]) + self.intercept

    def patterns(self) -> Tensor:
        return self.prototypes

    def atom_groups(self) -> Tensor:
        return self.prototype_classes
