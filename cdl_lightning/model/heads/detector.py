"""Anomaly scores, from the residuals of an ensemble of small dictionaries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.fingerprints import fingerprints
from cdl_lightning.data.rows import Masked
from cdl_lightning.dictionary.residuals import group_residuals
from cdl_lightning.model.atoms import Dictionary


@dataclass(frozen=True, eq=False)
class Detector:
    groups: Tensor
    """Each atom's member of the ensemble."""
    fitted_rows: Tensor
    """Fingerprints of the rows that each member was fitted on."""
    threshold: float = math.inf

    def scores(self, dictionary: Dictionary, raw: Tensor, rows: Masked) -> Tensor:
        """The mean over the ensemble of the residual's norm."""
        terms = [left.norm(dim=1) * weight for left, weight in self._votes(dictionary, raw, rows)]
        return torch.stack(terms, 1).sum(1)

    def shares(self, dictionary: Dictionary, raw: Tensor, rows: Masked) -> Tensor:
        total = torch.full_like(raw, 1e-300)  # A perfect fit is shared evenly.
        for left, weight in self._votes(dictionary, raw, rows):
            parts = unit_rows(left[:, : raw.shape[1]]).square()
            total += (left.norm(dim=1) * weight)[:, None] * parts
        return total / total.sum(1, keepdim=True)

    def _votes(
        self, dictionary: Dictionary, raw: Tensor, rows: Masked
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each member's residuals, and the weight that it has for each row.

        A member has no say on a row that it was fitted on, so a training row scores as a new
        one would. Rows with missing cells are scaled up to the full width.
        """
        marks = fingerprints(raw)
        weights = torch.stack([~torch.isin(marks, own) for own in self.fitted_rows]).double()
        known = (~raw.isnan()).sum(1).clamp_min(1)
        weights *= (raw.shape[1] / known.double()).sqrt() / weights.sum(0).clamp_min(1)
        lefts = group_residuals(*rows, dictionary.atoms, self.groups, dictionary.coder)
        return zip(lefts, weights, strict=True)
