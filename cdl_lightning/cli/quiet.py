"""Lightning's output in a terminal: no announcements, and one progress bar."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar

from cdl_lightning.base.progress import bar


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and notices, and put the settings back afterwards."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


class PretrainingBar(ProgressBar):
    """Lightning's own bars start again with each epoch, and here an epoch can be one step."""

    def disable(self) -> None:
        """Nothing to do: only rank 0 ever shows the bar."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        total, done = trainer.estimated_stepping_batches, trainer.global_step
        total = max(total, done)
        self._bar = bar(None, "pretraining", trainer.is_global_zero, total=total, initial=done)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if curve := pl_module.curves.get("train_loss"):
            self._bar.set_postfix_str(f"loss {curve[-1][1]:.3f}", refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()
