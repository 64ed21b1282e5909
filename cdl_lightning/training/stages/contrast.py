"""The stage that trains the classes' atoms against each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import numpy as np
import torch

from cdl_lightning.base import checks
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary import contrast
from cdl_lightning.dictionary.prototypes import atoms_at, places_of
from cdl_lightning.model.atoms import Dictionary
from cdl_lightning.model.calibration import brier_scores, is_clearly_lower
from cdl_lightning.model.heads import Classifier, PrototypeClassifier
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.stages.assignment import AtomAssignment
from cdl_lightning.training.stages.prototypes import PrototypeAssignment, with_votes
from cdl_lightning.training.stages.stage import Stage
from cdl_lightning.training.state import FitState

T = TypeVar("T")
_CHECKS, _JUDGES = 4, 2000
# Steps on a table's column weights each see more rows, so they are this many times fewer.
_TABLE_RATIO = 8


class ResidualContrast(Stage):
    """Trains the atoms so that a row's own class leaves a smaller residual than the others.

    It goes last, since K-SVD would undo it. The atoms are kept from the point at which the
    held-out rows had their best Brier score; afterwards ``kept_steps`` says which that was. For
    a table's classifier it learns a weight for each column first.

    Args:
        steps: Steps of Adam, on 256 noisy rows each.
        refit: Once the held-out rows have scored and calibrated the model, learn from them too.
    """

    def __init__(self, steps: int = 200, refit: bool = False) -> None:
        self.steps, self.refit = checks.whole("contrast_steps", steps, least=0), refit
        self.kept_steps = 0

    def check(self, state: FitState, earlier: Sequence[Work]) -> None:
        if not any(isinstance(stage, AtomAssignment | PrototypeAssignment) for stage in earlier):
            raise ValueError("ResidualContrast compares classes: put AtomAssignment before it")

    def run(self, state: FitState, runtime: Runtime) -> None:
        self.kept_steps, self._moves_places, rows = 0, False, state.split.train.labelled()
        if self.steps and isinstance(state.head, PrototypeClassifier):
            self._weigh_columns(state, runtime, rows)
        elif self.steps:
            self._train_atoms(state, runtime, rows)
        chosen = {**state.goal.chosen, "contrast_steps": self.kept_steps}
        if "joint_share" in chosen:
            chosen["joint_share"] = getattr(state.head, "joint_share", 0.0)
        state.goal = replace(state.goal, chosen=chosen)

    def learn_from_all(self, state: FitState, runtime: Runtime) -> bool:
        if not self.refit or not self.kept_steps:
            return False
        rows = state.split.everything.labelled()
        if not isinstance(state.head, PrototypeClassifier):
            for atoms in islice(self._atom_steps(state, runtime, rows), self.kept_steps):
                state.layer.set_atoms(atoms)
            return True
        self._learn_weights(state, runtime, rows)
        if self._moves_places:
            self._move_places(state, runtime, rows)
        return True

    def _train_atoms(self, state: FitState, runtime: Runtime, rows: Rows) -> None:
        assert isinstance(state.head, Classifier)
        start, best = self._judge(state, runtime, 0), (state.atoms(), state.head)
        least, every = start.mean(), -(-self.steps // _CHECKS)
        # The loss trains each class's own code, which may then do better without the joint one.
        shares = dict.fromkeys([state.head.joint_share, 0.0])
        heads = [replace(state.head, joint_share=share) for share in shares]
        for step, atoms in enumerate(self._atom_steps(state, runtime, rows), 1):
            if step % every and step < self.steps:
                continue
            state.layer.set_atoms(atoms)
            scores, head = self._best_of(heads, state, runtime, step)
            if scores.mean() <= least:
                best, least, self.kept_steps = (state.atoms(), head), scores.mean(), step
            elif 2 * step >= self.steps and not self.kept_steps and is_clearly_lower(start, scores):
                break
        state.layer.set_atoms(best[0])
        state.head = best[1]

    def _atom_steps(self, state: FitState, runtime: Runtime, rows: Rows) -> Iterator[torch.Tensor]:
        assert state.head is not None
        start = state.atoms(runtime.ranks.device), state.head.groups, state.layer.coder
        rng = state.stream("contrast")
        steps = contrast.contrast_atoms(*start, rows, self.steps, rng, runtime.ranks)
        return _watched(steps, self.steps, state, runtime)

    def _weigh_columns(self, state: FitState, runtime: Runtime, rows: Rows) -> None:
        """The weights are kept unless they clearly hurt, and moved atoms only if they help."""
        head, plain, n_steps = state.head, self._judge(state, runtime, 0), self._table_steps
        self._learn_weights(state, runtime, rows)
        if is_clearly_lower(plain, weighted := self._judge(state, runtime, n_steps)):
            state.head = head
            return
        self.kept_steps, head, atoms = n_steps, state.head, state.atoms()
        if len(atoms) < len(rows.distinct()):  # With an atom for each row, none is out of place.
            self._move_places(state, runtime, rows)
            self._moves_places = self._judge(state, runtime, 2 * n_steps).mean() <= weighted.mean()
            self.kept_steps += n_steps * bool(self._moves_places)
            if not self._moves_places:
                state.head = head
                state.layer.set_atoms(atoms)

    def _learn_weights(self, state: FitState, runtime: Runtime, rows: Rows) -> None:
        head, n_steps = state.head, self._table_steps
        assert isinstance(head, PrototypeClassifier)
        steps = contrast.contrast_columns(
            rows, len(head.classes), n_steps, state.stream("contrast")
        )
        *_, likeness = _watched(steps, n_steps, state, runtime)
        state.head = with_votes(state, head.groups, rows, likeness, runtime.ranks)

    def _move_places(self, state: FitState, runtime: Runtime, rows: Rows) -> None:
        head, constant, n_steps = state.head, float(rows[:1].load()[0][0, -1]), self._table_steps
        assert isinstance(head, PrototypeClassifier)
        start = places_of(state.atoms(), constant), head.likeness, head.votes, head.shares
        steps = contrast.contrast_places(*start, rows, n_steps, state.stream("places"))
        *_, places = _watched(steps, n_steps, state, runtime)
        state.layer.set_atoms(runtime.ranks.first(atoms_at(places, constant)))
        state.head = with_votes(state, head.groups, rows, head.likeness, runtime.ranks)

    @property
    def _table_steps(self) -> int:
        return -(-self.steps // _TABLE_RATIO)

    def _judge(self, state: FitState, runtime: Runtime, step: int) -> np.ndarray:
        assert isinstance(state.head, Classifier)
        return self._best_of([state.head], state, runtime, step)[0]

    def _best_of(
        self, heads: list[Classifier], state: FitState, runtime: Runtime, step: int
    ) -> tuple[np.ndarray, Classifier]:
        """The held-out rows' Brier scores under the best head; 0 if there are no such rows."""
        rows = state.split.held_out.labelled().sample(state.stream("judges"), _JUDGES)
        if not len(rows):
            return np.zeros(1), heads[0]
        dictionary = Dictionary.copy_of(state.layer)
        x = rows.load(dictionary.atoms)
        scores = [brier_scores(h.class_logits(dictionary, *x).numpy(), rows.targets) for h in heads]
        agreed = runtime.ranks.first(torch.from_numpy(np.stack(scores)))
        score, best = agreed.mean(1).min(0)
        state.record("contrast_brier", float(score), step)
        runtime.log({"contrast_brier": float(score)}, step)
        return agreed[best].numpy(), heads[best]


def _watched(
    steps: Iterator[tuple[T, float]], total: int, state: FitState, runtime: Runtime
) -> Iterator[T]:
    with runtime.bar(steps, "contrasting", total=total) as progress:
        for reached, loss in progress:
            runtime.log({"contrast_loss": loss}, state.record("contrast_loss", loss))
            progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            yield reached
