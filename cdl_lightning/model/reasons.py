"""Why a row got its class: the cells whose absence would lower the answer's lead the most."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cdl_lightning.data.rows import Masked
from cdl_lightning.data.schema import Schema, in_words
from cdl_lightning.model.body import ModelBody, UserInput

_MOST_REASONS = 3
# A cell is named if it has at least this part of the row's largest weight.
_LEAST_PART = 0.25

Logits = Callable[[ModelBody, Tensor, Tensor | None], Tensor]


class Reason(NamedTuple):
    """A cell that speaks for a row's class or cluster."""

    column: str
    """The column's name."""
    value: float | str
    """What the cell holds."""
    weight: float
    """What the cell adds to the answer's logit, over that of the runner-up."""

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else f"{self.value:.7g}"
        return f"{self.column} is {value}"


class Explanation(tuple):
    """The reasons for one row's answer, as a tuple with the strongest first.

    Each is a ``Fault`` from a detector, and a ``Reason`` from a classifier or a clusterer. ``str``
    gives them in words.
    """

    def __str__(self) -> str:
        return "; ".join(map(str, self)) or "it has no values"


def explain_by_occlusion(
    model: ModelBody, x: UserInput, mask: UserInput, logits: Logits
) -> list[Explanation]:
    schema = model.schema
    is_table = not schema.image_shape and len(schema.shape) == 1
    if not (is_table and model.preprocessor.keeps_columns):
        raise ValueError("only a model of a table's rows can name the columns that weighed most")

    explanations = []
    for raw, preprocessed in model.chunks(x, mask):
        weights = _column_weights(model, preprocessed, logits).masked_fill(raw.isnan(), -math.inf)
        top = weights.topk(min(_MOST_REASONS, raw.shape[1]))
        values = raw.gather(1, top.indices)
        for cells in zip(top.indices.tolist(), values.tolist(), top.values.tolist(), strict=True):
            explanations.append(_explanation(schema, *cells))
    return explanations


def _column_weights(model: ModelBody, rows: Masked, logits: Logits) -> Tensor:
    """(rows, input columns): how far the lead over the runner-up falls with a column hidden."""
    x, mask = rows
    sources = model.preprocessor.sources
    observed = torch.ones_like(x, dtype=torch.bool) if mask is None else mask
    full_logits = logits(model, x, mask)
    leaders = full_logits.topk(min(2, full_logits.shape[1])).indices

    weights = x.new_zeros(len(x), model.schema.n_features)
    for column in range(model.schema.n_features):
        occluded = observed.clone()
        occluded[:, : len(sources)] &= sources != column
        falls = (full_logits - logits(model, x * occluded, occluded)).gather(1, leaders)
        weights[:, column] = falls[:, 0] - falls[:, -1]
    return weights


def _explanation(
    schema: Schema, columns: list[int], values: list[float], weights: list[float]
) -> Explanation:
    """The first of a row's weightiest cells, and those others that weigh nearly as much."""
    largest = weights[0]
    if largest == -math.inf:  # The row has no values.
        return Explanation()
    least = min(max(_LEAST_PART * largest, 1e-9), largest)
    return Explanation(
        Reason(schema.title_of(column), in_words(schema, column, value), weight)
        for column, value, weight in zip(columns, values, weights, strict=True)
        if weight >= least
    )
