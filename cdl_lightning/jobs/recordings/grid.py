"""Placing a recording's rows on an even grid in time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.jobs.recordings.descriptors import Windowing
from cdl_lightning.jobs.recordings.recording import Gaps, Recording, WrittenTime
from cdl_lightning.jobs.recordings.stray_times import without_stray_times
from cdl_lightning.kernels.windows import LONGEST_HOLE

# A row may be early by this share of a time step, and still count as on time.
_EARLY_TOLERANCE = 0.25
# A row after a gap lies so many steps on, which leaves one more empty step than a window bridges.
_STEPS_ACROSS_GAP = LONGEST_HOLE + 2

# A new recording's rate is judged only from so many differences of times. Very many are thinned.
_MIN_TIME_DIFFERENCES = 20
_MAX_TIME_DIFFERENCES = 2**18
# A difference is regular if it is within this share of the median. Even times have so many such.
_REGULAR_TOLERANCE = 0.5
_MIN_REGULAR_SHARE = 0.55
# Uneven times take this quantile of the differences, so that most rows follow one another.
_UNEVEN_QUANTILE = 0.9
# A new recording's time step must lie between these multiples of the model's.
_MIN_TIME_STEP_RATIO = 0.85
_MAX_TIME_STEP_RATIO = 1.18

# A file with more clashes than this share of its rows, and than this number, is several recordings.
_MAX_CLASH_SHARE = 0.2
_ALWAYS_ALLOWED_CLASHES = 60
# A row that clashes is moved this share of the mean time step past the row above it.
_CLASH_NUDGE = 1e-6


def place_on_grid(recording: Recording, windowing: Windowing | None = None) -> Recording:
    """Return the recording with its time step, each row's step, and its gaps.

    Args:
        recording: If it has no times, or has been placed before, only its rate is checked.
        windowing: For a new recording, that of the model, whose rate it must have.
    """
    if recording.times is not None and recording.row_steps is None:
        spacing = _usual_time_step(np.diff(np.sort(recording.times)))
        if spacing.time_step:
            recording = without_stray_times(recording, spacing.time_step)
        recording = _placed_by_times(recording, windowing)
    if windowing is not None:
        _require_same_rate(recording, windowing)
    return recording


def check_rate(recording: Recording, windowing: Windowing) -> None:
    """Refuse a recording whose rate is clearly not the model's, without placing it on a grid."""
    if recording.times is not None:
        spacing = _choose_spacing(np.diff(np.unique(recording.times)), windowing)
        recording = replace(recording, time_step=spacing.time_step)
    _require_same_rate(recording, windowing)


def steps_to_advance(elapsed: ndarray) -> ndarray:
    """How many steps after the previous row a row lies, if ``elapsed`` time steps have passed."""
    return np.floor(elapsed + _EARLY_TOLERANCE).clip(1, _STEPS_ACROSS_GAP)


def find_gaps(row_steps: ndarray, elapsed: ndarray) -> Gaps:
    """The gaps before the rows at ``row_steps``, before which ``elapsed`` time steps passed."""
    follows_gap = elapsed + _EARLY_TOLERANCE >= _STEPS_ACROSS_GAP
    whole_time_steps = (elapsed[follows_gap] + _EARLY_TOLERANCE).astype(int)
    return Gaps(last_steps=row_steps[follows_gap] - 1, durations=whole_time_steps - LONGEST_HOLE)


def _placed_by_times(recording: Recording, windowing: Windowing | None) -> Recording:
    """Sort the rows by time, and advance along the grid by the time between each two."""
    assert recording.times is not None
    times, notes = _separate_clashes(recording, recording.times)
    is_sorted = (times[1:] >= times[:-1]).all()
    by_time = slice(None) if is_sorted else np.argsort(times, kind="stable")
    differences = np.diff(times[by_time])

    time_step, is_uneven = _choose_spacing(differences, windowing)
    if not time_step:
        raise ValueError(f"{recording.name}: all rows have the same time")
    if is_uneven and not (windowing and windowing.time_step):
        notes += (f"{recording.name} has no usual time step: its rows follow one another.",)

    elapsed = np.divide(differences, time_step, out=differences)
    advances = np.where(elapsed > 0, steps_to_advance(elapsed), 0)  # Repeats share a step.
    sorted_steps = np.append(0, np.cumsum(advances, dtype=np.int64))
    row_steps = np.empty_like(sorted_steps)
    row_steps[by_time] = sorted_steps
    return replace(
        recording,
        time_step=time_step,
        row_steps=row_steps,
        gaps=find_gaps(sorted_steps[1:], elapsed),
        is_uneven=is_uneven,
        notes=recording.notes + notes,
    )


