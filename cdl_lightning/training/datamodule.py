"""VectorDataModule: reads rows, splits and preprocesses them, and draws their views."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from cdl_lightning import catalog, reading
from cdl_lightning.base import checks
from cdl_lightning.base.files import is_path
from cdl_lightning.base.ranks import ALONE
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.labels import match_labels, on_cpu, require_known_class
from cdl_lightning.data.pairs import paired_rows, with_partners
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.rows import Masked, Rows
from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.data.split import grouped, notes_on_groups
from cdl_lightning.model.body import UserInput
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.model import Model
from cdl_lightning.reading.files import notes_on_parts
from cdl_lightning.reading.long_tables import notes_on_steps
from cdl_lightning.reading.pairs import name_of, read_pairs, read_source
from cdl_lightning.training import checkpoints
from cdl_lightning.training.augmentations import Augment
from cdl_lightning.training.batches import OrderedBatches, ShuffledBatches
from cdl_lightning.training.fit_data import DataRequest, FitData
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.user_loaders import prepare_user_loaders
from cdl_lightning.training.views import Pairs, ViewSampler

_VALIDATION_ROWS = 1024

PlainBatch = Tensor | tuple[Tensor | tuple[Tensor, ...], Tensor]
"""For a module of the user's own: ``x``, ``(x, y)`` or ``((view, ...), y)``."""


@runtime_checkable
class RequestingModule(Protocol):
    """One of the package's modules. It trains on ``Pairs``, and evaluates batches of ``Rows``."""

    def data_request(self) -> DataRequest: ...

    def trained_model(self) -> Model: ...


