"""The one place where a run is put together, for scripts, the command line and the estimators."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from cdl_lightning import catalog
from cdl_lightning.base import checks
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.coders import OMP, Coder, describe_coder, sparsity_of
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary import bases
from cdl_lightning.dictionary.coding import default_sparsity
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.minibatch import Refinement
from cdl_lightning.dictionary.penalties import ITDB, Penalty
from cdl_lightning.jobs import settings
from cdl_lightning.jobs.run import Run
from cdl_lightning.model.model import Model
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import DictionaryPlan, Plan
from cdl_lightning.training.pretraining import OptimizerChoice, Pretraining, ScheduleChoice
from cdl_lightning.training.stages import refine_atoms
from cdl_lightning.training.state import StageFunction
from cdl_lightning.training.views import Positives
from cdl_lightning.training.without_trainer import fit_without_trainer

if TYPE_CHECKING:
    from cdl_lightning.report.summary import Section
    from cdl_lightning.training.datamodule import VectorDataModule

USUAL_CONTAMINATION = 0.05
_MOST_CONTAMINATION = 0.5


class Job(ABC):
    """One task for one kind of input. ``catalog.JOBS`` lists every subclass."""

    title: ClassVar[str]
    """What messages call it."""
    accepts: ClassVar[frozenset[str]]
    """The fields of ``Recipe`` and ``DataOptions`` that it uses. Setting another is an error."""
    uses_labels: ClassVar[bool] = False
    """Whether it learns classes, and so needs labels. Other jobs get the rows without them."""

    @abstractmethod
    def plan(
        self, dataset: Dataset, options: DataOptions, recipe: "Recipe", progress: bool
    ) -> Plan:
        """Choose what the user left open, and change nothing. ``progress`` allows a bar."""

    def report(self, model: Model, dataset: Dataset) -> Iterable["Section"]:
        """The sections with which the model's report opens."""
        return ()

    def adopt(self, dataset: Dataset, options: DataOptions) -> Dataset | None:
        """Plain rows as this job's kind of input, if it would serve them better; else None."""
        return None


def job_for(task: str, input_kind: str) -> Job:
    return catalog.load(catalog.job_path(task, input_kind))()


