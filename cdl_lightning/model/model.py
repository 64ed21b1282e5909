"""The trained model: raw rows in; codes, labels or anomaly scores out."""

import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from cdl_lightning.base.checks import warn
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import (
    as_mask,
    as_tensor,
    chunk_rows,
    is_sparse,
    refuse_infinity,
    unit_rows,
)
from cdl_lightning.coders import OMP, Coder, code_with
from cdl_lightning.data.preprocessing.preprocessor import Preprocessor, masked
from cdl_lightning.data.preprocessing.steps import Whiten
from cdl_lightning.data.rows import Masked, Rows
from cdl_lightning.data.schema import UNSEEN, Block, Schema
from cdl_lightning.dictionary.groups import residual, ridge_projector
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.scores import code_scores
from cdl_lightning.reading import Layout, from_memory


@dataclass(frozen=True, eq=False)
class Dictionary:
    """A layer's atoms and coder, frozen on the CPU."""

    weight: Tensor
    """As the layer held it, to the last bit."""
    coder: Coder

    @classmethod
    def copy_of(cls, layer: DictionaryLayer) -> Self:
        coder = copy.deepcopy(layer.coder)
        if type(coder) is OMP and coder.backend == "triton":
            coder = replace(coder, backend="auto")
        return cls(layer.weight.detach().to("cpu", copy=True), coder)

    @cached_property
    def atoms(self) -> Tensor:
        return unit_rows(self.weight.double())

    @cached_property
    def projector(self) -> Tensor:
        return ridge_projector(self.atoms)

    def code(self, x: Tensor, mask: Tensor | None) -> Codes:
        return code_with(self.coder, x, self.atoms, mask)

    def complete(self, x: Tensor, mask: Tensor | None, atoms: Tensor | None = None) -> Tensor:
        """Rows whose hidden entries are filled in from the code of the others."""
        if mask is None:
            return x
        atoms = self.atoms if atoms is None else atoms
        return torch.where(mask, x, code_with(self.coder, x, atoms, mask).decode(atoms))


@dataclass(frozen=True, eq=False)
class Head:
    """Turns a dictionary's residuals into one job's answers.

    A subclass defines those of ``Model``'s answers that it can give, as methods that take the
    model first. Its fields are plain values and tensors, which a model file holds.
    """

    groups: Tensor
    """Each atom's class, or its member of an ensemble."""
    input_kind: ClassVar[str] = "rows"
    keeps_unseen_levels: ClassVar[bool] = False
    """If not, a category's level that training did not have counts as missing."""