class VectorDataModule(LightningDataModule):
    """Vectors from arrays, tensors or a file. NaN, or an empty cell, is a missing entry.

    It holds out some rows, fits the preprocessing to the others, and draws the views for training.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> x, y = torch.randn(100, 8), torch.arange(100) % 2
    >>> data = cdl.VectorDataModule(x, y, batch_size=16, augment=cdl.Noise(), n_views=2)
    >>> (first, second), labels = next(iter(data.train_dataloader()))
    >>> first.shape, second.shape, labels.shape
    (torch.Size([16, 8]), torch.Size([16, 8]), torch.Size([16]))

    Args:
        x: Rows, or a stack of images. A path is taken as ``path``.
        y: A label for each row. None, NaN and "" mean that a row has none.
        batch_size: Samples in a step on each device; each gives two views. By default 128, and
            256 for the task "features".
        paired: Rows in the same form as ``x``, or a path. Row i is the positive of row i of ``x``.
            Labels and groups are given once for each pair.
        path: CSV, TSV, Parquet, .npy, .npz, .mat, a folder of images or of .npy shards, or
            sklearn:digits.
        label: The column, the array or the .npy file that holds the labels.
        id: The column that names the rows. By default one called "id", if there is one.
        group: What says which rows belong together, as a patient's do: a column, an array in an
            .npz file, "subfolder" or "folder" for a folder of files, or the values. No split
            divides a group. By default rows with the same id are one.
        time: The column of times. With ``id``, the rows of each id are a sequence. Without, the
            table is a recording, whose rows are windows; a sound and a 1-D .npy file are anyway.
        window: A recording's window, in steps. By default each channel's period.
        sequences: Whether the samples are sequences, as (samples, time, channels) or as flat rows.
            Those of .ts files, of manifests and of class folders of sounds or tables are anyway.
        channels_first: Whether an array of sequences is (samples, channels, time).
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
        preprocessing: By default the task's; with no recipe, labelled rows get unit length, and
            pairs are mapped so that their rows are most alike.
        augment: Augmentations, or plain functions of a batch. By default the task's; with no
            recipe, rotation, cutout and noise, but nothing for pairs.
        n_views: For a LightningModule of your own: batches are ``((view, ...), y)``. By default
            they are ``(x, y)``, or ``x`` with no labels. SimCDL always gets two views, and
            pairs always come as ``((x, paired), y)``.
        seed: For the split, the order and the views. By default that of seed_everything, or 0.
    """

    def __init__(
        self,
        x: UserInput = None,
        y: UserInput = None,
        batch_size: int | None = None,
        *,
        paired: UserInput = None,
        path: str | os.PathLike | None = None,
        label: str | None = None,
        id: str | None = None,
        group: str | UserInput = None,
        time: str | None = None,
        window: int | None = None,
        sequences: bool | None = None,
        channels_first: bool | None = None,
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
        self.options = DataOptions(batch_size, val_fraction, preprocessing, augment)
        if seed is not None:
            self.options = replace(self.options, seed=seed)
        if (x is None) == (path is None):
            raise ValueError("give the rows either as x or as a path (--data.path)")
        self.n_views = None if n_views is None else checks.whole("n_views", n_views)
        if paired is not None and self.n_views not in (None, 2):
            raise ValueError(f"a pair gives two views, but n_views={self.n_views}")
        self._source = x if path is None else path
        self._y = y
        self._paired = paired
        if image_shape is not None:
            image_shape = tuple(checks.whole("image_shape", side) for side in image_shape)
        self._layout = reading.Layout(
            label=label,
            id=id,
            ignore=[ignore] if isinstance(ignore, str) else ignore,
            key=key,
            samples=samples,
            header=header,
            decimal=decimal,
            encoding=encoding,
            image_shape=image_shape or None,
            kinds=kinds,
            group=group if isinstance(group, str) else None,
            time=time,
            window=window,
            sequences=sequences,
            channels_first=channels_first,
            unlabelled=unlabelled,
            group_values=None if isinstance(group, str) else group,
        )
        self.dataset = self._read_dataset()
        checks.warn(self.dataset.all_notes)
        self.gives_held_out = False
        """Whether the last loader for testing gave the rows that the model's fit held out.

        :meta private:
        """
        self._prepared: FitData | None = None
        self._n_batches_drawn = 0

    @property
    def n_features(self) -> int:
        """The width of the rows after this module's own ``preprocessing``."""
        return self.options.n_features(self.dataset)

    @property
    def batch_size(self) -> int:
        """The samples in a step on each device. It can be set, as Lightning's Tuner does."""
        return self.options.with_defaults(self._request().defaults).rows_per_step

    @batch_size.setter
    def batch_size(self, size: int) -> None:  # For Tuner.scale_batch_size.
        self.options = replace(self.options, batch_size=size)

    @property
    def prepared(self) -> FitData:
        """The rows, split and preprocessed as the Trainer's module asks.

        :meta private:
        """
        if self._prepared is None:
            self._prepared = FitData.prepare(self.dataset, self.options, self._request())
        return self._prepared

    def setup(self, stage: str) -> None:
        if self._serves_our_module() and self.n_views not in (None, 2):
            raise ValueError(f"SimCDL contrasts two views, but n_views={self.n_views}")
        self._prepared = None  # Another module may have other settings.
        self.gives_held_out = False

    def train_dataloader(self) -> ShuffledBatches[Pairs | PlainBatch]:
        data = self.prepared
        ranks = ALONE if self.trainer is None else checkpoints.ranks_of(self.trainer)
        serves_our_module = self._serves_our_module()
        like = self._request().like

        def collate(rows: Rows, step: int) -> Pairs | PlainBatch:
            if serves_our_module:
                return data.views.for_training(rows, like, ranks.index, step)
            return self._plain_batch(rows, ranks.index, step, is_training=True)

        return ShuffledBatches(
            rows=data.split.train.pairs(),
            batch_size=self.batch_size,
            seed=self.options.seed,
            collate=collate,
            next_number=self._next_batch_number,
            ranks=ranks,
            keeps_rest=getattr(self._module, "learns_every_row", False),
        )

    def val_dataloader(self) -> OrderedBatches[Rows | PlainBatch]:
        """During a fit, the same few held-out rows each time, so that losses are comparable."""
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return self.test_dataloader()
        rng = numpy_stream(self.options.seed, "validation")
        return self._in_order(self.prepared.split.held_out.pairs().sample(rng, _VALIDATION_ROWS))

    def test_dataloader(self) -> OrderedBatches[Rows | PlainBatch]:
        """Every row; but if the module was trained on these rows, the held-out ones."""
        rows = self._new_rows()
        run = None if self._module is None else checkpoints.run_of(self._module)
        if run and run.fingerprint.checksum == self.dataset.checksum and run.fingerprint.held_out:
            rank_zero_info("These are the training rows, so only the held-out ones are scored.")
            self.gives_held_out = True
            rows = rows[np.array(run.fingerprint.held_out)]
        return self._in_order(rows.pairs())

    def predict_dataloader(self) -> OrderedBatches[Rows | PlainBatch]:
        return self._in_order(self._new_rows().pairs())

    def _in_order(self, rows: Rows) -> OrderedBatches[Rows | PlainBatch]:
        if self._serves_our_module():
            return OrderedBatches(rows, collate=lambda batch, _: batch)
        return OrderedBatches(rows, collate=self._plain_batch)

    def _plain_batch(self, rows: Rows, *position: int, is_training: bool = False) -> PlainBatch:
        """For a module of the user's own. A hidden entry is 0 in a view, and otherwise NaN."""
        schema = self.dataset.schema
        views = ViewSampler(self.options, schema)
        like = torch.empty(0)
        y = torch.from_numpy(rows.targets)
        sides = [rows, rows.partners()] if rows.are_paired else [rows] * (self.n_views or 0)
        if sides:
            drawn = [views.view(side, like, *position, number) for number, side in enumerate(sides)]
            return tuple(_as_samples(view, schema, hidden=0) for view in drawn), y
        if is_training and self.options.augment is not None:
            x = _as_samples(views.view(rows, like, *position), schema, hidden=0)
        else:
            x = _as_samples(rows.load(like), schema, hidden=torch.nan)
        return x if self.dataset.classes is None else (x, y)

    def _next_batch_number(self) -> int:
        if self.trainer is not None and self.trainer.training:
            return self.trainer.fit_loop.total_batch_idx + 1
        self._n_batches_drawn += 1
        return self._n_batches_drawn - 1

    @property
    def _module(self) -> LightningModule | None:
        return None if self.trainer is None else self.trainer.lightning_module

    def _serves_our_module(self) -> bool:
        return isinstance(self._module, RequestingModule)

    def _request(self) -> DataRequest:
        module = self._module
        return module.data_request() if isinstance(module, RequestingModule) else DataRequest()

    def _trained_model(self) -> Model | None:
        module = self._module
        if isinstance(module, RequestingModule):
            return module.trained_model()
        run = None if module is None else checkpoints.run_of(module)
        return None if run is None else run.model

    def _new_rows(self) -> Rows:
        """All rows, with the columns, levels, classes and preprocessing of the trained model."""
        model = self._trained_model()
        if model is None or self._module is None:
            return self.prepared.split.everything
        rows, labels = self._read_as(model)
        state = checkpoints.fit_state_of(self._module)
        classes = model.classes if state is None else state.dataset.classes
        if labels is not None and classes is not None:
            rows = rows.relabelled(match_labels(labels, classes.tolist(), len(rows)))
            require_known_class(rows.targets, classes.tolist())
        return rows.preprocessed(model.preprocessor.without(Encoder))

    def _read_as(self, model: Model) -> tuple[Rows, np.ndarray | None]:
        """The rows and their labels. They are read again if the columns or levels differ."""
        dataset = self.dataset
        schema = model.schema
        has_same_table = dataset.schema.table == schema.table
        has_same_width = dataset.rows.n_features == schema.n_features
        if dataset.kind not in ("rows", "pairs") or (has_same_table and has_same_width):
            labels = None if dataset.classes is None else dataset.labels(dataset.rows)
            return self._with_channels_of(model), labels
        layout = replace(self._layout, group=None, schema=schema, with_labels=True)
        block, partners = self._read_blocks(layout)
        checks.warn(block.notes)
        if partners is None:
            return Rows(block.rows), block.labels
        rows = paired_rows(Rows(block.rows), partners.rows)
        if block.labels is None:
            return rows, None
        labels_of_pairs = np.asarray(on_cpu(block.labels), object)
        return rows, np.tile(labels_of_pairs, 2)

    def _with_channels_of(self, model: Model) -> Rows:
        """The rows. Sequences are read again if their channels or bands may not be the model's."""
        schema = self.dataset.schema
        if model.input_kind != "sequences":
            return self.dataset.rows
        has_same_channels = schema.channels == model.schema.channels
        if has_same_channels and schema.table == model.schema.table and not schema.has_file_ids:
            return self.dataset.rows
        assert model.head is not None
        block = None
        if self._is_file:
            layout = replace(self._layout, schema=model.schema)
            block = model.head.read_file(str(self._source), layout)
        elif schema.channels or schema.table:
            block = model.read(self._source)
        if block is None:
            return self.dataset.rows
        return Rows(block.rows, self.dataset.rows.all_targets)

    @property
    def _is_file(self) -> bool:
        return is_path(self._source)

    def _read_dataset(self) -> Dataset:
        groups = self._layout.group_values
        dataset = self._read_other_kind()
        if dataset is not None:
            if self._paired is not None:
                raise ValueError(
                    f"paired needs plain rows, but {dataset.name} is read as {dataset.kind!r}"
                )
            if groups is None or dataset.kind == "sequences":  # Their reader has taken the groups.
                return dataset
            rows = grouped(dataset.rows, groups, True)
            notes = dataset.notes + notes_on_groups(rows, dataset.classes)
            return replace(dataset, rows=rows, notes=notes)

        self._layout.refuse("plain rows", "channels_first")
        block, partners = self._read_blocks(self._layout)
        dataset = self._checked_rows(block)
        if partners is None:
            return dataset
        return with_partners(dataset, partners, name_of(self._paired, "paired"))

    def _checked_rows(self, block: Block) -> Dataset:
        unlabelled = self._layout.unlabelled
        notes = (*block.notes, *notes_on_steps(block))
        if is_path(self._source) and block.labels is None:
            notes += notes_on_parts(Path(self._source))
        block = replace(block, notes=notes)
        groups = self._layout.group_values if block.groups is None else block.groups
        if self._layout.image_shape:
            schema = replace(block.schema, image_shape=self._layout.image_shape)
            block = replace(block, schema=schema)
        if not self._is_file:
            return Dataset.checked(block, "x", unlabelled, groups)
        try:
            return Dataset.checked(block, str(self._source), unlabelled, groups)
        except ValueError as error:
            raise ValueError(f"{self._source}: {error}") from None

    def _read_other_kind(self) -> Dataset | None:
        """The input as sequences, a recording or another job's kind, if it is one of those."""
        layout = self._layout
        # An array or a frame holds plain rows unless an option says otherwise.
        has_option = layout.window is not None or layout.channels_first is not None
        if not (self._is_file or has_option or layout.time or layout.sequences):
            return None
        for path in catalog.reader_paths():
            dataset = catalog.load(path)(self._source, self._y, layout, self.options.seed)
            if dataset is not None:
                return dataset
        return None

    def _read_blocks(self, layout: reading.Layout) -> tuple[Block, Block | None]:
        """The rows, and their partners if they have any."""
        if self._paired is not None:
            return read_pairs(self._source, self._paired, layout, self._y)
        block = read_source(self._source, layout)
        if self._y is not None:
            block = replace(block, labels=self._y)
        return block, None


def fit_data_of(trainer: Trainer, request: DataRequest, n_atoms: int = 0) -> FitData:
    """The data of the Trainer's fit, whose first rows may have to start ``n_atoms`` atoms.

    A VectorDataModule has prepared them. Any other loader is read for them.
    """
    # Unlike trainer.datamodule, this is not left over from an earlier call.
    source = trainer.fit_loop._data_source.instance
    if isinstance(source, VectorDataModule):
        return source.prepared
    return prepare_user_loaders(trainer, request, n_atoms)


def _as_samples(rows: Masked, schema: Schema, hidden: float) -> Tensor:
    """Flat rows in the shape in which they were given, with ``hidden`` where the mask is False."""
    x, mask = rows
    if mask is not None:
        x = x.masked_fill(~mask, hidden)
    return x.reshape(len(x), *schema.shape_of(x.shape[1]))
