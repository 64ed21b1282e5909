"""OnlineKSVD: learning a dictionary from a stream, as a LightningModule."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import data_start
from cdl_lightning.dictionary.ksvd import MiniBatchKSVD, Refinement
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model
from cdl_lightning.training import checkpoints
from cdl_lightning.training.batches import global_seed
from cdl_lightning.training.own_parts import unpack


class OnlineKSVD(LightningModule):
    """Learns a layer's atoms by mini-batch K-SVD, from a loader of any length, in constant memory.

    A batch is ``x`` or ``(x, y)``. The last axis of ``x`` is the features, and NaN is missing.

    Args:
        layer: The dictionary. If its atoms are still random, they start from the first rows.
        batch_size: The rows that are gathered for an update, over all processes; by default four
            for each atom, and at least 1,024.
    """

    def __init__(self, layer: DictionaryLayer, batch_size: int | None = None) -> None:
        super().__init__()
        self.layer, self.automatic_optimization = layer, False
        self.ksvd = MiniBatchKSVD(layer.coder, Refinement(batch_size=batch_size))
        self.waiting: list[Tensor] = []
        self._starts_from_rows = layer.is_random

    @property
    def model(self) -> Model:
        """A copy of the present atoms, with their coder."""
        return checkpoints.model_of(self.layer, "reconstruct")

    def training_step(self, batch: Any, batch_idx: int) -> None:
        x = unpack(batch)[0]
        if x.shape[-1] != self.layer.n_features:
            raise ValueError(f"expected {self.layer.n_features} features, got shape {x.shape}")
        self.waiting.append(x.flatten(0, -2).clone())  # The loader may reuse its buffer.
        self._learn(least=self.ksvd.batch_size(self.layer.weight))
        self.optimizers().step()  # type: ignore[union-attr]

    def on_train_epoch_end(self) -> None:
        self._learn(least=1)

    def _learn(self, least: int) -> None:
        """Updates the atoms, if the ranks together have gathered at least so many rows."""
        ranks = self.ksvd.ranks = checkpoints.ranks_of(self.trainer)
        if ranks.sum(torch.tensor(sum(map(len, self.waiting)))) < least:
            return
        x, atoms, self.waiting = torch.cat(self.waiting), self.layer.atoms.detach(), []
        with torch.autocast(self.device.type, enabled=False):
            if self._starts_from_rows and not self.ksvd.rows_seen:
                first = Rows(torch.cat(ranks.collect(x)))
                atoms = ranks.first(data_start(atoms, first, numpy_stream(global_seed(), "start")))
            atoms, scores = self.ksvd.learn(atoms, Rows(x))
        self.layer.set_atoms(atoms)
        self.log_dict({f"train_{name}": value for name, value in scores.items()}, prog_bar=True)

    def configure_optimizers(self) -> Any:
        """It changes nothing, but Lightning counts an optimiser's steps as the run's."""
        return torch.optim.SGD(self.parameters(), lr=0)

    def configure_callbacks(self) -> list[Callback]:
        return [checkpoints.RunCheckpoints()] if self.trainer.checkpoint_callbacks else []

    def on_fit_end(self) -> None:
        checkpoints.write_model(self.trainer, self.model)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header, tensors = storage.describe(self.model)
        checkpoint[storage.CHECKPOINT_KEY] = {"header": header, "tensors": tensors}
        checkpoint["ksvd"] = self.ksvd.rows_seen, self.ksvd.inertia, self.ksvd.idle_rows
        waiting = checkpoints.ranks_of(self.trainer).collect(self.waiting)
        checkpoint["waiting"] = dict(enumerate(waiting))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.ksvd.rows_seen, self.ksvd.inertia, self.ksvd.idle_rows = checkpoint["ksvd"]
        self.waiting = checkpoint["waiting"].get(self.global_rank, [])
