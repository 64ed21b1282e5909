"""Sorting the rows of an update by their times: new ones, late ones, and those that come again."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.data.dataset import row_hashes
from cdl_lightning.jobs.recordings.stray_times import MIN_STRAY_STEPS, is_stray_distance

_N_REMEMBERED_ROWS = 2048
_MAX_SPANS = 1024
# Rows that are at most so many time steps apart leave no room for another between them.
_ADJACENT_STEPS = 1.5
# The clock was set by wrong times if it is so many steps ahead for each row that was taken there.
_STRAY_STEPS_PER_TAKEN_ROW = 20


class RowKinds(NamedTuple):
    """The numbers of an update's rows, each kind in the order of its times."""

    following: ndarray
    """The rows that continue the recording."""
    late: ndarray
    corrected: ndarray
    """The rows that have an earlier row's time, with other values."""
    superseding: ndarray
    """Those of the corrected rows whose time was still the latest when they came."""
    far_ahead: ndarray
    """A few rows whose times are so far ahead that they may be wrong."""
    repeated: ndarray
    """The rows that were taken before, or that lie among rows too old to be remembered."""
    previous_clock: float | None
    """The time that the following rows come after, or None if they begin afresh."""


@dataclass
class Timeline:
    """The times that a watcher has taken. No single time ever becomes a cut-off for later rows."""

    time_step: float
    clock: float
    """The time that the recording has reached."""
    spans: ndarray
    """(spans, 2): the first and last time of each stretch that is no longer remembered by row."""
    times: ndarray = field(default_factory=lambda: np.empty(0))
    """The times of the latest rows, in the order in which they were taken."""
    hashes: ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """The hash of each of those rows' time and values."""

    def take(self, times: ndarray, values: ndarray) -> RowKinds:
        """Sort an update's rows, remember them, and move the clock."""
        hashes = row_hashes(np.column_stack([times, values]))
        by_arrival = _order_of_arrival(times)
        by_time = by_arrival[np.argsort(times[by_arrival], kind="stable")]
        is_repeated = _is_duplicate(hashes) | np.isin(hashes, self.hashes) | self._is_old(times)
        rows = by_time[~is_repeated[by_time]]

        previous_clock: float | None = self.clock
        if len(rows) and self._has_strayed(times[rows[0]], times[rows[-1]]):
            previous_clock = None
            self.clock = -np.inf

        came_in_order = _came_in_order(times, by_arrival, self.clock)
        is_past = times[rows] <= self.clock
        is_corrected = _is_duplicate(times[rows]) | (is_past & np.isin(times[rows], self.times))
        ahead = rows[~is_past & ~is_corrected]
        following, far_ahead = np.split(ahead, [self._n_plausible(times[ahead])])
        if len(following):
            self.clock = float(times[following[-1]])
        self._remember(times[rows], hashes[rows])
        was_latest = came_in_order & (times <= self.clock)
        return RowKinds(
            following=following,
            late=rows[is_past & ~is_corrected],
            corrected=rows[is_corrected],
            superseding=rows[is_corrected & was_latest[rows]],
            far_ahead=far_ahead,
            repeated=by_time[is_repeated[by_time]],
            previous_clock=previous_clock,
        )

    def _is_old(self, times: ndarray) -> ndarray:
        """Whether each time is past, and lies in training or among the forgotten rows."""
        n_spans_begun = np.searchsorted(self.spans[:, 0], times, side="right")
        span_ends = np.append(-np.inf, self.spans[:, 1])[n_spans_begun]
        return times <= np.minimum(span_ends, self.clock)

    def _has_strayed(self, oldest_time: float, newest_time: float) -> bool:
        """Whether two updates in a row are far behind the clock, with few rows in between."""
        distance = (self.clock - newest_time) / self.time_step
        if distance < MIN_STRAY_STEPS or not len(self.times):
            return False
        if not 0 < (oldest_time - self.times[-1]) / self.time_step < MIN_STRAY_STEPS:
            return False
        n_later_rows = np.count_nonzero(self.times > newest_time)
        later_spans = self.spans.clip(min=newest_time)
        n_later_rows += np.diff(later_spans).sum() / self.time_step
        return bool(distance > _STRAY_STEPS_PER_TAKEN_ROW * n_later_rows)

    def _n_plausible(self, times: ndarray) -> int:
        """Count the sorted times before the first that is far ahead of what was taken before.

        Two updates in a row that agree on such a time show that it is right.
        """
        if not len(times) or not np.isfinite(self.clock):
            return len(times)
        last_taken = self.times[-1] if len(self.times) else -np.inf
        previous_time = last_taken if self.clock < last_taken < times[0] else self.clock
        elapsed = np.diff(times, prepend=previous_time) / self.time_step
        is_far = is_stray_distance(elapsed, n_rows=np.arange(len(times), 0, -1))
        return int(is_far.argmax()) if is_far.any() else len(times)

    def _remember(self, times: ndarray, hashes: ndarray) -> None:
        """Add rows. The oldest then leave only the spans that they covered."""
        all_times = np.append(self.times, times)
        forgotten_times = all_times[:-_N_REMEMBERED_ROWS]
        self.times = all_times[-_N_REMEMBERED_ROWS:]
        self.hashes = np.append(self.hashes, hashes)[-_N_REMEMBERED_ROWS:]
        if len(forgotten_times):
            points = np.column_stack([forgotten_times, forgotten_times])
            spans = np.concatenate([self.spans, points])
            self.spans = _merged(spans, largest_hole=_ADJACENT_STEPS * self.time_step)


def _order_of_arrival(times: ndarray) -> ndarray:
    """The rows' numbers from the top down, or from the bottom up if the newest stand first."""
    changes = np.diff(times)
    numbers = np.arange(len(times))
    if np.count_nonzero(changes < 0) > np.count_nonzero(changes > 0):
        return numbers[::-1]
    return numbers


def _came_in_order(times: ndarray, by_arrival: ndarray, clock: float) -> ndarray:
    """Whether each row's time is at least the ``clock``, and that of every row before it."""
    latest_times = np.empty_like(times)
    latest_times[by_arrival] = np.maximum.accumulate(times[by_arrival]).clip(min=clock)
    return np.asarray(times == latest_times)


def _is_duplicate(values: ndarray) -> ndarray:
    """Whether each value has occurred earlier in the array."""
    _, first_positions = np.unique(values, return_index=True)
    is_duplicate = np.ones(len(values), bool)
    is_duplicate[first_positions] = False
    return is_duplicate


def _merged(spans: ndarray, largest_hole: float) -> ndarray:
    """Sort the spans, and join them across small holes, and across more if they are too many."""
    spans = spans[np.argsort(spans[:, 0])]
    ends = np.maximum.accumulate(spans[:, 1])
    holes = spans[1:, 0] - ends[:-1]
    if len(holes) >= _MAX_SPANS:
        largest_hole = max(largest_hole, np.sort(holes)[-_MAX_SPANS])
    breaks = np.flatnonzero(holes > largest_hole)
    return np.column_stack([spans[np.append(0, breaks + 1), 0], ends[np.append(breaks, -1)]])
