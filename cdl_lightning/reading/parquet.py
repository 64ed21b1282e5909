"""A Parquet file, or a folder of them that may be partitioned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cdl_lightning.reading.layout import Layout, natural_order
from cdl_lightning.reading.source import Batch, Source, plain_columns

_BLOCK_CELLS = 2**20


class ParquetTable(Source):
    """Its columns are those of all its files, and the keys in folder names such as year=2024."""

    def __init__(self, path: Path, files: Sequence[Path], layout: Layout) -> None:
        self.title, self.layout = str(path), layout
        self.keys = {
            file: _keys(file.relative_to(path)) for file in sorted(files, key=natural_order)
        }
        names, index = [], []
        for file, keys in self.keys.items():
            with pq.ParquetFile(file) as part:
                own = plain_columns(
                    pa.Table.from_batches([], part.schema_arrow), layout
                ).column_names
                names += [*own, *keys, *_ranges(part)]
                index += [*_saved_index(part), *_ranges(part)]
            if len(set(own)) < len(own):
                raise ValueError(f"{file} has two columns named {max(own, key=own.count)!r}")
        self.names = list(dict.fromkeys(names))
        self.index = [c for c, name in enumerate(self.names) if name in index]

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        for file, keys in self.keys.items():
            # In nanoseconds, Spark's INT96 timestamps would wrap round after the year 2262.
            with pq.ParquetFile(
                file, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit="us"
            ) as part:
                done, ranges = 0, _ranges(part)
                for batch in part.iter_batches(_batch_rows(part.metadata)):
                    table = plain_columns(pa.table(batch), self.layout)
                    rows = slice(done, done := done + len(table))
                    found = {name: pa.chunked_array([r[rows]]) for name, r in ranges.items()}
                    for name, cells in zip(table.column_names, table.columns, strict=True):
                        coded = pa.types.is_dictionary(cells.type)
                        found[name] = cells.cast(cells.type.value_type) if coded else cells
                    for name in set(self.names) - set(found):
                        found[name] = pa.chunked_array([pa.repeat(keys.get(name), len(table))])
                    yield [found[self.names[c]] for c in columns]


def _keys(file: Path) -> dict[str, str | None]:
    """They stay text, so that 007 and 7 differ."""
    pairs = (map(unquote, name.split("=", 1)) for name in file.parent.parts if "=" in name)
    return {key: None if text == "__HIVE_DEFAULT_PARTITION__" else text for key, text in pairs}


def _saved_index(part: pq.ParquetFile) -> list:
    return (part.schema_arrow.pandas_metadata or {}).get("index_columns", [])


def _ranges(part: pq.ParquetFile) -> dict[str, np.ndarray]:
    """pandas saves a named index of evenly spaced numbers as its start, stop and step."""
    named = (index for index in _saved_index(part) if isinstance(index, dict) and index["name"])
    ranges = {str(i["name"]): np.arange(i["start"], i["stop"], i["step"]) for i in named}
    return {name: r for name, r in ranges.items() if len(r) == part.metadata.num_rows}


def _batch_rows(meta: pq.FileMetaData) -> int:
    """Counts a list's entries as cells."""
    groups = [meta.row_group(0)] if meta.num_row_groups else []
    cells = sum(
        g.column(c).num_values / max(1, g.num_rows) for g in groups for c in range(g.num_columns)
    )
    return max(64, int(_BLOCK_CELLS / max(1, cells, meta.num_columns)))
