"""The stage that gives each class its atoms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from cdl_lightning.base import checks
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import assign_atoms, count_usage, share_atoms
from cdl_lightning.model.classifier import Classifier
from cdl_lightning.training.evaluation import evaluate_classifier
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.state import FitState

MAX_HUNGARIAN_ATOMS = 20_000


class AtomAssignment(Work):
    """Gives each class an equal share of the atoms: those that its rows use most.

    Usage is counted relative to a class's size, so a large class does not take every good atom.
    Afterwards ``usage`` holds the counts, (classes, atoms), and ``quotas`` the shares.

    Args:
        method: "hungarian" maximises the total usage; "greedy" goes class by class.
        joint_share: In the classifier, the weight of one ridge code over all atoms.
    """

    def __init__(
        self, method: Literal["hungarian", "greedy"] = "hungarian", joint_share: float = 0.0
    ) -> None:
        self.method = checks.one_of("method", method, "hungarian", "greedy")
        self.joint_share = checks.within("joint_share", joint_share, below=1 + 1e-9)

    def check(self, state: FitState, earlier: Sequence[Work]) -> None:
        sizes, n_atoms = state.class_sizes(), state.layer.n_atoms
        if self.method == "hungarian" and n_atoms > MAX_HUNGARIAN_ATOMS:
            raise ValueError(
                f"n_atoms={n_atoms} is over the {MAX_HUNGARIAN_ATOMS:,} that the Hungarian method "
                "takes, as it needs a square table of them; use 'greedy'"
            )
        self.quotas = share_atoms(n_atoms, sizes)

    def run(self, state: FitState, runtime: Runtime) -> None:
        classes = tuple(np.asarray(state.dataset.classes).tolist())
        groups = self._groups(state.split.train.labelled(), state, runtime)
        state.head = Classifier(groups, classes, self.joint_share)
        state.goal = replace(state.goal, task="classify", evaluate=evaluate_classifier)

    def learn_from_all(self, state: FitState, runtime: Runtime) -> None:
        groups = self._groups(state.split.everything.labelled(), state, runtime)
        state.head = state.head and replace(state.head, groups=groups)

    def _groups(self, rows: Rows, state: FitState, runtime: Runtime) -> torch.Tensor:
        ranks, sizes = runtime.ranks, np.bincount(rows.targets)
        chunks = runtime.bar(list(rows[ranks.share(len(rows))].chunks()), "assigning")
        counts = count_usage(chunks, state.atoms(ranks.device), state.layer.coder, len(sizes))
        self.usage = ranks.sum(counts)
        relative = self.usage.numpy() / sizes[:, None]
        return torch.from_numpy(assign_atoms(relative, self.quotas, self.method))
