"""What a watcher takes as usual: the training's intervals, and prototypes that it adds to them."""

import copy
import math
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from cdl_lightning.jobs.recordings.calibration import Calibration
from cdl_lightning.jobs.recordings.limits import LOWER, UPPER, BlockMaxima, Limits
from cdl_lightning.jobs.recordings.statistics import (
    JUMP,
    LEVEL,
    RECENT,
    RELATION,
    RELATION_SPAN,
    RUNS,
    SEASON,
    STATISTICS,
    VALUE,
    WINDOWS,
)
from cdl_lightning.kernels import growing as kernels

# The most prototypes of one statistic of one channel, which bounds the size of a watcher's state.
_N_SLOTS = 48
# Unless training was clean, this share of its blocks may hold anomalies: 1 of the 32.
_ANOMALOUS_BLOCK_SHARE = 0.04
# A wild value may be in more, so an interval ends within so many ranges of most blocks' extremes.
_MOST_BLOCKS = 0.75
_MAX_RANGES_BEYOND_MOST = 2
# The radius is the sum of these shares of the channel's range and of its spread, and its slack.
_RADIUS_PER_RANGE = 0.1
_RADIUS_PER_SPREAD = 0.25
# In a steady channel, a number is a failure if it is so many ranges from all that is usual, or
# further than the range of the channel's jumps,
_FAILURE_DISTANCE = 0.5
# or if it has crept so many ranges beyond the trained and the accepted numbers.
_FAILURE_EXCESS = 1.5
# The windows' score, or the length of a run, is a failure at this multiple of its limit.
_FAILURE_SIZE = 3
# The radius of such a size is this share of its limit, since it varies more than a value does.
_RADIUS_PER_SIZE = 0.7
# A steady channel's extremes are at most this multiple of those of Gaussian noise.
_MAX_STEADY_TAIL = 1.2
# A failure becomes usual once it has lasted so many windows, and at least so many steps.
_LASTING_WINDOWS = 4
_MIN_LASTING_STEPS = 256
# A value beyond the trained ones is a spike if it is so many ranges from the level around it.
_SPIKE_HEIGHT = 1
# In radii, this is just enough to be flagged.
_JUST_NOVEL = 1.01

_ALL_STATISTICS = range(len(STATISTICS))
# These are judged first, since they show the disturbances whose echoes the others have.
_DIRECT_STATISTICS = (*_ALL_STATISTICS[RECENT], *_ALL_STATISTICS[RUNS])


class Novelty(NamedTuple):
    """A watcher's verdicts on consecutive steps."""

    in_radii: ndarray
    """(statistics, channels, steps): the distance from all that is usual if over 1, or else 0."""
    excesses: ndarray
    """(channels, steps): by how many ranges a flagged value is above all usual ones, or below."""


