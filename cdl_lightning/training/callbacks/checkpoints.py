"""The checkpoints of a run."""

from __future__ import annotations

import time
from itertools import count
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from cdl_lightning.base import files
from cdl_lightning.model.storage import MODEL_FILE
from cdl_lightning.training.runtime import ranks_of

LAST, FINAL = "last.ckpt", "final.ckpt"


def writes_files(trainer: Trainer) -> bool:
    return not trainer.fast_dev_run  # type: ignore[attr-defined]


def run_folder(trainer: Trainer) -> str:
    """The log folder; or a new one inside it, if that holds the model of another run."""
    root = trainer.log_dir or trainer.default_root_dir
    candidates = (files.join(root, f"run_{n}") if n else root for n in count())
    free = next(f for f in candidates if not files.is_file(files.join(f, MODEL_FILE)))
    return trainer.strategy.broadcast(free)


class RunCheckpoints(Checkpoint):
    """Keeps ``last.ckpt`` fresh during training, and writes ``final.ckpt`` after the last stage.

    Args:
        folder: Where the run's files go; by default the logger's folder.
    """

    # Saving takes at most about this share of the time, and is considered every so many steps.
    _OVERHEAD, _EVERY = 0.03, 25

    def __init__(self, folder: files.Location | None = None) -> None:
        self._given = folder
        self.best_model_path = self.last_model_path = ""
        self._due = 0.0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.folder = self._given or run_folder(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save_last(trainer)
        self._due = 0.0

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        whole_step = (trainer.fit_loop.batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if trainer.global_step % self._EVERY == 0 and whole_step and not trainer.is_last_batch:
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save_last(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # So that trainer.test() loads refined atoms. The checkpoint holds this path too.
        for callback in trainer.checkpoint_callbacks if writes_files(trainer) else ():
            callback.best_model_path = files.join(self.folder, FINAL)  # type: ignore[attr-defined]
        self._save(trainer, FINAL)

    def _save_if_due(self, trainer: Trainer) -> None:
        # The ranks' clocks differ, and all of them have to save together.
        if ranks_of(trainer).first(torch.tensor(int(time.monotonic() >= self._due))):
            self.save_last(trainer)

    def save_last(self, trainer: Trainer) -> None:
        began = time.monotonic()
        self.last_model_path = self._save(trainer, LAST)
        self._due = time.monotonic() + (time.monotonic() - began) / self._OVERHEAD

    def _save(self, trainer: Trainer, name: str) -> str:
        path = files.join(self.folder, name)
        if not writes_files(trainer):
            return ""
        if trainer.is_global_zero:
            with files.atomic(path) as draft:
                trainer.save_checkpoint(draft, weights_only=False)
        else:  # The other ranks write nothing, but must take part.
            trainer.save_checkpoint(path, weights_only=False)
        return path
