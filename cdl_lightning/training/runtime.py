"""Where a fit runs, and where its progress goes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from cdl_lightning.base.progress import bar
from cdl_lightning.base.ranks import ALONE, Ranks

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


@dataclass(frozen=True)
class Runtime:
    """All that a stage needs of a Trainer. The default is one quiet process on the CPU."""

    ranks: Ranks = ALONE
    shows_progress: bool = False
    loggers: Sequence[Any] = ()

    @classmethod
    def of(cls, trainer: Trainer) -> Runtime:
        shown = trainer.progress_bar_callback is not None and trainer.is_global_zero
        return cls(ranks_of(trainer), shown, trainer.loggers)

    def bar(self, items: Iterable[Any], stage: str, **settings: Any) -> tqdm:
        return bar(items, stage, self.shows_progress, **settings)

    def log(self, values: dict[str, float], step: int) -> None:
        for logger in self.loggers:
            logger.log_metrics(values, step)
