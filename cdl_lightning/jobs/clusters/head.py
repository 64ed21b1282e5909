"""Assigns new rows to the clusters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.model.classifier import Classifier
from cdl_lightning.model.model import Dictionary


@dataclass(frozen=True, eq=False, kw_only=True)
class Clusters(Classifier):
    """The logits are ``features @ coefficients + intercept``."""

    coefficients: Tensor
    intercept: Tensor
    uses_codes: bool
    """If so, the features are the unit row and its unit code; else the row, as in a table."""

    def features(self, dictionary: Dictionary, x: Tensor, mask: Tensor | None) -> Tensor:
        if not self.uses_codes:
            return x
        return torch.cat([unit_rows(x), unit_rows(dictionary.code(x, mask).to_dense())], 1)

    def class_logits(self, dictionary: Dictionary, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.features(dictionary, x, mask) @ self.coefficients.double() + self.intercept
