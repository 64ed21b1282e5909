"""Users' own loaders: their batches, and one ordered reading of their rows for the stages."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
)

from cdl_lightning.base.seeds import numpy_stream, seeded
from cdl_lightning.base.tensors import as_tensor
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.labels import encode_labels
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.data.split import MOST_HELD_OUT, Split, hold_out_last
from cdl_lightning.reading import from_memory
from cdl_lightning.training.runtime import ranks_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The stages see at most this many numbers of a loader, and this many rows of an endless one.
_MOST_NUMBERS, _MOST_STREAMED = 2**28, 200_000
Batch = tuple[Tensor, ndarray | None]


def unpack(batch: Any) -> Batch:
    """The samples, on the CPU, and their labels. Targets that are no class labels give None."""
    parts = batch if isinstance(batch, list | tuple) else [batch]
    if len(parts) > 2 or not isinstance(parts[0], Tensor | ndarray) or parts[0].ndim < 2:
        found = ", ".join(str(getattr(part, "shape", type(part).__name__)) for part in parts[:4])
        raise ValueError(
            f"a loader must yield x or (x, y), with a batch of samples as x, but it gave {found}"
        )
    x, y = as_tensor(parts[0]).detach().cpu(), parts[1] if len(parts) == 2 else None
    x = x.float() if x.dtype == torch.bfloat16 else x
    if torch.is_tensor(y):
        y = (y.detach().double() if y.is_floating_point() else y).cpu().numpy()
    if y is None or np.size(y) != len(x):
        return x, None
    y = np.reshape(y, -1)
    return x, None if y.dtype.kind == "f" and np.nan_to_num(y % 1).any() else y


def read_loaders(trainer: Trainer, seed: int) -> tuple[Dataset, Split | None]:
    """The training rows; and if there is a validation loader, a split that holds out its rows."""
    # Lightning's public loaders are already shuffled, sharded and padded for this rank.
    loop, ranks = trainer.fit_loop, ranks_of(trainer)
    loader, source = loop._data_source.dataloader(), loop.epoch_loop.val_loop._data_source
    batches = list(_read(loader, seed))
    if not batches:
        raise ValueError("the training loader yields no batch")
    repeats = torch.equal(next(_read(loader, seed))[0].nan_to_num(), batches[0][0].nan_to_num())
    if not all(ranks.collect(repeats)):  # Random transforms: each rank drew the same samples anew.
        batches, repeats = ranks.collect(batches)[0], False
    elif len(set(ranks.collect(sum(float(x.double().nansum()) for x, _ in batches)))) > 1:
        batches = [batch for share in ranks.collect(batches) for batch in share]
    held = source.dataloader() if source.is_defined() else []
    held = held[0] if isinstance(held, list) and held and isinstance(held[0], DataLoader) else held
    held = ranks.collect(list(_read(held, seed, MOST_HELD_OUT)))[0]
    labelled = all(y is not None for _, y in batches)
    labels = [np.full(len(x), None) if y is None else y for x, y in batches + held]
    block = from_memory(torch.cat([x for x, _ in batches + held]))
    try:
        if labelled:
            encode_labels(y := np.concatenate(labels))
            block = replace(block, labels=y)
    except ValueError as error:  # Only a stage that needs classes will mind.
        block = replace(
            block, notes=(f"The loader's y is not used: {error}, in a VectorDataModule.",)
        )
    dataset = Dataset.checked(block, "the loader")
    dataset = dataset if repeats else replace(dataset, checksum=None)
    n_held = sum(len(x) for x, _ in held)
    return dataset, hold_out_last(dataset.rows, n_held) if n_held > 1 else None


def _read(loader: Any, seed: int, most: int | None = None) -> Iterator[Batch]:
    if isinstance(loader, Iterator):
        raise ValueError("the rows are read more than once: give a DataLoader, not an iterator")
    with seeded(seed):
        for first in islice(loader, 1):
            fitting = max(256, _MOST_NUMBERS // unpack(first)[0][0].numel())
            yield from _take(loader, min(most or fitting, fitting), seed)


def _take(loader: Any, most: int, seed: int) -> Iterator[Batch]:
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        loader = _in_order(loader, most, seed)
    else:
        most = min(most, _MOST_STREAMED)
    for batch in loader:
        x, y = unpack(batch)
        yield x.clone(), y  # A worker's tensor holds a file descriptor.
        if (most := most - len(x)) <= 0:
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


def batch_rows(batch: Any, known: ndarray | None, schema: Schema) -> tuple[Rows, ndarray]:
    """A batch's rows, and the labels that their class numbers stand for."""
    x, y = unpack(batch)
    x = x.flatten(1)
    if x.shape[1] != schema.n_features:
        raise ValueError(f"expected rows of {schema.n_features} features, got {x.shape[1]}")
    if y is None:
        return Rows(x.numpy()), np.empty(0)
    names, targets = encode_labels(y, None if known is None or -1 in known.tolist() else -1)
    return Rows(x.numpy(), targets), names


def unpadded(rows: Rows, trainer: Trainer, number: int, which: int) -> Rows:
    """Batch ``number`` without the repeats that make every rank's share equally long."""
    loader: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    loader = loader[which] if isinstance(loader, list) and which < len(loader) else loader
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or not loader.batch_size:
        return rows
    places = number * loader.batch_size + np.arange(len(rows))
    return rows[sampler.rank + sampler.num_replicas * places < len(sampler.dataset)]  # type: ignore[arg-type]
