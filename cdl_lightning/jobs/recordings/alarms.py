"""Turning a watcher's flagged steps into alarms: one for each event, and another if it worsens.

Steps are compared by their *position*, which is their time in time steps, or without times their
row's number. So a row that comes late or again falls into the alarm that its time belongs to.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.jobs.recordings.calibration import Calibration
from cdl_lightning.jobs.recordings.recording import WrittenTime
from cdl_lightning.jobs.recordings.statistics import RUNS, STATISTICS
from cdl_lightning.kernels.windows import FINE
from cdl_lightning.model.heads import Interval

# The quiet time is one window, but within these numbers of steps.
_MIN_QUIET_STEPS = 32
_MAX_QUIET_STEPS = 100
# An alarm is taken to start so many steps before its first flagged one, by the kind of change.
_STEPS_BEFORE_FLAG = {
    "value": 0,
    "jump": 3,
    "season": 3,
    "relation": 7,
    "gap": 9,
    "frozen": 31,
    "idle": 31,
}
_DEFAULT_STEPS_BEFORE_FLAG = FINE
N_RECENT_TIMES = 64
"""The times of so many of the latest steps are needed to date an alarm's start."""

# An event is worse if its value is this many times as far out as was reported, on that side,
_WORSE_FACTOR = 2
# and at least so many of the channel's ranges.
_MIN_WORSE_EXCESS = 0.5
# A value that grows by this factor at least once in so many steps is still the same onset.
_ONSET_GROWTH = 1.1
_ONSET_STEPS = 4
# A value has come back once it has not been flagged for more than so many steps.
_RECOVERY_STEPS = 16
_RUN_CHANGES = STATISTICS[RUNS]
# So many past alarms are kept beside the ongoing ones, to recognise rows that belong to them.
_N_PAST_ALARMS = 64


class RaisedAlarm(NamedTuple):
    """An alarm as it is first reported. ``cdl predict --state`` prints these columns."""

    start: WrittenTime
    end: WrittenTime
    score: float
    channel: str | int
    change: str

    @property
    def interval(self) -> Interval:
        return Interval(self.start, self.end, self.score, self.channel)


class Flag(NamedTuple):
    """One channel's flagged step."""

    channel: int
    position: float
    step: int
    """Its number among all steps that the watcher has judged."""
    score: float
    change: str
    excess: float
    """By how many ranges its value is above the usual ones, or below them if negative."""
    times: Sequence[WrittenTime]
    """The times of the steps that lead up to it, and last its own."""

    @property
    def side(self) -> int:
        """1 if its value is above the usual ones, and otherwise 0."""
        return int(self.excess > 0)

    @property
    def start(self) -> WrittenTime:
        """An estimate of when the change began."""
        n_steps_before = _STEPS_BEFORE_FLAG.get(self.change, _DEFAULT_STEPS_BEFORE_FLAG)
        return self.times[max(len(self.times) - 1 - n_steps_before, 0)]


@dataclass
class Alarm:
    """One channel's event, which may have ended."""

    channel: int
    interval: Interval
    first_position: float
    last_position: float
    first_step: int
    is_raised: bool = False
    """Whether it has been reported, by itself or through another channel's at the same step."""
    is_accepted: bool = False
    last_change: str = ""
    """The kind of change of its latest flag."""
    last_value_position: float = -np.inf
    """Where its value was last flagged."""
    onset_position: float = -np.inf
    """Where it was last raised, or its value last grew as part of that onset."""
    reported_excesses: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """By ``Flag.side``: how far below and how far above the usual values its onsets went."""

    def takes(self, flag: Flag) -> bool:
        """Whether a flag near it is its own. Once accepted, only a run that goes on still is."""
        if flag.channel != self.channel:
            return False
        if not self.is_accepted or flag.position <= self.last_position:
            return True
        follows_at_once = flag.position - self.last_position < _ONSET_STEPS
        return follows_at_once and flag.change == self.last_change and flag.change in _RUN_CHANGES

    def extend(self, flag: Flag) -> None:
        """Widen the alarm to cover the flag, which may be late and so lie before its end."""
        self.interval = self.interval._replace(score=max(flag.score, self.interval.score))
        if flag.position >= self.last_position:
            self.last_position = flag.position
            self.last_change = flag.change
            self.interval = self.interval._replace(end=flag.times[-1])
        self.first_position = min(self.first_position, flag.position)

    def follow_value(self, flag: Flag) -> bool:
        """Take note of the flag's value, and return whether the event has become worse.

        It has if, after the onset, the value is much further out than was reported, or fails again
        when it had come back.
        """
        size = abs(flag.excess)
        if not size:
            return False
        had_recovered = flag.position - self.last_value_position > _RECOVERY_STEPS
        self.last_value_position = max(self.last_value_position, flag.position)
        reported = self.reported_excesses[flag.side]
        if abs(flag.position - self.onset_position) < _ONSET_STEPS:
            if size > _ONSET_GROWTH * reported:
                self.begin_onset(flag)
            return False
        if size <= _MIN_WORSE_EXCESS:
            if not reported:  # An oscillation swings out to its other side.
                self.reported_excesses[flag.side] = max(size, *self.reported_excesses)
            return False
        return had_recovered or size > _WORSE_FACTOR * reported

    def begin_onset(self, flag: Flag) -> None:
        """Count the flag's value as reported, and the next few steps as part of its onset."""
        self.onset_position = flag.position
        if flag.excess:
            self.last_value_position = max(self.last_value_position, flag.position)
        self.reported_excesses[flag.side] = abs(flag.excess)


