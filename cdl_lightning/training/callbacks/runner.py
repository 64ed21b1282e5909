"""``Stage``, and the callback that runs a Trainer's stages once pretraining ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.core.saving import save_hparams_to_yaml
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.tensorboard.summary import hparams

from cdl_lightning.base import files
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.split import Split
from cdl_lightning.model import storage
from cdl_lightning.training import checkpoints
from cdl_lightning.training.batches import POOL, DataOptions
from cdl_lightning.training.checkpoints import RunCheckpoints
from cdl_lightning.training.datamodule import VectorDataModule
from cdl_lightning.training.own_parts import UserLoaders, begin_fit, guard_layer, restore_run
from cdl_lightning.training.stages import run_stages
from cdl_lightning.training.state import FitState

# A run without these stages logs these values, so that TensorBoard sees the difference.
_STAGE_SETTINGS = {
    "assignment": "none",
    "refinement_passes": 0,
    "refine_method": "none",
    "penalty": "none",
    "contrast_steps": 0,
}


class Stage(Callback, ABC):
    """A callback that changes the dictionary after pretraining.

    The stages of a Trainer run in the order listed, when ``on_fit_end`` begins: that is the one
    hook which is reached after early stopping, with zero epochs, and on resuming a finished run.
    """

    @abstractmethod
    def run(self, state: FitState) -> None:
        """Learn from ``state.rows``, and change ``state.layer`` or ``state.head``."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A module of the user's own does not bring these. Lightning goes on to set them up.
        trainer.callbacks.extend(missing_callbacks(trainer))


class FunctionStage(Stage):
    """One of a Recipe's stages."""

    def __init__(self, function: Callable[[FitState], Any]) -> None:
        self.function = function

    def run(self, state: FitState) -> None:
        self.function(state)


class AvoidMPS(Callback):
    """Keeps a run on the CPU where the Trainer has picked Apple's MPS."""

    _left_device: torch.device | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainer.strategy.root_device.type == "mps":
            rank_zero_info("cdl_lightning runs on the CPU: MPS lacks operators that it needs.")
            self._left_device = trainer.strategy.root_device
            trainer.strategy._root_device = torch.device("cpu")  # It has no public setter.

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._release(trainer)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._release(trainer)

    def _release(self, trainer: Any) -> None:
        if self._left_device is not None:
            trainer.strategy._root_device = self._left_device
        self._left_device = None


class PipelineRunner(AvoidMPS):
    """Opens and ends a fit. SimCDL and the stages add it to the Trainer themselves.

    It goes first among the callbacks, so all others find ``module.fit_state`` in ``on_fit_start``
    and the finished model in ``on_fit_end``.

    Args:
        writes_model: Whether to save the model beside any checkpoints or logs.
    """

    def __init__(self, writes_model: bool = True) -> None:
        self.writes_model = writes_model
        self._loaders: UserLoaders | None = None
        self._resumed: dict[str, Any] | None = None
        self._guard: Any = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: callback is not self)
        if stage == "fit":
            pl_module.fit_state, self._has_trained = None, False
        super().setup(trainer, pl_module, stage)

    def read_data(
        self, trainer: Any, n_atoms: int, needs_neighbours: bool = False
    ) -> tuple[Dataset, Split | None]:
        """What the Trainer is about to fit on; with a split, if the user's loaders make one."""
        if isinstance(trainer.datamodule, VectorDataModule):
            return trainer.datamodule.dataset, None
        n_ahead = max(n_atoms, POOL if needs_neighbours else 256)
        self._loaders = UserLoaders(trainer, data_options(trainer).seed, n_ahead)
        return self._loaders.dataset()

    @property
    def holds_out(self) -> bool:
        """Whether the held-out rows are kept from the training batches too."""
        return self._loaders is None or self._loaders.has_validation

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict) -> None:
        if storage.CHECKPOINT_KEY in checkpoint and trainer.state.fn == "fit":
            self._resumed = checkpoint
        elif storage.CHECKPOINT_KEY in checkpoint and not hasattr(pl_module, "view_sampler"):
            restore_run(pl_module, checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.fit_state is None:  # SimCDL has begun its own by now.
            dataset, split = self.read_data(trainer, 2)
            state = begin_fit(pl_module, dataset, data_options(trainer), split)
            state.held_out_is_unseen = not state.encoder or self.holds_out
            pl_module.fit_state, self._guard = state, guard_layer(state)
        state = pl_module.fit_state
        state.ranks, state.loggers = checkpoints.ranks_of(trainer), trainer.loggers
        state.shows_progress = trainer.progress_bar_callback is not None and trainer.is_global_zero
        _require_equal_ranks(state)
        if self._resumed is not None:
            checkpoints.resume(state, self._resumed)
        self._resumed = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._has_trained = True
        if self._loaders is not None and self._loaders.is_used_up:
            trainer.should_stop = True

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict) -> None:
        checkpoints.write_run(checkpoint, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        state = pl_module.fit_state
        checkpoints.restore_best_epoch(trainer, pl_module)
        if self._loaders is not None and state.dataset.is_stream:
            state.dataset, split = self._loaders.dataset(read_on=not self._has_trained)
            split = split or state.options.split(state.dataset)
            state.split = split.preprocessed(state.preprocessor)
        model = run_stages(state, [stage.run for stage in callbacks_of(trainer, Stage)])
        if score := model.summary["held_out"]:
            for logger in trainer.loggers:  # By its capital, TensorBoard shows it first.
                logger.log_metrics({"Score": score["value"]}, trainer.global_step)
            if score["measure"] == "accuracy":
                state.final_metrics["val_accuracy"] = score["value"]
        _log_hyperparameters(trainer, pl_module)
        if self.writes_model:
            checkpoints.write_model(trainer, model)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # Every callback has added its final metrics by now.
            final = {f"final/{name}": v for name, v in pl_module.fit_state.final_metrics.items()}
            for logger in trainer.loggers:
                logger.log_metrics(final, trainer.global_step)
        self._release(trainer)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, SystemExit) and exception.code is None:
            exception.code = 143  # Lightning answers SIGTERM with an exit that means success.
        self._release(trainer)

    def _release(self, trainer: Any) -> None:
        if self._guard is not None:
            self._guard.remove()
        super()._release(trainer)
        self._guard = self._resumed = self._loaders = None


