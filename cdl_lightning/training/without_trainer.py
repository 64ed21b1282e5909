"""A whole fit with no Trainer, which would start CUDA, take over signals and write to the log.

The estimators use it. It gives the very model that a Trainer gives in as many steps.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import cast

import torch
from torch import Tensor, nn

from cdl_lightning.base.adam import Adam
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.encoder import codes_through
from cdl_lightning.model.model import Model
from cdl_lightning.training.batches import ShuffledBatches
from cdl_lightning.training.fit_data import FitData
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.objective import Forward, Objective
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import DictionaryPlan, Plan, begin_fit, begin_pretraining
from cdl_lightning.training.pretraining import Pretraining
from cdl_lightning.training.stages import run_stages
from cdl_lightning.training.views import Pairs


def fit_without_trainer(
    dataset: Dataset,
    options: DataOptions,
    plan: Plan,
    layer: DictionaryLayer | None,
    negatives: Negatives | None = None,
) -> Model:
    """``layer`` is None if the plan has no dictionary."""
    if layer is None or plan.dictionary is None:
        state = begin_fit(plan, FitData.prepare(dataset, options, plan.data_request()))
        return run_stages(state, plan.stages, plan.final_stage)

    settings = plan.dictionary.pretraining.for_layer(layer)
    if callable(settings.optimizer) or callable(settings.schedule):
        raise ValueError("an optimiser or a scheduler of your own needs a Trainer")
    trainable = plan.trainable(layer, plan.dictionary.encoder)
    request = replace(plan.data_request(trainable, settings), pretrains=plan.steps > 0)
    data = FitData.prepare(dataset, options, request)
    state = begin_pretraining(plan, data, trainable, settings)
    objective = Objective(
        layer=layer,
        settings=settings,
        has_encoder=trainable.encoder is not None,
        negatives=negatives,
    )
    _pretrain(plan.dictionary, data, objective)
    return run_stages(state, plan.stages, plan.final_stage)


def _pretrain(plan: DictionaryPlan, data: FitData, objective: Objective) -> None:
    layer = objective.layer
    settings = objective.settings
    assert settings.learning_rate is not None

    def draw_pairs(rows: Rows, step: int) -> Pairs:
        return data.views.for_training(rows, layer.weight, rank=0, step=step)

    batches = ShuffledBatches(
        rows=data.split.train.pairs(),
        batch_size=data.options.rows_per_step,
        seed=data.options.seed,
        collate=draw_pairs,
        next_number=count().__next__,
    )
    trained = nn.ModuleList([layer] if plan.encoder is None else [plan.encoder, layer])
    take_step = _optimiser(list(trained.parameters()), settings)
    for step in range(plan.steps):
        with torch.enable_grad():
            objective(_forward(plan, layer), batches[step]).backward()
        take_step(settings.learning_rate * settings.rate_factor(step, plan.steps))
        trained.zero_grad()
        layer.renormalise()


def _forward(plan: DictionaryPlan, layer: DictionaryLayer) -> Forward:
    if plan.pooling is not None:
        return partial(plan.pooling, layer.atoms)
    return partial(codes_through, plan.encoder, layer)


def _optimiser(parameters: list[nn.Parameter], settings: Pretraining) -> Callable[[float], None]:
    """A function that takes one step at a given learning rate."""
    if settings.optimizer == "adam":
        adam = Adam(parameters)

        def step_adam(rate: float) -> None:
            adam.step([cast(Tensor, parameter.grad) for parameter in parameters], rate)

        return step_adam

    optimizer = settings.build_optimizer(parameters)

    def step(rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

    return step
