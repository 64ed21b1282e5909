"""Files, arrays and frames as recordings."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning import reading
from cdl_lightning.base.tensors import as_tensor, refuse_infinity
from cdl_lightning.data.schema import Column, Schema
from cdl_lightning.jobs.recordings.aspects import Windowing
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.reading import Block, Layout
from cdl_lightning.reading.arrays import map_npy
from cdl_lightning.reading.sounds import read_sound

_BLOCK_CELLS = 2**19


def is_recording(path: str | os.PathLike[str]) -> bool:
    """Whether the file could be nothing else."""
    file, suffix = Path(path), Path(path).suffix.lower()
    return suffix == ".wav" or (suffix == ".npy" and file.is_file() and map_npy(file).ndim == 1)


def read_recording(
    x: Any, layout: Layout, known: Windowing | None = None, near: float | None = None
) -> Recording:
    """``layout.id`` names the column of times.

    ``known`` is a model's, if the recording is new. A time ``near`` its own tells day from month.
    """
    is_file = isinstance(x, str | os.PathLike)
    is_frame = hasattr(x, "columns") or hasattr(x, "to_frame")
    is_table = Path(x).suffix.lower() not in (".wav", ".npy") if is_file else is_frame
    if not is_table and (layout.id or layout.ignore):
        raise ValueError("an array or a sound has no named columns: leave out time and ignore")
    layout = replace(layout, is_recording=True)
    if known:
        layout = replace(layout, id=layout.id or known.channels.id_column, schema=known.channels)
    recording = _file(x, layout, near) if is_file else _in_memory(x, layout, near)
    if known and recording.channels.n_features != known.channels.n_features:
        counts = recording.channels.n_features, known.channels.n_features
        raise ValueError("{} has {} channel(s); the model has {}".format(recording.name, *counts))
    return recording


def _file(path: str | os.PathLike[str], layout: Layout, near: float | None) -> Recording:
    file, suffix = Path(path), Path(path).suffix.lower()
    if suffix in (".wav", ".npy") and not file.is_file():
        raise FileNotFoundError(f"{path}: no such file; check the path")
    if suffix == ".npy":
        return _array(str(path), map_npy(file))
    if suffix == ".wav":
        sound = read_sound(file)
        return _array(str(path), sound.full_scale(), rate=sound.rate)
    schema = layout.schema or _only_numbers(str(path), next(_table(path, layout)).schema)
    layout = replace(layout, schema=schema)

    def blocks() -> Iterator[Block]:
        return _table(path, layout)

    first = next(blocks())
    id_column = layout.id and schema.id_column
    schema = replace(schema if schema.table else first.schema, id_column=id_column)
    if layout.id is None:
        return Recording(str(path), schema, sum(len(block.rows) for block in blocks()), blocks)
    times = _times(str(path), (block.ids for block in blocks()), layout, near, 1)
    return Recording(str(path), schema, len(times), blocks, times)


def _table(path: str | os.PathLike[str], layout: Layout) -> Iterator[Block]:
    done = 0
    for block in reading.stream(path, layout):
        numbers = range(done, done := done + len(block.rows))
        if len(numbers):
            yield block if layout.id and block.ids else replace(block, ids=numbers)  # type: ignore[arg-type]
    if not done:
        raise ValueError(f"{path} has a header but no rows")


def _only_numbers(name: str, schema: Schema) -> Schema:
    if schema.table is None:
        return Schema((schema.n_features,))
    table = tuple(
        Column(c.name, "left out", reason="not numbers") if c.kind in ("category", "date") else c
        for c in schema.table
    )
    channels = Schema.of_table(table, schema.id_column)
    if not channels.n_features:
        raise ValueError(f"{name} has no column of numbers beside its times")
    return replace(channels, decimal_comma=schema.decimal_comma, durations_in_seconds=True)


def _in_memory(x: Any, layout: Layout, near: float | None) -> Recording:
    x = x.to_frame() if hasattr(x, "to_frame") and not hasattr(x, "columns") else x
    if np.ma.isMaskedArray(x):
        x = np.ma.filled(x.astype(float), np.nan)
    if not hasattr(x, "columns"):
        return _array("x", x.detach().cpu().numpy() if torch.is_tensor(x) else np.asarray(x))
    from cdl_lightning.jobs.recordings.times import split_times
    from cdl_lightning.reading.columns.guessing import RISING

    x, name, cells, ids = split_times(x, layout.id)
    block = reading.from_memory(x, replace(layout, id=None))
    rising = [column.name for column in block.schema.table or () if column.reason == RISING]
    if cells is None and len(rising) == 1 and not layout.schema:
        return _in_memory(x, replace(layout, id=rising[0]), near)
    schema = layout.schema or _only_numbers("x", block.schema)
    if schema.n_features != block.schema.n_features:
        block = reading.from_memory(x, replace(layout, id=None, schema=schema))
    recording = replace(_array("x", block.rows, ids), channels=replace(schema, id_column=name))
    return replace(recording, times=None if cells is None else _times("x", [cells], layout, near))


def _array(name: str, x: ndarray, ids: Any = None, rate: int | None = None) -> Recording:
    if x.dtype.kind not in "biuf" or x.ndim not in (1, 2) or not x.size:
        found = f"{x.shape} of {x.dtype}"
        raise ValueError(f"{name} must hold real numbers, as (time,) or (time, channels): {found}")
    x = x.reshape(len(x), -1)
    schema, size = Schema(x.shape[1:]), max(1, _BLOCK_CELLS // x.shape[1])
    for start in range(0, len(x), size):
        refuse_infinity(as_tensor(x[start : start + size], torch.float64), start)

    def blocks() -> Iterator[Block]:
        for start in range(0, len(x), size):
            own = slice(start, start + size)
            times: Any = range(len(x))[own] if ids is None else ids[own]
            yield Block(x[own], schema, ids=np.round(np.array(times) / rate, 6) if rate else times)  # type: ignore[arg-type]

    return Recording(name, schema, len(x), blocks, step=rate and 1 / rate, array=x)


def _times(
    name: str, parts: Iterable[Any], layout: Layout, near: float | None, first_row: int = 0
) -> ndarray:
    import pyarrow as pa

    from cdl_lightning.jobs.recordings.times import read_times
    from cdl_lightning.reading.columns.parsing import CellError

    cells = (pa.chunked_array([part]) if isinstance(part, list) else part for part in parts)
    try:
        return read_times(cells, layout.decimal, near)
    except CellError as error:
        raise ValueError(f"{name}, the time of row {first_row + error.row}: {error}") from None
