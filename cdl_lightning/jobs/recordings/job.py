"""Detection in a recording: prototypes of its windows, calibrated on held-out ones."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.jobs.detection.stages import assign_to_members
from cdl_lightning.jobs.recipe import Job, Recipe
from cdl_lightning.jobs.recordings.descriptors import N_FOLDS
from cdl_lightning.jobs.recordings.stages import fit_series_head
from cdl_lightning.jobs.recordings.windows import Windows
from cdl_lightning.model.model import Model
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import DictionaryPlan, Plan
from cdl_lightning.training.pretraining import Pretraining

if TYPE_CHECKING:
    from cdl_lightning.report.summary import Section

# The most atoms of a member, for each aspect. A contaminated recording gets one usual level,
# since a second would learn the anomalous one.
_MOST_ATOMS_IF_CLEAN = {"shape": 128, "roughness": 16, "amplitude": 4, "level": 8}
_MOST_ATOMS_IF_CONTAMINATED = _MOST_ATOMS_IF_CLEAN | {"level": 1}
_WINDOWS_PER_ATOM = 16
_REFINEMENT_PASSES = 3


class RecordingDetection(Job):
    title = "a recording's detector"
    accepts = frozenset({"contamination", "novelty", "fixed", "refine_iter", "refine_method"})

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        """Each descriptor gets a member for each fold, whose bag is the windows apart from it."""
        windows = Windows.of(dataset.rows)
        most_atoms = _MOST_ATOMS_IF_CLEAN if recipe.novelty else _MOST_ATOMS_IF_CONTAMINATED
        sizes = []
        bags = []
        for sample, first_row in zip(windows.samples, windows.first_rows[:-1], strict=True):
            descriptor = sample.descriptor
            for fold in range(N_FOLDS):
                is_apart = windows.folds.are_apart(fold, sample.starts, descriptor.span)
                bag = first_row + np.flatnonzero(is_apart)
                n_atoms = min(most_atoms[descriptor.aspect], len(bag) // _WINDOWS_PER_ATOM)
                bags.append(bag)
                sizes.append(max(1, n_atoms))

        defaults = DataOptions(val_fraction=0.0, preprocessing=Preprocessing(), augment=[])
        return Plan(
            data=options.with_defaults(defaults),
            # Each member starts from its own bag, so the layer needs no start from all rows.
            dictionary=DictionaryPlan(n_atoms=sum(sizes), pretraining=Pretraining(start="random")),
            stages=(
                partial(assign_to_members, sizes=sizes, bags=bags),
                recipe.refinement(_REFINEMENT_PASSES, has_groups=True),
            ),
            final_stage=partial(
                fit_series_head, contamination=recipe.contamination, is_clean=recipe.novelty
            ),
            chosen={"preprocessing": "the shape, roughness, amplitude and level of windows"},
        )

    def report(self, model: Model, dataset: Dataset) -> Iterable["Section"]:
        from cdl_lightning.jobs.recordings.report import sections

        return sections(model, dataset)
