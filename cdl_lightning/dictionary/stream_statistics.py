"""What a stream's rows have shown so far: their mean, their bulk and their huge rows."""

import math
from typing import TypedDict

import torch
from torch import Tensor

from cdl_lightning.base.ranks import Ranks
from cdl_lightning.data.preprocessing.preprocessor import masked
from cdl_lightning.dictionary.huge_rows import Bulk, ColumnSums, HugeRowTally

# With fewer rows than this, a bulk is unreliable.
_FEWEST_ROWS_FOR_BULK = 64


class SavedStatistics(TypedDict):
    """``StreamStatistics`` as plain values and tensors."""

    totals: Tensor
    counts: Tensor
    centre: Tensor
    radius: float
    n_rows: int
    huge_by_position: dict[int, int]


class StreamStatistics:
    """They are the same on every rank, and need constant memory.

    Attributes:
        sums: Those of all ordinary rows so far.
        bulk: That of the latest rows, so that it follows a stream whose scale drifts.
        tally: The huge rows so far.
    """

    def __init__(self, n_features: int) -> None:
        zeros = torch.zeros(n_features, dtype=torch.float64)
        self.sums = ColumnSums(totals=zeros, counts=zeros)
        self.bulk = Bulk(centre=zeros, radius=math.inf)
        self.tally = HugeRowTally()

    def add(self, raw: Tensor, positions: Tensor, ranks: Ranks, batch_size: int) -> Tensor:
        """Take in the rows of an update, and return True for those that are huge.

        Args:
            raw: This rank's rows, with NaN for a missing entry.
            positions: Each row's position in its context.
            ranks: The processes among which the rows are divided.
            batch_size: The rows in a full update. The few that are left over when an epoch ends
                are judged by the bulk of those before them.
        """
        x, mask = masked(raw)
        are_few = ranks.count(len(x)) < min(_FEWEST_ROWS_FOR_BULK, batch_size)
        if not are_few or self.bulk.radius == math.inf:
            self.bulk = Bulk.of(x, mask, ranks)
        is_huge = self.bulk.is_huge(x, mask)
        self.sums = self.sums.plus(ColumnSums.of(x, mask, ~is_huge, ranks))
        self.tally.add(is_huge, positions, ranks)
        return is_huge

    def saved(self) -> SavedStatistics:
        return SavedStatistics(
            totals=self.sums.totals,
            counts=self.sums.counts,
            centre=self.bulk.centre,
            radius=self.bulk.radius,
            n_rows=self.tally.n_rows,
            huge_by_position=self.tally.by_position,
        )

    def restore(self, saved: SavedStatistics) -> None:
        self.sums = ColumnSums(saved["totals"], saved["counts"])
        self.bulk = Bulk(saved["centre"], saved["radius"])
        self.tally = HugeRowTally(saved["n_rows"], saved["huge_by_position"])
