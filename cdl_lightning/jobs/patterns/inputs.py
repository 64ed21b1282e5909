"""A user's arrays, frames and files as recordings on a grid, and as a Dataset to learn from."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeGuard

import numpy as np
from numpy import ndarray

from cdl_lightning.base.files import is_path
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.recordings.descriptors import Windowing
from cdl_lightning.jobs.recordings.grid import place_on_grid
from cdl_lightning.jobs.recordings.reading import is_series, read_recording
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.jobs.recordings.time_column import read_training_recording
from cdl_lightning.jobs.recordings.windows import Windows
from cdl_lightning.model.body import UserInput
from cdl_lightning.reading import Layout, is_frame


@dataclass(frozen=True, eq=False)
class TrainingSignals:
    """What patterns are learned from. As a source of rows, it has the first recording's steps."""

    recordings: list[Recording]
    signals: list[ndarray]
    """Each recording's samples on its grid, (steps, channels)."""
    atom_length: int

    @classmethod
    def read(cls, x: UserInput, atom_length: int, time: str | None = None) -> Self:
        """The recordings in ``x``. The first sets the channels and the rate of the others."""
        recordings: list[Recording] = []
        for name, source in named_recordings(x):
            windowing = windowing_of(recordings[0], atom_length) if recordings else None
            recordings.append(read_placed(source, name, atom_length, windowing, Layout(id=time)))
        return cls(recordings, [recording.whole_grid() for recording in recordings], atom_length)

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        """Those behind a Dataset. If it is of a recording's windows, an atom is a window long."""
        if isinstance(dataset.rows.source, cls):
            return dataset.rows.source
        windows = Windows.of(dataset.rows)
        atom_length = windows.windowing.window
        recording = _with_wide_gaps(windows.recording, atom_length)
        return cls([recording], [recording.whole_grid()], atom_length)

    def as_dataset(self) -> Dataset:
        first = self.recordings[0]
        return Dataset(
            rows=Rows(self),
            classes=None,
            schema=first.channels,
            checksum=zlib.crc32(np.ascontiguousarray(self.signals[0]).data),
            name=first.name,
            notes=tuple(note for recording in self.recordings for note in recording.notes),
            kind="recording",
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.signals[0].shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: ndarray) -> ndarray:
        return self.signals[0][index].astype(float)


def windowing_of(recording: Recording, atom_length: int) -> Windowing:
    """The channels and the rate that later recordings must share with this one."""
    return Windowing(
        channels=recording.channels,
        time_step=recording.time_step,
        window=atom_length,
        descriptors=(),
        is_uneven=recording.is_uneven,
    )


def named_recordings(x: UserInput) -> list[tuple[str, UserInput]]:
    """Each recording in ``x``, with what messages call it. A list or a 3-D array holds several."""
    if is_list_of_recordings(x) or is_stack_of_recordings(x):
        return [(f"recording {number}", recording) for number, recording in enumerate(x)]
    return [("x", x)]


def is_list_of_recordings(x: UserInput) -> TypeGuard[Sequence[UserInput]]:
    """A list of numbers is not: it is one recording."""
    return isinstance(x, list | tuple) and len(x) > 0 and (is_path(x[0]) or np.ndim(x[0]) > 0)


def is_stack_of_recordings(x: UserInput) -> TypeGuard[ndarray]:
    """An empty 3-D array is not, so that its shape is refused by name."""
    shape: tuple[int, ...] = getattr(x, "shape", ())
    return len(shape) == 3 and shape[0] > 0


def read_placed(
    source: UserInput,
    name: str,
    atom_length: int,
    windowing: Windowing | None,
    layout: Layout | None = None,
) -> Recording:
    """One recording on its grid.

    Args:
        source: An array, a frame, a series or a path.
        name: What messages call it, unless it is a file.
        atom_length: It must have at least so many steps.
        windowing: The channels and the rate that it must have, if any.
        layout: How to read a file.
    """
    try:
        recording = _read(source, layout or Layout(), windowing)
    except ValueError as error:
        if name == "x":
            raise
        raise ValueError(f"{name}: {error}") from None
    if not is_path(source):
        recording = replace(recording, name=name)

    recording = place_on_grid(recording, windowing)
    shape = (recording.grid_length, recording.channels.n_features)
    if shape[0] < max(atom_length, shape[1]):
        raise ValueError(
            f"{recording.name} has shape {shape}, not (time, channels) with "
            f"time >= max(channels, atom_length={atom_length}); are the axes swapped?"
        )
    return _with_wide_gaps(recording, atom_length)


def rows_at(recording: Recording, steps: ndarray) -> ndarray:
    """The first row at or after each step. A step before the first row stays negative."""
    if recording.row_steps is None:
        return steps
    rows_by_time = np.argsort(recording.row_steps, kind="stable")
    ranks = np.searchsorted(recording.row_steps, steps, sorter=rows_by_time)
    return np.where(steps < 0, steps, rows_by_time.take(ranks, mode="clip"))


def _read(source: UserInput, layout: Layout, windowing: Windowing | None) -> Recording:
    """Like ``read_recording``, but None is NaN, and data in memory needs no times."""
    if isinstance(source, list | tuple) or (type(source) is ndarray and source.dtype == object):
        source = np.asarray(source, float)
    if windowing is None:
        return read_training_recording(source, layout)
    if is_path(source):
        return read_recording(source, layout, windowing)

    channels = windowing.channels
    if channels.columns and is_series(source):
        source = source.rename(channels.columns[0])  # One channel needs no matching.
    if not _has_times(source, channels.id_column):
        windowing = replace(windowing, channels=replace(channels, id_column=None))
    return read_recording(source, layout, windowing)


def _has_times(source: UserInput, time: str | None) -> bool:
    """Whether data in memory has the column or index ``time``, or all the columns "Date,Time"."""
    if time is None or not (is_frame(source) or is_series(source)):
        return False
    columns = getattr(source, "column_names", getattr(source, "columns", ()))
    names = {*map(str, columns), getattr(getattr(source, "index", None), "name", None)}
    return time in names or names >= set(time.split(","))


def _with_wide_gaps(recording: Recording, atom_length: int) -> Recording:
    """Open the gaps in time again, by up to an atom's length, so that no event jumps one."""
    gaps = recording.gaps
    if recording.row_steps is None or not len(gaps.last_steps):
        return recording
    added_steps = np.minimum(gaps.durations - 1, atom_length)
    shifts = np.append(0, added_steps.cumsum())
    return replace(
        recording,
        row_steps=recording.row_steps + shifts[gaps.last_steps.searchsorted(recording.row_steps)],
        gaps=gaps._replace(
            last_steps=gaps.last_steps + shifts[1:], durations=gaps.durations - added_steps
        ),
    )
