"""OnlineKSVD: learning a dictionary from a stream, as a LightningModule."""

from dataclasses import asdict, replace
from typing import TypedDict

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.ranks import Ranks
from cdl_lightning.base.tensors import (
    LARGEST_VALUE,
    as_tensor,
    unit_rows,
    working_dtype,
)
from cdl_lightning.data.preprocessing.preprocessor import Preprocessing, Preprocessor, masked
from cdl_lightning.data.preprocessing.steps import Standardise
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.dictionary.explained_variance import ExplainedVariance
from cdl_lightning.dictionary.huge_rows import NO_POSITION, describe_huge_rows
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.minibatch import StreamLearner, start_from_rows
from cdl_lightning.dictionary.stream_statistics import StreamStatistics
from cdl_lightning.dictionary.update import CodedRows
from cdl_lightning.model import storage
from cdl_lightning.model.model import Model
from cdl_lightning.model.tensor_file import to_json
from cdl_lightning.training import checkpoints
from cdl_lightning.training.checkpoints import Checkpoint, SavedRun
from cdl_lightning.training.datamodule import VectorDataModule
from cdl_lightning.training.fit_data import DataFingerprint
from cdl_lightning.training.hyperparameters import layer_settings, log_settings
from cdl_lightning.training.run_files import RunCheckpoints, write_model
from cdl_lightning.training.runner import AvoidMPS, Stage, callbacks_of
from cdl_lightning.training.token_batches import TokenBatch, token_mask
from cdl_lightning.training.user_loaders import unpadded


class StepOutput(TypedDict):
    """What a step of validation or testing hands to the callbacks."""

    coded: CodedRows
    """This rank's rows less any mean, with their codes."""
    is_huge: Tensor
    """True for a row that would be huge among the training rows."""


