"""Why a row is unusual, in the columns' own units and words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from cdl_lightning.data.schema import Schema, in_words, rounded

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
