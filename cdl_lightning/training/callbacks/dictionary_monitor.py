"""The callback that measures and pictures the dictionary."""

from typing import cast

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torchmetrics import Metric

from cdl_lightning.data.rows import Masked, Rows
from cdl_lightning.dictionary import metrics
from cdl_lightning.dictionary.update import CodedRows
from cdl_lightning.model import pictures
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.model import Model
from cdl_lightning.training.module import PipelineModule
from cdl_lightning.training.online_ksvd import OnlineKSVD, StepOutput
from cdl_lightning.training.runner import add_missing_callbacks, require_fit_state
from cdl_lightning.training.stages import usage_shares
from cdl_lightning.training.views import ViewSampler

# The rows that are measured during a fit, and for uniformity, whose cost is their number squared.
_MEASURED_ROWS = 1024
_ATOMS_SHOWN = 256
# Browsers blur small pictures when they enlarge them, so these are enlarged to about this side.
_PICTURE_SIDE = 512


class DictionaryMonitor(Callback):
    """Logs the metrics of ``cdl.metrics``, and draws the atoms in TensorBoard.

    During a fit it measures up to 1,024 rows at each validation, and again for the finished model,
    whose metrics it keeps in ``final``. ``validate`` and ``test`` measure every row. A name begins
    with ``val_`` or ``test_`` after those rows, or with ``train_`` if no rows are held out.
    Coherence depends on no rows, and has no prefix.

    With ``OnlineKSVD``, every validation measures all its rows but the huge ones. A stream has no
    views, so there is no alignment or uniformity. It keeps no rows, so ``final`` is only coherence.

    >>> from lightning.pytorch import Trainer
    >>> from sklearn.datasets import load_digits
    >>> import cdl_lightning as cdl
    >>> module = cdl.SimCDL(cdl.DictionaryLayer(64, 12, cdl.OMP(sparsity=2)))
    >>> monitor = cdl.DictionaryMonitor()
    >>> trainer = Trainer(max_epochs=0, callbacks=[monitor], barebones=True)
    >>> trainer.fit(module, cdl.VectorDataModule(load_digits().data[:200]))
    >>> monitor.final["val_reconstruction_error"] < 1
    True

    Attributes:
        final: After a fit, the finished model's metrics by name.
    """

    def __init__(self) -> None:
        self.final: dict[str, float] = {}
        self._meters: dict[int, _Meter] = {}
        """Those of a running ``validate`` or ``test``, by the loader's number."""
        self._stream_meters: dict[int, _StreamMeter] = {}
        """The same for ``OnlineKSVD``."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, OnlineKSVD):  # It runs no stages.
            add_missing_callbacks(trainer)
        self._meters = {}
        self._stream_meters = {}

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._meters = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _draw(trainer, pl_module, trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A run with no validation is measured here, but about as seldom as it logs."""
        if np.sum(trainer.num_val_batches):
            return
        interval = max(1, trainer.log_every_n_steps // trainer.num_training_batches)  # type: ignore[attr-defined]
        if trainer.current_epoch % interval == 0:
            pl_module.log_dict(_measure_fit(pl_module), sync_dist=True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        if trainer.state.fn == "fit" or isinstance(pl_module, OnlineKSVD):
            pl_module.log_dict(_measure_fit(pl_module), sync_dist=True)

    on_test_epoch_end = on_validation_epoch_end

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.final = _measure_fit(pl_module)
        if not isinstance(pl_module, OnlineKSVD):
            progress = require_fit_state(pl_module).progress
            progress.final_metrics |= self.final
            self.final = dict(progress.final_metrics)
        _draw(trainer, pl_module, trainer.global_step + 1)

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Add the batch to the metrics, which Lightning sums over the ranks at the end."""
        if isinstance(pl_module, OnlineKSVD):
            self._add_stream_batch(pl_module, cast(StepOutput, outputs), dataloader_idx)
            return
        if trainer.state.fn == "fit" or not isinstance(pl_module, PipelineModule):
            return
        evaluation = pl_module.evaluation
        if evaluation is None or evaluation.model.dictionary is None:
            return
        if dataloader_idx not in self._meters:
            self._meters[dataloader_idx] = _Meter(
                evaluation.model, evaluation.views, evaluation.prefix, trainer=trainer
            )
        meter = self._meters[dataloader_idx]
        assert isinstance(outputs, dict)
        meter.update(outputs["rows"], trainer.global_rank, batch_idx)
        for name, metric in meter.by_name.items():
            pl_module.log(name, metric, batch_size=1, metric_attribute=name)

    on_validation_batch_end = on_test_batch_end

    def _add_stream_batch(self, module: OnlineKSVD, output: StepOutput, loader_number: int) -> None:
        if module.trainer.sanity_checking:
            return
        if loader_number not in self._stream_meters:
            self._stream_meters[loader_number] = _StreamMeter(module)
        meter = self._stream_meters[loader_number]
        meter.update(output["coded"][~output["is_huge"]])
        for name, metric in meter.by_name.items():
            module.log(name, metric, batch_size=1, metric_attribute=name)


class _StreamMeter:
    """The metrics of one loader of an ``OnlineKSVD``. Lightning resets them after each pass."""

    def __init__(self, module: OnlineKSVD) -> None:
        prefix = "test" if module.trainer.testing else "val"
        self.error = metrics.ReconstructionError().to(module.device)
        self.unused_atoms = metrics.UnusedAtoms(module.layer.n_atoms).to(module.device)
        self.by_name: dict[str, Metric] = {
            f"{prefix}_reconstruction_error": self.error,
            f"{prefix}_unused_atoms": self.unused_atoms,
        }

    def update(self, rows: CodedRows) -> None:
        self.error.update(rows.x - rows.residual, rows.x, rows.mask)
        self.unused_atoms.update(rows.codes)


class _Meter:
    """The metrics of one model. Those of a ``trainer``'s evaluation are summed over its ranks."""

    def __init__(
        self, model: Model, views: ViewSampler, prefix: str, trainer: Trainer | None = None
    ) -> None:
        self.dictionary = model.require_dictionary()
        self.preprocessor = model.preprocessor.without(Encoder)
        self.encoder = model.preprocessor.find(Encoder)
        self.views = views
        self.device = torch.device("cpu") if trainer is None else trainer.strategy.root_device
        n_ranks = 1 if trainer is None else trainer.world_size
        self.rows_left_for_uniformity = _MEASURED_ROWS // n_ranks

        syncs = trainer is not None
        mutual_coherence = metrics.MutualCoherence(sync_on_compute=syncs)
        mean_coherence = metrics.MeanCoherence(sync_on_compute=syncs)
        self.error = metrics.ReconstructionError(sync_on_compute=syncs)
        self.unused_atoms = metrics.UnusedAtoms(len(self.dictionary.atoms), sync_on_compute=syncs)
        self.alignment = metrics.Alignment(sync_on_compute=syncs)
        self.uniformity = metrics.Uniformity(sync_on_compute=syncs)
        self.by_name: dict[str, Metric] = {
            "mutual_coherence": mutual_coherence,
            "mean_coherence": mean_coherence,
            f"{prefix}_reconstruction_error": self.error,
            f"{prefix}_unused_atoms": self.unused_atoms,
            f"{prefix}_alignment": self.alignment,
            f"{prefix}_uniformity": self.uniformity,
        }
        for metric in self.by_name.values():
            metric.to(self.device)
        mutual_coherence.update(self.dictionary.atoms)
        mean_coherence.update(self.dictionary.atoms)

    @torch.no_grad()
    def update(self, rows: Rows, rank: int = 0, batch_number: int = 0) -> None:
        """Add these rows. The two numbers seed their views."""
        atoms = self.dictionary.atoms
        rows = rows.preprocessed(self.preprocessor)
        x, mask = self._at_layer(rows.load(atoms))
        codes = self.dictionary.code(x, mask)
        observed = None if mask is None else mask.to(self.device)
        self.error.update(codes.decode(atoms).to(self.device), x.to(self.device), observed)

        dense_codes = codes.to_dense().to(self.device)
        self.unused_atoms.update(dense_codes)
        self.uniformity.update(dense_codes[: self.rows_left_for_uniformity])
        self.rows_left_for_uniformity = max(0, self.rows_left_for_uniformity - len(rows))

        first = self._dense_codes(self.views.view(rows, atoms, rank, batch_number, 0))
        second = self._dense_codes(self.views.view(rows.partners(), atoms, rank, batch_number, 1))
        self.alignment.update(first, second)

    def _at_layer(self, rows: Masked) -> Masked:
        x, mask = rows
        if mask is not None:
            x = x * mask
        if self.encoder is not None:
            return self.encoder(x), None
        return x, mask

    def _dense_codes(self, rows: Masked) -> Tensor:
        return self.dictionary.code(*self._at_layer(rows)).to_dense().to(self.device)


def _measure_fit(module: LightningModule) -> dict[str, float]:
    """The metrics of the present model, which every rank computes on the same sample."""
    if isinstance(module, OnlineKSVD):
        overlaps = metrics.overlaps(module.layer.atoms.detach().float())
        return {"mutual_coherence": overlaps.largest, "mean_coherence": overlaps.mean}
    state = require_fit_state(module)
    if not state.codes_rows:
        return {}
    if len(state.split.held_out):
        rows = state.split.held_out
        prefix = "val"
    else:
        rows = state.split.train
        prefix = "train"
    if len(rows.pairs()):  # A validation loader may have none.
        rows = rows.pairs()
    meter = _Meter(state.model, state.data.views, prefix)
    meter.update(rows.sample(state.rng("monitor"), _MEASURED_ROWS))
    return {name: float(metric.compute()) for name, metric in meter.by_name.items()}


@torch.no_grad()
def _draw(trainer: Trainer, module: LightningModule, step: int) -> None:
    boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
    if not boards or not trainer.is_global_zero:
        return
    for name, picture in _pictures_of(module).items():
        for board in boards:
            board.experiment.add_image(name, picture, step, dataformats="HWC")


def _pictures_of(module: LightningModule) -> dict[str, np.ndarray]:
    if isinstance(module, OnlineKSVD):
        return _pictures(module.model, raw=None, usage=None)
    state = require_fit_state(module)
    if not state.codes_rows:
        return {}
    raw = state.split.train.sample(state.rng("monitor"), 2 * _MEASURED_ROWS).raw()
    return _pictures(state.model, raw, usage_shares(state))


def _pictures(model: Model, raw: Tensor | None, usage: Tensor | None) -> dict[str, np.ndarray]:
    """The atoms, their Gram matrix, and their ``usage`` by class if that is known."""
    atom_indices = pictures.atoms_to_show(model, _ATOMS_SHOWN)
    atoms = model.atoms[atom_indices]
    mosaic = pictures.atom_mosaic(model, atom_indices, raw)
    if mosaic is None:
        by_name = {"atoms": _heat_map(atoms.numpy())}
    else:
        factor = max(1, _PICTURE_SIDE // max(mosaic.shape[:2]))
        by_name = {"atoms": mosaic.repeat(factor, 0).repeat(factor, 1)}

    cosines = (atoms @ atoms.T).abs()
    by_name["gram_matrix"] = _heat_map((cosines - cosines.min()).numpy())
    if usage is not None:
        by_name["usage_by_class"] = _heat_map(usage[:_ATOMS_SHOWN, atom_indices].numpy())
    return by_name


def _heat_map(values: np.ndarray) -> np.ndarray:
    """An RGB picture of a matrix: white at zero, red above it and blue below."""
    signed = values / max(np.abs(values).max(), 1e-12)
    picture = 1 - np.stack([(-signed).clip(0), np.abs(signed), signed.clip(0)], axis=-1)
    for axis in (0, 1):
        picture = picture.repeat(max(1, _PICTURE_SIDE // values.shape[axis]), axis)
    return picture
