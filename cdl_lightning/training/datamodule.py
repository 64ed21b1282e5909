"""A Dataset and the options for using it, as a LightningDataModule."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule

from cdl_lightning import reading
from cdl_lightning.base import checks
from cdl_lightning.base.ranks import ALONE
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split
from cdl_lightning.jobs.recordings.reading import is_recording, read_recording
from cdl_lightning.jobs.recordings.windows import windowed
from cdl_lightning.training.augmentations import Augment
from cdl_lightning.training.batches import Fetch, OrderedBatches, ShuffledBatches
from cdl_lightning.training.options import DataOptions, global_seed
from cdl_lightning.training.runtime import ranks_of
from cdl_lightning.training.state import Goal

_VALIDATION_ROWS = 1024


class VectorDataModule(LightningDataModule):
    """Vectors from arrays, tensors or a file. NaN, or an empty cell, is a missing entry.

    Args:
        x: Rows, or a stack of images. A path is taken as ``path``.
        y: A label for each row. None, NaN and "" mean that a row has none.
        batch_size: Samples in a step on each device; each gives two views. By default 128, and
            256 for the task "features".
        path: CSV, TSV, Parquet, .npy, .npz, .mat, a folder of images or of .npy shards, or
            sklearn:digits.
        label: The column, the array or the .npy file that holds the labels.
        id: The column that names the rows. By default one called "id", if there is one.
        time: The column of times, which makes the table a recording, whose rows are windows. A
            WAV file and a 1-D .npy file are recordings anyway.
        window: A recording's window, in steps. By default each channel's period.
        ignore: Columns that are no features.
        kinds: Columns whose kind is not to be guessed: "number", "category" or "date", by name.
        key: The array of features in an .npz or .mat file.
        samples: Whether an array's samples are its rows or its columns, if labels do not show it.
        header: Whether a text table has a header, if its first row does not show it.
        decimal: The decimal mark, if the numbers do not show it.
        encoding: The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        image_shape: Height, width and perhaps channels. By default it is found from the rows.
        unlabelled: The label that means "none". By default -1, unless it has to be a class.
        val_fraction: The share of each class that is held out, up to about 5,000 rows in all.
        preprocessing: By default the task's; with no recipe, labelled rows get unit length.
        augment: Augmentations, or plain functions of a batch. By default the task's; with no
            recipe, rotation, cutout and noise.
        seed: For the split, the order and the views. By default that of seed_everything, or 0.
    """

    def __init__(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        *,
        path: str | os.PathLike | None = None,
        label: str | None = None,
        id: str | None = None,
        time: str | None = None,
        window: int | None = None,
        ignore: str | Sequence[str] = (),
        kinds: dict[str, str] | None = None,
        key: str | None = None,
        samples: Literal["rows", "columns"] | None = None,
        header: bool | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        image_shape: Sequence[int] | None = None,
        unlabelled: int | str | None = "auto",
        val_fraction: float | None = None,
        preprocessing: Preprocessing | None = None,
        augment: Augment | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        seed = global_seed() if seed is None else seed
        self.options = DataOptions(batch_size, val_fraction, preprocessing, augment, seed)
        if (x is None) == (path is None):
            raise ValueError("give the rows either as x or as a path (--data.path)")
        path = x if isinstance(x, str | os.PathLike) else path
        shape = None
        if image_shape is not None:
            shape = tuple(checks.whole("image_shape", side) for side in image_shape)
        ignore = [ignore] if isinstance(ignore, str) else ignore
        layout = reading.Layout(
            label, id, ignore, key, samples, header, decimal, encoding, shape, kinds
        )
        if time or window is not None or (path and is_recording(path)):
            if y is not None or label or id:
                raise ValueError("a recording takes no labels or ids: ignore those columns")
            x = read_recording(x if path is None else path, replace(layout, id=time))
            self.dataset = windowed(x, window, seed)
            return
        block = reading.from_memory(x, layout) if path is None else reading.read(path, layout)
        schema = replace(block.schema, image_shape=shape or block.schema.image_shape)
        block = replace(block, schema=schema, labels=block.labels if y is None else y)
        try:
            self.dataset = Dataset.checked(block, str(path or "x"), unlabelled)
        except ValueError as error:
            raise (error if path is None else ValueError(f"{path}: {error}")) from None

    @property
    def n_features(self) -> int:
        """The width of the rows after this module's own ``preprocessing``."""
        return self.options.n_features(self.dataset)

    @property
    def batch_size(self) -> int:
        goal = getattr(self.trainer and self.trainer.lightning_module, "goal", None)
        usual = goal.data_defaults.get("batch_size") if isinstance(goal, Goal) else None
        return self.options.filled(batch_size=usual).rows_per_step

    @batch_size.setter
    def batch_size(self, size: int) -> None:  # For Tuner.scale_batch_size.
        self.options = replace(self.options, batch_size=size)

    def train_dataloader(self) -> ShuffledBatches:
        trainer, size, seed = self.trainer, self.batch_size, self.options.seed
        ranks = ALONE if trainer is None else ranks_of(trainer)
        position = None if trainer is None else lambda: trainer.fit_loop.total_batch_idx + 1
        fetch = None if self._serves_simcdl else self._fetch
        return ShuffledBatches(self._split.train, size, seed, ranks, position, fetch)

    def val_dataloader(self) -> OrderedBatches:
        """During a fit, the same few held-out rows each time, so that losses are comparable."""
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return self.test_dataloader()
        rng = numpy_stream(self.options.seed, "validation")
        return OrderedBatches(self._split.held_out.sample(rng, _VALIDATION_ROWS), self._fetch)

    def test_dataloader(self) -> OrderedBatches:
        """Every row; but if the module was trained on these rows, the held-out ones."""
        rows, state = self.dataset.rows, self._state
        if state and state.origin.checksum == self.dataset.checksum and state.origin.held_out:
            rows = rows[state.origin.held_out]
        return OrderedBatches(rows, self._fetch)

    def predict_dataloader(self) -> OrderedBatches:
        return OrderedBatches(self.dataset.rows, self._fetch)

    @property
    def _state(self) -> Any:
        return getattr(self.trainer and self.trainer.lightning_module, "fit_state", None)

    @property
    def _serves_simcdl(self) -> bool:
        return getattr(self.trainer and self.trainer.lightning_module, "takes_raw_rows", False)

    @property
    def _split(self) -> Split:
        return self._state.split if self._serves_simcdl else self._own_split

    @cached_property
    def _own_split(self) -> Split:
        return self.options.prepare(self.dataset)

    @property
    def _fetch(self) -> Fetch:
        """SimCDL preprocesses for itself. Any other module gets ``x`` or ``(x, class numbers)``."""
        if self._serves_simcdl:
            labelled = self.dataset.classes is not None
            return lambda rows: (rows.raw(), self.dataset.labels(rows)) if labelled else rows.raw()
        state = self._state if self.trainer and self.trainer.state.fn != "fit" else None
        return partial(self._plain_batch, state.preprocessor if state else None)

    def _plain_batch(self, trained: Any, rows: Rows) -> Any:
        preprocessor = trained or self._own_split.preprocessor
        x, mask = rows.preprocessed(preprocessor).load()
        x = (x if mask is None else x.masked_fill(~mask, torch.nan)).float()
        x = x.reshape(len(x), *self.dataset.schema.shape_of(x.shape[1]))
        return x if self.dataset.classes is None else (x, torch.from_numpy(rows.targets))
