"""The learning rate over a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class Schedule(LRScheduler):
    """The starting rates times ``factor()``, which follows from the run's step.

    It keeps no state, so a resumed run takes the rate and the length that it is given.
    """

    def __init__(self, optimizer: Optimizer, factor: Callable[[], float]) -> None:
        self.factor = factor
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        # The first call comes before the Trainer may be asked for its length.
        factor = self.factor() if self.last_epoch else 1
        return [rate * factor for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = rate * self.factor()
