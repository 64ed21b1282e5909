"""Files, arrays and frames as recordings."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard, cast

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning import reading
from cdl_lightning.base.files import is_path
from cdl_lightning.base.tensors import as_tensor, masked_as_nan, refuse_infinity
from cdl_lightning.data.schema import Column, Schema
from cdl_lightning.jobs.recordings.descriptors import Windowing
from cdl_lightning.jobs.recordings.recording import Recording, RowBatch, WrittenTime
from cdl_lightning.model.body import UserInput
from cdl_lightning.reading import Block, Layout, is_frame
from cdl_lightning.reading.arrays import map_npy
from cdl_lightning.reading.sounds import SOUND_SUFFIXES, read_sound

if TYPE_CHECKING:
    import pandas as pd

    from cdl_lightning.reading.columns.parsing import Cells

_ARRAY_SUFFIXES = (*SOUND_SUFFIXES, ".npy")
_CELLS_PER_BATCH = 2**19
# A sound's times are written in seconds, with so many decimals.
_SOUND_TIME_DECIMALS = 6


class NoRowsError(ValueError):
    """A table has only its header."""


def read_recording(
    x: UserInput,
    layout: Layout,
    windowing: Windowing | None = None,
    nearby_time: float | None = None,
) -> Recording:
    """Open a file, a frame or an array as a recording, which is not yet placed on its grid.

    Args:
        x: A path, a frame, a series, or an array of (time,) or (time, channels).
        layout: How to read it. ``layout.id`` names the column of times.
        windowing: For a new recording, that of the model, whose channels it must have.
        nearby_time: A time in seconds near the recording's, which helps to tell day from month.
    """
    if not _has_named_columns(x) and (layout.id or layout.ignore):
        raise ValueError("an array or a sound has no named columns: leave out time and ignore")
    layout = replace(layout, is_recording=True)
    if windowing is not None:
        time_column = layout.id or windowing.channels.id_column
        layout = replace(layout, id=time_column, schema=windowing.channels)

    if is_path(x):
        recording = _read_file(x, layout, nearby_time)
    else:
        recording = _read_memory(x, layout, nearby_time)

    n_channels = recording.channels.n_features
    if windowing is not None and n_channels != windowing.n_channels:
        raise ValueError(
            f"{recording.name} has {n_channels} channel(s); the model has {windowing.n_channels}"
        )
    return recording


def is_recording(path: str | os.PathLike[str]) -> bool:
    """Whether the file can only be a recording: a sound, or an array of one dimension."""
    file = Path(path)
    suffix = file.suffix.lower()
    if suffix in SOUND_SUFFIXES:
        return True
    return suffix == ".npy" and file.is_file() and map_npy(file).ndim == 1


def is_series(x: UserInput) -> TypeGuard["pd.Series"]:
    """Recognise a pandas or polars series without importing its library."""
    return hasattr(x, "to_frame") and not is_frame(x)


def _has_named_columns(x: UserInput) -> bool:
    if is_path(x):
        return Path(x).suffix.lower() not in _ARRAY_SUFFIXES
    return is_frame(x) or is_series(x)


def _read_file(
    path: str | os.PathLike[str], layout: Layout, nearby_time: float | None
) -> Recording:
    file = Path(path)
    suffix = file.suffix.lower()
    if suffix not in _ARRAY_SUFFIXES:
        return _read_table_file(path, layout, nearby_time)
    if not file.is_file():
        raise FileNotFoundError(f"{path}: no such file; check the path")
    if suffix == ".npy":
        return _from_array(str(path), map_npy(file))
    sound = read_sound(file)
    return _from_array(str(path), sound.full_scale(), sample_rate=sound.rate)


def _read_table_file(
    path: str | os.PathLike[str], layout: Layout, nearby_time: float | None
) -> Recording:
    """Read the table's times, or count its rows. Its values stay in the file until needed.

    Args:
        path: The table.
        layout: Its ``id`` names the column of times. Its ``schema`` is a model's, if there is one.
        nearby_time: A time near the file's, which settles the order of day and month.
    """
    name = str(path)
    # A first look finds the numeric columns, and a second shows the file as it is read with those.
    schema = layout.schema or _numeric_columns(name, next(_stream(path, layout)).schema)
    layout = replace(layout, schema=schema)
    file_schema = next(_stream(path, layout)).schema
    time_column = schema.id_column if layout.id else None
    # A model that learned from an array has no names, so the file's own are used.
    channels = replace(schema if schema.table else file_schema, id_column=time_column)

    notes: dict[str, None] = {}  # Every pass over the file gives the same ones.

    def batches() -> Iterator[RowBatch]:
        first_row = 0
        for block in _stream(path, layout):
            notes.update(dict.fromkeys(block.notes))
            row_numbers = range(first_row, first_row + len(block.rows))
            written_times = block.ids if layout.id and block.ids else row_numbers
            yield RowBatch(first_row, block.rows, written_times, block.copied_columns)
            first_row = row_numbers.stop

    if not layout.id:
        n_rows = sum(len(batch.values) for batch in batches())
        return Recording(name, channels, n_rows, batches, notes=tuple(notes))
    time_cells = (batch.written_times for batch in batches())
    times = _read_times(name, time_cells, layout, nearby_time, first_row_number=1)
    return Recording(name, channels, len(times), batches, times, notes=tuple(notes))


def _stream(path: str | os.PathLike[str], layout: Layout) -> Iterator[Block]:
    """What the table's reader yields, without empty parts. A table with no rows is refused."""
    has_rows = False
    for block in reading.stream(path, layout):
        if len(block.rows):
            has_rows = True
            yield block
    if not has_rows:
        raise NoRowsError(f"{path} has a header but no rows")


