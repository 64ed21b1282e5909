"""Detection: an ensemble of one-atom codes, whose residual is the distance to a prototype.

Clean rows get a few large members, which follow the data closely. Contaminated rows get many tiny
ones that drop their worst-fitted rows, and so have no atom to spare for the outliers.
"""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.jobs.detection.columns import find_fault_codes, find_identifiers
from cdl_lightning.jobs.detection.stages import (
    assign_to_members,
    fit_detector,
    redraw_from_usual_rows,
)
from cdl_lightning.jobs.recipe import USUAL_CONTAMINATION, Job, Recipe
from cdl_lightning.jobs.settings import MOST_NUMBERS, WHOLE_PIPELINE
from cdl_lightning.model.model import Model
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import DictionaryPlan, Plan
from cdl_lightning.training.state import StageFunction

if TYPE_CHECKING:
    from cdl_lightning.report.summary import Section

# Clean rows get a few large members. Contaminated ones get many that have no room for anomalies.
_CLEAN_MEMBERS = 16
_MOST_CLEAN_ATOMS = 512
# The number of atoms in each member for contaminated rows.
_CONTAMINATED_SIZES = (2, 3, 3, 4, 5, 6, 8, 8) * 12
# A user's n_atoms is divided into members of about this size, unless they would be too many.
_ATOMS_PER_MEMBER = 4
_BAG_ROWS_PER_ATOM = 4
_SMALLEST_BAG = 48
# The share of a contaminated bag's rows that each update leaves out.
_TRIM = 0.25
_REFINEMENT_PASSES = 3
# A first ensemble on contaminated rows only has to show which of them are usual.
_FIRST_PASSES = 1
# With this constant appended, the residual of one atom is a distance, and not an angle.
_CONSTANT = 3.0
# The z-scores at which the soft clipping of a table's cells begins.
_CLEAN_CLIPPING = 10.0
_CONTAMINATED_CLIPPING = 1.5
# Identifiers and the codes of faults are sought in so many rows.
_INSPECTED_ROWS = 8000


class Detection(Job):
    """Anomalies among rows: each member learns from its own bag, and then the head is fitted."""

    title = "the task 'detect'"
    accepts = WHOLE_PIPELINE | {"contamination", "novelty"}

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        is_clean = recipe.novelty
        preprocessing = _preprocessing(dataset, is_clean, options.seed)
        defaults = DataOptions(val_fraction=0.0, preprocessing=preprocessing, augment=[Noise()])
        options = options.with_defaults(defaults)

        sizes = _member_sizes(dataset, options, recipe)
        bag_size = max(_SMALLEST_BAG, _BAG_ROWS_PER_ATOM * max(sizes))
        restart = recipe.starts_from("data") and not recipe.steps
        stages: list[StageFunction] = [
            partial(assign_to_members, sizes=sizes, bags=bag_size, restart=restart)
        ]
        if not is_clean:
            stages.append(recipe.refinement(_FIRST_PASSES, has_groups=True, trim=_TRIM))
            stages.append(partial(redraw_from_usual_rows, bag_size=bag_size, restart=restart))
        trim = 0.0 if is_clean else _TRIM
        refinement = recipe.refinement(_REFINEMENT_PASSES, has_groups=True, trim=trim)
        contamination = float(recipe.contamination or USUAL_CONTAMINATION)
        return Plan(
            data=options,
            dictionary=DictionaryPlan(n_atoms=sum(sizes)),
            stages=(*stages, refinement),
            final_stage=partial(fit_detector, contamination=contamination, is_clean=is_clean),
        )

    def report(self, model: Model, dataset: Dataset) -> Iterable["Section"]:
        from cdl_lightning.jobs.detection.report import sections

        return sections(model, dataset)


def _preprocessing(dataset: Dataset, is_clean: bool, seed: int) -> Preprocessing:
    """Contaminated rows have their tails tamed, so that no outlier draws an atom to itself."""
    if dataset.schema.image_shape:  # Pixels have one unit, and many are nearly constant.
        return Preprocessing(centre=True, scale="common", compress=not is_clean, constant=_CONSTANT)
    raw = dataset.rows.sample(numpy_stream(seed, "columns"), _INSPECTED_ROWS).raw().numpy()
    return Preprocessing(
        deviations=_CLEAN_CLIPPING if is_clean else _CONTAMINATED_CLIPPING,
        constant=_CONSTANT,
        identifiers=find_identifiers(raw, dataset.schema),
        fault_codes=find_fault_codes(raw, dataset.schema, is_clean),
    )


def _member_sizes(dataset: Dataset, options: DataOptions, recipe: Recipe) -> list[int]:
    """The number of atoms in each member. By default none has more atoms than its bag has rows."""
    if recipe.n_atoms:
        return _divide_atoms(recipe.n_atoms, is_clean=recipe.novelty)

    largest_bag = max(1, len(options.split(dataset).train.distinct()) // 2)
    if not recipe.novelty:
        return [min(size, largest_bag) for size in _CONTAMINATED_SIZES]
    most_by_memory = max(2, MOST_NUMBERS // (_CLEAN_MEMBERS * options.n_features(dataset)))
    return [min(_MOST_CLEAN_ATOMS, largest_bag, most_by_memory)] * _CLEAN_MEMBERS


def _divide_atoms(n_atoms: int, is_clean: bool) -> list[int]:
    """The sizes of two or more members that share the user's ``n_atoms`` evenly."""
    if n_atoms < 2:
        raise ValueError("a detector needs n_atoms of at least 2, one for each of two members")
    most_members = _CLEAN_MEMBERS if is_clean else len(_CONTAMINATED_SIZES)
    n_members = min(most_members, max(2, n_atoms // _ATOMS_PER_MEMBER))
    return [len(part) for part in np.array_split(range(n_atoms), n_members)]
