"""Rows, labels, their split, their preprocessing and their augmented views."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer

from cdl_lightning.base import checks
from cdl_lightning.base.ranks import Ranks
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import refuse_infinity, working_dtype
from cdl_lightning.data import readers as io
from cdl_lightning.data.edges import guess_image_shape
from cdl_lightning.data.labels import UNLABELLED, encode_labels, row_numbers, stratified
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor, has_mixed_units
from cdl_lightning.data.readers.arrays import as_rows
from cdl_lightning.data.rows import Examples
from cdl_lightning.training.loader import Batch, PairLoader, Partners
from cdl_lightning.training.partners import ClassPartners, NearPartners
from cdl_lightning.training.views import Augmentation, Compose, Cutout, Noise, Rotation

Positives = Literal["views", "class", "neighbours"]
MOST_HELD_OUT = 5000
_VALIDATION_ROWS, _VALIDATION_BATCH = 1024, 256


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


class VectorDataModule(LightningDataModule):
    """Vectors from arrays, tensors or a file. NaN, or an empty cell, is a missing entry.

    Args:
        x: Rows, or a stack of images. A path is taken as ``path``.
        y: A label for each row. None, NaN and "" mean that a row has none.
        batch_size: Samples in a step on each device; each gives two views.
        path: CSV, TSV, Parquet, .npy, .npz, .mat, a folder of images or of .npy shards, or
            sklearn:digits.
        label: The column, the array or the .npy file that holds the labels.
        id: The column that names the rows. By default one called "id", if there is one.
        ignore: Columns that are no features.
        key: The array of features in an .npz or .mat file.
        samples: Whether an array's samples are its rows or its columns, if labels do not show it.
        header: Whether a text table has a header, if its first row does not show it.
        decimal: The decimal mark, if the numbers do not show it.
        encoding: The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        image_shape: Height, width and perhaps channels. By default it is found from the rows.
        unlabelled: The label that means "none". By default -1, unless it has to be a class.
        val_fraction: The share of each class that is held out, up to about 5,000 rows in all.
        preprocessing: By default the task's; with no recipe, labelled rows get unit length.
        augment: By default the task's; with no recipe, rotation, cutout and noise.
        seed: For the split, the order and the views. By default that of seed_everything, or 0.
    """

    def __init__(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int = 128,
        *,
        path: str | os.PathLike | None = None,
        label: str | None = None,
        id: str | None = None,
        ignore: str | Sequence[str] = (),
        key: str | None = None,
        samples: Literal["rows", "columns"] | None = None,
        header: bool | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        image_shape: Sequence[int] | None = None,
        unlabelled: int | str | None = "auto",
        val_fraction: float | None = None,
        preprocessing: Preprocessing | None = None,
        augment: Augmentation | Sequence[Augmentation] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.batch_size = checks.whole("batch_size", batch_size, least=2)
        self.seed = checks.whole(
            "seed", int(os.getenv("PL_GLOBAL_SEED", 0)) if seed is None else seed, 0
        )
        if val_fraction is not None:
            checks.within("val_fraction", val_fraction, below=1)
        self.val_fraction, self.preprocessing, self.augment = val_fraction, preprocessing, augment
        self.positives: Positives = "views"
        if (x is None) == (path is None):
            raise ValueError("give the rows either as x or as a path (--data.path)")
        path = x if isinstance(x, str | os.PathLike) else path
        self.source = "x" if path is None else str(path)
        shape = (
            None
            if image_shape is None
            else tuple(checks.whole("image_shape", n) for n in image_shape)
        )
        ignore = [ignore] if isinstance(ignore, str) else ignore
        layout = io.Layout(label, id, ignore, key, samples, header, decimal, encoding, shape)
        self.dataset = _from_memory(x) if path is None else io.read(path, layout)
        try:
            self._take_labels(self.dataset.labels if y is None else y, unlabelled)
            self._check_rows(shape or self.dataset.image_shape)
        except ValueError as error:
            raise (error if path is None else ValueError(f"{path}: {error}")) from None

    def _take_labels(self, y: Any, unlabelled: Any) -> None:
        n_rows = len(self.dataset.rows)
        self.classes, targets = None, np.full(n_rows, UNLABELLED, np.int16)
        if y is not None:
            self.classes, found = encode_labels(y.cpu() if torch.is_tensor(y) else y, unlabelled)
            if len(found) != n_rows:
                raise ValueError(f"there are {n_rows} rows but {len(found)} labels")
            targets = found
        self.dataset.labels = None
        self.everything = Examples(self.dataset.rows, targets, row_numbers(n_rows))

    def _check_rows(self, shape: tuple[int, ...] | None) -> None:
        rows, done, informative = self.everything, 0, False
        if len(rows) < 2:
            raise ValueError(f"training needs at least 2 rows, got n_samples={len(rows)}")
        for chunk in rows.chunks():
            raw = chunk.raw()
            refuse_infinity(raw, done, self.dataset.columns)
            done, informative = done + len(raw), informative or bool(raw.nan_to_num().any())
        if not informative:
            raise ValueError("every value is zero or missing, so there is nothing to learn")
        if shape is not None and (len(shape) not in (2, 3) or math.prod(shape) != rows.n_features):
            raise ValueError(f"image_shape={shape} does not fit rows of {rows.n_features} features")
        self.image_shape = shape or guess_image_shape(rows.sample(self.stream("shape"), 512).raw())

    def stream(self, purpose: str) -> np.random.Generator:
        return numpy_stream(self.seed, purpose)

    def suggest(self, **settings: Any) -> None:
        """Set those of ``val_fraction``, ``preprocessing`` and ``augment`` that are still None."""
        for name, value in settings.items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        for derived in ("split", "preprocessor", "_ready"):
            self.__dict__.pop(derived, None)

    def forget_labels(self) -> None:
        """For tasks that must not see them, not even in the split or the start."""
        self._take_labels(None, None)
        self.suggest()

    @cached_property
    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the training rows and of the held-out rows."""
        targets, rows = self.everything.all_targets, self.everything.index
        share = min(
            0.1 if self.val_fraction is None else self.val_fraction, MOST_HELD_OUT / len(targets)
        )
        held = stratified(targets, share, self.stream("split"))
        held &= 2 <= held.sum() <= len(held) - 2
        return rows[~held], rows[held]

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return self.fit_preprocessor(self.everything[self.split[0]])

    def fit_preprocessor(self, rows: Examples) -> Preprocessor:
        sample = rows.sample(self.stream("preprocessing"))
        raw, steps = sample.raw(), self.preprocessing
        labelled = self.classes is not None and len(self.classes) > 1
        if steps is None:
            mixed = labelled and self.image_shape is None and has_mixed_units(raw)
            steps = Preprocessing(scale="columns" if mixed else "none", unit=labelled)
        targets = torch.from_numpy(sample.targets) if labelled else None
        return Preprocessor.fit(steps, raw, targets, self.image_shape)

    @cached_property
    def _ready(self) -> tuple[Examples, Examples]:
        rows = self.everything.through(self.preprocessor)
        return rows[self.split[0]], rows[self.split[1]]

    @property
    def train(self) -> Examples:
        return self._ready[0]

    @property
    def held_out(self) -> Examples:
        return self._ready[1]

    @property
    def n_features(self) -> int:
        """The width of the preprocessed rows, which a layer must match."""
        return self.preprocessor.n_outputs

    def train_dataloader(self) -> PairLoader:
        trainer, rows = self.trainer, self.train
        if trainer is None:
            return PairLoader(rows, self.batch_size, self.seed, self._partners(rows))
        if len(rows) < trainer.world_size:
            raise ValueError(
                f"{len(rows)} training rows are too few for {trainer.world_size} processes"
            )
        partners = self._partners(rows) if trainer.max_epochs != 0 else None

        def position() -> int:
            return trainer.fit_loop.total_batch_idx + 1

        return PairLoader(rows, self.batch_size, self.seed, partners, ranks_of(trainer), position)

    def val_dataloader(self) -> PairLoader | list:
        """The same few batches on every rank and in every epoch, so that losses are comparable."""
        rows = self.held_out.sample(self.stream("validation"), _VALIDATION_ROWS)
        return (
            PairLoader(rows, _VALIDATION_BATCH, self.seed, self._partners(rows))
            if len(rows)
            else []
        )

    test_dataloader = val_dataloader

    def _partners(self, rows: Examples) -> Partners | None:
        if self.positives == "neighbours":
            return NearPartners(rows, self.stream("neighbours"))
        return ClassPartners(rows) if self.positives == "class" else None

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        """Draws the views, on the training device."""
        training = self.trainer is not None and self.trainer.training
        stream = (
            ("views", self.trainer.global_rank) if self.trainer and training else ("fixed views", 0)
        )
        views, mask = self.draw_views(batch.views, batch.mask, *stream, batch.number)
        return batch._replace(views=views, mask=mask)

    def draw_views(
        self, x: torch.Tensor, mask: torch.Tensor | None, purpose: str, *position: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        steps = (Rotation(), Cutout(), Noise()) if self.augment is None else self.augment
        augment = Compose(steps) if isinstance(steps, Sequence) else steps
        generator = torch_stream(self.seed, purpose, *position, device=x.device)
        with torch.autocast(x.device.type, enabled=False):
            return augment(x.to(working_dtype(x.dtype)), mask, generator)


def _from_memory(x: Any) -> io.Dataset:
    if torch.is_tensor(x):
        x = x.detach().cpu()
        return as_rows((x.float() if x.dtype == torch.bfloat16 else x).numpy())
    names = list(getattr(x, "columns", ()))
    dataset = as_rows(x.to_numpy(float, na_value=np.nan) if names else np.asarray(x))
    dataset.columns = names if names and all(isinstance(name, str) for name in names) else None
    return dataset
