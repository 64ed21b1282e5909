"""Kernel ridge regression on prototypes (the Nyström approximation), with a Matérn 3/2 kernel.

The kernel is ``k(x, p) = (1 + d) exp(-d)``, where ``d = ||w * (x - p)||`` and w has a weight for
each column. With K the rows' kernel with the prototypes and Kp that among the prototypes, the
coefficients A minimise ``||Y - K A||^2 + ridge * trace(A' Kp A)`` for centred one-hot labels Y.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.linear import solve_ridge
from cdl_lightning.model.body import ModelBody
from cdl_lightning.model.heads import ClassifyingHead

# The kernel is computed for this many rows at a time, so that its values stay in the cache.
_BLOCK_ROWS = 1024
_DEFAULT_RIDGE = 0.1
# Prototypes can repeat, so this share of the largest diagonal entry keeps their system solvable.
_JITTER = 1e-10


@dataclass(frozen=True, eq=False)
class MaternKernel:
    """The kernel's column weights, and the ridge of the regression that uses it."""

    column_weights: Tensor
    ridge: Tensor
    """The variance of the noise that the labels are taken to have."""

    @classmethod
    def plain(cls, x: Tensor) -> Self:
        """Equal column weights, at which two rows of ``x`` are typically about 1.4 apart."""
        total_variance = float(x.var(0, correction=0).sum())
        weight = math.sqrt(1 / max(total_variance, 1e-12))
        return cls(x.new_full(x.shape[1:], weight), ridge=x.new_tensor(_DEFAULT_RIDGE))

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """The kernel of each row of ``x`` with each row of ``y``, (len(x), len(y))."""
        x = x * self.column_weights.to(x)
        y = y * self.column_weights.to(x)
        squared_distances = x.square().sum(1, keepdim=True) + y.square().sum(1)
        squared_distances.addmm_(x, y.T, alpha=-2)
        # Rounding can give a negative square, and at 0 the root has no gradient.
        distances = squared_distances.clamp_min_(8 * torch.finfo(x.dtype).eps).sqrt_()
        decay = distances.neg().exp_()
        return decay.addcmul(distances, decay)  # This is (1 + d) exp(-d).

    def coefficients(
        self, x: Tensor, labels: Tensor, prototypes: Tensor, weights: Tensor
    ) -> Tensor:
        """A, (prototypes, classes), from the normal equations ``(K' W K + ridge Kp) A = K' W Y``.

        W has the rows' ``weights`` on its diagonal. The ``labels`` Y have a weighted mean of zero.
        """
        prototypes = prototypes.double()
        gram = self(prototypes, prototypes).mul_(float(self.ridge))
        right_side = prototypes.new_zeros(len(prototypes), labels.shape[1])
        for start in range(0, len(x), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            similarities = self(x[block].double(), prototypes)
            weighted_transpose = similarities.T * weights[block].double()
            gram.addmm_(weighted_transpose, similarities)
            right_side += weighted_transpose @ labels[block].double()
        return solve_ridge(gram, right_side, ridge=_JITTER * gram.diagonal().max()).contiguous()

    def leave_one_out(self, x: Tensor, labels: Tensor) -> Tensor:
        """Each row's estimate of its ``labels``, by exact kernel ridge regression on the others.

        With G the inverse of ``K + ridge I``, that of row i is ``Y[i] - (G Y)[i] / G[i, i]``.
        """
        gram = self(x, x) + self.ridge * torch.eye(len(x)).to(x)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        return labels - inverse @ labels / inverse.diagonal()[:, None]


class CentredLabels(NamedTuple):
    labels: Tensor
    """One-hot rows less their mean, (rows, classes)."""
    intercept: Tensor
    """That mean, which holds the classes' shares."""


def centred_one_hot(
    targets: np.ndarray, n_classes: int, weights: np.ndarray | None = None
) -> CentredLabels:
    """The class numbers ``targets`` as labels for a regression, of rows with these ``weights``."""
    one_hot = F.one_hot(torch.as_tensor(targets), n_classes).float()
    class_shares = torch.from_numpy(np.average(one_hot, axis=0, weights=weights)).float()
    return CentredLabels(labels=one_hot - class_shares, intercept=class_shares)


@dataclass(frozen=True, eq=False, kw_only=True)
class PrototypeClassifier(ClassifyingHead):
    """The logits are ``kernel(x, prototypes) @ coefficients + intercept``."""

    prototypes: Tensor
    """Preprocessed rows, each the mean of a few rows of one class."""
    prototype_classes: Tensor
    column_weights: Tensor
    ridge: Tensor
    coefficients: Tensor
    """(prototypes, classes)."""
    intercept: Tensor
    """The classes' shares among the rows that the coefficients were fitted on."""

    @property
    def kernel(self) -> MaternKernel:
        return MaternKernel(self.column_weights, self.ridge)

    def class_logits(self, model: ModelBody, x: Tensor, mask: Tensor | None) -> Tensor:
        prototypes = self.prototypes.to(x)
        blocks = x.split(_BLOCK_ROWS)
        logits = [self.kernel(block, prototypes) @ self.coefficients for block in blocks]
        return torch.cat(logits) + self.intercept

    def patterns(self) -> Tensor:
        return self.prototypes

    def atom_groups(self) -> Tensor:
        return self.prototype_classes
