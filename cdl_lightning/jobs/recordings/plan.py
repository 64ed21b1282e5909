"""Detection in a recording: a few prototypes for each aspect of each channel's windows."""

from __future__ import annotations

from functools import partial

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.ksvd import Refinement
from cdl_lightning.jobs.detection.ensemble import EnsembleAssignment
from cdl_lightning.jobs.recordings.threshold import evaluate_series
from cdl_lightning.jobs.recordings.windows import N_FOLDS, Windows
from cdl_lightning.tasks.plan import Plan, Task, Watch
from cdl_lightning.tasks.settings import PRETRAINING, Settings
from cdl_lightning.training.options import DataOptions

# The most atoms of a member, if the recording is clean and if it is not.
_ATOMS = {"shape": (128, 128), "roughness": (16, 16), "amplitude": (4, 4), "level": (8, 1)}
_WINDOWS_PER_ATOM = 16
_UNUSED = ("n_atoms", "sparsity", "coder", "start", "steps", "penalty", *PRETRAINING)


def plan(dataset: Dataset, data: DataOptions, settings: Settings, watch: Watch) -> Plan:
    given = [
        n for n in ("val_fraction", "preprocessing", "augment") if getattr(data, n) is not None
    ]
    if unused := [*settings.changed(*_UNUSED), *given]:
        raise ValueError(f"a recording's detector does not use {' or '.join(unused)}: leave it out")
    windows, sizes, bags = Windows.of(dataset.rows), [], []
    for view, starts, first in zip(windows.views, windows.starts, windows.firsts, strict=False):
        for fold in range(N_FOLDS):
            bags.append(first + windows.apart_from(fold, starts, view.span).nonzero()[0])
            most = _ATOMS[view.aspect][not settings.novelty]
            sizes.append(max(1, min(most, len(bags[-1]) // _WINDOWS_PER_ATOM)))
    return Plan(
        data.filled(val_fraction=0.0, preprocessing=Preprocessing(), augment=[]),
        sum(sizes),
        1,
        partial(evaluate_series, contamination=settings.contamination, clean=settings.novelty),
        before=(EnsembleAssignment(sizes, bags),),
        refinement=Refinement(3),
        chosen={"preprocessing": "the shape, roughness, amplitude and level of windows"},
    )


TASK = Task("detect", plan, ("contamination", "novelty"))
