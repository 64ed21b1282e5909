"""Batches of pairs, each a pure function of the seed and its number."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.rows import Examples

Partners = Callable[[ndarray, np.random.Generator], ndarray]


class Batch(NamedTuple):
    views: Tensor
    """2K rows: K samples, then their positives."""
    mask: Tensor | None
    ids: Tensor
    """The positions of the K samples."""
    number: int


class PairLoader:
    """Fetches whole batches; a row-by-row DataLoader would cost more than the training step.

    Every batch is full, and rows left over by one pass fall elsewhere in the next. The ranks
    share each global batch, so none is padded.

    Args:
        position: Gives the number of the next batch. Reading it from the Trainer, when the batch
            is asked for, lets a run resume from any step with no state of the loader's own.
    """

    def __init__(
        self,
        rows: Examples,
        batch_size: int,
        seed: int,
        partners: Partners | None = None,
        ranks: Ranks = ALONE,
        position: Callable[[], int] | None = None,
    ) -> None:
        self.rows, self.seed, self.partners = rows, seed, partners
        self.ranks, self.position = ranks, position
        self.global_size = min(batch_size, len(rows) // ranks.size) * ranks.size
        self._order: tuple[int, ndarray] = (-1, np.empty(0))

    def __len__(self) -> int:
        return len(self.rows) // self.global_size

    def __iter__(self) -> Iterator[Batch]:
        for offset in range(len(self)):
            yield self.batch(self.position() if self.position else offset)

    def batch(self, number: int) -> Batch:
        lap, offset = divmod(number, len(self))
        if self._order[0] != lap:
            self._order = lap, numpy_stream(self.seed, "order", lap).permutation(len(self.rows))
        ids = self._order[1][offset * self.global_size :][: self.global_size]
        ids = ids[self.ranks.share(len(ids))]
        positives = ids
        if self.partners:
            positives = self.partners(
                ids, numpy_stream(self.seed, "partners", self.ranks.index, number)
            )
        views, mask = self.rows[np.concatenate([ids, positives])].load()
        return Batch(views, mask, torch.from_numpy(ids), number)

    # Lightning takes these two methods as the sign that a loader can resume within an epoch.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
