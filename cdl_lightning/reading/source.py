"""What every format of table offers to the code that reads its columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa

from cdl_lightning.reading.columns.cells import Cells

Batch = list[Cells]


class Source(ABC):
    """Named columns, a batch of rows at a time."""

    title: str
    """What messages call it."""
    names: list[str]
    notes: tuple[str, ...] = ()
    index: Sequence[int] = ()
    """The columns that the format itself marks as the rows' names."""
    numeric: Collection[int] = ()
    """Set by the reader once it knows: columns of text that may as well come as numbers."""
    headerless = False
    in_memory = False
    usual_decimal: str | None = "."

    @abstractmethod
    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        """The cells of the columns at these places, in that order."""

    def place(self, row: int) -> str:
        """Where a person finds the row of this number."""
        return f"row {row + 1}"


class Loaded(Source):
    """A table that is in memory already."""

    def __init__(self, title: str, names: Sequence[str], columns: Batch) -> None:
        self.title, self.names, self.columns = title, list(names), columns

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        yield [self.columns[c] for c in columns]


def numbered(width: int) -> list[str]:
    return [f"column_{i + 1}" for i in range(width)]


def flattened(table: pa.Table) -> pa.Table:
    """A struct's fields become columns, named like ``address.city``."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table
