"""A recording's flagged steps, as a ranked list of intervals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cdl_lightning.data.schema import View, Windowing
from cdl_lightning.data.series.recording import Recording
from cdl_lightning.model.heads.series import Trace

# An interval's ends are cut back to where the score is this share of its peak.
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
    cause: View


def find(trace: Trace, threshold: float, windowing: Windowing) -> list[Finding]:
    """Worst first. Flagged steps that are less than half a window apart are one interval."""
    flags = np.diff(trace.scores > threshold, prepend=False, append=False)
    runs, window = list[list[int]](), windowing.window
    for start, stop in np.flatnonzero(flags).reshape(-1, 2).tolist():
        between = trace.causes[runs[-1][1] : start] if runs else None
        if between is not None and len(between) <= window / 2 and (between >= 0).all():
            runs[-1][1] = stop
        else:
            runs.append([start, stop])
    findings = []
    for start, stop in runs:
        scores = trace.scores[start:stop]
        peak, strong = start + int(scores.argmax()), np.flatnonzero(scores >= _EDGE * scores.max())
        # Windows carry a strong anomaly's score beyond it, but by no more than the longest of them.
        first = start + min(int(strong[0]), 2 * window)
        last = max(start + int(strong[-1]), stop - 1 - 2 * window)
        cause = windowing.views[trace.causes[peak]]
        findings.append(Finding(first, last, peak, float(scores.max()), cause))
    return sorted(findings, key=lambda finding: -finding.score)


def in_own_time(
    findings: list[Finding], recording: Recording, windowing: Windowing
) -> list[Interval]:
    times = recording.times_at(np.array([(f.first, f.last) for f in findings], int).ravel())
    return [
        Interval(start, end, finding.score, windowing.channels.name_of(finding.cause.channel))
        for finding, start, end in zip(findings, times[::2], times[1::2], strict=True)
    ]
