"""A whole recording as a detector sees it: each step's score, and a ranked list of intervals."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from cdl_lightning.jobs.recordings.calibration import Calibration
from cdl_lightning.jobs.recordings.grid import steps_to_advance
from cdl_lightning.jobs.recordings.limits import LOWER, UPPER
from cdl_lightning.jobs.recordings.recording import Recording, WrittenTime
from cdl_lightning.jobs.recordings.scoring import (
    CHANGES,
    NOT_JUDGED,
    StepScorer,
    statistic_behind,
    steps_per_chunk,
)
from cdl_lightning.jobs.recordings.statistics import GAP, SEASON, VALUE
from cdl_lightning.kernels.window_scores import SCORE_LIMIT
from cdl_lightning.kernels.windows import LONGEST_HOLE
from cdl_lightning.model.heads import Interval

# The verdicts on a step.
ANOMALY = -1
UNJUDGED = 0
NORMAL = 1

# The changes from this one on are the lengths of runs.
_FIRST_RUN_CHANGE = CHANGES.index("frozen")
_GAP_CHANGE = CHANGES.index("gap")
# An interval's ends are cut back to where the score has this share of the highest near them.
_EDGE_SHARE = 0.3
# A seasonal error under this share of its limit is no sign of anything.
_MAX_USUAL_SEASONAL_ERROR = 0.6
# These changes are measured on the flagged step itself, and not on a window that only reaches it.
_SHARP_CHANGES = [CHANGES.index(name) for name in ("value", "relation", "frozen", "idle", "gap")]
# The sinh of more than about this overflows in single precision.
_MAX_SINH_ARGUMENT = 80
# A note names a channel if at least one in so many of its steps was not judged.
_STEPS_PER_NOTED_UNJUDGED_STEP = 20


class GridInterval(NamedTuple):
    """An unusual interval, by its steps on the grid."""

    first: int
    last: int
    peak: int
    score: float
    channel: int
    change: str


class TimedInterval(NamedTuple):
    """The same in the recording's own times and names. ``cdl predict`` prints these columns."""

    start: WrittenTime
    end: WrittenTime
    score: float
    channel: str | int
    change: str
    peak: WrittenTime

    @property
    def interval(self) -> Interval:
        return Interval(self.start, self.end, self.score, self.channel)


