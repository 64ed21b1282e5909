"""From rows to batches: the options for using the data, positives, views and the loaders."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import working_dtype
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.rows import Rows, stack
from cdl_lightning.data.schema import Schema
from cdl_lightning.data.split import Split
from cdl_lightning.data.statistics import has_mixed_units
from cdl_lightning.dictionary.neighbours import Graph, Metric, best_metric
from cdl_lightning.training.augmentations import Augment, draw_view

Positives = Literal["views", "class", "neighbours"]
# Makes a batch from its rows and its number.
Collate = Callable[[Rows, int], Any]
_EVALUATION_BATCH = 256
# Neighbours are sought within a sample of this size, so the search is linear in the rows.
POOL = 12_000


def global_seed() -> int:
    """That of ``seed_everything``, or 0."""
    return int(os.getenv("PL_GLOBAL_SEED", 0))


@dataclass(frozen=True)
class DataOptions:
    """``VectorDataModule`` documents the fields. None leaves the choice to the task."""

    batch_size: int | None = None
    val_fraction: float | None = None
    preprocessing: Preprocessing | None = None
    augment: Augment | None = None
    seed: int = field(default_factory=global_seed)

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            checks.whole("batch_size", self.batch_size, least=2)
        checks.whole("seed", self.seed, least=0)
        if self.val_fraction is not None:
            checks.within("val_fraction", self.val_fraction, below=1)

    @property
    def rows_per_step(self) -> int:
        return self.batch_size or 128

    def filled(self, **defaults: Any) -> Self:
        """With these values for the options that are still None."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def split(self, dataset: Dataset) -> Split:
        share = 0.1 if self.val_fraction is None else self.val_fraction
        return Split.draw(dataset.rows, share, self.seed)

    def prepare(self, dataset: Dataset, split: Split | None = None) -> Split:
        """The split, with its preprocessing fitted on a sample of the training rows."""
        split, rng = split or self.split(dataset), numpy_stream(self.seed, "preprocessing")
        sample = split.train.distinct().thinned(rng).sample(rng)
        labelled = dataset.classes is not None and len(dataset.classes) > 1
        targets = torch.from_numpy(sample.targets) if labelled else None
        steps = self.preprocessing or Preprocessing()
        return split.preprocessed(steps.fit(sample.raw(), targets, dataset.schema))

    def n_features(self, dataset: Dataset) -> int:
        return (self.preprocessing or Preprocessing()).n_outputs(dataset.schema)

    def has_mixed_units(self, dataset: Dataset) -> bool:
        sample = dataset.rows.sample(numpy_stream(self.seed, "units"))
        schema = dataset.schema
        return not schema.image_shape and (bool(schema.categories) or has_mixed_units(sample.raw()))

    def usual_preprocessing(self, dataset: Dataset) -> Preprocessing:
        """With no task to choose it: labelled rows get unit length."""
        if dataset.classes is None or len(dataset.classes) < 2:
            return Preprocessing()
        is_mixed = self.has_mixed_units(dataset)
        return Preprocessing(scale="columns" if is_mixed else "none", unit=True)


class Pairs(NamedTuple):
    """SimCDL's batch: two views of each of K rows."""

    views: Tensor
    """2K rows: a view of each sample, and then a view of each one's positive."""
    mask: Tensor | None
    ids: Tensor
    """They tell the K samples from all others."""
    rows: Rows
    """The samples themselves, for scoring."""
    is_embedded: bool = False
    """Whether the views have been through a trainable encoder."""


