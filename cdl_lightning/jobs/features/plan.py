"""The plans of the two tasks that need no labels and give only codes."""

import math
from collections.abc import Callable
from functools import partial

from cdl_lightning.coders import OMP, ShortlistOMP
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.layer import default_sparsity
from cdl_lightning.jobs.features.stages import (
    learn_dictionary,
    learn_readable_atoms,
    make_positive,
    use_every_atom,
)
from cdl_lightning.jobs.recipe import Recipe, steps_for
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.evaluation import evaluate_reconstruction
from cdl_lightning.training.pretraining import Pretraining
from cdl_lightning.training.state import FitState, Plan

MOST_ATOMS = 256
_ROWS_SEEN = 300 * 256
# A reconstruction takes up to about so many batches, and so many passes: fewer if no held-out
# rows can end it sooner.
_MOST_BATCHES = 300
_MOST_PASSES = 100
_MOST_UNCHECKED_PASSES = 30


def plan_features(dataset: Dataset, data: DataOptions, recipe: Recipe, progress: bool) -> Plan:
    """NT-Xent with neighbours as positives. K-SVD would trade the features for a low error.

    Non-negative OMP's codes are for reading, so their atoms stay like the rows instead.
    """
    asked = recipe.steps is not None or recipe.asked_of_pretraining(data) or recipe.fixed
    scale = Preprocessing(centre=True, scale="columns" if data.has_mixed_units(dataset) else "none")
    augment = [Noise(0.6)] if recipe.positives == "views" else []
    data = data.filled(preprocessing=scale, augment=augment, batch_size=256)
    width = data.n_features(dataset)
    usual = min(128, len(dataset.rows) // 2, 8 * width)
    n_atoms = recipe.n_atoms or max(recipe.sparsity or 2, usual)
    sparsity, refinement = default_sparsity(2 * width, n_atoms), recipe.refinement(0)
    if isinstance(recipe.coder, OMP | ShortlistOMP) and recipe.coder.non_negative and not asked:
        readable = refinement, learn_readable_atoms, use_every_atom
        return Plan(data, n_atoms, sparsity, readable, evaluate_reconstruction)
    most_steps = min(1500, math.ceil(_ROWS_SEEN / data.rows_per_step))
    pretraining = Pretraining(
        temperature=0.2,
        positives="neighbours",
        pair_noise=0.0 if recipe.positives == "views" else 1.0,
        learning_rate=0.15 / math.sqrt(width),  # Centred rows bear a high rate.
    )
    steps = steps_for(len(data.split(dataset).train), data, most_steps, epochs=150)
    is_trained = not recipe.fixed and (recipe.steps != 0 or recipe.refine_iter)
    stages = (refinement, use_every_atom) if is_trained else (refinement,)
    return Plan(data, n_atoms, sparsity, stages, None, pretraining, steps)


def plan_reconstruction(dataset: Dataset, data: DataOptions, recipe: Recipe, _: bool) -> Plan:
    """Mini-batch learning in the input's units, so that ``codes @ atoms`` is near the rows."""
    data = data.filled(preprocessing=Preprocessing(), augment=[])
    n_rows, width = len(dataset.rows), data.n_features(dataset)
    n_atoms = recipe.n_atoms or max(recipe.sparsity or 1, min(MOST_ATOMS, 4 * width, n_rows // 4))
    batch = max(1024, n_atoms)  # Atoms that few rows use in a batch move far, and so improve fast.
    stops_early = recipe.refine_iter is None and len(data.split(dataset).held_out) > 0
    most_passes = _MOST_PASSES if stops_early else _MOST_UNCHECKED_PASSES
    n_iter = max(1, min(round(_MOST_BATCHES * batch / n_rows), most_passes))
    settings = recipe.refinement_settings(n_iter, batch_size=batch, all_at_once=True)
    grows = recipe.starts_from("data", "random") and not recipe.steps
    learn = partial(learn_dictionary, settings=settings, stops_early=stops_early, grows=grows)
    is_trained = not recipe.fixed and (recipe.steps or recipe.refine_iter != 0)
    stages: list[Callable[[FitState], None]] = [learn]
    if is_trained:
        stages.append(use_every_atom)
    if recipe.positive:
        stages.append(make_positive)
    pretraining = Pretraining(reconstruction=10.0)
    return Plan(data, n_atoms, default_sparsity(width, n_atoms), tuple(stages), None, pretraining)
