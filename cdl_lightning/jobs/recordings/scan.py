"""A recording as a detector sees it: each step's score, and a ranked list of intervals."""

from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from cdl_lightning.jobs.recordings.limits import RUNS, STATISTICS
from cdl_lightning.jobs.recordings.recording import Recording, moves_for
from cdl_lightning.jobs.recordings.scoring import CHANGES, Calibration, Steps, Tracer
from cdl_lightning.kernels.windows import LONGEST_HOLE, SCORE_LIMIT
from cdl_lightning.model.heads import Interval

# An interval's ends are cut back to where the score is this share of the highest near them.
_EDGE = 0.3
_CHUNK_VALUES = 2**16
FIRST_RUN = CHANGES.index(STATISTICS[RUNS])


class Finding(NamedTuple):
    """An interval by its places on the grid."""

    first: int
    last: int
    peak: int
    score: float
    channel: int
    change: str


def chunk_steps(head: Calibration) -> int:
    return max(_CHUNK_VALUES // head.windowing.channels.n_features, 4096, 4 * head.history)


class Scan:
    """``scores`` and ``causes`` have a value for each place; a cause of -1 was not judged."""

    COLUMNS = (*Interval._fields, "change", "peak")

    def __init__(self, recording: Recording, head: Calibration, atoms: Tensor) -> None:
        self.recording, self.head, self.windowing = recording, head, head.windowing
        self.scores = np.zeros(recording.length, np.float32)
        self.causes = np.full(recording.length, -1, np.int16)
        self._is_empty = np.zeros(recording.length, bool)
        self.n_judged = np.zeros(self.windowing.channels.n_features, int)
        tracer, size, self._done, read = self._tracer(atoms), chunk_steps(head), 0, 0
        for piece in chain(recording.pieces(), [None]):
            if piece is not None:
                tracer.extend(piece, recording.lengths(read, read := read + len(piece)))
            while tracer.n_waiting >= (1 if piece is None else size + self.windowing.longest):
                self._record(tracer, tracer.advance(min(size, tracer.n_waiting)))
        self._limits = tracer.limits
        if not self.n_judged.any():
            raise ValueError(f"{recording.name} has too few samples to judge")

    def _tracer(self, atoms: Tensor) -> Tracer:
        """A recording that begins where training ended goes on from there."""
        times, last, step = self.recording.times, self.head.last_time, self.windowing.step
        moves = 0 if times is None or last is None or not step else (times.min() - last) / step
        tracer = Tracer(self.head, atoms, continues=0 < moves <= LONGEST_HOLE)
        if 0 < moves <= LONGEST_HOLE and (hole := int(moves_for(moves)) - 1):
            tracer.extend(np.full((hole, tracer.grid.shape[1]), np.nan), np.ones(hole))
            tracer.advance(hole)
        return tracer

    def _record(self, tracer: Tracer, steps: Steps) -> None:
        total, own, changes = tracer.scores(steps)
        places = np.arange(len(total))
        channels = np.where(changes < 0, -1, own).argmax(0)
        change, first = changes[channels, places], self._done
        self._done += len(total)
        self.scores[first : self._done] = total
        self.causes[first : self._done] = np.where(change < 0, -1, channels * len(CHANGES) + change)
        self._is_empty[first : self._done] = (steps.statistics[-1] > 0).all(0)
        self.n_judged += ((changes >= 0) & (changes != len(CHANGES) - 1)).sum(1)
        # A run is flagged from its start, though only its length makes it unusual.
        is_run = change >= FIRST_RUN
        for end in np.flatnonzero(is_run & ~np.append(is_run[1:], False)).tolist():
            length = int(steps.statistics[RUNS + change[end] - FIRST_RUN, channels[end], end])
            stop = first + end + 1
            covered = self.recording.lengths(max(stop - length, 0), stop)[::-1].cumsum()
            run = slice(stop - 1 - int(covered.searchsorted(length).clip(max=stop - 1)), stop)
            self.causes[run][self.scores[run] < total[end]] = self.causes[stop - 1]
            np.maximum(self.scores[run], total[end], out=self.scores[run])

    def value_limits(self, channel: int) -> ndarray:
        return self._limits[:, STATISTICS.index("value"), channel] * (-1, 1)

    @cached_property
    def flagged(self) -> ndarray:
        return self.scores > np.float64(self.head.threshold)

    @cached_property
    def verdicts(self) -> ndarray:
        """-1 for an anomaly, 1 for a normal step, and 0 for one with no value to judge."""
        return np.where(self.flagged, -1, (self.causes >= 0) & ~self._is_empty).astype(np.int8)

    @property
    def notes(self) -> list[str]:
        """The reader's, and on the channels that missing samples left unjudged."""
        recording, name_of = self.recording, self.windowing.channels.name_of
        unjudged = recording.n_steps - self.n_judged
        notes = [
            f"{unjudged[c] / recording.n_steps:.0%} of the channel {name_of(c)!r} was not judged, "
            "as samples are missing there."
            for c in np.flatnonzero(20 * unjudged >= recording.n_steps).tolist()
        ]
        if n_rows := int((recording.of_rows(self.verdicts) == 0).sum()):
            notes.append(f"{n_rows:,} of the {recording.n_rows:,} rows could not be judged.")
        return [*recording.notes, *notes]

    @cached_property
    def findings(self) -> list[Finding]:
        """Worst first. Flagged steps that are less than half a window apart are one interval."""
        edges, runs = np.diff(self.flagged, prepend=False, append=False), list[list[int]]()
        for start, stop in np.flatnonzero(edges).reshape(-1, 2).tolist():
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
        channel, change = divmod(int(self.causes[peak]), len(CHANGES))
        return Finding(first, last, peak, float(scores.max()), channel, CHANGES[change])

    def _spill(self, scores: ndarray) -> int:
        """The first steps, which are flagged only since their windows reach a strong anomaly."""
        near = np.sinh(scores[: self.windowing.longest + 1].clip(0, 80 * SCORE_LIMIT) / SCORE_LIMIT)
        return int(np.argmax(near >= _EDGE * near.max()))

    def lines(self, top: int | None = None) -> list[tuple[Any, ...]]:
        """Each finding's ``COLUMNS``, in the recording's own time."""
        found, name_of = self.findings[:top], self.windowing.channels.name_of
        places = np.array([f[:3] for f in found], int).ravel()
        times = self.recording.times_at(places, earlier=np.arange(len(places)) % 3 == 0)
        return [
            (start, end, f.score, name_of(f.channel), f.change, peak)
            for f, start, end, peak in zip(found, times[::3], times[1::3], times[2::3], strict=True)
        ]
