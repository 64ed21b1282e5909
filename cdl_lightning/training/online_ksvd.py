"""OnlineKSVD: learning a dictionary from a stream, as a LightningModule."""

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from cdl_lightning.base.ranks import Ranks
from cdl_lightning.base.tensors import unit_rows, working_dtype
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.minibatch import StreamLearner, start_from_rows
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model
from cdl_lightning.training import checkpoints
from cdl_lightning.training.checkpoints import Checkpoint
from cdl_lightning.training.run_files import RunCheckpoints, write_model
from cdl_lightning.training.runner import AvoidMPS
from cdl_lightning.training.user_batches import unpack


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
        self.automatic_optimization = False
        self.layer = layer
        self.ksvd = StreamLearner(layer.coder, batch_size)
        self.waiting: list[Tensor] = []
        """The batches that this rank has gathered for the next update."""
        self._starts_from_rows = layer.is_random

    @property
    def model(self) -> Model:
        """A copy of the present atoms, with their coder."""
        return Model.of_layer(self.layer, "reconstruct")

    def training_step(self, batch: object, batch_idx: int) -> None:
        """Gather the batch's rows, and update the atoms once there are enough."""
        x = unpack(batch).samples
        if x.shape[-1] != self.layer.n_features:
            raise ValueError(f"expected {self.layer.n_features} features, got shape {x.shape}")
        self.waiting.append(x.flatten(0, -2).clone())  # The loader may reuse its buffer.

        min_rows = self.ksvd.batch_size(self.layer.n_atoms)
        if self._needs_start:  # Each atom starts as a different row.
            min_rows = max(min_rows, self.layer.n_atoms)
        self._update_if_gathered(min_rows)
        self._count_step()

    def on_train_epoch_end(self) -> None:
        self._update_if_gathered(min_rows=1)

    @property
    def _needs_start(self) -> bool:
        """Whether the atoms are still random, so that the next update must start them from rows."""
        return self._starts_from_rows and not self.ksvd.rows_seen

    def _update_if_gathered(self, min_rows: int) -> None:
        """Update the atoms, if the ranks together have gathered at least ``min_rows``."""
        ranks = checkpoints.ranks_of(self.trainer)
        self.ksvd.ranks = ranks
        if ranks.count(sum(map(len, self.waiting))) < min_rows:
            return
        weight = self.layer.weight.detach()
        x = torch.cat([rows.to(weight.device) for rows in self.waiting])
        self.waiting = []

        with torch.autocast(self.device.type, enabled=False):
            atoms = unit_rows(weight.to(working_dtype(weight.dtype)))
            if self._needs_start:
                atoms = _common_start(atoms, x, ranks)
            atoms, scores = self.ksvd.learn(atoms, x)
        self.layer.set_atoms(atoms)
        self.log_dict({f"train_{name}": value for name, value in scores.items()}, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """An optimiser that trains nothing. Lightning counts its steps as those of the run."""
        self._placeholder = torch.zeros((), device=self.device, requires_grad=True)
        return torch.optim.SGD([self._placeholder], lr=0)

    def _count_step(self) -> None:
        """Advance the Trainer's ``global_step``, by a step of the idle optimiser."""
        scaler = self.trainer.scaler
        if scaler is not None:  # The precision "16-mixed" expects a scaled gradient.
            scaler.scale(0 * self._placeholder).backward()
        optimizer = self.optimizers()
        assert isinstance(optimizer, LightningOptimizer)
        optimizer.step()

    def configure_callbacks(self) -> list[Callback]:
        callbacks: list[Callback] = [AvoidMPS()]
        if self.trainer.checkpoint_callbacks:
            callbacks.append(RunCheckpoints())
        return callbacks

    def on_fit_end(self) -> None:
        write_model(self.trainer, self.model)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add the model for ``cdl.load``, the learner's memory, and every rank's gathered rows."""
        header, tensors = storage.describe(self.model)
        checkpoint[storage.CHECKPOINT_KEY] = {"header": header, "tensors": tensors}
        checkpoint["ksvd"] = (self.ksvd.rows_seen, self.ksvd.inertia, self.ksvd.idle_rows)
        waiting_by_rank = checkpoints.ranks_of(self.trainer).collect(self.waiting)
        checkpoint["waiting"] = dict(enumerate(waiting_by_rank))

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.ksvd.rows_seen, self.ksvd.inertia, self.ksvd.idle_rows = checkpoint["ksvd"]
        self.waiting = checkpoint["waiting"].get(self.global_rank, [])


def _common_start(random_atoms: Tensor, x: Tensor, ranks: Ranks) -> Tensor:
    """Atoms that start from the rows ``x`` of all ranks, and are the same on each of them."""
    all_rows = torch.cat([rows.to(random_atoms.device) for rows in ranks.collect(x)])
    return ranks.first(start_from_rows(random_atoms, all_rows))
