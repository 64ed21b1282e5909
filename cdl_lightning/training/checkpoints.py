"""The checkpoints of a run: when they are written, and what they hold beside the weights.

They hold only plain values and tensors, so loading one runs no code.
"""

import time
from dataclasses import asdict
from itertools import count
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from numpy import ndarray
from torch import nn

from cdl_lightning import coders
from cdl_lightning.base import files
from cdl_lightning.base.ranks import Ranks
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.schema import Schema
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model import migrations, storage
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.model import Dictionary, Model
from cdl_lightning.model.storage import CHECKPOINT_KEY, MODEL_FILE
from cdl_lightning.training.negatives import MemoryBank, MomentumQueue, Negatives
from cdl_lightning.training.state import DataFingerprint, FitState

_BUILT_IN = (DictionaryLayer, MemoryBank, MomentumQueue, *coders.BUILT_IN)
LAST, FINAL = "last.ckpt", "final.ckpt"


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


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
        callbacks: list[Any] = trainer.checkpoint_callbacks if writes_files(trainer) else []
        others = [callback for callback in callbacks if getattr(callback, "monitor", None)][1:]
        for callback in (callback for callback in callbacks if callback not in others):
            callback.best_model_path = files.join(self.folder, FINAL)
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


def write_model(trainer: Any, model: Model) -> None:
    """Saves the model beside the run's checkpoints or logs, if it has any."""
    folders = [c.folder for c in trainer.callbacks if isinstance(c, RunCheckpoints)]
    if (folders or trainer.loggers) and writes_files(trainer):
        folder = folders[0] if folders else run_folder(trainer)
        if trainer.is_global_zero:
            storage.save(model, files.join(folder, MODEL_FILE))
        trainer.strategy.barrier()


def restore_best_epoch(trainer: Any, module: LightningModule) -> None:
    """Loads the best weights of the first ModelCheckpoint that monitors a metric, if any does."""
    watchers = (c for c in trainer.checkpoint_callbacks if getattr(c, "monitor", None))
    if (watcher := next(watchers, None)) is None:
        return
    scores, weights = watcher.best_k_models, None
    best = (min if watcher.mode == "min" else max)(scores, key=scores.get, default=None)
    if trainer.is_global_zero and best and files.is_file(best):
        weights = torch.load(files.local_copy(best), "cpu", weights_only=False)["state_dict"]
    if weights := trainer.strategy.broadcast(weights):
        module.load_state_dict(weights)


def write_run(checkpoint: dict[str, Any], module: Any) -> None:
    """Adds the module's model and curves, the data's fingerprint and the pretrained atoms."""
    if CHECKPOINT_KEY in checkpoint:
        return
    if state := getattr(module, "fit_state", None):
        header, tensors = storage.describe(state.model)
        checkpoint[CHECKPOINT_KEY] = {
            "header": header,
            "tensors": tensors,
            "curves": {name: list(points) for name, points in state.curves.items()},
            "origin": asdict(state.fingerprint),
            "pretrained": state.pretrained,
        }
        if state.pretrained is not None:  # Weight averaging would save the unrefined atoms.
            checkpoint["state_dict"] = module.state_dict()
    elif restored := getattr(module, "restored", None):
        header, tensors = storage.describe(restored["model"])
        saved = {name: value for name, value in restored.items() if name != "model"}
        checkpoint[CHECKPOINT_KEY] = saved | {"header": header, "tensors": tensors}


def read_run(checkpoint: dict, layer: DictionaryLayer, encoder: nn.Module | None) -> dict[str, Any]:
    """What ``write_run`` added, with the assembled ``model``."""
    model = storage.assemble(*storage.in_checkpoint(checkpoint), layer.coder, encoder)
    return checkpoint[CHECKPOINT_KEY] | {"model": model}


def resume(state: FitState, checkpoint: dict[str, Any]) -> None:
    """Call it after the weights are loaded. The stages will run again."""
    saved = checkpoint[CHECKPOINT_KEY]
    if difference := state.fingerprint.difference(DataFingerprint(**saved.get("origin", {}))):
        raise ValueError(
            f"the checkpoint was trained with {difference}. Resume with the run's own data and "
            "settings, or begin a new run from its atoms"
        )
    kept = saved["curves"].keys() & {"train_loss", "val_loss"}
    state.curves = {name: list(saved["curves"][name]) for name in sorted(kept)}
    if saved["pretrained"] is not None:
        state.layer.load_state_dict({"weight": saved["pretrained"]}, strict=False)
    if state.dataset.checksum is None:  # Other draws of the rows would give other statistics.
        model = read_run(checkpoint, state.layer, state.encoder)["model"]
        state.preprocessor = model.preprocessor.without(Encoder)
        state.split = state.split.preprocessed(state.preprocessor)


def model_of(layer: DictionaryLayer, task: str = "features") -> Model:
    """A copy of the layer, with no preprocessing."""
    width = layer.n_features
    return Model(Schema((width,)), Preprocessor((), width), Dictionary.copy_of(layer), task=task)


def trained_model(module: Any) -> Model | None:
    """That of the module's fit, or of the checkpoint that it has loaded since."""
    if state := getattr(module, "fit_state", None):
        return state.model
    return (getattr(module, "restored", None) or {}).get("model")


def fingerprint_of(module: Any) -> DataFingerprint:
    if state := getattr(module, "fit_state", None):
        return state.fingerprint
    return DataFingerprint(**(getattr(module, "restored", None) or {}).get("origin", {}))


def known_classes(module: Any) -> ndarray | None:
    """The classes that the module was trained with."""
    if state := getattr(module, "fit_state", None):
        return state.dataset.classes
    model = trained_model(module)
    return None if model is None else model.classes


def described(part: Any) -> dict[str, Any]:
    """One of SimCDL's parts in LightningCLI's notation, so that ``--ckpt_path`` can parse it."""
    kind, arguments = type(part), dict[str, Any]()
    if isinstance(part, DictionaryLayer):
        kind, arguments = DictionaryLayer, {"n_features": part.n_features, "n_atoms": part.n_atoms}
        arguments["coder"] = described(part.coder)
    elif isinstance(part, Negatives):
        arguments = {"size": part.size, "momentum": part.momentum}
    elif kind in coders.BUILT_IN:
        arguments = {name: value for name, value in asdict(part).items() if name != "backend"}
    module = "cdl_lightning" if kind in _BUILT_IN else kind.__module__
    name = getattr(part, "__name__", kind.__name__)
    return {"class_path": f"{module}.{name}", "init_args": arguments}


def rebuilt(argument: str, part: Any) -> Any:
    """The inverse of ``described``, for the package's own classes. An object is passed through."""
    if not isinstance(part, dict | str):
        return part
    part = migrations.described_part(part)
    kinds = {f"cdl_lightning.{kind.__name__}": kind for kind in _BUILT_IN}
    if part["class_path"] not in kinds:
        raise ValueError(
            f"the checkpoint was trained with its own {argument} "
            f"({part['class_path'].rpartition('.')[2]}), and checkpoints hold no code: pass one "
            f"in, as SimCDL.load_from_checkpoint(path, {argument}=...)"
        )
    kind, arguments = kinds[part["class_path"]], part["init_args"]
    if kind is not DictionaryLayer:
        return kind(**arguments)
    blank = torch.ones(arguments["n_atoms"], arguments["n_features"])
    return DictionaryLayer.from_atoms(blank, rebuilt(argument, arguments["coder"]))