H = TypeVar("H", bound=Head)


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
        classes = getattr(self.head, "classes", None)
        return None if classes is None else np.array(classes)

    @property
    def summary(self) -> dict[str, Any]:
        """What the run chose, and what it measured on held-out rows."""
        return json.loads(self.summary_json)

    def encode(self, x: Any, mask: Any = None) -> Codes:
        """Sparse codes of the preprocessed rows."""
        self._require_rows("codes")
        block = self.read(x)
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
        elif is_sparse(codes):
            rows = as_tensor(codes @ atoms.numpy())
        else:
            rows = as_tensor(codes).to(atoms) @ atoms
        return self.preprocessor.invert(rows).numpy()

    def predict(self, x: Any, mask: Any = None) -> ndarray:
        """A classifier's labels; or a detector's verdicts, -1 for an anomaly and 1 otherwise."""
        return self._answer("predict", x, mask)

    def predict_proba(self, x: Any, mask: Any = None) -> ndarray:
        """Calibrated probabilities, in the order of ``classes``."""
        return self._answer("predict_proba", x, mask)

    def anomaly_score(self, x: Any, mask: Any = None) -> ndarray:
        """Higher is more anomalous: a detector's score, or else the norm of each row's residual."""
        if hasattr(self.head, "anomaly_score"):
            return self._answer("anomaly_score", x, mask)
        self._require_rows("residuals")
        atoms, coder = self.dictionary.atoms, self.dictionary.coder
        norms = [residual(*rows, atoms, coder).norm(dim=1) for _, rows in self.blocks(x, mask)]
        return torch.cat(norms).numpy()

    def explain(self, x: Any, mask: Any = None) -> list[Any]:
        """For each row, the columns that decided its answer."""
        return self._answer("explain", x, mask)

    def feature_shares(self, x: Any, mask: Any = None) -> ndarray:
        """Each raw column's share of each row's anomaly score; a row's shares sum to 1."""
        return self._answer("feature_shares", x, mask)

    def intervals(self, x: Any) -> list[Any]:
        """The anomalous intervals of a time series, worst first."""
        return self._answer("intervals", x)

    def watch(self, state: Any = None) -> Any:
        """A ``Watcher`` of the recording's later rows; ``state`` is a file that one saved."""
        return self._answer("watch", state)

    def evaluate(self, x: Any, y: Any = None) -> dict[str, Any]:
        """Scores on new rows with the labels ``y``, as ``cdl test`` prints them."""
        if self.head is not None:
            return self._answer("evaluate", x, y)
        blocks = (rows for _, rows in self.blocks(x))
        return code_scores(self.dictionary.atoms, self.dictionary.coder, blocks, y)

    def _answer(self, name: str, *arguments: Any) -> Any:
        if not hasattr(self.head, name):
            advice = "use encode for its codes, or train with labels and AtomAssignment"
            if self.head is not None:
                names = ("predict", "predict_proba", "anomaly_score", "explain", "intervals")
                advice = "use " + " or ".join(n for n in names if hasattr(self.head, n))
            raise ValueError(f"this model, trained for '{self.task}', has no {name}: {advice}")
        return getattr(self.head, name)(self, *arguments)

    def _require_rows(self, answers: str) -> None:
        if self.head is not None and (kind := self.head.input_kind) != "rows":
            raise ValueError(f"this model ({kind}) codes windows, and gives no {answers} of rows")

    def require(self, kind: type[H]) -> H:
        """The head, which must be of this kind."""
        if not isinstance(self.head, kind):
            raise ValueError(f"this model was trained for '{self.task}', and is no {kind.__name__}")
        return self.head

    def read(self, x: Any) -> Block:
        """An array or a frame as raw rows, whose columns are matched to those of training."""
        if isinstance(x, Block):
            return x
        if hasattr(self.head, "read"):
            return self._answer("read", x)
        block = from_memory(x, Layout(schema=self.schema))
        warn(block.notes)
        return block

    def block_of(self, rows: Rows) -> Block:
        """Rows that have been read already, so that they are not read again."""
        return Block(rows.raw().numpy(), self.schema)

    def blocks(self, x: Any, mask: Any = None) -> Iterator[tuple[Tensor, Masked]]:
        """A few checked float64 rows at a time: raw, with NaN where missing, and preprocessed."""
        rows = self.read(x).rows
        width = rows.shape[1]
        if mask is not None:
            mask = as_mask(mask).cpu()
            if mask.shape[:1] != rows.shape[:1] or mask.numel() != len(rows) * width:
                raise ValueError(f"mask has shape {tuple(mask.shape)}, but x has {rows.shape}")
        step = chunk_rows(max(width, len(self.dictionary.weight) // 4), least=256)
        categories = list(self.schema.categories)
        for start in range(0, max(len(rows), 1), step):
            raw = as_tensor(rows[np.arange(start, min(start + step, len(rows)))], torch.float64)
            if mask is not None:
                raw = raw.masked_fill(~mask[start : start + step].flatten(1), torch.nan)
            refuse_infinity(raw, start)
            if categories and not (self.head and self.head.keeps_unseen_levels):
                levels = raw[:, categories]
                raw[:, categories] = levels.masked_fill(levels == UNSEEN, torch.nan)
            yield raw, self.preprocess(raw)

    def preprocess(self, raw: Tensor) -> Masked:
        return self.preprocessor(raw, None if self.preprocessor.find(Encoder) else self._complete)

    def _complete(self, x: Tensor, whitening: Whiten) -> Tensor:
        known, mask = masked(x)
        if mask is None:
            return x
        atoms = unit_rows(whitening.invert(self.dictionary.atoms[:, : x.shape[1]]))
        return self.dictionary.complete(known, mask, atoms)

    def __repr__(self) -> str:
        return f"Model(task={self.task!r}, n_atoms={len(self.dictionary.weight)})"
