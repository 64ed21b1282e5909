"""What every format of table offers to the code that reads its columns; and frames as such."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cdl_lightning.reading.columns.cells import Cells, from_values, spelled
from cdl_lightning.reading.columns.dates import from_periods
from cdl_lightning.reading.layout import Layout, fold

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


def plain_columns(table: pa.Table, layout: Layout) -> pa.Table:
    """Extension types become what they store, and a struct's fields columns such as ``a.b``."""
    for c, field in enumerate(table.schema):
        cells, about = table.column(c), (field.metadata or {}).get(b"ARROW:extension:metadata", b"")
        if isinstance(field.type, pa.BaseExtensionType):
            about = getattr(field.type, "__arrow_ext_serialize__", bytes)()
            cells = pa.chunked_array(
                [part.storage for part in cells.chunks], field.type.storage_type
            )
        period = re.search(rb'"freq": "\d*([A-Za-z]+)', about)
        if period and not any(k.name == field.name and k.kind == "number" for k in layout.table):
            cells = from_periods(cells, period[1].decode())
        if cells.type != field.type:
            table = table.set_column(c, field.name, cells)
    nested = any(map(pa.types.is_struct, table.schema.types))
    return plain_columns(table.flatten(), layout) if nested else table


class Frame(Source):
    title, in_memory = "x", True

    def __init__(self, x: Any, names: list[str] | None, layout: Layout) -> None:
        if hasattr(x, "iloc"):
            levels = [
                n
                for n in x.index.names
                if n and fold(str(n)) in layout.named - set(map(fold, names or ()))
            ]
            if levels and names:  # An index is no column, unless it is asked for by name.
                x, names = x.reset_index(levels), [*levels, *names]
        elif not isinstance(x, np.ndarray):
            x = plain_columns(x.to_arrow() if hasattr(x, "to_arrow") else pa.table(x), layout)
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
    series = series.dt.to_timestamp() if kind.startswith("period") else series
    if kind == "category":
        levels = pa.array([spelled(level) for level in series.cat.categories], pa.string())
        codes = series.cat.codes.to_numpy()
        return pa.chunked_array([pa.DictionaryArray.from_arrays(codes, levels, mask=codes < 0)])
    if kind == "object" or kind.startswith(("Sparse", "interval")):
        return from_values(series.tolist())
    cells = pa.array(series, from_pandas=True)
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
