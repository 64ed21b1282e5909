"""The stage that trains the classes' atoms against each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.contrast import contrast_atoms
from cdl_lightning.model.classifier import Classifier, is_clearly_lower
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.stages.assignment import AtomAssignment
from cdl_lightning.training.stages.judging import judge, logged, note
from cdl_lightning.training.state import FitState

_CHECKS = 4


class ResidualContrast(Work):
    """Trains the atoms so that a row's own class leaves a smaller residual than the others.

    Put it last, since K-SVD would undo it. The atoms are kept from the point at which the
    held-out rows had their best Brier score; afterwards ``kept_steps`` says which that was.

    Args:
        steps: Steps of Adam, on 256 noisy rows each.
    """

    def __init__(self, steps: int = 300) -> None:
        self.steps, self.kept_steps = checks.whole("contrast_steps", steps, least=0), 0

    def check(self, state: FitState, earlier: Sequence[Work]) -> None:
        if not any(isinstance(stage, AtomAssignment) for stage in earlier):
            raise ValueError("ResidualContrast compares classes: put AtomAssignment before it")

    def run(self, state: FitState, runtime: Runtime) -> None:
        head, atoms, self.kept_steps = state.head, state.atoms(), 0
        assert isinstance(head, Classifier)
        if self.steps:
            atoms, head = self._best(head, state, runtime)
            state.layer.set_atoms(atoms)
        state.head = head
        note(state, contrast_steps=self.kept_steps, joint_share=head.joint_share)

    def learn_from_all(self, state: FitState, runtime: Runtime) -> None:
        for atoms in islice(self._train(state.split.everything, state, runtime), self.kept_steps):
            state.layer.set_atoms(atoms)

    def _best(
        self, head: Classifier, state: FitState, runtime: Runtime
    ) -> tuple[Tensor, Classifier]:
        start, best = judge([head], state, runtime, 0)[0], (state.atoms(), head)
        least, every = start.mean(), -(-self.steps // _CHECKS)
        # The loss trains each class's own code, which changes what the joint one adds.
        heads = [
            replace(head, joint_share=share)
            for share in dict.fromkeys([head.joint_share, 0.0, 0.5])
        ]
        for step, atoms in enumerate(self._train(state.split.train, state, runtime), 1):
            if step % every and step < self.steps:
                continue
            state.layer.set_atoms(atoms)
            scores, head = judge(heads, state, runtime, step)
            if scores.mean() <= least:
                best, least, self.kept_steps = (state.atoms(), head), scores.mean(), step
            elif 2 * step >= self.steps and not self.kept_steps and is_clearly_lower(start, scores):
                break
        return best

    def _train(self, rows: Rows, state: FitState, runtime: Runtime) -> Iterator[Tensor]:
        assert state.head is not None
        start = state.atoms(runtime.ranks.device), state.head.groups, state.layer.coder
        rng = state.stream("contrast")
        steps = contrast_atoms(*start, rows.labelled(), self.steps, rng, runtime.ranks)
        return logged(steps, self.steps, state, runtime)
