"""The plan of a table's classifier."""

from functools import partial

import numpy as np

from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.groups import share_atoms
from cdl_lightning.jobs.recipe import MOST_NUMBERS, Recipe
from cdl_lightning.jobs.tables.head import FEWEST_ROWS
from cdl_lightning.jobs.tables.stages import learn_metric, place_prototypes
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.plan import Plan
from cdl_lightning.training.pretraining import Pretraining

# The stages need whole rows that end in a constant.
PREPROCESSING = Preprocessing(warp=True, impute=True, constant=2.0)


def plan(data: DataOptions, recipe: Recipe, class_sizes: np.ndarray, width: int) -> Plan:
    n_classes = len(class_sizes)
    most = max(n_classes, min(int(np.clip(96 * n_classes, 512, 1536)), MOST_NUMBERS // width))
    n_atoms = recipe.n_atoms or min(most, int((class_sizes // FEWEST_ROWS).clip(1).sum()))
    share_atoms(n_atoms, class_sizes)  # Refuses too few.
    steps = 25 if recipe.contrast_steps is None else recipe.contrast_steps
    stages = place_prototypes, partial(learn_metric, steps=steps)
    chosen = {"classifier": f"kernel ridge on {n_atoms:,} prototypes"}
    return Plan(data, n_atoms, 1, stages, pretraining=Pretraining(start="random"), chosen=chosen)
