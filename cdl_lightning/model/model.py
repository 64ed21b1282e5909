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
    """A trained model: everything that is needed to answer, with no Trainer.

    It comes from a module's ``model``, an estimator's ``model_``, ``cdl.load`` or ``of_layer``.
    Nothing changes it, and its atoms, layer, encoder and summary are handed out as copies. It
    computes in float64 on the CPU, so that a row's answer does not depend on its batch. A method
    that the model's task does not have raises a ValueError, which names those that it has.

    >>> import numpy as np
    >>> import cdl_lightning as cdl
    >>> layer = cdl.DictionaryLayer.from_atoms(np.eye(3), cdl.OMP(sparsity=1))
    >>> model = cdl.Model.of_layer(layer)
    >>> x = np.array([[0.0, 3.0, 4.0]])
    >>> model.decode(model.encode(x))
    array([[0., 0., 4.]])
    >>> model.decode(model.encode(x, mask=[[True, True, False]]))
    array([[0., 3., 0.]])
    >>> model.anomaly_score(x)
    array([3.])

    Args:
        schema: The shape of a sample, and the names and kinds of its columns.
        preprocessor: The fitted steps from raw rows to the rows that are coded.
        dictionary: The atoms and their coder. It is None if the head has prototypes or filters of
            its own.
        head: What turns rows into labels, scores or events. It is None if the model only codes.
        task: What it was trained for: "features", "reconstruct", "classify", "cluster", "detect" or
            "patterns".
        summary_json: ``summary`` as JSON text.
    """

    head: Head | None = None
    task: str = "features"
    summary_json: str = "{}"

    @classmethod
    def of_layer(cls, layer: DictionaryLayer, task: str = "features") -> Self:
        """A copy of the layer's atoms and coder, with no preprocessing.

        Args:
            layer: A ``DictionaryLayer``.
            task: What its atoms are for, "features" or "reconstruct".
        """
        width = layer.n_features
        schema = Schema((width,), is_complex=layer.weight.is_complex())
        return cls(schema, Preprocessor((), width), Dictionary.copy_of(layer), task=task)

    @property
    def atoms(self) -> Tensor:
        """The dictionary's atoms, or else the head's prototypes or filters, as unit rows.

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
        """What ``encode`` uses: the dictionary, or else the closest of the head's patterns.

        :meta private:
        """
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
        """What a sample is, which is "rows", "sequences", "recording" or "images"."""
        return "rows" if self.head is None else self.head.input_kind

    @property
    def summary(self) -> Json:
        """What the run chose, and what it measured on held-out rows."""
        return json.loads(self.summary_json)

    def encode(self, x: UserInput, mask: UserInput = None) -> Codes:
        """The compact ``Codes`` of the preprocessed rows.

        Args:
            x: Raw samples in the form of training: an array, a tensor or a frame. An array of
                (contexts, tokens, features) gives codes with the same leading axes.
            mask: True where an entry is observed, in the shape of ``x``. An entry that is False is
                missing, as one that is NaN is.
        """
        self._require_rows("codes")
        if isinstance(x, Tensor | ndarray) and self._holds_tokens(x.shape):
            return self._encode_tokens(x, mask)
        block = self.read(x)
        parts = (self.codebook.code(*chunk.preprocessed) for chunk in self.chunks(block, mask))
        return Codes.collect(parts, len(block.rows))

    def _holds_tokens(self, shape: tuple[int, ...]) -> bool:
        """Whether it is (contexts, ..., tokens, features). (rows, 1, features) is of plain rows."""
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
        """The rows that codes stand for, in the input's units.

        Preprocessing is undone, but a row that was scaled to unit length does not get its length
        back.

        Args:
            codes: Compact ``Codes``, or dense or SciPy sparse ones with a column for each atom.
        """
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
        """A classifier's labels, a clusterer's clusters, or a detector's verdicts.

        A verdict is -1 for an anomaly and 1 otherwise. It is 0 for a row of a recording that has no
        value to judge.

        Args:
            x: Raw samples in the form of training: an array, a tensor or a frame.
            mask: True where an entry is observed, in the shape of ``x``. An entry that is False is
                missing, as one that is NaN is. A recording takes only NaN.
        """
        if self.head is None:
            self._refuse("predict")
        return self.head.predict(self, x, mask)

    def predict_proba(self, x: UserInput, mask: UserInput = None) -> ndarray:
        """Calibrated probabilities, (samples, classes), in the order of ``classes``.

        Args:
            x: Raw samples in the form of training: an array, a tensor or a frame.
            mask: True where an entry is observed, in the shape of ``x``. An entry that is False is
                missing, as one that is NaN is.
        """
        if not isinstance(self.head, ClassifyingHead):
            self._refuse("predict_proba")
        return self.head.predict_proba(self, x, mask)

    def anomaly_score(self, x: UserInput, mask: UserInput = None) -> ndarray:
        """A score for each row. Higher is more anomalous.

        A detector gives its own score. Any other model of rows gives ``||x - z D||``, over the
        observed entries of the preprocessed row.

        Args:
            x: Raw samples in the form of training: an array, a tensor or a frame.
            mask: True where an entry is observed, in the shape of ``x``. An entry that is False is
                missing, as one that is NaN is. A recording takes only NaN.
        """
        if isinstance(self.head, ScoringHead):
            return self.head.anomaly_score(self, x, mask)
        self._require_rows("residuals")
        norms = []
        for _, (rows, observed) in self.chunks(x, mask):
            codes = self.codebook.code(rows, observed)
            norms.append(codes.residual(rows, observed, self.codebook.atoms).norm(dim=1))
        return torch.cat(norms).numpy()

    def explain(self, x: UserInput, mask: UserInput = None) -> list[Explanation]:
        """For each row, an ``Explanation``: the columns that decided its answer.

        A detector of rows has this, and so has a classifier or a clusterer of a table.

        Args:
            x: Raw samples in the form of training: an array, a tensor or a frame.
            mask: True where an entry is observed, in the shape of ``x``. An entry that is False is
                missing, as one that is NaN is.
        """
        if not isinstance(self.head, ClassifyingHead | ExplainingScorer):
            self._refuse("explain")
        return self.head.explain(self, x, mask)

    def feature_shares(self, x: UserInput, mask: UserInput = None) -> ndarray:
        """For a detector of rows: each raw column's share of each row's score, which sum to 1.

        Args:
            x: Raw samples in the form of training: an array, a tensor or a frame.
            mask: True where an entry is observed, in the shape of ``x``. An entry that is False is
                missing, as one that is NaN is.
        """
        if not isinstance(self.head, ExplainingScorer):
            self._refuse("feature_shares")
        return self.head.feature_shares(self, x, mask)

    def intervals(self, x: UserInput) -> list[Interval]:
        """For a detector of recordings: each anomalous ``Interval``, worst first.

        Args:
            x: A recording, as ``SeriesDetector`` takes it.
        """
        if not isinstance(self.head, WatchingHead):
            self._refuse("intervals")
        return self.head.intervals(self, x)

    def watch(self, state: Location | None = None) -> RecordingWatcher:
        """For a detector of recordings: a ``Watcher`` of the rows that follow.

        Args:
            state: A file that a watcher of this model saved. Without one, it begins where training
                ended.
        """
        if not isinstance(self.head, WatchingHead):
            self._refuse("watch")
        return self.head.watch(self, state)

    def events(self, x: UserInput) -> ndarray:
        """Where repeated patterns occur, as records of ``recording, start, atom, amplitude``.

        For images they are ``image, row, column, atom, amplitude``.

        Args:
            x: Recordings or images, as ``ConvDictionaryLearner`` takes them.
        """
        if not isinstance(self.head, EventHead):
            self._refuse("events")
        return self.head.events(x)

    def reconstruct(self, x: UserInput) -> ndarray | list[ndarray]:
        """A recording or an image as its baseline plus the events of repeated patterns.

        Args:
            x: Recordings or images, as ``ConvDictionaryLearner`` takes them.
        """
        if not isinstance(self.head, EventHead):
            self._refuse("reconstruct")
        return self.head.reconstruct(x)

    def evaluate(self, x: UserInput, y: UserInput = None, paired: UserInput = None) -> Json:
        """A dict of scores on new samples, as ``cdl test`` prints them.

        Args:
            x: Raw samples in the form of training: an array, a tensor or a frame.
            y: Their labels, which a classifier needs.
            paired: The rows' partners, in the same form and order. The scores then include
                ``recall_at_10``: how often a row's code has its partner's among the ten nearest.
        """
        if paired is not None:
            block = self.read(x)
            return self.evaluate(block, y) | self._partner_scores(block, paired)
        if self.head is not None:
            return self.head.evaluate(self, x, y)
        parts = (chunk.preprocessed for chunk in self.chunks(x))
        return code_scores(self.codebook.atoms, self.codebook.coder, parts, y)

    def read(self, x: UserInput) -> Block:
        """The samples as raw rows, whose columns are matched to those of training.

        :meta private:
        """
        if self.head is not None and not isinstance(x, Block):
            block = self.head.read(self, x)
            if block is not None:
                return block
        return super().read(x)

    def require(self, kind: type[HeadType]) -> HeadType:
        """The head, which must be of this class.

        :meta private:
        """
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
