"""A recording that can be read any number of times, a block of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray

from cdl_lightning.data.block import Block
from cdl_lightning.data.schema import Schema
from cdl_lightning.reading.layout import check_size


@dataclass(frozen=True, eq=False)
class Recording:
    name: str
    channels: Schema
    """Its ``id_column`` is that of the times."""
    n_rows: int
    blocks: Callable[[], Iterator[Block]]
    """The rows in the source's own order, with their times, as it writes them, for ids."""
    places: ndarray | None = None
    """Each row's place on the grid; None if they just count up."""
    step: float | None = None
    """Between places: seconds, or the time column's own unit."""
    array: ndarray | None = None
    """All rows, if they are in memory or mapped into it."""

    @cached_property
    def length(self) -> int:
        return self.n_rows if self.places is None else int(self.places.max()) + 1

    @cached_property
    def n_steps(self) -> int:
        """The places that have a row."""
        if self.places is None:
            return self.n_rows
        taken = np.zeros(self.length, bool)
        taken[self.places] = True
        return int(taken.sum())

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
        for rows, block in self.numbered():
            if self.places is None:
                grid[rows] = block.rows
                continue
            # Rows of one time must agree wherever both have a value.
            places = self.places[rows]
            lower = grid[places] < block.rows
            np.fmax.at(grid, places, block.rows)
            if (clash := lower | (grid[places] > block.rows)).any():
                assert block.ids is not None
                raise ValueError(
                    f"{self.name} has rows with different values for one time, "
                    f"{block.ids[clash.any(1).argmax()]}: give each sensor a column, and each "
                    "row its whole date and time, in UTC if clocks change. Or leave --data.time "
                    "out, and give --data.window: the rows are then taken to be evenly spaced"
                )
        return grid

    def of_rows(self, on_grid: ndarray) -> ndarray:
        """A value for each place, as one for each row."""
        return on_grid if self.places is None else on_grid[self.places]

    def times_at(self, places: ndarray) -> list[Any]:
        """The source's own times of these places, or of the next ones that have a row."""
        rows = places
        if self.places is not None:
            order = np.argsort(self.places, kind="stable")
            rows = order[np.searchsorted(self.places, places, sorter=order)]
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

    def __deepcopy__(self, memo: dict) -> Recording:
        return self
