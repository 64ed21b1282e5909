"""The trained model: raw rows in; codes, labels or anomaly scores out."""

import copy
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn, Self, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from cdl_lightning.base.checks import warn
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.files import Location
from cdl_lightning.base.tensors import as_mask, as_tensor, is_sparse, refuse_masked, unit_rows
from cdl_lightning.coders import OMP, code_with
from cdl_lightning.coders.simultaneous import InGroups
from cdl_lightning.data.pairs import paired_rows
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.rows import Rows, stack
from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.body import Dictionary, ModelBody, UserInput
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.heads import (
    ClassifyingHead,
    EventHead,
    ExplainingScorer,
    Head,
    Interval,
    RecordingWatcher,
    ScoringHead,
    WatchingHead,
)
from cdl_lightning.model.pair_scores import Retrieval
from cdl_lightning.model.reasons import Explanation
from cdl_lightning.model.scores import code_scores
from cdl_lightning.model.tensor_file import Json
from cdl_lightning.reading.pairs import read_partners

HeadType = TypeVar("HeadType", bound=Head)


@dataclass(frozen=True, eq=False, repr=False)
class Model(ModelBody):
    """Everything needed to answer, with no Trainer.

    Nothing changes it, and its properties hand out copies. It computes in float64 on the CPU, so
    that a row's answer does not depend on its batch.

    In every method, ``x`` holds raw samples as in training: an array, a tensor or a frame. NaN is
    a missing entry. So is an entry whose ``mask`` is False; a mask has the shape of ``x``.
    """

    head: Head | None = None
    task: str = "features"
    summary_json: str = "{}"

    @classmethod
    def of_layer(cls, layer: DictionaryLayer, task: str = "features") -> Self:
        """A copy of the layer's atoms and coder, with no preprocessing."""
        width = layer.n_features
        schema = Schema((width,), is_complex=layer.weight.is_complex())
        return cls(schema, Preprocessor((), width), Dictionary.copy_of(layer), task=task)

    @property
    def atoms(self) -> Tensor:
        """Unit rows: the dictionary's atoms, or else the head's prototypes or filters.

        Repeated patterns keep their shape, which is (n_atoms, atom_length, channels), or for
        images (n_atoms, height, width, channels).
        """
        if isinstance(self.head, EventHead):
            return self.head.shaped_atoms()
        return self.codebook.atoms.clone()

    @property
    def layer(self) -> DictionaryLayer:
        """A new layer with these atoms and this coder."""
        weight = self.codebook.weight
        layer = DictionaryLayer.from_atoms(weight, copy.deepcopy(self.codebook.coder))
        layer.load_state_dict({"weight": weight})  # Normalising may have changed its last bits.
        return layer

    @cached_property
    def codebook(self) -> Dictionary:
        """What ``encode`` uses: the dictionary, or else the closest of the head's patterns."""
        if isinstance(self.head, EventHead):
            self._refuse("codes of rows")
        patterns = self._patterns()
        if self.dictionary is None and patterns is not None:
            return Dictionary(unit_rows(patterns), OMP(1, non_negative=True))
        return self.require_dictionary()

    @property
    def encoder(self) -> nn.Module | None:
        """A new copy of the trained network in front of the layer, if there is one."""
        step = self.preprocessor.find(Encoder)
        if step is None:
            return None
        return copy.deepcopy(step.network).requires_grad_()

    @property
    def classes(self) -> ndarray | None:
        """The labels or the clusters' numbers; None if the model does not classify."""
        if isinstance(self.head, ClassifyingHead):
            return np.array(self.head.classes)
        return None

    @property
    def input_kind(self) -> str:
        """What a sample is: "rows", "sequences", "recording" or "images"."""
        return "rows" if self.head is None else self.head.input_kind

    @property
    def summary(self) -> Json:
        """What the run chose, and what it measured on held-out rows."""
        return json.loads(self.summary_json)

    def encode(self, x: UserInput, mask: UserInput = None) -> Codes:
        """Sparse codes of the preprocessed rows, also of (contexts, tokens, features)."""
        self._require_rows("codes")
        if isinstance(x, Tensor | ndarray) and self._holds_tokens(x.shape):
            return self._encode_tokens(x, mask)
        block = self.read(x)
        parts = (self.codebook.code(*chunk.preprocessed) for chunk in self.chunks(block, mask))
        return Codes.collect(parts, len(block.rows))

    def _holds_tokens(self, shape: tuple[int, ...]) -> bool:
        """A shape of (rows, 1, features) is that of plain rows, each in a shape of its own."""
        return shape[-1:] == self.schema.shape and math.prod(shape[1:-1]) > 1

    def _encode_tokens(self, x: Tensor | ndarray, mask: UserInput) -> Codes:
        """The codes of the rows along the last axis, with the leading axes of ``x``."""
        if mask is not None:
            observed = as_mask(mask)
            if observed.shape != x.shape:
                raise ValueError(
                    f"mask has shape {tuple(observed.shape)}, but x has {tuple(x.shape)}. To leave "
                    "out whole tokens, encode x[attention_mask == 1]"
                )
            mask = observed.flatten(0, -2)
        rows = x.reshape(-1, x.shape[-1])
        if getattr(self.codebook.coder, "takes_groups", False):
            codes = self._encode_groups(rows, mask, n_signals=x.shape[-2])
        else:
            codes = self.encode(rows, mask)
        shape = (*x.shape[:-1], codes.values.shape[1])
        return Codes(codes.indices.reshape(shape), codes.values.reshape(shape), codes.n_atoms)

    def _encode_groups(self, rows: UserInput, mask: UserInput, n_signals: int) -> Codes:
        """The codes of rows of which each ``n_signals`` consecutive ones share a support."""
        x, observed = stack([chunk.preprocessed for chunk in self.chunks(rows, mask)])
        return code_with(InGroups(self.codebook.coder, n_signals), x, self.codebook.atoms, observed)

    def decode(self, codes: Codes | Tensor | ndarray) -> ndarray:
        """The rows, in the input's units, that compact, dense or SciPy sparse codes stand for."""
        refuse_masked(codes, "codes")
        atoms = self.codebook.atoms
        width = codes.n_atoms if isinstance(codes, Codes) else np.shape(codes)[-1]
        if width != len(atoms):
            raise ValueError(f"the codes are for {width} atoms, but the model has {len(atoms)}")
        if isinstance(codes, Codes):
            if not atoms.is_complex():
                refuse_complex("a model of real atoms", codes.values)
            rows = codes.decode(atoms)
        elif is_sparse(codes):
            rows = as_tensor(codes @ atoms.numpy(), atoms.dtype)
        else:
            rows = as_tensor(codes, atoms.dtype).to(atoms.device) @ atoms
        if rows.ndim > 2:  # The steps take a matrix.
            raw = self.preprocessor.invert(rows.flatten(0, -2))
            return raw.unflatten(0, rows.shape[:-1]).numpy()
        return self.preprocessor.invert(rows).numpy()

    def predict(self, x: UserInput, mask: UserInput = None) -> ndarray:
        """A classifier's labels; or a detector's verdicts, -1 for an anomaly and 1 otherwise."""
        if self.head is None:
            self._refuse("predict")
        return self.head.predict(self, x, mask)

    def predict_proba(self, x: UserInput, mask: UserInput = None) -> ndarray:
        """Calibrated probabilities, in the order of ``classes``."""
        if not isinstance(self.head, ClassifyingHead):
            self._refuse("predict_proba")
        return self.head.predict_proba(self, x, mask)

    def anomaly_score(self, x: UserInput, mask: UserInput = None) -> ndarray:
        """Higher is more anomalous: a detector's score, or else the norm of each row's residual."""
        if isinstance(self.head, ScoringHead):
            return self.head.anomaly_score(self, x, mask)
        self._require_rows("residuals")
        norms = []
        for _, (rows, observed) in self.chunks(x, mask):
            codes = self.codebook.code(rows, observed)
            norms.append(codes.residual(rows, observed, self.codebook.atoms).norm(dim=1))
        return torch.cat(norms).numpy()

    def explain(self, x: UserInput, mask: UserInput = None) -> list[Explanation]:
        """For each row, the columns that decided its answer."""
        if not isinstance(self.head, ClassifyingHead | ExplainingScorer):
            self._refuse("explain")
        return self.head.explain(self, x, mask)

    def feature_shares(self, x: UserInput, mask: UserInput = None) -> ndarray:
        """Each raw column's share of each row's anomaly score; a row's shares sum to 1."""
        if not isinstance(self.head, ExplainingScorer):
            self._refuse("feature_shares")
        return self.head.feature_shares(self, x, mask)

    def intervals(self, x: UserInput) -> list[Interval]:
        """The anomalous intervals of a recording, worst first."""
        if not isinstance(self.head, WatchingHead):
            self._refuse("intervals")
        return self.head.intervals(self, x)

    def watch(self, state: Location | None = None) -> RecordingWatcher:
        """A watcher of the recording's later rows; ``state`` is a file that one saved."""
        if not isinstance(self.head, WatchingHead):
            self._refuse("watch")
        return self.head.watch(self, state)

    def events(self, x: UserInput) -> ndarray:
        """Where repeated patterns occur, as records of ``recording, start, atom, amplitude``.

        For images they are ``image, row, column, atom, amplitude``.
        """
        if not isinstance(self.head, EventHead):
            self._refuse("events")
        return self.head.events(x)

    def reconstruct(self, x: UserInput) -> ndarray | list[ndarray]:
        """A recording or an image as its baseline plus the events of repeated patterns."""
        if not isinstance(self.head, EventHead):
            self._refuse("reconstruct")
        return self.head.reconstruct(x)

    def evaluate(self, x: UserInput, y: UserInput = None, paired: UserInput = None) -> Json:
        """Scores on new rows with the labels ``y``, as ``cdl test`` prints them.

        With the rows' partners in ``paired``, they include how often the codes find those.
        """
        if paired is not None:
            block = self.read(x)
            return self.evaluate(block, y) | self._partner_scores(block, paired)
        if self.head is not None:
            return self.head.evaluate(self, x, y)
        parts = (chunk.preprocessed for chunk in self.chunks(x))
        return code_scores(self.codebook.atoms, self.codebook.coder, parts, y)

    def read(self, x: UserInput) -> Block:
        """The samples as raw rows, whose columns are matched to those of training."""
        if self.head is not None and not isinstance(x, Block):
            block = self.head.read(self, x)
            if block is not None:
                return block
        return super().read(x)

    def require(self, kind: type[HeadType]) -> HeadType:
        """The head, which must be of this class."""
        if not isinstance(self.head, kind):
            raise ValueError(f"this model was trained for '{self.task}', and is no {kind.__name__}")
        return self.head

    def _partner_scores(self, block: Block, paired: UserInput) -> Json:
        self._require_rows("codes")
        partners = read_partners(paired, block)
        warn(partners.notes)
        retrieval = Retrieval.of(paired_rows(Rows(block.rows), partners.rows).pairs())
        warn(retrieval.notes_on_chance())
        return {
            "pairs": len(retrieval.queries),
            "recall_at_10": float(retrieval.is_found_by_codes(self.encode).mean()),
            "recall_at_10_of_input": retrieval.recall_of_input(),
        }

    def _refuse(self, answer: str) -> NoReturn:
        if self.head is None:
            advice = "use encode for its codes, or train with labels and AtomAssignment"
        else:
            advice = "use " + " or ".join(self.head.answers)
        raise ValueError(f"this model, trained for '{self.task}', has no {answer}: {advice}")

    def _require_rows(self, answers: str) -> None:
        if isinstance(self.head, EventHead):
            self._refuse(f"{answers} of rows")
        if self.input_kind != "rows":
            raise ValueError(
                f"this model ({self.input_kind}) codes windows, and gives no {answers} of rows"
            )

    def _patterns(self) -> Tensor | None:
        return None if self.head is None else self.head.patterns()

    def _count_atoms(self) -> int:
        atoms = self._patterns() if self.dictionary is None else self.dictionary.weight
        return 0 if atoms is None else len(atoms)

    def _keeps_unseen_levels(self) -> bool:
        return self.head is not None and self.head.keeps_unseen_levels

    def _numbers_per_row(self, width: int) -> int:
        return max(width, self._count_atoms() // 4)

    def __repr__(self) -> str:
        return f"Model(task={self.task!r}, n_atoms={self._count_atoms()})"
