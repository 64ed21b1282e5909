"""``Stage``, and the callback that runs a Trainer's stages once pretraining ends."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol, TypeVar, runtime_checkable

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.hooks import RemovableHandle

from cdl_lightning.coders import describe_coder
from cdl_lightning.model.model import Model
from cdl_lightning.model.storage import CHECKPOINT_KEY
from cdl_lightning.training import checkpoints
from cdl_lightning.training.checkpoints import Checkpoint
from cdl_lightning.training.datamodule import fit_data_of
from cdl_lightning.training.fit_data import DataRequest
from cdl_lightning.training.hyperparameters import log_hyperparameters
from cdl_lightning.training.plan import Plan
from cdl_lightning.training.run_files import (
    RunCheckpoints,
    restore_best_epoch,
    write_model,
)
from cdl_lightning.training.stages import run_stages
from cdl_lightning.training.state import FitState, Outcome, StageFunction
from cdl_lightning.training.user_modules import begin_user_fit, guard_layer, read_user_run

CallbackType = TypeVar("CallbackType", bound=Callback)
_SIGTERM_STATUS = 143


class Stage(Callback, ABC):
    """A callback that changes the dictionary after pretraining.

    The stages of a Trainer run in the order listed, when ``on_fit_end`` begins: that is the one
    hook which is reached after early stopping, with zero epochs, and on resuming a finished run.

    A stage of your own subclasses this, and defines ``run``.

    >>> import torch
    >>> from lightning.pytorch import Trainer
    >>> import cdl_lightning as cdl
    >>> class Rectify(cdl.Stage):
    ...     def run(self, state):
    ...         state.layer.set_atoms(state.atoms("cpu").abs())
    >>> module = cdl.SimCDL(cdl.DictionaryLayer(4, 6))
    >>> trainer = Trainer(max_epochs=0, callbacks=[Rectify()], barebones=True)
    >>> trainer.fit(module, cdl.VectorDataModule(torch.randn(50, 4)))
    >>> bool(module.model.atoms.min() >= 0)
    True
    """

    @abstractmethod
    def run(self, state: FitState) -> Outcome | None:
        """Learn from ``state.rows``, and change ``state.layer`` or ``state.head``.

        Args:
            state: The ``FitState`` that the earlier stages have left.

        Returns:
            None, or an ``Outcome`` with entries for the model's summary.
        """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        add_missing_callbacks(trainer)


class FunctionStage(Stage):
    """One of a plan's stages."""

    def __init__(self, function: StageFunction) -> None:
        self.function = function

    def run(self, state: FitState) -> Outcome | None:
        return self.function(state)


@runtime_checkable
class PlannedModule(Protocol):
    """One of the package's modules, which begins its own fit. For a user's, the runner does."""

    plan: Plan

    def logged_settings(self) -> Mapping[str, object]: ...


class AvoidMPS(Callback):
    """Keeps a run on the CPU where the Trainer has picked Apple's MPS."""

    _picked_device: torch.device | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.strategy.root_device.type == "mps":
            rank_zero_info("cdl_lightning runs on the CPU: MPS lacks operators that it needs.")
            self._picked_device = trainer.strategy.root_device
            _set_root_device(trainer, torch.device("cpu"))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._release(trainer)

    def _release(self, trainer: Trainer) -> None:
        if self._picked_device is not None:
            _set_root_device(trainer, self._picked_device)
        self._picked_device = None


