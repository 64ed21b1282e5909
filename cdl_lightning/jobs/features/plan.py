"""Features: contrast neighbours. No K-SVD follows, as it would trade them for a low error.

Non-negative OMP's codes are for reading, so their atoms stay like the rows instead.
"""

from __future__ import annotations

import math

from cdl_lightning.coders import OMP
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.layer import default_sparsity
from cdl_lightning.jobs.features.readable import ReadableAtoms
from cdl_lightning.tasks.plan import (
    Plan,
    Pretraining,
    Task,
    Watch,
    steps_for,
)
from cdl_lightning.tasks.settings import Settings
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.evaluation import (
    evaluate_contrast,
    evaluate_reconstruction,
)
from cdl_lightning.training.options import DataOptions

_ROWS_SEEN = 300 * 256


def plan(dataset: Dataset, data: DataOptions, settings: Settings, watch: Watch) -> Plan:
    scale = Preprocessing(centre=True, scale="columns" if data.has_mixed_units(dataset) else "none")
    data = data.filled(
        preprocessing=scale, augment=[Noise(0.6)] * (settings.positives == "views"), batch_size=256
    )
    width = data.n_features(dataset)
    n_atoms = settings.n_atoms or max(
        settings.sparsity or 2, min(128, len(dataset.rows) // 2, 8 * width)
    )
    sparsity = default_sparsity(2 * width, n_atoms)
    asked = settings.steps is not None or settings.shapes_pretraining or settings.fixed
    if isinstance(settings.coder, OMP) and settings.coder.non_negative and not asked:
        return Plan(data, n_atoms, sparsity, evaluate_reconstruction, after=(ReadableAtoms(),))
    most_steps = min(1500, math.ceil(_ROWS_SEEN / data.rows_per_step))
    pretraining = Pretraining(
        steps_for(len(data.split(dataset).train), data, most_steps, laps=150),
        temperature=0.2,
        positives="neighbours",
        pair_noise=float(settings.positives != "views"),
        learning_rate=0.15 / math.sqrt(width),  # Centred rows bear a high rate.
    )
    return Plan(data, n_atoms, sparsity, evaluate_contrast, pretraining)


TASK = Task("features", plan)
