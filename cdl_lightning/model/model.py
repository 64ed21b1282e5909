"""The trained model: raw rows in; codes, labels or anomaly scores out."""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from cdl_lightning import reading
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import as_tensor, is_sparse, refuse_infinity, unit_rows
from cdl_lightning.data.preprocessing.preprocessor import Preprocessor, masked
from cdl_lightning.data.preprocessing.steps import Whiten
from cdl_lightning.data.rows import Masked
from cdl_lightning.data.schema import UNSEEN, Schema
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.jobs.detection import reasons
from cdl_lightning.jobs.recordings.reading import read_recording
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.jobs.recordings.scan import Interval, Scan
from cdl_lightning.model.atoms import Dictionary
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.heads import Classifier, Detector, Head, SeriesHead

H = TypeVar("H", Classifier, Detector, SeriesHead)
_CHUNK_ELEMENTS = 2**21


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Everything needed to answer, with no Trainer. NaN in a row is a missing entry.

    Nothing changes it, and its properties hand out copies. It computes in float64 on the CPU, so
    that a row's answer does not depend on its batch.
    """

    schema: Schema
    preprocessor: Preprocessor
    dictionary: Dictionary
    head: Head | None = None
    task: str = "features"
    summary_json: str = "{}"

    @property
    def atoms(self) -> Tensor:
        return self.dictionary.atoms.clone()

    @property
    def layer(self) -> DictionaryLayer:
        """A new layer with these atoms and this coder."""
        weight, coder = self.dictionary.weight, copy.deepcopy(self.dictionary.coder)
        layer = DictionaryLayer.from_atoms(weight, coder)
        layer.load_state_dict({"weight": weight})
        return layer

    @property
    def encoder(self) -> nn.Module | None:
        """A new copy of the trained network in front of the layer, if there is one."""
        step = self.preprocessor.find(Encoder)
        return copy.deepcopy(step.network).requires_grad_() if step else None

    @property
    def classes(self) -> ndarray | None:
        return np.array(self.head.classes) if isinstance(self.head, Classifier) else None

    @property
    def summary(self) -> dict[str, Any]:
        """What the run chose, and what it measured on held-out rows."""
        return json.loads(self.summary_json)

    def encode(self, x: Any, mask: Any = None) -> Codes:
        """Sparse codes of the preprocessed rows."""
        if isinstance(self.head, SeriesHead):
            raise ValueError("a recording's detector gives no codes, only scores and intervals")
        block = self._block(x)
        parts = (self.dictionary.code(*rows) for _, rows in self.blocks(block, mask))
        return Codes.collect(parts, len(block.rows))

    def decode(self, codes: Codes | Any) -> ndarray:
        """The rows, in the input's units, that dense or compact codes stand for."""
        atoms = self.dictionary.atoms
        width = codes.n_atoms if isinstance(codes, Codes) else np.shape(codes)[-1]
        if width != len(atoms):
            raise ValueError(f"the codes are for {width} atoms, but the model has {len(atoms)}")
        if isinstance(codes, Codes):
            rows = codes.decode(atoms)
        else:
            rows = (
                as_tensor(codes @ atoms.numpy())
                if is_sparse(codes)
                else as_tensor(codes).to(atoms) @ atoms
            )
        return self.preprocessor.invert(rows).numpy()

    def predict(self, x: Any, mask: Any = None) -> ndarray:
        """A classifier's labels; or a detector's verdicts, -1 for an anomaly and 1 otherwise."""
        if isinstance(self.head, Detector | SeriesHead):
            return np.where(self.anomaly_score(x, mask) > self.head.threshold, -1, 1)
        return np.array(self.require(Classifier).classes)[self.predict_proba(x, mask).argmax(1)]

    def predict_proba(self, x: Any, mask: Any = None) -> ndarray:
        """Calibrated probabilities, in the order of ``classes``."""
        head, blocks = self.require(Classifier), self.blocks(x, mask)
        return (
            torch.cat([head.log_probabilities(self.dictionary, *b) for b in blocks]).exp().numpy()
        )

    def anomaly_score(self, x: Any, mask: Any = None) -> ndarray:
        """Higher is more anomalous. A recording's detector gives one for each time step."""
        if isinstance(self.head, SeriesHead):
            if mask is not None:
                raise ValueError("a recording takes no mask: set its missing samples to NaN")
            scan = self._scan_and_warn(x)
            return scan.recording.of_rows(scan.scores).astype(float)
        head, blocks = self.require(Detector), self.blocks(x, mask)
        return torch.cat([head.scores(self.dictionary, *block) for block in blocks]).numpy()

    def intervals(self, x: Any) -> list[Interval]:
        """The unusual stretches of a recording, worst first."""
        return [Interval(*line[:4]) for line in self._scan_and_warn(x).lines()]

    def scan(self, x: Any, layout: reading.Layout | None = None) -> Scan:
        """Of an array, a frame or a file, which must be like the recording that was learned."""
        if (windowing := self.schema.windowing) is None:
            raise ValueError("this model was trained on rows; a recording needs a SeriesDetector")
        if not isinstance(x, Recording):
            x = read_recording(x, layout or reading.Layout(), windowing)
        return Scan(x, windowing, self.dictionary, self.require(SeriesHead))

    def _scan_and_warn(self, x: Any) -> Scan:
        scan = self.scan(x)
        for note in scan.notes:
            warnings.warn(note, stacklevel=3)
        return scan

    def feature_shares(self, x: Any, mask: Any = None) -> ndarray:
        """Each raw column's share of each row's anomaly score; a row's shares sum to 1."""
        return torch.cat([self._shares(rows) for _, rows in self.blocks(x, mask)]).numpy()

    def explain(self, x: Any, mask: Any = None) -> list[reasons.Explanation]:
        """For each row: the columns at fault, what they hold, and what the detector expected."""
        head, block, found = self.require(Detector), self._block(x), list[reasons.Explanation]()
        unseen: dict[int, dict[int, str]] = {}
        for (row, place), text in block.unseen.items():
            unseen.setdefault(row, {})[place] = text
        for raw, rows in self.blocks(block, mask):
            shares = self._shares(rows) * ~raw.isnan()
            shares *= reasons.at_fault(shares)
            others = self._prepared(raw.masked_fill(shares > 0, torch.nan))
            expected = self.preprocessor.invert(head.expected(self.dictionary, others))
            for parts in zip(raw, expected, shares, strict=True):
                found.append(reasons.explanation(self.schema, *parts, unseen.get(len(found), {})))
        return found

    def _shares(self, rows: Masked) -> Tensor:
        if not self.preprocessor.keeps_columns:
            raise ValueError("this model scores features of its own, not the input's columns")
        return self.require(Detector).shares(self.dictionary, rows, self.preprocessor.sources)

    def require(self, kind: type[H]) -> H:
        """The head, if it is of this kind."""
        if isinstance(self.head, kind):
            return self.head
        if isinstance(self.head, SeriesHead):
            raise ValueError("this model is a recording's detector: use anomaly_score or intervals")
        what, need = "anomaly scores", "the task 'detect'"
        if issubclass(kind, Classifier):
            what, need = "labels", "labels and AtomAssignment"
        raise ValueError(
            f"this model was trained for '{self.task}' and gives no {what}: "
            f"use encode for its codes, or train with {need}"
        )

    def blocks(self, x: Any, mask: Any = None) -> Iterator[tuple[Tensor, Masked]]:
        """A few checked float64 rows at a time: raw, with NaN where missing, and preprocessed."""
        rows, width = self._block(x).rows, self.schema.n_features
        if mask is not None:
            mask = as_tensor(mask, torch.bool).cpu()
            if mask.shape[:1] != rows.shape[:1] or mask.numel() != len(rows) * width:
                raise ValueError(f"mask has shape {tuple(mask.shape)}, but x has {rows.shape}")
        step = max(256, _CHUNK_ELEMENTS // max(width, len(self.dictionary.weight) // 4))
        for start in range(0, max(len(rows), 1), step):
            raw = as_tensor(rows[np.arange(start, min(start + step, len(rows)))], torch.float64)
            if mask is not None:
                raw = raw.masked_fill(~mask[start : start + step].flatten(1), torch.nan)
            refuse_infinity(raw, start)
            if (places := list(self.schema.categories)) and not isinstance(self.head, Detector):
                raw[:, places] = raw[:, places].masked_fill(raw[:, places] == UNSEEN, torch.nan)
            yield raw, self._prepared(raw)

    def _block(self, x: Any) -> reading.Block:
        is_block = isinstance(x, reading.Block)
        return x if is_block else reading.from_memory(x, reading.Layout(schema=self.schema))

    def _prepared(self, raw: Tensor) -> Masked:
        return self.preprocessor(raw, None if self.preprocessor.find(Encoder) else self._complete)

    def _complete(self, x: Tensor, whitening: Whiten) -> Tensor:
        known, mask = masked(x)
        if mask is None:
            return x
        atoms = unit_rows(whitening.invert(self.dictionary.atoms[:, : x.shape[1]]))
        return self.dictionary.complete(known, mask, atoms)

    def __repr__(self) -> str:
        return f"Model(task={self.task!r}, n_atoms={len(self.dictionary.weight)})"