@dataclass(eq=False)
class ViewSampler:
    """Draws views. Each is a pure function of the seed and of its position in the run."""

    options: DataOptions
    schema: Schema
    positives: Positives
    pair_noise: float
    train: Rows | None
    """The rows among which positives are found in training."""

    def for_training(self, rows: Rows, like: Tensor, rank: int, number: int) -> Pairs:
        pairs = self._pairs(rows, self._partners, like, rank, number)
        if not self.pair_noise:
            return pairs
        # Each view gets a random part of the difference within another pair.
        x, seen = pairs.views, 1 if pairs.mask is None else pairs.mask.unflatten(0, (2, -1)).all(0)
        generator = torch_stream(self.options.seed, "pair noise", rank, number, device=x.device)
        sizes = torch.rand(2, len(rows), 1, generator=generator, device=x.device).to(x)
        apart = (x[: len(rows)] - x[len(rows) :]) * seen
        noise = torch.stack([apart.roll(1, 0), apart.roll(2, 0)]).mul_(self.pair_noise * sizes)
        return pairs._replace(views=x + noise.flatten(0, 1))

    def for_evaluation(self, rows: Rows, like: Tensor, number: int) -> Pairs:
        """Positives come from within the batch."""
        return self._pairs(rows, self._among(rows, "evaluation", self.metric), like, number)

    @property
    def metric(self) -> Metric | None:
        """That by which neighbours are found, if they are the positives."""
        return getattr(self._partners, "metric", None)

    def view(self, rows: Rows, like: Tensor, *position: int) -> tuple[Tensor, Tensor | None]:
        """One view of each row and its mask, on ``like``'s device."""
        x = rows.load(like.new_empty(0, dtype=working_dtype(like.dtype)))
        shape = self.schema.shape_of(rows.n_features)
        return draw_view(self.options.augment, shape, x, self.options.seed, *position)

    def _pairs(self, rows: Rows, partners: Any, like: Tensor, *position: int) -> Pairs:
        rng = numpy_stream(self.options.seed, "partners", *position)
        sides = rows, rows if partners is None else partners(rows, rng)
        # One side at a time: a user's function may change a whole batch in one way.
        x, mask = stack([self.view(side, like, *position, n) for n, side in enumerate(sides)])
        return Pairs(x, mask, torch.from_numpy(rows.index).to(like.device, torch.long), rows)

    @cached_property
    def _partners(self) -> Any:
        return None if self.train is None else self._among(self.train, "neighbours", None)

    def _among(self, rows: Rows, purpose: str, metric: Any) -> Any:
        if self.positives == "neighbours" and len(rows) > 2:
            rng = numpy_stream(self.options.seed, purpose)
            return NearPartners(rows, self.schema.image_shape, rng, metric)
        return ClassPartners(rows) if self.positives == "class" else None


@dataclass(eq=False)
class ShuffledBatches:
    """Whole batches at a time, since row by row would cost more than a training step.

    Each batch is a pure function of the seed and its number. Every batch is full, and rows left
    over by one epoch fall elsewhere in the next. The ranks share each global batch, unpadded.
    """

    rows: Rows
    batch_size: int
    seed: int
    collate: Collate
    next_number: Callable[[], int]
    """Asking the Trainer for this lets a run resume from any step, with no state of our own."""
    ranks: Ranks = ALONE

    def __post_init__(self) -> None:
        n_rows, n_ranks = len(self.rows), self.ranks.size
        if n_rows < n_ranks:
            raise ValueError(f"{n_rows} training rows are too few for {n_ranks} processes")
        self.global_size = min(self.batch_size, n_rows // n_ranks) * n_ranks
        self._order: tuple[int, ndarray] = (-1, np.empty(0))

    def __len__(self) -> int:
        return len(self.rows) // self.global_size

    def __iter__(self) -> Iterator[Any]:
        return (self[self.next_number()] for _ in range(len(self)))

    def __getitem__(self, number: int) -> Any:
        epoch, offset = divmod(number, len(self))
        if self._order[0] != epoch:
            self._order = epoch, numpy_stream(self.seed, "order", epoch).permutation(len(self.rows))
        positions = self._order[1][offset * self.global_size :][: self.global_size]
        return self.collate(self.rows[positions[self.ranks.share(len(positions))]], number)

    # Lightning takes these two methods as the sign that a loader can resume within an epoch.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@dataclass(eq=False)
class OrderedBatches:
    """Every row once, in batches of about one size. Every rank gets all, so none is padded."""

    rows: Rows
    collate: Collate

    def __len__(self) -> int:
        return -(-len(self.rows) // _EVALUATION_BATCH)

    def __iter__(self) -> Iterator[Any]:
        for number, index in enumerate(np.array_split(self.rows.index, len(self)) if self else ()):
            yield self.collate(self.rows.at(index), number)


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
    """The end of a short random walk over the graph of each row's nearest neighbours.

    ``rows`` must be in their source's order.
    """

    def __init__(
        self,
        rows: Rows,
        image_shape: tuple[int, ...] | None,
        rng: np.random.Generator,
        metric: Metric | None = None,
    ) -> None:
        distinct = rows.distinct() if len(rows.distinct()) > 2 else rows
        size = min(len(distinct), POOL)
        self.pool = distinct[np.sort(rng.choice(len(distinct), size, replace=False))]
        self.metric = metric or best_metric(self.pool, image_shape, rng)
        self.graph = Graph(self.metric(self.pool))
        self.hops = 4 if len(self.pool) >= 2000 else 2  # On few rows, long walks would stray.

    def __call__(self, rows: Rows, rng: np.random.Generator) -> Rows:
        places = np.searchsorted(self.pool.index, rows.index).clip(0, len(self.pool) - 1)
        near = self.graph.neighbours[places]
        outside = (self.pool.index[places] != rows.index) | (rows.source is not self.pool.source)
        if outside.any():
            near[outside] = self.graph.nearest(self.metric(rows[outside]))
        for _ in range(self.hops):
            reached = near[np.arange(len(near)), rng.integers(self.graph.k, size=len(near))]
            near = self.graph.neighbours[reached]
        return self.pool[reached]
