"""Why a row got its answer, in the columns' own units and words."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cdl_lightning.data.schema import in_words
from cdl_lightning.model.model import Model

# A column is named if it has this part of the largest weight.
_LEAST_PART, _MOST_REASONS = 0.25, 3


class Reason(NamedTuple):
    column: str
    value: float | str
    weight: float
    """What the cell adds to the answer's logit, over that of the runner-up."""

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else f"{self.value:.7g}"
        return f"{self.column} is {value}"


class Explanation(tuple[Any, ...]):
    """The reasons for one row's answer, the strongest first. ``str`` gives them in words."""

    def __str__(self) -> str:
        return "; ".join(map(str, self)) or "it has no values"


def by_occlusion(
    model: Model, x: Any, mask: Any, logits: Callable[[Tensor, Tensor | None], Tensor]
) -> list[Explanation]:
    """Hides one column after another, and sees how far the answer's margin falls."""
    schema, found = model.schema, []
    if schema.image_shape or len(schema.shape) > 1 or not model.preprocessor.keeps_columns:
        raise ValueError("only a model of a table's rows can name the columns that weighed most")
    for raw, (rows, seen) in model.blocks(x, mask):
        sources, whole = model.preprocessor.sources, logits(rows, seen)
        leaders, weights = whole.topk(min(2, whole.shape[1])).indices, torch.zeros_like(raw)
        for place in range(raw.shape[1]):
            kept = torch.ones_like(rows, dtype=torch.bool) if seen is None else seen.clone()
            kept[:, : len(sources)] &= sources != place
            falls = (whole - logits(rows * kept, kept)).gather(1, leaders)
            weights[:, place] = falls[:, 0] - falls[:, -1]
        top = weights.masked_fill(raw.isnan(), -math.inf).topk(min(_MOST_REASONS, raw.shape[1]))
        parts = top.indices, raw.gather(1, top.indices), top.values
        for cells in zip(*(part.tolist() for part in parts), strict=True):
            least = min(max(_LEAST_PART * cells[2][0], 1e-9), cells[2][0])
            own = (cell for cell in zip(*cells, strict=True) if cell[2] >= least > -math.inf)
            reasons = (Reason(schema.title_of(p), in_words(schema, p, v), w) for p, v, w in own)
            found.append(Explanation(reasons))
    return found
