"""The callback that refines the atoms with K-SVD."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch
from lightning.pytorch import Trainer

from cdl_lightning.base.progress import bar
from cdl_lightning.data.rows import Examples
from cdl_lightning.dictionary.assignment import atoms_by_group
from cdl_lightning.dictionary.penalties import ITDB, Penalty
from cdl_lightning.dictionary.refinement import Refinement, refine
from cdl_lightning.training.datamodule import ranks_of
from cdl_lightning.training.evaluation import conclude
from cdl_lightning.training.stages.assignment import AtomAssignment, EnsembleAssignment
from cdl_lightning.training.stages.stage import Stage, shows_progress

if TYPE_CHECKING:
    from cdl_lightning.training.module import SimCDL


class KSVDRefinement(Stage):
    """K-SVD after pretraining: for each group once atoms are assigned, or else over all of them.

    Afterwards ``errors`` holds the relative error with which each pass coded its rows.

    Args:
        n_iter: Passes over the rows.
        method: "approximate" (AK-SVD) or "exact" K-SVD.
        batch_size: Update after every so many rows, which converges much faster on large sets.
            By default a pass is one batch, as long as that fits in about 64 MB.
        penalty: IDL, IDB, ITDB or your own, to keep atoms apart.
        trim: The share of worst-fitted rows that each update leaves out, as likely outliers.
        refit: Once the held-out rows have scored and calibrated the model, learn from them too.
    """

    def __init__(
        self,
        n_iter: int = 10,
        method: Literal["approximate", "exact"] = "approximate",
        batch_size: int | None = None,
        penalty: Penalty | None = None,
        trim: float = 0.0,
        refit: bool = False,
    ) -> None:
        self.settings, self.refit = Refinement(n_iter, method, batch_size, penalty, trim), refit
        self.errors: list[float] = []

    def check(self, module: SimCDL) -> None:
        callbacks = module.trainer.callbacks  # type: ignore[attr-defined]
        earlier = callbacks[: callbacks.index(self)]
        grouped = any(isinstance(c, AtomAssignment | EnsembleAssignment) for c in earlier)
        if isinstance(self.settings.penalty, ITDB) and not grouped:
            raise ValueError("ITDB compares classes: put AtomAssignment before the refinement")

    def run(self, trainer: Trainer, module: SimCDL) -> None:
        data, model, self.errors = module.data, module.model, []
        self._refine(trainer, module, module.group_rows or [data.train], "refining")
        if self.refit and self.settings.n_iter and len(data.held_out) and model.task != "detect":
            conclude(model, data.train, data.held_out, data.seed)
            model.summary["refitted"] = True
            model.preprocessor = data.fit_preprocessor(data.everything)
            rows = data.everything.through(model.preprocessor)
            self._refine(
                trainer, module, rows.by_class() if module.group_rows else [rows], "refitting"
            )

    def _refine(self, trainer: Trainer, module: SimCDL, rows: list[Examples], stage: str) -> None:
        atoms, groups = module.begin_stage(), module.model.groups
        owners = [torch.arange(len(atoms))] if groups is None else atoms_by_group(groups)
        pairs = list(zip(owners, rows, strict=True))
        passes = refine(
            atoms, module.layer.coder, pairs, self.settings, module.data.seed, ranks_of(trainer)
        )
        with bar(passes, stage, shows_progress(trainer), total=self.settings.n_iter) as progress:
            for atoms, error in progress:
                self.errors.append(error)
                step = len(module.curves.get("refinement_error", ())) + 1
                module.record("refinement_error", step, error)
                progress.set_postfix_str(f"error {error:.4f}", refresh=False)
                for logger in trainer.loggers:
                    logger.log_metrics({"refinement_error": error}, step)
                module.layer.set_atoms(atoms)
