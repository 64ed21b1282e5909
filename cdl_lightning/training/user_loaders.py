"""Users' own loaders: their batches, and the rows that the start and the stages read of them."""

import sys
from collections import deque
from collections.abc import Iterator, Sized
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from numpy import ndarray
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler

from cdl_lightning.base.seeds import numpy_stream, seeded
from cdl_lightning.base.tensors import as_tensor
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.labels import encode_labels, match_labels
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import MOST_HELD_OUT, Split, hold_out_last
from cdl_lightning.reading import from_memory
from cdl_lightning.training.checkpoints import ranks_of
from cdl_lightning.training.fit_data import DataRequest, FitData
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.views import NEIGHBOUR_POOL

# The stages see at most this many numbers of a loader, and this many rows of an endless one.
_MOST_NUMBERS, _MOST_STREAMED = 2**28, 200_000
# The atoms and the preprocessing start from at least this many rows of a stream.
_FEWEST_ROWS_AHEAD = 256
Batch = tuple[Tensor, ndarray | None]


def unpack(batch: Any) -> Batch:
    """The samples, on the CPU, and their labels. Targets that are no class labels give None."""
    parts = batch if isinstance(batch, list | tuple) else [batch]
    if len(parts) > 2 or not isinstance(parts[0], Tensor | ndarray) or parts[0].ndim < 2:
        found = ", ".join(str(getattr(part, "shape", type(part).__name__)) for part in parts[:4])
        raise ValueError(f"a loader must yield x or (x, y), with a batch as x, but it gave {found}")
    x, y = as_tensor(parts[0]).detach().cpu(), parts[1] if len(parts) == 2 else None
    x = x.float() if x.dtype == torch.bfloat16 else x
    if torch.is_tensor(y):
        y = (y.detach().double() if y.is_floating_point() else y).cpu().numpy()
    if y is None or np.size(y) != len(x):
        return x, None
    y = np.reshape(y, -1)
    return x, None if y.dtype.kind == "f" and np.nan_to_num(y % 1).any() else y


def prepare_user_loaders(trainer: Trainer, request: DataRequest, n_atoms: int) -> FitData:
    """The data of a fit on the Trainer's loaders, whose first rows may start ``n_atoms``."""
    options = DataOptions()
    n_ahead = NEIGHBOUR_POOL if request.positives == "neighbours" else _FEWEST_ROWS_AHEAD
    loaders = UserLoaders(trainer, options.seed, max(n_atoms, n_ahead))
    dataset, split = loaders.rows_so_far()
    return replace(
        FitData.prepare(dataset, options, request, split),
        trains_on_held_out=not loaders.has_validation,
        stream=loaders if dataset.is_stream else None,
    )


class UserLoaders:
    """The rows of the Trainer's loaders, for the start and the stages.

    A loader that can be indexed is read once more, in order. A stream is not: its rows are kept as
    training draws them, and only ``n_ahead`` of them are read before that.
    """

    def __init__(self, trainer: Trainer, seed: int, n_ahead: int) -> None:
        # Lightning's public loaders are already shuffled, sharded and padded for this rank.
        loop, self.ranks, self.seed = trainer.fit_loop, ranks_of(trainer), seed
        self.train = _loader_of(loop._data_source, n_ahead)
        source = loop.epoch_loop.val_loop._data_source
        held = _loader_of(source, MOST_HELD_OUT) if source.is_defined() else []
        if isinstance(held, list) and held and isinstance(held[0], DataLoader):
            held = held[0]
        self.held = self.ranks.collect(list(_read(held, seed, MOST_HELD_OUT)))[0]
        self.has_validation = sum(len(x) for x, _ in self.held) > 1

    @property
    def is_used_up(self) -> bool:
        return isinstance(self.train, Stream) and self.train.is_used_up

    def rows_so_far(self, reads_on: bool = False) -> tuple[Dataset, Split | None]:
        """With a split that holds out the validation rows. ``reads_on`` draws more of a stream."""
        loader, ranks, is_stream = self.train, self.ranks, isinstance(self.train, Stream)
        if is_stream and reads_on:
            loader.read_ahead(_MOST_STREAMED)
        batches = list(_read(loader, self.seed))
        if not batches:
            raise ValueError("the training loader yields no batch")
        first = next(_read(loader, self.seed))[0]
        repeats = all(ranks.collect(torch.equal(first.nan_to_num(), batches[0][0].nan_to_num())))
        if not repeats:  # Random transforms: each rank drew the same samples anew.
            batches = ranks.collect(batches)[0]
        elif len(set(ranks.collect(sum(float(x.double().nansum()) for x, _ in batches)))) > 1:
            batches = [batch for share in ranks.collect(batches) for batch in share]
        dataset = _as_dataset(batches, self.held)
        if is_stream or not repeats:
            dataset = replace(dataset, checksum=None, is_stream=is_stream)
        n_held = sum(len(x) for x, _ in self.held)
        return dataset, hold_out_last(dataset.rows, n_held) if self.has_validation else None


