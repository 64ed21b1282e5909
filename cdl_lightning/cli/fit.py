"""``cdl fit``: LightningCLI over a recipe and a data module."""

import logging
import os
import pickle
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, cli
from lightning.pytorch.callbacks import Callback, ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from cdl_lightning import catalog
from cdl_lightning.base import checks
from cdl_lightning.base.files import atomic, one_writer
from cdl_lightning.base.progress import bar
from cdl_lightning.cli.run_folder import CONFIG_FILE, LOGS, RunFolder
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.model import storage
from cdl_lightning.model.storage import MODEL_FILE
from cdl_lightning.reading.columns.guessing import RISING
from cdl_lightning.report.page import REPORT_FILE, write_report
from cdl_lightning.report.summary import describe_choices, describe_data, describe_score, shown
from cdl_lightning.training.callbacks.dictionary_monitor import DictionaryMonitor
from cdl_lightning.training.datamodule import VectorDataModule
from cdl_lightning.training.module import PipelineModule
from cdl_lightning.training.run_files import LAST, RunCheckpoints, writes_files
from cdl_lightning.training.runner import PipelineRunner
from cdl_lightning.training.simcdl import SimCDL

# A smaller dictionary, or fewer rows, stay on the CPU unless a device is asked for.
_GPU_NUMBERS = 2**19
_GPU_ROWS = 10_000
_LENGTH_SETTINGS = (
    "max_epochs",
    "max_steps",
    "check_val_every_n_epoch",
    "val_check_interval",
    "limit_val_batches",
)
say = rank_zero_only(print)


def fit(arguments: list[str]) -> None:
    with quiet_lightning(), ExitStack() as held:
        try:
            FitCLI(arguments, held).fit_and_report()
        except MisconfigurationException as error:
            raise ValueError(f"the trainer's settings: {error}") from error


def _check_checkpoint(path: str) -> None:
    try:
        torch.load(path, "cpu", weights_only=True, mmap=True)["cdl"]
    except (OSError, RuntimeError, pickle.UnpicklingError, LookupError, TypeError) as error:
        advice = f"use a run's {LAST}"
        raise ValueError(f"{path} is missing, or no checkpoint of cdl fit; {advice}") from error


