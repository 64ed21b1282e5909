"""The stages as callbacks. Their work needs no Lightning, which takes seconds to import."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, Trainer

from cdl_lightning.training import pipeline
from cdl_lightning.training.callbacks.runner import missing_callbacks
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.stages import assignment, contrast, refinement
from cdl_lightning.training.state import FitState


class Stage(pipeline.Work, Callback):
    """Work that follows pretraining, in the order of the Trainer's callbacks.

    It runs in ``on_fit_end``, the one hook that is reached after early stopping, with zero
    epochs, and on resuming a finished run.
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A module of the user's own does not bring these. Lightning goes on to set them up.
        trainer.callbacks.extend(missing_callbacks(trainer))

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        pipeline.run(pl_module.fit_state, self.work, Runtime.of(trainer))


class AtomAssignment(assignment.AtomAssignment, Stage):
    __doc__ = assignment.AtomAssignment.__doc__


class KSVDRefinement(refinement.KSVDRefinement, Stage):
    __doc__ = refinement.KSVDRefinement.__doc__


class ResidualContrast(contrast.ResidualContrast, Stage):
    __doc__ = contrast.ResidualContrast.__doc__


class RecipeStage(Stage):
    """Work that only a recipe asks for."""

    def __init__(self, work: pipeline.Work) -> None:
        self._work = work

    @property
    def work(self) -> pipeline.Work:
        return self._work

    def run(self, state: FitState, runtime: Runtime) -> None:
        self._work.run(state, runtime)


def as_callback(work: pipeline.Work) -> Stage:
    for kind in (AtomAssignment, KSVDRefinement, ResidualContrast):
        if kind.__base__ is type(work):
            stage = kind.__new__(kind)
            vars(stage).update(vars(work))
            return stage
    return RecipeStage(work)
