"""One progress bar for the whole of pretraining."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar

from cdl_lightning.base.progress import bar


class PretrainingBar(ProgressBar):
    """Lightning's own bars start again with each epoch, and here an epoch can be one step."""

    def disable(self) -> None:
        """Nothing to do: only rank 0 ever shows the bar."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        total, done = trainer.estimated_stepping_batches, trainer.global_step
        self._bar = bar(
            None, "pretraining", trainer.is_global_zero, total=max(total, done), initial=done
        )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if curve := pl_module.curves.get("train_loss"):
            self._bar.set_postfix_str(f"loss {curve[-1][1]:.3f}", refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()
