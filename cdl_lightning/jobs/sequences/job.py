"""Classifying sequences: atoms of their windows, pooled responses, and ridge regression."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.jobs.recipe import Job, Recipe
from cdl_lightning.jobs.sequences.atoms import Crop, learned_atoms, random_atoms, soft_pooled_codes
from cdl_lightning.jobs.sequences.flat_rows import are_better_as_sequences
from cdl_lightning.jobs.sequences.reading import as_sequences
from cdl_lightning.jobs.sequences.stages import fit_ridge, score_by_groups
from cdl_lightning.jobs.sequences.windows import SAMPLED_SEQUENCES, Scales, fit_scales
from cdl_lightning.jobs.settings import PRETRAINING, steps_for
from cdl_lightning.model.model import Model
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import DictionaryPlan, Plan
from cdl_lightning.training.pretraining import Pretraining

if TYPE_CHECKING:
    from cdl_lightning.report.summary import Section

# The pooled codes come from no coder, so they have no sparsity, memory or reconstruction.
_POOLED_PRETRAINING = PRETRAINING - {"pretrain_sparsity", "negatives", "reconstruction"}
SEQUENCE_SETTINGS = _POOLED_PRETRAINING | {
    "n_atoms",
    "start",
    "fixed",
    "refine_iter",
    "val_fraction",
    "augment",
}
_ATOMS_PER_SCALE = 32
_REFINEMENT_PASSES = 3
_VAL_FRACTION = 0.2

# Pretraining adds nothing at the default size, so it runs only if one of its settings is given.
_PRETRAINING_STEPS = 10
_PRETRAINING_EPOCHS = 20
_BATCH_SIZE = 32
_TEMPERATURE = 0.2
# The learning rate, over the typical size of an entry of a unit atom, which is 1 / sqrt(width).
_RELATIVE_LEARNING_RATE = 0.15


class SequenceClassification(Job):
    title = "a model of sequences"
    accepts = SEQUENCE_SETTINGS
    uses_labels = True

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        plan, scales = plan_atoms(dataset, options, recipe)
        method = f"ridge on {plan.method}"
        return replace(
            plan,
            stages=(partial(fit_ridge, scales=scales),),
            final_stage=score_by_groups,
            chosen={"classifier": method, **plan.chosen},
            method=method,
        )

    def report(self, model: Model, dataset: Dataset) -> Iterable["Section"]:
        from cdl_lightning.jobs.sequences.report import sections

        return sections(model, dataset)

    def adopt(self, dataset: Dataset, options: DataOptions) -> Dataset | None:
        if are_better_as_sequences(dataset, options):
            return as_sequences(dataset)
        return None


class PlannedAtoms(NamedTuple):
    plan: Plan
    """It has the atoms and their pretraining, and no stages yet."""
    scales: Scales
    """How sequences become the windows that those atoms code."""


def plan_atoms(dataset: Dataset, options: DataOptions, recipe: Recipe) -> PlannedAtoms:
    """The start that classifying and clustering share: fit the scales, and learn their atoms."""
    if not recipe.starts_from("data", "random"):
        raise ValueError("a model of sequences does not use this start; leave it out")
    # This comes before the defaults are added, since their augmentation would count as a setting.
    pretrains = bool(recipe.asked_of_pretraining(options))
    _, n_channels = dataset.schema.shape
    options = options.with_defaults(_default_options(n_channels))

    train = options.split(dataset).train
    rng = numpy_stream(options.seed, "windows")
    sample = train.cut_short().sample(rng, SAMPLED_SEQUENCES)
    scales, windows = fit_scales(sample.raw().unflatten(1, (-1, n_channels)), rng, sample.targets)

    atoms_per_scale = recipe.n_atoms or _ATOMS_PER_SCALE
    n_passes = _refinement_passes(recipe)
    if recipe.starts_from("random"):
        atoms = random_atoms(scales, atoms_per_scale, rng)
    else:
        atoms = learned_atoms(windows, atoms_per_scale, n_passes, rng)

    steps = steps_for(len(train), options, _PRETRAINING_STEPS, epochs=_PRETRAINING_EPOCHS)
    dictionary = DictionaryPlan(
        atoms=atoms,
        pooling=partial(soft_pooled_codes, scales),
        pretraining=_default_pretraining(dataset, atoms),
        steps=steps if pretrains else 0,
    )
    plan = Plan(
        data=options,
        dictionary=dictionary,
        chosen={"preprocessing": "whitened windows", "refinement_passes": n_passes},
        method=f"the pooled codes of {len(atoms):,} atoms",
    )
    return PlannedAtoms(plan, scales)


def _default_options(n_channels: int) -> DataOptions:
    """The rows are not preprocessed, since the scales standardise them."""
    return DataOptions(
        batch_size=_BATCH_SIZE,
        val_fraction=_VAL_FRACTION,
        preprocessing=Preprocessing(),
        augment=[Crop(n_channels)],
    )


def _refinement_passes(recipe: Recipe) -> int:
    """The passes of K-SVD. Random atoms and fixed ones get none."""
    if recipe.starts_from("random") or recipe.fixed:
        return 0
    if recipe.refine_iter is None:
        return _REFINEMENT_PASSES
    return recipe.refine_iter


def _default_pretraining(dataset: Dataset, atoms: Tensor) -> Pretraining:
    return Pretraining(
        temperature=_TEMPERATURE,
        positives="views" if dataset.classes is None else "class",
        learning_rate=_RELATIVE_LEARNING_RATE / math.sqrt(atoms.shape[1]),
    )
