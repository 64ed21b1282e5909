"""Detection: an ensemble of one-atom codes, whose residual is the distance to a prototype.

Clean rows get a few large members, which follow the data closely. Contaminated rows get many tiny
ones that drop their worst-fitted rows, and so have no atom to spare for the outliers.
"""

from functools import partial

import numpy as np

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.jobs.detection.stages import assign_to_members, evaluate_detector
from cdl_lightning.jobs.recipe import MOST_NUMBERS, USUAL_CONTAMINATION, Recipe
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.plan import Plan


def plan(dataset: Dataset, data: DataOptions, recipe: Recipe, progress: bool) -> Plan:
    steps = Preprocessing(deviations=10.0 if recipe.novelty else 1.5, constant=3.0)
    if dataset.schema.image_shape:  # Pixels have one unit, and many are nearly constant.
        tamed = not recipe.novelty
        steps = Preprocessing(centre=True, scale="common", compress=tamed, constant=3.0)
    data = data.filled(val_fraction=0.0, preprocessing=steps, augment=[Noise()])
    half = max(1, len(data.split(dataset).train.distinct()) // 2)
    if recipe.novelty:
        sizes = [min(512, half, max(2, MOST_NUMBERS // (16 * data.n_features(dataset))))] * 16
    else:
        sizes = [min(size, half) for size in (2, 3, 3, 4, 5, 6, 8, 8) * 12]
    if recipe.n_atoms:
        if recipe.n_atoms < 2:
            raise ValueError("a detector needs n_atoms of at least 2, one for each of two members")
        n_members = min(len(sizes), max(2, recipe.n_atoms // 4))
        sizes = [len(part) for part in np.array_split(range(recipe.n_atoms), n_members)]
    restart = recipe.starts_from("data") and not recipe.steps
    share = float(recipe.contamination or USUAL_CONTAMINATION)
    assign = partial(assign_to_members, sizes=sizes, bags=max(48, 4 * max(sizes)), restart=restart)
    stages = assign, recipe.refinement(3, trim=0.0 if recipe.novelty else 0.25)
    evaluate = partial(evaluate_detector, contamination=share, clean=recipe.novelty)
    return Plan(data, sum(sizes), 1, stages, evaluate)
