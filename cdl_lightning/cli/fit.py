"""``cdl fit``: LightningCLI over a recipe and a data module."""

from __future__ import annotations

import os
import pickle
import shlex
import shutil
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from cdl_lightning.base import checks
from cdl_lightning.base.files import atomic, is_url
from cdl_lightning.cli.quiet import quiet_lightning
from cdl_lightning.model.storage import MODEL_FILE
from cdl_lightning.report.page import REPORT_FILE, write_report
from cdl_lightning.report.summary import describe_choices, describe_data, describe_score
from cdl_lightning.tasks.recipe import TASKS, Recipe
from cdl_lightning.training.callbacks.checkpoints import LAST, RunCheckpoints, writes_files
from cdl_lightning.training.callbacks.keeper import FitKeeper
from cdl_lightning.training.callbacks.progress import PretrainingBar
from cdl_lightning.training.datamodule import VectorDataModule
from cdl_lightning.training.module import SimCDL
from cdl_lightning.training.stages.monitor import DictionaryMonitor

CONFIG_FILE = "config.yaml"
_LENGTH_SETTINGS = (
    "max_epochs",
    "max_steps",
    "check_val_every_n_epoch",
    "val_check_interval",
    "limit_val_batches",
)
say = rank_zero_only(print)


def fit(arguments: list[str]) -> None:
    with quiet_lightning():
        try:
            FitCLI(arguments).fit_and_report()
        except MisconfigurationException as error:
            raise ValueError(f"the trainer's settings: {error}") from error


def _check_checkpoint(path: str) -> None:
    try:
        torch.load(path, "cpu", weights_only=True, mmap=True)["cdl"]
    except (OSError, RuntimeError, pickle.UnpicklingError, LookupError, TypeError) as error:
        raise ValueError(
            f"{path} is missing, or no checkpoint of cdl fit; use a run's {LAST}"
        ) from error


