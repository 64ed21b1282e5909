"""What a task decides about a run. ``Recipe`` lays the user's settings over it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.pretraining import Pretraining


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """Every row's class number, with pseudo-labels for some that had no label."""

    dataset: Dataset
    for_validation: ndarray
    """Made without the held-out rows' labels, so that those rows still give a fair score."""
    final: ndarray

    def check(self, dataset: Dataset) -> None:
        same_labels = np.array_equal(self.dataset.rows.all_targets, dataset.rows.all_targets)
        if not same_labels or self.dataset.checksum != dataset.checksum:
            raise ValueError("this run was assembled for other rows: fit it on its run.data")


@dataclass(frozen=True)
class Plan:
    """The defaults are those of a run with no task, where the callbacks decide."""

    data: DataOptions = field(default_factory=DataOptions)
    """Fills in the options that the DataModule left open."""
    n_atoms: int = 0
    sparsity: int = 0
    stages: tuple[Callable[..., Any], ...] = ()
    """Functions of the FitState, which run in this order after pretraining."""
    evaluate: Callable[..., Any] | None = None
    """A function like those of evaluation.py; by default the task's own there."""
    pretraining: Pretraining = field(default_factory=Pretraining)
    steps: int = 0
    layer: Any = None
    """A layer that codes parts of the rows, if the task brings one; then its head must too."""
    task: str | None = None
    uses_labels: bool = True
    pseudo_labels: PseudoLabels | None = None
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """For the model's summary."""
