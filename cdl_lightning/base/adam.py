"""Adam for fits that must stay off the GPU, and the decay of its learning rate."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.optim.adam import adam

from cdl_lightning.base.ranks import ALONE, Ranks


def cosine_decay(step: int, n_steps: float) -> float:
    """The factor on the learning rate: half a cosine wave, from 1 at step 0 to 0 at ``n_steps``.

    It stays at 1 in a run that has no steps or no end.
    """
    if not 0 < n_steps < math.inf:
        return 1
    progress = min(step / n_steps, 1)
    return (1 + math.cos(math.pi * progress)) / 2


class Adam:
    """Adam with torch's default settings, through torch's fused update.

    ``torch.optim.Adam`` is not used, since it would start CUDA and import the compiler.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        self.first_moments = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.second_moments = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.step_counts = [
            torch.zeros((), device=parameter.device) for parameter in self.parameters
        ]

    @torch.no_grad()
    def step(self, gradients: Iterable[Tensor], rate: float) -> None:
        """Update the parameters in place, given a gradient for each and the learning rate."""
        adam(
            params=self.parameters,
            grads=[gradient.contiguous() for gradient in gradients],
            exp_avgs=self.first_moments,
            exp_avg_sqs=self.second_moments,
            max_exp_avg_sqs=[],
            state_steps=self.step_counts,
            fused=True,
            lr=rate,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )


def descend(
    parameters: list[Tensor],
    loss: Callable[[], Tensor],
    steps: int,
    rate: float,
    ranks: Ranks = ALONE,
) -> Iterator[float]:
    """Minimise a loss by Adam with cosine decay, and yield the loss of each step.

    Args:
        parameters: The tensors to change, in place.
        loss: Computes this rank's part of the loss from the parameters as they are.
        steps: The number of steps. Each is taken only when its loss is asked for.
        rate: The learning rate of the first step.
        ranks: The processes over which losses and gradients are summed.
    """
    optimizer = Adam(parameter.requires_grad_() for parameter in parameters)
    for step in range(steps):
        with torch.enable_grad():
            local_loss = loss()
        local_gradients = torch.autograd.grad(local_loss, parameters)
        gradients = [ranks.sum(gradient) for gradient in local_gradients]
        optimizer.step(gradients, rate * cosine_decay(step, steps))
        yield float(ranks.sum(local_loss.detach()))