class Scan:
    """Scores every step of a recording, which it reads a piece at a time.

    Args:
        recording: It must have been placed on its grid.
        calibration: What the detector has learned.
        atoms: Its atoms.

    Attributes:
        scores: Each step's score.
        causes: For each step, channel * len(CHANGES) + change for what adds most to its score,
            or ``NOT_JUDGED``.
    """

    def __init__(self, recording: Recording, calibration: Calibration, atoms: Tensor) -> None:
        self.recording = recording
        self.calibration = calibration
        self.windowing = calibration.windowing
        self.scores = np.zeros(recording.grid_length, np.float32)
        self.causes = np.full(recording.grid_length, NOT_JUDGED, np.int16)
        self._has_no_sample = np.zeros(recording.grid_length, bool)
        self._seasonal_errors = np.full(recording.grid_length, np.nan, np.float32)
        self._n_judged_by_channel = np.zeros(self.windowing.n_channels, int)
        self._n_scored = 0

        scorer = self._start_scorer(atoms)
        self._score_all(scorer)
        self._limits = scorer.limits
        if not self._n_judged_by_channel.any():
            raise ValueError(f"{recording.name} has too few samples to judge")

    def _start_scorer(self, atoms: Tensor) -> StepScorer:
        """A recording that begins within a hole of the end of training goes on from there."""
        elapsed = self._time_steps_since_training()
        if elapsed is None or not 0 < elapsed <= LONGEST_HOLE:
            return StepScorer(self.calibration, atoms)

        scorer = StepScorer(self.calibration, atoms, continues_training=True)
        hole_length = int(steps_to_advance(np.array(elapsed))) - 1
        if hole_length:
            hole = np.full((hole_length, self.windowing.n_channels), np.nan)
            scorer.append(hole, durations=np.ones(hole_length))
            scorer.measure_next(hole_length)
        return scorer

    def _time_steps_since_training(self) -> float | None:
        """From the last training row to this recording's first, if both have times."""
        times = self.recording.times
        last_time = self.calibration.last_time
        if times is None or last_time is None or not self.windowing.time_step:
            return None
        return (times.min() - last_time) / self.windowing.time_step

    def _score_all(self, scorer: StepScorer) -> None:
        chunk_length = steps_per_chunk(self.calibration)
        start = 0
        for piece in self.recording.grid_pieces():
            stop = start + len(piece)
            scorer.append(piece, self.recording.durations(start, stop))
            start = stop
            # A chunk waits until the windows that reach ahead from it are complete.
            while scorer.n_queued >= chunk_length + self.windowing.longest_span:
                self._score_chunk(scorer, chunk_length)
        while scorer.n_queued:
            self._score_chunk(scorer, min(chunk_length, scorer.n_queued))

    def _score_chunk(self, scorer: StepScorer, n_steps: int) -> None:
        """Score the next steps, and keep for each the channel and the change that add most."""
        measurements = scorer.measure_next(n_steps)
        scores = scorer.score(measurements)
        is_judged = scores.changes != NOT_JUDGED
        channels = np.where(is_judged, scores.of_channels, -1).argmax(0)
        changes = scores.changes[channels, np.arange(n_steps)]

        chunk = slice(self._n_scored, self._n_scored + n_steps)
        self._n_scored = chunk.stop
        self.scores[chunk] = scores.total
        causes = channels * len(CHANGES) + changes
        self.causes[chunk] = np.where(changes == NOT_JUDGED, NOT_JUDGED, causes)
        self._has_no_sample[chunk] = (measurements.statistics[GAP] > 0).all(0)
        if scorer.limits is not None:
            errors = measurements.statistics[SEASON, channels, np.arange(n_steps)]
            limits = scorer.limits.bounds[:, SEASON].mean(0)
            self._seasonal_errors[chunk] = np.abs(errors) / limits[channels]
        self._n_judged_by_channel += (is_judged & (scores.changes != _GAP_CHANGE)).sum(1)

        is_long_run = changes >= _FIRST_RUN_CHANGE
        next_is_long_run = np.append(is_long_run[1:], False)
        for t in np.flatnonzero(is_long_run & ~next_is_long_run).tolist():
            run_length = int(measurements.statistics[statistic_behind(changes[t]), channels[t], t])
            self._flag_whole_run(chunk.start + t, run_length, scores.total[t])

    def _flag_whole_run(self, last_step: int, run_length: int, score: np.float64) -> None:
        """Give a run's score to all its steps, although it became unusual only by lasting.

        ``run_length`` is in time steps, so a run across a gap has fewer steps on the grid.
        """
        stop = last_step + 1
        durations = self.recording.durations(max(stop - run_length, 0), stop)
        n_earlier_steps = int(durations[::-1].cumsum().searchsorted(run_length))
        run = slice(max(last_step - n_earlier_steps, 0), stop)
        is_lower = self.scores[run] < score
        self.causes[run][is_lower] = self.causes[last_step]
        np.maximum(self.scores[run], score, out=self.scores[run])

    @cached_property
    def is_flagged(self) -> ndarray:
        # A plain float would be rounded to the scores' single precision.
        return self.scores > np.float64(self.calibration.threshold)

    @cached_property
    def verdicts(self) -> ndarray:
        """Each step's ``ANOMALY`` or ``NORMAL``, or ``UNJUDGED`` if it has no value to judge."""
        verdicts = np.full(len(self.scores), NORMAL, np.int8)
        verdicts[(self.causes == NOT_JUDGED) | self._has_no_sample] = UNJUDGED
        verdicts[self.is_flagged] = ANOMALY
        return verdicts

    def channels_at(self, steps: ndarray | slice) -> ndarray:
        """The channel that adds most to the score of each of these steps."""
        return self.causes[steps] // len(CHANGES)

    def value_limits(self, channel: int) -> list[float]:
        """The channel's lowest and highest usual value, if the model has limits."""
        if self._limits is None:
            return []
        bounds = self._limits.bounds[:, VALUE, channel]
        return [-bounds[LOWER], bounds[UPPER]]

    @property
    def notes(self) -> list[str]:
        """What the reader assumed, and which channels and how many rows were not judged."""
        recording = self.recording
        notes = list(recording.notes)
        n_steps = recording.n_sampled_steps
        for channel, n_judged in enumerate(self._n_judged_by_channel.tolist()):
            n_unjudged = n_steps - n_judged
            if _STEPS_PER_NOTED_UNJUDGED_STEP * n_unjudged >= n_steps:
                name = self.windowing.channels.name_of(channel)
                notes.append(
                    f"{n_unjudged / n_steps:.0%} of the channel {name!r} was not judged, "
                    "as samples are missing there."
                )
        n_unjudged_rows = int((recording.at_rows(self.verdicts) == UNJUDGED).sum())
        if n_unjudged_rows:
            notes.append(
                f"{n_unjudged_rows:,} of the {recording.n_rows:,} rows could not be judged."
            )
        return notes

    @cached_property
    def intervals(self) -> list[GridInterval]:
        """The unusual intervals, worst first."""
        intervals = [self._interval_of(steps) for steps in self._flagged_ranges()]
        return sorted(intervals, key=lambda interval: -interval.score)

    def _flagged_ranges(self) -> list[range]:
        """The runs of flagged steps. Two are joined across up to half a window of judged steps."""
        edges = np.flatnonzero(np.diff(self.is_flagged, prepend=False, append=False))
        ranges: list[range] = []
        for start, stop in edges.reshape(-1, 2).tolist():
            if ranges and self._can_join(ranges[-1].stop, start):
                start = ranges.pop().start
            ranges.append(range(start, stop))
        return ranges

    def _can_join(self, previous_stop: int, next_start: int) -> bool:
        if next_start - previous_stop > self.windowing.window / 2:
            return False
        return bool((self.causes[previous_stop:next_start] != NOT_JUDGED).all())

    def _interval_of(self, steps: range) -> GridInterval:
        """Trim the ends of these flagged steps, and name the cause at their peak."""
        steps = self._off_season_part(steps)
        scores = self.scores[steps.start : steps.stop]
        peak = steps.start + int(scores.argmax())
        channel, change = divmod(int(self.causes[peak]), len(CHANGES))
        return GridInterval(
            first=steps[0] + self._n_leading_weak_steps(scores),
            last=steps[-1] - self._n_leading_weak_steps(scores[::-1]),
            peak=peak,
            score=float(scores.max()),
            channel=channel,
            change=CHANGES[change],
        )

    def _off_season_part(self, steps: range) -> range:
        """Where the steps differ from earlier seasons, if they clearly do anywhere; else all.

        A window as long as a week cannot tell which of its days was odd, but the season can. The
        errors are in multiples of their limit, and NaN where they could not be measured.
        """
        errors = self._seasonal_errors[steps.start : steps.stop]
        largest_error = np.fmax.reduce(errors)
        if not largest_error > 1:
            return steps
        changes = self.causes[steps.start : steps.stop] % len(CHANGES)
        is_in_season = errors < max(_EDGE_SHARE * largest_error, _MAX_USUAL_SEASONAL_ERROR)
        odd_steps = np.flatnonzero(~is_in_season | np.isin(changes, _SHARP_CHANGES))
        margins = np.array([odd_steps[0], len(steps) - 1 - odd_steps[-1]])
        # A margin that no window can span is a change that lasted, and so resembles a season ago.
        n_before, n_after = np.where(margins <= self.windowing.longest_span, margins, 0)
        return steps[n_before : len(steps) - n_after]

    def _n_leading_weak_steps(self, scores: ndarray) -> int:
        """Count the first steps, which are flagged only as their windows reach a strong anomaly."""
        within_reach = scores[: self.windowing.longest_span + 1]
        # The sinh undoes the scores' soft clipping.
        strengths = np.sinh(within_reach.clip(0, _MAX_SINH_ARGUMENT * SCORE_LIMIT) / SCORE_LIMIT)
        return int(np.argmax(strengths >= _EDGE_SHARE * strengths.max()))

    def timed_intervals(self, top: int | None = None) -> list[TimedInterval]:
        """The ``top`` worst intervals, or all. One that begins in a gap starts a row earlier."""
        intervals = self.intervals[:top]
        steps = [(interval.first, interval.last, interval.peak) for interval in intervals]
        is_first = np.tile([True, False, False], len(intervals))
        times = self.recording.written_times_at(np.array(steps, int).ravel(), round_down=is_first)

        timed_intervals = []
        for number, interval in enumerate(intervals):
            start, end, peak = times[3 * number : 3 * number + 3]
            name = self.windowing.channels.name_of(interval.channel)
            timed_intervals.append(
                TimedInterval(start, end, interval.score, name, interval.change, peak)
            )
        return timed_intervals
