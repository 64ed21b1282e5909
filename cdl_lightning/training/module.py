"""SimCDL: contrastive training of a dictionary."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import working_dtype
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor
from cdl_lightning.data.rows import Examples
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.starts import data_start
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model
from cdl_lightning.training.callbacks.saving import ModelWriter, RunCheckpoints
from cdl_lightning.training.datamodule import Positives, VectorDataModule, ranks_of
from cdl_lightning.training.loader import Batch
from cdl_lightning.training.losses import contrast, inner_products, reconstruction_loss, unit_codes
from cdl_lightning.training.negatives import MemoryBank, MomentumQueue, Negatives

OptimizerName = Literal["adam", "adamw", "sgd"]
_OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
}
_NEGATIVES = {kind.__name__: kind for kind in (MomentumQueue, MemoryBank)}


class SimCDL(LightningModule):
    """Minimises ``contrastive * NT-Xent + reconstruction * relative squared error`` of the codes.

    Args:
        layer: The dictionary. If its atoms are still random, they start from training rows.
        temperature: NT-Xent's.
        positives: The second view is of the same row, of a row of its class, or of a neighbour.
        contrastive: The weight of NT-Xent.
        reconstruction: The weight of the reconstruction term.
        optimizer: A name, or a function of the parameters and ``lr``.
        learning_rate: By default ``0.05 / sqrt(n_features)``.
        schedule: A cosine decay over the run, or a constant rate.
        start: "random" keeps a layer's random atoms.
        negatives: A source of negatives beyond the batch.
    """

    def __init__(
        self,
        layer: DictionaryLayer,
        temperature: float = 0.5,
        *,
        positives: Positives = "views",
        contrastive: float = 1.0,
        reconstruction: float = 0.0,
        optimizer: OptimizerName | Callable[..., torch.optim.Optimizer] = "adam",
        learning_rate: float | None = None,
        schedule: Literal["cosine", "constant"] = "cosine",
        start: Literal["data", "random"] = "data",
        negatives: Negatives | None = None,
    ) -> None:
        super().__init__()
        # A checkpoint holds plain descriptions of the layer and the negatives, not the objects.
        self.layer = _build_layer(**layer) if isinstance(layer, dict) else layer
        if isinstance(negatives, dict):
            negatives = _NEGATIVES[negatives["name"]](negatives["size"], negatives["momentum"])
        self.negatives = negatives
        self.optimizer = optimizer
        if not callable(optimizer):
            checks.one_of("optimizer", optimizer, *_OPTIMIZERS)
        if learning_rate is None:
            learning_rate = 0.05 / math.sqrt(self.layer.n_features)
        settings = {
            "layer": _describe_layer(self.layer),
            "temperature": checks.positive("temperature", temperature),
            "positives": checks.one_of("positives", positives, "views", "class", "neighbours"),
            "contrastive": checks.within("contrastive", contrastive),
            "reconstruction": checks.within("reconstruction", reconstruction),
            "learning_rate": checks.positive("learning_rate", learning_rate),
            "schedule": checks.one_of("schedule", schedule, "cosine", "constant"),
            "start": checks.one_of("start", start, "data", "random"),
        }
        if not contrastive and not reconstruction:
            raise ValueError("contrastive and reconstruction are both 0, so there is no loss")
        if isinstance(optimizer, str):
            settings["optimizer"] = optimizer
        if negatives is not None:
            name = type(negatives).__name__
            settings["negatives"] = {
                "name": name,
                "size": negatives.size,
                "momentum": negatives.momentum,
            }
        self.save_hyperparameters(settings)
        self.model = Model(self.layer, Preprocessor(Preprocessing(), self.layer.n_features))
        self.given: dict[str, Any] = {}
        """Fields of the model that a recipe has chosen."""
        self.model_file: Path | None = None
        """Where to write the finished model, if not in the logger's folder."""
        self.curves: dict[str, list[tuple[int, float]]] = {}
        self.group_rows: list[Examples] | None = None
        """Once atoms are assigned: for each group, the training rows that it is refined on."""
        self.pretrained: Tensor | None = None
        """The atoms before refinement, from which a resumed run goes on."""

    @property
    def data(self) -> VectorDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, VectorDataModule):
            raise TypeError(
                "SimCDL trains on a VectorDataModule: trainer.fit(module, VectorDataModule(x, y))"
            )
        return data

    def forward(self, x: Any, mask: Any = None) -> Tensor:
        return self.layer(x, mask)

    def setup(self, stage: str) -> None:
        if stage == "predict":
            return
        data = self.data
        data.positives = self.hparams["positives"]
        if data.n_features != self.layer.n_features:
            raise ValueError(
                f"the layer has n_features={self.layer.n_features}, but the preprocessed rows have "
                f"{data.n_features}: build it with data.n_features"
            )
        if data.positives == "class" and data.classes is None:
            raise ValueError("positives='class' needs labels")
        if stage == "fit":
            choices = f"{data.preprocessor.steps}; {self.hparams['layer']}; {self.given}"
            if choices != self.trainer.strategy.broadcast(choices):
                raise ValueError(
                    f"rank {self.global_rank} has settings unlike rank 0 ({choices}): give every "
                    "rank the same data, or fix preprocessing, n_atoms and sparsity"
                )
            source = data.dataset
            self.model = Model(self.layer, data.preprocessor, classes=data.classes, **self.given)
            self.model.columns, self.model.id_column = source.columns, source.id_column
            self.model.column_major = source.column_major
            self.model.summary = dict(self.model.summary)
            self.curves, self.group_rows, self.pretrained = {}, None, None

    def on_fit_start(self) -> None:
        ranks, atoms = ranks_of(self.trainer), self.layer.atoms.detach()
        if ranks.first(torch.tensor(int(self.layer.is_random))) and self.hparams["start"] == "data":
            self.layer.set_atoms(data_start(atoms, self.data.train, self.data.stream("start")))

    def configure_callbacks(self) -> list[Callback]:
        present = self.trainer.checkpoint_callbacks  # Empty if checkpointing is switched off.
        if not present or any(isinstance(callback, RunCheckpoints) for callback in present):
            return [ModelWriter()]
        return [ModelWriter(), RunCheckpoints()]

    def configure_optimizers(self) -> Any:
        parameters, rate = self.layer.parameters(), self.hparams["learning_rate"]
        if callable(self.optimizer):
            optimizer = self.optimizer(parameters, lr=rate)
        else:
            # One pass over the atoms instead of ten. Lightning cannot clip a fused step under AMP.
            fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
            optimizer = _OPTIMIZERS[self.optimizer](parameters, lr=rate, fused=fused)
        return optimizer

    def on_train_start(self) -> None:
        self._n_steps = self.trainer.estimated_stepping_batches
        if isinstance(self.optimizer, str):  # A checkpoint's rate must not override the one given.
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = group["initial_lr"] = self.hparams["learning_rate"]

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, closure: Any = None
    ) -> None:
        """The rate follows from the step's number, so it needs no state to resume."""
        if self.hparams["schedule"] == "cosine" and 0 < self._n_steps < math.inf:
            decay = (1 + math.cos(math.pi * min(self.global_step / self._n_steps, 1))) / 2
            for group in optimizer.param_groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * decay
        optimizer.step(closure=closure)
        self.layer.renormalise()

    def loss(self, batch: Batch, training: bool = False) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            codes = self.layer.sparse(batch.views, batch.mask)
            terms = []
            if weight := self.hparams["contrastive"]:
                terms.append(weight * self._contrastive(unit_codes(codes), batch, training))
            if weight := self.hparams["reconstruction"]:
                terms.append(
                    weight * reconstruction_loss(batch.views, batch.mask, codes, self.layer.atoms)
                )
            return torch.stack(terms).sum()

    def _contrastive(self, codes: Codes, batch: Batch, training: bool) -> Tensor:
        temperature = self.hparams["temperature"]
        if not training or (self.trainer.world_size == 1 and self.negatives is None):
            return contrast(inner_products(codes, codes), temperature)
        own = codes.to_dense()
        loss = contrast(own @ self._gather(own).T, temperature, first=self.global_rank * len(own))
        if self.negatives is None:
            return loss
        return (loss + self.negatives(self.layer, batch, own, self._gather, temperature)) / 2

    def _gather(self, rows: Tensor) -> Tensor:
        if self.trainer.world_size == 1:
            return rows
        return self.trainer.strategy.all_gather(rows, sync_grads=rows.requires_grad).flatten(0, 1)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(batch, training=True)
        log_every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        # Logging costs as much as a small step, so it happens when the loggers would write.
        if batch.number == 0 or (batch.number + 1) % max(log_every, 1) == 0:
            self.log("train_loss", loss, prog_bar=True, batch_size=len(batch.ids))
            self.record("train_loss", self.global_step, loss.item())
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.log(
            "val_loss", self.loss(batch), prog_bar=True, batch_size=len(batch.ids), sync_dist=True
        )

    def on_validation_end(self) -> None:
        if not self.trainer.sanity_checking and "val_loss" in self.trainer.callback_metrics:
            self.record(
                "val_loss", self.global_step, self.trainer.callback_metrics["val_loss"].item()
            )

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("test_loss", self.loss(batch), batch_size=len(batch.ids), sync_dist=True)

    def predict_step(self, batch: Any, batch_idx: int) -> Any:
        """Labels or verdicts for a batch of raw rows; codes, if the model gives neither."""
        raw = batch[0] if isinstance(batch, list | tuple) else batch
        return (
            self.model.encode(raw).to_dense()
            if self.model.groups is None
            else self.model.predict(raw)
        )

    def record(self, curve: str, step: int, value: float) -> None:
        self.curves.setdefault(curve, []).append((step, value))

    def begin_stage(self) -> Tensor:
        """The atoms, on the training device, for a stage that follows pretraining."""
        if self.pretrained is None:
            self.pretrained = self.layer.weight.detach().clone()
        atoms = self.layer.atoms.detach()
        return atoms.to(self.trainer.strategy.root_device, working_dtype(atoms.dtype))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header, tensors = storage.describe(self.model)
        # The layer may have been cast since the hyperparameters were saved.
        checkpoint["hyper_parameters"]["layer"] = _describe_layer(self.layer)
        checkpoint["cdl"] = {
            "header": header,
            "tensors": tensors,
            "curves": self.curves,
            "pretrained": self.pretrained,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved, shape = checkpoint["cdl"], checkpoint["state_dict"]["layer.weight"].shape
        if shape != self.layer.weight.shape:
            raise ValueError(
                f"the checkpoint has {shape[0]} atoms of {shape[1]} features, but this run has "
                f"{self.layer.n_atoms} of {self.layer.n_features}: resume with the run's settings"
            )
        self.curves = dict(saved["curves"])
        if self._trainer is not None and self.trainer.state.fn == "fit":
            # The later stages run again, so they must start from what pretraining left.
            self.curves.pop("refinement_error", None)
            if saved["pretrained"] is not None:
                checkpoint["state_dict"]["layer.weight"] = saved["pretrained"]
        else:
            self.model = storage.assemble(
                storage.read_header(saved["header"]), saved["tensors"], self.layer
            )


def _describe_layer(layer: DictionaryLayer) -> dict[str, Any]:
    shape, double = list(layer.weight.shape), layer.weight.dtype == torch.float64
    return {"shape": shape, "double": double, "coder": storage.describe_coder(layer.coder)}


def _build_layer(shape: list[int], double: bool, coder: dict[str, Any]) -> DictionaryLayer:
    blank = torch.ones(shape, dtype=torch.float64 if double else torch.float32)
    return DictionaryLayer.from_atoms(blank, storage.build_coder(coder))
