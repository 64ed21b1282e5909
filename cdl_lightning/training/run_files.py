"""The files of a run: when its checkpoints are written, and where its model goes."""

import time
from itertools import count

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from cdl_lightning.base import files
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model
from cdl_lightning.model.storage import MODEL_FILE
from cdl_lightning.training.checkpoints import ranks_of

LAST = "last.ckpt"
FINAL = "final.ckpt"
# Saving takes at most about this share of the time, and is considered every so many steps.
_SAVING_SHARE = 0.03
_STEPS_BETWEEN_CHECKS = 25


class RunCheckpoints(Checkpoint):
    """Keeps ``last.ckpt`` fresh during training, and writes ``final.ckpt`` after the last stage.

    Args:
        folder: Where the run's files go; by default the logger's folder.
        final_holds_best_epoch: Whether the run goes back to the best epoch before it finishes.
    """

    def __init__(
        self, folder: files.Location | None = None, final_holds_best_epoch: bool = True
    ) -> None:
        self._final_holds_best_epoch = final_holds_best_epoch
        self._fixed_folder = folder
        self.best_model_path = ""
        self.last_model_path = ""
        self._next_save_time = 0.0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.folder = self._fixed_folder or _free_folder(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save_last(trainer)
        self._next_save_time = 0.0

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        ends_step = (trainer.fit_loop.batch_idx + 1) % trainer.accumulate_grad_batches == 0
        is_checked = trainer.global_step % _STEPS_BETWEEN_CHECKS == 0
        if ends_step and is_checked and not trainer.is_last_batch:
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save_last(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if writes_files(trainer):
            self._name_final_as_best(trainer)  # First, since the checkpoint holds this path too.
        self._save(trainer, FINAL)

    def save_last(self, trainer: Trainer) -> None:
        start = time.monotonic()
        self.last_model_path = self._save(trainer, LAST)
        end = time.monotonic()
        self._next_save_time = end + (end - start) / _SAVING_SHARE

    def _name_final_as_best(self, trainer: Trainer) -> None:
        """So that ``ckpt_path="best"`` loads the refined atoms.

        Any stages started from the first monitor's best epoch. Any other monitor keeps its own.
        """
        other_monitors = _monitoring_checkpoints(trainer)
        if self._final_holds_best_epoch:
            other_monitors = other_monitors[1:]
        for callback in trainer.checkpoint_callbacks:
            if callback not in other_monitors:
                callback.best_model_path = files.join(self.folder, FINAL)  # type: ignore[attr-defined]

    def _save_if_due(self, trainer: Trainer) -> None:
        # The ranks' clocks differ, and all of them have to save together.
        is_due = time.monotonic() >= self._next_save_time
        if ranks_of(trainer).first(torch.tensor(int(is_due))):
            self.save_last(trainer)

    def _save(self, trainer: Trainer, name: str) -> str:
        if not writes_files(trainer):
            return ""
        path = files.join(self.folder, name)
        if trainer.is_global_zero:
            with files.atomic(path) as draft:
                trainer.save_checkpoint(draft, weights_only=False)
        else:  # The other ranks write nothing, but must take part.
            trainer.save_checkpoint(path, weights_only=False)
        return path


def writes_files(trainer: Trainer) -> bool:
    return not trainer.fast_dev_run  # type: ignore[attr-defined]


def write_model(trainer: Trainer, model: Model) -> None:
    """Save the model beside the run's checkpoints or logs, if it has any."""
    savers = [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, RunCheckpoints)]
    if not (savers or trainer.loggers) or not writes_files(trainer):
        return
    folder = savers[0].folder if savers else _free_folder(trainer)
    if trainer.is_global_zero:
        storage.save(model, files.join(folder, MODEL_FILE))
    trainer.strategy.barrier()


def restore_best_epoch(trainer: Trainer, module: LightningModule) -> None:
    """Load the best weights of the first ModelCheckpoint that monitors a metric, if any does."""
    monitors = _monitoring_checkpoints(trainer)
    if not monitors:
        return
    scores = monitors[0].best_k_models
    choose = min if monitors[0].mode == "min" else max
    best_path = choose(scores, key=lambda path: float(scores[path]), default=None)
    weights = None
    if trainer.is_global_zero and best_path and files.is_file(best_path):
        weights = torch.load(files.local_copy(best_path), "cpu", weights_only=False)["state_dict"]
    weights = trainer.strategy.broadcast(weights)
    if weights:
        module.load_state_dict(weights)


def _monitoring_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [
        callback
        for callback in trainer.checkpoint_callbacks
        if isinstance(callback, ModelCheckpoint) and callback.monitor
    ]


def _free_folder(trainer: Trainer) -> str:
    """The log folder; or a new one inside it, if that holds the model of another run."""
    root = trainer.log_dir or trainer.default_root_dir
    folder = root
    for number in count(1):
        if not files.is_file(files.join(folder, MODEL_FILE)):
            break
        folder = files.join(root, f"run_{number}")
    return trainer.strategy.broadcast(folder)
