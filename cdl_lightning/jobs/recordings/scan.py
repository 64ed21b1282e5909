"""A recording as a detector sees it: each step's score, and a ranked list of intervals."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.jobs.recordings.aspects import Windowing, WindowView
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.jobs.recordings.scoring import SOFT_LIMIT, WindowEnsemble
from cdl_lightning.model.model import Dictionary

# An interval's ends are cut back to where the score is this share of the highest near them.
_EDGE = 0.3


class Interval(NamedTuple):
    start: Any
    """The time of its first sample; without times, that sample's position."""
    end: Any
    """That of its last one."""
    score: float
    """Its highest anomaly score."""
    channel: str | int
    """The name or the number of the channel that adds most to that."""


@dataclass(frozen=True)
class Finding:
    """An interval by its places on the grid."""

    first: int
    last: int
    peak: int
    score: float
    cause: WindowView


class Scan:
    """``scores`` and ``causes`` are a ``Trace`` of the whole grid."""

    def __init__(
        self,
        recording: Recording,
        windowing: Windowing,
        dictionary: Dictionary,
        head: WindowEnsemble,
    ) -> None:
        self.recording, self.windowing, self.threshold = recording, windowing, head.threshold
        self.longest = max(view.span for view in windowing.views)
        if recording.n_steps < self.longest:
            raise ValueError(
                f"{recording.name} is too short: it has {recording.n_steps:,} steps, and the "
                f"model's longest window {self.longest:,}"
            )
        self.scores = np.empty(recording.length, np.float32)
        self.causes, done = np.empty(recording.length, np.int16), 0
        self.n_judged = np.zeros(windowing.channels.n_features, int)
        for trace in head.trace(dictionary, windowing.views, recording.pieces()):
            own = slice(done, done := done + len(trace.scores))
            self.scores[own], self.causes[own] = trace.scores, trace.causes
            self.n_judged += trace.judged.sum(0)
        if not self.n_judged.any():
            raise ValueError(
                f"{recording.name} has no unbroken stretch as long as a window: its samples are "
                "missing, or its gaps in time come too often"
            )

    @property
    def notes(self) -> list[str]:
        """On the channels that missing samples left largely unjudged."""
        shares = 1 - self.n_judged / self.recording.n_steps
        return [
            f"{shares[c]:.0%} of the channel {self.windowing.channels.name_of(c)!r} was not "
            "judged, as samples are missing there."
            for c in sorted({view.channel for view in self.windowing.views})
            if shares[c] >= 0.05
        ]

    @cached_property
    def findings(self) -> list[Finding]:
        """Worst first. Flagged steps that are less than half a window apart are one interval."""
        flags = np.diff(self.scores > np.float64(self.threshold), prepend=False, append=False)
        runs = list[list[int]]()
        for start, stop in np.flatnonzero(flags).reshape(-1, 2).tolist():
            near = runs and start - runs[-1][1] <= self.windowing.window / 2
            if near and (self.causes[runs[-1][1] : start] >= 0).all():
                runs[-1][1] = stop
            else:
                runs.append([start, stop])
        return sorted((self._finding(*run) for run in runs), key=lambda finding: -finding.score)

    def _finding(self, start: int, stop: int) -> Finding:
        scores = self.scores[start:stop]
        peak = start + int(scores.argmax())
        first, last = start + self._spill(scores), stop - 1 - self._spill(scores[::-1])
        cause = self.windowing.views[self.causes[peak]]
        return Finding(first, last, peak, float(scores.max()), cause)

    def _spill(self, scores: ndarray) -> int:
        """The first steps, which are flagged only since their windows reach a strong anomaly."""
        near = np.sinh(scores[: self.longest + 1].clip(0, 80 * SOFT_LIMIT) / SOFT_LIMIT)
        return int(np.argmax(near >= _EDGE * near.max()))

    def lines(self, top: int | None = None) -> list[tuple[Any, ...]]:
        """Each finding's ``COLUMNS``, in the recording's own time."""
        found, name_of = self.findings[:top], self.windowing.channels.name_of
        places = np.array([(f.first, f.last, f.peak) for f in found], int).ravel()
        times = self.recording.times_at(places)
        return [
            (start, end, f.score, name_of(f.cause.channel), f.cause.aspect, peak)
            for f, start, end, peak in zip(found, times[::3], times[1::3], times[2::3], strict=True)
        ]

    COLUMNS = (*Interval._fields, "change", "peak")
