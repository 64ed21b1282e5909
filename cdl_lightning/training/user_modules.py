"""Users' own LightningModules: finding the layer, and whatever feeds it."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cdl_lightning.base.tensors import as_tensor
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.encoder import bare_copy, layer_input, layers_in
from cdl_lightning.model.storage import CHECKPOINT_KEY
from cdl_lightning.training.checkpoints import Checkpoint, SavedRun, read_run
from cdl_lightning.training.fit_data import FitData
from cdl_lightning.training.plan import require_plain_layer
from cdl_lightning.training.state import FitState, Trainable

_ADVICE = "the stages must see what reaches the layer: define forward(x), and call it there"


def begin_user_fit(module: LightningModule, data: FitData) -> FitState:
    """If ``forward`` changes the rows before they reach the layer, the module is their encoder."""
    layer = _only_layer(module)
    require_plain_layer(layer)
    is_encoder = _changes_rows(module, layer, data)
    trainable = Trainable(
        layer=layer, encoder=module if is_encoder else None, has_given_start=not layer.is_random
    )
    return FitState(data, trainable, gives_score=not (is_encoder and data.trains_on_held_out))


def _changes_rows(module: LightningModule, layer: DictionaryLayer, data: FitData) -> bool:
    """Found by passing two rows through a copy of the module."""
    x, _ = data.split.train[:2].load(layer.weight)
    at_layer = None
    if type(module).forward is not LightningModule.forward:
        samples = x.reshape(len(x), *data.dataset.schema.shape_of(x.shape[1]))
        with torch.no_grad():
            at_layer = layer_input(bare_copy(module).eval(), samples.clone())
    if at_layer is not None:
        return not torch.equal(as_tensor(at_layer).to(x), x)
    if x.shape[1] != layer.n_features:
        raise ValueError(
            f"the rows have {x.shape[1]} features and the layer {layer.n_features}: {_ADVICE}"
        )
    return False


def read_user_run(module: LightningModule, checkpoint: Checkpoint) -> SavedRun:
    """The run in a checkpoint of this module, whose model it may serve as the encoder."""
    is_encoder = any(".network." in name for name in checkpoint[CHECKPOINT_KEY]["tensors"])
    return read_run(checkpoint, _only_layer(module).coder, module if is_encoder else None)


def guard_layer(state: FitState) -> RemovableHandle:
    """Stop the first step if the layer is fed by a network that ``forward`` did not show."""

    def check(_: nn.Module, inputs: tuple[object]) -> None:
        if not torch.is_grad_enabled():  # It is a validation, and not yet the first step.
            return
        handle.remove()
        (x,) = inputs
        if state.encoder is None and isinstance(x, Tensor) and x.grad_fn is not None:
            raise ValueError(f"a trained network feeds the layer, and {_ADVICE}")

    handle = state.layer.entry.register_forward_pre_hook(check)
    return handle


def _only_layer(module: LightningModule) -> DictionaryLayer:
    layers = layers_in(module)
    if len(layers) != 1:
        raise ValueError(
            "the stages need a module with one DictionaryLayer, but "
            f"{type(module).__name__} has {len(layers)}"
        )
    return layers[0]
