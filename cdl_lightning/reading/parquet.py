"""A Parquet file, or a folder of them that may be partitioned."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy import ndarray

from cdl_lightning.reading.columns.parsing import Cells
from cdl_lightning.reading.layout import Layout
from cdl_lightning.reading.source import Batch, Source, simplify_columns

# The size of a batch, in which each entry of a list counts as a cell.
_BLOCK_CELLS = 2**20
_FEWEST_BLOCK_ROWS = 64
_READ_BUFFER_BYTES = 2**20
# How a folder's name spells a partition key that is missing.
_MISSING_KEY = "__HIVE_DEFAULT_PARTITION__"


class _SavedRange(TypedDict):
    """How pandas saves an index of evenly spaced numbers, which it does not write as a column."""

    name: str | None
    start: int
    stop: int
    step: int


class ParquetTable(Source):
    """A table with the columns of all its files, and the keys in folder names such as year=2024.

    Args:
        path: The file or folder that the user named.
        files: The Parquet files, in order.
        layout: How to read them.
    """

    reads_all_columns = False

    def __init__(self, path: Path, files: Sequence[Path], layout: Layout) -> None:
        self.title = str(path)
        self._layout = layout
        self._keys_by_file = {file: _partition_keys(file.relative_to(path)) for file in files}

        names = []
        index_names = []
        for file, keys in self._keys_by_file.items():
            with pq.ParquetFile(file) as parquet:
                range_names = list(_range_indices(parquet))
                names += [*_stored_names(file, parquet, layout), *keys, *range_names]
                index_names += [*_pandas_indices(parquet), *range_names]
        self.names = list(dict.fromkeys(names))
        self.index_columns = [i for i, name in enumerate(self.names) if name in index_names]

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        for file, keys in self._keys_by_file.items():
            for n_rows, cells_by_name in self._read_file(file):
                # Any other column is a partition key, or else is missing in this file.
                for name in set(self.names) - set(cells_by_name):
                    cells_by_name[name] = pa.chunked_array([pa.repeat(keys.get(name), n_rows)])
                yield [cells_by_name[self.names[position]] for position in columns]

    def _read_file(self, file: Path) -> Iterator[tuple[int, dict[str, Cells]]]:
        """Yield the number of rows in each batch of one file, and its columns by name."""
        with pq.ParquetFile(
            file,
            # In nanoseconds, Spark's INT96 timestamps would wrap round after the year 2262.
            coerce_int96_timestamp_unit="us",
            pre_buffer=False,
            buffer_size=_READ_BUFFER_BYTES,
        ) as parquet:
            range_indices = _range_indices(parquet)
            start = 0
            for batch in parquet.iter_batches(_rows_per_batch(parquet.metadata)):
                table = simplify_columns(pa.table(batch), self._layout)
                stop = start + len(table)
                cells_by_name = {
                    name: pa.chunked_array([index[start:stop]])
                    for name, index in range_indices.items()
                }
                for name, cells in zip(table.column_names, table.columns, strict=True):
                    cells_by_name[name] = _decode_dictionary(cells)
                yield len(table), cells_by_name
                start = stop


def _partition_keys(file: Path) -> dict[str, str | None]:
    """Read the keys in the names of a file's folders. They stay text, so that 007 and 7 differ."""
    keys: dict[str, str | None] = {}
    for folder in file.parent.parts:
        if "=" in folder:
            name, value = map(unquote, folder.split("=", 1))
            keys[name] = None if value == _MISSING_KEY else value
    return keys


def _stored_names(file: Path, parquet: pq.ParquetFile, layout: Layout) -> list[str]:
    """Name the columns that one file stores, with its structs flattened. They must all differ."""
    empty_table = pa.Table.from_batches([], parquet.schema_arrow)
    names = simplify_columns(empty_table, layout).column_names
    if len(set(names)) < len(names):
        raise ValueError(f"{file} has two columns named {max(names, key=names.count)!r}")
    return names


def _pandas_indices(parquet: pq.ParquetFile) -> list[str | _SavedRange]:
    """List the levels of the index that pandas saved: each is a column's name, or a range."""
    metadata = parquet.schema_arrow.pandas_metadata or {}
    return metadata.get("index_columns", [])


def _range_indices(parquet: pq.ParquetFile) -> dict[str, ndarray]:
    """Rebuild the named indices that pandas saved as ranges, if they match the file's rows."""
    indices = {}
    for index in _pandas_indices(parquet):
        if isinstance(index, dict) and index["name"]:
            values = np.arange(index["start"], index["stop"], index["step"])
            if len(values) == parquet.metadata.num_rows:
                indices[str(index["name"])] = values
    return indices


def _decode_dictionary(cells: Cells) -> Cells:
    """Return the plain values of a dictionary-encoded column, and any other column as it is."""
    if pa.types.is_dictionary(cells.type):
        return cells.cast(cells.type.value_type)
    return cells


def _rows_per_batch(metadata: pq.FileMetaData) -> int:
    """Choose the rows that make about ``_BLOCK_CELLS`` cells, judging by the first row group."""
    if not metadata.num_row_groups:
        return _FEWEST_BLOCK_ROWS
    group = metadata.row_group(0)
    n_cells = sum(group.column(i).num_values for i in range(group.num_columns))
    if not n_cells:
        return _FEWEST_BLOCK_ROWS
    return max(_FEWEST_BLOCK_ROWS, _BLOCK_CELLS * group.num_rows // n_cells)
