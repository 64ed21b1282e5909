"""Recognising a training recording's column of times, where the user has named none."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy import ndarray

from cdl_lightning.jobs.recordings.grid import place_on_grid
from cdl_lightning.jobs.recordings.reading import read_recording
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.model.body import UserInput
from cdl_lightning.reading import Layout
from cdl_lightning.reading.long_tables import find_time_column

# An interval between times is usual if it is within this share of their median interval.
_GRID_TOLERANCE = 0.25


def read_training_recording(source: UserInput, layout: Layout) -> Recording:
    """``read_recording``, but if that finds no times, a column's name may show them."""
    recording = read_recording(source, layout)
    time = _column_named_as_times(recording, layout)
    if recording.times is not None or time is None:
        return recording
    note = (
        f"The column {time!r} does not seem to hold times. If it does, name it with --data.time "
        "(time= in Python)."
    )
    with suppress(ValueError):  # Its cells may be words, or most of its times may repeat.
        timed = read_recording(source, replace(layout, id=time))
        if timed.times is not None and _seem_times(timed.times):
            recording = place_on_grid(timed)
            note = f"The column {time!r} is taken as the times, and is no channel."
    return replace(recording, notes=(*recording.notes, note))


def _column_named_as_times(recording: Recording, layout: Layout) -> str | None:
    """It is none that the user ignored or gave a kind, nor the only column."""
    columns = [column for column in recording.channels.table or () if column.reason != "ignored"]
    if len(columns) == 1:
        return None
    chosen = layout.kinds or ()
    return find_time_column(column.name for column in columns if column.name not in chosen)


def _seem_times(values: ndarray) -> bool:
    """Whether they only rise or only fall, or else mostly lie on a grid, as no measurement does."""
    changes = np.diff(values)
    if (changes >= 0).all() or (changes <= 0).all():
        return bool(changes.any())
    intervals = np.diff(np.sort(values))
    usual_interval = np.median(intervals)
    is_usual = abs(intervals - usual_interval) < _GRID_TOLERANCE * usual_interval
    return bool(is_usual.mean() > 0.5)
