"""Detection in a recording: a few prototypes for each aspect of each channel's windows."""

from functools import partial

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.jobs.detection.stages import assign_to_members
from cdl_lightning.jobs.recipe import PRETRAINING, Recipe
from cdl_lightning.jobs.recordings.threshold import evaluate_series
from cdl_lightning.jobs.recordings.windows import N_FOLDS, Windows
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.plan import Plan

# The most atoms of a member, if the recording is clean and if it is not.
_ATOMS = {"shape": (128, 128), "roughness": (16, 16), "amplitude": (4, 4), "level": (8, 1)}
_WINDOWS_PER_ATOM = 16
_UNUSED_OPTIONS = ("val_fraction", "preprocessing", "augment")
_UNUSED = ("n_atoms", "sparsity", "coder", "start", "steps", "penalty", *PRETRAINING)


def plan(dataset: Dataset, data: DataOptions, recipe: Recipe, progress: bool) -> Plan:
    given = (name for name in _UNUSED_OPTIONS if getattr(data, name) is not None)
    if unused := [*recipe.changed(*_UNUSED), *given]:
        raise ValueError(f"a recording's detector does not use {' or '.join(unused)}: leave it out")
    windows, sizes, bags = Windows.of(dataset.rows), [], []
    for view, starts, first in zip(windows.views, windows.starts, windows.firsts, strict=False):
        for fold in range(N_FOLDS):
            bags.append(first + windows.apart_from(fold, starts, view.span).nonzero()[0])
            most = _ATOMS[view.aspect][not recipe.novelty]
            sizes.append(max(1, min(most, len(bags[-1]) // _WINDOWS_PER_ATOM)))
    data = data.filled(val_fraction=0.0, preprocessing=Preprocessing(), augment=[])
    stages = partial(assign_to_members, sizes=sizes, bags=bags), recipe.refinement(3)
    evaluate = partial(evaluate_series, contamination=recipe.contamination, clean=recipe.novelty)
    chosen = {"preprocessing": "the shape, roughness, amplitude and level of windows"}
    return Plan(data, sum(sizes), 1, stages, evaluate, chosen=chosen)
