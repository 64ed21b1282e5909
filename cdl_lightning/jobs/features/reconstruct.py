"""Reconstruction: mini-batch K-SVD in the input's units, so ``codes @ atoms`` is near the rows."""

from __future__ import annotations

import numpy as np

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.ksvd import Refinement, mini_batch_size
from cdl_lightning.dictionary.layer import default_sparsity
from cdl_lightning.tasks.plan import (
    Plan,
    Pretraining,
    Task,
    Watch,
)
from cdl_lightning.tasks.settings import Settings
from cdl_lightning.training.evaluation import (
    evaluate_reconstruction,
)
from cdl_lightning.training.options import DataOptions


def plan(dataset: Dataset, data: DataOptions, settings: Settings, watch: Watch) -> Plan:
    data = data.filled(preprocessing=Preprocessing(), augment=[])
    n_rows, width = len(data.split(dataset).train), data.n_features(dataset)
    n_atoms = settings.n_atoms or max(settings.sparsity or 1, min(256, 4 * width, n_rows // 4))
    batch = mini_batch_size(n_atoms)
    return Plan(
        data,
        n_atoms,
        default_sparsity(width, n_atoms),
        evaluate_reconstruction,
        Pretraining(reconstruction=10.0),
        refinement=Refinement(int(np.clip(round(300 * batch / n_rows), 1, 30)), batch_size=batch),
        refit=True,
    )


TASK = Task("reconstruct", plan)
