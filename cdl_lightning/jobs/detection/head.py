"""Anomaly scores from the residuals of an ensemble, and their reasons in the columns' own units."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import code_with
from cdl_lightning.data.rows import Masked
from cdl_lightning.data.schema import Schema, in_words, rounded
from cdl_lightning.dictionary.groups import atoms_by_group, group_residuals
from cdl_lightning.model.model import Dictionary, Head, Model
from cdl_lightning.model.scores import detection_scores

# A column is at fault with this share of the score, or this part of the largest share.
_LEAST_SHARE, _LEAST_PART, _MOST_FAULTS = 0.05, 0.6, 3


class Fault(NamedTuple):
    column: str
    value: float | str
    expected: float | str
    """Given the columns that are not at fault."""
    share: float
    """Of the row's score."""

    def __str__(self) -> str:
        if self.value == self.expected:
            return f"{self.column} is usual by itself, but the row as a whole is not"
        if isinstance(self.value, str):
            return f"{self.column} is {self.value}, expected {self.expected}"
        return f"{self.column} is {self.value:.10g}, expected about {self.expected:.10g}"


class Explanation(tuple[Fault, ...]):
    """The columns at fault in one row, the worst first. ``str`` gives it in words."""

    def __str__(self) -> str:
        return "; ".join(map(str, self)) or "it has no values"


def at_fault(shares: Tensor) -> Tensor:
    largest = shares.topk(min(_MOST_FAULTS, shares.shape[1])).values
    least = (_LEAST_PART * largest[:, :1]).clamp_min(_LEAST_SHARE).maximum(largest[:, -1:])
    return shares >= least.minimum(largest[:, :1])


def explanation(
    schema: Schema, raw: Tensor, expected: Tensor, shares: Tensor, unseen: Mapping[int, str]
) -> Explanation:
    """Of one row. ``shares`` is 0 but for its faults; ``unseen`` has the text of new levels."""
    faults = []
    for place in shares.topk(min(_MOST_FAULTS, int((shares > 0).sum()))).indices.tolist():
        value, usual = float(raw[place]), float(expected[place])
        name = schema.columns[place] if schema.columns else schema.sources[place].name
        held = unseen.get(place) or in_words(schema, place, value)
        if schema.sources[place].kind != "category":
            usual = rounded(
                usual, min(abs(value - usual), max(abs(usual), abs(value - usual) / 100))
            )
        faults.append(Fault(name, held, in_words(schema, place, usual), float(shares[place])))
    return Explanation([fault for fault in faults if fault.value != fault.expected] or faults[:1])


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
