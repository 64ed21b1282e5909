"""Logging the settings of a finished run, so that runs can be compared."""

from collections.abc import Mapping
from functools import partial

from lightning.pytorch import Trainer
from lightning.pytorch.core.saving import save_hparams_to_yaml
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard.summary import hparams

from cdl_lightning.base import files
from cdl_lightning.coders import describe_coder, sparsity_of
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.training.pretraining import Schedule
from cdl_lightning.training.state import FitState

# A run without these stages logs these values, so that TensorBoard sees the difference.
_STAGE_SETTINGS = {
    "assignment": "none",
    "refinement_passes": 0,
    "refine_method": "none",
    "penalty": "none",
    "contrast_steps": 0,
}


def log_hyperparameters(
    trainer: Trainer, state: FitState, module_settings: Mapping[str, object]
) -> None:
    """Log the settings of a finished fit of the pipeline."""
    settings = {**_run_settings(trainer, state), **module_settings}
    if "optimizer" in settings:
        settings |= _foreign_optimisation(trainer)
    log_settings(trainer, settings)


def log_settings(trainer: Trainer, settings: Mapping[str, object]) -> None:
    if not trainer.is_global_zero:
        return
    plain = {name: _plain(value) for name, value in settings.items()}
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            _log_to_tensorboard(logger, plain)
        else:
            logger.log_hyperparams(plain)


def layer_settings(layer: DictionaryLayer) -> dict[str, object]:
    return {
        "n_atoms": layer.n_atoms,
        "sparsity": sparsity_of(layer.coder) or 0,
        "coder": str(describe_coder(layer.coder)),
    }


def _foreign_optimisation(trainer: Trainer) -> dict[str, object]:
    """The optimiser, rate and schedule that ran, unless the module's own ``Schedule`` set them.

    LightningCLI's ``--optimizer`` replaces ``configure_optimizers``, and so may a subclass.
    """
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    if not trainer.optimizers or any(isinstance(scheduler, Schedule) for scheduler in schedulers):
        return {}
    optimizer = trainer.optimizers[0]
    group = optimizer.param_groups[0]
    return {
        "optimizer": type(optimizer),
        "learning_rate": group.get("initial_lr", optimizer.defaults.get("lr")),
        "schedule": [type(scheduler) for scheduler in schedulers] or "constant",
    }


def _run_settings(trainer: Trainer, state: FitState) -> dict[str, object]:
    options = state.data.options
    chosen = state.model.summary["chosen"]
    settings: dict[str, object] = {"task": state.task}
    if state.trainable is not None:
        settings |= layer_settings(state.layer)
    settings |= {
        "steps": trainer.global_step,
        "batch_size": options.rows_per_step,
        "preprocessing": str(options.preprocessing or Preprocessing()),
        "augment": "default" if options.augment is None else options.augment,
        "seed": options.seed,
    }
    return settings | {name: chosen.get(name, usual) for name, usual in _STAGE_SETTINGS.items()}


def _log_to_tensorboard(logger: TensorBoardLogger, settings: dict[str, float | str]) -> None:
    """Lightning's own call would list the columns, which fixes their order.

    With no such list, TensorBoard puts first the settings in which the runs differ.
    """
    logger.hparams.update(settings)  # type: ignore[union-attr]
    save_hparams_to_yaml(files.join(logger.log_dir, logger.NAME_HPARAMS_FILE), logger.hparams)
    _, session_start, _ = hparams(settings, {})
    logger.experiment.file_writer.add_summary(session_start)


def _plain(value: object) -> float | str:
    """A number as it is, and anything else in words."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple):
        return ", ".join(str(_plain(item)) for item in value) or "none"
    if isinstance(value, partial):
        value = value.func
    if value is None:
        return "none"
    return getattr(value, "__name__", str(value))
