"""The heads that assign rows to clusters."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import LARGEST_VALUE, unit_rows
from cdl_lightning.data.preprocessing.steps import Impute, Standardise
from cdl_lightning.data.schema import RowSource
from cdl_lightning.model.body import Dictionary, ModelBody, UserInput
from cdl_lightning.model.heads import ClassifyingHead

# These steps are linear in a row with no missing cell, which imputation leaves as it is.
_LINEAR_STEPS = (Standardise, Impute)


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

    def class_numbers(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        """Whole rows of plain numbers need no preprocessing, which the coefficients can absorb."""
        from cdl_lightning.kernels.linear_scores import UNDECIDED, highest_scores

        block = model.read(x)
        if mask is not None or not self._is_linear_in(model, block.rows):
            return super().class_numbers(model, block, mask)
        standardise = model.preprocessor.find(Standardise) or Standardise()
        coefficients, intercept = standardise.absorbed_by(
            self.coefficients.double(), self.intercept.double()
        )
        weights = np.ascontiguousarray(coefficients.numpy().T)
        numbers = highest_scores(block.rows, weights, intercept.numpy(), LARGEST_VALUE)
        if (numbers == UNDECIDED).any():  # The general way fills in gaps, and names a bad value.
            return super().class_numbers(model, block)
        return numbers

    def _is_linear_in(self, model: ModelBody, rows: RowSource) -> bool:
        """Whether a whole row's cluster is that of its highest linear score."""
        is_plain_array = type(rows) is ndarray and rows.dtype == float and rows.flags.c_contiguous
        are_steps_linear = all(type(step) in _LINEAR_STEPS for step in model.preprocessor.steps)
        is_head_linear = type(self) is Clusters and not self.uses_codes and self.offsets is None
        trusts_whole_rows = self.trust is None or self.trust.numpy()[1, -1] == 1
        return is_plain_array and are_steps_linear and is_head_linear and trusts_whole_rows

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
