"""``cdl fit``: LightningCLI over a recipe and a data module."""

import logging
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer, cli
from lightning.pytorch.callbacks import Callback, ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tqdm import tqdm

from cdl_lightning import catalog
from cdl_lightning.base import checks, shell
from cdl_lightning.base.files import atomic, one_writer
from cdl_lightning.base.progress import bar
from cdl_lightning.cli.run_folder import CONFIG_FILE, LOG_FOLDER, RunFolder, output_folder
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.jobs.run import Run
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model
from cdl_lightning.model.storage import CHECKPOINT_KEY, MODEL_FILE
from cdl_lightning.reading.columns.guessing import SORTED_TIMESTAMP
from cdl_lightning.report.page import REPORT_FILE, write_report
from cdl_lightning.report.summary import (
    describe_choices,
    describe_data,
    describe_score,
    display_name,
)
from cdl_lightning.training.callbacks.dictionary_monitor import DictionaryMonitor
from cdl_lightning.training.datamodule import VectorDataModule
from cdl_lightning.training.module import PipelineModule
from cdl_lightning.training.run_files import LAST, RunCheckpoints, writes_files
from cdl_lightning.training.runner import PipelineRunner
from cdl_lightning.training.simcdl import SimCDL

# A smaller dictionary, or fewer rows, stay on the CPU unless a device is asked for. A GPU takes
# hundreds of launches for a step that the CPU's kernels do in one call.
_MIN_DICTIONARY_NUMBERS_FOR_GPU = 2**19
_MIN_ROWS_FOR_GPU = 10_000
# The job's values for these settings of the Trainer suit only the job's own number of steps.
_LENGTH_SETTINGS = (
    "max_epochs",
    "max_steps",
    "check_val_every_n_epoch",
    "val_check_interval",
    "limit_val_batches",
)
# Only Python can give these, or the command declares them again with a narrower type.
_SKIPPED_DATA_ARGUMENTS = {"x", "y", "paired", "group", "n_views"}
_LONGEST_COLUMN_NAME = 100
_print_on_first_rank = rank_zero_only(print)


def fit(arguments: list[str]) -> None:
    """Train on a file, and write a model and a report. ``arguments`` follow ``cdl fit``."""
    with quiet_lightning(), ExitStack() as cleanup:
        try:
            FitCLI(arguments, cleanup).fit_and_report()
        except MisconfigurationException as error:
            raise ValueError(f"the trainer's settings: {error}") from error


