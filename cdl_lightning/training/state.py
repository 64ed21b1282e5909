"""What a task plans, and the one thing that changes during a fit. Nothing here needs a Trainer."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from cdl_lightning.base.progress import bar
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import unit_rows, working_dtype
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split
from cdl_lightning.dictionary.groups import data_start
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.moves import can_judge_atoms
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.model import Dictionary, Head, Model
from cdl_lightning.model.storage import to_json
from cdl_lightning.training.batches import DataOptions, ViewSampler
from cdl_lightning.training.pretraining import Pretraining

T = TypeVar("T")
Curves = dict[str, list[tuple[int, float]]]


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """Every row's class number, with pseudo-labels for some that had no label."""

    dataset: Dataset
    for_validation: ndarray
    """Made without the held-out rows' labels, so that those rows still give a fair score."""
    final: ndarray

    def check(self, dataset: Dataset) -> None:
        same_labels = np.array_equal(self.dataset.rows.all_targets, dataset.rows.all_targets)
        if not same_labels or self.dataset.checksum != dataset.checksum:
            raise ValueError("this run was assembled for other rows: fit it on its run.data")


@dataclass(frozen=True)
class Plan:
    """The defaults are those of a run with no task, where the callbacks decide."""

    data: DataOptions = field(default_factory=DataOptions)
    """Fills in the options that the DataModule left open."""
    n_atoms: int = 0
    sparsity: int = 0
    stages: tuple[Callable[..., Any], ...] = ()
    """Functions of the FitState, which run in this order after pretraining."""
    evaluate: Callable[..., Any] | None = None
    """A function like those of evaluation.py; by default the task's own there."""
    pretraining: Pretraining = field(default_factory=Pretraining)
    steps: int = 0
    layer: Any = None
    """A layer that codes parts of the rows, if the task brings one; then its head must too."""
    task: str | None = None
    uses_labels: bool = True
    pseudo_labels: PseudoLabels | None = None
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """For the model's summary."""


