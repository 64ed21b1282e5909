"""The files of a run. SimCDL adds these callbacks itself."""

from __future__ import annotations

import time
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from cdl_lightning.base.files import atomic
from cdl_lightning.model import storage
from cdl_lightning.training.datamodule import ranks_of
from cdl_lightning.training.evaluation import conclude
from cdl_lightning.training.stages.stage import Stage, writes_files

if TYPE_CHECKING:
    from cdl_lightning.training.module import SimCDL

LAST, FINAL = "last.ckpt", "final.ckpt"


def run_folder(trainer: Trainer) -> Path:
    """The log folder; or a new one inside it, if that holds the model of another run."""
    root = Path(trainer.log_dir or trainer.default_root_dir)
    candidates = (root / f"run_{n}" if n else root for n in count())
    return trainer.strategy.broadcast(
        next(f for f in candidates if not (f / storage.MODEL_FILE).exists())
    )


class RunCheckpoints(Checkpoint):
    """Keeps ``last.ckpt`` fresh during training, and writes ``final.ckpt`` after the last stage.

    Args:
        folder: Where the run's files go; by default the logger's folder.
    """

    # Saving takes at most about this share of the time, and is considered every so many steps.
    _OVERHEAD, _EVERY = 0.03, 25

    def __init__(self, folder: str | Path | None = None) -> None:
        self._given = folder
        self.best_model_path = self.last_model_path = ""
        self._due = 0.0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.folder = Path(self._given) if self._given else run_folder(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_last(trainer)
        self._due = 0.0

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        whole_step = (trainer.fit_loop.batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if trainer.global_step % self._EVERY == 0 and whole_step and not trainer.is_last_batch:
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_last(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        final = self._save(trainer, FINAL)
        for callback in trainer.checkpoint_callbacks:  # So that trainer.test() loads refined atoms.
            callback.best_model_path = final  # type: ignore[attr-defined]

    def _save_if_due(self, trainer: Trainer) -> None:
        # The ranks' clocks differ, and all of them have to save together.
        if ranks_of(trainer).first(torch.tensor(int(time.monotonic() >= self._due))):
            self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        began = time.monotonic()
        self.last_model_path = self._save(trainer, LAST)
        self._due = time.monotonic() + (time.monotonic() - began) / self._OVERHEAD

    def _save(self, trainer: Trainer, name: str) -> str:
        path = self.folder / name
        if not writes_files(trainer):
            return ""
        if trainer.is_global_zero:
            with atomic(path) as draft:
                trainer.save_checkpoint(draft, weights_only=False)
        else:  # The other ranks write nothing, but must take part.
            trainer.save_checkpoint(path, weights_only=False)
        return str(path)


class ModelWriter(Stage):
    """Calibrates the finished model and writes it, unless checkpoints and loggers are both off."""

    def run(self, trainer: Trainer, module: SimCDL) -> None:
        data, model = module.data, module.model
        if "held_out" not in model.summary:
            conclude(model, data.train, data.held_out, data.seed)
        folders = [c.folder for c in trainer.checkpoint_callbacks if isinstance(c, RunCheckpoints)]
        if (module.model_file or folders or trainer.loggers) and writes_files(trainer):
            path = (
                module.model_file
                or (folders[0] if folders else run_folder(trainer)) / storage.MODEL_FILE
            )
            if trainer.is_global_zero:
                storage.save(model, path)
            trainer.strategy.barrier()