class FitCLI(cli.LightningCLI):
    """Parses the arguments and builds the run, which ``fit_and_report`` then trains.

    The config's ``model`` section is a Recipe, since the module's sizes are chosen from the data.

    Args:
        arguments: Those that follow ``cdl fit``.
        cleanup: It gets the lock on the run's folder, and must be closed when the command ends.
    """

    def __init__(self, arguments: list[str], cleanup: ExitStack) -> None:
        self.cleanup = cleanup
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
        default_task = "By default classify with labels, else features."
        add("--task", type=str | None, help=f"{', '.join(catalog.tasks())}. {default_task}")
        add("--out", type=str | None, help="The run's folder; by default a new one in runs/.")
        add("--overwrite", action="store_true", help="Replace a run in --out.")
        add("--ckpt_path", type=str | None, help="Resume from this checkpoint.")

        parser.add_class_arguments(VectorDataModule, "data", skip=_SKIPPED_DATA_ARGUMENTS)
        add(
            "--data.paired",
            type=str | None,
            help="The rows' partners: a file, or an array or column.",
        )
        add(
            "--data.group",
            type=str | None,
            help="The column, array or subfolder of groups.",
        )

        parser.add_class_arguments(Recipe, "model", skip={"task"})
        add("--optimizer", type=cli.OptimizerCallable | None, help="Any of torch.optim.")
        add("--lr_scheduler", type=cli.LRSchedulerCallable | None, help="Stepped after each batch.")

        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({"trainer.devices": 1})  # More would change the global batch.

    def instantiate_classes(self) -> None:
        """Claim the folder, read the data, and build the module and the Trainer."""
        if self.config.data.path is None:
            raise ValueError("give the training file with --data.path, or a config with --config")
        checks.one_of("task", self.config.task, None, *catalog.tasks())
        if self.config.trainer.default_root_dir is not None:
            raise ValueError("name the run's folder with --out, not --trainer.default_root_dir")
        self.folder = self._claim_folder()
        # The reader warns of what it assumed, which the description of the data says anyway.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self.config_init = self.parser.instantiate(self.config)

        run = self._assemble_run()
        self.model = run.module
        self.datamodule = run.data
        self._print_plan(run)
        self.trainer = self.instantiate_trainer(**self._trainer_settings(run))

    def fit_and_report(self) -> None:
        """Train, and write the model and the report. After a failure, keep what is of use."""
        trainer = self.trainer
        try:
            checkpoint = self.config.ckpt_path
            trainer.fit(self.model, self.datamodule, ckpt_path=checkpoint, weights_only=True)
            if not trainer.is_global_zero or not writes_files(trainer):
                return
            model = self.model.model
            write_report(model, self.folder.work / REPORT_FILE, self.datamodule, self.model.curves)
            storage.save(model, self.folder.work / MODEL_FILE)
            self.folder.publish()
        except BaseException:
            if trainer.is_global_zero:
                self._salvage_stopped_run()
            raise
        _print_result(model, self.folder.out, self.datamodule.dataset.all_notes)

    def _claim_folder(self) -> RunFolder:
        """Lock the run's folder until the command ends. Ranks after the first only get its name."""
        config = self.config
        out = output_folder(config.out, config.ckpt_path, str(config.data.path))
        if config.ckpt_path:
            _require_checkpoint(config.ckpt_path)
        if not _is_first_rank():
            return RunFolder(out, work=out)

        if out.is_file():
            raise ValueError(f"--out {out} is a file; give a folder for the run")
        for folder in reversed([out, *out.parents]):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                self.cleanup.callback(_remove_if_empty, folder)
        self.cleanup.enter_context(one_writer(out))
        return RunFolder.open(out, config.ckpt_path, config.overwrite)

    def _assemble_run(self) -> Run:
        """Describe the data, and let the recipe choose what the user left open."""
        recipe = self._recipe()
        data = self.config_init.data
        if self.config.data.sequences is None:
            data.dataset = recipe.best_reading(data.dataset, data.options)
        _print_on_first_rank(describe_data(data.dataset), flush=True)

        user_settings = self.config_init.trainer
        if _sets_length(user_settings):
            recipe = _with_trainers_length(recipe, user_settings)
        show_progress = _shows_progress(user_settings) and _is_first_rank()
        return recipe.assemble(data, show_progress=show_progress)

    def _recipe(self) -> Recipe:
        """The ``model`` section, with ``--task``, ``--optimizer`` and ``--lr_scheduler`` in it."""
        sections = self.config_init
        recipe = replace(sections.model, task=self.config.task)
        if sections.optimizer:
            if recipe.optimizer:
                raise ValueError("the optimizer is given twice: leave out --model.optimizer")
            recipe.optimizer = sections.optimizer
        if sections.lr_scheduler:
            if recipe.schedule:
                raise ValueError("the schedule is given twice: leave out --model.schedule")
            recipe.schedule = sections.lr_scheduler
        return recipe

    def _print_plan(self, run: Run) -> None:
        """Say what will be trained, after a hint wherever the user may have meant another task."""
        plan = run.module.plan
        if self.config.task is None and plan.task == "features" and not self.config.data.paired:
            advice = "to classify, name their column with --data.label"
            _print_on_first_rank(f"Labels       none; {advice}")
        for column in run.data.dataset.schema.table or ():
            if self.config.task == "detect" and column.reason == SORTED_TIMESTAMP:
                name = shell.quote(display_name(column.name, _LONGEST_COLUMN_NAME))
                advice = f"for a recording, add --data.time {name}"
                _print_on_first_rank(f"Note         rows are judged alone; {advice}")
        _print_on_first_rank(describe_choices(str(plan.task), plan.chosen, plan.method), flush=True)

    def _trainer_settings(self, run: Run) -> dict[str, object]:
        """The arguments of the Trainer that complete or replace the ``trainer`` section."""
        user_settings = self.config_init.trainer
        settings = _job_settings_left_open(run, user_settings)
        if user_settings.accelerator == "auto":
            settings["accelerator"] = _choose_accelerator(run, user_settings)
        if user_settings.logger in (None, True):
            settings["logger"] = TensorBoardLogger(self.folder.work, LOG_FOLDER)
        settings["callbacks"] = self._callbacks(run, user_settings)
        settings["default_root_dir"] = self.folder.work
        return settings

    def _callbacks(self, run: Run, user_settings: Namespace) -> list[Callback]:
        config_writer = _ConfigWriter(self.folder.work / CONFIG_FILE, self._config_text())
        callbacks: list[Callback] = [*run.stages, DictionaryMonitor(), config_writer]
        if isinstance(user_settings.callbacks, list):
            callbacks.extend(user_settings.callbacks)
        elif user_settings.callbacks is not None:
            callbacks.append(user_settings.callbacks)
        if _shows_progress(user_settings):
            callbacks.append(PretrainingBar())
        callbacks.append(PipelineRunner(writes_model=False))  # The model must follow the report.
        if user_settings.enable_checkpointing is not False:
            callbacks.append(RunCheckpoints(self.folder.work))
        return callbacks

    def _config_text(self) -> str:
        """A config that repeats this run from any working directory, and into a new folder."""
        config = self.config.clone()
        config.out = None
        config.overwrite = False
        config.ckpt_path = None
        if Path(config.data.path).exists():
            if str(config.data.label).endswith(".npy") and Path(config.data.label).is_file():
                config.data.label = os.path.abspath(config.data.label)
            config.data.path = os.path.abspath(config.data.path)
        if config.data.paired and Path(config.data.paired).exists():
            config.data.paired = os.path.abspath(config.data.paired)

        heading = "# A null leaves a setting to the task, which chose as follows, and will again:\n"
        choices = [f"#   {name}: {value}\n" for name, value in self.model.plan.chosen.items()]
        return heading + "".join(choices) + self.parser.dump(config, skip_unset=False)

    def _salvage_stopped_run(self) -> None:
        """Say how to resume; or else save a model that is finished; or else leave nothing."""
        state = self.model.fit_state
        if self.folder.resume_command:
            print(f"\nStopped. To go on: {self.folder.resume_command}", file=sys.stderr)
        elif state is not None and state.finished is not None:
            model_path = self.folder.work / MODEL_FILE
            storage.save(state.finished, model_path)
            print(f"\nStopped, but the model is in {model_path}", file=sys.stderr)
        else:
            self.folder.discard()


