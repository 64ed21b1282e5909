"""Classifying sequences: atoms of their windows, pooled responses, and ridge regression."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.schema import Block
from cdl_lightning.data.split import folds
from cdl_lightning.jobs.recipe import Job, Recipe
from cdl_lightning.jobs.sequences.head import (
    Crop,
    Scales,
    fit_scales,
    soft_pooled_codes,
    starting_atoms,
)
from cdl_lightning.jobs.sequences.reading import as_sequences
from cdl_lightning.jobs.sequences.stages import SAMPLED, fit_ridge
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
# Pretraining adds nothing at the default size, so it runs only if one of its settings is given.
_STEPS = 10
_TRIED = 600


class SequenceClassification(Job):
    title = "a model of sequences"
    accepts = SEQUENCE_SETTINGS
    uses_labels = True

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        dataset.class_sizes()  # This refuses labels that cannot be learned.
        plan, scales = plan_atoms(dataset, options, recipe)
        method = f"ridge on {plan.method}"
        return replace(
            plan,
            stages=(partial(fit_ridge, scales=scales),),
            chosen={"classifier": method, **plan.chosen},
            method=method,
        )

    def report(self, model: Model, dataset: Dataset) -> Iterable["Section"]:
        from cdl_lightning.jobs.sequences.report import sections

        return sections(model, dataset)

    def adopt(self, dataset: Dataset, options: DataOptions) -> Dataset | None:
        return as_sequences(dataset) if suits_better(dataset, options) else None


def plan_atoms(dataset: Dataset, options: DataOptions, recipe: Recipe) -> tuple[Plan, Scales]:
    """A plan for the windows' atoms, with no stages; and how sequences become such windows."""
    if not recipe.starts_from("data", "random"):
        raise ValueError("a model of sequences does not use this start; leave it out")
    pretrains = bool(recipe.asked_of_pretraining(options))
    shape = dataset.schema.shape
    defaults = DataOptions(
        batch_size=32, val_fraction=0.2, preprocessing=Preprocessing(), augment=[Crop(shape[1])]
    )
    options = options.with_defaults(defaults)
    train = options.split(dataset).train
    rng = numpy_stream(options.seed, "windows")
    scales, windows = fit_scales(train.sample(rng, SAMPLED).raw().unflatten(1, shape), rng)

    n_iter: int | None = _REFINEMENT_PASSES if recipe.refine_iter is None else recipe.refine_iter
    n_iter = None if recipe.starts_from("random") else 0 if recipe.fixed else n_iter
    atoms = starting_atoms(windows, recipe.n_atoms or _ATOMS_PER_SCALE, n_iter, rng)
    pretraining = Pretraining(
        temperature=0.2,
        positives="views" if dataset.classes is None else "class",
        learning_rate=0.15 / math.sqrt(atoms.shape[1]),
    )
    dictionary = DictionaryPlan(
        atoms=atoms,
        pooling=partial(soft_pooled_codes, scales),
        pretraining=pretraining,
        steps=steps_for(len(train), options, _STEPS, epochs=20) if pretrains else 0,
    )
    plan = Plan(
        data=options,
        dictionary=dictionary,
        chosen={"preprocessing": "whitened windows", "refinement_passes": n_iter or 0},
        method=f"the pooled codes of {len(atoms):,} atoms",
    )
    return plan, scales


def suits_better(dataset: Dataset, data: DataOptions) -> bool:
    """Whether flat rows have a lower Brier score as sequences than by the usual classifier.

    They are tried only if neighbouring columns correlate, and on a sample of the rows.
    """
    schema, rng = dataset.schema, numpy_stream(data.seed, "sequences")
    if dataset.kind != "rows" or dataset.classes is None or len(schema.shape) > 1:
        return False
    if schema.image_shape or schema.categories or schema.calendar or schema.n_features < 16:
        return False
    rows = dataset.rows.labelled().sample(rng, _TRIED)
    x = (rows.raw() - rows.raw().nanmean(0)).nan_to_num()
    if torch.cosine_similarity(x[:, 1:], x[:, :-1], 0).median() < 0.3:
        return False
    fold, errors = folds(rows, 3, rng), []
    for number in np.unique(fold)[: 1 if len(rows) > 300 else 3]:
        train, test = rows[fold != number], rows[fold == number]
        block = Block(train.raw().numpy(), schema, dataset.labels(train))
        part, truth = Dataset.checked(block, unlabelled=None), dataset.labels(test)[:, None]
        if len(np.asarray(part.classes)) < 2:
            return False
        as_signals = Recipe(steps=0).fit_quietly(as_sequences(part), data)
        models = Recipe().fit_quietly(part, data), as_signals
        answers = (m.predict_proba(test.raw().numpy()) - (truth == m.classes) for m in models)
        errors.append([np.square(answer).sum(1) for answer in answers])
    as_rows, as_signals = np.concatenate(errors, 1)
    return bool(as_signals.mean() < as_rows.mean())
