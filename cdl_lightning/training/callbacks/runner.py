"""The callback that opens, checkpoints and ends a fit. SimCDL and the stages add it themselves."""

from __future__ import annotations

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from cdl_lightning.base import files
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.split import Split
from cdl_lightning.model import storage
from cdl_lightning.training import pipeline
from cdl_lightning.training import user_modules as own_module
from cdl_lightning.training.callbacks.checkpoints import RunCheckpoints, run_folder, writes_files
from cdl_lightning.training.datamodule import VectorDataModule
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.user_loaders import read_loaders


def _callbacks(trainer: Any, kind: type) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def stages_of(trainer: Trainer) -> list[pipeline.Work]:
    return [stage.work for stage in _callbacks(trainer, pipeline.Work)]


def missing_callbacks(trainer: Trainer) -> list[Callback]:
    """Those that every run needs, and this Trainer does not have yet."""
    needed = [PipelineRunner, RunCheckpoints] if trainer.checkpoint_callbacks else [PipelineRunner]
    return [kind() for kind in needed if not _callbacks(trainer, kind)]


def data_options(trainer: Trainer) -> DataOptions:
    data = getattr(trainer, "datamodule", None)
    return data.options if isinstance(data, VectorDataModule) else DataOptions()


def data_of(trainer: Trainer) -> tuple[Dataset, DataOptions, Split | None]:
    """What the Trainer is about to fit on; with a split, if the user's loaders make one."""
    data, options = getattr(trainer, "datamodule", None), data_options(trainer)
    if isinstance(data, VectorDataModule):
        return data.dataset, options, None
    dataset, split = read_loaders(trainer, options.seed)
    return dataset, options, split


def holds_out(trainer: Trainer, split: Split | None) -> bool:
    """Whether the held-out rows are kept from the training batches, as well as from the stages."""
    return split is not None or isinstance(getattr(trainer, "datamodule", None), VectorDataModule)


class PipelineRunner(Callback):
    """Keeps ``module.fit_state``, and writes the model unless checkpoints and loggers are off.

    Args:
        writes_model: False leaves that to the caller. It goes beside the checkpoints or the logs.
    """

    def __init__(self, writes_model: bool = True) -> None:
        self.writes_model = writes_model
        self._resumed: dict[str, Any] | None = None
        self._left_device: torch.device | None = None
        self._guard: Any = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._resumed = None
        if stage == "fit":
            pl_module.fit_state = None
        if trainer.strategy.root_device.type == "mps":
            rank_zero_info("cdl_lightning runs on the CPU: MPS lacks operators that it needs.")
            self._left_device = trainer.strategy.root_device
            trainer.strategy._root_device = torch.device("cpu")  # It has no public setter.

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict) -> None:
        if storage.CHECKPOINT_KEY in checkpoint:
            self._resumed = {storage.CHECKPOINT_KEY: checkpoint[storage.CHECKPOINT_KEY]}

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.fit_state is None:  # SimCDL has begun its own by now.
            dataset, options, split = data_of(trainer)
            state = own_module.begin(pl_module, dataset, options, split)
            state.held_out_is_unseen = state.encoder is None or holds_out(trainer, split)
            pipeline.check(state, stages_of(trainer), Runtime.of(trainer))
            pl_module.fit_state, self._guard = state, own_module.guard(state)
        if self._resumed is not None:
            pl_module.fit_state.resume(self._resumed)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict) -> None:
        if state := getattr(pl_module, "fit_state", None):
            state.snapshot().write_into(checkpoint)
            if state.pretrained is not None:  # Weight averaging would save the unrefined atoms.
                checkpoint["state_dict"] = pl_module.state_dict()

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        model = pipeline.finish(pl_module.fit_state, stages_of(trainer), Runtime.of(trainer))
        folders = [callback.folder for callback in _callbacks(trainer, RunCheckpoints)]
        if self.writes_model and (folders or trainer.loggers) and writes_files(trainer):
            folder = folders[0] if folders else run_folder(trainer)
            if trainer.is_global_zero:
                storage.save(model, files.join(folder, storage.MODEL_FILE))
            trainer.strategy.barrier()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._guard is not None:
            self._guard.remove()
        if self._left_device is not None:
            trainer.strategy._root_device = self._left_device
        self._guard = self._left_device = self._resumed = None

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, SystemExit) and exception.code is None:
            exception.code = 143  # Lightning answers SIGTERM with an exit that means success.
        self.teardown(trainer, pl_module, "fit")