class AlarmTracker:
    """Follows each channel's alarm, which ends after a quiet time with no flagged step.

    Attributes:
        alarms: The ongoing and some past alarms, in the order in which they were last flagged.
        last_raised_position: Where any alarm was last raised.
    """

    def __init__(self, calibration: Calibration) -> None:
        windowing = calibration.windowing
        self._channels = windowing.channels
        self._quiet_steps = int(np.clip(windowing.window, _MIN_QUIET_STEPS, _MAX_QUIET_STEPS))
        self.alarms: list[Alarm] = []
        self.last_raised_position = -np.inf

    def ongoing(self, position: float) -> list[Alarm]:
        """The alarms that have neither ended by this position nor been accepted, by channel."""
        alarms = [alarm for alarm in self._reaching(position + 1) if not alarm.is_accepted]
        return sorted(alarms, key=lambda alarm: alarm.channel)

    def take(self, flag: Flag) -> RaisedAlarm | None:
        """Add a flag to its alarm, and return what it raises. Of one step, give the worst first."""
        alarm = self._alarm_of(flag)
        alarm.extend(flag)
        steps_since_raise = abs(flag.position - self.last_raised_position)
        # A failed value is another channel's event only if they began together.
        waiting_steps = _ONSET_STEPS if abs(flag.excess) > _MIN_WORSE_EXCESS else self._quiet_steps
        if alarm.is_raised:
            if not alarm.follow_value(flag):
                return None
            start = flag.times[-1]
        elif steps_since_raise > waiting_steps or steps_since_raise == 0:
            start = alarm.interval.start
        else:  # So far it is part of the event that another channel has just raised.
            return None

        alarm.is_raised = True
        alarm.is_accepted = False
        alarm.begin_onset(flag)
        if steps_since_raise == 0:  # Channels that fail together raise one alarm.
            return None
        self.last_raised_position = flag.position
        return RaisedAlarm(start, flag.times[-1], flag.score, alarm.interval.channel, flag.change)

    def _alarm_of(self, flag: Flag) -> Alarm:
        """The channel's alarm within whose quiet time the flag lies, or else a new one."""
        for alarm in self._reaching(flag.position):
            if alarm.takes(flag):
                self.alarms.remove(alarm)
                break
        else:
            name = self._channels.name_of(flag.channel)
            alarm = Alarm(
                channel=flag.channel,
                interval=Interval(flag.start, flag.times[-1], flag.score, name),
                first_position=flag.position,
                last_position=flag.position,
                first_step=flag.step,
            )
        self.alarms.append(alarm)
        del self.alarms[: -(_N_PAST_ALARMS + self._channels.n_features)]
        return alarm

    def _reaching(self, position: float) -> Iterator[Alarm]:
        """The alarms that are at most a quiet time from this position, the latest first."""
        for alarm in reversed(self.alarms):
            distance = max(alarm.first_position - position, position - alarm.last_position)
            if distance <= self._quiet_steps:
                yield alarm


def flagged_channels(scores: ndarray, threshold: float) -> list[int]:
    """The channels whose scores at one step pass the threshold, the worst first."""
    worst_first = np.argsort(-scores, kind="stable")
    return worst_first[: np.count_nonzero(scores > threshold)].tolist()
