"""Anomaly scores, from the residuals of an ensemble of small dictionaries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import code_with
from cdl_lightning.data.rows import Masked
from cdl_lightning.dictionary.groups import atoms_by_group, group_residuals
from cdl_lightning.model.atoms import Dictionary


@dataclass(frozen=True, eq=False)
class Detector:
    groups: Tensor
    """Each atom's member of the ensemble."""
    threshold: float = math.inf

    def member_scores(self, dictionary: Dictionary, raw: Tensor, rows: Masked) -> Tensor:
        """(rows, members): the residual's norm, scaled up for any missing cells."""
        norms = torch.stack([left.norm(dim=1) for left in self._residuals(dictionary, rows)], 1)
        known = (~raw.isnan()).sum(1, keepdim=True).clamp_min(1)
        return norms * (raw.shape[1] / known.double()).sqrt()

    def scores(self, dictionary: Dictionary, raw: Tensor, rows: Masked) -> Tensor:
        """Nothing shows that a row with no values is normal, so it is just above the threshold."""
        scores = self.member_scores(dictionary, raw, rows).mean(1)
        return scores.masked_fill_(raw.isnan().all(1), 1.001 * self.threshold + 1e-9)

    def shares(self, dictionary: Dictionary, rows: Masked, sources: Tensor) -> Tensor:
        """Each input column's share of the score; ``sources`` names it for each coded column."""
        parts = sum(
            left.norm(dim=1, keepdim=True) * unit_rows(left[:, : len(sources)]).square()
            for left in self._residuals(dictionary, rows)
        )
        # A perfect fit is shared evenly.
        total = rows[0].new_full((len(rows[0]), int(sources.max()) + 1), 1e-300)
        total.index_add_(1, sources, torch.as_tensor(parts))
        return total / total.sum(1, keepdim=True)

    def expected(self, dictionary: Dictionary, rows: Masked) -> Tensor:
        """What the members make of the rows from their visible entries, in the mean."""
        members = [dictionary.atoms[own] for own in atoms_by_group(self.groups)]
        made = (code_with(dictionary.coder, rows[0], own, rows[1]).decode(own) for own in members)
        return torch.as_tensor(sum(made)) / len(members)

    def _residuals(self, dictionary: Dictionary, rows: Masked) -> Iterator[Tensor]:
        return group_residuals(*rows, dictionary.atoms, self.groups, dictionary.coder)
