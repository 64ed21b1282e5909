"""What a task decides, before the user's own settings are laid over it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.split import PseudoLabels
from cdl_lightning.dictionary.ksvd import Refinement
from cdl_lightning.tasks.settings import Settings
from cdl_lightning.training.batches import Positives
from cdl_lightning.training.evaluation import Evaluate
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.pipeline import Work

# Wraps a list of trials, to show progress.
Watch = Callable[[list], Iterable]
# Bounds on a default dictionary: in atoms, and in numbers.
MOST_ATOMS, MOST_NUMBERS = 4096, 2**24


@dataclass(frozen=True)
class Pretraining:
    """Arguments of SimCDL, and its number of steps."""

    steps: int = 0
    temperature: float = 0.5
    positives: Positives = "views"
    pair_noise: float = 0.0
    reconstruction: float = 0.0
    learning_rate: float | None = None


@dataclass(frozen=True)
class Plan:
    data: DataOptions
    n_atoms: int
    sparsity: int
    evaluate: Evaluate
    pretraining: Pretraining = Pretraining()
    before: tuple[Work, ...] = ()
    """The stages before the refinement."""
    refinement: Refinement = field(default_factory=lambda: Refinement(n_iter=0))
    refit: bool = False
    after: tuple[Work, ...] = ()
    guesses: PseudoLabels | None = None
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """Further choices, for the summary."""


@dataclass(frozen=True)
class Task:
    name: str
    plan: Callable[[Dataset, DataOptions, Settings, Watch], Plan]
    """A pure function."""
    own_settings: tuple[str, ...] = ()
    """Settings that are refused in any task that does not list them."""
    uses_labels: bool = False


def steps_for(n_rows: int, options: DataOptions, most: int, laps: int) -> int:
    """``most`` steps, or on few rows just ``laps`` passes over them."""
    return min(most, math.ceil(laps * n_rows / options.rows_per_step))
