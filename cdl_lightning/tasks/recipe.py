"""The one place where a run is put together, for scripts, the command line and the estimators."""

from __future__ import annotations

import math
import signal
import threading
from dataclasses import dataclass
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from cdl_lightning.base import checks
from cdl_lightning.base.progress import bar
from cdl_lightning.base.seeds import torch_stream
from cdl_lightning.coders import OMP, Coder
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary import bases
from cdl_lightning.dictionary.layer import DictionaryLayer, default_sparsity
from cdl_lightning.dictionary.penalties import Penalty
from cdl_lightning.model.model import Model, Task
from cdl_lightning.model.storage import coder_text
from cdl_lightning.tasks.plan import PLANS, Plan
from cdl_lightning.training.datamodule import Positives, VectorDataModule
from cdl_lightning.training.module import OptimizerName, SimCDL
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.quiet import quiet_lightning
from cdl_lightning.training.stages.refinement import KSVDRefinement

_MODULE_SETTINGS = [
    "temperature",
    "positives",
    "contrastive",
    "reconstruction",
    "optimizer",
    "learning_rate",
    "schedule",
    "negatives",
]


@dataclass
class Run:
    """The parts to hand to a Trainer."""

    module: SimCDL
    data: VectorDataModule
    stages: list[Callback]
    steps: int

    def trainer_settings(self) -> dict[str, Any]:
        """Pretraining is counted in steps, with ten validations along the way."""
        settings = {
            "num_sanity_val_steps": 0,
            "log_every_n_steps": 10,
            "enable_model_summary": False,
        }
        if not self.steps:
            return settings | {"max_epochs": 0, "limit_val_batches": 0}
        every = {"check_val_every_n_epoch": None, "val_check_interval": math.ceil(self.steps / 10)}
        return settings | every | {"max_steps": self.steps}

    def fit_quietly(self) -> Model:
        """Train on the CPU, printing nothing and writing no files."""
        off = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        settings: dict[str, Any] = self.trainer_settings() | off | {"limit_val_batches": 0}
        alone = LightningEnvironment()  # Even inside a cluster's job, this fit is one process.
        on_interrupt = signal.getsignal(signal.SIGINT)
        with quiet_lightning():
            trainer = Trainer(
                accelerator="cpu", devices=1, plugins=alone, callbacks=list(self.stages), **settings
            )
            try:
                trainer.fit(self.module, self.data)
            except SystemExit:  # Lightning answers Ctrl-C by ignoring further ones, and exiting.
                if threading.current_thread() is threading.main_thread():
                    signal.signal(signal.SIGINT, on_interrupt)
                raise KeyboardInterrupt from None
        self.module.layer.zero_grad()
        return self.module.model


