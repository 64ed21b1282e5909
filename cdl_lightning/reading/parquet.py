"""A Parquet file, or a folder of them that may be partitioned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from cdl_lightning.reading.columns.cells import is_vector
from cdl_lightning.reading.layout import natural_order
from cdl_lightning.reading.source import Batch, Source, flattened

_BLOCK_CELLS = 2**20


class ParquetTable(Source):
    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        self.title = str(path)
        self.dataset = ds.dataset(
            [file.as_posix() for file in sorted(files, key=natural_order)],
            format="parquet",
            partitioning="hive" if path.is_dir() else None,
            partition_base_dir=path.as_posix(),
        )
        schema = self.dataset.schema
        self.names = flattened(schema.empty_table()).column_names
        saved = (schema.pandas_metadata or {}).get("index_columns", ())
        self.index = [c for c, name in enumerate(self.names) if name in saved]

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        for part in self.dataset.get_fragments():
            keys = ds.get_partition_keys(part.partition_expression)
            with pq.ParquetFile(part.path, pre_buffer=False, buffer_size=2**20) as file:
                for batch in file.iter_batches(_batch_rows(file)):
                    table = flattened(pa.table(batch))
                    yield [self._column(table, keys, self.names[c], part.path) for c in columns]

    def _column(self, table: pa.Table, keys: dict, name: str, file: str) -> pa.ChunkedArray:
        if table.schema.get_field_index(name) >= 0:
            cells = table.column(name)
            coded = pa.types.is_dictionary(cells.type)
            return cells.cast(cells.type.value_type) if coded else cells
        if name not in keys:
            raise ValueError(f"{file} must have one column {name!r}")
        return pa.chunked_array([pa.repeat(keys[name], len(table))])


def _batch_rows(file: pq.ParquetFile) -> int:
    """Counts a list's entries as cells."""
    meta = file.metadata
    if not meta.num_row_groups or not any(map(is_vector, file.schema_arrow.types)):
        return max(64, _BLOCK_CELLS // max(1, meta.num_columns))
    group = meta.row_group(0)
    cells = sum(group.column(c).num_values for c in range(group.num_columns))
    return max(64, _BLOCK_CELLS * group.num_rows // max(1, cells))
