"""A Parquet file, or a folder of them that may be partitioned."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cdl_lightning.reading.layout import Layout
from cdl_lightning.reading.source import Batch, Source, plain_columns

_BLOCK_CELLS = 2**20
# In nanoseconds, Spark's INT96 timestamps would wrap round after the year 2262.
_OPTIONS = {"coerce_int96_timestamp_unit": "us", "pre_buffer": False, "buffer_size": 2**20}


class ParquetTable(Source):
    """Its columns are those of all its files, and the keys in folder names such as year=2024."""

    def __init__(self, path: Path, files: Sequence[Path], layout: Layout) -> None:
        self.title, self.layout, names, index = str(path), layout, [], []
        self.keys = {file: _keys(file.relative_to(path)) for file in files}
        for file, keys in self.keys.items():
            with pq.ParquetFile(file) as part:
                empty, ranges = pa.Table.from_batches([], part.schema_arrow), _ranges(part)
                own = plain_columns(empty, layout).column_names
                names += [*own, *keys, *ranges]
                index += [*_saved_index(part), *ranges]
            if len(set(own)) < len(own):
                raise ValueError(f"{file} has two columns named {max(own, key=own.count)!r}")
        self.names = list(dict.fromkeys(names))
        self.index = [c for c, name in enumerate(self.names) if name in index]

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        for file, keys in self.keys.items():
            with pq.ParquetFile(file, **_OPTIONS) as part:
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
    group = meta.row_group(0) if meta.num_row_groups else None
    cells = sum(group.column(c).num_values for c in range(group.num_columns)) if group else 0
    return max(64, _BLOCK_CELLS * group.num_rows // cells) if group and cells else 64
