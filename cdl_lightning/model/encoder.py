"""A network in front of the layer, frozen as the last step of preprocessing."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from cdl_lightning.data.preprocessing.steps import Step
from cdl_lightning.dictionary.layer import DictionaryLayer

_BATCH = 256


class _Reached(Exception):
    """Ends a forward pass at the layer."""


def layers_in(network: nn.Module) -> list[DictionaryLayer]:
    return [module for module in network.modules() if isinstance(module, DictionaryLayer)]


def layer_input(network: nn.Module, samples: Tensor) -> Tensor | None:
    """What ``network`` hands to the layer inside it, if anything; with no layer, its output."""
    layers, reached = layers_in(network), []
    if not layers:
        return network(samples)

    def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
        reached.append(inputs[0])
        raise _Reached

    with layers[0].entry.register_forward_pre_hook(stop), suppress(_Reached):
        network(samples)
    return reached[0] if reached else None


def bare_copy(network: nn.Module) -> nn.Module:
    """Without a fit's rows, or the graphs of activations that a module has kept."""
    kept = (getattr(network, name, None) for name in ("fit_state", "restored"))
    memo: dict[int, object] = dict.fromkeys(map(id, kept))
    for value in (value for module in network.modules() for value in vars(module).values()):
        parts = value.values() if isinstance(value, dict) else value
        for part in parts if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(part, Tensor) and part.grad_fn is not None:
                memo[id(part)] = part.detach().clone()
    return copy.deepcopy(network, memo)


def as_vectors(output: object, n_samples: int, width: int) -> Tensor:
    shape = tuple(getattr(output, "shape", ()))
    if not isinstance(output, Tensor) or shape != (n_samples, width):
        raise ValueError(
            f"the encoder must give the layer one vector of n_features={width} for each sample, "
            f"but for {n_samples} samples it gave {shape or type(output).__name__}"
        )
    return output


@dataclass(frozen=True, eq=False)
class Encoder(Step):
    """Feeds ``network`` samples of ``shape``, with zero for a missing entry."""

    network: nn.Module
    shape: tuple[int, ...]
    width: int
    keeps_columns = False

    @classmethod
    def copy_of(
        cls, network: nn.Module, shape: tuple[int, ...], width: int, device: torch.device | str
    ) -> Self:
        return cls(bare_copy(network).to(device).eval().requires_grad_(False), shape, width)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        like = next((p for p in self.network.parameters() if p.is_floating_point()), x.float())
        parts = [x.new_empty(0, self.width)]
        with torch.autocast(like.device.type, enabled=False):
            for batch in x.nan_to_num().split(_BATCH) if len(x) else ():
                output = layer_input(self.network, batch.reshape(-1, *self.shape).to(like))
                parts.append(as_vectors(output, len(batch), self.width).to(x))
        return torch.cat(parts)

    def n_outputs(self, n_inputs: int) -> int:
        return self.width
