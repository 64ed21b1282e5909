"""A whole fit with no Trainer, which would start CUDA, take over signals and write to the log."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from cdl_lightning.base.adam import Adam
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.model.model import Model
from cdl_lightning.training import pipeline
from cdl_lightning.training.batches import ShuffledBatches
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.pretrainer import Pretrainer
from cdl_lightning.training.runtime import Runtime


def fit_alone(
    module: Pretrainer,
    dataset: Dataset,
    options: DataOptions,
    stages: Sequence[pipeline.Work],
    n_steps: int,
) -> Model:
    """On the CPU, to the very model that ``Trainer(max_steps=n_steps)`` gives."""
    state, runtime = module.begin(dataset, options), Runtime()
    pipeline.check(state, stages, runtime)
    batches = ShuffledBatches(state.split.train, state.options.rows_per_step, state.options.seed)
    descend, rate = _descent(module), module.hparams["learning_rate"]
    for step in range(n_steps):
        with torch.enable_grad():
            module.training_loss(batches.batch(step), step).backward()
        descend(rate * module.rate_factor(step, n_steps))
        module.zero_grad()
        module.layer.renormalise()
    for stage in stages:
        pipeline.run(state, stage, runtime)
    return pipeline.finish(state, stages, runtime)


def _descent(module: Pretrainer) -> Callable[[float], None]:
    if module.optimizer == "adam":
        adam = Adam(module.parameters())
        return lambda rate: adam.step([p.grad for p in adam.parameters], rate)  # type: ignore[misc]
    optimizer = module.build_optimizer()

    def descend(rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

    return descend
