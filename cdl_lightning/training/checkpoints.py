"""What a checkpoint holds beside the weights: the model, the curves and the module's parts.

All of that is plain values and tensors, so loading a checkpoint runs no code.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from cdl_lightning.base.ranks import Ranks
from cdl_lightning.coders import BUILT_IN, Coder
from cdl_lightning.coders.description import describe_coder
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model import storage
from cdl_lightning.model.encoder import LINEAR_CLASS_PATH, Encoder, blank_linear, is_plain_linear
from cdl_lightning.model.migrations import migrate_module_argument
from cdl_lightning.model.model import Model
from cdl_lightning.model.storage import CHECKPOINT_KEY
from cdl_lightning.model.tensor_file import Json
from cdl_lightning.training.curves import Curves
from cdl_lightning.training.fit_data import DataFingerprint
from cdl_lightning.training.negatives import MemoryBank, MomentumQueue, Negatives
from cdl_lightning.training.state import FitState

Checkpoint = dict[str, Any]
ModulePart = DictionaryLayer | Coder | Negatives | nn.Module

# Beside a linear map, the only classes that opening a checkpoint can build, by their names in it.
_OWN_CLASSES = {
    f"cdl_lightning.{kind.__name__}": kind
    for kind in (DictionaryLayer, MemoryBank, MomentumQueue, *BUILT_IN)
}
# The stages run again after resuming, and draw their own curves anew.
_RESUMED_CURVES = ("train_loss", "val_loss")


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedRun:
    """A run as a checkpoint holds it."""

    model: Model
    curves: Curves
    fingerprint: DataFingerprint
    pretrained: Tensor | None
    """The layer's weight before the stages, if they have run."""

    @classmethod
    def of(cls, state: FitState) -> Self:
        return cls(
            model=state.model,
            curves={name: list(points) for name, points in state.progress.curves.items()},
            fingerprint=state.data.fingerprint,
            pretrained=state.pretrained,
        )


def fit_state_of(module: LightningModule) -> FitState | None:
    """That of any module, also of a user's own, to which the callbacks add the attribute."""
    return getattr(module, "fit_state", None)


def run_of(module: LightningModule) -> SavedRun | None:
    """The module's fit as it stands, or else that of the checkpoint which it has loaded."""
    state = fit_state_of(module)
    if state is not None:
        return SavedRun.of(state)
    return getattr(module, "restored", None)


def write_run(checkpoint: Checkpoint, module: LightningModule) -> None:
    """Add the module's run to the checkpoint, unless that has been done."""
    if CHECKPOINT_KEY in checkpoint:
        return
    run = run_of(module)
    if run is None:
        return
    header, tensors = storage.describe(run.model)
    checkpoint[CHECKPOINT_KEY] = {
        "header": header,
        "tensors": tensors,
        "curves": run.curves,
        "origin": asdict(run.fingerprint),
        "pretrained": run.pretrained,
    }
    if run.pretrained is not None:  # Weight averaging would save the unrefined atoms.
        checkpoint["state_dict"] = module.state_dict()


def read_run(
    checkpoint: Checkpoint, coder: Coder | None = None, encoder: nn.Module | None = None
) -> SavedRun:
    """The inverse of ``write_run``. A model with a dictionary gets the module's own ``coder``."""
    sealed = storage.in_checkpoint(checkpoint)
    saved = checkpoint[CHECKPOINT_KEY]
    return SavedRun(
        model=storage.assemble(sealed, coder, encoder),
        curves=saved["curves"],
        fingerprint=DataFingerprint(**saved.get("origin", {})),
        pretrained=saved["pretrained"],
    )


def resume(state: FitState, checkpoint: Checkpoint) -> None:
    """Take the fit back to where pretraining stood. Call it after the weights are loaded."""
    saved = checkpoint[CHECKPOINT_KEY]
    origin = DataFingerprint(**saved.get("origin", {}))
    if state.trainable is None:  # No weights are taken over, so none can be of other columns.
        origin = replace(origin, preprocessing=None)
    difference = state.data.fingerprint.difference(origin)
    if difference:
        raise ValueError(
            f"the checkpoint was trained with {difference}. Resume with the run's own data and "
            "settings, or begin a new run from its atoms"
        )
    curves = saved["curves"]
    state.progress.curves = {name: list(curves[name]) for name in _RESUMED_CURVES if name in curves}
    if state.trainable is None:
        return
    if saved["pretrained"] is not None:
        state.layer.load_state_dict({"weight": saved["pretrained"]}, strict=False)
    if state.dataset.checksum is None:  # Other draws of the rows would give other statistics.
        model = read_run(checkpoint, state.layer.coder, state.encoder).model
        state.use_data(state.data.with_preprocessor(model.preprocessor.without(Encoder)))


def describe_part(part: ModulePart) -> Json:
    """One of a module's parts in LightningCLI's notation, so that ``--ckpt_path`` can parse it."""
    kind: type = type(part)
    name = kind.__name__
    arguments: Json = {}
    if isinstance(part, DictionaryLayer):
        kind = DictionaryLayer  # A subclass may not change what it computes.
        name = kind.__name__
        arguments = {"n_features": part.n_features, "n_atoms": part.n_atoms}
        arguments["coder"] = describe_part(part.coder)
    elif is_plain_linear(part):
        sizes = {"in_features": part.in_features, "out_features": part.out_features}
        return {
            "class_path": LINEAR_CLASS_PATH,
            "init_args": sizes | {"bias": part.bias is not None},
        }
    elif isinstance(part, Negatives):
        arguments = {"size": part.size, "momentum": part.momentum}
    elif not isinstance(part, nn.Module):
        name, settings = describe_coder(part)
        arguments = settings or {}
    package = "cdl_lightning" if kind in _OWN_CLASSES.values() else kind.__module__
    return {"class_path": f"{package}.{name}", "init_args": arguments}


def build_part(argument: str, part: Any) -> Any:
    """The inverse of ``describe_part``, for the package's own classes.

    Args:
        argument: The name of the module's argument, for the message.
        part: Its value. Anything but a description is passed through.
    """
    if not isinstance(part, dict | str):
        return part
    description = migrate_module_argument(part)
    class_path = description["class_path"]
    if class_path == LINEAR_CLASS_PATH:
        return blank_linear(**description["init_args"])
    if class_path not in _OWN_CLASSES:
        raise ValueError(
            f"the checkpoint was trained with its own {argument} "
            f"({class_path.rpartition('.')[2]}), and checkpoints hold no code: pass one "
            f"in, as load_from_checkpoint(path, {argument}=...)"
        )
    arguments = description["init_args"]
    if _OWN_CLASSES[class_path] is not DictionaryLayer:
        return _OWN_CLASSES[class_path](**arguments)
    # The checkpoint's weights replace these atoms, so no random numbers are drawn for them.
    placeholder = torch.ones(arguments["n_atoms"], arguments["n_features"])
    return DictionaryLayer.from_atoms(placeholder, build_part(argument, arguments["coder"]))
