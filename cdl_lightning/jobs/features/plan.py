"""The plans of the two tasks that need no labels and give only codes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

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
_MOST_UPDATES, _TOLERANCE = 300, 0.005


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
    after = (refinement, revive_unused_atoms) if is_trained else (refinement,)
    return Plan(data, n_atoms, sparsity, after, None, pretraining, steps)


@dataclass
class LearnerRecipe(Recipe):
    """A Recipe with the two settings that only ``DictionaryLearner`` has."""

    max_iter: int | None = None
    positive_dict: bool = False


def usual_n_atoms(width: int, sparsity: int | None, most: int = 256) -> int:
    return max(sparsity or 1, min(256, 4 * width, most))


def plan_reconstruction(
    dataset: Dataset, data: DataOptions, recipe: Recipe, progress: bool
) -> Plan:
    """Mini-batch K-SVD in the input's units, so that ``codes @ atoms`` is near the rows."""
    data = data.filled(preprocessing=Preprocessing(), augment=[])
    n_rows, width = len(data.split(dataset).train), data.n_features(dataset)
    n_atoms = recipe.n_atoms or usual_n_atoms(width, recipe.sparsity, n_rows // 4)
    batch, tolerance = mini_batch_size(n_atoms), _TOLERANCE if recipe.refine_iter is None else 0
    own = recipe if isinstance(recipe, LearnerRecipe) else LearnerRecipe()
    most = max(1, round(_MOST_UPDATES * min(batch / n_rows, 1)))
    most, positive = most if own.max_iter is None else own.max_iter, own.positive_dict
    refinement = recipe.refinement(
        most, True, batch_size=batch, tolerance=tolerance, positive=positive
    )
    stages: tuple[Callable, ...] = (refinement,)
    if not recipe.fixed and (recipe.steps or (most and recipe.refine_iter != 0)):
        stages += (partial(revive_unused_atoms, positive=positive),)
    pretraining = Pretraining(reconstruction=10.0)
    return Plan(data, n_atoms, default_sparsity(width, n_atoms), stages, None, pretraining)
