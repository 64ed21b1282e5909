"""From rows to two views of each: the choice of positives, and their augmentation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import working_dtype
from cdl_lightning.data.rows import Masked, Rows, stack
from cdl_lightning.data.schema import Schema
from cdl_lightning.dictionary.neighbours import Graph, Metric, best_metric
from cdl_lightning.training.augmentations import draw_view
from cdl_lightning.training.options import DataOptions

Positives = Literal["views", "class", "neighbours"]
# Neighbours are sought within a sample of this size, so that the search is linear in the rows.
NEIGHBOUR_POOL = 12_000
# On fewer rows a long walk would stray into other clusters.
_FEWEST_ROWS_FOR_LONG_WALKS = 2000
_SHORT_WALK = 2
_LONG_WALK = 4


class Pairs(NamedTuple):
    """SimCDL's batch: two views of each of K rows."""

    views: Tensor
    """2K rows: a view of each sample, and then a view of each one's positive."""
    mask: Tensor | None
    ids: Tensor
    """K numbers that tell these samples from all others."""


class ClassPartners:
    """Draws a random row of the same class. An unlabelled row is its own partner."""

    def __init__(self, rows: Rows) -> None:
        # The unlabelled rows, whose target is -1, come first, and then each class in turn.
        self.sorted_rows = rows[np.argsort(rows.targets, kind="stable")]
        self.sizes = np.bincount(rows.targets + 1)

    def __call__(self, rows: Rows, rng: np.random.Generator) -> Rows:
        if rows.source is not self.sorted_rows.source:  # A loader's batch finds partners in itself.
            return ClassPartners(rows)(rows, rng)
        starts = np.cumsum(self.sizes) - self.sizes
        blocks = rows.targets + 1
        drawn = self.sorted_rows.index[starts[blocks] + rng.integers(self.sizes[blocks])]
        return rows.at(np.where(rows.targets >= 0, drawn, rows.index))


class NearPartners:
    """Draws the end of a short random walk over the kNN graph of ``rows``.

    ``rows`` must be in their source's order. Without a ``metric``, the best one is chosen.
    """

    def __init__(
        self,
        rows: Rows,
        image_shape: tuple[int, ...] | None,
        rng: np.random.Generator,
        metric: Metric | None = None,
    ) -> None:
        candidates = rows.distinct()
        if len(candidates) <= 2:  # They would make no graph.
            candidates = rows
        size = min(len(candidates), NEIGHBOUR_POOL)
        self.pool = candidates[np.sort(rng.choice(len(candidates), size, replace=False))]
        self.metric = metric or best_metric(self.pool, image_shape, rng)
        self.graph = Graph(self.metric(self.pool))
        self.n_hops = _LONG_WALK if size >= _FEWEST_ROWS_FOR_LONG_WALKS else _SHORT_WALK

    def __call__(self, rows: Rows, rng: np.random.Generator) -> Rows:
        neighbours = self._neighbours_in_pool(rows)
        for _ in range(self.n_hops):
            choices = rng.integers(self.graph.k, size=len(rows))
            reached = neighbours[np.arange(len(rows)), choices]
            neighbours = self.graph.neighbours[reached]
        return self.pool[reached]

    def _neighbours_in_pool(self, rows: Rows) -> np.ndarray:
        """The graph has those of the pool's own rows; any other row's are searched for."""
        positions = np.searchsorted(self.pool.index, rows.index).clip(0, len(self.pool) - 1)
        neighbours = self.graph.neighbours[positions]
        is_outside = self.pool.index[positions] != rows.index
        if rows.source is not self.pool.source:
            is_outside[:] = True
        if is_outside.any():
            neighbours[is_outside] = self.graph.nearest(self.metric(rows[is_outside]))
        return neighbours


Partners = ClassPartners | NearPartners


@dataclass(eq=False)
class ViewSampler:
    """Draws views, on the device and in the float type of a tensor ``like``.

    Each view is a pure function of the seed and of its position in the run, which is some numbers
    such as the rank and the step. A resumed run therefore repeats an unbroken one.
    """

    options: DataOptions
    schema: Schema
    positives: Positives = "views"
    pair_noise: float = 0.0
    train: Rows | None = None
    """The rows among which positives are found in training."""

    def for_training(self, rows: Rows, like: Tensor, rank: int, step: int) -> Pairs:
        pairs = self._pairs(rows, self._training_partners, like, rank, step)
        if not self.pair_noise:
            return pairs
        return pairs._replace(views=pairs.views + self._pair_noise(pairs, rank, step))

    def for_evaluation(self, rows: Rows, like: Tensor, batch_number: int) -> Pairs:
        """Pairs whose positives come from within the batch."""
        partners = self._partners_among(rows, "evaluation", self.metric)
        return self._pairs(rows, partners, like, batch_number)

    def view(self, rows: Rows, like: Tensor, *position: int) -> Masked:
        """One view of each row, and its mask."""
        loaded = rows.load(like.new_empty(0, dtype=working_dtype(like.dtype)))
        shape = self.schema.shape_of(rows.n_features)
        return draw_view(self.options.augment, shape, loaded, self.options.seed, *position)

    @property
    def metric(self) -> Metric | None:
        """The metric by which neighbours are found in training, if they are the positives."""
        partners = self._training_partners
        return partners.metric if isinstance(partners, NearPartners) else None

    def _pairs(self, rows: Rows, partners: Partners | None, like: Tensor, *position: int) -> Pairs:
        positives = rows
        if partners is not None:
            positives = partners(rows, numpy_stream(self.options.seed, "partners", *position))
        # One side at a time, since a user's function may change a whole batch in the same way.
        first = self.view(rows, like, *position, 0)
        second = self.view(positives, like, *position, 1)
        views, mask = stack([first, second])
        return Pairs(views, mask, ids=torch.from_numpy(rows.index).to(like.device, torch.long))

    def _pair_noise(self, pairs: Pairs, rank: int, step: int) -> Tensor:
        """For each view, a random part of the difference within another pair."""
        first, second = pairs.views.chunk(2)
        differences = first - second
        if pairs.mask is not None:
            differences = differences * pairs.mask.unflatten(0, (2, -1)).all(0)
        device = differences.device
        generator = torch_stream(self.options.seed, "pair noise", rank, step, device=device)
        shares = torch.rand(2, len(first), 1, generator=generator, device=device).to(differences)
        borrowed = torch.stack([differences.roll(1, 0), differences.roll(2, 0)])
        return borrowed.mul_(self.pair_noise * shares).flatten(0, 1)

    @cached_property
    def _training_partners(self) -> Partners | None:
        if self.train is None:
            return None
        return self._partners_among(self.train, "neighbours", metric=None)

    def _partners_among(self, rows: Rows, purpose: str, metric: Metric | None) -> Partners | None:
        """None if each row is to be its own positive."""
        if self.positives == "class":
            return ClassPartners(rows)
        if self.positives == "neighbours" and len(rows) > 2:
            rng = numpy_stream(self.options.seed, purpose)
            return NearPartners(rows, self.schema.image_shape, rng, metric)
        return None
