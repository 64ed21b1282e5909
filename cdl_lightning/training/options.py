"""How a run uses its rows: the batch size, the split, the preprocessing and the augmentations."""

import os
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np
import torch

from cdl_lightning.base import checks
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.preprocessing.steps import Scale
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split
from cdl_lightning.data.statistics import has_mixed_units
from cdl_lightning.training.augmentations import Augment

_DEFAULT_BATCH_SIZE = 128
_DEFAULT_VAL_FRACTION = 0.1


def global_seed() -> int:
    """The seed that Lightning's ``seed_everything`` has set, or 0."""
    return int(os.getenv("PL_GLOBAL_SEED", 0))


@dataclass(frozen=True)
class DataOptions:
    """``VectorDataModule`` documents the fields. None leaves the choice to the job."""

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
        return self.batch_size or _DEFAULT_BATCH_SIZE

    def with_defaults(self, defaults: "DataOptions") -> Self:
        """These options, with those of ``defaults`` wherever one is None."""
        open_names = [option.name for option in fields(self) if getattr(self, option.name) is None]
        return replace(self, **{name: getattr(defaults, name) for name in open_names})

    def split(self, dataset: Dataset) -> Split:
        share = _DEFAULT_VAL_FRACTION if self.val_fraction is None else self.val_fraction
        return Split.draw(dataset.rows, share, self.seed)

    def preprocess(self, dataset: Dataset, split: Split) -> Split:
        """The split, with the preprocessing fitted on a sample of its training rows."""
        rng = numpy_stream(self.seed, "preprocessing")
        steps = self.preprocessing or Preprocessing()
        if steps.pair_map:
            sample = _sample_of_pairs(split.train, rng)
        else:
            sample = split.train.cut_short().distinct().thinned(rng).sample(rng)
        targets = torch.from_numpy(sample.targets) if _has_classes(dataset) else None
        return split.preprocessed(steps.fit(sample.raw(), targets, dataset.schema))

    def n_features(self, dataset: Dataset) -> int:
        """The width of the preprocessed rows."""
        return (self.preprocessing or Preprocessing()).n_outputs(dataset.schema)

    def has_mixed_units(self, dataset: Dataset) -> bool:
        """Whether the columns must be scaled each by itself before they can be compared."""
        if dataset.schema.image_shape:
            return False
        if dataset.schema.categories:
            return True
        return has_mixed_units(dataset.rows.sample(numpy_stream(self.seed, "units")).raw())

    def usual_preprocessing(self, dataset: Dataset) -> Preprocessing:
        """The preprocessing where no job chooses one: labelled rows get unit length."""
        if dataset.rows.are_paired:
            return replace(self.pair_preprocessing(dataset), unit=_has_classes(dataset))
        if not _has_classes(dataset):
            return Preprocessing()
        if self.has_mixed_units(dataset):
            return Preprocessing(scale="columns", unit=True)
        return Preprocessing(unit=True)

    def pair_preprocessing(self, dataset: Dataset) -> Preprocessing:
        scale: Scale = "columns" if self.has_mixed_units(dataset) else "none"
        return Preprocessing(centre=True, scale=scale, impute=True, pair_map=True)


def _sample_of_pairs(rows: Rows, rng: np.random.Generator) -> Rows:
    """The first rows of some different pairs, and then their partners.

    The groups come in a random order, so that the last pairs are like new ones to the others.
    """
    if not rows.are_paired:
        raise ValueError("the preprocessing pair_map needs pairs: give paired, or --data.paired")
    pairs = rows.pairs()
    originals = np.stack([pairs.original_numbers(), pairs.partners().original_numbers()], axis=1)
    _, first_positions = np.unique(originals, axis=0, return_index=True)
    pairs = pairs[np.sort(first_positions)].sample(rng)

    _, group_of_pair = np.unique(pairs.groups, return_inverse=True)
    pairs = pairs[np.argsort(rng.permutation(len(pairs))[group_of_pair], kind="stable")]
    return pairs.at(np.concatenate([pairs.index, pairs.partners().index]))


def _has_classes(dataset: Dataset) -> bool:
    return dataset.classes is not None and len(dataset.classes) > 1