class GrowingDictionary:
    """Judges each statistic of each channel by the nearest of its prototypes.

    ``kernels/growing.py`` has the method. All but the ``rules`` is state.

    Attributes:
        rules: (statistics, channels) of ``kernels.RULE``.
        streams: (statistics, channels) of ``kernels.STREAM``.
        prototypes: (statistics, channels, slots) of ``kernels.PROTOTYPE``.
        last_disturbed: For each channel, the last step that leaves an echo.
        n_steps: The number of steps that it has judged.
    """

    def __init__(self, calibration: Calibration) -> None:
        self.rules = _rules_of(calibration)
        self.streams = np.zeros(self.rules.shape, kernels.STREAM)
        self.streams["lowest_accepted"] = self.rules["low"]
        self.streams["highest_accepted"] = self.rules["high"]
        self.streams["last_failed"] = -np.inf
        self.prototypes = np.zeros((*self.rules.shape, _N_SLOTS), kernels.PROTOTYPE)
        self.prototypes["last_step"] = -np.inf
        self.last_disturbed = np.full(calibration.windowing.n_channels, -np.inf)
        self.n_steps = 0
        self._echo_steps = calibration.n_history_steps
        if calibration.block_maxima is not None:
            self.learn_extremes(calibration.block_maxima.numpy())

    def learn_extremes(self, block_maxima: ndarray) -> None:
        """Take in the extremes of past blocks, from the mildest on, as if they had just occurred.

        Args:
            block_maxima: The ``values`` of a ``BlockMaxima``.
        """
        mildest_first = np.sort(block_maxima, axis=0)
        extremes = np.concatenate([-mildest_first[:, LOWER], mildest_first[:, UPPER]])
        statistics = np.where(np.isfinite(extremes), extremes, np.nan).transpose(1, 2, 0)
        first_step = self.n_steps - len(extremes)
        out = _blank_verdicts(statistics.shape)
        for statistic in (*_ALL_STATISTICS[RECENT], SEASON, RELATION):
            self._judge(statistic, statistics[statistic], first_step, out)
        self.streams["last_failed"] = -np.inf

    def judge(self, statistics: ndarray) -> Novelty:
        """Judge and learn from the next steps' (statistics, channels, steps).

        A wrong value disturbs the windows, the seasons and the relations that reach it. Such an
        echo is not flagged, so that an alarm ends when its cause does.
        """
        out = _blank_verdicts(statistics.shape)
        for statistic in _DIRECT_STATISTICS:
            self._judge(statistic, statistics[statistic], self.n_steps, out)

        is_flagged = (out.novelty[VALUE] > 0) | out.novelty[RUNS].any(0)
        has_jumped = np.abs(out.distances[JUMP]) > _FAILURE_DISTANCE
        is_disturbed = is_flagged | has_jumped | self._is_spike(statistics)
        is_disturbed |= self._flag_continuing_runs(statistics[RUNS], is_disturbed, out)
        steps_since = self._steps_since(is_disturbed)
        for statistic in (WINDOWS, SEASON):
            values = np.where(steps_since > self._echo_steps, statistics[statistic], np.nan)
            self._judge(statistic, values, self.n_steps, out)
        # A relation is judged in an echo too, so that it becomes usual together with its cause.
        self._judge(RELATION, statistics[RELATION], self.n_steps, out)
        out.novelty[RELATION][:, (steps_since <= RELATION_SPAN).any(0)] = 0

        self.n_steps += statistics.shape[2]
        self.last_disturbed = self.n_steps - 1 - steps_since[:, -1]
        return Novelty(out.novelty, out.distances[VALUE])

    def for_other_rows(self) -> Self:
        """A dictionary with the same prototypes, but a time of its own, for rows out of order."""
        other = copy.copy(self)
        other.streams = self.streams.copy()
        other.streams["last_failed"] = -np.inf
        other.last_disturbed = np.full_like(self.last_disturbed, -np.inf)
        return other

    @property
    def n_accepted(self) -> ndarray:
        """For each channel, the number of failures' prototypes that have become usual."""
        return np.isinf(self.prototypes["lifetime"][:RELATION]).sum((0, 2))

    def accept(self, channel: int, first_step: float) -> None:
        """Make usual the channel's failures from ``first_step`` on, and broken relations."""
        for statistic in _ALL_STATISTICS:
            channels = slice(None) if statistic == RELATION else slice(channel, channel + 1)
            streams = self.streams[statistic, channels]
            prototypes = self.prototypes[statistic, channels]
            kernels.accept(streams, prototypes, float(first_step), self.n_steps)

    def _judge(
        self, statistic: int, values: ndarray, first_step: int, out: kernels.Verdicts
    ) -> None:
        """Write one statistic's part of ``out``. The values set the stretches for all."""
        rules = self.rules[statistic]
        if np.isnan(rules["high"]).all():
            return
        # A size is not in the values' units, so their range does not stretch its own.
        stretches = np.zeros_like(out.stretches) if rules["is_size"].any() else out.stretches
        kernels.judge(
            np.ascontiguousarray(values),
            first_step,
            rules,
            self.streams[statistic],
            self.prototypes[statistic],
            statistic == VALUE,
            kernels.Verdicts(out.novelty[statistic], out.distances[statistic], stretches),
        )

    def _flag_continuing_runs(
        self, runs: ndarray, is_disturbed: ndarray, out: kernels.Verdicts
    ) -> ndarray:
        """Keep a flagged run flagged until it ends, although its length has been learned.

        Returns (channels, steps): whether there is such a run.
        """
        rules = self.rules[RUNS][..., None]
        continues = (runs > rules["unit"]) & (runs > self._steps_since(is_disturbed))
        np.maximum(out.novelty[RUNS], _JUST_NOVEL, out=out.novelty[RUNS], where=continues)
        return np.asarray(continues.any(0))

    def _steps_since(self, is_disturbed: ndarray) -> ndarray:
        """(channels, steps) from the last disturbed step, which may precede these."""
        steps = self.n_steps + np.arange(is_disturbed.shape[1])
        disturbed_steps = np.where(is_disturbed, steps, self.last_disturbed[:, None])
        return steps - np.maximum.accumulate(disturbed_steps, axis=1)

    def _is_spike(self, statistics: ndarray) -> ndarray:
        """(channels, steps). A spike leaves an echo also once it has become usual."""
        rules = self.rules[VALUE][:, None]
        values = statistics[VALUE]
        is_untrained = (values < rules["low"]) | (values > rules["high"])
        return is_untrained & (np.abs(values - statistics[LEVEL]) > _SPIKE_HEIGHT * rules["unit"])


def _blank_verdicts(shape: tuple[int, ...]) -> kernels.Verdicts:
    """Zeros for (statistics, channels, steps). All statistics share the stretches."""
    return kernels.Verdicts(np.zeros(shape), np.zeros(shape), stretches=np.zeros(shape[1:]))