@dataclass
class Recipe:
    """How to train for a task. Whatever is left as None is chosen from the training rows.

    ``assemble`` turns it into the parts for a Trainer. It is the ``model`` section of a config, and
    a setting that the task does not use is refused.

    >>> from lightning.pytorch import Trainer
    >>> from sklearn.datasets import load_digits
    >>> import cdl_lightning as cdl
    >>> recipe = cdl.Recipe(task="reconstruct", n_atoms=8, sparsity=2, refine_iter=2)
    >>> run = recipe.assemble(cdl.VectorDataModule(load_digits().data[:100]))
    >>> settings = run.trainer_settings() | {"logger": False, "enable_checkpointing": False}
    >>> trainer = Trainer(callbacks=run.stages, enable_progress_bar=False, **settings)
    >>> trainer.fit(run.module, run.data)
    >>> run.module.model
    Model(task='reconstruct', n_atoms=8)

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
        for name in ("n_atoms", "sparsity", "n_clusters"):
            self._check_count(name, least=1)
        for name in ("steps", "refine_iter", "contrast_steps"):
            self._check_count(name, least=0)
        if self.coder is not None and self.sparsity is not None:
            raise ValueError("give either sparsity or a coder, which has its own settings")
        checks.one_of("assignment", self.assignment, "hungarian", "greedy")
        checks.one_of("refine_method", self.refine_method, "approximate", "exact")
        if self.contamination is not None:
            checks.positive("contamination", self.contamination)
            if self.contamination > _MOST_CONTAMINATION:
                raise ValueError(f"contamination must be at most 0.5, got {self.contamination!r}")
        checks.one_of("task", self.task, None, *catalog.tasks())
        if self.fixed:
            self._refuse_training()

    def assemble(self, data: "VectorDataModule", show_progress: bool = False) -> Run:
        """Choose what was left open, and build the ``Run`` whose parts a Trainer takes.

        Args:
            data: The rows and their options. It stays as it is.
            show_progress: Whether a long search for settings shows a bar.
        """
        plan, layer = self._plan(data.dataset, data.options, show_progress)
        checks.warn(plan.notes)
        return Run.of(plan, layer, data, copy.deepcopy(self.negatives))

    def fit_quietly(self, dataset: Dataset, options: DataOptions) -> Model:
        """The model that the assembled run would give, without importing Lightning.

        :meta private:
        """
        plan, layer = self._plan(dataset, options, show_progress=False)
        return fit_without_trainer(dataset, options, plan, layer, copy.deepcopy(self.negatives))

    def best_reading(self, dataset: Dataset, options: DataOptions) -> Dataset:
        """``dataset``, or its rows as another kind of input if that kind's job does better.

        Only a run with no settings is changed so, since a setting belongs to one job.

        :meta private:
        """
        if dataset.kind != "rows" or self._user_settings(options) - {"val_fraction"}:
            return dataset
        task = self._task_for(dataset)
        for entry in catalog.JOBS:
            if entry.task == task and entry.input_kind != "rows":
                adopted = job_for(task, entry.input_kind).adopt(dataset, options)
                if adopted is not None:
                    return adopted
        return dataset

    def changed(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of these settings that differ from their defaults, with their values.

        :meta private:
        """
        changed = {}
        for setting in fields(self):
            value = getattr(self, setting.name)
            is_array = getattr(value, "ndim", 0) > 0
            if setting.name in names and (is_array or value != setting.default):
                changed[setting.name] = value
        if changed.get("contamination") == USUAL_CONTAMINATION:  # Configs write it for any task.
            del changed["contamination"]
        return changed

    def asked_of_pretraining(self, options: DataOptions) -> list[str]:
        """The names of the user's settings that only pretraining would use.

        :meta private:
        """
        names = list(self.changed(settings.PRETRAINING - {"steps"}))
        if options.augment:
            names.append("augment")
        return names

    def starts_from(self, *names: str) -> bool:
        """Whether ``start`` is one of these words, and not another word or an array.

        :meta private:
        """
        return isinstance(self.start, str) and self.start in names

    def refinement(
        self, n_iter: int, *, has_groups: bool = False, refit: bool = False, trim: float = 0.0
    ) -> StageFunction:
        """The K-SVD stage, with ``n_iter`` passes unless the user has set their number.

        :meta private:
        """
        refinement = replace(self.refinement_settings(n_iter, has_groups), trim=trim)
        return partial(refine_atoms, settings=refinement, refit=refit)

    def refinement_settings(self, n_iter: int, has_groups: bool = False) -> Refinement:
        """The user's settings for K-SVD. ``has_groups`` says whether the atoms are in groups.

        :meta private:
        """
        if isinstance(self.penalty, ITDB) and not has_groups:
            raise ValueError("ITDB compares classes, and this task has none")
        if self.fixed:
            n_iter = 0
        elif self.refine_iter is not None:
            n_iter = self.refine_iter
        unused = self.changed({"penalty", "refine_method"})
        if unused and not n_iter and self.refine_iter != 0:
            raise ValueError(f"this run does not use {' or '.join(unused)}: set refine_iter")
        return Refinement(n_iter, self.refine_method, penalty=self.penalty, positive=self.positive)

    def _refuse_training(self) -> None:
        """Refuse the settings that would change a fixed start. A count of 0 changes nothing."""
        counts = {"steps", "refine_iter", "contrast_steps"}
        changed = self.changed(settings.PRETRAINING | settings.REFINEMENT | counts)
        unused = [name for name, value in changed.items() if name not in counts or value]
        if unused:
            raise ValueError(
                f"fixed keeps the start as it is, so it does not use {' or '.join(unused)}"
            )

    def _check_count(self, name: str, least: int) -> None:
        if getattr(self, name) is not None:
            setattr(self, name, checks.whole(name, getattr(self, name), least))

    def _plan(
        self, dataset: Dataset, options: DataOptions, show_progress: bool
    ) -> tuple[Plan, DictionaryLayer | None]:
        """The job's plan with the user's settings in it, and the layer if it has a dictionary."""
        task = self._task_for(dataset)
        job = job_for(task, dataset.kind)
        self._refuse_unused_settings(job, dataset.kind, options)
        if job.uses_labels:
            dataset.class_sizes()  # This refuses labels that are missing or cannot be learned.
        uses_labels = job.uses_labels or self.positives == "class"
        if not uses_labels:
            dataset = dataset.without_labels()
        if not self.starts_from("data", "random"):  # A basis belongs to the input's own columns.
            plain = Preprocessing(unit=job.uses_labels)
            options = options.with_defaults(DataOptions(preprocessing=plain))

        plan = job.plan(dataset, options, self, show_progress)
        plan = replace(plan, task=task, uses_labels=uses_labels)
        layer = None
        if plan.dictionary is not None:
            dictionary = self._with_pretraining(plan.dictionary, task, options)
            layer = self._layer(dictionary, dataset, plan.data)
            plan = replace(plan, dictionary=dictionary)
        if options.batch_size is not None and not plan.steps:
            note = "batch_size applies to pretraining, for which this run plans no steps."
            plan = replace(plan, notes=(*plan.notes, note))
        return replace(plan, chosen=_choices(plan, layer, dataset)), layer

    def _task_for(self, dataset: Dataset) -> str:
        allowed = catalog.tasks(dataset.kind)
        if self.task is None:
            has_labels = dataset.classes is not None
            return "classify" if has_labels and "classify" in allowed else allowed[0]
        if self.task not in allowed and dataset.kind == "rows":
            raise ValueError(
                f"the task {self.task!r} needs a recording: name the column of times with "
                "--data.time, or give a pattern's length in steps with --data.window"
            )
        if self.task not in allowed:
            tasks = " or ".join(map(repr, allowed))
            raise ValueError(
                f"{dataset.name} is read as {dataset.kind!r}: the task must be {tasks}"
            )
        return self.task

    def _user_settings(self, options: DataOptions) -> set[str]:
        """The names of all that the user has set and some job could refuse."""
        own_names = {setting.name for setting in fields(self)} - {"task"}
        data_names = {name for name in settings.DATA if getattr(options, name) is not None}
        return self.changed(own_names).keys() | data_names

    def _refuse_unused_settings(self, job: Job, input_kind: str, options: DataOptions) -> None:
        unused = self._user_settings(options) - job.accepts
        if not unused:
            return
        advice = "leave it out"
        for task in catalog.tasks(input_kind):
            if unused <= job_for(task, input_kind).accepts:
                advice = f"the task '{task}' does"
                break
        raise ValueError(f"{job.title} does not use {' or '.join(sorted(unused))}; {advice}")

    def _with_pretraining(
        self, plan: DictionaryPlan, task: str, options: DataOptions
    ) -> DictionaryPlan:
        """The job's plan, with the user's settings of pretraining in place of its own."""
        steps = plan.steps if self.steps is None else self.steps
        if self.fixed:
            steps = 0
        unused = self.asked_of_pretraining(options)
        if unused and not steps and self.steps is None:
            raise ValueError(
                f"the task '{task}' pretrains only if you set steps, so it does not use "
                + " or ".join(unused)
            )
        changes = self.changed(settings.PRETRAINING - {"steps", "negatives"})
        if Pretraining.has_own_rate(self.optimizer):  # The job's rate must not replace that one.
            changes["learning_rate"] = self.learning_rate
        if self.starts_from("random"):
            changes["start"] = "random"
        return replace(
            plan,
            steps=steps,
            pretraining=replace(plan.pretraining, **changes),
            encoder=plan.encoder if steps else None,
        )

    def _layer(
        self, plan: DictionaryPlan, dataset: Dataset, options: DataOptions
    ) -> DictionaryLayer:
        width = options.n_features(dataset)
        if plan.atoms is not None:
            return DictionaryLayer.from_atoms(plan.atoms, OMP(plan.sparsity))
        if self.starts_from("data", "random"):
            coder = self.coder or OMP(self.sparsity or plan.sparsity)
            generator = torch_stream(options.seed, "atoms")
            is_complex = dataset.schema.is_complex
            return DictionaryLayer(width, plan.n_atoms, coder, generator, complex=is_complex)

        atoms = self.start
        if isinstance(self.start, str):
            train = options.preprocess(dataset, options.split(dataset)).train
            rows, _ = train.sample(numpy_stream(options.seed, "basis")).load()
            shape = dataset.schema.image_shape
            size = shape if shape and math.prod(shape) == width else width
            atoms = bases.by_name(self.start, size, rows, self.n_atoms)
        elif self.n_atoms not in (None, len(atoms)):
            raise ValueError(f"n_atoms={self.n_atoms}, but the start has {len(atoms)} atoms")
        sparsity = self.sparsity or default_sparsity(width, len(atoms))
        return DictionaryLayer.from_atoms(atoms, self.coder or OMP(sparsity))


def _choices(plan: Plan, layer: DictionaryLayer | None, dataset: Dataset) -> dict[str, object]:
    """For the summary: what every run chooses, and then the job's own choices."""
    chosen: dict[str, object] = {}
    if layer is not None and plan.dictionary is not None:
        chosen["n_atoms"] = layer.n_atoms
        if plan.dictionary.pooling is None:
            chosen["sparsity"] = sparsity_of(layer.coder)
            chosen["coder"] = str(describe_coder(layer.coder))
    chosen["preprocessing"] = str(plan.data.preprocessing)
    chosen["pretraining_steps"] = plan.steps
    chosen["training_rows"] = len(dataset.rows)
    return {**chosen, **plan.chosen}
