"""VectorDataModule: reads rows, splits and preprocesses them, and draws their views."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from cdl_lightning import catalog, reading
from cdl_lightning.base import checks
from cdl_lightning.base.ranks import ALONE
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.labels import match_labels, require_known_class
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Block
from cdl_lightning.data.split import Split, grouped
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.training import checkpoints
from cdl_lightning.training.augmentations import Augment
from cdl_lightning.training.batches import DataOptions, OrderedBatches, ShuffledBatches, ViewSampler
from cdl_lightning.training.checkpoints import known_classes, ranks_of, trained_model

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
        group: The column, or the values, that say which rows belong together, as a patient's do.
            No split divides a group. By default rows with the same id are one.
        time: The column of times, which makes the table a recording, whose rows are windows. A
            WAV file and a 1-D .npy file are recordings anyway.
        window: A recording's window, in steps. By default each channel's period.
        sequences: Whether the samples are sequences, as (samples, time, channels) or as flat rows.
            Folders of WAV files and .ts files are anyway.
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
        n_views: For a LightningModule of your own: batches are ``((view, ...), y)``. By default
            they are ``(x, y)``, or ``x`` with no labels. SimCDL always gets two views.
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
        group: str | Any = None,
        time: str | None = None,
        window: int | None = None,
        sequences: bool | None = None,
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
        n_views: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        options = DataOptions(batch_size, val_fraction, preprocessing, augment)
        self.options = options if seed is None else replace(options, seed=seed)
        if (x is None) == (path is None):
            raise ValueError("give the rows either as x or as a path (--data.path)")
        self.n_views = None if n_views is None else checks.whole("n_views", n_views)
        self._source, self._y, self._batches_drawn = x if path is None else path, y, 0
        sides = () if image_shape is None else image_shape
        shape = tuple(checks.whole("image_shape", side) for side in sides)
        self._layout = reading.Layout(
            label=label,
            id=id,
            ignore=[ignore] if isinstance(ignore, str) else ignore,
            key=key,
            samples=samples,
            header=header,
            decimal=decimal,
            encoding=encoding,
            image_shape=shape or None,
            kinds=kinds,
            group=group if isinstance(group, str) else None,
            time=time,
            window=window,
            sequences=sequences,
        )
        self.dataset = self._read_dataset(unlabelled, None if isinstance(group, str) else group)
        checks.warn(self.dataset.all_notes)

    @property
    def n_features(self) -> int:
        """The width of the rows after this module's own ``preprocessing``."""
        return self.options.n_features(self.dataset)

    @property
    def batch_size(self) -> int:
        usual = self._simcdl.plan.data.batch_size if self._simcdl else None
        return self.options.filled(batch_size=usual).rows_per_step

    @batch_size.setter
    def batch_size(self, size: int) -> None:  # For Tuner.scale_batch_size.
        self.options = replace(self.options, batch_size=size)

    def setup(self, stage: str) -> None:
        if self._simcdl and self.n_views not in (None, 2):
            raise ValueError(f"SimCDL contrasts two views, but n_views={self.n_views}")

    def train_dataloader(self) -> ShuffledBatches:
        ranks, simcdl = ALONE if self.trainer is None else ranks_of(self.trainer), self._simcdl

        def draw_views(rows: Rows, number: int) -> Any:
            if simcdl is None:
                return self._plain_batch(rows, ranks.index, number, augmented=True)
            sampler = simcdl.view_sampler()
            return sampler.for_training(rows, simcdl.layer.weight, ranks.index, number)

        size, seed = self.batch_size, self.options.seed
        return ShuffledBatches(self._split.train, size, seed, draw_views, self._next_number, ranks)

    def val_dataloader(self) -> OrderedBatches:
        """During a fit, the same few held-out rows each time, so that losses are comparable."""
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return self.test_dataloader()
        rng = numpy_stream(self.options.seed, "validation")
        return OrderedBatches(self._split.held_out.sample(rng, _VALIDATION_ROWS), self._collate)

    def test_dataloader(self) -> OrderedBatches:
        """Every row; but if the module was trained on these rows, the held-out ones."""
        rows, trained_on = self._new_rows(), checkpoints.fingerprint_of(self._module)
        self.gives_held_out = trained_on.checksum == self.dataset.checksum and trained_on.held_out
        if self.gives_held_out:
            rank_zero_info("These are the training rows, so only the held-out ones are scored.")
            rows = rows[np.array(trained_on.held_out)]
        return OrderedBatches(rows, self._collate)

    def predict_dataloader(self) -> OrderedBatches:
        collate = (lambda rows, _: rows) if self._simcdl else self._collate
        return OrderedBatches(self._new_rows(), collate)

    def _collate(self, rows: Rows, number: int) -> Any:
        """A batch for validation, testing or prediction."""
        if simcdl := self._simcdl:
            return simcdl.view_sampler().for_evaluation(rows, simcdl.layer.weight, number)
        return self._plain_batch(rows, number)

    def _plain_batch(self, rows: Rows, *position: int, augmented: bool = False) -> Any:
        """For a module of the user's own. In a view, hidden entries are 0; else they are NaN."""
        sampler = ViewSampler(self.options, self.dataset.schema, "views", 0, None)
        y, like = torch.from_numpy(rows.targets), torch.empty(0)

        def shaped(x: Tensor, mask: Tensor | None, hidden: float = 0) -> Tensor:
            x = x if mask is None else x.masked_fill(~mask, hidden)
            return x.reshape(len(x), *sampler.schema.shape_of(x.shape[1]))

        if self.n_views is not None:
            views = (sampler.view(rows, like, *position, n) for n in range(self.n_views))
            return tuple(shaped(*view) for view in views), y
        if augmented and self.options.augment is not None:
            x = shaped(*sampler.view(rows, like, *position))
        else:
            x = shaped(*rows.load(like), torch.nan)
        return x if self.dataset.classes is None else (x, y)

    def _next_number(self) -> int:
        if self.trainer is not None and self.trainer.training:
            return self.trainer.fit_loop.total_batch_idx + 1
        self._batches_drawn += 1
        return self._batches_drawn - 1

    @property
    def _module(self) -> Any:
        return self.trainer and self.trainer.lightning_module

    @property
    def _simcdl(self) -> Any:
        """The Trainer's module, if it is one that decides how its views are paired."""
        return self._module if hasattr(self._module, "view_sampler") else None

    @property
    def _split(self) -> Split:
        return self._simcdl.fit_state.split if self._simcdl else self._own_split

    @cached_property
    def _own_split(self) -> Split:
        return self.options.prepare(self.dataset)

    def _new_rows(self) -> Rows:
        """All rows, with the columns, levels, classes and preprocessing of the trained model."""
        model = self._simcdl.model if self._simcdl else trained_model(self._module)
        if model is None:
            return self._own_split.everything
        rows = self.dataset.rows
        columns = self.dataset.schema.table, rows.n_features
        if self.dataset.kind == "rows" and columns != (model.schema.table, model.schema.n_features):
            layout = replace(self._layout, group=None, schema=model.schema, with_labels=True)
            block = self._read_block(layout)
            checks.warn(block.notes)
            rows, labels = Rows(block.rows), block.labels
        else:
            labels = None if self.dataset.classes is None else self.dataset.labels(rows)
        if labels is not None and (classes := known_classes(self._module)) is not None:
            rows = rows.relabelled(match_labels(labels, classes.tolist(), len(rows)))
            require_known_class(rows.targets, classes.tolist())
        return rows.preprocessed(model.preprocessor.without(Encoder))

    def _read_dataset(self, unlabelled: int | str | None, groups: Any) -> Dataset:
        source, layout = self._source, self._layout
        is_file = isinstance(source, str | os.PathLike)
        may_be_other = is_file or layout.time or layout.window is not None or layout.sequences
        for reader in catalog.READERS if may_be_other else ():
            if dataset := catalog.find(reader)(source, self._y, layout, self.options.seed):
                if groups is None:
                    return dataset
                return replace(dataset, rows=grouped(dataset.rows, groups, True))
        block = self._read_block(layout)
        groups = block.groups if groups is None else groups
        if layout.image_shape:
            block = replace(block, schema=replace(block.schema, image_shape=layout.image_shape))
        try:
            return Dataset.checked(block, str(source) if is_file else "x", unlabelled, groups)
        except ValueError as error:
            raise (ValueError(f"{source}: {error}") if is_file else error) from None

    def _read_block(self, layout: reading.Layout) -> Block:
        is_file = isinstance(self._source, str | os.PathLike)
        block = (reading.read if is_file else reading.from_memory)(self._source, layout)
        return block if self._y is None else replace(block, labels=self._y)
