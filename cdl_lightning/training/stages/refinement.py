"""The stage that refines the atoms with K-SVD."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch

from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.dictionary.ksvd import Refinement, refine
from cdl_lightning.dictionary.penalties import ITDB, Penalty
from cdl_lightning.dictionary.starts import blend_copies
from cdl_lightning.jobs.detection.ensemble import EnsembleAssignment
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.stages.assignment import AtomAssignment
from cdl_lightning.training.state import FitState


class KSVDRefinement(Work):
    """K-SVD after pretraining: for each group once atoms are assigned, or else over all of them.

    Afterwards ``errors`` holds the relative error with which each pass coded its rows.

    Args:
        n_iter: Passes over the rows.
        method: "approximate" (AK-SVD) or "exact" K-SVD.
        batch_size: Update after every so many rows, which converges much faster on large sets.
            By default a pass is one batch, as long as that fits in about 64 MB.
        penalty: IDL, IDB, ITDB or your own, to keep atoms apart.
        trim: The share of worst-fitted rows that each update leaves out, as likely outliers.
        refit: Once the held-out rows have scored and calibrated the model, learn from them too;
            so do the stages after this one.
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
        self.settings = Refinement(n_iter, method, batch_size, penalty, trim)
        self.refit = refit and n_iter > 0
        self.errors: list[float] = []

    def check(self, state: FitState, earlier: Sequence[Work]) -> None:
        self._grouped = any(isinstance(s, AtomAssignment | EnsembleAssignment) for s in earlier)
        if isinstance(self.settings.penalty, ITDB) and not self._grouped:
            raise ValueError("ITDB compares classes: put AtomAssignment before the refinement")

    def run(self, state: FitState, runtime: Runtime) -> None:
        self.errors = []
        self._refine(state, runtime, state.split.train, "refining")

    def learn_from_all(self, state: FitState, runtime: Runtime) -> None:
        self._refine(state, runtime, state.split.everything, "refitting")

    def _refine(self, state: FitState, runtime: Runtime, rows: Rows, stage: str) -> None:
        start, ranks = state.atoms(runtime.ranks.device), runtime.ranks
        pairs = [(torch.arange(len(start)), rows)]
        if self._grouped and state.head is not None:
            owners = atoms_by_group(state.head.groups)
            pairs = list(zip(owners, state.bags or rows.by_class(), strict=True))
        passes = refine(start, state.layer.coder, pairs, self.settings, state.options.seed, ranks)
        with runtime.bar(passes, stage, total=self.settings.n_iter) as progress:
            for atoms, error in progress:
                self.errors.append(error)
                runtime.log({"refinement_error": error}, state.record("refinement_error", error))
                progress.set_postfix_str(f"error {error:.4f}", refresh=False)
                state.layer.set_atoms(atoms)
        if self.settings.n_iter:
            blended = torch.zeros_like(atoms)
            for own, own_rows in pairs[ranks.index :: ranks.size]:
                blended[own] = blend_copies(atoms[own], own_rows)
            state.layer.set_atoms(ranks.sum(blended))
