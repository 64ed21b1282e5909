"""Detection: an ensemble of one-atom codes, whose residual is the distance to a prototype.

Clean rows get a few large members, which follow the data closely. Contaminated rows get many tiny
ones that drop their worst-fitted rows, and so have no atom to spare for the outliers.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.ksvd import Refinement
from cdl_lightning.jobs.detection.ensemble import EnsembleAssignment
from cdl_lightning.jobs.detection.threshold import evaluate_detector
from cdl_lightning.tasks.plan import (
    MOST_NUMBERS,
    Plan,
    Task,
    Watch,
)
from cdl_lightning.tasks.settings import USUAL_CONTAMINATION, Settings
from cdl_lightning.training.augmentations import Noise
from cdl_lightning.training.options import DataOptions


def plan(dataset: Dataset, data: DataOptions, settings: Settings, watch: Watch) -> Plan:
    steps = Preprocessing(deviations=10.0 if settings.novelty else 1.5, constant=3.0)
    if dataset.schema.image_shape:  # Pixels have one unit, and many are nearly constant.
        steps = Preprocessing(
            centre=True, scale="common", compress=not settings.novelty, constant=3.0
        )
    data = data.filled(val_fraction=0.0, preprocessing=steps, augment=[Noise()])
    half = max(1, len(data.split(dataset).train.distinct()) // 2)
    if settings.novelty:
        sizes = [min(512, half, max(2, MOST_NUMBERS // (16 * data.n_features(dataset))))] * 16
    else:
        sizes = [min(size, half) for size in (2, 3, 3, 4, 5, 6, 8, 8) * 12]
    if settings.n_atoms:
        if settings.n_atoms < 2:
            raise ValueError("a detector needs n_atoms of at least 2, one for each of two members")
        n_members = min(len(sizes), max(2, settings.n_atoms // 4))
        sizes = [len(part) for part in np.array_split(range(settings.n_atoms), n_members)]
    restart = settings.starts_from("data") and not settings.steps
    share = float(settings.contamination or USUAL_CONTAMINATION)
    return Plan(
        data,
        sum(sizes),
        1,
        partial(evaluate_detector, contamination=share, clean=settings.novelty),
        before=(EnsembleAssignment(sizes, max(48, 4 * max(sizes)), restart),),
        refinement=Refinement(3, trim=0.0 if settings.novelty else 0.25),
    )


TASK = Task("detect", plan, ("contamination", "novelty"))
