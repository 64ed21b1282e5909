"""Users' own loaders: the rows that the start and the stages read of them."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from numpy import ndarray
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler

from cdl_lightning.base.seeds import numpy_stream, seeded
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.labels import encode_labels
from cdl_lightning.data.pairs import with_partners
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import MAX_HELD_OUT_ROWS, Split, hold_out_last
from cdl_lightning.reading import from_memory
from cdl_lightning.training.checkpoints import ranks_of
from cdl_lightning.training.fit_data import DataRequest, FitData
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.partners import NEIGHBOUR_POOL
from cdl_lightning.training.user_batches import Batch, unpack

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.data_connector import _DataLoaderSource

Loader = Iterable[object]
"""Whatever a user gives the Trainer to draw batches from."""

# The stages get at most this many numbers of a loader, but however wide its rows, this many rows.
_MOST_NUMBERS = 2**28
_LOWEST_ROW_LIMIT = 256
# Of a stream, which may be endless, they get at most this many rows.
_MOST_STREAMED_ROWS = 200_000
# The atoms and the preprocessing start from at least this many rows of a stream.
_FEWEST_ROWS_AHEAD = 256
# The map of a stream's pairs is fitted on this many.
_PAIRS_AHEAD = 10_000
_MIXED_BATCHES_MESSAGE = (
    "only some of the training loader's batches have pairs: give them in all, or in none"
)
# A loader whose batch sampler sets the size is read again in batches of this size.
_REREADING_BATCH_SIZE = 128


def prepare_user_loaders(trainer: Trainer, request: DataRequest, n_atoms: int) -> FitData:
    """The data of a fit on the Trainer's own loaders.

    Args:
        trainer: It holds the loaders.
        request: The module's settings for its data.
        n_atoms: So many atoms may start from rows, so a stream is read at least that far ahead.
    """
    options = DataOptions()
    fewest_rows = NEIGHBOUR_POOL if request.positives == "neighbours" else _FEWEST_ROWS_AHEAD
    loaders = UserLoaders(
        trainer,
        options.seed,
        n_rows_ahead=max(n_atoms, fewest_rows),
        takes_pairs=request.takes_pairs,
    )
    dataset, split = loaders.rows_so_far()
    data = FitData.prepare(
        dataset, options, request, split, trains_on_held_out=not loaders.has_validation
    )
    return replace(data, stream=loaders if dataset.is_stream else None)


class UserLoaders:
    """The rows of the Trainer's loaders, for the start and the stages.

    A loader that can be indexed is read once more, in order. A stream is not: its rows are kept as
    training draws them.

    Args:
        trainer: It holds the loaders.
        seed: It seeds the loaders' random transforms, and the sample of a large data set.
        n_rows_ahead: The rows of a stream that are read before training begins.
        takes_pairs: If False, what comes beside the samples is the module's own business.
    """

    def __init__(self, trainer: Trainer, seed: int, n_rows_ahead: int, takes_pairs: bool) -> None:
        self.takes_pairs = takes_pairs
        self.ranks = ranks_of(trainer)
        self.seed = seed
        # Lightning's public loaders are already shuffled, sharded and padded for this rank.
        self.training_loader = _take_loader(trainer.fit_loop._data_source, n_rows_ahead)
        if takes_pairs and isinstance(self.training_loader, Stream):
            self.training_loader.read_ahead_if_paired()
        validation_batches = list(_read(_validation_loader(trainer), seed, MAX_HELD_OUT_ROWS))
        self.held_out_batches = self.ranks.collect(validation_batches)[0]
        self.n_held_out = sum(len(batch.samples) for batch in self.held_out_batches)
        self.has_validation = self.n_held_out > 1

    @property
    def is_used_up(self) -> bool:
        """Whether another epoch would get no batch."""
        return isinstance(self.training_loader, Stream) and self.training_loader.is_used_up

    def rows_so_far(self, reads_on: bool = False) -> tuple[Dataset, Split | None]:
        """The training and validation rows, and a split that holds out the latter if there are any.

        Every rank gets the same rows. ``reads_on`` first draws a stream up to the stages' limit.
        """
        loader = self.training_loader
        if isinstance(loader, Stream) and reads_on:
            loader.read_ahead(_MOST_STREAMED_ROWS)
        batches = list(_read(loader, self.seed))
        if not batches:
            raise ValueError("the training loader yields no batch")

        is_repeatable = self._reads_the_same_again(batches[0])
        if not is_repeatable:  # Each rank has other random transforms of the same samples.
            batches = self.ranks.collect(batches)[0]
        elif self._is_sharded(batches):
            batches = [batch for shard in self.ranks.collect(batches) for batch in shard]

        dataset = _as_dataset(batches, self.held_out_batches)
        split = hold_out_last(dataset.rows, self.n_held_out)
        if self.takes_pairs and _have_pairs(batches):
            dataset, split = _with_pairs(dataset, split, batches + self.held_out_batches)
        is_stream = isinstance(loader, Stream)
        if is_stream or not is_repeatable:
            dataset = replace(dataset, checksum=None, is_stream=is_stream)
        if not self.has_validation:
            return dataset, None
        return dataset, split

    def _reads_the_same_again(self, first_batch: Batch) -> bool:
        """Whether a second reading of the training loader begins with this batch, on all ranks."""
        second_reading = next(_read(self.training_loader, self.seed))
        is_same = torch.equal(second_reading.samples.nan_to_num(), first_batch.samples.nan_to_num())
        return all(self.ranks.collect(is_same))

    def _is_sharded(self, batches: list[Batch]) -> bool:
        """Whether the ranks have read different rows, as judged by the sums of their values."""
        total = sum(float(batch.samples.double().nansum()) for batch in batches)
        return len(set(self.ranks.collect(total))) > 1


class Stream:
    """Stands in for a ``loader`` that may be endless, or readable only once.

    It keeps a copy of the first batches for the stages. Batches that are read ahead of training
    wait in a queue, so training still gets every one.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.is_used_up = False
        """Whether another epoch would get no batch."""
        self.first_batches: list[Batch] = []
        self._n_copied_rows = 0
        self._queue: deque[object] = deque()
        self._first_pass: Iterator[object] | None = iter(loader)

    def __len__(self) -> int:
        """The loader's length. If it has none, the TypeError tells Lightning so."""
        return len(cast(Sized, self.loader))

    def __iter__(self) -> Iterator[object]:
        if self._first_pass is None:
            yield from self._later_pass()
            return
        while self._queue:
            yield self._queue.popleft()
        for batch in self._first_pass:
            self._copy_if_below_limit(batch)
            yield batch
        self._first_pass = None
        self.is_used_up = isinstance(self.loader, Iterator)

    def _later_pass(self) -> Iterator[object]:
        """The loader's batches. If there turn out to be none, the stream is used up."""
        self.is_used_up = True
        for batch in self.loader:
            self.is_used_up = False
            yield batch

    def read_ahead(self, n_rows: int) -> None:
        """Draw batches into the queue, until ``first_batches`` has ``n_rows`` or is full."""
        if self._first_pass is None:
            return
        for batch in self._first_pass:
            self._queue.append(batch)
            was_copied = self._copy_if_below_limit(batch)
            if not was_copied or self._n_copied_rows >= n_rows:
                return

    def read_ahead_if_paired(self) -> None:
        if self.first_batches and self.first_batches[0].partners is not None:
            self.read_ahead(_PAIRS_AHEAD)

    def _copy_if_below_limit(self, batch: object) -> bool:
        """Add the batch to ``first_batches`` unless the stages have enough, and say if it was."""
        if self.first_batches:
            limit = min(_MOST_STREAMED_ROWS, _row_limit(self.first_batches[0]))
            if self._n_copied_rows >= limit:
                return False
        self.first_batches.append(unpack(batch).copy())
        self._n_copied_rows += len(self.first_batches[-1].samples)
        return True


