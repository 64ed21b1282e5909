"""What every format of table offers to the code that reads its columns; and frames as such."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cdl_lightning.reading.columns.cells import Cells, from_values, spelled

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


class Frame(Source):
    title, in_memory = "x", True

    def __init__(self, x: Any, names: list[str] | None) -> None:
        if not isinstance(x, np.ndarray) and not hasattr(x, "iloc"):
            x = flattened(x.to_arrow() if hasattr(x, "to_arrow") else pa.table(x))
            names = x.column_names
        self.x, self.names, self.headerless = x, names or numbered(x.shape[1]), names is None

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        if isinstance(self.x, pa.Table):
            yield [self.x.column(c) for c in columns]
        elif isinstance(self.x, np.ndarray):
            yield [from_values(self.x[:, c].tolist()) for c in columns]
        else:
            series = [values for _, values in self.x.items()]
            yield [_from_pandas(series[c]) for c in columns]

    def place(self, row: int) -> str:
        return f"row {row}"


def _from_pandas(series: Any) -> Cells:
    kind = str(series.dtype)
    if kind == "category":
        levels = pa.array([spelled(level) for level in series.cat.categories], pa.string())
        codes = series.cat.codes.to_numpy()
        return pa.chunked_array([pa.DictionaryArray.from_arrays(codes, levels, mask=codes < 0)])
    if kind == "object" or kind.startswith(("Sparse", "period", "interval")):
        return from_values(series.tolist())
    cells = pa.array(series, from_pandas=True)
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
