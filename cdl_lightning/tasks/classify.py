"""Classification: pretrain, assign, refine for each class; choices are cross-validated."""

from __future__ import annotations

import math

import numpy as np

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.dictionary.refinement import Refinement
from cdl_lightning.tasks.plan import (
    MOST_ATOMS,
    MOST_NUMBERS,
    Plan,
    Pretraining,
    Task,
    Watch,
    steps_for,
)
from cdl_lightning.tasks.selection import choose_classifier
from cdl_lightning.tasks.settings import Settings
from cdl_lightning.training.evaluation import (
    evaluate_classifier,
)
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.stages.assignment import AtomAssignment
from cdl_lightning.training.views import Noise


def plan(dataset: Dataset, data: DataOptions, settings: Settings, watch: Watch) -> Plan:
    data = data.filled(val_fraction=0.2, augment=[Noise()])
    sizes, rows = dataset.class_sizes(), data.split(dataset).train
    choice = choose_classifier(
        rows, dataset.schema.image_shape, data.seed, data.preprocessing, settings.sparsity, watch
    )
    data = data.filled(preprocessing=choice.preprocessing)
    width = data.n_features(dataset)
    most = max(len(sizes), min(MOST_ATOMS, MOST_NUMBERS // width))
    # Held-out rows count, as the last refinement learns from them too.
    n_atoms = settings.n_atoms or min(most, int(np.minimum(sizes, choice.atoms_per_class).sum()))
    pretraining = Pretraining(
        # With an atom for nearly every row, the rows themselves are the best start there is.
        steps_for(len(rows), data, 100, laps=10) if len(rows) > 2 * n_atoms else 0,
        positives="class",
        reconstruction=10.0,
        learning_rate=0.02 / math.sqrt(width),
    )
    return Plan(
        data,
        n_atoms,
        min(choice.sparsity, n_atoms),
        evaluate_classifier,
        pretraining,
        (AtomAssignment(settings.assignment, choice.joint_share),),
        Refinement(5 if len(rows) < 200_000 else 2),
        refit=True,
        chosen={"joint_share": choice.joint_share},
    )


TASK = Task("classify", plan, ("assignment",), uses_labels=True)
