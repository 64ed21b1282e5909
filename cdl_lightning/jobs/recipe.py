"""The one place where a run is put together, for scripts, the command line and the estimators."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal

from cdl_lightning import catalog
from cdl_lightning.base import checks
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.coders import OMP, Coder
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary import bases
from cdl_lightning.dictionary.layer import DictionaryLayer, default_sparsity
from cdl_lightning.dictionary.minibatch import Refinement
from cdl_lightning.dictionary.penalties import ITDB, Penalty
from cdl_lightning.model.model import Model
from cdl_lightning.model.storage import coder_text
from cdl_lightning.training.batches import DataOptions, Positives
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.pretraining import OptimizerChoice, Pretraining, ScheduleChoice
from cdl_lightning.training.stages import refine_atoms
from cdl_lightning.training.state import Plan
from cdl_lightning.training.without_trainer import fit_without_trainer

TASKS = tuple(catalog.TASKS["rows"])
USUAL_CONTAMINATION = 0.05
# Bounds on a default dictionary: in atoms, and in numbers.
MOST_ATOMS, MOST_NUMBERS = 4096, 2**24
PRETRAINING = (*(field.name for field in fields(Pretraining) if field.name != "start"), "negatives")
# Every other task refuses these.
_OWN_SETTINGS = {
    "classify": ("assignment", "contrast_steps"),
    "detect": ("contamination", "novelty"),
    "cluster": ("n_clusters",),
    "reconstruct": ("positive",),
}


@dataclass
class Recipe:
    """How to train for a task. Whatever is left as None is chosen from the training rows.

    Args:
        task: By default "classify" if there are labels, or else "features".
        n_atoms: The total, over all classes or members.
        sparsity: The atoms that OMP may use for a row.
        coder: Another coder than OMP.
        start: "data", "random", a basis such as "dct" or "dct+haar", or (in Python) atoms.
        fixed: Keep the start as it is: no pretraining, refinement or contrast.
        steps: Steps of pretraining.
        temperature: The temperature of NT-Xent.
        positives: The second view is of the same row, of a row of its class, or of a neighbour.
        contrastive: The weight of NT-Xent.
        reconstruction: The weight of the reconstruction term.
        optimizer: That of pretraining: adam, adamw, sgd, or any class of torch.optim.
        learning_rate: The optimiser's rate.
        schedule: cosine, constant, or any scheduler, which is stepped after each batch.
        negatives: MomentumQueue or MemoryBank, for small batches.
        assignment: How atoms are given to classes.
        refine_iter: Passes of K-SVD.
        refine_method: AK-SVD or exact K-SVD. For "reconstruct" and on a GPU, "approximate"
            updates all atoms at once.
        penalty: IDL, IDB or ITDB, to keep atoms apart during refinement.
        contamination: The share of rows that a detector flags: by default 0.05, and of a
            recording the steps that stand clear of the rest.
        novelty: Whether a detector's training rows are all normal.
        contrast_steps: Steps of a classifier's last, contrastive stage; 0 turns it off.
        pair_noise: How much of the difference within another pair is added to a view, at most.
        pretrain_sparsity: OMP's sparsity during pretraining only.
        n_clusters: For the task "cluster".
        positive: For the task "reconstruct": the atoms have no negative entry.
    """

    task: str | None = None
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
    optimizer: OptimizerChoice | None = None
    learning_rate: float | None = None
    schedule: ScheduleChoice | None = None
    negatives: Negatives | None = None
    assignment: Literal["hungarian", "greedy"] = "hungarian"
    refine_iter: int | None = None
    refine_method: Literal["approximate", "exact"] = "approximate"
    penalty: Penalty | None = None
    contamination: float | None = None
    novelty: bool = False
    contrast_steps: int | None = None
    pair_noise: float | None = None
    pretrain_sparsity: int | None = None
    n_clusters: int | None = None
    positive: bool = False

    def __post_init__(self) -> None:
        for name in ("n_atoms", "sparsity", "n_clusters", "steps", "refine_iter", "contrast_steps"):
            if getattr(self, name) is not None:
                least = 0 if name.endswith(("steps", "iter")) else 1
                setattr(self, name, checks.whole(name, getattr(self, name), least))
        if self.coder is not None and self.sparsity is not None:
            raise ValueError("give either sparsity or a coder, which has its own settings")
        checks.one_of("assignment", self.assignment, "hungarian", "greedy")
        checks.one_of("refine_method", self.refine_method, "approximate", "exact")
        if self.contamination is not None:
            checks.positive("contamination", self.contamination)
        if (self.contamination or 0) > 0.5:
            raise ValueError(f"contamination must be at most 0.5, got {self.contamination!r}")
        if checks.one_of("task", self.task, None, *TASKS):
            self._refuse_other_tasks_settings(str(self.task))

    def assemble(self, data: Any, show_progress: bool = False) -> "Run":
        """Chooses what was left open, and builds the run. The VectorDataModule stays as it is."""
        from cdl_lightning.training.callbacks.runner import FunctionStage
        from cdl_lightning.training.simcdl import SimCDL

        layer, plan = self._layer_and_plan(data.dataset, data.options, show_progress)
        module = SimCDL(layer, negatives=copy.deepcopy(self.negatives), **vars(plan.pretraining))
        module.plan = plan
        return Run(module, data, [FunctionStage(stage) for stage in plan.stages], plan.steps)

    def fit_quietly(self, dataset: Dataset, options: DataOptions) -> Model:
        """The model that the assembled run would give, without importing Lightning."""
        layer, plan = self._layer_and_plan(dataset, options, show_progress=False)
        return fit_without_trainer(layer, dataset, options, plan, copy.deepcopy(self.negatives))

    def changed(self, *names: str) -> dict[str, Any]:
        """Those of these settings that differ from their defaults."""
        defaults = {field.name: field.default for field in fields(self)}
        values = {name: getattr(self, name) for name in names}
        if values.get("contamination") == USUAL_CONTAMINATION:  # As configs write it for any task.
            del values["contamination"]
        return {n: v for n, v in values.items() if getattr(v, "ndim", 0) or v != defaults[n]}

    def asked_of_pretraining(self, data: DataOptions) -> list[str]:
        """The names of the user's settings that only pretraining would use."""
        return [*self.changed(*PRETRAINING), *(["augment"] if data.augment else [])]

    def starts_from(self, *names: str) -> bool:
        return isinstance(self.start, str) and self.start in names

    def refinement(self, n_iter: int, refit: bool = False, **usual: Any) -> Callable[..., None]:
        """The K-SVD stage."""
        return partial(
            refine_atoms, settings=self.refinement_settings(n_iter, **usual), refit=refit
        )

    def refinement_settings(self, n_iter: int, **usual: Any) -> Refinement:
        """The user's settings, over those that the task finds usual."""
        n_iter = 0 if self.fixed else n_iter if self.refine_iter is None else self.refine_iter
        unused = self.changed("penalty", "refine_method")
        if unused and not n_iter and self.refine_iter != 0:
            raise ValueError(f"this run does not use {' or '.join(unused)}: set refine_iter")
        own = self.changed("penalty", "positive")
        return Refinement(n_iter, self.refine_method, **own, **usual)

    def _layer_and_plan(
        self, dataset: Dataset, options: DataOptions, show_progress: bool
    ) -> tuple[DictionaryLayer, Plan]:
        task = self._task_for(dataset)
        uses_labels = task == "classify" or self.positives == "class"
        dataset = dataset if uses_labels else dataset.without_labels()
        if not self.starts_from("data", "random"):  # A basis belongs to the input's own columns.
            options = options.filled(preprocessing=Preprocessing(unit=task == "classify"))
        planner = catalog.find(catalog.TASKS[dataset.kind][task])
        plan = planner(dataset, options, self, show_progress)
        steps = 0 if self.fixed else plan.steps if self.steps is None else self.steps
        if not steps and self.steps is None and (unused := self.asked_of_pretraining(options)):
            raise ValueError(
                f"the task '{task}' pretrains only if you set steps, so it does not use "
                + " or ".join(unused)
            )
        layer, given = plan.layer or self._layer(dataset, plan), self.changed(*PRETRAINING)
        given.pop("negatives", None)
        if Pretraining.has_own_rate(self.optimizer):
            given["learning_rate"] = self.learning_rate
        start = "random" if self.starts_from("random") else plan.pretraining.start
        chosen = {
            "n_atoms": layer.n_atoms,
            "sparsity": getattr(layer.coder, "sparsity", None),
            "coder": coder_text(layer.coder),
            "preprocessing": str(plan.data.preprocessing),
            "pretraining_steps": steps,
            "training_rows": len(dataset.rows),
        }
        pretraining, chosen = replace(plan.pretraining, start=start, **given), chosen | plan.chosen
        plan = replace(plan, task=task, steps=steps, uses_labels=uses_labels)
        return layer, replace(plan, pretraining=pretraining, chosen=chosen)

    def _task_for(self, dataset: Dataset) -> str:
        allowed = list(catalog.TASKS[dataset.kind])
        usual = "classify" if dataset.classes is not None and "classify" in allowed else allowed[0]
        if (task := self.task or usual) not in allowed:
            tasks = " or ".join(map(repr, allowed))
            raise ValueError(
                f"{dataset.name} is read as {dataset.kind!r}: the task must be {tasks}"
            )
        self._refuse_other_tasks_settings(task)
        if isinstance(self.penalty, ITDB) and task not in ("classify", "detect"):
            raise ValueError(f"ITDB compares classes, and the task '{task}' has none")
        return task

    def _refuse_other_tasks_settings(self, task: str) -> None:
        for other, names in _OWN_SETTINGS.items():
            if other != task and (unused := self.changed(*names)):
                listed = " or ".join(unused)
                raise ValueError(
                    f"the task '{task}' does not use {listed}; the task '{other}' does"
                )

    def _layer(self, dataset: Dataset, plan: Plan) -> DictionaryLayer:
        width, seed = plan.data.n_features(dataset), plan.data.seed
        if self.starts_from("data", "random"):
            coder = self.coder or OMP(self.sparsity or plan.sparsity)
            return DictionaryLayer(width, plan.n_atoms, coder, torch_stream(seed, "atoms"))
        atoms, shape = self.start, dataset.schema.image_shape
        if isinstance(atoms, str):
            rows = plan.data.prepare(dataset).train.sample(numpy_stream(seed, "basis"))
            size = shape if shape and math.prod(shape) == width else width
            atoms = bases.by_name(atoms, size, rows.load()[0], self.n_atoms)
        sparsity = self.sparsity or default_sparsity(width, len(atoms))
        return DictionaryLayer.from_atoms(atoms, self.coder or OMP(sparsity))


@dataclass(frozen=True)
class Run:
    """The parts to hand to a Trainer: a SimCDL, a VectorDataModule and callbacks."""

    module: Any
    data: Any
    stages: list[Any]
    steps: int

    def trainer_settings(self) -> dict[str, Any]:
        """Pretraining is counted in steps, with ten validations along the way."""
        settings = {
            "num_sanity_val_steps": 0,
            "log_every_n_steps": min(max(self.steps // 30, 1), 10),
            "enable_model_summary": False,
        }
        if not self.steps:
            return settings | {"max_epochs": 0, "limit_val_batches": 0}
        every = {"check_val_every_n_epoch": None, "val_check_interval": math.ceil(self.steps / 10)}
        return settings | every | {"max_steps": self.steps}

    def fit_quietly(self) -> Model:
        """Trains on the CPU, printing nothing and writing no files."""
        module, data = self.module, self.data
        given = data.dataset, data.options, module.plan, module.negatives
        return fit_without_trainer(module.layer, *given)


def steps_for(n_rows: int, options: DataOptions, most: int, epochs: int) -> int:
    """``most`` steps, or on few rows just so many ``epochs``."""
    return min(most, math.ceil(epochs * n_rows / options.rows_per_step))