class Stream:
    """Stands in for a loader that may be endless, or readable only once."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.is_used_up = loader, False
        self.kept: list[Batch] = []
        """The first batches, up to the limit of the stages."""
        self._n_kept, self._ahead = 0, deque[Any]()
        self._first_pass: Iterator[Any] | None = iter(loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self._first_pass is None:
            self.is_used_up = True
            for batch in self.loader:
                self.is_used_up = False
                yield batch
            return
        while self._ahead:
            yield self._ahead.popleft()
        for batch in self._first_pass:
            self._keep(batch)
            yield batch
        self._first_pass, self.is_used_up = None, isinstance(self.loader, Iterator)

    def read_ahead(self, n_rows: int) -> None:
        for batch in () if self._first_pass is None else self._first_pass:
            self._ahead.append(batch)
            if not self._keep(batch) or self._n_kept >= n_rows:
                return

    def _keep(self, batch: Any) -> bool:
        if self.kept and self._n_kept >= min(_MOST_STREAMED, _most_rows(self.kept[0][0])):
            return False
        x, y = unpack(batch)
        self.kept.append((x.clone(), y))
        self._n_kept += len(x)
        return True


def _loader_of(source: Any, n_ahead: int) -> Any:
    """A stream is wrapped, for the Trainer too, so that no row that is read ahead is lost."""
    loader = source.dataloader()
    data = getattr(loader, "dataset", loader)
    if isinstance(data, IterableDataset | Iterator) or not isinstance(data, Sized):
        source.instance = loader = Stream(loader)
        loader.read_ahead(n_ahead)
    return loader


def _as_dataset(train: list[Batch], held: list[Batch]) -> Dataset:
    block = from_memory(torch.cat([x for x, _ in train + held]))
    if all(y is not None for _, y in train):
        parts = [np.full(len(x), None) if y is None else y for x, y in train + held]
        labels = np.concatenate(parts)
        try:
            encode_labels(labels)
            block = replace(block, labels=labels)
        except ValueError as error:  # Only a stage that needs classes will mind.
            note = f"The loader's y is not used: {error}, in a VectorDataModule."
            block = replace(block, notes=(note,))
    return Dataset.checked(block, "the loader")


def _most_rows(x: Tensor) -> int:
    return max(256, _MOST_NUMBERS // x[0].numel())


def _read(loader: Any, seed: int, most: int | None = None) -> Iterator[Batch]:
    if isinstance(loader, Stream):
        yield from loader.kept
        return
    with seeded(seed):
        for first in islice(loader, 1):
            left = min(most or sys.maxsize, _most_rows(unpack(first)[0]))
            ordered = _in_order(loader, left, seed) if isinstance(loader, DataLoader) else loader
            for batch in ordered:
                x, y = unpack(batch)
                yield x.clone(), y  # A worker's tensor holds a file descriptor.
                if (left := left - len(x)) <= 0:
                    return


def _in_order(loader: DataLoader, most: int, seed: int) -> DataLoader:
    """Each sample that ``loader`` can draw, once; or a random ``most`` of them."""
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    if sampler is None:  # The data set hands out whole batches.
        return loader
    if isinstance(sampler, WeightedRandomSampler):
        index = np.flatnonzero(sampler.weights)
    elif isinstance(sampler, DistributedSampler) or hasattr(sampler, "data_source"):
        index = np.arange(len(loader.dataset))  # type: ignore[arg-type]
    else:
        index = np.unique(np.hstack(list(sampler)))
    if len(index) > most:
        index = np.sort(numpy_stream(seed, "loader").choice(index, most, replace=False))
    return DataLoader(
        loader.dataset,
        loader.batch_size or 128,
        sampler=index.tolist(),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )


def loader_rows(
    batch: object, preprocessor: Preprocessor, classes: ndarray | None, is_scored: bool
) -> Rows:
    """A loader's batch as rows. If they are to be scored, they get the numbers of ``classes``."""
    x, y = unpack(batch)
    x = x.flatten(1)
    if x.shape[1] != preprocessor.n_inputs:
        raise ValueError(f"expected rows of {preprocessor.n_inputs} features, got {x.shape[1]}")
    if y is None:
        targets = None
    elif is_scored and classes is not None:
        targets = match_labels(y, classes.tolist())
    else:  # The numbers only say which rows are of one class.
        minus_one_is_a_class = classes is None or -1 in classes.tolist()
        _, targets = encode_labels(y, None if minus_one_is_a_class else -1)
    return Rows(x.numpy(), targets).preprocessed(preprocessor)


def unpadded(rows: Rows, trainer: Trainer, number: int, which: int) -> Rows:
    """Batch ``number`` without the repeats that make every rank's share equally long."""
    loader: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    loader = loader[which] if isinstance(loader, list) and which < len(loader) else loader
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or not loader.batch_size:
        return rows
    places = number * loader.batch_size + np.arange(len(rows))
    return rows[sampler.rank + sampler.num_replicas * places < len(sampler.dataset)]  # type: ignore[arg-type]
