"""What every format of table offers, which is named columns; and tables that are in memory."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import pyarrow as pa
from numpy import ndarray

from cdl_lightning.reading.columns import dates
from cdl_lightning.reading.columns.parsing import Cells, from_values, spelled
from cdl_lightning.reading.layout import Layout, default_names, normalise_name

if TYPE_CHECKING:
    import pandas as pd

# Some columns of consecutive rows.
Batch: TypeAlias = list[Cells]

# How the metadata of a pandas Period states its frequency.
_PERIOD_FREQUENCY = re.compile(rb'"freq": "\d*([A-Za-z]+)')


class Source(ABC):
    """A table of any format: named columns, which are read a batch of rows at a time."""

    title: str
    """What messages call the table."""
    names: list[str]
    """The names of its columns."""
    notes: tuple[str, ...] = ()
    """What was assumed in order to read it, for the run to say."""
    index_columns: Sequence[int] = ()
    """The positions of the columns that the format itself marks as the rows' names."""
    nominal_columns: Sequence[int] = ()
    """The positions of the columns whose levels the file declares."""
    headerless = False
    """Whether the table had no names, so that ``names`` are the default ones."""
    in_memory = False
    """Whether the caller gave the table as an object, and not as a file."""
    usual_decimal: str | None = "."
    """The decimal mark to assume when no cell shows it; None if nothing should be assumed."""
    weights: ndarray | None = None
    """Each row's weight, if the format has weights and the file uses them."""
    may_have_totals = True
    """Whether a last row that is called Total may be no sample."""
    reads_all_columns = True
    """Whether a column that is not asked for is parsed all the same, and so costs nothing more."""
    options: frozenset[str] = frozenset()
    """Which of ``key``, ``header`` and ``encoding`` this format uses."""

    def refuse_unused_options(self, layout: Layout) -> None:
        """Refuse an option that asks for something which this format cannot do."""
        is_set = {
            "key": layout.key is not None,
            "header": layout.header is False,
            "encoding": layout.encoding is not None,
            "samples": layout.samples == "columns",
        }
        for name in is_set:
            if is_set[name] and name not in self.options:
                raise ValueError(
                    f"{self.title} is a kind of table for which --data.{name} has no effect; "
                    "leave it out"
                )

    @abstractmethod
    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        """Yield the cells of the columns at these positions, in that order."""

    def locate_row(self, row: int) -> str:
        """Say where a person finds the data row of this index."""
        return f"row {row + 1}"


class LoadedTable(Source):
    """A file's table that was read whole, and so is one batch."""

    def __init__(
        self, title: str, names: list[str], columns: Batch, notes: tuple[str, ...]
    ) -> None:
        self.title = title
        self.names = names
        self.notes = notes
        self._columns = columns

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        yield [self._columns[position] for position in columns]


class Frame(Source):
    """A table that the caller holds in memory.

    Args:
        x: A pandas, polars or Arrow frame, or a two-dimensional array of objects.
        names: The names of its columns, or None to take the columns by position.
        layout: How to read it.
    """

    title = "x"
    in_memory = True
    may_have_totals = False
    reads_all_columns = False

    def __init__(
        self, x: pd.DataFrame | pa.Table | ndarray, names: list[str] | None, layout: Layout
    ) -> None:
        self.x: pd.DataFrame | pa.Table = x
        if _is_pandas(x):
            if names:
                self.x, names = _index_as_columns(x, names, layout)
        elif not isinstance(x, ndarray):
            table = x.to_arrow() if hasattr(x, "to_arrow") else pa.table(x)
            self.x = simplify_columns(table, layout)
            names = self.x.column_names

        self.names = names or default_names(self.x.shape[1])
        self.headerless = names is None

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        if isinstance(self.x, pa.Table):
            yield [self.x.column(position) for position in columns]
        elif isinstance(self.x, ndarray):
            yield [from_values(self.x[:, position].tolist()) for position in columns]
        else:
            all_series = [series for _, series in self.x.items()]
            yield [_from_pandas(all_series[position]) for position in columns]

    def locate_row(self, row: int) -> str:
        """Count from 0, as the caller does."""
        return f"row {row}"


def _is_pandas(x: object) -> TypeGuard[pd.DataFrame]:
    """Recognise a pandas frame without importing pandas."""
    return hasattr(x, "iloc")


def _index_as_columns(
    frame: pd.DataFrame, names: list[str], layout: Layout
) -> tuple[pd.DataFrame, list[str]]:
    """Turn the index levels that ``layout`` names into columns, and return the new names too."""
    absent = layout.expected_names - set(map(normalise_name, names))
    levels = [level for level in frame.index.names if normalise_name(str(level or "")) in absent]
    if not levels:
        return frame, names
    return frame.reset_index(levels), [*map(str, levels), *names]


def _from_pandas(series: pd.Series) -> Cells:
    """Convert a pandas column, including the types that Arrow would refuse or leave opaque."""
    dtype = str(series.dtype)
    if dtype == "category":
        levels = pa.array(map(spelled, series.array.categories), pa.string())
        codes = series.array.codes
        return pa.chunked_array([pa.DictionaryArray.from_arrays(codes, levels, mask=codes < 0)])
    if dtype == "object" or dtype.startswith(("Sparse", "interval")):
        return from_values(series.tolist())

    if dtype.startswith("period"):
        series = series.dt.to_timestamp()
    values = series.values if dtype == "float64" else series
    cells = pa.array(values, from_pandas=True)
    if isinstance(cells, pa.ChunkedArray):
        return cells
    return pa.chunked_array([cells])


def simplify_columns(table: pa.Table, layout: Layout) -> pa.Table:
    """Replace extension types by what they store, and structs by columns such as ``a.b``."""
    for position, field in enumerate(table.schema):
        cells = _unwrap_extension(table.column(position), field, layout)
        if cells.type != field.type:
            table = table.set_column(position, field.name, cells)

    if any(map(pa.types.is_struct, table.schema.types)):
        return simplify_columns(table.flatten(), layout)
    return table


def _unwrap_extension(cells: Cells, field: pa.Field, layout: Layout) -> Cells:
    """Return what an extension type stores, and for pandas Periods the times at which they start.

    Periods stay ordinals for a model that was trained on them as numbers.
    """
    # An extension that is not registered with Arrow shows only in the field's metadata.
    metadata = (field.metadata or {}).get(b"ARROW:extension:metadata", b"")
    if isinstance(field.type, pa.BaseExtensionType):
        cells = cells.cast(field.type.storage_type)
    if isinstance(field.type, pa.ExtensionType):  # It is defined in Python, as pandas's are.
        metadata = field.type.__arrow_ext_serialize__()

    frequency = _PERIOD_FREQUENCY.search(metadata)
    if frequency is None:
        return cells
    if any(column.name == field.name and column.kind == "number" for column in layout.table):
        return cells
    return dates.from_periods(cells, frequency[1].decode())
