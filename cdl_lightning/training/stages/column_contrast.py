"""The contrastive stage of a table's classifier."""

from __future__ import annotations

from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.contrast import contrast_columns, contrast_places
from cdl_lightning.dictionary.prototypes import atoms_at, places_of
from cdl_lightning.model.calibration import is_clearly_lower
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.stages.judging import judge, logged, note
from cdl_lightning.training.stages.prototypes import head_of, with_votes
from cdl_lightning.training.state import FitState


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
        *_, likeness = logged(steps, self.steps, state, runtime)
        state.head = with_votes(state, head.groups, rows, likeness, runtime.ranks)

    def _move(self, rows: Rows, state: FitState, runtime: Runtime) -> None:
        head, constant = head_of(state), float(rows[:1].load()[0][0, -1])
        start = places_of(state.atoms(), constant), head.likeness, head.votes, head.shares
        steps = contrast_places(*start, rows, self.steps, state.stream("places"))
        *_, places = logged(steps, self.steps, state, runtime)
        state.layer.set_atoms(runtime.ranks.first(atoms_at(places, constant)))
        state.head = with_votes(state, head.groups, rows, head.likeness, runtime.ranks)