def callbacks_of(trainer: Any, kind: type) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def missing_callbacks(trainer: Trainer) -> list[Callback]:
    """Those that every run needs, and this Trainer does not have yet."""
    needed = [PipelineRunner, RunCheckpoints] if trainer.checkpoint_callbacks else [PipelineRunner]
    return [kind() for kind in needed if not callbacks_of(trainer, kind)]


def data_options(trainer: Any) -> DataOptions:
    data = trainer.datamodule
    return data.options if isinstance(data, VectorDataModule) else DataOptions()


def _require_equal_ranks(state: FitState) -> None:
    ours = f"{state.layer.n_atoms} atoms, {storage.coder_text(state.layer.coder)}, {state.chosen}"
    fingerprint, choices = state.ranks.collect((state.fingerprint, ours))[0]
    if difference := state.fingerprint.difference(fingerprint) or (choices != ours and choices):
        raise ValueError(
            f"rank {state.ranks.index} is unlike rank 0, which has {difference}: give every rank "
            "the same data, or fix preprocessing, n_atoms and sparsity"
        )


def _log_hyperparameters(trainer: Trainer, module: Any) -> None:
    state, options = module.fit_state, module.fit_state.options
    settings = {
        "task": state.task,
        "n_atoms": state.layer.n_atoms,
        "sparsity": getattr(state.layer.coder, "sparsity", None) or 0,
        "coder": storage.coder_text(state.layer.coder),
        "steps": trainer.global_step,
        "batch_size": options.rows_per_step,
        "preprocessing": str(options.preprocessing),
        "augment": "default" if options.augment is None else _in_words(options.augment),
        "seed": options.seed,
    } | {name: state.chosen.get(name, usual) for name, usual in _STAGE_SETTINGS.items()}
    if hasattr(module, "view_sampler"):
        settings |= vars(module.settings) | {"negatives": module.negatives}
        settings["pretrain_sparsity"] = settings["pretrain_sparsity"] or settings["sparsity"]
        if not settings["learning_rate"]:
            settings["learning_rate"] = trainer.optimizers[0].defaults["lr"]
    settings |= {k: _in_words(v) for k, v in settings.items() if not isinstance(v, int | float)}
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if not isinstance(logger, TensorBoardLogger):
            logger.log_hyperparams(settings)
            continue
        logger.hparams.update(settings)
        save_hparams_to_yaml(files.join(logger.log_dir, logger.NAME_HPARAMS_FILE), logger.hparams)
        # With no list of columns, TensorBoard puts first the settings in which the runs differ.
        _, session, _ = hparams(settings, {})
        logger.experiment.file_writer.add_summary(session)


def _in_words(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_in_words, value)) or "none"
    value = getattr(value, "func", value)
    return "none" if value is None else getattr(value, "__name__", str(value))
