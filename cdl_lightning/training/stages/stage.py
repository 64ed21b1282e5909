"""What the callbacks have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

if TYPE_CHECKING:
    from cdl_lightning.training.module import SimCDL


def shows_progress(trainer: Trainer) -> bool:
    return trainer.progress_bar_callback is not None and trainer.is_global_zero


def writes_files(trainer: Trainer) -> bool:
    return not trainer.fast_dev_run  # type: ignore[attr-defined]


class Stage(Callback):
    """Work that follows pretraining, in the order of the Trainer's callbacks.

    It runs in ``on_fit_end``, the one hook that is reached after early stopping, with zero
    epochs, and on resuming a finished run.
    """

    def check(self, module: SimCDL) -> None:
        """Refuse, before any training, what ``run`` could not do."""

    def run(self, trainer: Trainer, module: SimCDL) -> None:
        """Do the stage's work, on every rank."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.check(pl_module)  # type: ignore[arg-type]

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with torch.no_grad():
            self.run(trainer, pl_module)  # type: ignore[arg-type]
