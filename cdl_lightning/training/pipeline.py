"""What a stage is, and how a fit ends. Nothing here needs a Trainer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile

import torch

from cdl_lightning.model.model import Model
from cdl_lightning.model.storage import coder_text, to_json
from cdl_lightning.training.evaluation import Trial
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.state import FitState


class Work(ABC):
    """The work of one stage. Every rank does it, after pretraining."""

    refit = False
    """Once held-out rows have judged the model, this stage and all later ones learn from them."""

    @property
    def work(self) -> Work:
        """Itself; for a callback that only carries work, that."""
        return self

    def check(self, state: FitState, earlier: Sequence[Work]) -> None:  # noqa: B027
        """Refuse, before any training, what ``run`` could not do."""

    @abstractmethod
    def run(self, state: FitState, runtime: Runtime) -> None:
        """Learn from the training rows."""

    def learn_from_all(self, state: FitState, runtime: Runtime) -> None:  # noqa: B027
        """Do again on all rows what ``run`` did, keeping the head's calibration."""


def check(state: FitState, stages: Sequence[Work], runtime: Runtime) -> None:
    layer = state.layer
    ours = f"{layer.n_atoms} atoms, {coder_text(layer.coder)}, {dict(state.goal.chosen)}"
    origin, choices = runtime.ranks.collect((state.origin, ours))[0]
    if difference := state.origin.difference(origin) or (choices != ours and choices):
        raise ValueError(
            f"rank {runtime.ranks.index} is unlike rank 0, which has {difference}: give every rank "
            "the same data, or fix preprocessing, n_atoms and sparsity"
        )
    for number, stage in enumerate(stages):
        stage.check(state, stages[:number])


@torch.no_grad()
def run(state: FitState, stage: Work, runtime: Runtime) -> None:
    state.end_pretraining(runtime.ranks)
    stage.run(state, runtime)


@torch.no_grad()
def finish(state: FitState, stages: Sequence[Work], runtime: Runtime) -> Model:
    """Calibrate and score what the stages left, whatever their order; then let them refit."""
    state.end_pretraining(runtime.ranks)
    rng = state.stream("evaluation")
    state.head, measured = state.goal.evaluate(state.model, Trial(state.split, state.bags), rng)
    if not state.held_out_is_unseen:
        measured["held_out"] = None
    if state.goal.guesses:
        state.split = state.split.relabelled(state.goal.guesses.final)
    for stage in dropwhile(lambda s: not s.refit, stages) if len(state.split.held_out) else ():
        stage.learn_from_all(state, runtime)
        measured["refitted"] = True
    model = state.model
    state.finished = replace(model, summary_json=to_json(model.summary | measured))
    return state.finished
