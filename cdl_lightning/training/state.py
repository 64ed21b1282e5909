"""The one thing that changes during a fit, and what a checkpoint holds of it."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import unit_rows, working_dtype
from cdl_lightning.coders import Coder
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import PseudoLabels, Split
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model import storage
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.model import Dictionary, Head, Model
from cdl_lightning.model.storage import CHECKPOINT_KEY, in_checkpoint
from cdl_lightning.training.batches import Partners
from cdl_lightning.training.evaluation import Evaluate, evaluate_contrast
from cdl_lightning.training.options import DataOptions


@dataclass(frozen=True)
class DataFingerprint:
    """Plain values, which a checkpoint can hold. None is unknown, and matches anything."""

    size: str | None = None
    checksum: int | None = None
    labels: int | None = None
    preprocessing: str | None = None
    held_out: list[int] | None = None

    @classmethod
    def of(cls, dataset: Dataset, split: Split, steps: Preprocessing | None) -> DataFingerprint:
        names = repr(None if dataset.classes is None else dataset.classes.tolist()).encode()
        repeats, steps = dataset.checksum is not None, steps or Preprocessing()
        return cls(
            f"{len(dataset.rows):,} rows of {dataset.schema.n_features:,} features",
            dataset.checksum,
            zlib.crc32(dataset.rows.all_targets.data, zlib.crc32(names)) if repeats else None,
            f"the preprocessing '{steps}' {steps.constant or ''}".strip(),
            split.held_out.index.tolist() if repeats else None,
        )

    def difference(self, other: DataFingerprint) -> str | None:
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


Curves = dict[str, list[tuple[int, float]]]
PRETRAINING_CURVES = ("train_loss", "val_loss")


@dataclass(frozen=True)
class Goal:
    """What a run is for. A recipe sets it; without one, the stages decide."""

    task: str = "features"
    evaluate: Evaluate = evaluate_contrast
    data_defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the DataOptions that the user left open."""
    uses_labels: bool = True
    guesses: PseudoLabels | None = None
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """For the summary."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A fit at one moment, without its rows."""

    model: Model
    curves: Curves
    origin: DataFingerprint
    pretrained: Tensor | None

    @property
    def preprocessor(self) -> Preprocessor:
        return self.model.preprocessor.without(Encoder)

    def snapshot(self) -> Snapshot:
        return self

    def write_into(self, checkpoint: dict[str, Any]) -> None:
        header, tensors = storage.describe(self.model)
        checkpoint[CHECKPOINT_KEY] = {
            "header": header,
            "tensors": tensors,
            "curves": self.curves,
            "origin": asdict(self.origin),
            "pretrained": self.pretrained,
        }

    @classmethod
    def read(cls, checkpoint: dict[str, Any], coder: Coder, encoder: nn.Module | None) -> Snapshot:
        model = storage.assemble(*in_checkpoint(checkpoint), coder, encoder)
        saved = checkpoint[CHECKPOINT_KEY]
        return cls(
            model, saved["curves"], DataFingerprint(**saved.get("origin", {})), saved["pretrained"]
        )


