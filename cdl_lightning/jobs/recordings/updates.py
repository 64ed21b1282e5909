"""Reading what a watcher is given: a file that may still be written, a table, or a single row."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from cdl_lightning.base.files import is_path
from cdl_lightning.data.schema import Schema
from cdl_lightning.jobs.recordings.descriptors import Windowing
from cdl_lightning.jobs.recordings.grid import check_rate
from cdl_lightning.jobs.recordings.reading import NoRowsError, is_series, read_recording
from cdl_lightning.jobs.recordings.recording import WrittenTime
from cdl_lightning.jobs.recordings.stray_times import without_stray_times
from cdl_lightning.model.body import UserInput
from cdl_lightning.reading import Layout, is_frame
from cdl_lightning.reading.memory import DataFrame

# The files to which a logger appends lines.
_LOG_SUFFIXES = (".csv", ".tsv", ".txt", ".log", ".dat", ".jsonl", ".ndjson", "")
# The last line of a file is sought within so many bytes of its end.
_TAIL_BYTES = 2**20


class Update(NamedTuple):
    """An update's rows, in the order in which they were given."""

    name: str
    values: ndarray
    """(rows, channels)."""
    times: ndarray | None
    """Each row's time as a number, or None if the rows have none."""
    written_times: list[WrittenTime]
    notes: tuple[str, ...] = ()


def read_update(
    rows: UserInput, layout: Layout, windowing: Windowing, nearby_time: float | None
) -> Update:
    """Read and check every row. The arguments are those of ``read_recording``."""
    if not is_path(rows):
        table = _as_table(rows, windowing.channels)
        if is_frame(table) and _has_only_channels(table, windowing.channels):
            windowing = replace(windowing, channels=replace(windowing.channels, id_column=None))
        return _read(table, layout, windowing, nearby_time)

    path = Path(rows)
    with _whole_lines(path) as whole:
        try:
            update = _read(whole, layout, windowing, nearby_time)
        except ValueError as error:
            raise ValueError(str(error).replace(str(whole), str(path))) from error
    notes = [note.replace(str(whole), str(path)) for note in update.notes]
    if whole != path:
        notes.append(f"The last line of {path} has no line end yet, and is left for the next call.")
    return update._replace(name=str(path), notes=tuple(notes))


def _read(
    rows: UserInput, layout: Layout, windowing: Windowing, nearby_time: float | None
) -> Update:
    no_rows = Update("x", np.empty((0, windowing.n_channels)), times=None, written_times=[])
    if _is_empty(rows):
        return no_rows
    try:
        recording = read_recording(rows, layout, windowing, nearby_time)
    except NoRowsError:
        return no_rows

    check_rate(recording, windowing)
    if not windowing.time_step:  # Training had no times, so the rows follow one another.
        recording = replace(recording, times=None)
    elif recording.times is not None:
        recording = without_stray_times(recording, windowing.time_step)
    batches = list(recording.batches())
    return Update(
        name=recording.name,
        values=np.concatenate([batch.values for batch in batches]).astype(float),
        times=recording.times,
        written_times=[time for batch in batches for time in batch.written_times],
        notes=recording.notes,
    )


def _has_only_channels(frame: DataFrame, channels: Schema) -> bool:
    """Whether a frame has no column to spare for the times, nor an index of their name."""
    index_name = getattr(getattr(frame, "index", None), "name", None)  # Only pandas has an index.
    return len(frame.columns) <= channels.n_features and index_name != channels.id_column


def _is_empty(rows: UserInput) -> bool:
    if is_path(rows):
        return Path(rows).is_file() and Path(rows).stat().st_size == 0
    return isinstance(rows, Sized) and len(rows) == 0


@contextmanager
def _whole_lines(path: Path) -> Iterator[Path]:
    """The file itself, or if its last line is unfinished, a copy without that line."""
    if path.suffix.lower() not in _LOG_SUFFIXES or not path.is_file():
        yield path
        return
    with path.open("rb") as file:
        tail_start = file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        tail = file.read()
    line_end = max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1
    unfinished_line = tail[line_end:].lstrip(b"\0")  # In UTF-16, a zero follows the line end.
    if not unfinished_line.strip():
        yield path
        return

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copyfile(path, Path(folder, path.name)))
        with copy.open("r+b") as file:
            file.truncate(tail_start + len(tail) - len(unfinished_line))
        yield copy


def _as_table(rows: UserInput, channels: Schema) -> UserInput:
    """Turn a single row into a table of one row, and leave any other input as it is.

    A single row is a number, a list or a dict of the channels' values, or a row of a pandas frame.
    A list of dicts becomes a table too.
    """
    records = [rows] if isinstance(rows, Mapping) else rows
    if isinstance(records, list) and records and isinstance(records[0], Mapping):
        import pyarrow as pa

        names = dict.fromkeys(name for record in records for name in record)
        return pa.table({str(name): [record.get(name) for record in records] for name in names})
    if is_series(rows):
        is_pandas = hasattr(rows, "iloc")
        is_row_of_frame = is_pandas and rows.index.isin(channels.columns or ()).any()
        return rows.to_frame().T.infer_objects() if is_row_of_frame else rows
    if is_frame(rows):
        return rows
    array_like = cast(ArrayLike, rows)
    is_one_row = np.shape(array_like) in ((), (channels.n_features,))
    return np.reshape(array_like, (1, -1)) if is_one_row else rows
