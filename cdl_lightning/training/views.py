"""From rows to two views of each: the choice of positives, and their augmentation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import working_dtype
from cdl_lightning.data.rows import Masked, Rows, stack
from cdl_lightning.data.schema import Schema
from cdl_lightning.dictionary.neighbours import Metric
from cdl_lightning.training.augmentations import draw_view
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.partners import ClassPartners, NearPartners

Positives = Literal["views", "class", "neighbours"]


class Pairs(NamedTuple):
    """SimCDL's batch: two views of each of K rows."""

    views: Tensor
    """2K rows: a view of each sample, and then a view of each one's positive."""
    mask: Tensor | None
    ids: Tensor
    """K numbers that tell these samples from all others."""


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
        augment = self.options.augment
        if augment is None and rows.are_paired:  # The two rows of a pair differ by themselves.
            augment = []
        return draw_view(augment, shape, loaded, self.options.seed, *position)

    @property
    def metric(self) -> Metric | None:
        """The metric by which neighbours are found in training, if they are the positives."""
        partners = self._training_partners
        return partners.metric if isinstance(partners, NearPartners) else None

    def _pairs(self, rows: Rows, partners: Partners | None, like: Tensor, *position: int) -> Pairs:
        positives = rows.partners()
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
        """None if a row's positive is its given partner, or else the row itself."""
        if self.positives == "class":
            return ClassPartners(rows)
        if self.positives == "neighbours" and len(rows) > 2:
            rng = numpy_stream(self.options.seed, purpose)
            return NearPartners(rows, self.schema.image_shape, rng, metric)
        return None
