"""Turning a watcher's flagged steps into alarms, each of which is raised once."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cdl_lightning.jobs.recordings.calibration import Calibration
from cdl_lightning.jobs.recordings.recording import WrittenTime
from cdl_lightning.jobs.recordings.scoring import CHANGES, Scores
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
# The times of so many of the latest steps are kept, to date an alarm's start.
_N_RECENT_TIMES = 64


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


@dataclass
class ChannelAlarm:
    """A channel's latest alarm, which may have ended."""

    last_flagged_step: int
    is_raised: bool
    """Whether it has been reported, by itself or through another channel's at the same step."""
    interval: Interval


class AlarmTracker:
    """Follows each channel's alarm, which ends after a quiet time with no flagged step.

    Attributes:
        latest: The latest alarm of each channel that has had one.
        last_raised_step: The step at which any alarm was last raised.
        recent_times: The times of the latest steps.
    """

    def __init__(self, calibration: Calibration) -> None:
        windowing = calibration.windowing
        self._threshold = calibration.threshold
        self._channels = windowing.channels
        self._quiet_steps = int(np.clip(windowing.window, _MIN_QUIET_STEPS, _MAX_QUIET_STEPS))
        self.latest: dict[int, ChannelAlarm] = {}
        self.last_raised_step = -calibration.n_history_steps  # Longer ago than any quiet time.
        self.recent_times: deque[WrittenTime] = deque(maxlen=_N_RECENT_TIMES)

    def ongoing(self, step: int) -> dict[int, Interval]:
        """The alarms that have not ended by this step, by their channel."""
        return {
            channel: alarm.interval
            for channel, alarm in self.latest.items()
            if self._is_within_quiet_time(alarm.last_flagged_step, step)
        }

    def update(
        self, first_step: int, scores: Scores, times: Sequence[WrittenTime]
    ) -> list[RaisedAlarm]:
        """Take in the scores and times of the steps from ``first_step`` on; return new alarms."""
        n_earlier = len(self.recent_times)
        timeline = [*self.recent_times, *times]
        self.recent_times.extend(times)

        raised_alarms = []
        for t in np.flatnonzero(scores.total > self._threshold).tolist():
            step = first_step + t
            score = float(np.float32(scores.total[t]))  # As precise as a scan's scores.
            for channel in self._channels_at_fault(scores, t):
                change = CHANGES[scores.changes[channel, t]]
                n_steps_before = _STEPS_BEFORE_FLAG.get(change, _DEFAULT_STEPS_BEFORE_FLAG)
                start = timeline[max(n_earlier + t - n_steps_before, 0)]
                flagged = Interval(start, times[t], score, self._channels.name_of(channel))
                alarm = self._begin_or_extend(channel, step, flagged)
                if not alarm.is_raised and not self._is_part_of_event(channel, change, step):
                    raised_alarms.append(RaisedAlarm(*alarm.interval, change))
                    self.last_raised_step = step
                if self.last_raised_step == step:  # Channels that fail together raise one alarm.
                    alarm.is_raised = True
        return raised_alarms

    def _channels_at_fault(self, scores: Scores, t: int) -> list[int]:
        """The channels that pass the threshold by themselves, worst first, or else the worst."""
        channel_scores = scores.of_channels[:, t]
        worst_first = np.argsort(-channel_scores, kind="stable")
        n_above = np.count_nonzero(channel_scores > self._threshold)
        return worst_first[: max(1, n_above)].tolist()

    def _begin_or_extend(self, channel: int, step: int, flagged: Interval) -> ChannelAlarm:
        """Extend the channel's ongoing alarm to a flagged step, or begin one that is not raised."""
        alarm = self.latest.get(channel)
        if alarm is not None and self._is_within_quiet_time(alarm.last_flagged_step, step):
            top_score = max(flagged.score, alarm.interval.score)
            alarm.interval = alarm.interval._replace(end=flagged.end, score=top_score)
            alarm.last_flagged_step = step
        else:
            alarm = ChannelAlarm(last_flagged_step=step, is_raised=False, interval=flagged)
            self.latest[channel] = alarm
        return alarm

    def _is_part_of_event(self, channel: int, change: str, step: int) -> bool:
        """Whether an alarm that was raised before accounts for this flagged step.

        It does so for one quiet time. A failed sensor also breaks its partners' relations, so it
        accounts for a broken relation for as long as it lasts.
        """
        if self._is_within_quiet_time(self.last_raised_step, step):
            return True
        if change != "relation":
            return False
        return any(
            alarm.is_raised and self._is_within_quiet_time(alarm.last_flagged_step, step)
            for other_channel, alarm in self.latest.items()
            if other_channel != channel
        )

    def _is_within_quiet_time(self, earlier_step: int, step: int) -> bool:
        return step - earlier_step <= self._quiet_steps
