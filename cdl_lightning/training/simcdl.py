"""SimCDL: contrastive training of a dictionary."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, LightningModule
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.schema import Schema
from cdl_lightning.model import storage
from cdl_lightning.model.model import Dictionary, Model
from cdl_lightning.training import hyperparameters, pipeline
from cdl_lightning.training.batches import draw_pairs, partners_among
from cdl_lightning.training.callbacks.runner import (
    data_of,
    data_options,
    holds_out,
    missing_callbacks,
    stages_of,
)
from cdl_lightning.training.pretrainer import Pretrainer
from cdl_lightning.training.runtime import Runtime, ranks_of
from cdl_lightning.training.schedule import Schedule
from cdl_lightning.training.state import Curves, FitState, Snapshot
from cdl_lightning.training.user_loaders import batch_rows, unpack, unpadded


class SimCDL(Pretrainer, LightningModule):
    __doc__ = Pretrainer.__doc__

    takes_raw_rows = True

    def _keep(self, settings: dict[str, Any]) -> None:
        self.save_hyperparameters(settings)

    @property
    def model(self) -> Model:
        """The model of the last fit. Later training does not change it."""
        if self.fit_state is not None:
            return self.fit_state.model
        if self.encoder is not None or (self._trainer and self._trainer.global_step):
            raise ValueError(
                "this module was not fitted in this process: open the model with cdl.load"
            )
        width = self.layer.n_features
        return Model(Schema((width,)), Preprocessor((), width), Dictionary.copy_of(self.layer))

    @property
    def curves(self) -> Curves:
        return {} if self.fit_state is None else self.fit_state.curves

    def configure_callbacks(self) -> list[Callback]:
        return missing_callbacks(self.trainer)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            dataset, options, split = data_of(self.trainer)
            state = self.begin(dataset, options, split)
            if self.encoder is not None and self.hparams["positives"] == "class":
                state.held_out_is_unseen = holds_out(self.trainer, split)
            pipeline.check(state, stages_of(self.trainer), Runtime.of(self.trainer))

    def configure_optimizers(self) -> Any:
        trainer, first = self.trainer, self.hparams["learning_rate"]
        # One pass over the atoms instead of ten. Lightning cannot clip a fused step under AMP.
        optimizer = self.build_optimizer(fused=not trainer.gradient_clip_val)

        def factor() -> float:
            decay = self.rate_factor(trainer.global_step, trainer.estimated_stepping_batches)
            return decay * (self.hparams["learning_rate"] / first)  # A rate finder may change it.

        return [optimizer], [{"scheduler": Schedule(optimizer, factor), "interval": "step"}]

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.layer.renormalise()

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """Rows go to the device once they are preprocessed."""
        return batch

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        number = self.trainer.fit_loop.total_batch_idx
        loss = self.training_loss(batch, number, ranks_of(self.trainer))
        log_every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        # Logging costs as much as a small step, so it happens when the loggers would write.
        if number == 0 or (number + 1) % max(log_every, 1) == 0:
            self.log("train_loss", loss, prog_bar=True, batch_size=1)
            self.fit_state.record("train_loss", loss.item(), self.global_step)
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate("val", batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate("test", batch, batch_idx, dataloader_idx)

    def _evaluate(self, prefix: str, batch: Any, number: int, loader: int) -> None:
        """Logs the loss, with partners from within the batch; after a fit, the accuracy too."""
        trainer, state = self.trainer, self.fit_state
        fitting = trainer.state.fn == "fit"
        model = None if fitting else self.model
        known = model or state.dataset
        schema, (rows, names) = known.schema, batch_rows(batch, known.classes, known.schema)
        rows = rows.preprocessed(state.preprocessor) if state else rows
        options = data_options(trainer).filled(augment=self.augment)
        options = state.options if isinstance(state, FitState) else options
        rng, shape = numpy_stream(options.seed, "evaluation"), schema.shape_of(rows.n_features)
        partners = partners_among(
            rows,
            self.hparams["positives"],
            schema.image_shape,
            rng,
            getattr(state, "partners", None),
        )
        pairs = draw_pairs(rows, partners, options, shape, self.layer.weight, number)
        loss = self._objective(pairs, shape)
        self.log(f"{prefix}_loss", loss, prog_bar=True, batch_size=len(rows), sync_dist=True)
        if model and model.classes is not None and unpack(batch)[1] is not None:
            rows = unpadded(rows, trainer, number, loader).labelled()
            answers = zip(
                model.predict(rows.raw()).tolist(), names[rows.targets].tolist(), strict=True
            )
            accuracy = sum(a == b or str(a) == str(b) for a, b in answers) / max(len(rows), 1)
            weight = len(rows) * trainer.world_size  # Lightning rounds the ranks' mean weight down.
            self.log(f"{prefix}_accuracy", accuracy, batch_size=weight, sync_dist=True)

    def on_validation_end(self) -> None:
        loss = self.trainer.callback_metrics.get("val_loss")
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and loss is not None:
            self.fit_state.record("val_loss", loss.item(), self.global_step)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Labels or verdicts for a batch of raw rows; codes, if the model gives neither."""
        model, raw = self.model, unpack(batch)[0]
        return model.encode(raw).to_dense() if model.head is None else model.predict(raw)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The layer may have been cast since the hyperparameters were saved.
        checkpoint["hyper_parameters"]["layer"] = hyperparameters.describe_layer(self.layer)
        if storage.CHECKPOINT_KEY not in checkpoint and self.fit_state is not None:
            self.fit_state.snapshot().write_into(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        shape = checkpoint["state_dict"]["layer.weight"].shape
        if shape != self.layer.weight.shape:
            raise ValueError(
                f"the checkpoint has {shape[0]} atoms of {shape[1]} features, but this run has "
                f"{self.layer.n_atoms} of {self.layer.n_features}: resume with the run's settings"
            )
        if self._trainer is None or self.trainer.state.fn != "fit":
            self.fit_state = Snapshot.read(checkpoint, self.layer.coder, self.encoder)
