"""The statistics of each channel's latest samples. docs/recordings.md defines each of them."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

# An array of statistics has them in this order. A model file's block maxima depend on it.
STATISTICS = (
    "windows",  # The score of the windows over the step.
    "value",
    "level",
    "baseline",
    "jump",
    "shift",
    "season",
    "relation",
    "frozen",  # The last three are the lengths of runs.
    "idle",
    "gap",
)
WINDOWS = STATISTICS.index("windows")
VALUE = STATISTICS.index("value")
LEVEL = STATISTICS.index("level")
JUMP = STATISTICS.index("jump")
SEASON = STATISTICS.index("season")
RELATION = STATISTICS.index("relation")
GAP = STATISTICS.index("gap")
RECENT = slice(VALUE, SEASON)
RUNS = slice(STATISTICS.index("frozen"), None)

# The statistics are made of medians over so many samples.
SHORT_SPAN = 4
RELATION_SPAN = 8
_LEVEL_SPAN = 16
BASELINE_SPAN = 64
# A median is NaN unless this share of its samples is there.
_MIN_OBSERVED_SHARE = 0.5
_MIN_OBSERVED_SHARE_OF_BASELINE = 0.9


class RecentStatistics(NamedTuple):
    """The statistics ``RECENT``, each (channels, steps)."""

    value: ndarray
    level: ndarray
    baseline: ndarray
    jump: ndarray
    shift: ndarray


def recent_statistics(signals: ndarray, start: int, stop: int) -> RecentStatistics:
    """The statistics of the steps from ``start`` to ``stop``, which need 63 earlier steps."""

    def medians_from(step: int, span: int, min_share: float = _MIN_OBSERVED_SHARE) -> ndarray:
        return trailing_medians(signals[:, step - span + 1 : stop], span, min_share)

    # These begin one span early, so that each median can be compared with the one before it.
    short_medians = medians_from(start - SHORT_SPAN, SHORT_SPAN)
    levels = medians_from(start - _LEVEL_SPAN, _LEVEL_SPAN)
    return RecentStatistics(
        value=signals[:, start:stop],
        level=levels[:, _LEVEL_SPAN:],
        baseline=medians_from(start, BASELINE_SPAN, _MIN_OBSERVED_SHARE_OF_BASELINE),
        jump=short_medians[:, SHORT_SPAN:] - short_medians[:, :-SHORT_SPAN],
        shift=levels[:, _LEVEL_SPAN:] - levels[:, :-_LEVEL_SPAN],
    )


def trailing_medians(x: ndarray, span: int, min_share: float = _MIN_OBSERVED_SHARE) -> ndarray:
    """The median of the last ``span`` values along the last axis, from step ``span - 1`` on.

    NaN is left out of a median, which is itself NaN unless ``min_share`` of its values are there.
    """
    sorted_values = np.sort(sliding_window_view(x, span, axis=-1))  # NaN is sorted to the end.
    n_observed = span - np.isnan(sorted_values).sum(-1)
    middle_ranks = np.stack([(n_observed - 1) // 2, n_observed // 2], axis=-1)
    medians = np.take_along_axis(sorted_values, middle_ranks, axis=-1).mean(-1)
    return np.where(n_observed >= min_share * span, medians, np.nan)


def seasonal_errors(signals: ndarray, start: int, stop: int, seasons: ndarray) -> ndarray:
    """How far the short median lies outside those of one and of two seasons earlier.

    The error is 0 between those two, so one unusual season does not make the next look unusual.

    Args:
        signals: (channels, steps), which reach two seasons and a short span back from ``start``.
        start: The first step to measure.
        stop: The step after the last.
        seasons: Each channel's season, in steps.
    """
    channels = np.arange(len(signals))[:, None]
    steps = np.arange(start - SHORT_SPAN + 1, stop)

    def medians_before(n_seasons: int) -> ndarray:
        earlier_steps = steps - n_seasons * seasons[:, None]
        return trailing_medians(signals[channels, earlier_steps], SHORT_SPAN)

    current = medians_before(0)
    one_season_ago = medians_before(1)
    two_seasons_ago = medians_before(2)
    lowest = np.minimum(one_season_ago, two_seasons_ago)
    highest = np.maximum(one_season_ago, two_seasons_ago)
    return current - np.clip(current, lowest, highest)


def run_lengths(is_in_run: ndarray, durations: ndarray, earlier_lengths: ndarray) -> ndarray:
    """For each step, the sum of the ``durations`` since ``is_in_run`` was last False.

    Args:
        is_in_run: (..., steps).
        durations: The number of time steps that each step stands for.
        earlier_lengths: (...), the lengths of the runs just before the first step.
    """
    totals = earlier_lengths[..., None] + np.cumsum(np.where(is_in_run, durations, 0), axis=-1)
    totals_at_last_break = np.maximum.accumulate(np.where(is_in_run, 0, totals), axis=-1)
    return totals - totals_at_last_break
