"""Classification: the choice of classifier, and the plan of the one that compares residuals."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.images import has_edges
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.jobs.classification.contrast import contrast_residuals
from cdl_lightning.jobs.classification.pseudo_labels import pseudo_label
from cdl_lightning.jobs.classification.selection import Choice, choose_classifier
from cdl_lightning.jobs.recipe import MOST_ATOMS, MOST_NUMBERS, Recipe, steps_for
from cdl_lightning.jobs.tables import plan as tables
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.pretraining import Pretraining
from cdl_lightning.training.stages import assign_to_classes, class_quotas
from cdl_lightning.training.state import Plan

# Any of these asks for the classifier by residuals.
_OF_RESIDUALS = (
    "sparsity",
    "coder",
    "fixed",
    "assignment",
    "refine_iter",
    "refine_method",
    "penalty",
)
# A default contrast takes no more than this many multiply-adds for each row of its batches.
_CONTRAST_WORK = 2 * 10**7


def plan(dataset: Dataset, data: DataOptions, recipe: Recipe, progress: bool) -> Plan:
    pretrains = bool(recipe.asked_of_pretraining(data))
    data = data.filled(val_fraction=0.2, augment=[Noise()])
    dataset.class_sizes()  # Refuses labels that cannot be learned.
    split, schema, shape = data.split(dataset), dataset.schema, dataset.schema.image_shape
    asks_for_residuals = recipe.changed("start", *_OF_RESIDUALS) or recipe.steps or pretrains
    may_be_table = not (asks_for_residuals or data.preprocessing or shape)
    choice, accuracy = choose_classifier(split.train, schema, data, recipe, may_be_table, progress)
    for_graph = Preprocessing(edges=has_edges(shape), impute=not has_edges(shape))
    if choice.is_table or data.has_mixed_units(dataset):
        for_graph = tables.PREPROCESSING
    chosen, labelled = {}, dataset.rows.labelled()
    sizes = np.ceil(np.bincount(labelled.targets, labelled.weights.clip(max=1))).astype(int)
    if pseudo_labels := pseudo_label(dataset, split, for_graph, accuracy, data.seed):
        targets = pseudo_labels.for_validation
        sizes = np.bincount(targets[targets >= 0])
        size = int(np.clip(sizes.mean() // 10, 3, 12))  # More atoms would learn the wrong labels.
        sparsity = recipe.sparsity or 2
        choice = replace(choice, atoms_per_class=size, sparsity=sparsity, joint_share=0.0)
        chosen["pseudo_labels"] = int((pseudo_labels.final >= 0).sum()) - len(labelled)
    data = data.filled(preprocessing=choice.preprocessing)
    width = data.n_features(dataset)
    if choice.is_table:
        result = tables.plan(data, recipe, sizes, width)
    else:
        result = _by_residuals(data, recipe, choice, sizes, width)
        result = result if pretrains else replace(result, steps=0)
    return replace(result, pseudo_labels=pseudo_labels, chosen={**result.chosen, **chosen})


def _by_residuals(
    data: DataOptions, recipe: Recipe, choice: Choice, sizes: np.ndarray, width: int
) -> Plan:
    most, n_rows = max(len(sizes), min(MOST_ATOMS, MOST_NUMBERS // width)), int(sizes.sum())
    # Held-out rows count, as the last refinement learns from them too.
    n_atoms = recipe.n_atoms or min(most, int(np.minimum(sizes, choice.atoms_per_class).sum()))
    class_quotas(n_atoms, sizes, recipe.assignment)
    sparsity, contrast_steps = min(choice.sparsity, n_atoms, width), recipe.contrast_steps
    if contrast_steps is None:
        affordable = _CONTRAST_WORK // (n_atoms * (width + 5 * sparsity**2))
        most_steps = min(1000, n_rows, 6 * affordable)
        contrast_steps = most_steps if recipe.n_atoms else min(120, affordable)
        # With fewer than three rows for each atom, the training rows are already told apart.
        if contrast_steps < 100 or n_rows < 3 * n_atoms:
            contrast_steps = 0
    stages = (
        partial(assign_to_classes, method=recipe.assignment, joint_share=choice.joint_share),
        recipe.refinement(5 if n_rows < 250_000 else 2, refit=True),
        partial(contrast_residuals, steps=0 if recipe.fixed else contrast_steps),
    )
    rate = 0.02 / math.sqrt(width)
    pretraining = Pretraining(positives="class", reconstruction=10.0, learning_rate=rate)
    steps = steps_for(n_rows, data, 100, epochs=10)
    chosen = {"classifier": "the smallest residual of a class's atoms"}
    return Plan(data, n_atoms, sparsity, stages, None, pretraining, steps, chosen=chosen)
