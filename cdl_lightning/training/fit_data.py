"""The data of one fit: what a module asks for, and the split and preprocessed rows that it gets."""

import zlib
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split
from cdl_lightning.training.augmentations import Augment
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.partners import notes_on_classes
from cdl_lightning.training.views import Positives, ViewSampler


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """Every row's class number, with pseudo-labels for some that had no label."""

    dataset: Dataset
    for_validation: ndarray
    """Made without the held-out rows' labels, so that those rows still give a fair score."""
    final: ndarray

    def require_made_for(self, dataset: Dataset) -> None:
        same_labels = np.array_equal(self.dataset.rows.all_targets, dataset.rows.all_targets)
        if not same_labels or self.dataset.checksum != dataset.checksum:
            raise ValueError("this run was assembled for other rows: fit it on its run.data")


@dataclass(frozen=True, eq=False, kw_only=True)
class DataRequest:
    """The settings that a module has for its data. The defaults suit a module of the user's own."""

    defaults: DataOptions = field(default_factory=DataOptions)
    """For the options that the user left open."""
    wants_usual_preprocessing: bool = False
    """Where neither sets any. A network in front of the layer gets the rows as they are."""
    uses_labels: bool = True
    takes_pairs: bool = False
    """Whether a loader's batch may hold a partner for each sample."""
    pseudo_labels: PseudoLabels | None = None
    notes: tuple[str, ...] = ()
    """The plan's, to be added to the data set's own."""
    augment: Augment | None = None
    """The module's own."""
    pretrains: bool = True
    """False if the run takes no step of pretraining, so that no positive is trained on."""
    positives: Positives = "views"
    pair_noise: float = 0.0
    like: Tensor = field(default_factory=lambda: torch.empty(0))
    """Views get its device and float type."""

    def completed(self, options: DataOptions) -> DataOptions:
        """The user's options, with the module's for those that are open."""
        if self.augment is not None:
            if options.augment is not None:
                raise ValueError("give augment to SimCDL or to the VectorDataModule, not to both")
            options = replace(options, augment=self.augment)
        return options.with_defaults(self.defaults)


@dataclass(frozen=True)
class DataFingerprint:
    """What a run was trained on, so that it resumes only on the same. None matches anything."""

    size: str | None = None
    checksum: int | None = None
    labels: int | None = None
    preprocessing: str | None = None
    held_out: list[int] | None = None

    @classmethod
    def of(cls, dataset: Dataset, split: Split, preprocessing: Preprocessing) -> Self:
        steps = f"the preprocessing '{preprocessing}' {preprocessing.constant or ''}".strip()
        size = f"{len(dataset.rows):,} rows of {dataset.schema.n_features:,} features"
        if dataset.checksum is None:  # The rows come out differently each time that they are read.
            return cls(size=None if dataset.is_stream else size, preprocessing=steps)
        names = repr(None if dataset.classes is None else dataset.classes.tolist())
        return cls(
            size=size,
            checksum=dataset.checksum,
            labels=zlib.crc32(dataset.rows.all_targets.data, zlib.crc32(names.encode())),
            preprocessing=steps,
            held_out=split.held_out.index.tolist(),
        )

    def difference(self, other: Self) -> str | None:
        """The first way in which ``other`` differs from this run, in words."""
        descriptions = {
            "size": f"other data: {other.size}, not {self.size}",
            "checksum": "other data: as many rows, but with other values or in another order",
            "labels": "other labels",
            "preprocessing": f"{other.preprocessing}, not {self.preprocessing}",
            "held_out": "other held-out rows: val_fraction or the seed differs",
        }
        for name, description in descriptions.items():
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if ours is not None and theirs is not None and ours != theirs:
                return description
        return None


class RowStream(Protocol):
    """A user's loader that may be endless, whose rows are kept as training draws them."""

    @property
    def is_used_up(self) -> bool:
        """Whether another epoch would get no batch."""

    def rows_so_far(self, reads_on: bool) -> tuple[Dataset, Split | None]:
        """With a split if there is a validation loader. ``reads_on`` first draws more rows."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FitData:
    """The rows of a fit, split and preprocessed, and the sampler of their views."""

    dataset: Dataset
    options: DataOptions
    split: Split
    views: ViewSampler
    fingerprint: DataFingerprint
    pseudo_labels: PseudoLabels | None = None
    notes: tuple[str, ...] = ()
    """Those of the data set's notes that preparing it has added."""
    trains_on_held_out: bool = False
    """True for a user's loader with no validation loader, whose batches hold every row."""
    stream: RowStream | None = None
    """If there is one, ``dataset`` holds only its first rows."""

    @classmethod
    def prepare(
        cls,
        dataset: Dataset,
        options: DataOptions,
        request: DataRequest,
        split: Split | None = None,
        trains_on_held_out: bool = False,
    ) -> Self:
        """Split the rows, unless a ``split`` is given, and fit the preprocessing."""
        if request.notes:
            dataset = replace(dataset, notes=dataset.notes + request.notes)
        if not request.uses_labels:
            dataset = dataset.without_labels()
            if split is not None:
                split = Split(dataset.rows, split.is_held_out)
        if request.positives == "class" and dataset.classes is None:
            raise ValueError("positives='class' needs labels")
        if request.positives != "views" and dataset.rows.are_paired:
            raise ValueError(
                f"the pairs are the positives: leave out positives={request.positives!r}"
            )

        options = request.completed(options)
        if options.preprocessing is None and request.wants_usual_preprocessing:
            options = replace(options, preprocessing=options.usual_preprocessing(dataset))
        if split is None:
            split = options.split(dataset)
        if request.pseudo_labels is not None:
            request.pseudo_labels.require_made_for(dataset)
            split = split.relabelled(request.pseudo_labels.for_validation)
        split = options.preprocess(dataset, split)

        pool = split.train  # The positives are drawn from these rows.
        if trains_on_held_out and request.positives == "class":
            pool = split.everything
        notes = _notes_on_positives(request, pool, split)
        views = ViewSampler(options, dataset.schema, request.positives, request.pair_noise, pool)
        return cls(
            dataset=replace(dataset, notes=dataset.notes + notes),
            notes=notes,
            trains_on_held_out=trains_on_held_out,
            options=options,
            split=split,
            views=views,
            fingerprint=DataFingerprint.of(
                dataset, split, options.preprocessing or Preprocessing()
            ),
            pseudo_labels=request.pseudo_labels,
        )

    @property
    def preprocessor(self) -> Preprocessor:
        return self.split.preprocessor

    def with_preprocessor(self, preprocessor: Preprocessor) -> Self:
        return replace(self, split=self.split.preprocessed(preprocessor))

    def with_streamed_rows(self, reads_on: bool) -> Self:
        """With all the rows that have been kept of a stream, which is then let go."""
        if self.stream is None:
            return self
        dataset, split = self.stream.rows_so_far(reads_on)
        if split is None:
            split = self.options.split(dataset)
        split = split.preprocessed(self.preprocessor)
        return replace(self, dataset=dataset, split=split, stream=None)


def _notes_on_positives(request: DataRequest, training_rows: Rows, split: Split) -> tuple[str, ...]:
    if request.positives == "class" and request.pretrains:
        return notes_on_classes(training_rows)
    if not training_rows.are_paired:
        return ()
    n_whole = len(split.train.pairs()) + len(split.held_out.pairs())
    n_divided = len(split.everything.pairs()) - n_whole
    if not n_divided:
        return ()
    return (
        f"Rows occur in several pairs, so {n_divided:,} pair(s) have one row held out and the "
        "other in training. Those are neither contrasted nor scored.",
    )
