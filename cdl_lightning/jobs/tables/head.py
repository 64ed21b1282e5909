"""Kernel ridge regression on prototypes (the Nyström approximation), with a Matérn 3/2 kernel.

The kernel is ``k(x, p) = (1 + d) exp(-d)``, where ``d = ||w * (x - p)||`` and w has a weight for
each column. With K the rows' kernel with the prototypes and Kp that among the prototypes, the
coefficients A minimise ``||Y - K A||^2 + ridge * trace(A' Kp A)`` for centred one-hot labels Y.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.rows import Rows
from cdl_lightning.model.classifier import Classifier
from cdl_lightning.model.model import Dictionary

_BLOCK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class MaternKernel:
    column_weights: Tensor
    ridge: Tensor
    """The noise that the labels are taken to have."""

    @classmethod
    def plain(cls, x: Tensor) -> MaternKernel:
        """Equal column weights, for a typical distance of about 1.4."""
        weight = math.sqrt(1 / max(float(x.var(0, correction=0).sum()), 1e-12))
        return cls(x.new_full(x.shape[1:], weight), x.new_tensor(0.1))

    def __call__(self, x: Tensor, others: Tensor) -> Tensor:
        x, others = x * self.column_weights.to(x), others * self.column_weights.to(x)
        squares = x.square().sum(1, keepdim=True) + others.square().sum(1)
        squares = torch.addmm(squares, x, others.T, alpha=-2)
        distances = squares.clamp_min(8 * torch.finfo(x.dtype).eps).sqrt()
        return (1 + distances) * (-distances).exp()

    def coefficients(
        self, x: Tensor, labels: Tensor, prototypes: Tensor, repeats: float = 1
    ) -> Tensor:
        """(atoms, classes), for ``labels`` of mean zero. Each row stands ``repeats`` times."""
        prototypes = prototypes.double()
        gram, sums = (
            self(prototypes, prototypes).mul_(float(self.ridge) * repeats),
            0 * labels[:1].double(),
        )
        for block, part in zip(x.split(_BLOCK_ROWS), labels.split(_BLOCK_ROWS), strict=True):
            similarities = self(block.double(), prototypes)
            gram, sums = (
                gram.addmm_(similarities.T, similarities),
                sums + similarities.T @ part.double(),
            )
        gram.diagonal().add_(1e-10 * gram.diagonal().max())
        return torch.cholesky_solve(sums, torch.linalg.cholesky(gram)).contiguous()

    def leave_one_out(self, x: Tensor, labels: Tensor) -> Tensor:
        """Each row's estimate of its ``labels``, with all the other rows as the atoms."""
        gram = self(x, x) + self.ridge * torch.eye(len(x)).to(x)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        return labels - inverse @ labels / inverse.diagonal()[:, None]


def centred_one_hot(targets: np.ndarray, n_classes: int) -> tuple[Tensor, Tensor]:
    """One-hot rows less their mean, and that mean."""
    hot = F.one_hot(torch.as_tensor(targets), n_classes).float()
    return hot - hot.mean(0), hot.mean(0)


def typical_rows(rows: Rows, count: int, kernel: MaternKernel, rng: np.random.Generator) -> Tensor:
    """``count`` of a class's rows, each blended with as many neighbours as it has to stand for."""
    x = rows.distinct().sample(rng, 32 * count).load()[0].float()
    chosen = torch.from_numpy(rng.permutation(len(x)))[torch.arange(count) % len(x)]
    n_nearest = min(len(x), max(3, len(x) // count))
    nearest = kernel(x[chosen, :-1], x[:, :-1]).topk(n_nearest).indices
    return (x[chosen] + x[nearest].sum(1)) / (1 + n_nearest)


def prototypes_of(atoms: Tensor, constant: Tensor | float) -> Tensor:
    """Unit atoms as rows of the table: their last entry stands for the appended ``constant``."""
    return atoms[:, :-1] * (constant / atoms[:, -1:])


def atoms_at(prototypes: Tensor, constant: float) -> Tensor:
    return unit_rows(F.pad(prototypes, (0, 1), value=constant))


@dataclass(frozen=True, eq=False, kw_only=True)
class PrototypeClassifier(Classifier):
    """The logits are ``kernel(x, prototypes) @ coefficients + intercept``."""

    column_weights: Tensor
    ridge: Tensor
    coefficients: Tensor
    intercept: Tensor
    """The classes' shares among the rows that the coefficients were fitted on."""

    @property
    def kernel(self) -> MaternKernel:
        return MaternKernel(self.column_weights, self.ridge)

    def class_logits(self, dictionary: Dictionary, x: Tensor, mask: Tensor | None) -> Tensor:
        prototypes = prototypes_of(dictionary.atoms, x[0, -1] if len(x) else 1)
        return self.kernel(x[:, :-1], prototypes) @ self.coefficients + self.intercept
