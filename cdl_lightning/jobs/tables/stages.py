"""The stage that makes a table's classifier: typical rows as atoms, and their coefficients."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.ranks import Ranks
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import share_atoms
from cdl_lightning.jobs.tables.head import PrototypeClassifier
from cdl_lightning.jobs.tables.kernel import (
    MaternKernel,
    atoms_at,
    centred_one_hot,
    prototypes_of,
    typical_rows,
)
from cdl_lightning.jobs.tables.metric import contrast_columns, contrast_prototypes
from cdl_lightning.model.classifier import is_clearly_lower
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.stages.judging import judge, logged, note
from cdl_lightning.training.state import FitState


class PrototypeAssignment(Work):
    """The rows must be whole, and end in a constant: the task "classify" sees to that."""

    refit = True

    def check(self, state: FitState, earlier: Sequence[Work]) -> None:
        self.quotas = share_atoms(state.layer.n_atoms, state.class_sizes())

    def run(self, state: FitState, runtime: Runtime) -> None:
        rows = state.split.train.labelled()
        x = rows.sample(state.stream("prototypes")).load()[0].float()
        self._place(state, runtime, rows, MaternKernel.plain(x[:, :-1]))

    def learn_from_all(self, state: FitState, runtime: Runtime) -> None:
        self._place(state, runtime, state.split.everything.labelled(), head_of(state).kernel)

    def _place(self, state: FitState, runtime: Runtime, rows: Rows, kernel: MaternKernel) -> None:
        rng, classes = state.stream("prototypes"), zip(rows.by_class(), self.quotas, strict=True)
        atoms = torch.cat([typical_rows(own, quota, kernel, rng) for own, quota in classes])
        state.layer.set_atoms(runtime.ranks.first(atoms))
        groups = torch.repeat_interleave(torch.from_numpy(self.quotas))
        state.head = fit_head(state, groups, rows, kernel, runtime.ranks)


def head_of(state: FitState) -> PrototypeClassifier:
    assert isinstance(state.head, PrototypeClassifier)
    return state.head


def fit_head(
    state: FitState, groups: Tensor, rows: Rows, kernel: MaternKernel, ranks: Ranks
) -> PrototypeClassifier:
    """The head for the layer's atoms. It keeps the present head's calibration."""
    rows, classes = rows.sample(state.stream("votes")), np.asarray(state.dataset.classes)
    x, (labels, intercept) = rows.load()[0], centred_one_hot(rows.targets, len(classes))
    prototypes = prototypes_of(state.atoms().double(), x[0, -1])
    coefficients = kernel.coefficients(x[:, :-1], labels, prototypes, rows.usual_repeats())
    # A column matters by how much it adds to the distances.
    parts = (x[:, :-1].var(0, correction=0) * kernel.column_weights**2).double() + 1e-12
    importance = state.preprocessor.sources.bincount(parts / parts.sum())
    fitted = vars(kernel) | {
        "coefficients": coefficients,
        "intercept": intercept,
        "importance": importance,
    }
    kept = (
        vars(state.head) if state.head else {"groups": groups, "classes": tuple(classes.tolist())}
    )
    return PrototypeClassifier(**kept | {name: ranks.first(t) for name, t in fitted.items()})


class ColumnContrast(Work):
    """Learns a weight for each column, and then moves the atoms, for ``steps`` each.

    The weights are kept unless they clearly hurt the held-out rows, and the moves if they help.
    """

    def __init__(self, steps: int = 25) -> None:
        self.steps = steps

    def run(self, state: FitState, runtime: Runtime) -> None:
        self.weighs = self.moves = False
        if self.steps:
            self._try(state.split.train.labelled(), state, runtime)
        note(state, contrast_steps=self.steps * (self.weighs + self.moves))

    def learn_from_all(self, state: FitState, runtime: Runtime) -> None:
        if self.weighs:
            self._weigh(state.split.everything.labelled(), state, runtime)
        if self.moves:
            self._move(state.split.everything.labelled(), state, runtime)

    def _try(self, rows: Rows, state: FitState, runtime: Runtime) -> None:
        (plain, head), atoms = judge([head_of(state)], state, runtime, 0), state.atoms()
        self._weigh(rows, state, runtime)
        weighted, weighted_head = judge([head_of(state)], state, runtime, self.steps)
        self.weighs = not is_clearly_lower(plain, weighted)
        head = weighted_head if self.weighs else head
        if self.weighs and len(atoms) < len(rows.distinct()):  # Else each row has its own atom.
            self._move(rows, state, runtime)
            moved = judge([head_of(state)], state, runtime, 2 * self.steps)[0]
            self.moves = bool(moved.mean() <= weighted.mean())
        if not self.moves:
            state.head = head
            state.layer.set_atoms(atoms)

    def _weigh(self, rows: Rows, state: FitState, runtime: Runtime) -> None:
        head = head_of(state)
        steps = contrast_columns(rows, len(head.classes), self.steps, state.stream("contrast"))
        *_, kernel = logged(steps, self.steps, state, runtime)
        state.head = fit_head(state, head.groups, rows, kernel, runtime.ranks)

    def _move(self, rows: Rows, state: FitState, runtime: Runtime) -> None:
        head, constant = head_of(state), float(rows[:1].load()[0][0, -1])
        start = (
            prototypes_of(state.atoms(), constant),
            head.kernel,
            head.coefficients,
            head.intercept,
        )
        steps = contrast_prototypes(*start, rows, self.steps, state.stream("places"))
        *_, prototypes = logged(steps, self.steps, state, runtime)
        state.layer.set_atoms(runtime.ranks.first(atoms_at(prototypes, constant)))
        state.head = fit_head(state, head.groups, rows, head.kernel, runtime.ranks)