class FitCLI(cli.LightningCLI):
    """The ``model`` section is a Recipe, since the module's sizes are chosen from the data."""

    def __init__(self, arguments: list[str], held: ExitStack) -> None:
        self.held = held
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

    def add_core_arguments_to_parser(self, parser: cli.LightningArgumentParser) -> None:
        add = parser.add_argument
        usual = "By default classify with labels, else features."
        add("--task", type=str | None, help=f"{', '.join(catalog.tasks())}. {usual}")
        add("--out", type=str | None, help="The run's folder; by default a new one in runs/.")
        add("--overwrite", action="store_true", help="Replace a run in --out.")
        add("--ckpt_path", type=str | None, help="Resume from this checkpoint.")
        parser.add_class_arguments(VectorDataModule, "data", skip={"x", "y", "group", "n_views"})
        add("--data.group", type=str | None, help="The column whose rows stay together in splits.")
        parser.add_class_arguments(Recipe, "model", skip={"task"})
        add("--optimizer", type=cli.OptimizerCallable | None, help="Any of torch.optim.")
        add("--lr_scheduler", type=cli.LRSchedulerCallable | None, help="Stepped after each batch.")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({"trainer.devices": 1})  # More would change the global batch.

    def instantiate_classes(self) -> None:
        if self.config.data.path is None:
            raise ValueError("give the training file with --data.path, or a config with --config")
        checks.one_of("task", self.config.task, None, *catalog.tasks())
        self.folder = self._claim_folder()
        work = self.folder.work
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # They are said below.
            self.config_init = parts = self.parser.instantiate(self.config)
        recipe, chosen = replace(parts.model, task=self.config.task), parts.trainer
        for name, part in (("optimizer", parts.optimizer), ("schedule", parts.lr_scheduler)):
            if part and getattr(recipe, name):
                raise ValueError(f"the {name} is given twice: leave out --model.{name}")
            setattr(recipe, name, part or getattr(recipe, name))
        data = parts.data
        if self.config.data.sequences is None:
            data.dataset = recipe.best_reading(data.dataset, data.options)
        say(describe_data(parts.data.dataset), flush=True)
        own_length = chosen.max_epochs is not None or chosen.max_steps != -1
        if own_length:
            recipe.steps = max(chosen.max_epochs or 0, chosen.max_steps)
        progress = chosen.enable_progress_bar is not False
        run = recipe.assemble(parts.data, show_progress=progress and _is_first_rank())
        self.model, self.datamodule = run.module, run.data
        if self.config.task is None and run.module.plan.task == "features":
            say("Labels       none; to classify, name their column with --data.label")
        for column in parts.data.dataset.schema.table or ():
            if self.config.task == "detect" and column.reason == RISING:
                name = shlex.quote(shown(column.name, 100))
                say(f"Note         rows are judged alone; for a recording, add --data.time {name}")
        plan = run.module.plan
        say(describe_choices(str(plan.task), plan.chosen, plan.method), flush=True)
        settings = {
            name: value
            for name, value in run.trainer_settings().items()
            if chosen[name] is None or name == "max_steps"
            if not (own_length and name in _LENGTH_SETTINGS)
        }
        if run.steps and not own_length and chosen.val_check_interval is None:
            settings["check_val_every_n_epoch"] = None
        if chosen.accelerator == "auto":  # The compiled CPU kernels are the path for all but CUDA.
            wants_gpu = chosen.devices != 1 or _gpu_pays(run.module, len(data.dataset.rows))
            settings["accelerator"] = "cuda" if wants_gpu and torch.cuda.is_available() else "cpu"
        if chosen.logger in (None, True):
            settings["logger"] = TensorBoardLogger(work, LOGS)
        own = chosen.callbacks if isinstance(chosen.callbacks, list) else [chosen.callbacks]
        writer = _ConfigWriter(work / CONFIG_FILE, self._config_text())
        callbacks = [*run.stages, DictionaryMonitor(), writer, *filter(None, own)]
        callbacks += [PretrainingBar()] * progress + [PipelineRunner(writes_model=False)]
        callbacks += [RunCheckpoints(work)] * (chosen.enable_checkpointing is not False)
        settings |= {"callbacks": callbacks, "default_root_dir": work}
        self.trainer = self.instantiate_trainer(**settings)

    def _claim_folder(self) -> RunFolder:
        """The first rank claims it until the command ends; the others only name it."""
        config = self.config
        out = RunFolder.name(config.out, config.ckpt_path, str(config.data.path))
        if config.ckpt_path:
            _check_checkpoint(config.ckpt_path)
        if not _is_first_rank():
            return RunFolder(out, out)
        if out.is_file():
            raise ValueError(f"--out {out} is a file; give a folder for the run")
        for made in (folder for folder in reversed([out, *out.parents]) if not folder.exists()):
            made.mkdir(exist_ok=True)
            self.held.callback(_remove_if_empty, made)
        self.held.enter_context(one_writer(out))
        return RunFolder.open(out, config.ckpt_path, config.overwrite)

    def _config_text(self) -> str:
        """A config that repeats this run from any folder, and into a new one."""
        config = self.config.clone()
        config.out, config.overwrite, config.ckpt_path = None, False, None
        if Path(config.data.path).exists():
            if str(config.data.label).endswith(".npy") and Path(config.data.label).is_file():
                config.data.label = os.path.abspath(config.data.label)
            config.data.path = os.path.abspath(config.data.path)
        chosen = "".join(f"#   {name}: {value}\n" for name, value in self.model.plan.chosen.items())
        heading = "# A null leaves a setting to the task, which chose as follows, and will again:\n"
        return heading + chosen + self.parser.dump(config, skip_unset=False)

    def fit_and_report(self) -> None:
        folder, trainer = self.folder, self.trainer
        try:
            checkpoint = self.config.ckpt_path
            trainer.fit(self.model, self.datamodule, ckpt_path=checkpoint, weights_only=True)
            if not trainer.is_global_zero or not writes_files(trainer):
                return
            model = self.model.model
            write_report(model, folder.work / REPORT_FILE, self.datamodule, self.model.curves)
            storage.save(model, folder.work / MODEL_FILE)
            folder.publish()
        except BaseException:
            if trainer.is_global_zero:
                self._salvage()
            raise
        out, command = folder.out, "encode" if model.head is None else "predict"
        print(f"\n{describe_score(model.summary)}")
        print(f"Model        {out / MODEL_FILE}\nReport       {out / REPORT_FILE}")
        if (out / LOGS).exists():
            print(f"TensorBoard  tensorboard --logdir {shlex.quote(str(out))}")
        print(f"Next         cdl {command} {shlex.quote(str(out))} NEW_FILE --out answers.csv")

    def _salvage(self) -> None:
        state, folder = self.model.fit_state, self.folder
        if folder.resume_command:
            print(f"\nStopped. To go on: {folder.resume_command}", file=sys.stderr)
        elif state is not None and state.finished is not None:
            storage.save(state.finished, folder.work / MODEL_FILE)
            print(f"\nStopped, but the model is in {folder.work / MODEL_FILE}", file=sys.stderr)
        else:
            folder.discard()


def _gpu_pays(module: PipelineModule, n_rows: int) -> bool:
    """A GPU takes hundreds of launches for a step that the CPU's kernels do in one call."""
    if not isinstance(module, SimCDL):
        return False
    return module.layer.weight.numel() >= _GPU_NUMBERS and n_rows >= _GPU_ROWS


def _is_first_rank() -> bool:
    return bool(rank_zero_only(lambda: True)())


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class _ConfigWriter(Callback):
    """Writes once every check has passed, so that bad input leaves nothing behind."""

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and writes_files(trainer):
            with atomic(self.path) as draft:
                draft.write_text(self.text, encoding="utf-8")
        for callback in trainer.checkpoint_callbacks:  # So that any stopped run can go on.
            if isinstance(callback, RunCheckpoints) and trainer.ckpt_path is None:
                callback.save_last(trainer)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and notices, and put the settings back afterwards."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


class PretrainingBar(ProgressBar):
    """Lightning's own bars start again with each epoch, and here an epoch can be one step."""

    def disable(self) -> None:
        """Nothing to do: only rank 0 ever shows the bar."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        total, done = trainer.estimated_stepping_batches, trainer.global_step
        total = max(total, done)
        self._bar = bar(None, "pretraining", trainer.is_global_zero, total=total, initial=done)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if curve := pl_module.curves.get("train_loss"):
            self._bar.set_postfix_str(f"loss {curve[-1][1]:.3f}", refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()
