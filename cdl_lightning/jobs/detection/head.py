"""A detector's answers: anomaly scores, and their reasons in the columns' own units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.preprocessing.steps import Standardise
from cdl_lightning.data.preprocessing.table_steps import Deviations, holds_fault_code
from cdl_lightning.data.rows import Masked
from cdl_lightning.data.schema import in_words
from cdl_lightning.jobs.detection.ensemble import Ensemble
from cdl_lightning.jobs.detection.faults import (
    MOST_FAULTS,
    Fault,
    at_fault,
    explanation_of,
    round_expected,
)
from cdl_lightning.jobs.detection.minorities import unpack_discounts
from cdl_lightning.jobs.detection.relations import Relations, relation_inputs
from cdl_lightning.model.body import Chunk, ModelBody, UserInput
from cdl_lightning.model.heads import ExplainingScorer
from cdl_lightning.model.reasons import Explanation

# Multiples of the threshold, for scores that must be just on one side of it.
_JUST_UNDER = 0.999
_JUST_OVER = 1.001


class _Blame(NamedTuple):
    shares: Tensor
    """(rows, input columns): each column's share of the row's score."""
    breaks_relation: Tensor
    """For each row, whether its score is that of a broken relation, and not the ensemble's."""


class _FaultyCell(NamedTuple):
    """A ``Fault`` in raw numbers, before it is put in words."""

    column: int
    value: float
    expected: float
    share: float


def fault_code_cells(model: ModelBody, raw: Tensor) -> Tensor:
    """Whether each raw cell holds a code such as -999. Its row is always flagged."""
    return holds_fault_code(raw, _fault_codes(model))


def _fault_codes(model: ModelBody) -> tuple[tuple[int, float], ...]:
    deviations = model.preprocessor.find(Deviations)
    return () if deviations is None else deviations.fault_codes


def _spread(model: ModelBody, column: int) -> float:
    """The raw units that preprocessing turns into 1 in an input column."""
    scaling = model.preprocessor.find(Deviations) or model.preprocessor.find(Standardise)
    if scaling is None or scaling.spread is None:
        return 1.0
    return float(scaling.spread[column])


