"""The stage that gives unused atoms something to do."""

from __future__ import annotations

from cdl_lightning.dictionary.revival import revive
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.state import FitState


class AtomRevival(Work):
    """Goes last: afterwards some training row uses each atom, if the rows can fill them all."""

    def run(self, state: FitState, runtime: Runtime) -> None:
        atoms, rng = state.atoms(runtime.ranks.device), state.stream("revival")
        atoms = revive(atoms, state.layer.coder, state.split.train, rng)
        state.layer.set_atoms(runtime.ranks.first(atoms))

    learn_from_all = run
