"""The heads that assign rows to clusters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.model.body import Dictionary, ModelBody
from cdl_lightning.model.heads import ClassifyingHead


@dataclass(frozen=True, eq=False, kw_only=True)
class Clusters(ClassifyingHead):
    """The logits are ``features @ coefficients + intercept``."""

    coefficients: Tensor
    intercept: Tensor
    uses_codes: bool
    """If so, the features are the unit row and its unit code; else the row, as in a table."""
    means: Tensor | None = None
    """Each cluster's mean preprocessed row. None where the model has a dictionary for its codes."""

    def features(self, model: ModelBody, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.uses_codes:
            return rows_and_codes(model.require_dictionary(), x, mask)
        return x

    def class_logits(self, model: ModelBody, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.features(model, x, mask) @ self.coefficients.double() + self.intercept

    def patterns(self) -> Tensor | None:
        return self.means


@dataclass(frozen=True, eq=False, kw_only=True)
class GraphClusters(Clusters):
    """Its features are the points of the kNN graph: ``unit((unit(x) - centre) @ axes)``."""

    centre: Tensor
    axes: Tensor
    """(features, components): principal axes, scaled so as to whiten."""
    uses_codes: bool = False

    def features(self, model: ModelBody, x: Tensor, mask: Tensor | None) -> Tensor:
        return unit_rows((unit_rows(x) - self.centre) @ self.axes.double())


def rows_and_codes(dictionary: Dictionary, x: Tensor, mask: Tensor | None) -> Tensor:
    """Each unit row, with its dense unit code beside it."""
    return torch.cat([unit_rows(x), unit_rows(dictionary.code(x, mask).to_dense())], 1)
