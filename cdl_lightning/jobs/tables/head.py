"""A table's classifier: kernel ridge regression on the prototypes."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from cdl_lightning.jobs.tables.kernel import MaternKernel, prototypes_of
from cdl_lightning.model.classifier import Classifier
from cdl_lightning.model.model import Dictionary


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
