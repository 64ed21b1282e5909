"""The defaults of each task, chosen from the training rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from cdl_lightning.data.preprocessing import Preprocessing, has_mixed_units
from cdl_lightning.dictionary.layer import default_sparsity
from cdl_lightning.dictionary.refinement import mini_batch_size
from cdl_lightning.tasks.selection import choose_classifier
from cdl_lightning.training.datamodule import VectorDataModule
from cdl_lightning.training.stages.assignment import (
    AtomAssignment,
    EnsembleAssignment,
    class_sizes,
)
from cdl_lightning.training.stages.stage import Stage
from cdl_lightning.training.views import Noise

if TYPE_CHECKING:
    from cdl_lightning.tasks.recipe import Recipe

Watch = Callable[[list], Iterable]
# Bounds on a default dictionary: in atoms, and in numbers.
_MOST_ATOMS, _MOST_NUMBERS = 4096, 2**24


@dataclass
class Plan:
    """What a task would do, before the user's own settings are laid over it."""

    n_atoms: int
    sparsity: int
    steps: int = 0
    module: dict[str, Any] = field(default_factory=dict)
    assignment: Stage | None = None
    refinement: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)


def _steps(data: VectorDataModule, most: int, laps: int) -> int:
    """``most`` steps, or on few rows just ``laps`` passes over them."""
    return min(most, math.ceil(laps * len(data.split[0]) / data.batch_size))


def features(data: VectorDataModule, recipe: Recipe, watch: Watch) -> Plan:
    """Contrast neighbours. No K-SVD follows: it would trade good features for a low error."""
    sample = data.everything.sample(data.stream("units")).raw()
    mixed = data.image_shape is None and has_mixed_units(sample)
    steps = Preprocessing(centre=True, scale="columns" if mixed else "none")
    data.suggest(preprocessing=steps, augment=[Noise(0.6)])
    n_atoms = recipe.n_atoms or max(
        recipe.sparsity or 2, min(128, len(sample) // 2, 8 * data.n_features)
    )
    module: dict[str, Any] = {"positives": "neighbours", "temperature": 0.2}
    module["learning_rate"] = 0.2 / math.sqrt(data.n_features)  # Centred rows bear a high rate.
    sparsity = default_sparsity(2 * data.n_features, n_atoms)
    return Plan(n_atoms, sparsity, _steps(data, 1500, laps=150), module, refinement={"n_iter": 0})


def reconstruct(data: VectorDataModule, recipe: Recipe, watch: Watch) -> Plan:
    """Mini-batch K-SVD in the input's units, so that ``codes @ atoms`` is close to the rows."""
    data.suggest(preprocessing=Preprocessing(), augment=[])
    n_rows, width = len(data.split[0]), data.n_features
    n_atoms = recipe.n_atoms or max(recipe.sparsity or 1, min(256, 4 * width, n_rows // 4))
    batch = mini_batch_size(n_atoms)
    refinement = {"n_iter": int(np.clip(round(300 * batch / n_rows), 1, 30)), "batch_size": batch}
    module = {"reconstruction": 10.0}
    return Plan(
        n_atoms,
        default_sparsity(width, n_atoms),
        0,
        module,
        refinement=refinement | {"refit": True},
    )


def classify(data: VectorDataModule, recipe: Recipe, watch: Watch) -> Plan:
    """Pretrain, assign, refine for each class; what matters is chosen by cross-validation."""
    data.suggest(val_fraction=0.2, augment=[Noise()])
    sizes, rows = class_sizes(data), data.everything[data.split[0]]
    choice = choose_classifier(
        rows, data.image_shape, data.seed, data.preprocessing, recipe.sparsity, watch
    )
    data.suggest(preprocessing=choice.preprocessing)
    most = max(len(sizes), min(_MOST_ATOMS, _MOST_NUMBERS // data.n_features))
    # Held-out rows count, as the last refinement learns from them too.
    final_sizes = np.bincount(data.everything.labelled().targets)
    n_atoms = recipe.n_atoms or min(
        most, int(np.minimum(final_sizes, choice.atoms_per_class).sum())
    )
    module = {
        "positives": "class",
        "reconstruction": 10.0,
        "learning_rate": 0.02 / math.sqrt(data.n_features),
    }
    refinement = {"n_iter": 5 if len(rows) < 200_000 else 2, "refit": True}
    assignment, model = AtomAssignment(recipe.assignment), {"joint_share": choice.joint_share}
    sparsity = min(choice.sparsity, n_atoms)
    # With an atom for nearly every row, the rows themselves are the best start there is.
    steps = _steps(data, 100, laps=10) if len(rows) > 2 * n_atoms else 0
    return Plan(n_atoms, sparsity, steps, module, assignment, refinement, model)


def detect(data: VectorDataModule, recipe: Recipe, watch: Watch) -> Plan:
    """An ensemble of one-atom codes, whose residual is the distance to the nearest prototype.

    Clean rows get a few large members, which follow the data closely. Contaminated rows get many
    tiny ones that drop their worst-fitted rows, and so have no atom to spare for the outliers.
    """
    steps = Preprocessing(
        centre=True,
        scale="common" if data.image_shape else "columns",
        compress=not recipe.novelty,
        constant=3.0,
    )
    data.suggest(val_fraction=0.0, preprocessing=steps, augment=[Noise()])
    half = len(data.split[0]) // 2
    if recipe.novelty:
        sizes = [min(512, half, max(2, _MOST_NUMBERS // (16 * data.n_features)))] * 16
    else:
        sizes = [min(size, half) for size in (2, 3, 3, 4, 4, 5, 6, 8) * 12]
    if recipe.n_atoms:
        n_members = min(len(sizes), max(2, recipe.n_atoms // 4))
        sizes = [len(part) for part in np.array_split(range(recipe.n_atoms), n_members)]
    bag_size = max(32, 4 * max(sizes))
    assignment = EnsembleAssignment(sizes, bag_size, recipe.contamination, restart=recipe.restarts)
    refinement = {"n_iter": 3, "trim": 0.0 if recipe.novelty else 0.25}
    return Plan(sum(sizes), 1, 0, {}, assignment, refinement)


PLANS = {plan.__name__: plan for plan in (features, reconstruct, classify, detect)}
