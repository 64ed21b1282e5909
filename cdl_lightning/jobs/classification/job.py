"""Classifying rows: the choice of classifier, and the plan of the one that compares residuals."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.images import has_edges
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.jobs.classification.contrast import contrast_residuals
from cdl_lightning.jobs.classification.cross_validation import Choice
from cdl_lightning.jobs.classification.pseudo_labels import pseudo_label
from cdl_lightning.jobs.classification.selection import choose_classifier, looks_like_table
from cdl_lightning.jobs.recipe import Job, Recipe
from cdl_lightning.jobs.settings import (
    DICTIONARY,
    MOST_ATOMS,
    MOST_NUMBERS,
    REFINEMENT,
    WHOLE_PIPELINE,
    steps_for,
)
from cdl_lightning.jobs.tables.head import PrototypeClassifier
from cdl_lightning.jobs.tables.stages import TABLE_PREPROCESSING, plan_table
from cdl_lightning.model.model import Model
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.fit_data import PseudoLabels
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import DictionaryPlan, Plan
from cdl_lightning.training.pretraining import Pretraining
from cdl_lightning.training.stages import assign_to_classes, class_quotas

if TYPE_CHECKING:
    from cdl_lightning.report.summary import Section

# Any of these asks for the classifier by residuals. A table's has n_atoms too: its prototypes.
_RESIDUAL_SETTINGS = (DICTIONARY | REFINEMENT | {"assignment"}) - {"n_atoms"}
# These rows choose the contrast's checkpoint, calibrate the model and give its score.
_HELD_OUT_SHARE = 0.2
# Whether rows are a table's is judged by this many of them.
_JUDGED_ROWS = 2000

_KSVD_PASSES = 5
# From this many rows on, fewer passes of K-SVD are enough.
_MANY_ROWS = 250_000
_KSVD_PASSES_ON_MANY_ROWS = 2

# With pseudo-labels, a class has an atom for every so many rows, within these limits.
_PSEUDO_LABELLED_ROWS_PER_ATOM = 10
_PSEUDO_LABELLED_ATOM_LIMITS = (3, 12)
_PSEUDO_LABELLED_SPARSITY = 2

# A default contrast takes no more than this many multiply-adds for each row of its batches.
_CONTRAST_WORK = 2 * 10**7
_USUAL_CONTRAST_STEPS = 120
# If fewer steps than this are affordable, none is taken.
_MIN_CONTRAST_STEPS = 100
# A user who asks for a small dictionary gains most from the contrast, which may then run longer.
_MAX_CONTRAST_STEPS = 1000
_LONG_CONTRAST_WORK_FACTOR = 6
# With fewer rows for each atom, K-SVD already tells the training rows apart.
_MIN_ROWS_PER_CONTRASTED_ATOM = 3


class Classification(Job):
    title = "the task 'classify'"
    accepts = WHOLE_PIPELINE | {"assignment", "contrast_steps"}
    uses_labels = True

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        """Choose the classifier, add any pseudo-labels, and plan the fit of that kind."""
        pretrains = bool(recipe.asked_of_pretraining(options))
        notes = _notes_on_pretraining_a_table(dataset, options, recipe)
        options = options.with_defaults(
            DataOptions(val_fraction=_HELD_OUT_SHARE, augment=[Noise()])
        )
        split = options.split(dataset)
        may_be_table = not (pretrains or recipe.steps) and _allows_table(dataset, options, recipe)
        choice, accuracy = choose_classifier(
            split.train, dataset.schema, options, recipe, may_be_table, progress
        )

        graph_preprocessing = _graph_preprocessing(dataset, options, choice)
        pseudo_labels = pseudo_label(dataset, split, graph_preprocessing, accuracy, options.seed)
        class_sizes = _class_sizes(dataset, pseudo_labels)
        chosen: dict[str, object] = {}
        if pseudo_labels is not None:
            choice = _robust_to_wrong_labels(choice, class_sizes, recipe)
            n_with_any_label = int((pseudo_labels.final >= 0).sum())
            chosen["pseudo_labels"] = n_with_any_label - len(dataset.rows.labelled())

        options = options.with_defaults(DataOptions(preprocessing=choice.preprocessing))
        width = options.n_features(dataset)
        if choice.is_table:
            plan = plan_table(options, recipe, class_sizes, width)
        else:
            plan = _plan_residuals(options, recipe, choice, class_sizes, width, pretrains)
        chosen = {**plan.chosen, **chosen}
        return replace(plan, pseudo_labels=pseudo_labels, chosen=chosen, notes=notes)

    def report(self, model: Model, dataset: Dataset) -> Iterable["Section"]:
        """Only a table's classifier has a section of its own."""
        from cdl_lightning.jobs.tables.report import sections

        if isinstance(model.head, PrototypeClassifier):
            return sections(model, dataset)
        return ()


def _allows_table(dataset: Dataset, options: DataOptions, recipe: Recipe) -> bool:
    """False for images, and if a setting asks for the atoms of the classifier by residuals."""
    if dataset.schema.image_shape:
        return False
    return not (recipe.changed(_RESIDUAL_SETTINGS) or options.preprocessing)


