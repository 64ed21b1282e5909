"""The rows to train on, and the rows that are held out for validation."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.labels import place_in_class
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor
from cdl_lightning.data.rows import Rows

MOST_HELD_OUT = 5000


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """Every row's class number, with pseudo-labels for some that had no label."""

    dataset: Dataset
    for_validation: ndarray
    """Made without the held-out rows' labels, so that those rows still give a fair score."""
    final: ndarray

    def of(self, dataset: Dataset) -> PseudoLabels:
        """Itself, once it is checked that these are that data set's pseudo-labels."""
        same_labels = np.array_equal(self.dataset.rows.all_targets, dataset.rows.all_targets)
        if not same_labels or self.dataset.checksum != dataset.checksum:
            raise ValueError("this run was assembled for other rows: fit it on its run.data")
        return self


@dataclass(frozen=True, eq=False)
class Split:
    everything: Rows
    is_held_out: ndarray

    @classmethod
    def draw(cls, rows: Rows, share: float, seed: int) -> Split:
        """Holds out ``share`` of each class, if that leaves two rows or more on both sides."""
        share, distinct = min(share, MOST_HELD_OUT / len(rows)), rows.distinct()
        held = np.zeros(len(rows), bool)
        targets = rows.all_targets[distinct.index]
        held[distinct.index] = _share_of_each(targets, share, numpy_stream(seed, "split"))
        if rows.originals is not None:  # Copies follow, but take no class or large part with them.
            copies = np.bincount(rows.originals, minlength=len(rows))
            held &= copies <= max(10 * np.median(copies[distinct.index]), len(rows) / 100)
            left = np.isin(rows.all_targets, rows.all_targets[~held[rows.originals]])
            held[rows.originals[~left]] = False
            held = held[rows.originals]
        return cls(rows, held & (2 <= held.sum() <= len(held) - 2))

    @property
    def train(self) -> Rows:
        return self.everything[~self.is_held_out]

    @property
    def held_out(self) -> Rows:
        return self.everything[self.is_held_out]

    @property
    def preprocessor(self) -> Preprocessor:
        return self.everything.preprocessor

    def relabelled(self, targets: ndarray) -> Split:
        return replace(self, everything=self.everything.relabelled(targets))

    def preprocessed(self, preprocessor: Preprocessor) -> Split:
        return replace(self, everything=self.everything.preprocessed(preprocessor).cached())

    def fitted(self, steps: Preprocessing, dataset: Dataset, seed: int) -> Split:
        """With ``steps`` fitted on a sample of the training rows."""
        sample = self.train.distinct().sample(numpy_stream(seed, "preprocessing"))
        labelled = dataset.classes is not None and len(dataset.classes) > 1
        targets = torch.from_numpy(sample.targets) if labelled else None
        return self.preprocessed(steps.fit(sample.raw(), targets, dataset.schema))


def _share_of_each(targets: ndarray, share: float, rng: np.random.Generator) -> ndarray:
    """If many rows are in classes too small to give a row, those give one by chance."""
    place, size = place_in_class(targets, rng)
    quota = (size * share + 1e-9).astype(size.dtype)
    too_small = (quota == 0) & (size > 1) & (targets >= 0)
    if too_small.sum() > 0.1 * (targets >= 0).sum():
        quota += too_small & (rng.random(targets.max() + 1)[targets] < size * share)
    return place < quota


def hold_out_last(rows: Rows, count: int) -> Split:
    return Split(rows, np.arange(len(rows)) >= len(rows) - count)
