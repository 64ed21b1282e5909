"""The callback that measures and pictures the dictionary."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary import metrics
from cdl_lightning.model import pictures
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.model import Model
from cdl_lightning.training.batches import ViewSampler
from cdl_lightning.training.callbacks.runner import missing_callbacks
from cdl_lightning.training.stages import usage_shares
from cdl_lightning.training.state import FitState

_ROWS, _ATOMS_SHOWN = 1024, 256


class DictionaryMonitor(Callback):
    """Logs the metrics of ``cdl.metrics``, and draws the atoms in TensorBoard.

    It measures up to 1,024 rows at each validation and test, and again for the finished model,
    whose metrics it keeps in ``final``. A name begins with ``val_`` or ``test_`` after those rows,
    or with ``train_`` if no rows are held out. Coherence depends on no rows, and has no prefix.
    """

    def __init__(self) -> None:
        self.final: dict[str, float] = {}
        self._seen: list[Tensor] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        trainer.callbacks.extend(missing_callbacks(trainer))

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        _draw(trainer, pl_module.fit_state, trainer.global_step)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # A run may have no validation, and its epochs may be single steps.
        every = max(1, trainer.log_every_n_steps // trainer.num_training_batches)
        if not sum(trainer.num_val_batches) and trainer.current_epoch % every == 0:
            pl_module.log_dict(_measure_fit(pl_module.fit_state), sync_dist=True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._log_seen_rows(pl_module, "val")
        elif not trainer.sanity_checking:
            pl_module.log_dict(_measure_fit(pl_module.fit_state), sync_dist=True)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        state = pl_module.fit_state
        state.final_metrics |= _measure_fit(state)
        self.final = dict(state.final_metrics)
        _draw(trainer, state, trainer.global_step + 1)

    def on_test_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        is_wanted = trainer.state.fn != "fit" and hasattr(pl_module, "view_sampler")
        if is_wanted and sum(map(len, self._seen)) < _ROWS:
            self._seen.append(outputs["rows"].raw())

    on_validation_batch_end = on_test_batch_end  # type: ignore[assignment]

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._log_seen_rows(pl_module, "test")

    def _log_seen_rows(self, module: Any, prefix: str) -> None:
        if self._seen:
            rows, self._seen = Rows(torch.cat(self._seen)[:_ROWS].numpy()), []
            values = measure(module.model, rows, module.view_sampler(), prefix)
            module.log_dict(values, sync_dist=True)


def _measure_fit(state: FitState) -> dict[str, float]:
    held_out = state.split.held_out
    rows, prefix = (held_out, "val") if len(held_out) else (state.split.train, "train")
    sampler = ViewSampler(state.options, state.dataset.schema, "views", 0, None)
    return measure(state.model, rows.sample(state.stream("monitor"), _ROWS), sampler, prefix)


@torch.no_grad()
def measure(model: Model, rows: Rows, sampler: ViewSampler, prefix: str) -> dict[str, float]:
    atoms, encoder = model.dictionary.atoms, model.preprocessor.find(Encoder)
    rows = rows.preprocessed(model.preprocessor.without(Encoder))
    largest, mean = metrics.overlaps(atoms)
    values = {"mutual_coherence": largest, "mean_coherence": mean}
    if not encoder and rows.n_features != atoms.shape[1]:  # The atoms are of windows of the rows.
        return values

    def code(x: Tensor, seen: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
        x = x if seen is None else x * seen
        x, seen = (encoder(x), None) if encoder else (x, seen)
        return x, seen, model.dictionary.code(x, seen).to_dense()

    x, mask, z = code(*rows.load(atoms))
    z1, z2 = (code(*sampler.view(rows, atoms, number))[2] for number in (0, 1))
    scores = {
        "reconstruction_error": metrics.reconstruction_error(z @ atoms, x, mask),
        "unused_atoms": metrics.unused_atoms(z),
        "alignment": metrics.alignment(z1, z2),
        "uniformity": metrics.uniformity(z),
    }
    return values | {f"{prefix}_{name}": float(score) for name, score in scores.items()}


@torch.no_grad()
def _draw(trainer: Trainer, state: FitState, step: int) -> None:
    boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
    if not boards or not trainer.is_global_zero:
        return
    model = state.model
    shown = pictures.some_atoms(model, _ATOMS_SHOWN)
    atoms = model.atoms[shown]
    raw = state.split.train.sample(state.stream("monitor"), 2 * _ROWS).raw()
    cosines = (atoms @ atoms.T).abs()
    mosaic = pictures.atom_mosaic(model, shown, raw)
    images = {"atoms": _heat(atoms.numpy()) if mosaic is None else mosaic}
    images["gram_matrix"] = _heat((cosines - cosines.min()).numpy())
    if (usage := usage_shares(state)) is not None:
        images["usage_by_class"] = _heat(usage[:_ATOMS_SHOWN, shown].numpy())
    for name, image in images.items():
        # Browsers blur small pictures when they enlarge them.
        down, across = (max(1, 512 // side) for side in image.shape[:2])
        if image is mosaic:
            down = across = min(down, across)
        for board in boards:
            large = image.repeat(down, 0).repeat(across, 1)
            board.experiment.add_image(name, large, step, dataformats="HWC")


def _heat(values: np.ndarray) -> np.ndarray:
    """White at zero, red above it and blue below."""
    signed = values / max(np.abs(values).max(), 1e-12)
    return 1 - np.stack([(-signed).clip(0), np.abs(signed), signed.clip(0)], axis=-1)
