"""A stage as a callback."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, Trainer

from cdl_lightning.training import pipeline
from cdl_lightning.training.callbacks.keeper import missing_callbacks
from cdl_lightning.training.runtime import Runtime


class Stage(pipeline.Work, Callback):
    """Work that follows pretraining, in the order of the Trainer's callbacks.

    It runs in ``on_fit_end``, the one hook that is reached after early stopping, with zero
    epochs, and on resuming a finished run.
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A module of the user's own does not bring these. Lightning goes on to set them up.
        trainer.callbacks.extend(missing_callbacks(trainer))

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        pipeline.run(pl_module.fit_state, self, Runtime.of(trainer))
