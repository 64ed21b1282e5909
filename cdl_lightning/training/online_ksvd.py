"""OnlineKSVD: learning a dictionary from a stream, as a LightningModule."""

from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.dictionary.ksvd import MiniBatchKSVD, Refinement, mini_batch_size
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.starts import data_start
from cdl_lightning.model import storage
from cdl_lightning.model.model import Dictionary, Model
from cdl_lightning.training import checkpoints
from cdl_lightning.training.batches import global_seed
from cdl_lightning.training.callbacks.runner import missing_callbacks
from cdl_lightning.training.user_loaders import unpack


class OnlineKSVD(LightningModule):
    """Learns a layer's atoms by mini-batch K-SVD, from a loader of any length, in constant memory.

    A batch is ``x`` or ``(x, y)``. The last axis of ``x`` is the features, and NaN is missing.

    Args:
        layer: The dictionary. If its atoms are still random, they start from the first rows.
        batch_size: The rows that are gathered for an update, over all processes; by default four
            for each atom, and at least 1,024.
        preprocessing: It is fitted on the rows of the first update; by default there is none.
    """

    def __init__(
        self,
        layer: DictionaryLayer,
        batch_size: int | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.layer, self.preprocessing = layer, preprocessing or Preprocessing()
        self.ksvd = MiniBatchKSVD(layer.coder, Refinement(batch_size=batch_size))
        self.rows_per_update = batch_size or mini_batch_size(layer.n_atoms)
        self.preprocessor = Preprocessor((), layer.n_features)
        self.waiting: list[Tensor] = []
        self._starts_from_rows = layer.is_random

    @property
    def model(self) -> Model:
        """A copy of the present atoms, with their coder and preprocessing."""
        parts = Schema((self.preprocessor.n_inputs,)), self.preprocessor
        return Model(*parts, Dictionary.copy_of(self.layer), task="reconstruct")

    def training_step(self, batch: Any, batch_idx: int) -> None:
        self.waiting.append(unpack(batch)[0].flatten(0, -2).clone())
        self._learn(least=self.rows_per_update)
        self.optimizers().step()  # type: ignore[union-attr]

    def on_train_epoch_end(self) -> None:
        self._learn(least=1)

    def configure_optimizers(self) -> Any:
        """It changes nothing, but Lightning counts an optimiser's steps as the run's."""
        return torch.optim.SGD(self.parameters(), lr=0)

    def configure_callbacks(self) -> list[Callback]:
        return [
            c for c in missing_callbacks(self.trainer) if isinstance(c, checkpoints.RunCheckpoints)
        ]

    def on_fit_end(self) -> None:
        checkpoints.write_model(self.trainer, self.model)

    def _learn(self, least: int) -> None:
        """Updates the atoms, if the ranks together have gathered at least so many rows."""
        ranks = self.ksvd.ranks = checkpoints.ranks_of(self.trainer)
        if ranks.sum(torch.tensor(sum(map(len, self.waiting)))) < least:
            return
        raw, self.waiting = torch.cat(self.waiting), []
        if not self.ksvd.rows_seen:
            self._start(torch.cat(ranks.collect(raw)))
        with torch.autocast(self.device.type, enabled=False):
            atoms, scores = self.ksvd.learn(
                self.layer.atoms, Rows(raw).preprocessed(self.preprocessor)
            )
        self.layer.set_atoms(atoms)
        self.log_dict({f"train_{name}": value for name, value in scores.items()}, prog_bar=True)

    def _start(self, raw: Tensor) -> None:
        self.preprocessor = self.preprocessing.fit(Rows(raw).raw())
        if (width := self.preprocessor.n_outputs) != self.layer.n_features:
            raise ValueError(f"expected rows of {self.layer.n_features} features, got {width}")
        if self._starts_from_rows:
            rows, rng = (
                Rows(raw).preprocessed(self.preprocessor),
                numpy_stream(global_seed(), "start"),
            )
            self.layer.set_atoms(data_start(self.layer.atoms.detach(), rows, rng))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header, tensors = storage.describe(self.model)
        memory = {name: getattr(self.ksvd, name) for name in ("rows_seen", "inertia", "idle_rows")}
        checkpoint[storage.CHECKPOINT_KEY] = {"header": header, "tensors": tensors}
        checkpoint["ksvd"], checkpoint["waiting"] = memory, self.ksvd.ranks.collect(self.waiting)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.preprocessor = checkpoints.read_run(checkpoint, self.layer, None)["model"].preprocessor
        self.ksvd = replace(self.ksvd, **checkpoint["ksvd"])
        mine = checkpoint["waiting"][
            self.global_rank :: self._trainer.world_size if self._trainer else 1
        ]
        self.waiting = [rows for part in mine for rows in part]