class FitCLI(LightningCLI):
    """The ``model`` section is a Recipe, since the module's sizes are chosen from the data."""

    def __init__(self, arguments: list[str]) -> None:
        super().__init__(
            SimCDL,
            VectorDataModule,
            args=arguments,
            run=False,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={
                "prog": "cdl fit",
                "usage": "cdl fit --data.path FILE [--data.label COLUMN] [--data.id COLUMN] "
                "[--task TASK] [--out FOLDER] [--config FILE] [OPTION ...]",
                "description": "Train on a file, and write a model and a report.",
                "exit_on_error": False,
            },
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--task",
            type=str | None,
            help=f"{', '.join(TASKS)}. By default classify with labels, else features.",
        )
        parser.add_argument(
            "--out", type=str | None, help="The run's folder; by default a new one in runs/."
        )
        parser.add_argument("--overwrite", action="store_true", help="Replace a model in --out.")
        parser.add_argument("--ckpt_path", type=str | None, help="Resume from this checkpoint.")
        parser.add_class_arguments(VectorDataModule, "data", skip={"x", "y"})
        parser.add_class_arguments(Recipe, "model", skip={"task"})
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({"trainer.devices": 1})  # More would change the global batch.

    def instantiate_classes(self) -> None:
        if self.config.data.path is None:
            raise ValueError("give the training file with --data.path, or a config with --config")
        checks.one_of("task", self.config.task, None, *TASKS)
        self.out = self._choose_folder()
        self.config_init = parts = self.parser.instantiate(self.config)
        recipe, chosen = replace(parts.model, task=self.config.task), parts.trainer
        say(describe_data(parts.data.dataset), flush=True)
        own_length = chosen.max_epochs is not None or chosen.max_steps != -1
        if own_length:
            recipe.steps = max(chosen.max_epochs or 0, chosen.max_steps)
        progress = chosen.enable_progress_bar is not False
        run = recipe.assemble(
            parts.data, show_progress=progress and bool(rank_zero_only(lambda: True)())
        )
        self.model, self.datamodule = run.module, run.data
        say(describe_choices(run.module.goal.task, run.module.goal.chosen), flush=True)
        settings = {
            name: value
            for name, value in run.trainer_settings().items()
            if chosen[name] is None or name == "max_steps"
            if not (own_length and name in _LENGTH_SETTINGS)
        }
        if run.steps and not own_length and chosen.val_check_interval is None:
            settings["check_val_every_n_epoch"] = None
        if chosen.accelerator == "auto":  # The compiled CPU kernels are the path for all but CUDA.
            settings["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
        if chosen.logger in (None, True):
            settings["logger"] = TensorBoardLogger(self.out, "tensorboard", default_hp_metric=False)
        own = chosen.callbacks if isinstance(chosen.callbacks, list) else [chosen.callbacks]
        callbacks = [
            *run.stages,
            DictionaryMonitor(),
            _ConfigWriter(self.out / CONFIG_FILE, self._config_text()),
        ]
        callbacks += [c for c in own if c] + [PretrainingBar()] * progress + [FitKeeper(self.out)]
        callbacks += [RunCheckpoints(self.out)] * (chosen.enable_checkpointing is not False)
        self.trainer = self.instantiate_trainer(
            **settings, callbacks=callbacks, default_root_dir=self.out
        )

    def _choose_folder(self) -> Path:
        config = self.config
        if config.ckpt_path:
            _check_checkpoint(config.ckpt_path)
        if config.out is None and config.ckpt_path is None:
            stem = Path(str(config.data.path).removeprefix("sklearn:")).resolve().name.split(".")[0]
            names = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in count(1))
            return next(folder for folder in names if not folder.exists())
        if is_url(config.out or config.ckpt_path):
            raise ValueError("--out and --ckpt_path are local paths; copy the run afterwards")
        out = Path(config.out or Path(config.ckpt_path).parent)
        if out.is_file():
            raise ValueError(f"--out {out} is a file; give a folder for the run")
        if (out / MODEL_FILE).exists() and not config.overwrite:
            raise ValueError(
                f"{out} already holds a model; choose another --out, or add --overwrite"
            )
        return out

    def _config_text(self) -> str:
        """A config that repeats this run from any folder, and into a new one."""
        config = self.config.clone()
        config.out, config.overwrite, config.ckpt_path = None, False, None
        if Path(config.data.path).exists():
            if (
                config.data.label
                and config.data.label.endswith(".npy")
                and Path(config.data.label).is_file()
            ):
                config.data.label = os.path.abspath(config.data.label)
            config.data.path = os.path.abspath(config.data.path)
        return self.parser.dump(config, skip_unset=False)

    def fit_and_report(self) -> None:
        out, is_new = self.out, not self.out.exists()
        try:
            self.trainer.fit(
                self.model, self.datamodule, ckpt_path=self.config.ckpt_path, weights_only=True
            )
        except BaseException:
            if (out / LAST).exists():
                again = ["cdl", "fit", "--config", out / CONFIG_FILE, "--ckpt_path", out / LAST]
                say(f"\nStopped. To go on: {shlex.join(map(str, again))}", file=sys.stderr)
            elif is_new and self.trainer.is_global_zero and not (out / MODEL_FILE).exists():
                shutil.rmtree(out, ignore_errors=True)
            raise
        if not self.trainer.is_global_zero or not writes_files(self.trainer):
            return
        write_report(self.model.model, out / REPORT_FILE, self.datamodule, self.model.curves)
        command = "encode" if self.model.model.head is None else "predict"
        print(f"\n{describe_score(self.model.model.summary)}")
        print(f"Model        {out / MODEL_FILE}\nReport       {out / REPORT_FILE}")
        if isinstance(self.trainer.logger, TensorBoardLogger):
            logs = shlex.quote(str(self.trainer.logger.save_dir))
            print(f"TensorBoard  tensorboard --logdir {logs}")
        print(f"Next         cdl {command} {shlex.quote(str(out))} NEW_FILE --out answers.csv")


class _ConfigWriter(Callback):
    """Writes once every check has passed, so that bad input leaves nothing behind."""

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and writes_files(trainer):
            with atomic(self.path) as draft:
                draft.write_text(self.text, encoding="utf-8")
