"""A recording that can be read any number of times, and its rows' places on an even grid."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy import ndarray

from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.jobs.recordings.aspects import Windowing
from cdl_lightning.kernels.windows import LONGEST_HOLE
from cdl_lightning.reading.layout import check_size

# A rate is judged from this many rows on, by at most this many.
_FEWEST_ROWS, _JUDGED_ROWS = 20, 2**18
# More rows than this share that repeat a time with other values are several recordings.
_MOST_CLASHES = 0.2


def moves_for(passed: Any) -> Any:
    """The places from one row to the next. Past a hole comes a gap, which no window spans."""
    return np.floor(passed + 0.25).clip(1, LONGEST_HOLE + 2)


def gaps_before(places: ndarray, passed: ndarray) -> ndarray:
    """``Recording.gaps``, given the rows' places and the steps that passed before each."""
    wide = passed + 0.25 >= LONGEST_HOLE + 2
    return np.stack([places[wide] - 1, (passed[wide] + 0.25).astype(int) - LONGEST_HOLE])


@dataclass(frozen=True, eq=False)
class Recording:
    name: str
    channels: Schema
    """Its ``id_column`` is that of the times."""
    n_rows: int
    blocks: Callable[[], Iterator[Block]]
    """The rows in the source's own order, with their times, as it writes them, for ids."""
    times: ndarray | None = None
    """Each row's, in seconds or in the time column's own unit."""
    step: float | None = None
    array: ndarray | None = None
    """All rows, if they are in memory or mapped into it."""
    places: ndarray | None = None
    """Each row's place on the grid; None if they just count up."""
    gaps: ndarray = field(default_factory=lambda: np.empty((2, 0), int))
    """The last place of each gap, and the steps that this place stands for."""
    is_uneven: bool = False
    notes: tuple[str, ...] = ()

    def placed(self, known: Windowing | None = None) -> Self:
        """With its ``places``. ``known`` is a model's, whose rate the recording must have."""
        if self.times is None or self.places is not None:
            return self._at_rate(self.step, known)
        times, notes = self._without_clashes(self.times)
        order = slice(None) if (times[1:] >= times[:-1]).all() else np.argsort(times, kind="stable")
        passed = np.diff(times[order])
        step, is_uneven = _usual_step(passed)
        if known and known.step and (is_uneven or known.is_uneven or len(passed) < _FEWEST_ROWS):
            step = known.step
        elif not step:
            raise ValueError(f"{self.name}: all rows have the same time")
        elif is_uneven:
            notes += (f"{self.name} has no usual time step: its rows follow one another.",)
        passed /= step
        ordered = np.append(0, np.cumsum(moves_for(passed) * (passed > 0), dtype=np.int64))
        places, gaps = np.empty_like(ordered), gaps_before(ordered[1:], passed)
        places[order] = ordered
        placed = replace(self, places=places, gaps=gaps, is_uneven=is_uneven, notes=notes)
        return placed._at_rate(step, known)

    def _at_rate(self, step: float | None, known: Windowing | None) -> Self:
        if known and known.step and step:
            # A model of format 2 may count typed durations in milli-, micro- or nanoseconds.
            units = (1,) if known.channels.durations_in_seconds else (1, 1e3, 1e6, 1e9)
            if not any(0.85 < step * unit / known.step < 1.18 for unit in units):
                raise ValueError(
                    f"{self.name} has a sample every {step:,.6g}, but the model learned from one "
                    f"every {known.step:,.6g} (seconds, for dates): resample it, or train again"
                )
        return replace(self, step=step)

    def _without_clashes(self, times: ndarray) -> tuple[ndarray, tuple[str, ...]]:
        """A row that repeats a time with other values comes just after the row above it."""
        if (times[1:] > times[:-1]).all():
            return times, ()
        _, kinds, counts = np.unique(times, return_inverse=True, return_counts=True)
        repeated, seen, clashes = counts[kinds] > 1, dict[int, ndarray](), []
        for rows, block in self.numbered() if repeated.any() else ():
            for row in np.flatnonzero(repeated[rows]).tolist():
                values = block.rows[row].astype(float)
                first = seen.setdefault(kinds[rows.start + row], values)
                if (np.abs(first - values) > 0).any():
                    clashes.append((rows.start + row, block.ids[row]))  # type: ignore[index]
                else:
                    np.fmax(first, values, out=first)
                if len(clashes) > max(_MOST_CLASHES * self.n_rows, 60):
                    raise ValueError(
                        f"{self.name} has many rows with different values for one time, such as "
                        f"{clashes[0][1]}: give each sensor a column, and each row its whole date "
                        "and time. Or leave --data.time out, and give --data.window"
                    )
        if not clashes:
            return times, ()
        times, nudge = times.copy(), 1e-6 * (times[-1] - times[0]) / len(times)
        for row, _ in clashes:
            times[row] = np.nextafter(times[row - 1] + nudge, np.copysign(np.inf, nudge))
        return times, (
            f"{self.name} repeats {len(clashes):,} time(s) with other values, from {clashes[0][1]} "
            "on, as when clocks change. Those rows are taken in the order in which they stand.",
        )

    @property
    def last_time(self) -> float | None:
        return None if self.times is None else float(self.times.max())

    @cached_property
    def length(self) -> int:
        return self.n_rows if self.places is None else int(self.places.max()) + 1

    @cached_property
    def n_steps(self) -> int:
        """The places that have a row."""
        return self.n_rows if self.places is None else int((np.bincount(self.places) > 0).sum())

    def lengths(self, start: int, stop: int) -> ndarray:
        """The steps that each of these places stands for."""
        lengths, own = np.ones(stop - start), slice(*self.gaps[0].searchsorted([start, stop]))
        lengths[self.gaps[0, own] - start] = self.gaps[1, own]
        return lengths

    def pieces(self) -> Iterator[ndarray]:
        """Consecutive parts of the grid, (steps, channels), with NaN where nothing was sampled."""
        if self.places is None:
            yield from (block.rows for block in self.blocks())
        elif (self.places[1:] > self.places[:-1]).all():
            done = 0
            for rows, block in self.numbered():
                piece = np.full((self.places[rows][-1] + 1 - done, block.rows.shape[1]), np.nan)
                piece[self.places[rows] - done] = block.rows
                done += len(piece)
                yield piece
        else:
            yield self.whole()

    def whole(self) -> ndarray:
        if self.array is not None and self.places is None:
            return self.array
        check_size(self.name, self.length, self.channels.n_features)
        grid = np.full((self.length, self.channels.n_features), np.nan)
        places = self.of_rows(np.arange(self.length))
        for rows, block in self.numbered():
            np.fmax.at(grid, places[rows], block.rows)
        return grid

    def of_rows(self, on_grid: ndarray) -> ndarray:
        """A value for each place, as one for each row."""
        return on_grid if self.places is None else on_grid[self.places]

    def times_at(self, places: ndarray, earlier: Any = False) -> list[Any]:
        """The source's own times; for a place with no row, the next row's or the ``earlier``."""
        rows = places
        if self.places is not None:
            order = np.argsort(self.places, kind="stable")
            found = np.searchsorted(self.places, places, sorter=order)
            rows = order[found - (earlier & (self.places[order[found]] != places))]
        times = [None] * len(rows)
        for own, block in self.numbered() if len(rows) else ():
            for i in np.flatnonzero((own.start <= rows) & (rows < own.stop)):
                times[i] = block.ids[rows[i] - own.start]  # type: ignore[index, call-overload]
        return times

    def numbered(self) -> Iterator[tuple[slice, Block]]:
        """The blocks, with the numbers of their rows."""
        done = 0
        for block in self.blocks():
            yield slice(done, done := done + len(block.rows)), block

    def __deepcopy__(self, memo: dict) -> Self:
        return self


def _usual_step(passed: ndarray) -> tuple[float, bool]:
    """And whether there is none; then one so long that most rows follow one another."""
    passed = passed[:: max(1, len(passed) // _JUDGED_ROWS)]
    if not (passed := passed[passed > 0]).size:
        return 0.0, True
    regular = np.abs(passed / np.quantile(passed, 0.5, method="lower") - 1) <= 0.5
    if regular.mean() < 0.55:
        return float(np.quantile(passed, 0.9)), True
    return float(passed[regular].mean()), False
