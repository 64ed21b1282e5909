"""Anomaly scores, from the residuals of an ensemble of small dictionaries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import code_with
from cdl_lightning.data.rows import Masked
from cdl_lightning.dictionary.groups import atoms_by_group, group_residuals
from cdl_lightning.jobs.detection.reasons import Explanation, at_fault, explanation
from cdl_lightning.model.model import Dictionary, Head, Model
from cdl_lightning.model.scores import detection_scores


@dataclass(frozen=True, eq=False)
class Detector(Head):
    """Scores a row by its mean residual over the members of an ensemble."""

    threshold: float = math.inf
    keeps_unseen_levels = True

    def anomaly_score(self, model: Model, x: Any, mask: Any = None) -> ndarray:
        blocks = model.blocks(x, mask)
        return torch.cat([self.scores(model.dictionary, *block) for block in blocks]).numpy()

    def predict(self, model: Model, x: Any, mask: Any = None) -> ndarray:
        return np.where(self.anomaly_score(model, x, mask) > self.threshold, -1, 1)

    def evaluate(self, model: Model, x: Any, y: Any) -> dict[str, Any]:
        return detection_scores(self.anomaly_score(model, x), self.threshold, y)

    def feature_shares(self, model: Model, x: Any, mask: Any = None) -> ndarray:
        return torch.cat([self._shares(model, rows) for _, rows in model.blocks(x, mask)]).numpy()

    def explain(self, model: Model, x: Any, mask: Any = None) -> list[Explanation]:
        """For each row: the columns at fault, what they hold, and what the detector expected."""
        block, found = model.read(x), list[Explanation]()
        unseen: dict[int, dict[int, str]] = {}
        for (row, place), text in block.unseen.items():
            unseen.setdefault(row, {})[place] = text
        for raw, rows in model.blocks(block, mask):
            shares = self._shares(model, rows) * ~raw.isnan()
            shares *= at_fault(shares)
            others = raw.masked_fill(shares > 0, torch.nan)
            expected = self.expected(model.dictionary, model.preprocess(others))
            for parts in zip(raw, model.preprocessor.invert(expected, others), shares, strict=True):
                found.append(explanation(model.schema, *parts, unseen.get(len(found), {})))
        return found

    def member_scores(self, dictionary: Dictionary, raw: Tensor, rows: Masked) -> Tensor:
        """(rows, members): the residual's norm, scaled up for any missing cells."""
        norms = torch.stack([left.norm(dim=1) for left in self._residuals(dictionary, rows)], 1)
        known = (~raw.isnan()).sum(1, keepdim=True).clamp_min(1)
        return norms * (raw.shape[1] / known.double()).sqrt()

    def scores(self, dictionary: Dictionary, raw: Tensor, rows: Masked) -> Tensor:
        """Nothing shows that a row with no values is normal, so it is just above the threshold."""
        scores = self.member_scores(dictionary, raw, rows).mean(1)
        return scores.masked_fill_(raw.isnan().all(1), 1.001 * self.threshold + 1e-9)

    def _shares(self, model: Model, rows: Masked) -> Tensor:
        """Each input column's share of the score."""
        if not model.preprocessor.keeps_columns:
            raise ValueError("this model scores features of its own, not the input's columns")
        dictionary, sources = model.dictionary, model.preprocessor.sources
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
