"""A whole fit with no Trainer, which would start CUDA, take over signals and write to the log.

The estimators use it. It gives the very model that ``Trainer(max_steps=plan.steps)`` gives.
"""

from collections.abc import Callable
from functools import partial
from itertools import count

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from cdl_lightning.base.adam import Adam
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.model import Model
from cdl_lightning.training.batches import DataOptions, Pairs, ShuffledBatches
from cdl_lightning.training.losses import simcdl_loss
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.plan import Plan
from cdl_lightning.training.pretraining import Pretraining
from cdl_lightning.training.stages import run_stages
from cdl_lightning.training.state import FitState


def fit_without_trainer(
    layer: DictionaryLayer,
    dataset: Dataset,
    options: DataOptions,
    plan: Plan,
    negatives: Negatives | None = None,
) -> Model:
    state, settings = FitState(layer, dataset, options, plan), plan.pretraining.for_layer(layer)
    state.begin_pretraining(settings)

    def collate(rows: Rows, number: int) -> Pairs:
        return state.views.for_training(rows, layer.weight, 0, number)

    @torch.enable_grad()
    def backward(pairs: Pairs) -> Tensor:
        layer.zero_grad()
        codes = layer.sparse(pairs.views, pairs.mask, settings.coder(layer))
        loss = simcdl_loss(codes, pairs, layer, settings, negatives)
        loss.backward()
        return loss.detach()

    size, seed = state.options.rows_per_step, state.options.seed
    batches = ShuffledBatches(state.split.train, size, seed, collate, count().__next__)
    update = _updater(layer, settings)
    for step in range(plan.steps):
        update(partial(backward, batches[step]), settings.rate_factor(step, plan.steps))
        layer.renormalise()
    return run_stages(state, plan.stages)


def _updater(layer: DictionaryLayer, settings: Pretraining) -> Callable[[Callable, float], None]:
    """A function that takes one step, given the backward pass and a factor for the rate."""
    if settings.optimizer == "adam" and not callable(settings.schedule):
        adam = Adam([layer.weight])

        def by_adam(backward: Callable[[], Tensor], factor: float) -> None:
            backward()
            adam.step([layer.weight.grad], settings.learning_rate * factor)  # type: ignore[list-item, operator]

        return by_adam
    optimizer = settings.build_optimizer(layer.parameters())
    scheduler = settings.schedule(optimizer) if callable(settings.schedule) else None
    rate = optimizer.param_groups[0]["lr"]

    def by_optimizer(backward: Callable, factor: float) -> None:
        if scheduler is None:
            optimizer.param_groups[0]["lr"] = rate * factor
        loss = optimizer.step(backward)
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(loss)
        elif scheduler is not None:
            scheduler.step()

    return by_optimizer
