"""How a run uses its data."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any

from cdl_lightning.base import checks
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.split import Split
from cdl_lightning.data.statistics import has_mixed_units
from cdl_lightning.training.augmentations import Augment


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

    def filled(self, **defaults: Any) -> DataOptions:
        """With these values for the options that are still None."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def split(self, dataset: Dataset) -> Split:
        share = 0.1 if self.val_fraction is None else self.val_fraction
        return Split.draw(dataset.rows, share, self.seed)

    def prepare(self, dataset: Dataset, split: Split | None = None) -> Split:
        """The split, with its preprocessing fitted."""
        steps = self.preprocessing or Preprocessing()
        return (split or self.split(dataset)).fitted(steps, dataset, self.seed)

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
        return Preprocessing(
            scale="columns" if self.has_mixed_units(dataset) else "none", unit=True
        )