@dataclass
class Recipe:
    """How to train for a task. Whatever is left as None is chosen from the training rows.

    Args:
        task: By default "classify" if there are labels, or else "features".
        n_atoms: The total, over all classes or members.
        sparsity: The atoms that OMP may use for a row.
        coder: Another coder than OMP.
        start: "data", "random", a basis such as "dct" or "dct+haar", or (in Python) atoms.
        fixed: Keep the start as it is: no pretraining and no refinement.
        steps: Steps of pretraining.
        temperature: NT-Xent's.
        positives: The second view is of the same row, of a row of its class, or of a neighbour.
        contrastive: The weight of NT-Xent.
        reconstruction: The weight of the reconstruction term.
        optimizer: The optimiser of pretraining.
        learning_rate: Its rate.
        schedule: A cosine decay, or a constant rate.
        negatives: MomentumQueue or MemoryBank, for small batches.
        assignment: How atoms are given to classes.
        refine_iter: Passes of K-SVD.
        refine_method: AK-SVD or exact K-SVD.
        penalty: IDL, IDB or ITDB, to keep atoms apart during refinement.
        contamination: The share of rows that a detector flags.
        novelty: Whether a detector's training rows are all normal.
    """

    task: Task | None = None
    n_atoms: int | None = None
    sparsity: int | None = None
    coder: Coder | None = None
    start: Any = "data"
    fixed: bool = False
    steps: int | None = None
    temperature: float | None = None
    positives: Positives | None = None
    contrastive: float | None = None
    reconstruction: float | None = None
    optimizer: OptimizerName | None = None
    learning_rate: float | None = None
    schedule: Literal["cosine", "constant"] | None = None
    negatives: Negatives | None = None
    assignment: Literal["hungarian", "greedy"] = "hungarian"
    refine_iter: int | None = None
    refine_method: Literal["approximate", "exact"] = "approximate"
    penalty: Penalty | None = None
    contamination: float = 0.05
    novelty: bool = False

    def __post_init__(self) -> None:
        checks.one_of("task", self.task, None, *PLANS)
        for name, least in (("n_atoms", 1), ("sparsity", 1), ("steps", 0), ("refine_iter", 0)):
            if getattr(self, name) is not None:
                setattr(self, name, checks.whole(name, getattr(self, name), least))
        if self.coder is not None and self.sparsity is not None:
            raise ValueError("give either sparsity or a coder, which has its own settings")

    @property
    def restarts(self) -> bool:
        """Whether nothing has asked for particular atoms before they are grouped."""
        return isinstance(self.start, str) and self.start == "data" and not self.steps

    def assemble(self, data: VectorDataModule, show_progress: bool = False) -> Run:
        """Choose what was left open, here and in ``data``, and build the parts of the run."""
        task = self.task or ("features" if data.classes is None else "classify")
        if task != "classify" and self.positives != "class":
            data.forget_labels()
        if self._basis:  # A basis belongs to the input's own columns.
            data.suggest(preprocessing=Preprocessing(unit=task == "classify"))
        plan = PLANS[task](data, self, lambda trials: bar(trials, "choosing", show_progress))
        layer = self._layer(data, plan)
        given = {name: getattr(self, name) for name in _MODULE_SETTINGS}
        settings = plan.module | {name: value for name, value in given.items() if value is not None}
        random = isinstance(self.start, str) and self.start == "random"
        module = SimCDL(layer, start="random" if random else "data", **settings)
        steps = 0 if self.fixed else plan.steps if self.steps is None else self.steps
        refinement: dict[str, Any] = plan.refinement | {
            "method": self.refine_method,
            "penalty": self.penalty,
        }
        if self.fixed or self.refine_iter is not None:
            refinement["n_iter"] = 0 if self.fixed else self.refine_iter
        stages: list[Callback] = [plan.assignment] if plan.assignment else []
        chosen = {
            "n_atoms": layer.n_atoms,
            "coder": coder_text(layer.coder),
            "preprocessing": str(data.preprocessor.steps),
            "refinement_passes": refinement["n_iter"],
            "training_rows": len(data.everything),
        }
        module.given = plan.model | {"task": task, "summary": {"chosen": chosen | plan.model}}
        return Run(module, data, [*stages, KSVDRefinement(**refinement)], steps)

    @property
    def _basis(self) -> bool:
        return not isinstance(self.start, str) or self.start not in ("data", "random")

    def _layer(self, data: VectorDataModule, plan: Plan) -> DictionaryLayer:
        if not self._basis:
            coder = self.coder or OMP(self.sparsity or plan.sparsity)
            return DictionaryLayer(
                data.n_features, plan.n_atoms, coder, torch_stream(data.seed, "atoms")
            )
        atoms = self.start
        if isinstance(atoms, str):
            shape = data.image_shape
            size = shape if shape and math.prod(shape) == data.n_features else data.n_features
            atoms = bases.by_name(
                atoms, size, data.train.sample(data.stream("basis")).load()[0], self.n_atoms
            )
        sparsity = self.sparsity or default_sparsity(data.n_features, len(atoms))
        return DictionaryLayer.from_atoms(atoms, self.coder or OMP(sparsity))