def _notes_on_pretraining_a_table(
    dataset: Dataset, options: DataOptions, recipe: Recipe
) -> tuple[str, ...]:
    """A note if only the settings of pretraining keep a table from its usual classifier."""
    names = recipe.asked_of_pretraining(options)
    if recipe.steps:
        names.append("steps (or the trainer's max_epochs or max_steps)")
    if not names or not _allows_table(dataset, options, recipe):
        return ()
    sample = dataset.rows.sample(numpy_stream(options.seed, "table"), _JUDGED_ROWS)
    if not looks_like_table(sample.raw(), dataset.schema):
        return ()
    return (
        "A table's usual classifier, kernel ridge regression, has no pretraining, so this run "
        f"classifies by a dictionary's residuals. For the usual one, leave out {', '.join(names)}.",
    )


def _class_sizes(dataset: Dataset, pseudo_labels: PseudoLabels | None) -> np.ndarray:
    """The rows of each class, with any pseudo-labels; without them, a light row counts in part."""
    if pseudo_labels is not None:
        targets = pseudo_labels.for_validation
        return np.bincount(targets[targets >= 0])
    labelled = dataset.rows.labelled()
    weighted_sizes = np.bincount(labelled.targets, labelled.weights.clip(max=1))
    return np.ceil(weighted_sizes).astype(int)


def _graph_preprocessing(dataset: Dataset, options: DataOptions, choice: Choice) -> Preprocessing:
    """The preprocessing under which labels are propagated to neighbours."""
    if choice.is_table or options.has_mixed_units(dataset):
        return TABLE_PREPROCESSING
    if has_edges(dataset.schema.image_shape):
        return Preprocessing(edges=True)
    return Preprocessing(impute=True)


def _robust_to_wrong_labels(choice: Choice, class_sizes: np.ndarray, recipe: Recipe) -> Choice:
    """Few atoms for each class, since more would learn the wrong ones among the pseudo-labels."""
    atoms_per_class = class_sizes.mean() // _PSEUDO_LABELLED_ROWS_PER_ATOM
    return replace(
        choice,
        atoms_per_class=int(np.clip(atoms_per_class, *_PSEUDO_LABELLED_ATOM_LIMITS)),
        sparsity=recipe.sparsity or _PSEUDO_LABELLED_SPARSITY,
        joint_share=0.0,
    )


def _plan_residuals(
    options: DataOptions,
    recipe: Recipe,
    choice: Choice,
    class_sizes: np.ndarray,
    width: int,
    pretrains: bool,
) -> Plan:
    """The plan that assigns atoms to classes, refines them by K-SVD, and contrasts them.

    ``class_sizes`` include the held-out rows, as the refit learns from them too.
    """
    n_rows = int(class_sizes.sum())
    max_atoms = max(len(class_sizes), min(MOST_ATOMS, MOST_NUMBERS // width))
    wanted_atoms = int(np.minimum(class_sizes, choice.atoms_per_class).sum())
    n_atoms = recipe.n_atoms or min(max_atoms, wanted_atoms)
    class_quotas(n_atoms, class_sizes, recipe.assignment)  # This refuses too few, or too many.
    sparsity = min(choice.sparsity, n_atoms, width)

    pretraining = Pretraining(
        positives="class", reconstruction=10.0, learning_rate=0.02 / math.sqrt(width)
    )
    steps = steps_for(n_rows, options, most=100, epochs=10) if pretrains else 0
    dictionary = DictionaryPlan(
        n_atoms=n_atoms, sparsity=sparsity, pretraining=pretraining, steps=steps
    )
    n_passes = _KSVD_PASSES if n_rows < _MANY_ROWS else _KSVD_PASSES_ON_MANY_ROWS
    stages = (
        partial(assign_to_classes, method=recipe.assignment, joint_share=choice.joint_share),
        recipe.refinement(n_passes, has_groups=True, refit=True),
        partial(contrast_residuals, steps=_contrast_steps(recipe, dictionary, n_rows, width)),
    )
    chosen = {"classifier": "the smallest residual of a class's atoms"}
    return Plan(data=options, dictionary=dictionary, stages=stages, chosen=chosen)


def _contrast_steps(recipe: Recipe, dictionary: DictionaryPlan, n_rows: int, width: int) -> int:
    """The user's number of steps, or else as many as are useful and affordable."""
    if recipe.fixed:
        return 0
    if recipe.contrast_steps is not None:
        return recipe.contrast_steps
    if n_rows < _MIN_ROWS_PER_CONTRASTED_ATOM * dictionary.n_atoms:
        return 0

    work_per_step = dictionary.n_atoms * (width + 5 * dictionary.sparsity**2)
    affordable_steps = _CONTRAST_WORK // work_per_step
    if recipe.n_atoms:
        steps = min(_MAX_CONTRAST_STEPS, n_rows, _LONG_CONTRAST_WORK_FACTOR * affordable_steps)
    else:
        steps = min(_USUAL_CONTRAST_STEPS, affordable_steps)
    return steps if steps >= _MIN_CONTRAST_STEPS else 0
