"""Our own loader. It fetches whole batches, as row by row would cost more than a training step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import working_dtype
from cdl_lightning.data.rows import Rows, stack
from cdl_lightning.dictionary.neighbours import Graph, Measure, best_measure
from cdl_lightning.training.augmentations import draw_view
from cdl_lightning.training.options import DataOptions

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


# Neighbours are sought within a sample of this size, so the search is linear in the rows.
POOL = 12_000


Positives = Literal["views", "class", "neighbours"]
Partners = Callable[[Rows, np.random.Generator], Rows]


def partners_among(
    rows: Rows,
    positives: Positives,
    shape: tuple[int, ...] | None,
    rng: np.random.Generator,
    like: Partners | None = None,
) -> Partners:
    """A function from any rows to a positive for each. ``rows`` must be in their source's order.

    Neighbours are found by the measure that ``like`` has chosen, if it has one.
    """
    if positives == "neighbours" and len(rows) > 2:
        return NearPartners(rows, shape, rng, getattr(like, "measure", None))
    return ClassPartners(rows) if positives == "class" else _themselves


def _themselves(rows: Rows, rng: np.random.Generator) -> Rows:
    return rows


class ClassPartners:
    """A random row of the same class; an unlabelled row is its own partner."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows[np.argsort(rows.targets, kind="stable")]
        self.sizes = np.bincount(rows.targets + 1)

    def __call__(self, rows: Rows, rng: np.random.Generator) -> Rows:
        if rows.source is not self.rows.source:  # A loader's batch finds partners in itself.
            return ClassPartners(rows)(rows, rng)
        group = rows.targets + 1
        drawn = (np.cumsum(self.sizes) - self.sizes)[group] + rng.integers(self.sizes[group])
        return rows.at(np.where(group > 0, self.rows.index[drawn], rows.index))


class NearPartners:
    """The end of a short random walk over the graph of each row's nearest neighbours."""

    def __init__(
        self,
        rows: Rows,
        image_shape: tuple[int, ...] | None,
        rng: np.random.Generator,
        measure: Measure | None,
    ) -> None:
        distinct = rows.distinct() if len(rows.distinct()) > 2 else rows
        size = min(len(distinct), POOL)
        self.pool = distinct[np.sort(rng.choice(len(distinct), size, replace=False))]
        self.measure = measure or best_measure(self.pool, image_shape, rng)
        self.graph = Graph(self.measure(self.pool))
        self.hops = 4 if len(self.pool) >= 2000 else 2  # On few rows, long walks would stray.

    def __call__(self, rows: Rows, rng: np.random.Generator) -> Rows:
        places = np.searchsorted(self.pool.index, rows.index).clip(0, len(self.pool) - 1)
        near = self.graph.neighbours[places]
        outside = (self.pool.index[places] != rows.index) | (rows.source is not self.pool.source)
        if outside.any():
            near[outside] = self.graph.nearest(self.measure(rows[outside]))
        for _ in range(self.hops):
            reached = near[np.arange(len(near)), rng.integers(self.graph.k, size=len(near))]
            near = self.graph.neighbours[reached]
        return self.pool[reached]


class Pairs(NamedTuple):
    views: Tensor
    """2K rows: K samples, then their positives."""
    mask: Tensor | None
    ids: Tensor
    """Tell the K samples from all others."""


def draw_pairs(
    rows: Rows,
    partners: Partners,
    options: DataOptions,
    shape: tuple[int, ...],
    like: Tensor,
    *position: int,
    pair_noise: float = 0.0,
) -> Pairs:
    """On ``like``'s device, and a pure function of the seed and the ``position`` in the run."""
    like = like.new_empty(0, dtype=working_dtype(like.dtype))
    sides = rows, partners(rows, numpy_stream(options.seed, "partners", *position))
    # One side at a time: a user's function may change a whole batch in one way.
    views = [
        draw_view(options.augment, shape, side.load(like), options.seed, *position, number)
        for number, side in enumerate(sides)
    ]
    x, mask = stack(views)
    if pair_noise:
        generator = torch_stream(options.seed, "pair noise", *position, device=x.device)
        sizes = torch.rand(2, len(rows), 1, generator=generator, device=x.device).to(x)
        apart = (x[: len(rows)] - x[len(rows) :]) * (
            1 if mask is None else mask.view(2, len(rows), -1).all(0)
        )
        noise = torch.stack([apart.roll(1, 0), apart.roll(2, 0)]).mul_(pair_noise * sizes)
        x = x + noise.flatten(0, 1)
    return Pairs(x, mask, torch.from_numpy(rows.index).to(like.device, torch.long))
