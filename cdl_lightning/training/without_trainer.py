"""A whole fit with no Trainer, which would start CUDA, take over signals and write to the log.

The estimators use it. It gives the very model that ``Trainer(max_steps=plan.steps)`` gives.
"""

from itertools import count

import torch

from cdl_lightning.base.adam import Adam
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.model import Model
from cdl_lightning.training.batches import DataOptions, Pairs, ShuffledBatches
from cdl_lightning.training.losses import simcdl_loss
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.stages import run_stages
from cdl_lightning.training.state import FitState, Plan


def fit_without_trainer(
    layer: DictionaryLayer,
    dataset: Dataset,
    options: DataOptions,
    plan: Plan,
    negatives: Negatives | None = None,
) -> Model:
    state, settings = FitState(layer, dataset, options, plan), plan.pretraining.for_layer(layer)
    if callable(settings.optimizer) or callable(settings.schedule):
        raise ValueError("an optimiser or a scheduler of your own needs a Trainer")
    state.begin_pretraining(settings)

    def collate(rows: Rows, number: int) -> Pairs:
        return state.views.for_training(rows, layer.weight, 0, number)

    size, seed = state.options.rows_per_step, state.options.seed
    batches = ShuffledBatches(state.split.train, size, seed, collate, count().__next__)
    adam = Adam([layer.weight])
    other = None if settings.optimizer == "adam" else settings.build_optimizer([layer.weight])
    for step in range(plan.steps):
        pairs = batches[step]
        with torch.enable_grad():
            codes = layer.sparse(pairs.views, pairs.mask, settings.coder(layer))
            simcdl_loss(codes, pairs, layer, settings, negatives).backward()
        rate = settings.learning_rate * settings.rate_factor(step, plan.steps)  # type: ignore[operator]
        if other is None:
            adam.step([layer.weight.grad], rate)  # type: ignore[list-item]
        else:
            other.param_groups[0]["lr"] = rate
            other.step()
        layer.zero_grad()
        layer.renormalise()
    return run_stages(state, plan.stages)
