"""Rows as a reader found them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numpy import ndarray

from cdl_lightning.data.schema import Schema


@dataclass(frozen=True, eq=False)
class Block:
    """Rows as a reader found them: all of a file, or a part of it."""

    rows: Any
    schema: Schema
    labels: Any = None
    ids: Sequence[str] | None = None
    notes: tuple[str, ...] = ()
    """What the reader assumed, and how new rows differ from training, for the run to say."""
    unseen: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """The text of each raw cell (row, column) that holds an unseen level."""
    texts: Sequence[str] | None = None
    """In training, the first column of free text, by which the report shows rows."""
    groups: Sequence[str] | None = None
    """The cells of the column ``Layout.group``; "" where a cell is empty."""
    kept: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The text of the columns ``Layout.keep``."""

    def part(self, index: ndarray) -> Block:
        """The rows of these numbers."""
        numbers = index.tolist()

        def own(cells: Any) -> Any:
            return None if cells is None else [cells[number] for number in numbers]

        places = {row: place for place, row in enumerate(numbers)} if self.unseen else {}
        return replace(
            self,
            **{name: own(getattr(self, name)) for name in ("labels", "ids", "texts", "groups")},
            rows=self.rows[index],
            unseen={(places[r], c): text for (r, c), text in self.unseen.items() if r in places},
            kept={name: own(cells) for name, cells in self.kept.items()},
        )
