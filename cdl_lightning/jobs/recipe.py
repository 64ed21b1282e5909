"""The one place where a run is put together, for scripts, the command line and the estimators."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from cdl_lightning.base import checks
from cdl_lightning.base.progress import bar
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.coders import OMP
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary import bases
from cdl_lightning.dictionary.layer import DictionaryLayer, default_sparsity
from cdl_lightning.jobs.classification import plan as classify
from cdl_lightning.jobs.detection import plan as detect
from cdl_lightning.jobs.features import plan as features
from cdl_lightning.jobs.features import reconstruct
from cdl_lightning.jobs.recordings import plan as series
from cdl_lightning.model.model import Model
from cdl_lightning.model.storage import coder_text
from cdl_lightning.tasks.plan import Plan, Task
from cdl_lightning.tasks.settings import PRETRAINING, Settings
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.pretrainer import Pretrainer
from cdl_lightning.training.stages.refinement import KSVDRefinement
from cdl_lightning.training.stages.revival import AtomRevival
from cdl_lightning.training.state import Goal
from cdl_lightning.training.without_trainer import fit_alone

if TYPE_CHECKING:
    from cdl_lightning.training.callbacks.stages import Stage
    from cdl_lightning.training.datamodule import VectorDataModule
    from cdl_lightning.training.simcdl import SimCDL

TASKS = {file.TASK.name: file.TASK for file in (features, reconstruct, classify, detect)}


@dataclass(frozen=True)
class Run:
    """The parts to hand to a Trainer."""

    module: SimCDL
    data: VectorDataModule
    stages: list[Stage]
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
        work = [stage.work for stage in self.stages]
        return fit_alone(self.module, self.data.dataset, self.data.options, work, self.steps)


@dataclass
class Recipe(Settings):
    __doc__ = Settings.__doc__

    def __post_init__(self) -> None:
        super().__post_init__()
        if checks.one_of("task", self.task, None, *TASKS):
            self._refuse_unused(TASKS[str(self.task)])

    def assemble(self, data: VectorDataModule, show_progress: bool = False) -> Run:
        """Choose what was left open, and build the parts of the run. ``data`` stays as it is."""
        from cdl_lightning.training.callbacks.stages import as_callback
        from cdl_lightning.training.simcdl import SimCDL

        arguments, work, steps = self._parts(data.dataset, data.options, show_progress)
        return Run(SimCDL(**arguments), data, [*map(as_callback, work)], steps)

    def fit_quietly(self, dataset: Dataset, options: DataOptions) -> Model:
        """The model that the assembled run would give, without importing Lightning."""
        arguments, work, steps = self._parts(dataset, options, show_progress=False)
        return fit_alone(Pretrainer(**arguments), dataset, options, work, steps)

    def _parts(
        self, dataset: Dataset, options: DataOptions, show_progress: bool
    ) -> tuple[dict[str, Any], list[Work], int]:
        """SimCDL's arguments, the stages, and the steps of pretraining."""
        task = self._task_for(dataset)
        self._refuse_unused(task)
        uses_labels = task.uses_labels or self.positives == "class"
        dataset = dataset if uses_labels else dataset.without_labels()
        if not self.starts_from("data", "random"):  # A basis belongs to the input's own columns.
            options = options.filled(preprocessing=Preprocessing(unit=task.uses_labels))
        plan = task.plan(dataset, options, self, lambda it: bar(it, "choosing", show_progress))
        if self.shapes_pretraining and self.steps is None and not plan.pretraining.steps:
            raise ValueError(
                f"the task '{task.name}' pretrains only if you set steps, so it does not use "
                + " or ".join(self.changed(*PRETRAINING))
            )
        layer, refinement = self._layer(dataset, plan), self._refinement(plan)
        chosen = {
            "n_atoms": layer.n_atoms,
            "coder": coder_text(layer.coder),
            "preprocessing": str(plan.data.preprocessing),
            "refinement_passes": refinement.settings.n_iter,
            "training_rows": len(dataset.rows),
            **plan.chosen,
        }
        defaults = {name: value for name, value in vars(plan.data).items() if name != "seed"}
        goal = Goal(task.name, plan.evaluate, defaults, uses_labels, plan.guesses, chosen)
        settings = asdict(plan.pretraining) | self.changed("steps", *PRETRAINING)
        steps = settings.pop("steps") * (not self.fixed)
        start = "random" if self.starts_from("random") else "data"
        stages = [*plan.before, refinement, *plan.after]
        if (
            not plan.before
            and not self.fixed
            and (steps or refinement.settings.n_iter or plan.after)
        ):
            stages.append(AtomRevival())  # Atoms in groups are refilled by their own K-SVD.
        return settings | {"layer": layer, "start": start, "goal": goal}, stages, steps

    def _task_for(self, dataset: Dataset) -> Task:
        if dataset.kind == "rows":
            return TASKS[self.task or ("features" if dataset.classes is None else "classify")]
        if self.task not in (None, series.TASK.name):
            raise ValueError(f"{dataset.name} is a recording, for which the only task is 'detect'")
        return series.TASK

    def _refuse_unused(self, task: Task) -> None:
        for other in TASKS.values():
            if unused := sorted(self.changed(*other.own_settings).keys() - set(task.own_settings)):
                raise ValueError(
                    f"the task '{task.name}' does not use {' or '.join(unused)}: leave it out, or "
                    f"choose the task '{other.name}'"
                )

    def _refinement(self, plan: Plan) -> KSVDRefinement:
        usual = plan.refinement
        n_iter = 0 if self.fixed else usual.n_iter if self.refine_iter is None else self.refine_iter
        return KSVDRefinement(
            n_iter, self.refine_method, usual.batch_size, self.penalty, usual.trim, plan.refit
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