def _require_checkpoint(path: str) -> None:
    """Refuse a file that is not one of this package's checkpoints."""
    try:
        torch.load(path, "cpu", weights_only=True, mmap=True)[CHECKPOINT_KEY]
    except (OSError, RuntimeError, pickle.UnpicklingError, LookupError, TypeError) as error:
        advice = f"use a run's {LAST}"
        raise ValueError(f"{path} is missing, or no checkpoint of cdl fit; {advice}") from error


def _sets_length(user_settings: Namespace) -> bool:
    """Whether the ``trainer`` section has a number of epochs or steps."""
    return user_settings.max_epochs is not None or user_settings.max_steps != -1


def _with_trainers_length(recipe: Recipe, user_settings: Namespace) -> Recipe:
    """The recipe, with ``steps`` that say whether there is pretraining. The Trainer counts it."""
    option = "--trainer.max_epochs" if user_settings.max_steps == -1 else "--trainer.max_steps"
    # Lightning's -1 is a run with no end.
    steps = max(abs(user_settings.max_epochs or 0), user_settings.max_steps)
    if recipe.fixed and steps:
        raise ValueError(f"fixed keeps the start as it is, so it does not use {option}")
    if recipe.steps is not None:
        _print_on_first_rank(f"Note         {option} takes the place of steps={recipe.steps}")
    return replace(recipe, steps=steps)