class FitState:
    """Stages change ``layer``, ``head``, ``bags``, ``goal`` and ``curves``.

    Attributes:
        split: The rows. During pretraining they stop short of the encoder; after it, they are
            what the layer codes.
        held_out_is_unseen: False if a network learned their labels, so that they give no score.
        bags: A detector's rows for each group of atoms.
        pretrained: The layer's weight when pretraining ended, from which a resumed run goes on.
        finished: The model, once the last stage is done.
    """

    def __init__(
        self,
        layer: DictionaryLayer,
        encoder: nn.Module | None,
        dataset: Dataset,
        options: DataOptions,
        split: Split,
        goal: Goal,
    ) -> None:
        _require_plain(layer)
        self.layer, self.encoder, self.goal = layer, encoder, goal
        self.dataset, self.options, self.split = dataset, options, split
        self.preprocessor = split.preprocessor
        self.origin = DataFingerprint.of(dataset, split, options.preprocessing)
        self.partners: Partners | None = None
        self.held_out_is_unseen = True
        self.head: Head | None = None
        self.bags: list[Rows] | None = None
        self.curves: Curves = {}
        self.pretrained: Tensor | None = None
        self.finished: Model | None = None
        if encoder is None and self.preprocessor.n_outputs != layer.n_features:
            raise ValueError(
                f"the layer has n_features={layer.n_features}, but the preprocessed rows have "
                f"{self.preprocessor.n_outputs}: match them, or put an encoder between"
            )

    def stream(self, purpose: str) -> np.random.Generator:
        return numpy_stream(self.options.seed, purpose)

    def class_sizes(self) -> np.ndarray:
        """With any guessed labels; an error if the classes cannot be learned."""
        n_classes, classes = len(self.dataset.class_sizes()), np.asarray(self.dataset.classes)
        if absent := classes[np.setdiff1d(range(n_classes), self.split.train.targets)].tolist():
            raise ValueError(f"the class {absent[0]!r} has validation rows, but no training rows")
        return np.bincount(self.split.everything.labelled().targets)

    def atoms(self, device: torch.device | str = "cpu") -> Tensor:
        weight = self.layer.weight.detach()
        return unit_rows(weight.to(device, working_dtype(weight.dtype)))

    def record(self, curve: str, value: float, step: int | None = None) -> int:
        """Add a point, by default as the curve's next step, and return its step."""
        points = self.curves.setdefault(curve, [])
        points.append((len(points) + 1 if step is None else step, value))
        return points[-1][0]

    def to_layer(self, device: torch.device | str = "cpu") -> Preprocessor:
        """From raw rows to the layer's input, through a copy of the encoder as it now is."""
        if self.encoder is None:
            return self.preprocessor
        shape = self.dataset.schema.shape_of(self.preprocessor.n_outputs)
        step = Encoder.copy_of(self.encoder, shape, self.layer.n_features, device)
        return self.preprocessor.then(step)

    def end_pretraining(self, ranks: Ranks = ALONE) -> None:
        if self.pretrained is not None:
            return
        self.pretrained = self.layer.weight.detach().clone()
        if self.encoder is not None:
            for buffer in self.encoder.buffers():  # Each rank has its own running statistics.
                buffer.copy_(ranks.first(buffer))
            self.split = self.split.preprocessed(self.to_layer(ranks.device))

    @property
    def model(self) -> Model:
        """The finished model; until then, a copy of the present one."""
        if self.finished is not None:
            return self.finished
        summary = storage.to_json({"chosen": dict(self.goal.chosen)} if self.goal.chosen else {})
        parts = self.dataset.schema, self.to_layer(), Dictionary.copy_of(self.layer)
        return Model(*parts, self.head, self.goal.task, summary)

    def snapshot(self) -> Snapshot:
        curves = {name: list(points) for name, points in self.curves.items()}
        return Snapshot(self.model, curves, self.origin, self.pretrained)

    def resume(self, checkpoint: dict[str, Any]) -> None:
        """Call after the weights are loaded. The stages will run again."""
        saved = checkpoint[CHECKPOINT_KEY]
        if difference := self.origin.difference(DataFingerprint(**saved.get("origin", {}))):
            raise ValueError(
                f"the checkpoint was trained with {difference}. Resume with the run's own data and "
                "settings, or begin a new run from its atoms"
            )
        self.curves = {k: list(v) for k, v in saved["curves"].items() if k in PRETRAINING_CURVES}
        if saved["pretrained"] is not None:
            self.layer.load_state_dict({"weight": saved["pretrained"]}, strict=False)


def _require_plain(layer: DictionaryLayer) -> None:
    for method in ("forward", "sparse", "encode"):
        if getattr(type(layer), method) is not getattr(DictionaryLayer, method):
            raise TypeError(
                f"{type(layer).__name__} overrides {method}, which the stages and the saved model "
                "could not follow: they work on atoms and a coder. Change the layer's input with "
                "SimCDL(layer, encoder=...), and its codes with a coder of your own"
            )
