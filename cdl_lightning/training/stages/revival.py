"""The stage that gives unused atoms something to do."""

from __future__ import annotations

from cdl_lightning.base.seeds import torch_stream
from cdl_lightning.dictionary.revival import revive
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.state import FitState


class AtomRevival(Work):
    """Goes last: afterwards some training row uses each atom, if the rows can fill them all."""

    def run(self, state: FitState, runtime: Runtime) -> None:
        rows, ranks = state.split.train.sample(state.stream("revival")), runtime.ranks
        generator = torch_stream(state.options.seed, "revival")
        state.layer.set_atoms(
            ranks.first(revive(state.atoms(ranks.device), state.layer.coder, rows, generator))
        )

    learn_from_all = run
