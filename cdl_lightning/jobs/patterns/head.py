"""The answers of a model of repeated patterns."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.checks import warn
from cdl_lightning.jobs.patterns import inputs
from cdl_lightning.jobs.patterns.bursts import count_stretches
from cdl_lightning.jobs.patterns.coding import CodedSignal, Levels, Patterns
from cdl_lightning.jobs.patterns.faults import FAULTS
from cdl_lightning.jobs.patterns.update import in_input_units
from cdl_lightning.jobs.recordings.descriptors import Windowing
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.model.body import ModelBody, UserInput
from cdl_lightning.model.heads import EventHead
from cdl_lightning.model.tensor_file import Json
from cdl_lightning.reading import Layout


class CodedRecording(NamedTuple):
    recording: Recording
    signal: CodedSignal

    def notes(self) -> Iterator[str]:
        """Sentences for the user about what was assumed."""
        name = self.recording.name
        yield from self.recording.notes
        fault_steps = self.signal.fault_steps
        if len(fault_steps):
            (first_time,) = self.recording.written_times_at(fault_steps[:1])
            yield f"{name} has {len(fault_steps):,} step(s), from {first_time} on, with {FAULTS}."
        if self.signal.gain != 1:
            yield (
                f"{name} has about {self.signal.gain:.2g} times the scale of the training signal, "
                "so the threshold for its events is scaled alike. Check its gain and its units."
            )
        burst_steps = np.flatnonzero(self.signal.in_burst)
        if len(burst_steps):
            (first_time,) = self.recording.written_times_at(burst_steps[:1])
            yield (
                f"{name} has {count_stretches(self.signal.in_burst):,} loud stretch(es) that no "
                f"pattern explains, the first at {first_time}. Their {len(burst_steps):,} steps "
                "are taken as missing. If they have one shape, fit more atoms."
            )


class EventSummary(NamedTuple):
    """How well the events fit one recording or image."""

    n_events: int
    explained_share: float
    n_steps: int


def event_records(tables: Sequence[tuple[ndarray, ...]], names: str) -> ndarray:
    """One record array, from the columns of each recording or image."""
    columns = [np.concatenate(column) for column in zip(*tables, strict=True)]
    return np.rec.fromarrays(columns, formats=None, names=names)


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledPatternHead(EventHead):
    """What recordings and images share. All is in the units of channels divided by ``scale``."""

    atoms: Tensor
    scale: Tensor
    threshold: float
    typical_amplitude: float

    def shaped_atoms(self) -> Tensor:
        components, _ = in_input_units(self.atoms.numpy(), self.scale.numpy())
        return torch.from_numpy(components)

    def evaluate(self, model: ModelBody, x: UserInput, y: UserInput) -> Json:
        if y is not None:
            raise ValueError("patterns are scored without labels: leave them out")
        counts, shares, lengths = zip(*self._summaries(x), strict=True)
        share = np.dot(shares, lengths) / max(sum(lengths), 1)
        return {"events": sum(counts), "explained_share": float(share)}

    @abstractmethod
    def _summaries(self, x: UserInput) -> list[EventSummary]:
        """One for each recording or image in ``x``."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PatternHead(ScaledPatternHead):
    """``Patterns`` as a model file holds them, with the channels and the rate of training."""

    levels: tuple[float, float]
    drops_spikes: bool
    windowing: Windowing

    def __post_init__(self) -> None:
        if isinstance(self.windowing, dict):  # A model file holds it as plain values.
            object.__setattr__(self, "windowing", Windowing.from_plain(self.windowing))

    @classmethod
    def of(cls, patterns: Patterns, windowing: Windowing) -> Self:
        return cls(
            atoms=torch.tensor(patterns.atoms),
            scale=torch.tensor(patterns.scale),
            threshold=patterns.threshold,
            typical_amplitude=patterns.typical_amplitude,
            levels=patterns.levels,
            drops_spikes=patterns.drops_spikes,
            windowing=windowing,
        )

    @cached_property
    def learned(self) -> Patterns:
        return Patterns(
            atoms=self.atoms.contiguous().numpy(),
            scale=self.scale.numpy(),
            threshold=self.threshold,
            typical_amplitude=self.typical_amplitude,
            levels=Levels(*self.levels),
            drops_spikes=self.drops_spikes,
        )

    @property
    def atom_length(self) -> int:
        return self.atoms.shape[2]

    def events(self, x: UserInput) -> ndarray:
        tables = []
        for number, (recording, signal) in enumerate(self._code_and_warn(x)):
            events = signal.events
            numbers = np.full(len(events), number)
            starts = inputs.rows_at(recording, events.starts)
            tables.append((numbers, starts, events.atom_indices, events.amplitudes))
        return event_records(tables, names="recording,start,atom,amplitude")

    def reconstruct(self, x: UserInput) -> ndarray | list[ndarray]:
        fitted = []
        sources = [source for _, source in inputs.named_recordings(x)]
        for source, (recording, signal) in zip(sources, self._code_and_warn(x), strict=True):
            rows = recording.at_rows(signal.fitted)
            fitted.append(rows[:, 0] if np.ndim(source) == 1 else rows)  # type: ignore[arg-type]
        if inputs.is_list_of_recordings(x):
            return fitted
        return np.stack(fitted) if inputs.is_stack_of_recordings(x) else fitted[0]

    def _summaries(self, x: UserInput) -> list[EventSummary]:
        return [
            EventSummary(len(signal.events), signal.explained_share, len(signal.fitted))
            for _, signal in self._code_and_warn(x)
        ]

    def read_recording(
        self, source: UserInput, layout: Layout | None = None, name: str = "x"
    ) -> Recording:
        """One recording on its grid. It must have the channels and the rate of training."""
        return inputs.read_placed(source, name, self.atom_length, self.windowing, layout)

    def code(self, recording: Recording) -> CodedRecording:
        return CodedRecording(recording, self.learned.code(recording.whole_grid()))

    def _code_and_warn(self, x: UserInput) -> list[CodedRecording]:
        """Each recording is coded by itself, so its events do not depend on the others."""
        results = []
        for name, source in inputs.named_recordings(x):
            results.append(self.code(self.read_recording(source, name=name)))
            warn(results[-1].notes())
        return results