def _take_loader(source: "_DataLoaderSource", n_rows_ahead: int) -> Loader:
    """A loop's loader, as the user gave it.

    A stream is wrapped and read ahead. The loop gets the wrapper too, so that it misses no row.
    """
    loader = source.dataloader()
    dataset = getattr(loader, "dataset", loader)  # Not only torch's own loaders have one.
    is_stream = isinstance(dataset, IterableDataset | Iterator) or not isinstance(dataset, Sized)
    if not is_stream:
        return loader
    stream = Stream(loader)
    source.instance = stream
    stream.read_ahead(n_rows_ahead)
    return stream


def _validation_loader(trainer: Trainer) -> Loader:
    """The Trainer's first validation loader, or an empty one if it has none."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    if not source.is_defined():
        return []
    loader = _take_loader(source, MAX_HELD_OUT_ROWS)
    if isinstance(loader, list) and loader and isinstance(loader[0], DataLoader):
        return loader[0]
    return loader


def _as_dataset(training_batches: list[Batch], held_out_batches: list[Batch]) -> Dataset:
    """The rows of all these batches, in order. They have labels if every training batch has."""
    batches = training_batches + held_out_batches
    block = from_memory(torch.cat([batch.samples for batch in batches]))
    if all(batch.labels is not None for batch in training_batches):
        labels = np.concatenate([_labels_or_blanks(batch) for batch in batches])
        try:
            encode_labels(labels)
        except ValueError as error:  # Only a stage that needs classes will mind.
            note = f"The loader's y is not used: {error}, in a VectorDataModule."
            block = replace(block, notes=(note,))
        else:
            block = replace(block, labels=labels)
    return Dataset.checked(block, "the loader")


def _have_pairs(training_batches: list[Batch]) -> bool:
    answers = {batch.partners is not None for batch in training_batches}
    if len(answers) > 1:
        raise ValueError(_MIXED_BATCHES_MESSAGE)
    return answers.pop()


def _with_pairs(dataset: Dataset, split: Split, batches: list[Batch]) -> tuple[Dataset, Split]:
    """Add the partners of the batches that gave these rows. Held-out batches may have none."""
    partners = [batch.flat_partners() for batch in batches]
    sizes = [len(batch.samples) for batch in batches]
    owners = np.flatnonzero(np.repeat([rows is not None for rows in partners], sizes))
    block = from_memory(torch.cat([rows for rows in partners if rows is not None]))
    paired = with_partners(dataset, block, "the loader's partners", owners)
    return paired, Split(paired.rows, np.append(split.is_held_out, split.is_held_out[owners]))


def _labels_or_blanks(batch: Batch) -> ndarray:
    if batch.labels is None:
        return np.full(len(batch.samples), None)
    return batch.labels


def _row_limit(batch: Batch) -> int:
    """The most samples of this size that are read into memory."""
    return max(_LOWEST_ROW_LIMIT, _MOST_NUMBERS // batch.numbers_per_sample)


def _read(loader: Loader, seed: int, max_rows: int = sys.maxsize) -> Iterator[Batch]:
    """Copies of a loader's batches, until they have ``max_rows`` or reach the limit of memory.

    Of a stream, these are the batches that it has copied so far, whatever ``max_rows`` is.
    """
    if isinstance(loader, Stream):
        yield from loader.first_batches
        return
    with seeded(seed):
        first_batches = list(islice(loader, 1))
        if not first_batches:
            return
        max_rows = min(max_rows, _row_limit(unpack(first_batches[0])))
        if isinstance(loader, DataLoader):
            loader = _in_order(loader, max_rows, seed)

        n_rows = 0
        for batch in loader:
            copied = unpack(batch).copy()
            yield copied
            n_rows += len(copied.samples)
            if n_rows >= max_rows:
                return


def _in_order(loader: DataLoader, max_rows: int, seed: int) -> DataLoader:
    """A loader of each sample that ``loader`` can draw, once; or of a random ``max_rows``."""
    # A user's own batch sampler may have no sampler inside it.
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    if sampler is None:  # The data set hands out whole batches.
        return loader
    indices = _drawable_indices(sampler, cast(Sized, loader.dataset))
    if len(indices) > max_rows:
        indices = np.sort(numpy_stream(seed, "loader").choice(indices, max_rows, replace=False))
    return DataLoader(
        loader.dataset,
        batch_size=loader.batch_size or _REREADING_BATCH_SIZE,
        sampler=indices.tolist(),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )


def _drawable_indices(sampler: Iterable[int | list[int]], dataset: Sized) -> ndarray:
    """The sorted indices that a sampler or a batch sampler can draw, on any rank."""
    if isinstance(sampler, WeightedRandomSampler):
        return np.flatnonzero(sampler.weights)
    # Samplers of a whole data set, such as torch's random and sequential ones, have a data_source.
    if isinstance(sampler, DistributedSampler) or hasattr(sampler, "data_source"):
        return np.arange(len(dataset))
    return np.unique(np.hstack(list(sampler)))


def require_like_first_batches(rows: Rows, data: FitData) -> None:
    """Refuse a training batch that has pairs where the first had none, or the other way round."""
    if rows.are_paired != data.dataset.rows.are_paired:
        raise ValueError(_MIXED_BATCHES_MESSAGE)


def unpadded(rows: Rows, trainer: Trainer, batch_number: int, loader_number: int) -> Rows:
    """A batch's rows without the repeats by which a DistributedSampler evens out the ranks' shares.

    Args:
        rows: The rows of one batch of validation or testing.
        trainer: It holds the loaders.
        batch_number: The batch's position in its loader.
        loader_number: That loader's position, if there are several.
    """
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    loader = CombinedLoader(loaders).flattened[loader_number]
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or not loader.batch_size:
        return rows

    # The sampler appends the repeats to the data set's indices, and deals them out to the ranks.
    positions_in_share = batch_number * loader.batch_size + np.arange(len(rows))
    positions = sampler.rank + sampler.num_replicas * positions_in_share
    return rows[positions < len(cast(Sized, sampler.dataset))]
