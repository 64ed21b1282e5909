"""The state of a fit on a LightningModule of the user's own, which holds one DictionaryLayer."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.utils.hooks import RemovableHandle

from cdl_lightning.base.tensors import as_tensor
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.split import Split
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.encoder import bare_copy, layer_input, layers_in
from cdl_lightning.model.storage import CHECKPOINT_KEY
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.checkpoints import read_run
from cdl_lightning.training.plan import Plan
from cdl_lightning.training.state import FitState

_ADVICE = "the stages must see what reaches the layer: define forward(x), and call it there"


def begin(
    module: LightningModule, dataset: Dataset, options: DataOptions, split: Split | None
) -> FitState:
    """If ``forward`` changes the rows before they reach the layer, the module is their encoder."""
    layer, options = _only_layer(module), options.filled(preprocessing=Preprocessing())
    state = FitState(layer, dataset, options, Plan(), module, split)
    x, reached = state.split.train[:2].load(layer.weight)[0], None
    if type(module).forward is not LightningModule.forward:
        samples = x.reshape(len(x), *dataset.schema.shape_of(x.shape[1]))
        with torch.no_grad():
            reached = layer_input(bare_copy(module).eval(), samples.clone())
    if reached is None and x.shape[1] != layer.n_features:
        raise ValueError(
            f"the rows have {x.shape[1]} features and the layer {layer.n_features}: {_ADVICE}"
        )
    if reached is None or torch.equal(as_tensor(reached).to(x), x):
        state.encoder = None
    return state


def restore(module: Any, checkpoint: dict[str, Any]) -> None:
    """Outside a fit, so that new rows are read and preprocessed as the checkpoint's were."""
    is_encoder = any(".network." in name for name in checkpoint[CHECKPOINT_KEY]["tensors"])
    module.restored = read_run(checkpoint, _only_layer(module), module if is_encoder else None)


def _only_layer(module: LightningModule) -> DictionaryLayer:
    layers = layers_in(module)
    if len(layers) != 1:
        raise ValueError(
            f"the stages need a module with one DictionaryLayer, but {type(module).__name__} "
            f"has {len(layers)}"
        )
    return layers[0]


def guard(state: FitState) -> RemovableHandle:
    """Stops the first step if the layer is fed by a network that ``forward`` did not show."""

    def check(_: Any, inputs: tuple[Any]) -> None:
        if torch.is_grad_enabled():
            handle.remove()
            if state.encoder is None and getattr(inputs[0], "grad_fn", None) is not None:
                raise ValueError(f"a trained network feeds the layer, and {_ADVICE}")

    handle = state.layer.entry.register_forward_pre_hook(check)
    return handle
