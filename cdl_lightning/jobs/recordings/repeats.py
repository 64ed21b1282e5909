"""Recognising the rows that a watcher is sent twice."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.data.dataset import row_hashes

_N_REMEMBERED_ROWS = 1024
# The clock is the latest time among so many of the last rows, so one wrong time soon drops out.
_N_CLOCK_ROWS = 16


class NewRows(NamedTuple):
    numbers: list[int]
    elapsed: ndarray
    """The time steps from the clock to each of them. This is negative for a late row."""


@dataclass
class RowMemory:
    """The latest rows that a watcher has taken. Both times are -inf while there are none."""

    horizon: float
    """No row is new whose time is this or earlier."""
    clock: float
    """The time that the recording has reached."""
    times_by_hash: dict[int, float] = field(default_factory=dict)
    """The remembered rows, oldest first. A hash is that of a row's time and values."""

    def take_new_rows(self, values: ndarray, times: ndarray, time_step: float) -> NewRows:
        """Pick out the rows that are new, in the order in which to take them, and remember them."""
        hashes = row_hashes(np.column_stack([times, values])).tolist()
        is_newest_first = len(times) > 2 and (np.diff(times) < 0).all()
        rows = range(len(times))
        row_times = times.tolist()

        numbers = []
        elapsed = []
        for row in reversed(rows) if is_newest_first else rows:
            time = row_times[row]
            if time <= self.horizon or hashes[row] in self.times_by_hash:
                continue
            numbers.append(row)
            elapsed.append((time - self.clock) / time_step if np.isfinite(self.clock) else 1)
            self._remember(hashes[row], time)
        return NewRows(numbers, np.array(elapsed))

    def _remember(self, row_hash: int, time: float) -> None:
        """Add a row. If that drops the oldest, the horizon moves up to the dropped row's time."""
        self.times_by_hash[row_hash] = time
        self.clock = max(islice(reversed(self.times_by_hash.values()), _N_CLOCK_ROWS))
        if len(self.times_by_hash) > _N_REMEMBERED_ROWS:
            oldest_hash = next(iter(self.times_by_hash))
            dropped_time = self.times_by_hash.pop(oldest_hash)
            if self.horizon < dropped_time < time:  # A wrong time in the future must not move it.
                self.horizon = dropped_time