class OnlineKSVD(LightningModule):
    """Learns a layer's atoms by mini-batch K-SVD, from a loader of any length, in constant memory.

    A batch is ``x``, ``(x, y)`` or ``{"x": x, "attention_mask": mask}``. The last axis of ``x`` is
    the features, and NaN is missing. Tokens whose mask is 0 are left out. A few huge rows are left
    out of the scores and the mean, and the atoms learn them at an ordinary length.

    It lowers ``||X - mean - Z D||``, where the mean is 0 unless ``center`` is set.

    >>> import torch
    >>> from lightning.pytorch import Trainer
    >>> import cdl_lightning as cdl
    >>> rows = torch.randn(256, 8) + 5
    >>> module = cdl.OnlineKSVD(cdl.DictionaryLayer(8, 16, cdl.OMP(2)), batch_size=64, center=True)
    >>> loader = torch.utils.data.DataLoader(rows, batch_size=64)
    >>> Trainer(max_epochs=1, barebones=True).fit(module, loader)
    >>> module.mean.round().unique()
    tensor([5.])
    >>> module.decode(module(rows[:3])).shape
    torch.Size([3, 8])

    Args:
        layer: The dictionary. If its atoms are still random, they start from the first rows.
        batch_size: The rows that are gathered for an update, over all processes; by default four
            for each atom, from 1,024 to 8,192.
        center: Whether to learn the rows' mean, and to code the rows less that mean.
    """

    mean: Tensor | None
    """With ``center``, the mean of the rows so far."""
    learns_every_row = True
    """It may make only one pass, so a VectorDataModule must leave no row over.

    :meta private:
    """

    def __init__(
        self, layer: DictionaryLayer, batch_size: int | None = None, center: bool = False
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        # load_from_checkpoint passes a plain description of the layer.
        self.layer: DictionaryLayer = checkpoints.build_part("layer", layer)
        if not isinstance(self.layer, DictionaryLayer):
            raise TypeError(f"OnlineKSVD needs a DictionaryLayer, got {type(layer).__name__}")
        if batch_size is not None:
            batch_size = checks.whole("batch_size", batch_size)
        center = bool(checks.one_of("center", center, True, False))
        self.save_hyperparameters({"batch_size": batch_size, "center": center}, logger=False)

        refuse_complex("OnlineKSVD", self.layer.weight)
        n_features = self.layer.n_features
        self.register_buffer("mean", self.layer.weight.new_zeros(n_features) if center else None)
        self.ksvd = StreamLearner(self.layer.coder, batch_size)
        self.statistics = StreamStatistics(n_features)
        self.waiting: list[Tensor] = []
        """The rows that this rank has gathered for the next update, batch by batch.

        :meta private:
        """
        self._waiting_positions: list[Tensor] = []
        self._starts_from_rows = self.layer.is_random
        self._schema = Schema((n_features,))
        self._fingerprint = DataFingerprint()
        self._scores: dict[int, ExplainedVariance] = {}
        """Those of a running validation or test, by the loader's number."""

    # Using the atoms.

    @property
    def model(self) -> Model:
        """A copy of the present atoms, with their coder and any mean."""
        model = replace(Model.of_layer(self.layer, "reconstruct"), schema=self._schema)
        preprocessor = model.preprocessor
        if self.mean is not None:
            preprocessor = preprocessor.then(Standardise(self.mean.cpu().double().clone()))
        summary = {"notes": self.statistics.tally.notes}
        return replace(model, preprocessor=preprocessor, summary_json=to_json(summary))

    @property
    def restored(self) -> SavedRun | None:
        """After a fit on a VectorDataModule: what another needs, to read new rows like those.

        :meta private:
        """
        datamodule = self._vector_data()
        if datamodule is None or self._fingerprint == DataFingerprint():
            return None
        schema = datamodule.dataset.schema if self._holds_contexts(datamodule) else self._schema
        no_steps = Preprocessor((), schema.n_features)  # This module subtracts the mean itself.
        model = replace(self.model, schema=schema, preprocessor=no_steps)
        return SavedRun(model=model, curves={}, fingerprint=self._fingerprint, pretrained=None)

    def _vector_data(self) -> VectorDataModule | None:
        if self._trainer is None:
            return None
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        return datamodule if isinstance(datamodule, VectorDataModule) else None

    def _holds_contexts(self, datamodule: VectorDataModule) -> bool:
        shape = datamodule.dataset.schema.shape
        return len(shape) > 1 and shape[-1] == self.layer.n_features

    def forward(self, x: object, attention_mask: object = None) -> Tensor:
        """Dense codes of (..., n_atoms).

        Args:
            x: Raw rows of (..., n_features). NaN is a missing entry.
            attention_mask: A value for each row of ``x``. A token whose value is 0 gets a code of
                zeros.
        """
        raw = as_tensor(x).to(self.layer.weight.device)
        if raw.shape[-1:] != (self.layer.n_features,):
            raise ValueError(
                f"expected {self.layer.n_features} features, got shape {tuple(raw.shape)}"
            )
        rows = self._centred(raw)
        if attention_mask is not None:
            rows = rows.where(token_mask(attention_mask, raw)[..., None], 0)
        is_missing = rows.isnan()
        return self.layer(rows, ~is_missing if is_missing.any() else None)

    def decode(self, codes: Codes | Tensor) -> Tensor:
        """The rows that dense or compact ``codes`` stand for, in the input's own units."""
        rows = self.layer.decode(codes)
        if self.mean is None:
            return rows
        return rows + self.mean

    def predict_step(self, batch: object, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        tokens = self._read(batch)
        return self(tokens.x, tokens.is_token)

    def _read(self, batch: object) -> TokenBatch:
        return TokenBatch.read(batch, self.layer.n_features, self._schema.shape)

    def _centred(self, raw: Tensor) -> Tensor:
        if self.mean is None:
            return raw
        return self._in_working_type(raw) - self.mean

    def _in_working_type(self, values: Tensor) -> Tensor:
        weight = self.layer.weight
        return values.to(weight.device, working_dtype(weight.dtype))

    def _atoms(self) -> Tensor:
        return unit_rows(self._in_working_type(self.layer.weight.detach()))

    # Training.

    def setup(self, stage: str) -> None:
        if stage == "fit" and callbacks_of(self.trainer, Stage):
            raise ValueError("OnlineKSVD keeps no rows for a stage to learn from: remove the stage")
        datamodule = self._vector_data()
        if datamodule is None:
            return
        _require_plain_numbers(datamodule)
        if stage == "fit":
            self._fingerprint = datamodule.prepared.fingerprint
            if datamodule.n_features == self.layer.n_features:
                self._schema = datamodule.dataset.schema  # It may name columns, or be of images.

    def on_train_start(self) -> None:
        batch_size = self.ksvd.batch_size(self.layer.n_atoms)
        settings = {"n_features": self.layer.n_features, **layer_settings(self.layer)}
        settings |= {"batch_size": batch_size, "center": self.mean is not None}
        log_settings(self.trainer, settings)

    def training_step(self, batch: object, batch_idx: int) -> None:
        """Gather the batch's rows, and update the atoms once there are enough."""
        tokens = self._read(batch)
        self.waiting.append(tokens.rows())
        self._waiting_positions.append(tokens.positions())
        self._count_step()

        min_rows = self.ksvd.batch_size(self.layer.n_atoms)
        if self._needs_start:  # Each atom starts as a different row.
            min_rows = max(min_rows, self.layer.n_atoms)
        if self._ends_epoch(batch_idx):  # Validation comes before on_train_epoch_end.
            min_rows = 1
        self._update_if_gathered(min_rows)

    def on_train_epoch_end(self) -> None:
        """Learn the rows that still wait if the run was stopped within an epoch."""
        self._update_if_gathered(min_rows=1)

    def _ends_epoch(self, batch_idx: int) -> bool:
        trainer = self.trainer
        is_last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        return checkpoints.ranks_of(trainer).count(is_last) > 0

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
        raw = torch.cat([self._in_working_type(rows) for rows in self.waiting])
        positions = torch.cat([positions.cpu() for positions in self._waiting_positions])
        self.waiting = []
        self._waiting_positions = []
        with torch.autocast(self.device.type, enabled=False):
            scores = self._learn(raw, positions, ranks)
        self._log_update({f"train_{name}": value for name, value in scores.items()})

    def _learn(self, raw: Tensor, positions: Tensor, ranks: Ranks) -> dict[str, float]:
        """Update the mean and then the atoms, and return the scores. ``raw`` is overwritten."""
        batch_size = self.ksvd.batch_size(self.layer.n_atoms)
        is_huge = self.statistics.add(raw, positions, ranks, batch_size)
        x = raw
        if self.mean is not None:
            self.mean.copy_(self.statistics.sums.mean)
            x -= self.mean
        x[is_huge] = self.statistics.bulk.shrunk(x[is_huge])

        atoms = self._atoms()
        if self._needs_start:
            atoms = _common_start(atoms, x[~is_huge], ranks)
        atoms, scores = self.ksvd.learn(atoms, x, is_scored=~is_huge)
        self.layer.set_atoms(atoms)
        return scores

    def _log_update(self, scores: dict[str, float]) -> None:
        """The loggers get every update, where ``log`` would pass on only every so many steps."""
        self.log_dict(scores, prog_bar=True, logger=False, batch_size=1)
        for logger in self.trainer.loggers:
            logger.log_metrics(scores, self.global_step)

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
        if self.trainer.checkpoint_callbacks and not callbacks_of(self.trainer, RunCheckpoints):
            callbacks.append(RunCheckpoints(final_holds_best_epoch=False))
        return callbacks

    def on_fit_end(self) -> None:
        write_model(self.trainer, self.model)
        self._warn(self.statistics.tally.notes)
        if self.global_step and not self.ksvd.rows_seen:
            self._warn(["Nothing was learned: every batch was empty, or all its tokens masked."])

    def _warn(self, notes: list[str]) -> None:
        if self.trainer.is_global_zero:
            checks.warn(notes)

    # Validation and testing.

    def validation_step(self, batch: object, batch_idx: int, dataloader_idx: int = 0) -> StepOutput:
        return self._evaluate("val", batch, batch_idx, dataloader_idx)

    def test_step(self, batch: object, batch_idx: int, dataloader_idx: int = 0) -> StepOutput:
        return self._evaluate("test", batch, batch_idx, dataloader_idx)

    def on_validation_start(self) -> None:
        self._scores = {}

    def on_test_start(self) -> None:
        self._scores = {}

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            self._name_huge_rows("validation")

    def on_test_epoch_end(self) -> None:
        self._name_huge_rows("test")

    def _evaluate(
        self, prefix: str, batch: object, batch_number: int, loader_number: int
    ) -> StepOutput:
        """Add the batch to its loader's explained variance."""
        tokens = self._read(batch)
        if self.trainer.world_size > 1:
            samples = Rows(np.empty((len(tokens.x), 0)))  # Only their numbers are needed.
            our_samples = unpadded(samples, self.trainer, batch_number, loader_number)
            tokens = tokens.of_samples(our_samples.index)
        # Larger values would overflow in the coder. Their rows are huge either way.
        raw = self._in_working_type(tokens.rows()).clamp_(-LARGEST_VALUE, LARGEST_VALUE)
        with torch.autocast(self.device.type, enabled=False):
            x, mask = masked(self._centred(raw))
            codes = self.layer.encode(x, mask)
            coded = CodedRows(x, mask, codes, codes.residual(x, mask, self._atoms()))

        bulk = self.statistics.bulk
        if loader_number not in self._scores:
            self._scores[loader_number] = ExplainedVariance(bulk).to(self.device)
        score = self._scores[loader_number]
        score.update(coded.residual, raw)
        name = f"{prefix}_explained_variance"
        self.log(name, score, prog_bar=True, batch_size=1, metric_attribute=name)
        return {"coded": coded, "is_huge": bulk.is_huge(*masked(raw))}

    def _name_huge_rows(self, purpose: str) -> None:
        for score in self._scores.values():
            n_huge, n_rows = score.count_rows()
            if n_huge:
                found = describe_huge_rows(n_huge, n_rows, purpose)
                self._warn([f"{found} Huge rows were left out of the explained variance."])

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add the arguments, the model for ``cdl.load``, and all that resuming needs."""
        layer = checkpoints.describe_part(self.layer)
        checkpoint["hyper_parameters"] = {**self.hparams, "layer": layer}
        header, tensors = storage.describe(self.model)
        checkpoint[storage.CHECKPOINT_KEY] = {
            "header": header,
            "tensors": tensors,
            "origin": asdict(self._fingerprint),
        }
        checkpoint["ksvd"] = (self.ksvd.rows_seen, self.ksvd.inertia, self.ksvd.idle_rows)
        checkpoint["starts_from_rows"] = self._starts_from_rows
        checkpoint["statistics"] = self.statistics.saved()
        ranks = checkpoints.ranks_of(self.trainer)
        checkpoint["waiting"] = dict(enumerate(ranks.collect(self.waiting)))
        checkpoint["waiting_positions"] = dict(enumerate(ranks.collect(self._waiting_positions)))

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._require_same_settings(checkpoint)
        if self._trainer is None and checkpoint["state_dict"]["layer.weight"].dtype == torch.double:
            self.double()
        self._schema = storage.assemble(storage.in_checkpoint(checkpoint), self.layer.coder).schema
        self.ksvd.rows_seen, self.ksvd.inertia, self.ksvd.idle_rows = checkpoint["ksvd"]
        self.waiting = list(checkpoint["waiting"].get(self.global_rank, []))
        if "statistics" not in checkpoint:  # It is of a version that knew no mean or huge rows.
            self._waiting_positions = [torch.full((len(x),), NO_POSITION) for x in self.waiting]
            return
        self._fingerprint = DataFingerprint(**checkpoint[storage.CHECKPOINT_KEY]["origin"])
        self._starts_from_rows = checkpoint["starts_from_rows"]
        self.statistics.restore(checkpoint["statistics"])
        self._waiting_positions = list(checkpoint["waiting_positions"].get(self.global_rank, []))

    def _require_same_settings(self, checkpoint: Checkpoint) -> None:
        if "ksvd" not in checkpoint:
            raise ValueError("the checkpoint is not of an OnlineKSVD: open it with cdl.load")
        saved = _describe_weights(checkpoint["state_dict"])
        ours = _describe_weights(self.state_dict())
        if saved != ours:
            raise ValueError(
                f"the checkpoint has {saved}, but this module has {ours}: use the run's settings"
            )


def _require_plain_numbers(datamodule: VectorDataModule) -> None:
    if datamodule.dataset.rows.are_paired:
        raise ValueError("OnlineKSVD contrasts nothing, so it takes no pairs: use SimCDL")
    has_steps = datamodule.options.preprocessing not in (None, Preprocessing())
    if has_steps or datamodule.dataset.schema.categories:
        raise ValueError(
            "OnlineKSVD takes plain numbers as they are, so its VectorDataModule can have no "
            "preprocessing and no categories. To subtract the mean, give it center=True"
        )


def _describe_weights(state_dict: dict[str, Tensor]) -> str:
    n_atoms, n_features = state_dict["layer.weight"].shape
    return f"{n_atoms} atoms of {n_features} features and center={'mean' in state_dict}"


def _common_start(random_atoms: Tensor, x: Tensor, ranks: Ranks) -> Tensor:
    """Atoms that start from the rows ``x`` of all ranks, and are the same on each of them."""
    all_rows = torch.cat([rows.to(random_atoms.device) for rows in ranks.collect(x)])
    return ranks.first(start_from_rows(random_atoms, all_rows))