def _shows_progress(user_settings: Namespace) -> bool:
    return user_settings.enable_progress_bar is not False  # Its default is None.


def _job_settings_left_open(run: Run, user_settings: Namespace) -> dict[str, object]:
    """The job's settings for the Trainer, without those that the ``trainer`` section decides."""
    user_sets_length = _sets_length(user_settings)
    settings: dict[str, object] = {}
    for name, value in run.trainer_settings().items():
        if user_sets_length and name in _LENGTH_SETTINGS:
            continue
        if user_settings[name] is None or name == "max_steps":  # That one is -1 if it is not set.
            settings[name] = value
    if run.steps and not user_sets_length and user_settings.val_check_interval is None:
        # The job's interval of validation counts steps across epochs, which requires this.
        settings["check_val_every_n_epoch"] = None
    return settings


def _choose_accelerator(run: Run, user_settings: Namespace) -> str:
    """CUDA for a large job or several devices. All else is left to the compiled CPU kernels."""
    is_large = (
        isinstance(run.module, SimCDL)
        and run.module.layer.weight.numel() >= _MIN_DICTIONARY_NUMBERS_FOR_GPU
        and len(run.data.dataset.rows) >= _MIN_ROWS_FOR_GPU
    )
    wants_gpu = is_large or user_settings.devices != 1
    if wants_gpu and torch.cuda.is_available():
        return "cuda"
    return "cpu"


def _print_result(model: Model, out: Path, printed_notes: list[str]) -> None:
    """Print the score, the run's files, and the command that applies the model."""
    quoted_out = shell.quote(str(out))
    next_command = "encode" if model.head is None else "predict"
    print(f"\n{describe_score(model.summary)}")
    for note in model.summary.get("notes", ()):
        if note not in printed_notes and note not in model.summary.get("result", ""):
            print(f"Note         {note}")
    print(f"Model        {out / MODEL_FILE}")
    print(f"Report       {out / REPORT_FILE}")
    if (out / LOG_FOLDER).exists():
        print(f"TensorBoard  tensorboard --logdir {quoted_out}")
    print(f"Next         cdl {next_command} {quoted_out} NEW_FILE --out answers.csv")


def _is_first_rank() -> bool:
    """Whether this is rank 0, which Lightning can tell before there is a Trainer."""
    return bool(rank_zero_only(lambda: True)())


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class _ConfigWriter(Callback):
    """Writes the config and a first checkpoint, so that a run can be resumed wherever it stops.

    It waits for the start of the fit, when every check has passed, so bad input leaves no files.
    """

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.text = text

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and writes_files(trainer):
            with atomic(self.path) as draft:
                draft.write_text(self.text, encoding="utf-8")
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, RunCheckpoints) and trainer.ckpt_path is None:
                callback.save_last(trainer)


class PretrainingBar(ProgressBar):
    """One bar for all steps. Lightning's start again with each epoch, which can be one step."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: tqdm | None = None

    def disable(self) -> None:
        """Lightning calls this on the other ranks, which show no bar in any case."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = trainer.global_step
        n_steps = max(trainer.estimated_stepping_batches, step)
        self._bar = bar(None, "pretraining", trainer.is_global_zero, total=n_steps, initial=step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        assert self._bar is not None and isinstance(pl_module, PipelineModule)
        losses = pl_module.curves.get("train_loss")
        if losses:
            _step, latest_loss = losses[-1]
            self._bar.set_postfix_str(f"loss {latest_loss:.3f}", refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and notices within the block."""
    with warnings.catch_warnings(), ExitStack() as restorers:
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for name in ("lightning.pytorch", "lightning.fabric"):
            logger = logging.getLogger(name)
            restorers.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
