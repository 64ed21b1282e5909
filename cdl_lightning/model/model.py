"""The trained model: raw rows in; codes, labels or anomaly scores out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import as_tensor, refuse_infinity, unit_rows
from cdl_lightning.coders import code_with
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.dictionary import residuals
from cdl_lightning.dictionary.layer import DictionaryLayer

Task = Literal["features", "reconstruct", "classify", "detect"]
_CHUNK_ELEMENTS = 2**21


@dataclass(eq=False)
class Model:
    """Everything needed to answer, with no Trainer. NaN in a row is a missing entry.

    It computes in float64 on the CPU, so that a row's answer does not depend on its batch.
    """

    layer: DictionaryLayer
    preprocessor: Preprocessor
    task: Task = "features"
    classes: ndarray | None = None
    groups: Tensor | None = None
    """Each atom's class, or its member of a detector's ensemble."""
    joint_share: float = 0.0
    """The weight of one ridge code over all atoms, against a sparse code for each class."""
    temperature: float = 0.2
    offsets: Tensor | None = None
    """Added to the classes' logits: a multiple of the logs of their shares of the rows."""
    threshold: float | None = None
    fitted_rows: Tensor | None = None
    """Fingerprints of the rows that each member of a detector was fitted on."""
    columns: list[str] | None = None
    id_column: str | None = None
    column_major: bool = False
    summary: dict[str, Any] = field(default_factory=dict)
    """What the run chose, and what it measured on held-out rows."""

    @property
    def atoms(self) -> Tensor:
        return unit_rows(self.layer.weight.detach().cpu().double())

    def encode(self, x: Any, mask: Any = None) -> Codes:
        """Sparse codes of the preprocessed rows."""
        atoms, coder = self.atoms, self.layer.coder
        prepared = (self._prepare(raw, atoms) for raw in self._chunks(x, mask))
        return Codes.collect((code_with(coder, r, atoms, seen) for r, seen in prepared), len(x))

    def decode(self, codes: Codes | Any) -> ndarray:
        """The rows, in the input's units, that dense or compact codes stand for."""
        atoms = self.atoms
        rows = (
            codes.decode(atoms) if isinstance(codes, Codes) else as_tensor(codes).to(atoms) @ atoms
        )
        return self.preprocessor.restore(rows).numpy()

    def predict(self, x: Any, mask: Any = None) -> ndarray:
        """A classifier's labels; or a detector's verdicts, -1 for an anomaly and 1 otherwise."""
        if self.task == "detect":
            return np.where(self.anomaly_score(x, mask) > self.threshold, -1, 1)
        best = self.predict_proba(x, mask).argmax(1)
        assert self.classes is not None
        return self.classes[best]

    def predict_proba(self, x: Any, mask: Any = None) -> ndarray:
        """Calibrated probabilities, in the order of ``classes``."""
        logits = self.evidence(x, mask) / self.temperature
        return (logits if self.offsets is None else logits + self.offsets).softmax(1).numpy()

    def evidence(self, x: Any, mask: Any = None) -> Tensor:
        """The evidence for each class, from its residual, before calibration."""
        atoms, groups, coder = self.atoms, self._groups_for("classify"), self.layer.coder
        projector = residuals.ridge_projector(atoms) if self.joint_share else None

        def judge(raw: Tensor) -> Tensor:
            rows, seen = self._prepare(raw, atoms)
            separate = residuals.separate_errors(rows, seen, atoms, groups, coder)
            if projector is None:
                return residuals.evidence(separate)
            joint = residuals.joint_errors(self._fill(rows, seen, atoms), atoms, groups, projector)
            return residuals.blend(separate, joint, self.joint_share)

        return self._map(judge, x, mask)

    def anomaly_score(self, x: Any, mask: Any = None) -> ndarray:
        """The mean over the ensemble of the residual's norm. Higher is more anomalous."""
        atoms = self.atoms

        def score(raw: Tensor) -> Tensor:
            terms = [left.norm(dim=1) * weight for left, weight in self._votes(raw, atoms)]
            return torch.stack(terms, 1).sum(1)

        return self._map(score, x, mask).numpy()

    def feature_shares(self, x: Any, mask: Any = None) -> ndarray:
        """Each input column's share of each row's anomaly score; a row's shares sum to 1."""
        if self.preprocessor.steps.edges:
            raise ValueError("this model scores edge directions, not the input's columns")
        atoms, width = self.atoms, self.preprocessor.n_inputs

        def share(raw: Tensor) -> Tensor:
            total = torch.full_like(raw, 1e-300)  # A perfect fit is shared evenly.
            for left, weight in self._votes(raw, atoms):
                total += (left.norm(dim=1) * weight)[:, None] * unit_rows(left[:, :width]).square()
            return total / total.sum(1, keepdim=True)

        return self._map(share, x, mask).numpy()

    def _votes(self, raw: Tensor, atoms: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each member's residuals, and the weight that it has for each row.

        A member has no say on a row that it was fitted on, so a training row scores as a new
        one would. Rows with missing cells are scaled up to the full width.
        """
        groups = self._groups_for("detect")
        weights = raw.new_ones(int(groups.max()) + 1, len(raw))
        if self.fitted_rows is not None:
            marks = residuals.fingerprints(raw)
            weights = torch.stack([~torch.isin(marks, own) for own in self.fitted_rows]).double()
        known = (~raw.isnan()).sum(1).clamp_min(1)
        weights *= (raw.shape[1] / known.double()).sqrt() / weights.sum(0).clamp_min(1)
        rows, seen = self._prepare(raw, atoms)
        lefts = residuals.group_residuals(rows, seen, atoms, groups, self.layer.coder)
        return zip(lefts, weights, strict=True)

    def _groups_for(self, task: Task) -> Tensor:
        if self.task != task or self.groups is None:
            what = "labels" if task == "classify" else "anomaly scores"
            need = "labels and AtomAssignment" if task == "classify" else "the task 'detect'"
            raise ValueError(
                f"this model was trained for '{self.task}' and gives no {what}: "
                f"use encode for its codes, or train with {need}"
            )
        return self.groups

    def _prepare(self, raw: Tensor, atoms: Tensor) -> tuple[Tensor, Tensor | None]:
        steps = self.preprocessor.steps
        x, seen = self.preprocessor.standardise(raw)
        if seen is not None and steps.whiten is not None:
            # Whitening needs whole rows, so the atoms complete them from the known entries.
            plain = unit_rows(self.preprocessor.unwhiten(atoms)[:, : x.shape[1]])
            x = self._fill(x, seen, plain)
        return self.preprocessor.finish(x, seen)

    def _fill(self, x: Tensor, seen: Tensor | None, atoms: Tensor) -> Tensor:
        if seen is None:
            return x
        return torch.where(seen, x, code_with(self.layer.coder, x, atoms, seen).decode(atoms))

    def _map(self, function: Callable[[Tensor], Tensor], x: Any, mask: Any) -> Tensor:
        return torch.cat([function(raw) for raw in self._chunks(x, mask)])

    def _chunks(self, x: Any, mask: Any) -> Iterator[Tensor]:
        """Checked float64 rows, NaN where missing."""
        if self.columns and isinstance(next(iter(getattr(x, "columns", [])), None), str):
            if missing := [name for name in self.columns if name not in x.columns]:
                raise ValueError(f"the model needs the columns {missing}")
            x = x[self.columns]
        x = x.detach().cpu() if isinstance(x, Tensor) else np.asarray(x)
        width = self.preprocessor.n_inputs
        if x.ndim < 2 or int(np.prod(x.shape[1:])) != width:
            raise ValueError(f"expected rows of {width} features, got shape {tuple(x.shape)}")
        if mask is not None and tuple(np.shape(mask)) != tuple(x.shape):
            raise ValueError(f"mask has shape {tuple(np.shape(mask))}, but x has {tuple(x.shape)}")
        step = max(256, _CHUNK_ELEMENTS // max(width, self.layer.n_atoms // 4))
        for start in range(0, max(len(x), 1), step):
            raw = as_tensor(x[start : start + step], torch.float64)
            if mask is not None:
                seen = as_tensor(mask[start : start + step], torch.bool).cpu()
                raw = raw.masked_fill(~seen, torch.nan)
            raw = raw.flatten(1).contiguous()
            refuse_infinity(raw, start)
            yield raw
