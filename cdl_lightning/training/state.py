"""The model that a fit is building, and what a stage gives back. Nothing here needs a Trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import unit_rows, working_dtype
from cdl_lightning.coders import sparsity_of
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.moves import can_judge_atoms
from cdl_lightning.model.body import Dictionary
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.heads import Head
from cdl_lightning.model.model import Model
from cdl_lightning.model.tensor_file import to_json
from cdl_lightning.training.curves import FitLog
from cdl_lightning.training.fit_data import FitData


@dataclass(frozen=True, eq=False)
class AtomGroups:
    """The atoms divided among classes, or among the members of an ensemble."""

    of_atom: Tensor
    """Each atom's group."""
    bags: list[Rows] | None = None
    """The rows of each member. None for classes, whose rows have their label."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Trainable:
    """The dictionary that a fit trains, and what the job allows to be done with it."""

    layer: DictionaryLayer
    encoder: nn.Module | None = None
    has_given_start: bool
    """Whether the layer came with atoms of the user's."""
    codes_rows: bool = True
    """False if its atoms are of parts of the rows. The head then takes them over."""
    hides_rows: bool = False
    """Whether K-SVD must leave no atom a copy of a row, even where the atoms have no groups."""


class FitState:
    """What a stage learns from, and the model as the stages have made it so far.

    Attributes:
        data: The rows and their split, which stop short of any encoder.
        split: The same; but after pretraining its rows are what the layer codes.
        rows: What a stage learns from: the training rows, and in a refit the held-out ones too.
        groups: The division of the atoms, once a stage has made one.
        head: What turns rows into answers, once a stage has fitted one.
        task: The model's. Without a Recipe it follows from the stages.
        pretrained: The layer's weight when pretraining ended, from which a resumed run goes on.
        finished: The model, once the last stage is done.
    """

    def __init__(
        self,
        data: FitData,
        trainable: Trainable | None,
        *,
        task: str = "features",
        chosen: Mapping[str, object] | None = None,
        gives_score: bool = True,
    ) -> None:
        """Begin a fit.

        Args:
            data: The prepared rows.
            trainable: None for a job that has no use for a dictionary.
            task: The model's task, until a stage changes it.
            chosen: The plan's choices, for the model's summary.
            gives_score: False if a network learns the held-out rows' labels.
        """
        self.trainable = trainable
        self.task = task
        self.planned_choices = dict(chosen or {})
        self.gives_score = gives_score
        self.use_data(data)
        self.groups: AtomGroups | None = None
        self.head: Head | None = None
        self.pretrained: Tensor | None = None
        self.finished: Model | None = None
        self.progress = FitLog()
        self.ranks: Ranks = ALONE

    def use_data(self, data: FitData) -> None:
        """:meta private:"""
        self.data = data
        self.split: Split = data.split
        self.rows: Rows = data.split.train

    def end_pretraining(self) -> None:
        """Freeze any encoder as the last step of preprocessing, so stages need not know of it.

        :meta private:
        """
        if self.trainable is None:
            return
        self.pretrained = self.layer.weight.detach().clone()
        if self.encoder is not None:
            for buffer in self.encoder.buffers():  # Each rank has its own running statistics.
                buffer.copy_(self.ranks.first(buffer))
            self.split = self.split.preprocessed(self.up_to_layer(self.ranks.device))
        self._learn_from(self.split.train)

    def _learn_from(self, rows: Rows) -> None:
        """Give the stages these rows, which load in the float type of any atoms that code them."""
        if self.codes_rows:
            rows = rows.changed(float_type=working_dtype(self.layer.weight.dtype))
        self.rows = rows

    def add_held_out_rows(self) -> None:
        """Begin the refit: from now on the stages learn from all rows.

        :meta private:
        """
        if self.data.pseudo_labels is not None:
            self.split = self.split.relabelled(self.data.pseudo_labels.final)
        self._learn_from(self.split.everything)
        self.progress.phase = "refit"

    @property
    def dataset(self) -> Dataset:
        """:meta private:"""
        return self.data.dataset

    @property
    def seed(self) -> int:
        """The run's seed."""
        return self.data.options.seed

    @property
    def layer(self) -> DictionaryLayer:
        """The layer in training. A stage changes its atoms with ``set_atoms``."""
        return self.require_trainable().layer

    @property
    def encoder(self) -> nn.Module | None:
        """The network in front of the layer, if there is one."""
        return None if self.trainable is None else self.trainable.encoder

    @property
    def codes_rows(self) -> bool:
        """Whether the model will have a dictionary.

        :meta private:
        """
        return self.trainable is not None and self.trainable.codes_rows

    @property
    def may_move_atoms(self) -> bool:
        """False if the user gave the atoms, and the rows are too few to show one to be useless.

        :meta private:
        """
        if not self.require_trainable().has_given_start:
            return True
        n_rows = len(self.rows.distinct())
        n_values = n_rows * (sparsity_of(self.layer.coder) or 1)
        return n_rows > self.layer.n_atoms and can_judge_atoms(n_values, self.layer.n_atoms)

    @property
    def model(self) -> Model:
        """The finished model; until then, a copy of the present one."""
        if self.finished is not None:
            return self.finished
        return Model(
            schema=self.dataset.schema,
            preprocessor=self.up_to_layer(),
            dictionary=Dictionary.copy_of(self.layer) if self.codes_rows else None,
            head=self.head,
            task=self.task,
            summary_json=to_json({"chosen": self.planned_choices, "notes": self.dataset.all_notes}),
        )

    def require_trainable(self) -> Trainable:
        """:meta private:"""
        if self.trainable is None:
            raise ValueError(
                "this run trains no dictionary, so no stage can change its atoms: "
                "ask the Recipe for one, by setting its sparsity"
            )
        return self.trainable

    def atoms(self, device: torch.device | str | None = None) -> Tensor:
        """A copy of the unit atoms on ``device``, which is by default the one that the fit uses."""
        weight = self.layer.weight.detach()
        return unit_rows(weight.to(device or self.ranks.device, working_dtype(weight.dtype)))

    def up_to_layer(self, device: torch.device | str = "cpu") -> Preprocessor:
        """From raw rows to the layer's input, through a copy of the encoder as it now is.

        :meta private:
        """
        preprocessor = self.data.preprocessor
        if self.encoder is None:
            return preprocessor
        shape = self.dataset.schema.shape_of(preprocessor.n_outputs)
        step = Encoder.copy_of(self.encoder, shape, self.layer.n_features, device)
        return preprocessor.then(step)

    def classes(self) -> tuple[object, ...]:
        """The labels, in the order of their class numbers."""
        return tuple(np.asarray(self.dataset.classes).tolist())

    def class_sizes(self) -> np.ndarray:
        """The rows of each class, with any pseudo-labels. It refuses unlearnable classes."""
        n_classes = len(self.dataset.class_sizes())
        untrained = np.setdiff1d(range(n_classes), self.split.train.targets)
        if len(untrained):
            label = self.classes()[untrained[0]]
            raise ValueError(f"the class {label!r} has validation rows, but no training rows")
        return np.bincount(self.split.everything.labelled().targets)

    def rng(self, purpose: str) -> np.random.Generator:
        """Random numbers that depend only on the run's seed and on ``purpose``."""
        return numpy_stream(self.seed, purpose)

    def log(self, name: str, value: float, step: int | None = None) -> None:
        """Add a point to a curve, and send it to the loggers.

        Args:
            name: The curve's name.
            value: The point's value.
            step: Its step; by default the curve's next.
        """
        self.progress.add(name, value, step)


@dataclass(frozen=True, eq=False, kw_only=True)
class Outcome:
    """What a stage gives back, beside the atoms or the head that it leaves in the state."""

    chosen: Mapping[str, object] = field(default_factory=dict)
    """Its settings and choices, for ``summary["chosen"]``."""
    measured: Mapping[str, object] = field(default_factory=dict)
    """Other entries of the model's summary, such as the ``held_out`` score."""
    notes: tuple[str, ...] = ()
    """Sentences for the user, which join ``summary["notes"]``, and are printed or warned."""
    asks_for_refit: bool = False
    """Whether it and all later stages are to run again, with the held-out rows too."""
    refit: "StageFunction | None" = None
    """What then runs in its place, to use what it has learned; by default the stage itself."""


StageFunction = Callable[[FitState], Outcome | None]
