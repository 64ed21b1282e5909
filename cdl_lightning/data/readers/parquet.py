"""Parquet, a batch of rows at a time. A column of lists, such as embeddings, is spread out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cdl_lightning.data.readers.layout import Layout, check_size
from cdl_lightning.data.readers.numbers import NumberReader

_BLOCK_CELLS = 2**20


class ParquetTable:
    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.numbers = path, NumberReader(layout.decimal)
        self.file = pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20)
        first = next(self.file.iter_batches(1), None)
        if first is None:
            raise ValueError(f"{path} has no rows")
        # For each column of ours: the file's column, and the place in its lists if it has any.
        self.names: list[str] = []
        self.sources: list[tuple[int, int | None]] = []
        for number, (name, column) in enumerate(
            zip(first.schema.names, first.columns, strict=True)
        ):
            cell = column[0].as_py() if pa.types.is_nested(column.type) else None
            places = list(range(len(cell))) if isinstance(cell, list) and cell else [None]
            self.names += [name if place is None else f"{name}[{place}]" for place in places]
            self.sources += [(number, place) for place in places]

    def check_size(self) -> None:
        check_size(self.path, self.file.metadata.num_rows, len(self.names))

    def blocks(self, features: Sequence[int], texts: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        """For each block: its numbers, its columns of text, and a name for each row's place."""
        done = 0
        for batch in self.file.iter_batches(max(64, _BLOCK_CELLS // len(self.names))):
            places = [f"row {done + i + 1}" for i in range(len(batch))]
            values = np.stack([self._numbers(batch, c, places) for c in features], axis=1)
            words = [self._text(self._column(batch, c)).fill_null("").to_pylist() for c in texts]
            yield values, words, places
            done += len(batch)

    def _column(self, batch: pa.RecordBatch, column: int) -> pa.Array:
        number, place = self.sources[column]
        cells = batch.column(number)
        if place is None:
            return cells
        lengths = pc.min_max(pc.list_value_length(cells))
        if lengths["min"] != lengths["max"]:
            name = batch.schema.names[number]
            raise ValueError(f"{self.path}: the lists in column {name!r} differ in length")
        return pc.list_element(cells, place)

    def _numbers(self, batch: pa.RecordBatch, column: int, places: list[str]) -> np.ndarray:
        cells = self._column(batch, column)
        if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
            return pc.cast(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        name = self.names[column]
        return self.numbers(
            self._text(cells), lambda row: f"{self.path}, {places[row]}, column {name!r}"
        )

    @staticmethod
    def _text(cells: pa.Array) -> pa.Array:
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        return pc.cast(cells, pa.string())
