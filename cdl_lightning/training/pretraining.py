"""SimCDL's hyperparameters, and the coder and optimiser that follow from them."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from cdl_lightning.base import checks
from cdl_lightning.base.adam import cosine_decay
from cdl_lightning.coders import OMP, Coder, ShortlistOMP
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.training.views import Positives

# With these types, a config or a command line can name any optimiser or scheduler.
OptimizerChoice = Literal["adam", "adamw", "sgd"] | Callable[[Iterable], Optimizer]
ScheduleChoice = Literal["cosine", "constant"] | Callable[[Optimizer], LRScheduler]

_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {"adam": Adam, "adamw": AdamW, "sgd": SGD}
# The default learning rate is this share of 1 / sqrt(n_features), a unit atom's typical entry.
_RELATIVE_LEARNING_RATE = 0.05


@dataclass
class Pretraining:
    """The checked settings of pretraining. ``SimCDL`` documents the fields."""

    temperature: float = 0.5
    pretrain_sparsity: int | None = None
    positives: Positives = "views"
    pair_noise: float = 0.0
    contrastive: float = 1.0
    reconstruction: float = 0.0
    optimizer: OptimizerChoice = "adam"
    learning_rate: float | None = None
    schedule: ScheduleChoice = "cosine"
    start: Literal["data", "random"] = "data"

    def __post_init__(self) -> None:
        self.temperature = checks.positive("temperature", self.temperature)
        self.pair_noise = checks.within("pair_noise", self.pair_noise)
        self.contrastive = checks.within("contrastive", self.contrastive)
        self.reconstruction = checks.within("reconstruction", self.reconstruction)
        if not self.contrastive and not self.reconstruction:
            raise ValueError("contrastive and reconstruction are both 0, so there is no loss")

        checks.one_of("positives", self.positives, "views", "class", "neighbours")
        checks.one_of("start", self.start, "data", "random")
        if self.pretrain_sparsity is not None:
            self.pretrain_sparsity = checks.whole("pretrain_sparsity", self.pretrain_sparsity)

        if self.learning_rate is not None:
            self.learning_rate = checks.positive("learning_rate", self.learning_rate)
        if not callable(self.optimizer):
            checks.one_of("optimizer", self.optimizer, *_OPTIMIZERS)
        if not callable(self.schedule):
            checks.one_of("schedule", self.schedule, "cosine", "constant")

    @staticmethod
    def has_own_rate(optimizer: OptimizerChoice | None) -> bool:
        """Whether ``optimizer`` is a function that takes no ``lr``, or has one bound to it."""
        if not callable(optimizer):
            return False
        bound_keywords = getattr(optimizer, "keywords", ())  # As ``functools.partial`` has them.
        return "lr" in bound_keywords or "lr" not in inspect.signature(optimizer).parameters

    def for_layer(self, layer: DictionaryLayer) -> Self:
        """These settings, checked against the layer, and with a learning rate if they need one."""
        self.coder(layer)  # This refuses a pretrain_sparsity that the layer cannot have.
        if self.learning_rate is not None or self.has_own_rate(self.optimizer):
            return self
        return replace(self, learning_rate=_RELATIVE_LEARNING_RATE / math.sqrt(layer.n_features))

    def coder(self, layer: DictionaryLayer) -> Coder:
        """The layer's coder, at the sparsity of pretraining."""
        if self.pretrain_sparsity is None:
            return layer.coder
        if not isinstance(layer.coder, OMP | ShortlistOMP):
            raise ValueError(f"pretrain_sparsity needs OMP, but the coder is {layer.coder!r}")
        if self.pretrain_sparsity > min(layer.n_atoms, layer.n_features):
            sizes = f"n_atoms={layer.n_atoms} or n_features={layer.n_features}"
            raise ValueError(f"pretrain_sparsity={self.pretrain_sparsity} cannot exceed {sizes}")
        return replace(layer.coder, sparsity=self.pretrain_sparsity)

    def build_optimizer(self, parameters: Iterable[Tensor], fused: bool = True) -> Optimizer:
        """The optimiser. If ``learning_rate`` is set, it replaces any rate of the optimiser's own.

        Args:
            parameters: Those that need no gradient are left out.
            fused: Whether an optimiser that was chosen by name uses torch's fused step.
        """
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if not callable(self.optimizer):
            return _OPTIMIZERS[self.optimizer](trainable, lr=self.learning_rate, fused=fused)

        make_optimizer: Callable[..., Optimizer] = self.optimizer
        if not self.has_own_rate(make_optimizer):
            return make_optimizer(trainable, lr=self.learning_rate)
        optimizer = make_optimizer(trainable)
        if self.learning_rate is not None:
            for parameter_group in optimizer.param_groups:
                parameter_group["lr"] = self.learning_rate
        return optimizer

    def rate_factor(self, step: int, n_steps: float) -> float:
        """The share of the learning rate that a named schedule gives to ``step`` of ``n_steps``."""
        if self.schedule == "cosine":
            return cosine_decay(step, n_steps)
        return 1


class Schedule(LRScheduler):
    """Sets the learning rates to their starting values times ``factor()``.

    It saves no state, so a resumed run takes the rate and the length that it is given.

    Args:
        optimizer: The optimiser whose rates it sets.
        factor: Gives the factor for the run's present step.
    """

    def __init__(self, optimizer: Optimizer, factor: Callable[[], float]) -> None:
        self.factor = factor
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        # The constructor makes the first call, before the Trainer may be asked for its length.
        if self.last_epoch == 0:
            return list(self.base_lrs)
        factor = self.factor()
        return [rate * factor for rate in self.base_lrs]

    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        """Replace the rates that the optimiser's checkpoint has restored with this run's own."""
        for parameter_group, rate in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            parameter_group["lr"] = rate * self.factor()
