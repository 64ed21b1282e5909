"""A plan as the parts that a Trainer takes. Lightning is imported only when they are built."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.plan import Plan

if TYPE_CHECKING:
    from cdl_lightning.training.datamodule import VectorDataModule
    from cdl_lightning.training.module import PipelineModule
    from cdl_lightning.training.runner import Stage

_VALIDATIONS = 10
# The training loss is logged about this often in a run, and at least every so many steps.
_LOGGED_POINTS = 30
_LONGEST_LOG_INTERVAL = 10


@dataclass(frozen=True)
class Run:
    """The parts that ``Recipe.assemble`` makes for a Trainer."""

    module: "PipelineModule"
    """A ``SimCDL``, unless the job has no use for a dictionary."""
    data: "VectorDataModule"
    """The DataModule that was given to ``assemble``."""
    stages: list["Stage"]
    """The callbacks."""
    steps: int
    """The steps of pretraining."""

    @classmethod
    def of(
        cls,
        plan: Plan,
        layer: DictionaryLayer | None,
        data: "VectorDataModule",
        negatives: Negatives | None,
    ) -> Self:
        """:meta private:"""
        from cdl_lightning.training.module import StagesOnly
        from cdl_lightning.training.runner import FunctionStage
        from cdl_lightning.training.simcdl import PooledSimCDL, SimCDL

        module: PipelineModule
        if layer is None or plan.dictionary is None:
            module = StagesOnly(plan)
        else:
            module_class = SimCDL if plan.dictionary.pooling is None else PooledSimCDL
            settings = vars(plan.dictionary.pretraining)
            encoder = plan.dictionary.encoder
            module = module_class(layer, encoder=encoder, negatives=negatives, **settings)
            module.plan = plan
        return cls(module, data, [FunctionStage(stage) for stage in plan.stages], plan.steps)

    def trainer_settings(self) -> dict[str, int | None]:
        """Arguments for the Trainer. Pretraining is counted in steps, with ten validations."""
        settings: dict[str, int | None] = {
            "num_sanity_val_steps": 0,
            "log_every_n_steps": min(max(self.steps // _LOGGED_POINTS, 1), _LONGEST_LOG_INTERVAL),
            "enable_model_summary": False,
        }
        if not self.steps:
            return settings | {"max_epochs": 0, "limit_val_batches": 0}
        return settings | {
            "max_steps": self.steps,
            "check_val_every_n_epoch": None,
            "val_check_interval": math.ceil(self.steps / _VALIDATIONS),
        }