def _rules_of(calibration: Calibration) -> ndarray:
    """The rule of each statistic and channel, from the training's block maxima."""
    rules = np.zeros((len(STATISTICS), calibration.windowing.n_channels), kernels.RULE)
    rules["low"] = np.nan
    rules["high"] = np.nan
    rules["lasting_steps"] = np.inf
    profiles = calibration.profiles
    if calibration.block_maxima is None or profiles is None:  # A model of format 2 has neither.
        _set_size_limit(rules[WINDOWS], calibration.threshold)
        return rules

    maxima = BlockMaxima(calibration.block_maxima.numpy(), calibration.block_length)
    limits = maxima.limits(profiles, calibration.is_clean)
    extremes = _usual_extremes(maxima, calibration.is_clean)
    rules["low"] = -extremes[LOWER]
    rules["high"] = extremes[UPPER]
    value_range = extremes[LOWER, VALUE] + extremes[UPPER, VALUE]
    rules["unit"] = np.fmax(value_range, profiles.spread)
    is_steady = _is_steady(maxima, calibration)
    if calibration.is_clean:
        rules["base_radius"] = limits.margins[UPPER]
    else:
        rules["base_radius"] = _RADIUS_PER_SPREAD * profiles.spread + profiles.slack
        rules["radius_share"] = _RADIUS_PER_RANGE
        _allow_noise(rules, limits, is_steady)

    # A channel whose windows often burst has a higher limit, as in a scan.
    burst_factor = np.fmax(limits.bounds[UPPER, WINDOWS] / calibration.limit_score, 1)
    _set_size_limit(rules[WINDOWS], calibration.threshold * burst_factor)
    _set_size_limit(rules[RUNS], limits.bounds[UPPER, RUNS])
    if not calibration.is_clean:
        _allow_learning(rules, is_steady, calibration)
    return rules


def _usual_extremes(maxima: BlockMaxima, is_clean: bool) -> ndarray:
    """(2 sides, statistics, channels): the ends of each interval, with the lower one negated."""
    highest, recurring, common = maxima.exceeded_by([0, _ANOMALOUS_BLOCK_SHARE, 1 - _MOST_BLOCKS])
    if is_clean:
        return highest
    common_range = common[LOWER, VALUE] + common[UPPER, VALUE]
    return np.minimum(recurring, common + _MAX_RANGES_BEYOND_MOST * common_range)


def _allow_noise(rules: ndarray, limits: Limits, is_steady: ndarray) -> None:
    """Widen a steady channel's intervals until nothing within the limits of a scan is flagged."""
    radius = rules["base_radius"] + rules["radius_share"] * rules["unit"]
    bounds = np.where(is_steady, limits.bounds, np.nan)
    rules["low"] = np.fmin(rules["low"], radius - bounds[LOWER])
    rules["high"] = np.fmax(rules["high"], bounds[UPPER] - radius)


def _set_size_limit(rules: ndarray, limit: ndarray | float) -> None:
    """Flag the numbers above ``limit``, which therefore lies one radius above the interval."""
    rules["is_size"] = 1
    rules["unit"] = limit
    rules["base_radius"] = 0
    rules["radius_share"] = _RADIUS_PER_SIZE
    rules["low"] = -np.inf
    rules["high"] = (1 - _RADIUS_PER_SIZE) * limit


def _allow_learning(rules: ndarray, is_steady: ndarray, calibration: Calibration) -> None:
    """Let mild and lasting changes become usual. In a channel that bursts, every change is mild."""
    jump_range = (rules["high"][JUMP] - rules["low"][JUMP]) / rules["unit"][VALUE]
    rules["failure_distance"] = np.where(is_steady, np.fmin(jump_range, _FAILURE_DISTANCE), np.inf)
    rules["failure_excess"] = np.where(is_steady, _FAILURE_EXCESS, np.inf)
    window = calibration.windowing.window
    rules["lasting_steps"] = max(_LASTING_WINDOWS * window, _MIN_LASTING_STEPS)

    # A size builds up step by step, so only how far it gets tells a failure.
    for statistic in (WINDOWS, RUNS):
        rules["failure_distance"][statistic] = np.inf
        rules["failure_excess"][statistic] = _FAILURE_SIZE - (1 - _RADIUS_PER_SIZE)
    rules["lasting_steps"][RUNS] = np.inf
    rules["lasting_steps"][WINDOWS] += calibration.n_history_steps  # Windows outlast their cause.
    rules["high"][WINDOWS][~is_steady] = np.nan  # Bursts have no usual shape.


def _is_steady(maxima: BlockMaxima, calibration: Calibration) -> ndarray:
    """For each channel, whether its usual values reach hardly further than Gaussian noise would.

    The usual extreme is passed once in about n samples, which for noise is at sqrt(2 ln n) spreads.
    """
    profiles = calibration.profiles
    assert profiles is not None
    (extremes,) = maxima.exceeded_by([_ANOMALOUS_BLOCK_SHARE])
    lowest = -extremes[LOWER, VALUE]
    highest = extremes[UPPER, VALUE]
    reach = np.fmax(highest - profiles.centre, profiles.centre - lowest)
    n_samples = calibration.block_length / _ANOMALOUS_BLOCK_SHARE
    return reach <= _MAX_STEADY_TAIL * math.sqrt(2 * math.log(n_samples)) * profiles.spread