class PipelineRunner(AvoidMPS):
    """Connects a fit to its Trainer, and runs the stages. SimCDL and the stages add it themselves.

    It goes first among the callbacks, so all others find ``module.fit_state`` in ``on_fit_start``
    and the finished model in ``on_fit_end``.

    Args:
        writes_model: Whether to save the model beside any checkpoints or logs, and show its score.
    """

    def __init__(self, writes_model: bool = True) -> None:
        self.writes_model = writes_model
        self._resumed_from: Checkpoint | None = None
        self._layer_guard: RemovableHandle | None = None
        self._has_trained = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A new list, since Lightning is going through the old one.
        others = [callback for callback in _callbacks(trainer) if callback is not self]
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]
        if stage == "fit":
            pl_module.fit_state = None  # type: ignore[assignment]
            self._has_trained = False
        super().setup(trainer, pl_module, stage)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        if CHECKPOINT_KEY not in checkpoint:
            return
        if trainer.state.fn == "fit":
            self._resumed_from = checkpoint
        elif not isinstance(pl_module, PlannedModule):
            # New rows are then read and preprocessed as the checkpoint's were.
            pl_module.restored = read_user_run(pl_module, checkpoint)  # type: ignore[assignment]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, PlannedModule):
            user_state = begin_user_fit(pl_module, fit_data_of(trainer, DataRequest()))
            pl_module.fit_state = user_state  # type: ignore[assignment]
            self._layer_guard = guard_layer(user_state)

        state = require_fit_state(pl_module)
        state.ranks = checkpoints.ranks_of(trainer)
        state.progress.loggers = trainer.loggers
        has_bar = trainer.progress_bar_callback is not None
        state.progress.shows_progress = has_bar and trainer.is_global_zero
        _require_equal_ranks(state)
        if self._resumed_from is not None:
            checkpoints.resume(state, self._resumed_from)
        self._resumed_from = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_trained = True
        stream = require_fit_state(pl_module).data.stream
        if stream is not None and stream.is_used_up:
            trainer.should_stop = True

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        checkpoints.write_run(checkpoint, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = require_fit_state(pl_module)
        progress_bar = trainer.progress_bar_callback
        if progress_bar is not None:  # Rich's bar would stay below all that follows.
            progress_bar.teardown(trainer, pl_module, "fit")
        restore_best_epoch(trainer, pl_module)
        state.use_data(state.data.with_streamed_rows(reads_on=not self._has_trained))

        plan = Plan()
        module_settings: Mapping[str, object] = {}
        if isinstance(pl_module, PlannedModule):
            plan = pl_module.plan
            module_settings = pl_module.logged_settings()
        stages = [stage.run for stage in callbacks_of(trainer, Stage)]
        model = run_stages(state, stages, plan.final_stage)

        _log_score(trainer, state, model)
        log_hyperparameters(trainer, state, module_settings)
        if self.writes_model:
            write_model(trainer, model)
            _show_score(state, model)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":  # Every callback has added its final metrics by now.
            final_metrics = require_fit_state(pl_module).progress.final_metrics
            named = {f"final/{name}": value for name, value in final_metrics.items()}
            for logger in trainer.loggers:
                logger.log_metrics(named, trainer.global_step)
        self._release(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, SystemExit) and exception.code is None:
            exception.code = _SIGTERM_STATUS  # Lightning's answer to SIGTERM would mean success.
        self._release(trainer)

    def _release(self, trainer: Trainer) -> None:
        if self._layer_guard is not None:
            self._layer_guard.remove()
        self._layer_guard = None
        self._resumed_from = None
        super()._release(trainer)


def require_fit_state(module: LightningModule) -> FitState:
    """The state of the running fit, which every callback can rely on from ``on_fit_start`` on."""
    state = checkpoints.fit_state_of(module)
    assert state is not None
    return state


def callbacks_of(trainer: Trainer, kind: type[CallbackType]) -> list[CallbackType]:
    return [callback for callback in _callbacks(trainer) if isinstance(callback, kind)]


def missing_callbacks(trainer: Trainer) -> list[Callback]:
    """The callbacks that every run needs, and this Trainer does not have yet."""
    missing: list[Callback] = []
    if not callbacks_of(trainer, PipelineRunner):
        missing.append(PipelineRunner())
    if trainer.checkpoint_callbacks and not callbacks_of(trainer, RunCheckpoints):
        missing.append(RunCheckpoints())
    return missing


def add_missing_callbacks(trainer: Trainer) -> None:
    """For a user's module, which does not bring them. Lightning goes on to set them up."""
    _callbacks(trainer).extend(missing_callbacks(trainer))


def _callbacks(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def _set_root_device(trainer: Trainer, device: torch.device) -> None:
    trainer.strategy._root_device = device  # type: ignore[attr-defined]  # It has no public setter.


def _require_equal_ranks(state: FitState) -> None:
    """Each rank makes its own plan, so ranks with other data could choose other sizes."""
    choices = str(state.planned_choices)
    if state.trainable is not None:
        choices = f"{state.layer.n_atoms} atoms, {describe_coder(state.layer.coder)}, {choices}"
    first_fingerprint, first_choices = state.ranks.collect((state.data.fingerprint, choices))[0]
    difference = state.data.fingerprint.difference(first_fingerprint)
    if difference is None and choices != first_choices:
        difference = first_choices
    if difference is not None:
        raise ValueError(
            f"rank {state.ranks.index} is unlike rank 0, which has {difference}: give every rank "
            "the same data, or fix preprocessing, n_atoms and sparsity"
        )


def _log_score(trainer: Trainer, state: FitState, model: Model) -> None:
    score = model.summary["held_out"]
    if not score:
        return
    for logger in trainer.loggers:  # By its capital, TensorBoard shows it first.
        logger.log_metrics({"Score": score["value"]}, trainer.global_step)
    if score["measure"] == "accuracy":
        state.progress.final_metrics["val_accuracy"] = score["value"]


def _show_score(state: FitState, model: Model) -> None:
    """The progress bar's last score is of pretraining, so that of the finished model follows it."""
    score = model.summary["held_out"]
    if not score or not state.progress.shows_progress:
        return
    name = "val_accuracy" if score["measure"] == "accuracy" else f"held-out {score['measure']}"
    print(f"The finished model's {name}: {score['value']:.3f}")
