"""OnlineKSVD: learning a dictionary from a stream, as a LightningModule."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows, working_dtype
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.minibatch import StreamLearner, start_from_rows
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model
from cdl_lightning.training import checkpoints
from cdl_lightning.training.run_files import RunCheckpoints, write_model
from cdl_lightning.training.runner import AvoidMPS
from cdl_lightning.training.user_loaders import unpack


class OnlineKSVD(LightningModule):
    """Learns a layer's atoms by mini-batch K-SVD, from a loader of any length, in constant memory.

    A batch is ``x`` or ``(x, y)``. The last axis of ``x`` is the features, and NaN is missing.

    Args:
        layer: The dictionary. If its atoms are still random, they start from the first rows.
        batch_size: The rows that are gathered for an update, over all processes; by default four
            for each atom, from 1,024 to 8,192.
    """

    def __init__(self, layer: DictionaryLayer, batch_size: int | None = None) -> None:
        super().__init__()
        self.layer, self.automatic_optimization = layer, False
        self.ksvd = StreamLearner(layer.coder, batch_size)
        self.waiting: list[Tensor] = []
        self._starts_from_rows = layer.is_random

    @property
    def model(self) -> Model:
        """A copy of the present atoms, with their coder."""
        return Model.of_layer(self.layer, "reconstruct")

    def training_step(self, batch: Any, batch_idx: int) -> None:
        x = unpack(batch)[0]
        if x.shape[-1] != self.layer.n_features:
            raise ValueError(f"expected {self.layer.n_features} features, got shape {x.shape}")
        self.waiting.append(x.flatten(0, -2).clone())  # The loader may reuse its buffer.
        n_rows = self.ksvd.batch_size(self.layer.n_atoms)
        self._learn(least=max(n_rows, self.layer.n_atoms) if self._is_starting else n_rows)
        self._count_step()

    def on_train_epoch_end(self) -> None:
        self._learn(least=1)

    @property
    def _is_starting(self) -> bool:
        return self._starts_from_rows and not self.ksvd.rows_seen

    def _learn(self, least: int) -> None:
        """Updates the atoms, if the ranks together have gathered at least so many rows."""
        ranks = self.ksvd.ranks = checkpoints.ranks_of(self.trainer)
        if ranks.count(sum(map(len, self.waiting))) < least:
            return
        weight = self.layer.weight.detach()
        x = torch.cat([rows.to(weight.device) for rows in self.waiting])
        self.waiting = []
        with torch.autocast(self.device.type, enabled=False):
            atoms = unit_rows(weight.to(working_dtype(weight.dtype)))
            if self._is_starting:
                everyone = [rows.to(weight.device) for rows in ranks.collect(x)]
                atoms = ranks.first(start_from_rows(atoms, torch.cat(everyone)))
            atoms, scores = self.ksvd.learn(atoms, x)
        self.layer.set_atoms(atoms)
        self.log_dict({f"train_{name}": value for name, value in scores.items()}, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """It trains nothing, but Lightning counts an optimiser's steps as the run's."""
        self._placeholder = torch.zeros((), device=self.device, requires_grad=True)
        return torch.optim.SGD([self._placeholder], lr=0)

    def _count_step(self) -> None:
        if (scaler := self.trainer.scaler) is not None:  # "16-mixed" expects a scaled gradient.
            scaler.scale(0 * self._placeholder).backward()
        self.optimizers().step()  # type: ignore[union-attr]

    def configure_callbacks(self) -> list[Callback]:
        saving = [RunCheckpoints()] if self.trainer.checkpoint_callbacks else []
        return [AvoidMPS(), *saving]

    def on_fit_end(self) -> None:
        write_model(self.trainer, self.model)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header, tensors = storage.describe(self.model)
        checkpoint[storage.CHECKPOINT_KEY] = {"header": header, "tensors": tensors}
        checkpoint["ksvd"] = self.ksvd.rows_seen, self.ksvd.inertia, self.ksvd.idle_rows
        waiting = checkpoints.ranks_of(self.trainer).collect(self.waiting)
        checkpoint["waiting"] = dict(enumerate(waiting))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.ksvd.rows_seen, self.ksvd.inertia, self.ksvd.idle_rows = checkpoint["ksvd"]
        self.waiting = checkpoint["waiting"].get(self.global_rank, [])
