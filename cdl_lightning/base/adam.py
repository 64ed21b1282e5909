"""Adam for fits that must stay off the GPU, and the decay of its rate."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from cdl_lightning.base.ranks import ALONE, Ranks

_SETTINGS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_SETTINGS |= {"amsgrad": False, "maximize": False}


def cosine_decay(step: int, n_steps: float) -> float:
    """From 1 down to 0; an endless run stays at 1."""
    return (1 + math.cos(math.pi * min(step / n_steps, 1))) / 2 if 0 < n_steps < math.inf else 1


class Adam:
    """torch's fused update. ``torch.optim.Adam`` would start CUDA, and import the compiler."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        self.means = [torch.zeros_like(p) for p in self.parameters]
        self.squares = [torch.zeros_like(p) for p in self.parameters]
        self.counts = [torch.zeros((), device=p.device) for p in self.parameters]

    @torch.no_grad()
    def step(self, gradients: Iterable[Tensor], rate: float) -> None:
        state = [gradient.contiguous() for gradient in gradients], self.means, self.squares
        adam(self.parameters, *state, [], self.counts, fused=True, lr=rate, **_SETTINGS)


def descend(
    parameters: list[Tensor],
    loss: Callable[[], Tensor],
    steps: int,
    rate: float,
    ranks: Ranks = ALONE,
) -> Iterator[float]:
    """Adam with cosine decay, in place. It yields each step's loss, summed over the ranks."""
    adam = Adam(parameter.requires_grad_() for parameter in parameters)
    for step in range(steps):
        with torch.enable_grad():
            value = loss()
        gradients = map(ranks.sum, torch.autograd.grad(value, parameters))
        adam.step(gradients, rate * cosine_decay(step, steps))
        yield float(ranks.sum(value.detach()))
