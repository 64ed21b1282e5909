"""A network in front of the layer, frozen as the last step of preprocessing."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self, TypeGuard

import torch
from torch import Tensor, nn

from cdl_lightning.data.preprocessing.steps import Step
from cdl_lightning.dictionary.layer import DictionaryLayer

LINEAR_CLASS_PATH = "torch.nn.Linear"
"""The one network that files hold whole."""
_SAMPLES_PER_BATCH = 256
# A fit attaches its rows and its model to a LightningModule under these names.
_FIT_ATTRIBUTES = ("fit_state", "restored")


@dataclass(frozen=True, eq=False)
class Encoder(Step):
    """Passes rows through a frozen network, with zero for a missing entry.

    Args:
        network: If it holds a DictionaryLayer, it runs only up to that layer.
        shape: The shape in which the network takes one sample.
        width: The length of the vector that it gives for a sample.
    """

    network: nn.Module
    shape: tuple[int, ...]
    width: int
    keeps_columns = False

    @classmethod
    def copy_of(
        cls, network: nn.Module, shape: tuple[int, ...], width: int, device: torch.device | str
    ) -> Self:
        """A step with its own copy of the network, on ``device`` and in evaluation mode."""
        frozen = bare_copy(network).to(device).eval().requires_grad_(False)
        return cls(frozen, shape, width)

    @property
    def matrix(self) -> nn.Linear | None:
        """The network, if it is a linear map of whole rows, which numbers alone describe."""
        if is_plain_linear(self.network) and len(self.shape) == 1:
            return self.network
        return None

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty(0, self.width)
        if self.matrix is not None:  # It keeps the rows' precision, as the other steps do.
            return x.nan_to_num() @ self.matrix.weight.to(x).T + _bias(self.matrix).to(x)
        # The samples get the device and the type of the network's weights, or else float32.
        weights = (weight for weight in self.network.parameters() if weight.is_floating_point())
        like = next(weights, x.float())

        vectors = []
        with torch.autocast(like.device.type, enabled=False):
            for batch in x.nan_to_num().split(_SAMPLES_PER_BATCH):
                output = layer_input(self.network, batch.reshape(-1, *self.shape).to(like))
                vectors.append(as_vectors(output, len(batch), self.width).to(x))
        return torch.cat(vectors)

    @torch.no_grad()
    def invert(self, x: Tensor) -> Tensor:
        """For a linear map: the shortest rows whose outputs are nearest to ``x``."""
        if self.matrix is None:
            return super().invert(x)
        return (x - _bias(self.matrix).to(x)) @ torch.linalg.pinv(self.matrix.weight.to(x)).T

    def n_outputs(self, n_inputs: int) -> int:
        return self.width


def is_plain_linear(network: object) -> TypeGuard[nn.Linear]:
    """Whether it is torch's own class, with no weight norm or pruning that renames its weights."""
    return type(network) is nn.Linear and network.state_dict().keys() <= {"weight", "bias"}


def blank_linear(in_features: int, out_features: int, bias: bool) -> nn.Linear:
    """A linear map whose weights are yet to be set. It draws no random numbers."""
    return nn.utils.skip_init(nn.Linear, in_features, out_features, bias=bias)


def _bias(linear: nn.Linear) -> Tensor:
    return torch.zeros(()) if linear.bias is None else linear.bias


def codes_through(
    encoder: nn.Module | None, layer: DictionaryLayer, x: Tensor, mask: Tensor | None
) -> Tensor:
    """The layer's dense codes of the encoder's output, or with no encoder of ``x`` itself."""
    if encoder is None:
        return layer(x, mask)
    if mask is not None:
        x = torch.where(mask, x, 0)
    return layer(as_vectors(encoder(x), len(x), layer.n_features))


class _LayerReached(Exception):
    """Ends a forward pass at the layer."""


def layers_in(network: nn.Module) -> list[DictionaryLayer]:
    """Every DictionaryLayer among the network's modules, at any depth."""
    return [module for module in network.modules() if isinstance(module, DictionaryLayer)]


def layer_input(network: nn.Module, samples: Tensor) -> Tensor | None:
    """What ``network`` hands to its first DictionaryLayer when it is called on ``samples``.

    It is None if the network does not call that layer. With no layer, it is the network's output.
    """
    layers = layers_in(network)
    if not layers:
        return network(samples)

    captured_input = None

    def capture_and_stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
        nonlocal captured_input
        captured_input = inputs[0]
        raise _LayerReached

    with layers[0].entry.register_forward_pre_hook(capture_and_stop), suppress(_LayerReached):
        network(samples)
    return captured_input


def bare_copy(network: nn.Module) -> nn.Module:
    """A deep copy, without a fit's rows and without the graphs of any stored activations."""
    # ``deepcopy`` takes its memo for the copies that it has made, by the ids of their originals.
    substitutes: dict[int, object] = {}
    for name in _FIT_ATTRIBUTES:
        substitutes[id(getattr(network, name, None))] = None
    for value in _attribute_values(network):
        if isinstance(value, Tensor) and value.grad_fn is not None:  # ``deepcopy`` refuses these.
            substitutes[id(value)] = value.detach().clone()
    return copy.deepcopy(network, substitutes)


def _attribute_values(network: nn.Module) -> Iterator[object]:
    """The attributes of all of the network's modules, with dicts, lists and tuples unpacked."""
    for module in network.modules():
        for value in vars(module).values():
            if isinstance(value, dict):
                yield from value.values()
            elif isinstance(value, list | tuple):
                yield from value
            else:
                yield value


def as_vectors(output: object, n_samples: int, width: int) -> Tensor:
    """A network's ``output``, which is refused unless it is a tensor of (n_samples, width)."""
    if isinstance(output, Tensor) and output.shape == (n_samples, width):
        return output
    shape = tuple(getattr(output, "shape", ()))  # A user's network may return anything.
    raise ValueError(
        f"the encoder must give the layer one vector of n_features={width} for each sample, "
        f"but for {n_samples} samples it gave {shape or type(output).__name__}"
    )
