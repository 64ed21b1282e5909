"""The kinds of head: they classify, score anomalies, watch a recording, or find its events.

A job subclasses one of them as a frozen dataclass. Its fields are plain values and tensors, which
a model file holds by name.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import date
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.files import Location
from cdl_lightning.base.tensors import has_nan
from cdl_lightning.data.caches import PicklesWithoutCaches
from cdl_lightning.data.schema import Block
from cdl_lightning.model.body import Chunk, ModelBody, UserInput
from cdl_lightning.model.reasons import Explanation, explain_by_occlusion
from cdl_lightning.model.scores import class_scores, cluster_scores, detection_scores
from cdl_lightning.model.tensor_file import Json
from cdl_lightning.reading import Layout


@dataclass(frozen=True, eq=False, kw_only=True)
class Head(PicklesWithoutCaches, ABC):
    """Turns preprocessed rows into one job's answers."""

    answers: ClassVar[tuple[str, ...]] = ("predict",)
    """The methods of ``Model`` that a message suggests, when a user calls one that it lacks."""
    input_kind: ClassVar[str] = "rows"
    keeps_unseen_levels: ClassVar[bool] = False
    """If not, a category's level that training did not have counts as missing."""

    @abstractmethod
    def predict(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        """One answer for each sample."""

    @abstractmethod
    def evaluate(self, model: ModelBody, x: UserInput, y: UserInput) -> Json:
        """The scores that ``cdl test`` prints. ``y`` may be None."""

    def read(self, model: ModelBody, x: UserInput) -> Block | None:
        """The samples in ``x``, for a head whose samples are not plain rows; else None."""
        return None

    def read_file(self, path: str, layout: Layout) -> Block | None:
        """The same for a file."""
        return None

    def patterns(self) -> Tensor | None:
        """The prototypes or filters that it holds in place of a dictionary, one in each row."""
        return None

    def atom_groups(self) -> Tensor | None:
        """For each of the model's atoms, its class or its member of an ensemble, if it has one."""
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassifyingHead(Head):
    """Gives probabilities of classes or clusters. A subclass defines ``class_logits``.

    With t the trust in a row, which falls as more of it is missing, the probabilities are

        softmax(t * log_softmax(class_logits / temperature + offsets) + (1 - t) * log_prior)
    """

    answers = ("predict", "predict_proba", "explain")

    classes: tuple[object, ...]
    are_clusters: bool = False
    """Whether the classes were found without labels, so that scoring must match them to some."""
    temperature: float = 0.2
    offsets: Tensor | None = None
    log_prior: Tensor | None = None
    trust: Tensor | None = None
    """Two rows, between which it interpolates: observed shares of a row, and the trust in each."""
    importance: Tensor | None = None
    """Each input column's part in the observed share, if they are not all alike."""

    @abstractmethod
    def class_logits(self, model: ModelBody, x: Tensor, mask: Tensor | None) -> Tensor:
        """(rows, classes) for preprocessed rows, before calibration."""

    def predict(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        return np.array(self.classes)[self.class_numbers(model, x, mask)]

    def class_numbers(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        """The position in ``classes`` of each sample's likeliest class."""
        parts = [self._posterior_logits(model, chunk).numpy() for chunk in model.chunks(x, mask)]
        return np.concatenate([logits.argmax(1) for logits in parts])

    def predict_proba(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        parts = [self._posterior_logits(model, chunk) for chunk in model.chunks(x, mask)]
        return torch.cat(parts).softmax(1).numpy()

    def evaluate(self, model: ModelBody, x: UserInput, y: UserInput) -> Json:
        if self.are_clusters:
            return cluster_scores(self.predict(model, x), y)
        return class_scores(self.predict_proba(model, x), self.classes, y)

    def explain(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> list[Explanation]:
        """For each row of a table, the columns that weighed most."""
        return explain_by_occlusion(model, x, mask, self._calibrated_logits)

    def observed_share(self, raw: Tensor) -> Tensor:
        """How much of each row is there, from 0 to 1."""
        is_observed = (~raw.isnan()).double()
        if self.importance is None:
            return is_observed.mean(1)
        return is_observed @ self.importance

    def _calibrated_logits(self, model: ModelBody, x: Tensor, mask: Tensor | None) -> Tensor:
        logits = self.class_logits(model, x, mask) / self.temperature
        return logits if self.offsets is None else logits + self.offsets

    def _posterior_logits(self, model: ModelBody, chunk: Chunk) -> Tensor:
        """The log probabilities, up to a constant in each row."""
        logits = self._calibrated_logits(model, *chunk.preprocessed)
        if self.trust is None or self.log_prior is None:
            return logits
        shares, trusts = self.trust.numpy()
        if trusts[-1] == 1 and not has_nan(chunk.raw):
            return logits
        trust = torch.from_numpy(np.interp(self.observed_share(chunk.raw), shares, trusts))
        return self.log_prior.lerp(logits.log_softmax(1), trust[:, None])


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoringHead(Head):
    """Gives anomaly scores, and flags those above a threshold. A subclass defines the score."""

    answers: ClassVar[tuple[str, ...]] = ("predict", "anomaly_score")

    threshold: float

    @abstractmethod
    def anomaly_score(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        """Higher is more anomalous."""

    def predict(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        """-1 for an anomaly, and 1 for a normal row."""
        return np.where(self.anomaly_score(model, x, mask) > self.threshold, -1, 1)

    def evaluate(self, model: ModelBody, x: UserInput, y: UserInput) -> Json:
        return detection_scores(self.anomaly_score(model, x), self.threshold, y)


@dataclass(frozen=True, eq=False, kw_only=True)
class ExplainingScorer(ScoringHead):
    """A scoring head that can say which of a row's columns are at fault."""

    answers = ("predict", "anomaly_score", "explain")

    @abstractmethod
    def feature_shares(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        """(rows, input columns): each column's share of the score."""

    @abstractmethod
    def explain(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> list[Explanation]:
        """For each row: the columns at fault, what they hold, and what was expected."""


class Interval(NamedTuple):
    """An unusual part of a recording."""

    start: float | str | date | np.datetime64
    """The time of its first sample; without times, that sample's position."""
    end: float | str | date | np.datetime64
    """The same of its last sample."""
    score: float
    """Its highest anomaly score."""
    channel: str | int
    """The name or the number of the channel that adds most to that score."""


class RecordingWatcher(Protocol):
    """Goes on with a recording as its rows arrive."""

    @property
    def ongoing(self) -> list[Interval]:
        """The alarms that have not ended."""

    def update(self, rows: UserInput) -> list[Interval]:
        """The alarms that these rows raise."""

    def accept(self, channel: str | int | None = None) -> list[Interval]:
        """Take the ongoing alarms as usual, or else the latest."""

    def save(self, path: Location) -> None:
        """Write the state from which ``Model.watch`` can go on."""


@dataclass(frozen=True, eq=False, kw_only=True)
class WatchingHead(ScoringHead):
    """Scores the steps of a recording, whole or as they arrive."""

    answers = ("predict", "anomaly_score", "intervals", "watch")
    input_kind = "recording"

    @abstractmethod
    def intervals(self, model: ModelBody, x: UserInput) -> list[Interval]:
        """The unusual intervals, worst first."""

    @abstractmethod
    def watch(self, model: ModelBody, state: Location | None = None) -> RecordingWatcher:
        """A watcher that begins where training ended, or at a saved ``state``."""


@dataclass(frozen=True, eq=False, kw_only=True)
class EventHead(Head):
    """Finds where its atoms occur in a signal."""

    answers = ("events", "reconstruct")
    input_kind = "recording"

    @abstractmethod
    def shaped_atoms(self) -> Tensor:
        """Unit atoms in the input's units, each with the axes of a signal."""

    @abstractmethod
    def events(self, x: UserInput) -> ndarray:
        """A record for each occurrence of an atom."""

    @abstractmethod
    def reconstruct(self, x: UserInput) -> ndarray | list[ndarray]:
        """The signal as the events explain it."""

    def predict(self, model: ModelBody, x: UserInput, mask: UserInput = None) -> ndarray:
        """The events."""
        if mask is not None:
            raise ValueError("patterns take no mask: set the missing samples to NaN")
        return self.events(x)

    def patterns(self) -> Tensor:
        return self.shaped_atoms().flatten(1)
