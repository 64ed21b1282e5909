"""The two jobs that need no labels and give only codes."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from cdl_lightning.coders import OMP, ShortlistOMP
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.coding import default_sparsity
from cdl_lightning.jobs.features.stages import (
    learn_dictionary,
    learn_readable_atoms,
    make_positive,
    use_every_atom,
)
from cdl_lightning.jobs.recipe import Job, Recipe
from cdl_lightning.jobs.settings import WHOLE_PIPELINE, steps_for
from cdl_lightning.model.model import Model
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.evaluation import evaluate_reconstruction
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import DictionaryPlan, Plan
from cdl_lightning.training.pretraining import Pretraining
from cdl_lightning.training.state import StageFunction

if TYPE_CHECKING:
    from cdl_lightning.report.summary import Section

_MOST_FEATURE_ATOMS = 128
_FEATURE_ATOMS_PER_COLUMN = 8
_ROWS_PER_FEATURE_ATOM = 2
_FEATURE_BATCH_SIZE = 256
_TEMPERATURE = 0.2
# This is divided by the root of the rows' width. Centred rows bear so high a rate.
_LEARNING_RATE = 0.15
_VIEW_NOISE = 0.6
# Pretraining sees about this many rows, unless that would take too many steps or epochs.
_PRETRAINING_ROWS = 300 * _FEATURE_BATCH_SIZE
_MOST_STEPS = 1500
_MOST_EPOCHS = 150

_MOST_RECONSTRUCTION_ATOMS = 256
_RECONSTRUCTION_ATOMS_PER_COLUMN = 4
_ROWS_PER_RECONSTRUCTION_ATOM = 4
# The weight of the reconstruction term, if the user asks for pretraining.
_RECONSTRUCTION_WEIGHT = 10.0
# A batch has a row for each atom, and at least so many.
_SMALLEST_BATCH = 1024
# Unless the user sets the passes, they end after about so many batches, or after so many passes.
_MOST_BATCHES = 300
_MOST_PASSES = 100
# The limit is lower if there are no held-out rows to end the passes sooner.
_MOST_UNCHECKED_PASSES = 30


class CodesOnly(Job):
    """A job whose model has no head, and whose report shows what the atoms stand for."""

    def report(self, model: Model, dataset: Dataset) -> Iterable["Section"]:
        from cdl_lightning.jobs.features.report import sections

        return sections(model, dataset)


class Features(CodesOnly):
    """NT-Xent with neighbours as positives. K-SVD would trade the features for a low error.

    Non-negative OMP's codes are for reading, so their atoms stay like the rows instead.
    """

    title = "the task 'features'"
    accepts = WHOLE_PIPELINE

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        is_for_reading = _is_for_reading(recipe, options)
        options = options.with_defaults(_feature_options(dataset, options, recipe))
        dictionary = _feature_dictionary(dataset, options, recipe)
        refinement = recipe.refinement(n_iter=0)
        if is_for_reading:
            return Plan(
                data=options,
                dictionary=dictionary,
                stages=(refinement, learn_readable_atoms, use_every_atom),
                final_stage=evaluate_reconstruction,
            )

        pretraining = Pretraining(
            temperature=_TEMPERATURE,
            positives="neighbours",
            pair_noise=0.0 if recipe.positives == "views" else 1.0,
            learning_rate=_LEARNING_RATE / math.sqrt(options.n_features(dataset)),
        )
        most_steps = min(_MOST_STEPS, math.ceil(_PRETRAINING_ROWS / options.rows_per_step))
        steps = steps_for(len(options.split(dataset).train), options, most_steps, _MOST_EPOCHS)
        is_trained = not recipe.fixed and (recipe.steps != 0 or recipe.refine_iter)
        return Plan(
            data=options,
            dictionary=replace(dictionary, pretraining=pretraining, steps=steps),
            stages=(refinement, use_every_atom) if is_trained else (refinement,),
        )


def _is_for_reading(recipe: Recipe, options: DataOptions) -> bool:
    """Whether the coder is non-negative, and no setting asks for pretraining or rules it out."""
    is_non_negative = isinstance(recipe.coder, OMP | ShortlistOMP) and recipe.coder.non_negative
    has_own_settings = recipe.steps is not None or recipe.asked_of_pretraining(options)
    return is_non_negative and not (has_own_settings or recipe.fixed)


def feature_preprocessing(dataset: Dataset, options: DataOptions) -> Preprocessing:
    """Rows are centred, and also standardised if their columns have different units."""
    if options.has_mixed_units(dataset):
        return Preprocessing(centre=True, scale="columns")
    return Preprocessing(centre=True)


def _feature_options(dataset: Dataset, options: DataOptions, recipe: Recipe) -> DataOptions:
    preprocessing = feature_preprocessing(dataset, options)
    # A neighbour differs from its row by itself, but two views of one row need noise.
    augment = [Noise(_VIEW_NOISE)] if recipe.positives == "views" else []
    return DataOptions(batch_size=_FEATURE_BATCH_SIZE, preprocessing=preprocessing, augment=augment)


def _feature_dictionary(dataset: Dataset, options: DataOptions, recipe: Recipe) -> DictionaryPlan:
    width = options.n_features(dataset)
    usual_n_atoms = min(
        _MOST_FEATURE_ATOMS,
        _FEATURE_ATOMS_PER_COLUMN * width,
        len(dataset.rows) // _ROWS_PER_FEATURE_ATOM,
    )
    fewest_atoms = recipe.sparsity or 2
    n_atoms = recipe.n_atoms or max(fewest_atoms, usual_n_atoms)
    return DictionaryPlan(n_atoms=n_atoms, sparsity=default_sparsity(2 * width, n_atoms))


class Reconstruction(CodesOnly):
    """Mini-batch learning in the input's units, so that ``codes @ atoms`` is near the rows."""

    title = "the task 'reconstruct'"
    accepts = WHOLE_PIPELINE | {"positive"}

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        options = options.with_defaults(DataOptions(preprocessing=Preprocessing(), augment=[]))
        width = options.n_features(dataset)
        most_by_rows = len(dataset.rows) // _ROWS_PER_RECONSTRUCTION_ATOM
        usual_n_atoms = min(most_reconstruction_atoms(width), most_by_rows)
        fewest_atoms = recipe.sparsity or 1
        n_atoms = recipe.n_atoms or max(fewest_atoms, usual_n_atoms)

        stages = [_learning_stage(dataset, options, recipe, n_atoms)]
        is_trained = not recipe.fixed and (recipe.steps or recipe.refine_iter != 0)
        if is_trained:
            stages.append(use_every_atom)
        if recipe.positive:
            stages.append(make_positive)
        dictionary = DictionaryPlan(
            n_atoms=n_atoms,
            sparsity=default_sparsity(width, n_atoms),
            pretraining=Pretraining(reconstruction=_RECONSTRUCTION_WEIGHT),
            blends_start=False,
        )
        return Plan(data=options, dictionary=dictionary, stages=tuple(stages))


def most_reconstruction_atoms(width: int) -> int:
    """The default size of a dictionary for rows of this width, if there are plenty of them."""
    return min(_MOST_RECONSTRUCTION_ATOMS, _RECONSTRUCTION_ATOMS_PER_COLUMN * width)


def _learning_stage(
    dataset: Dataset, options: DataOptions, recipe: Recipe, n_atoms: int
) -> StageFunction:
    """``learn_dictionary``, with its batch size and its limit on the passes chosen."""
    # Atoms that few rows use in a batch move far, and so improve fast.
    batch_size = max(_SMALLEST_BATCH, n_atoms)
    stops_early = recipe.refine_iter is None and len(options.split(dataset).held_out) > 0
    most_passes = _MOST_PASSES if stops_early else _MOST_UNCHECKED_PASSES
    affordable_passes = round(_MOST_BATCHES * batch_size / len(dataset.rows))
    n_passes = max(1, min(affordable_passes, most_passes))
    settings = recipe.refinement_settings(n_passes)
    return partial(
        learn_dictionary,
        settings=replace(settings, batch_size=batch_size, all_at_once=True),
        stops_early=stops_early,
        grows=recipe.starts_from("data", "random") and not recipe.steps,
    )
