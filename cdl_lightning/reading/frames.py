"""pandas, polars and Arrow frames, and arrays of objects, as columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cdl_lightning.reading.columns.cells import Cells, from_values, spelled
from cdl_lightning.reading.source import Batch, Source, flattened, numbered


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