class _Spacing(NamedTuple):
    time_step: float
    """0 if all rows have the same time."""
    is_uneven: bool


def _choose_spacing(differences: ndarray, windowing: Windowing | None) -> _Spacing:
    """The usual time step, or the model's where there is one and the times leave it in doubt."""
    spacing = _usual_time_step(differences)
    is_doubtful = spacing.is_uneven or len(differences) < _MIN_TIME_DIFFERENCES
    if windowing and windowing.time_step and (is_doubtful or windowing.is_uneven):
        return spacing._replace(time_step=windowing.time_step)
    return spacing


def _usual_time_step(differences: ndarray) -> _Spacing:
    """The mean of the regular differences between sorted times, if enough of them are regular."""
    stride = max(1, len(differences) // _MAX_TIME_DIFFERENCES)
    differences = differences[::stride]
    differences = differences[differences > 0]
    if not len(differences):
        return _Spacing(time_step=0.0, is_uneven=True)

    median = np.quantile(differences, 0.5, method="lower")
    is_regular = np.abs(differences / median - 1) <= _REGULAR_TOLERANCE
    if is_regular.mean() < _MIN_REGULAR_SHARE:
        return _Spacing(float(np.quantile(differences, _UNEVEN_QUANTILE)), is_uneven=True)
    return _Spacing(float(differences[is_regular].mean()), is_uneven=False)


def _require_same_rate(recording: Recording, windowing: Windowing) -> None:
    time_step = recording.time_step
    if not time_step or not windowing.time_step:
        return
    # A model of format 2 may count typed durations in milli-, micro- or nanoseconds.
    units_per_second = (1,) if windowing.channels.durations_in_seconds else (1, 1e3, 1e6, 1e9)
    ratios = [time_step * factor / windowing.time_step for factor in units_per_second]
    if not any(_MIN_TIME_STEP_RATIO < ratio < _MAX_TIME_STEP_RATIO for ratio in ratios):
        raise ValueError(
            f"{recording.name} has a sample every {time_step:,.6g}, but the model learned from one "
            f"every {windowing.time_step:,.6g} (seconds, for dates): resample it, or train again"
        )


class _Clash(NamedTuple):
    """A row that repeats an earlier row's time with other values, as when clocks change."""

    row: int
    written_time: WrittenTime


def _separate_clashes(recording: Recording, times: ndarray) -> tuple[ndarray, tuple[str, ...]]:
    """Move each row that clashes to just after the row above it. Returns the times, and notes."""
    max_clashes = max(_MAX_CLASH_SHARE * recording.n_rows, _ALWAYS_ALLOWED_CLASHES)
    clashes: list[_Clash] = []
    for clash in _find_clashes(recording, times):
        clashes.append(clash)
        if len(clashes) > max_clashes:
            raise ValueError(
                f"{recording.name} has many rows with different values for one time, such as "
                f"{clashes[0].written_time}: give each sensor a column, and each row its whole "
                "date and time. Or leave --data.time out, and give --data.window"
            )
    if not clashes:
        return times, ()

    times = times.copy()
    nudge = _CLASH_NUDGE * (times[-1] - times[0]) / len(times)  # Negative if the newest is first.
    for clash in clashes:
        # The nudge alone may be lost to rounding.
        times[clash.row] = np.nextafter(times[clash.row - 1] + nudge, np.copysign(np.inf, nudge))
    note = (
        f"{recording.name} repeats {len(clashes):,} time(s) with other values, from "
        f"{clashes[0].written_time} on, as when clocks change. Those rows are taken in the order "
        "in which they stand."
    )
    return times, (note,)


def _find_clashes(recording: Recording, times: ndarray) -> Iterator[_Clash]:
    """Compare the rows that share a time. An empty cell agrees with any value."""
    if (times[1:] > times[:-1]).all():
        return
    _, time_numbers, counts = np.unique(times, return_inverse=True, return_counts=True)
    shares_time = counts[time_numbers] > 1
    if not shares_time.any():
        return

    values_at_time: dict[int, ndarray] = {}
    for batch in recording.batches():
        for position in np.flatnonzero(shares_time[batch.rows]).tolist():
            row = batch.first_row + position
            values = batch.values[position].astype(float)
            earlier_values = values_at_time.setdefault(time_numbers[row], values)
            if (np.abs(earlier_values - values) > 0).any():
                yield _Clash(row, batch.written_times[position])
            else:  # This row fills the cells that the earlier ones left empty.
                np.fmax(earlier_values, values, out=earlier_values)
