"""Finding the few rows whose times lie far from all others, as with a wrong year."""

from dataclasses import replace

import numpy as np
from numpy import ndarray

from cdl_lightning.jobs.recordings.recording import Recording

# Rows are stray if they are so many time steps from the others, which a year is even for days,
MIN_STRAY_STEPS = 300
# and so many for each of them. The more rows agree, the likelier it is that there was a pause.
_STRAY_STEPS_PER_ROW = 100
# The main stretches of a recording have at least this share of the largest one's rows.
_MAIN_STRETCH_SHARE = 0.5


def is_stray_distance(n_steps: ndarray, n_rows: ndarray) -> ndarray:
    """Whether ``n_rows`` that lie ``n_steps`` from the others are more likely to be misdated."""
    return n_steps > np.maximum(MIN_STRAY_STEPS, _STRAY_STEPS_PER_ROW * n_rows)


def without_stray_times(recording: Recording, time_step: float) -> Recording:
    """Give each stray row the time of the place where it stands, and name the first in a note."""
    times = recording.times
    assert times is not None
    is_stray = _find_strays(times, time_step)
    if not is_stray.any():
        return recording

    stray_rows = np.flatnonzero(is_stray)
    other_rows = np.flatnonzero(~is_stray)
    other_times = times[other_rows]
    is_newest_first = other_times[-1] < other_times[0]
    rows_past_ends = stray_rows - stray_rows.clip(other_rows[0], other_rows[-1])
    times_past_ends = rows_past_ends * (-time_step if is_newest_first else time_step)
    times = times.copy()
    times[stray_rows] = np.interp(stray_rows, other_rows, other_times) + times_past_ends

    (first_time,) = recording.written_times_of(stray_rows[:1])
    note = (
        f"{recording.name} has {len(stray_rows):,} row(s) with a time far from all others, such "
        f"as {first_time}. Those times are set aside, and the rows are taken where they stand."
    )
    return replace(recording, times=times, notes=(*recording.notes, note))


def _find_strays(times: ndarray, time_step: float) -> ndarray:
    """Whether each row is in a small stretch far before or far after the main stretches."""
    if np.ptp(times) <= MIN_STRAY_STEPS * time_step:
        return np.zeros(len(times), bool)
    sorted_times = np.sort(times)
    starts = np.append(0, np.flatnonzero(np.diff(sorted_times) > MIN_STRAY_STEPS * time_step) + 1)
    sizes = np.diff(starts, append=len(times))
    first_times = sorted_times[starts]
    last_times = sorted_times[starts + sizes - 1]

    is_main = sizes >= _MAIN_STRETCH_SHARE * sizes.max()
    time_before = first_times[is_main][0] - last_times
    time_after = first_times - last_times[is_main][-1]
    is_stray = is_stray_distance(np.maximum(time_before, time_after) / time_step, sizes)
    if not is_stray.any():
        return np.zeros(len(times), bool)
    return is_stray[np.searchsorted(first_times, times, side="right") - 1]