class FitState:
    """The layer, the rows, and what the stages have made of them so far.

    Attributes:
        split: The rows. During pretraining they stop short of the encoder; after it, they are
            what the layer codes.
        head: What turns the atoms' residuals into answers, once a stage has set one.
        group_rows: The rows that each group of atoms is refined on, if not those of its class.
        evaluate: Calibrates and scores the model after the last stage.
        chosen: The settings and choices of the run, for the model's summary.
        has_given_start: Whether the layer came with atoms of the user's.
        held_out_is_unseen: False if a network learned their labels, so that they give no score.
        pretrained: The layer's weight when pretraining ended, from which a resumed run goes on.
        refit_stages: None, until a stage asks for a refit; then that stage and all later ones.
        finished: The model, once the last stage is done.
    """

    def __init__(
        self,
        layer: DictionaryLayer,
        dataset: Dataset,
        options: DataOptions,
        plan: Plan,
        encoder: nn.Module | None = None,
        split: Split | None = None,
    ) -> None:
        """Splits the rows, unless a ``split`` is given, and fits the preprocessing."""
        if layer is not plan.layer:
            _require_plain(layer)
        if not plan.uses_labels:
            dataset = dataset.without_labels()
            split = split and Split(dataset.rows, split.is_held_out)
        options = options.filled(**vars(plan.data))
        if options.preprocessing is None and encoder is None:
            options = options.filled(preprocessing=options.usual_preprocessing(dataset))
        split = split or options.split(dataset)
        if plan.pseudo_labels:
            plan.pseudo_labels.check(dataset)
            split = split.relabelled(plan.pseudo_labels.for_validation)
        self.layer, self.encoder, self.plan = layer, encoder, plan
        self.dataset, self.options, self.split = dataset, options, options.prepare(dataset, split)
        self.preprocessor = self.split.preprocessor
        self.fingerprint = DataFingerprint.of(dataset, self.split, options.preprocessing)
        self.task, self.evaluate = plan.task or "features", plan.evaluate
        self.chosen = dict(plan.chosen)
        self.has_given_start = layer is plan.layer or not layer.is_random
        self.head: Head | None = None
        self.group_rows: list[Rows] | None = None
        self.held_out_is_unseen, self.is_refitting = True, False
        self.pretrained: Tensor | None = None
        self.refit_stages: list[Callable[[FitState], Any]] | None = None
        self.finished: Model | None = None
        self.curves: Curves = {}
        self.final_metrics: dict[str, float] = {}
        # A Trainer replaces these.
        self.ranks: Ranks = ALONE
        self.loggers: Sequence[Any] = ()
        self.shows_progress = False

    def begin_pretraining(self, settings: Pretraining) -> None:
        """Starts random atoms from training rows, and sets up ``views``."""
        layer, width = self.layer, self.preprocessor.n_outputs
        if self.encoder is None and width != layer.n_features and layer is not self.plan.layer:
            raise ValueError(
                f"the layer has n_features={layer.n_features}, but the preprocessed rows have "
                f"{width}: match them, or put an encoder between"
            )
        if settings.positives == "class" and self.dataset.classes is None:
            raise ValueError("positives='class' needs labels")
        if layer.is_random and settings.start == "data":
            rows = self.split.train.preprocessed(self.to_layer())
            blends = self.task != "reconstruct"
            layer.set_atoms(data_start(layer.atoms.detach(), rows, self.stream("start"), blends))
        if not settings.contrastive and self.task == "features":
            self.task, self.evaluate = "reconstruct", None
        pairing = settings.positives, settings.pair_noise, self.split.train
        self.views = ViewSampler(self.options, self.dataset.schema, *pairing)

    def end_pretraining(self) -> None:
        """Freezes any encoder as the last step of preprocessing, so stages need not know of it."""
        self.pretrained = self.layer.weight.detach().clone()
        if self.encoder is not None:
            for buffer in self.encoder.buffers():  # Each rank has its own running statistics.
                buffer.copy_(self.ranks.first(buffer))
            self.split = self.split.preprocessed(self.to_layer(self.ranks.device))

    @property
    def rows(self) -> Rows:
        """What a stage learns from: the training rows, and in a refit the held-out ones too."""
        return self.split.everything if self.is_refitting else self.split.train

    @property
    def may_move_atoms(self) -> bool:
        """A few rows cannot show that an atom which the user gave is of no use."""
        sparsity = getattr(self.layer.coder, "sparsity", None) or 1
        n_rows = len(self.rows.distinct())
        n_atoms = self.layer.n_atoms
        has_enough_rows = n_rows > n_atoms and can_judge_atoms(n_rows * sparsity, n_atoms)
        return has_enough_rows or not self.has_given_start

    @property
    def model(self) -> Model:
        """The finished model; until then, a copy of the present one."""
        if self.finished is not None:
            return self.finished
        summary = {"chosen": self.chosen, "notes": self.dataset.all_notes}
        parts = self.dataset.schema, self.to_layer(), Dictionary.copy_of(self.layer)
        return Model(*parts, self.head, self.task, to_json(summary))

    def atoms(self, device: torch.device | str | None = None) -> Tensor:
        """A copy of the unit atoms, by default on the device that the fit uses."""
        weight = self.layer.weight.detach()
        return unit_rows(weight.to(device or self.ranks.device, working_dtype(weight.dtype)))

    def to_layer(self, device: torch.device | str = "cpu") -> Preprocessor:
        """From raw rows to the layer's input, through a copy of the encoder as it now is."""
        if self.encoder is None:
            return self.preprocessor
        shape = self.dataset.schema.shape_of(self.preprocessor.n_outputs)
        step = Encoder.copy_of(self.encoder, shape, self.layer.n_features, device)
        return self.preprocessor.then(step)

    def class_sizes(self) -> np.ndarray:
        """With any pseudo-labels; an error if the classes cannot be learned."""
        n_classes, classes = len(self.dataset.class_sizes()), np.asarray(self.dataset.classes)
        if absent := classes[np.setdiff1d(range(n_classes), self.split.train.targets)].tolist():
            raise ValueError(f"the class {absent[0]!r} has validation rows, but no training rows")
        return np.bincount(self.split.everything.labelled().targets)

    def stream(self, purpose: str) -> np.random.Generator:
        """Random numbers that depend only on the run's seed and on ``purpose``."""
        return numpy_stream(self.options.seed, purpose)

    def request_refit(self) -> None:
        """The running stage and all later ones will run again, with the held-out rows too."""
        if self.refit_stages is None:
            self.refit_stages = []

    def log(self, name: str, value: float, step: int | None = None) -> None:
        """Adds a point to a curve, by default as its next step, and sends it to the loggers."""
        name = f"refit/{name}" if self.is_refitting else name
        points = self.curves.setdefault(name, [])
        points.append((len(points) + 1 if step is None else step, value))
        for logger in self.loggers:
            logger.log_metrics({name: value}, points[-1][0])

    def track(self, steps: Iterable[tuple[T, float]], total: int, name: str) -> Iterator[T]:
        """Yields each step's result, while its error or loss is logged as ``name`` and shown."""
        title = "refit" if self.is_refitting else name.partition("_")[0]
        with bar(steps, title, self.shows_progress, total=total) as progress:
            for result, value in progress:
                self.log(name, value)
                progress.set_postfix_str(f"{name.rpartition('_')[2]} {value:.4f}", refresh=False)
                yield result


@dataclass(frozen=True)
class DataFingerprint:
    """What a run was trained on, so that it resumes only on the same. None matches anything."""

    size: str | None = None
    checksum: int | None = None
    labels: int | None = None
    preprocessing: str | None = None
    held_out: list[int] | None = None

    @classmethod
    def of(cls, dataset: Dataset, split: Split, steps: Preprocessing | None) -> Self:
        names = repr(None if dataset.classes is None else dataset.classes.tolist()).encode()
        repeats, steps = dataset.checksum is not None, steps or Preprocessing()
        width = dataset.schema.n_features
        return cls(
            None if dataset.is_stream else f"{len(dataset.rows):,} rows of {width:,} features",
            dataset.checksum,
            zlib.crc32(dataset.rows.all_targets.data, zlib.crc32(names)) if repeats else None,
            f"the preprocessing '{steps}' {steps.constant or ''}".strip(),
            split.held_out.index.tolist() if repeats else None,
        )

    def difference(self, other: Self) -> str | None:
        """The first way in which this run differs from ``other``, in words."""
        for name, text in {
            "size": f"other data: {other.size}, not {self.size}",
            "checksum": "other data: as many rows, but with other values or in another order",
            "labels": "other labels",
            "preprocessing": f"{other.preprocessing}, not {self.preprocessing}",
            "held_out": "other held-out rows: val_fraction or the seed differs",
        }.items():
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours is not None and theirs is not None and ours != theirs:
                return text
        return None


def _require_plain(layer: DictionaryLayer) -> None:
    for method in ("forward", "sparse", "encode"):
        if getattr(type(layer), method) is not getattr(DictionaryLayer, method):
            raise TypeError(
                f"{type(layer).__name__} overrides {method}, which the stages and the saved model "
                "could not follow: they work on atoms and a coder. Change the layer's input with "
                "SimCDL(layer, encoder=...), and its codes with a coder of your own"
            )