def _numeric_columns(name: str, schema: Schema) -> Schema:
    """Leave out the columns of categories and of dates, since only numbers can be channels."""
    if schema.table is None:
        return Schema((schema.n_features,))
    columns = []
    for column in schema.table:
        if column.kind in ("category", "date"):
            column = Column(column.name, "left out", reason="not numbers")
        columns.append(column)
    channels = Schema.of_table(tuple(columns), schema.id_column)
    if not channels.n_features:
        raise ValueError(f"{name} has no column of numbers beside its times")
    return replace(channels, decimal_comma=schema.decimal_comma, durations_in_seconds=True)


def _read_memory(x: UserInput, layout: Layout, nearby_time: float | None) -> Recording:
    if is_series(x):
        return _read_frame(x.to_frame(), layout, nearby_time)
    if is_frame(x):
        return _read_frame(x, layout, nearby_time)
    if isinstance(x, torch.Tensor):
        x = x.detach().cpu().numpy()
    return _from_array("x", np.asarray(masked_as_nan(x)))


def _read_frame(frame: "pd.DataFrame", layout: Layout, nearby_time: float | None) -> Recording:
    from cdl_lightning.jobs.recordings.frames import split_off_times
    from cdl_lightning.reading.columns.guessing import SORTED_TIMESTAMP

    frame, time_column = split_off_times(frame, layout.id)
    block = reading.from_memory(frame, replace(layout, id=None))
    if time_column is None and not layout.schema:
        # Times that are written as text or numbers show up as the only column of sorted dates.
        sorted_dates = [
            column for column in block.schema.table or () if column.reason == SORTED_TIMESTAMP
        ]
        if len(sorted_dates) == 1:
            return _read_frame(frame, replace(layout, id=sorted_dates[0].name), nearby_time)

    schema = layout.schema or _numeric_columns("x", block.schema)
    if schema.n_features != block.schema.n_features:
        block = reading.from_memory(frame, replace(layout, id=None, schema=schema))
    if time_column is None:
        return replace(_from_array("x", block.rows), channels=replace(schema, id_column=None))
    return replace(
        _from_array("x", block.rows, written_times=time_column.written_times),
        channels=replace(schema, id_column=time_column.name),
        times=_read_times("x", [time_column.cells], layout, nearby_time, first_row_number=0),
    )


def _from_array(
    name: str,
    x: ndarray,
    written_times: Sequence[WrittenTime] | None = None,
    sample_rate: int | None = None,
) -> Recording:
    """Wrap an array without copying it. Its rows' times are by default their positions."""
    if x.dtype.kind not in "biuf" or x.ndim not in (1, 2) or not x.size:
        raise ValueError(
            f"{name} must hold real numbers, as (time,) or (time, channels): {x.shape} of {x.dtype}"
        )
    x = x.reshape(len(x), -1)
    batch_size = max(1, _CELLS_PER_BATCH // x.shape[1])
    for start in range(0, len(x), batch_size):
        refuse_infinity(as_tensor(x[start : start + batch_size], torch.float64), start)
    all_times = range(len(x)) if written_times is None else written_times

    def batches() -> Iterator[RowBatch]:
        for start in range(0, len(x), batch_size):
            rows = slice(start, start + batch_size)
            times = all_times[rows]
            if sample_rate:
                seconds = np.round(np.array(times) / sample_rate, _SOUND_TIME_DECIMALS)
                times = cast(Sequence[float], seconds)
            yield RowBatch(start, x[rows], times)

    time_step = 1 / sample_rate if sample_rate else None
    return Recording(name, Schema(x.shape[1:]), len(x), batches, time_step=time_step, array=x)


def _read_times(
    name: str,
    parts: Iterable["Cells | Sequence[WrittenTime]"],
    layout: Layout,
    nearby_time: float | None,
    first_row_number: int,
) -> ndarray:
    """Read consecutive parts of the column of times, and name the row of any bad one."""
    import pyarrow as pa

    from cdl_lightning.jobs.recordings.times import read_times
    from cdl_lightning.reading.columns.parsing import CellError

    cells = (pa.chunked_array([part]) if isinstance(part, list) else part for part in parts)
    try:
        return read_times(cells, layout.decimal, nearby_time)
    except CellError as error:
        row_number = first_row_number + error.row
        raise ValueError(f"{name}, the time of row {row_number}: {error}") from None
