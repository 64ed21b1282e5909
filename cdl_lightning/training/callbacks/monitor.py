"""The callback that measures and pictures the dictionary."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows, working_dtype
from cdl_lightning.coders import code_with
from cdl_lightning.data.rows import Examples
from cdl_lightning.dictionary import metrics
from cdl_lightning.dictionary.assignment import count_usage
from cdl_lightning.model import pictures

if TYPE_CHECKING:
    from cdl_lightning.training.module import SimCDL

_ROWS, _ATOMS_SHOWN = 1024, 256


class DictionaryMonitor(Callback):
    """Logs metrics at each validation and for the finished model, and draws TensorBoard pictures.

    The metrics are of up to 1,024 held-out rows, or training rows if none are held out. Every
    rank measures the same rows, so there is no padding. ``final`` holds the last figures.
    """

    def __init__(self) -> None:
        self.final: dict[str, float] = {}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            pl_module.log_dict(self.measure(pl_module), sync_dist=True)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # With no held-out rows there is no validation; epochs may be single steps.
        every = max(1, trainer.log_every_n_steps // int(trainer.num_training_batches))
        if not len(pl_module.data.held_out) and trainer.current_epoch % every == 0:
            self.on_validation_epoch_end(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._draw(trainer, pl_module, trainer.global_step)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """This hook follows every stage, wherever the monitor stands among the callbacks."""
        if stage == "fit":
            self.final = self.measure(pl_module)
            for logger in trainer.loggers:
                logger.log_metrics(
                    {f"final/{k}": v for k, v in self.final.items()}, trainer.global_step
                )
            self._draw(trainer, pl_module, trainer.global_step + 1)

    @torch.no_grad()
    def measure(self, module: SimCDL) -> dict[str, float]:
        data, model, atoms = module.data, module.model, _atoms(module)
        rows = (data.held_out if len(data.held_out) else data.train).sample(
            data.stream("monitor"), _ROWS
        )
        x, mask = rows.load(atoms)

        def code(signals: Tensor, seen: Tensor | None) -> Tensor:
            signals = signals if seen is None else signals * seen
            return code_with(module.layer.coder, signals, atoms, seen).to_dense()

        z, z1, z2 = code(x, mask), *(code(*data.draw_views(x, mask, "monitor", v)) for v in (0, 1))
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
        if model.task == "classify" and (held_out := model.summary.get("held_out")):
            values["accuracy"] = held_out["value"]
        elif (usage := _usage(module)) is not None and (known := rows.targets >= 0).any():
            # Before assignment, a row's atoms vote for the classes that use them.
            votes = unit_rows(z).square().cpu().double() @ (usage / usage.sum(0).clamp_min(1e-9)).T
            values["accuracy"] = float((votes.argmax(1).numpy() == rows.targets)[known].mean())
        return values

    @torch.no_grad()
    def _draw(self, trainer: Trainer, module: SimCDL, step: int) -> None:
        boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        if not boards or not trainer.is_global_zero:
            return
        model = module.model
        shown = pictures.some_atoms(model, _ATOMS_SHOWN)
        atoms, raw = model.atoms[shown], _training_sample(module).raw()
        cosines = (atoms @ atoms.T).abs()
        mosaic = pictures.atom_mosaic(model, shown, raw)
        images = {
            "atoms": _heat(atoms.numpy()) if mosaic is None else mosaic,
            "gram_matrix": _heat((cosines - cosines.min()).numpy()),
        }
        if (usage := _usage(module)) is not None:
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


def _atoms(module: SimCDL) -> Tensor:
    return module.layer.atoms.detach().to(working_dtype(module.layer.weight.dtype))


def _training_sample(module: SimCDL) -> Examples:
    return module.data.train.sample(module.data.stream("monitor"), 2 * _ROWS)


def _usage(module: SimCDL) -> Tensor | None:
    """The share of each class's rows that use each atom; None without labels."""
    rows, classes = _training_sample(module).labelled(), module.data.classes
    if classes is None or not len(rows):
        return None
    counts = count_usage([rows], _atoms(module), module.layer.coder, len(classes))
    return (
        counts
        / torch.from_numpy(np.bincount(rows.targets, minlength=len(classes)))
        .clamp_min(1)[:, None]
        .double()
    )


def _heat(values: np.ndarray) -> np.ndarray:
    """White at zero, red above it and blue below."""
    signed = values / max(np.abs(values).max(), 1e-12)
    return 1 - np.stack([(-signed).clip(0), np.abs(signed), signed.clip(0)], axis=-1)
