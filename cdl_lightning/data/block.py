"""Rows as a reader found them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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
