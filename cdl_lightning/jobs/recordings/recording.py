"""A recording whose rows can be read any number of times, in batches or on their grid."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy import ndarray

from cdl_lightning.data.schema import Schema
from cdl_lightning.reading.layout import check_size

WrittenTime: TypeAlias = float | str | date | np.datetime64
"""A row's time as its source writes it, or its position if it has none. Answers use these."""


@dataclass(frozen=True, eq=False)
class RowBatch:
    """Consecutive rows of a recording, in the source's order."""

    first_row: int
    values: ndarray
    """(rows, channels), with NaN where a cell is empty."""
    written_times: Sequence[WrittenTime]
    kept_cells: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The text of the columns that ``--keep`` names."""

    @property
    def rows(self) -> slice:
        """The numbers of these rows in the whole recording."""
        return slice(self.first_row, self.first_row + len(self.values))


class Gaps(NamedTuple):
    """The gaps in time. Each is closed up to a few empty steps, the last of which is long."""

    last_steps: ndarray
    durations: ndarray
    """The number of time steps that each of those steps stands for."""


@dataclass(frozen=True, eq=False)
class Recording:
    """A recording's rows. ``place_on_grid`` fills in the fields from ``row_steps`` on."""

    name: str
    """What messages call it."""
    channels: Schema
    """Its ``id_column`` is the column of times."""
    n_rows: int
    batches: Callable[[], Iterator[RowBatch]]
    """Each call reads the rows again from the start."""
    times: ndarray | None = None
    """Each row's time as a number: in seconds, or in the unit of a column of numbers."""
    time_step: float | None = None
    array: ndarray | None = None
    """All rows, if they are in memory or mapped into it."""
    row_steps: ndarray | None = None
    """Each row's step on the grid. None means that row i is at step i."""
    gaps: Gaps = field(default_factory=lambda: Gaps(np.empty(0, int), np.empty(0, int)))
    is_uneven: bool = False
    """Whether the rows have no usual time step."""
    notes: tuple[str, ...] = ()
    """Sentences for the user about what was assumed."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A recording never changes, so a copy of what holds it may share it."""
        return self

    @property
    def last_time(self) -> float | None:
        return None if self.times is None else float(self.times.max())

    @cached_property
    def grid_length(self) -> int:
        """The number of steps, including those that have no row."""
        if self.row_steps is None:
            return self.n_rows
        return int(self.row_steps.max()) + 1

    @cached_property
    def n_sampled_steps(self) -> int:
        """The number of steps that have a row."""
        if self.row_steps is None:
            return self.n_rows
        return int(np.count_nonzero(np.bincount(self.row_steps)))

    def durations(self, start: int, stop: int) -> ndarray:
        """The time steps that each step in this range stands for: 1, except at a gap's end."""
        durations = np.ones(stop - start)
        in_range = slice(*self.gaps.last_steps.searchsorted([start, stop]))
        durations[self.gaps.last_steps[in_range] - start] = self.gaps.durations[in_range]
        return durations

    def grid_pieces(self) -> Iterator[ndarray]:
        """Consecutive pieces of ``whole_grid``. Rows that are out of order make one large piece."""
        if self.row_steps is None:
            for batch in self.batches():
                yield batch.values
        elif (self.row_steps[1:] > self.row_steps[:-1]).all():
            first_step = 0
            for batch in self.batches():
                positions = self.row_steps[batch.rows] - first_step
                piece = np.full((positions[-1] + 1, self.channels.n_features), np.nan)
                piece[positions] = batch.values
                first_step += len(piece)
                yield piece
        else:
            yield self.whole_grid()

    def whole_grid(self) -> ndarray:
        """The samples as (steps, channels), with NaN where nothing was sampled."""
        if self.array is not None and self.row_steps is None:
            return self.array
        check_size(self.name, self.grid_length, self.channels.n_features)
        grid = np.full((self.grid_length, self.channels.n_features), np.nan)
        row_steps = self.at_rows(np.arange(self.grid_length))
        for batch in self.batches():
            # Rows that repeat a time agree wherever both have a value, and fmax merges them.
            np.fmax.at(grid, row_steps[batch.rows], batch.values)
        return grid

    def at_rows(self, step_values: ndarray) -> ndarray:
        """Turn a value for each step into a value for each row."""
        return step_values if self.row_steps is None else step_values[self.row_steps]

    def written_times_at(
        self, steps: ndarray, round_down: ndarray | bool = False
    ) -> list[WrittenTime]:
        """The times of these steps as the source writes them, which reads it once.

        A step with no row gets the next row's time, or the previous row's where ``round_down``.
        """
        if not len(steps):
            return []
        return self.written_times_of(self._nearest_rows(steps, round_down))

    def written_times_of(self, rows: ndarray) -> list[WrittenTime]:
        """The times of these rows as the source writes them, which reads it once."""
        time_of_row: dict[int, WrittenTime] = {}
        for batch in self.batches():
            is_in_batch = (batch.rows.start <= rows) & (rows < batch.rows.stop)
            for row in rows[is_in_batch].tolist():
                time_of_row[row] = batch.written_times[row - batch.first_row]
        return [time_of_row[row] for row in rows.tolist()]

    def _nearest_rows(self, steps: ndarray, round_down: ndarray | bool) -> ndarray:
        """The first row at or after each step; where ``round_down``, at or before it."""
        if self.row_steps is None:
            return steps
        rows_by_time = np.argsort(self.row_steps, kind="stable")
        ranks = np.searchsorted(self.row_steps, steps, sorter=rows_by_time)
        has_no_row = self.row_steps[rows_by_time[ranks]] != steps
        ranks[has_no_row & round_down] -= 1
        return rows_by_time[ranks]
