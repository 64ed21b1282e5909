"""The loaders. They fetch whole batches, since row by row would cost more than a training step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.rows import Rows

Batch = TypeVar("Batch")
_EVALUATION_BATCH_SIZE = 256


@dataclass(eq=False)
class ShuffledBatches(Generic[Batch]):
    """Training batches, each a pure function of the seed and of its number in the run.

    By default every batch is full, and rows left over by one epoch fall elsewhere in the next. The
    ranks share each global batch, with no padding.
    """

    rows: Rows
    batch_size: int
    """On each rank."""
    seed: int
    collate: Callable[[Rows, int], Batch]
    """Makes a batch from its rows and its number."""
    next_number: Callable[[], int]
    """Asking the Trainer for this lets a run resume from any step, with no state of our own."""
    ranks: Ranks = ALONE
    keeps_rest: bool = False
    """Whether the rows that are left over make a last, smaller batch."""

    def __post_init__(self) -> None:
        rows_per_rank = len(self.rows) // self.ranks.size
        if not rows_per_rank:
            raise ValueError(
                f"{len(self.rows)} training rows are too few for {self.ranks.size} processes"
            )
        self.global_size = min(self.batch_size, rows_per_rank) * self.ranks.size
        self._epoch = -1
        self._order = np.empty(0, int)

    def __len__(self) -> int:
        if self.keeps_rest:
            return math.ceil(len(self.rows) / self.global_size)
        return len(self.rows) // self.global_size

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(len(self)):
            yield self[self.next_number()]

    def __getitem__(self, number: int) -> Batch:
        epoch, number_in_epoch = divmod(number, len(self))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = numpy_stream(self.seed, "order", epoch).permutation(len(self.rows))
        start = number_in_epoch * self.global_size
        positions = self._order[start : start + self.global_size]
        return self.collate(self.rows[positions[self.ranks.share(len(positions))]], number)

    # Lightning takes these two methods as the sign that a loader can resume within an epoch.
    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, state: dict[str, object]) -> None:
        pass


@dataclass(eq=False)
class OrderedBatches(Generic[Batch]):
    """Every row once, in batches of about one size. Every rank gets all, so none is padded."""

    rows: Rows
    collate: Callable[[Rows, int], Batch]
    """Makes a batch from its rows and its number."""

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / _EVALUATION_BATCH_SIZE)

    def __iter__(self) -> Iterator[Batch]:
        if not len(self.rows):
            return
        for number, index in enumerate(np.array_split(self.rows.index, len(self))):
            yield self.collate(self.rows.at(index), number)
