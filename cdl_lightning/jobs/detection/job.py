"""Detection: an ensemble of one-atom codes, whose residual is the distance to a prototype.

Clean rows get a few large members, which follow the data closely. Contaminated rows get many tiny
ones that drop their worst-fitted rows, and so have no atom to spare for the outliers.
"""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.jobs.detection.stages import assign_to_members, fit_detector
from cdl_lightning.jobs.recipe import USUAL_CONTAMINATION, Job, Recipe
from cdl_lightning.jobs.settings import MOST_NUMBERS, WHOLE_PIPELINE
from cdl_lightning.model.model import Model
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import DictionaryPlan, Plan

if TYPE_CHECKING:
    from cdl_lightning.report.summary import Section

_CLEAN_MEMBERS = 16
_MOST_CLEAN_ATOMS = 512
_CONTAMINATED_SIZES = (2, 3, 3, 4, 5, 6, 8, 8) * 12
_ROWS_PER_ATOM = 4
_SMALLEST_BAG = 48
# The share of a contaminated bag's rows that each update leaves out.
_TRIM = 0.25
_REFINEMENT_PASSES = 3
# With this constant appended, the residual of one atom is a distance, and not an angle.
_CONSTANT = 3.0


class Detection(Job):
    title = "the task 'detect'"
    accepts = WHOLE_PIPELINE | {"contamination", "novelty"}

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        preprocessing = _preprocessing(dataset, is_clean=recipe.novelty)
        defaults = DataOptions(val_fraction=0.0, preprocessing=preprocessing, augment=[Noise()])
        options = options.with_defaults(defaults)
        sizes = _member_sizes(dataset, options, recipe)
        assignment = partial(
            assign_to_members,
            sizes=sizes,
            bags=max(_SMALLEST_BAG, _ROWS_PER_ATOM * max(sizes)),
            restart=recipe.starts_from("data") and not recipe.steps,
        )
        trim = 0.0 if recipe.novelty else _TRIM
        share = float(recipe.contamination or USUAL_CONTAMINATION)
        return Plan(
            data=options,
            dictionary=DictionaryPlan(n_atoms=sum(sizes)),
            stages=(assignment, recipe.refinement(_REFINEMENT_PASSES, has_groups=True, trim=trim)),
            final_stage=partial(fit_detector, share=share, clean=recipe.novelty),
        )

    def report(self, model: Model, dataset: Dataset) -> Iterable["Section"]:
        from cdl_lightning.jobs.detection.report import sections

        return sections(model, dataset)


def _preprocessing(dataset: Dataset, is_clean: bool) -> Preprocessing:
    """Contaminated rows have their tails tamed, so that no outlier draws an atom to itself."""
    if dataset.schema.image_shape:  # Pixels have one unit, and many are nearly constant.
        return Preprocessing(centre=True, scale="common", compress=not is_clean, constant=_CONSTANT)
    return Preprocessing(deviations=10.0 if is_clean else 1.5, constant=_CONSTANT)


def _member_sizes(dataset: Dataset, options: DataOptions, recipe: Recipe) -> list[int]:
    """The number of atoms in each member."""
    if recipe.n_atoms:
        if recipe.n_atoms < 2:
            raise ValueError("a detector needs n_atoms of at least 2, one for each of two members")
        most_members = _CLEAN_MEMBERS if recipe.novelty else len(_CONTAMINATED_SIZES)
        n_members = min(most_members, max(2, recipe.n_atoms // 4))
        return [len(part) for part in np.array_split(range(recipe.n_atoms), n_members)]

    largest_bag = max(1, len(options.split(dataset).train.distinct()) // 2)
    if not recipe.novelty:
        return [min(size, largest_bag) for size in _CONTAMINATED_SIZES]
    affordable = max(2, MOST_NUMBERS // (_CLEAN_MEMBERS * options.n_features(dataset)))
    return [min(_MOST_CLEAN_ATOMS, largest_bag, affordable)] * _CLEAN_MEMBERS