@dataclass(frozen=True, eq=False, kw_only=True)
class Detector(ExplainingScorer, Ensemble, Relations):
    """A row's score is its mean residual over an ensemble, or that of its worst broken relation."""

    keeps_unseen_levels = True

    relation_line: tuple[float, float] = (0.0, 0.0)
    """The intercept and the slope that turn a cell's relative error into a score."""
    discounts: Tensor | None = None
    """The large minorities whose scores are lowered, in the form of ``pack_discounts``."""
    whole_numbers: tuple[int, ...] = ()
    """The input columns that held no fractions in training."""

    def anomaly_score(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        scores = [self.scores(model, chunk) for chunk in model.chunks(x, mask)]
        return torch.cat(scores).numpy()

    def feature_shares(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        shares = [self._blame(model, chunk).shares for chunk in model.chunks(x, mask)]
        return torch.cat(shares).numpy()

    def explain(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> list[Explanation]:
        block = model.read(x)
        explanations: list[Explanation] = []
        for chunk in model.chunks(block, mask):
            for row, cells in enumerate(self._faulty_cells(model, chunk), start=len(explanations)):
                faults = [
                    self._fault(model, cell, block.unseen.get((row, cell.column))) for cell in cells
                ]
                explanations.append(explanation_of(faults))
        return explanations

    def atom_groups(self) -> Tensor:
        return self.groups

    # Scores.

    def scores(self, model: ModelBody, chunk: Chunk) -> Tensor:
        """The anomaly score of each row of one chunk."""
        scores = self.combined(self.member_scores(model, chunk))
        if self.has_relations:
            scores = scores.maximum(self._relation_scores(model, chunk.preprocessed).amax(1))
        scores = self._discounted(scores, chunk.raw)
        if _fault_codes(model):
            scores[fault_code_cells(model, chunk.raw).any(1)] += _JUST_OVER * self.threshold

        # Nothing shows that a row with no values is normal, so it is flagged, but only just.
        is_empty = chunk.raw.isnan().all(1)
        return scores.masked_fill_(is_empty, _JUST_OVER * self.threshold + 1e-9)

    def _relation_scores(self, model: ModelBody, rows: Masked) -> Tensor:
        """(rows, input columns): how badly each cell breaks a relation, on the ensemble's scale."""
        sources = model.preprocessor.sources
        errors = self.relative_errors(relation_inputs(rows, sources), sources)
        intercept, slope = self.relation_line
        return intercept + slope * errors.double()

    def _discounted(self, scores: Tensor, raw: Tensor) -> Tensor:
        """Lower the scores of the large minorities. This overwrites ``scores``.

        A discount only spares a row its flag. It takes no score further than to just under the
        threshold, so that a minority keeps its rank among the other rows.
        """
        floors = scores.clamp_max(_JUST_UNDER * self.threshold)
        for mode, factor in unpack_discounts(self.discounts):
            scores[mode.contains(raw)] *= factor
        return scores.maximum(floors)

    # Reasons.

    def _blame(self, model: ModelBody, chunk: Chunk) -> _Blame:
        """Divide each row's score among its columns. A broken relation or a code takes it all."""
        if not model.preprocessor.keeps_columns:
            raise ValueError("this model scores features of its own, not the input's columns")
        contributions = self._residual_contributions(model, chunk)
        breaks_relation = torch.zeros(len(chunk.raw), dtype=torch.bool)
        if self.has_relations:
            worst = self._relation_scores(model, chunk.preprocessed).max(1)
            breaks_relation = worst.values > self.combined(self.member_scores(model, chunk))
            only_worst = F.one_hot(worst.indices[breaks_relation], chunk.raw.shape[1])
            contributions[breaks_relation] = only_worst.double()
        is_code = fault_code_cells(model, chunk.raw)
        contributions = torch.where(is_code.any(1, keepdim=True), is_code.double(), contributions)
        return _Blame(contributions / contributions.sum(1, keepdim=True), breaks_relation)

    def _residual_contributions(self, model: ModelBody, chunk: Chunk) -> Tensor:
        """(rows, input columns): each column's part of the sum of the members' residual norms.

        A member's norm is divided among the features in proportion to their squared residuals.
        The appended constant belongs to no column, and gets no part.
        """
        sources = model.preprocessor.sources
        by_feature = chunk.raw.new_zeros(len(chunk.raw), len(sources))
        for residual in self.member_residuals(model, chunk.preprocessed):
            proportions = unit_rows(residual[:, : len(sources)]).square()
            by_feature += residual.norm(dim=1, keepdim=True) * proportions

        by_column = torch.full_like(chunk.raw, 1e-300)  # So a perfect fit is shared evenly.
        return by_column.index_add_(1, sources, by_feature)

    def _faulty_cells(self, model: ModelBody, chunk: Chunk) -> Iterator[list[_FaultyCell]]:
        """For each row, the cells that are at fault, the one with the largest share first."""
        shares, breaks_relation = self._blame(model, chunk)
        shares *= ~chunk.raw.isnan()
        shares *= at_fault(shares)
        without_faults = chunk.raw.masked_fill(shares > 0, torch.nan)
        expected = self._expected_values(model, without_faults, breaks_relation)

        top = shares.topk(min(MOST_FAULTS, shares.shape[1]))
        for columns, values, expected_values, top_shares in zip(
            top.indices.tolist(),
            chunk.raw.gather(1, top.indices).tolist(),
            expected.gather(1, top.indices).tolist(),
            top.values.tolist(),
            strict=True,
        ):
            cells = map(_FaultyCell, columns, values, expected_values, top_shares)
            yield [cell for cell in cells if cell.share > 0]

    def _expected_values(self, model: ModelBody, raw: Tensor, breaks_relation: Tensor) -> Tensor:
        """The values, in the input's units, that the observed cells of the raw rows predict.

        The relations predict the rows that break one, and the ensemble predicts the others.
        """
        rows = model.preprocess(raw)
        expected = self.mean_reconstruction(model, rows)
        if breaks_relation.any():
            x = relation_inputs(rows, model.preprocessor.sources)[breaks_relation]
            expected[breaks_relation, : x.shape[1]] = x.nan_to_num() - self.errors(x)
        return model.preprocessor.invert(expected, raw)

    def _fault(self, model: ModelBody, cell: _FaultyCell, unseen_level: str | None) -> Fault:
        """The cell in words. ``unseen_level`` is its text, if training did not have that level."""
        schema = model.schema
        expected = cell.expected
        if schema.sources[cell.column].kind != "category":
            expected = round_expected(expected, cell.value, _spread(model, cell.column))
        if cell.column in self.whole_numbers:
            expected = float(round(expected))
        return Fault(
            column=schema.title_of(cell.column),
            value=unseen_level or in_words(schema, cell.column, cell.value),
            expected=in_words(schema, cell.column, expected),
            share=cell.share,
        )
