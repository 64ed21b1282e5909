"""The plans of the two tasks that need no labels and give only codes."""

import math
from collections.abc import Callable

import numpy as np

from cdl_lightning.coders import OMP
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.ksvd import mini_batch_size
from cdl_lightning.dictionary.layer import default_sparsity
from cdl_lightning.jobs.features.stages import learn_readable_atoms, revive_unused_atoms
from cdl_lightning.jobs.recipe import Recipe, steps_for
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.evaluation import evaluate_reconstruction
from cdl_lightning.training.plan import Plan
from cdl_lightning.training.pretraining import Pretraining

_ROWS_SEEN = 300 * 256


def plan_features(dataset: Dataset, data: DataOptions, recipe: Recipe, progress: bool) -> Plan:
    """NT-Xent with neighbours as positives. K-SVD would trade the features for a low error.

    Non-negative OMP's codes are for reading, so their atoms stay like the rows instead.
    """
    asked = recipe.steps is not None or recipe.asked_of_pretraining(data) or recipe.fixed
    scale = Preprocessing(centre=True, scale="columns" if data.has_mixed_units(dataset) else "none")
    augment = [Noise(0.6)] if recipe.positives == "views" else []
    data = data.filled(preprocessing=scale, augment=augment, batch_size=256)
    width = data.n_features(dataset)
    n_atoms = recipe.n_atoms or max(
        recipe.sparsity or 2, min(128, len(dataset.rows) // 2, 8 * width)
    )
    sparsity, refinement = default_sparsity(2 * width, n_atoms), recipe.refinement(0)
    if isinstance(recipe.coder, OMP) and recipe.coder.non_negative and not asked:
        stages = refinement, learn_readable_atoms, revive_unused_atoms
        return Plan(data, n_atoms, sparsity, stages, evaluate_reconstruction)
    most_steps = min(1500, math.ceil(_ROWS_SEEN / data.rows_per_step))
    pretraining = Pretraining(
        temperature=0.2,
        positives="neighbours",
        pair_noise=0.0 if recipe.positives == "views" else 1.0,
        learning_rate=0.15 / math.sqrt(width),  # Centred rows bear a high rate.
    )
    steps = steps_for(len(data.split(dataset).train), data, most_steps, epochs=150)
    is_trained = not recipe.fixed and (recipe.steps != 0 or recipe.refine_iter)
    return Plan(
        data, n_atoms, sparsity, _and_revival(refinement, is_trained), None, pretraining, steps
    )


def plan_reconstruction(
    dataset: Dataset, data: DataOptions, recipe: Recipe, progress: bool
) -> Plan:
    """Mini-batch K-SVD in the input's units, so that ``codes @ atoms`` is near the rows."""
    data = data.filled(preprocessing=Preprocessing(), augment=[])
    n_rows, width = len(data.split(dataset).train), data.n_features(dataset)
    n_atoms = recipe.n_atoms or max(recipe.sparsity or 1, min(256, 4 * width, n_rows // 4))
    batch = mini_batch_size(n_atoms)
    n_iter = int(np.clip(round(300 * batch / n_rows), 1, 30))
    is_trained = not recipe.fixed and (recipe.steps or recipe.refine_iter != 0)
    stages = _and_revival(recipe.refinement(n_iter, refit=True, batch_size=batch), is_trained)
    pretraining = Pretraining(reconstruction=10.0)
    return Plan(data, n_atoms, default_sparsity(width, n_atoms), stages, None, pretraining)


def _and_revival(refinement: Callable, is_trained: object) -> tuple[Callable, ...]:
    return (refinement, revive_unused_atoms) if is_trained else (refinement,)
