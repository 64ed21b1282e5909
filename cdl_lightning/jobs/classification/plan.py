"""Classification: K-SVD for each class of signals, prototypes for a table; then contrast."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.edges import has_edges
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.ksvd import Refinement
from cdl_lightning.jobs.classification.pseudo_labels import pseudo_label
from cdl_lightning.jobs.classification.selection import TABLE, Choice, choose_classifier
from cdl_lightning.jobs.tables.stages import ColumnContrast, PrototypeAssignment
from cdl_lightning.tasks.plan import (
    MOST_ATOMS,
    MOST_NUMBERS,
    Plan,
    Pretraining,
    Task,
    Watch,
    steps_for,
)
from cdl_lightning.tasks.settings import Settings
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.evaluation import evaluate_classifier
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.stages.assignment import AtomAssignment
from cdl_lightning.training.stages.contrast import ResidualContrast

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


def plan(dataset: Dataset, data: DataOptions, settings: Settings, watch: Watch) -> Plan:
    data = data.filled(val_fraction=0.2, augment=[Noise()])
    sizes, split, shape = dataset.class_sizes(), data.split(dataset), dataset.schema.image_shape
    may_be_table = not (
        settings.changed(*_OF_RESIDUALS)
        or settings.steps
        or settings.shapes_pretraining
        or data.preprocessing
        or shape
    ) and settings.starts_from("data")
    choice, accuracy = choose_classifier(
        split.train,
        dataset.schema,
        data.seed,
        data.preprocessing,
        settings.sparsity,
        may_be_table,
        watch,
    )
    plain = (
        TABLE if choice.is_table else Preprocessing(has_edges(shape), impute=not has_edges(shape))
    )
    if not choice.is_table and data.has_mixed_units(dataset):
        plain = TABLE
    if guesses := pseudo_label(dataset, split, plain, accuracy, data.seed):
        sizes = np.bincount(guesses.for_validation[guesses.for_validation >= 0])
        size = int(np.clip(sizes.mean() // 10, 3, 12))  # More atoms would learn the wrong guesses.
        choice = replace(
            choice, atoms_per_class=size, sparsity=settings.sparsity or 2, joint_share=0.0
        )
    data = data.filled(preprocessing=choice.preprocessing)
    build = _prototypes if choice.is_table else _residuals
    result = build(data, settings, choice, sizes, data.n_features(dataset))
    if not guesses:
        return result
    n_guessed = int((guesses.final >= 0).sum()) - len(dataset.rows.labelled())
    return replace(result, guesses=guesses, chosen={**result.chosen, "guessed_labels": n_guessed})


def _prototypes(
    data: DataOptions, settings: Settings, choice: Choice, sizes: np.ndarray, width: int
) -> Plan:
    most = max(len(sizes), min(int(np.clip(96 * len(sizes), 512, 1536)), MOST_NUMBERS // width))
    steps = 25 if settings.contrast_steps is None else settings.contrast_steps
    return Plan(
        data,
        settings.n_atoms or min(most, int(sizes.sum())),
        1,
        evaluate_classifier,
        before=(PrototypeAssignment(),),
        after=(ColumnContrast(steps),),
        chosen={"decision": "the votes of like atoms"},
    )


def _residuals(
    data: DataOptions, settings: Settings, choice: Choice, sizes: np.ndarray, width: int
) -> Plan:
    most, n_rows = max(len(sizes), min(MOST_ATOMS, MOST_NUMBERS // width)), int(sizes.sum())
    # Held-out rows count, as the last refinement learns from them too.
    n_atoms = settings.n_atoms or min(most, int(np.minimum(sizes, choice.atoms_per_class).sum()))
    sparsity, steps = min(choice.sparsity, n_atoms, width), settings.contrast_steps
    if steps is None:
        affordable = _CONTRAST_WORK // (n_atoms * (width + 5 * sparsity**2))
        steps = min(1000, n_rows, 6 * affordable) if settings.n_atoms else min(120, affordable)
        # With fewer than three rows for each atom, the training rows are already told apart.
        steps *= steps >= 100 and n_rows >= 3 * n_atoms
    return Plan(
        data,
        n_atoms,
        sparsity,
        evaluate_classifier,
        Pretraining(
            steps_for(n_rows, data, 100, laps=10) * settings.shapes_pretraining,
            positives="class",
            reconstruction=10.0,
            learning_rate=0.02 / math.sqrt(width),
        ),
        (AtomAssignment(settings.assignment, choice.joint_share),),
        Refinement(5 if n_rows < 250_000 else 2),
        refit=True,
        after=(ResidualContrast(0 if settings.fixed else steps),),
        chosen={"decision": "each class's residual", "joint_share": choice.joint_share},
    )


TASK = Task("classify", plan, ("assignment", "contrast_steps"), uses_labels=True)
