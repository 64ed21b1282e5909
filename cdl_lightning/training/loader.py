"""Our own loader. It fetches whole batches, as row by row would cost more than a training step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.rows import Rows

Fetch = Callable[[Rows], Any]
_EVALUATION_BATCH = 256


class ShuffledBatches:
    """Each batch is a pure function of the seed and its number.

    Every batch is full, and rows left over by one pass fall elsewhere in the next. The ranks
    share each global batch, so none is padded.

    Args:
        position: Gives the number of the next batch. Reading it from the Trainer, when the batch
            is asked for, lets a run resume from any step with no state of the loader's own.
        fetch: Turns a batch's rows into what the module takes.
    """

    def __init__(
        self,
        rows: Rows,
        batch_size: int,
        seed: int,
        ranks: Ranks = ALONE,
        position: Callable[[], int] | None = None,
        fetch: Fetch | None = None,
    ) -> None:
        if len(rows) < ranks.size:
            raise ValueError(f"{len(rows)} training rows are too few for {ranks.size} processes")
        self.rows, self.seed, self.ranks = rows, seed, ranks
        self.position, self.fetch = position, fetch
        self.global_size = min(batch_size, len(rows) // ranks.size) * ranks.size
        self._order: tuple[int, ndarray] = (-1, np.empty(0))

    def __len__(self) -> int:
        return len(self.rows) // self.global_size

    def __iter__(self) -> Iterator[Any]:
        for offset in range(len(self)):
            rows = self.batch(self.position() if self.position else offset)
            yield self.fetch(rows) if self.fetch else rows

    def batch(self, number: int) -> Rows:
        lap, offset = divmod(number, len(self))
        if self._order[0] != lap:
            self._order = lap, numpy_stream(self.seed, "order", lap).permutation(len(self.rows))
        positions = self._order[1][offset * self.global_size :][: self.global_size]
        return self.rows[positions[self.ranks.share(len(positions))]]

    # Lightning takes these two methods as the sign that a loader can resume within an epoch.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class OrderedBatches:
    """Every row once, in batches of about one size. Every rank gets all, so none is padded."""

    def __init__(self, rows: Rows, fetch: Fetch) -> None:
        self.rows, self.fetch = rows, fetch

    def __len__(self) -> int:
        return -(-len(self.rows) // _EVALUATION_BATCH)

    def __iter__(self) -> Iterator[Any]:
        for index in np.array_split(self.rows.index, len(self)) if len(self) else ():
            yield self.fetch(self.rows.at(index))
