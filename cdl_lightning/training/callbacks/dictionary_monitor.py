"""The callback that measures and pictures the dictionary."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import code_with
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary import metrics
from cdl_lightning.dictionary.groups import count_usage
from cdl_lightning.model import pictures
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.training.augmentations import draw_view
from cdl_lightning.training.callbacks.stages import Stage
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.state import FitState

_ROWS, _ATOMS_SHOWN = 1024, 256


class DictionaryMonitor(Stage):
    """Logs metrics at each validation and for the finished model, and draws TensorBoard pictures.

    The metrics are of up to 1,024 held-out rows, or training rows if none are held out. Every
    rank measures the same rows, so there is no padding. ``final`` holds the last figures.
    """

    def __init__(self) -> None:
        self.final: dict[str, float] = {}

    def run(self, state: FitState, runtime: Runtime) -> None:
        """It measures in ``teardown``, after every other stage."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            pl_module.log_dict(self.measure(pl_module.fit_state), sync_dist=True)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # A run may have no validation, and its epochs may be single steps.
        every = max(1, trainer.log_every_n_steps // trainer.num_training_batches)
        if not sum(trainer.num_val_batches) and trainer.current_epoch % every == 0:
            self.on_validation_epoch_end(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._draw(trainer, pl_module.fit_state, trainer.global_step)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self.final = self.measure(pl_module.fit_state)
            final = {f"final/{name}": value for name, value in self.final.items()}
            Runtime.of(trainer).log(final, trainer.global_step)
            self._draw(trainer, pl_module.fit_state, trainer.global_step + 1)

    @torch.no_grad()
    def measure(self, state: FitState) -> dict[str, float]:
        split, options, atoms = state.split, state.options, state.atoms(state.layer.weight.device)
        rows = split.held_out if len(split.held_out) else split.train
        rows = rows.sample(state.stream("monitor"), _ROWS).preprocessed(state.preprocessor)
        encoder, given = state.to_layer(atoms.device).find(Encoder), rows.load(atoms)

        def code(x: Tensor, seen: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
            x = x if seen is None else x * seen
            x, seen = (encoder(x), None) if encoder else (x, seen)
            return x, seen, code_with(state.layer.coder, x, atoms, seen).to_dense()

        x, mask, z = code(*given)
        shape = state.dataset.schema.shape_of(rows.n_features)
        z1, z2 = (
            code(*draw_view(options.augment, shape, given, options.seed, v))[2] for v in (0, 1)
        )
        local: dict[str, Any] = {"sync_on_compute": False}
        measures: dict[str, Any] = {
            "reconstruction_error": (metrics.ReconstructionError(**local), z @ atoms, x, mask),
            "mutual_coherence": (metrics.MutualCoherence(**local), atoms),
            "mean_coherence": (metrics.MeanCoherence(**local), atoms),
            "unused_atoms": (metrics.UnusedAtoms(len(atoms), **local), z),
            "alignment": (metrics.Alignment(**local), z1, z2),
            "uniformity": (metrics.Uniformity(**local), z),
        }
        values = {}
        for name, (metric, *arguments) in measures.items():
            metric.update(*(None if a is None else a.cpu() for a in arguments))
            values[name] = float(metric.compute())
        held_out = state.finished.summary["held_out"] if state.finished else None
        if held_out and held_out["measure"] == "accuracy":
            values["accuracy"] = held_out["value"]
        elif (usage := _usage(state)) is not None and (known := rows.targets >= 0).any():
            # Before assignment, a row's atoms vote for the classes that use them.
            votes = unit_rows(z).square().cpu().double() @ (usage / usage.sum(0).clamp_min(1e-9)).T
            values["accuracy"] = float((votes.argmax(1).numpy() == rows.targets)[known].mean())
        return values

    @torch.no_grad()
    def _draw(self, trainer: Trainer, state: FitState, step: int) -> None:
        boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        if not boards or not trainer.is_global_zero:
            return
        model = state.model
        shown = pictures.some_atoms(model, _ATOMS_SHOWN)
        atoms, raw = model.atoms[shown], _training_sample(state).raw()
        cosines = (atoms @ atoms.T).abs()
        mosaic = pictures.atom_mosaic(model, shown, raw)
        images = {
            "atoms": _heat(atoms.numpy()) if mosaic is None else mosaic,
            "gram_matrix": _heat((cosines - cosines.min()).numpy()),
        }
        if (usage := _usage(state)) is not None:
            images["usage_by_class"] = _heat(usage[:_ATOMS_SHOWN, shown].numpy())
        for name, image in images.items():
            # Browsers blur small pictures when they enlarge them.
            down, across = (max(1, 512 // side) for side in image.shape[:2])
            if image is mosaic:
                down = across = min(down, across)
            for board in boards:
                board.experiment.add_image(
                    name, image.repeat(down, 0).repeat(across, 1), step, dataformats="HWC"
                )


def _training_sample(state: FitState) -> Rows:
    return state.split.train.sample(state.stream("monitor"), 2 * _ROWS)


def _usage(state: FitState) -> Tensor | None:
    """The share of each class's rows that use each atom; None without labels."""
    rows, classes = _training_sample(state).labelled(), state.dataset.classes
    if classes is None or not len(rows):
        return None
    device = state.layer.weight.device
    rows = rows.preprocessed(state.to_layer(device))
    counts = count_usage([rows], state.atoms(device), state.layer.coder, len(classes))
    sizes = np.bincount(rows.targets, minlength=len(classes)).clip(1)
    return counts.double() / torch.from_numpy(sizes)[:, None]


def _heat(values: np.ndarray) -> np.ndarray:
    """White at zero, red above it and blue below."""
    signed = values / max(np.abs(values).max(), 1e-12)
    return 1 - np.stack([(-signed).clip(0), np.abs(signed), signed.clip(0)], axis=-1)
