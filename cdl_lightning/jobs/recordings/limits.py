"""Statistics of each channel's latest samples, and the limits within which they usually stay.

The limits come from block maxima: a recording is cut into stretches, and what a statistic reaches
in several of them is usual. So a nightly spike is, and a failure that lasts a day is not.
"""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

# The last three are lengths of runs: at one value, at the channel's resting value, and of no value.
_OF_VALUES = ("value", "level", "baseline", "jump", "shift", "season", "relation")
STATISTICS = ("windows", *_OF_VALUES, "frozen", "idle", "gap")
RUNS = STATISTICS.index("frozen")
# The steps that a baseline looks back.
HISTORY = 64
STRETCHES, _LONGEST_STRETCH = 32, 512
# A margin is these multiples of the maxima's spread, the usual range and the signal's spread.
_OF_MAXIMA, _OF_RANGE, _OF_SPREAD = 0.5, 0.15, 0.25


def trailing_medians(x: ndarray, span: int, least: float = 0.5) -> ndarray:
    """For each step from ``span - 1`` on: of its last ``span`` values, if that share are known."""
    ordered = np.sort(sliding_window_view(x, span, -1))
    counts = span - np.isnan(ordered).sum(-1, keepdims=True)
    middles = np.take_along_axis(ordered, np.concatenate([counts - 1, counts], -1) // 2, -1)
    return np.where(counts[..., 0] >= least * span, middles.mean(-1), np.nan)


def recent_statistics(x: ndarray) -> list[ndarray]:
    """The value, level, baseline, jump and shift at the steps from ``HISTORY`` on."""
    n = x.shape[1] - HISTORY
    short, long = (trailing_medians(x[:, HISTORY - 2 * span + 1 :], span) for span in (4, 16))
    baseline = trailing_medians(x[:, 1:], HISTORY, least=0.9)
    return [x[:, -n:], long[:, -n:], baseline, *(m[:, -n:] - m[:, :n] for m in (short, long))]


def seasonal_errors(signals: ndarray, steps: ndarray, lags: ndarray) -> ndarray:
    """How far the median of the last 4 samples lies outside those one and two seasons earlier."""
    places = np.arange(steps[0] - 3, steps[-1] + 1) - np.multiply.outer(range(3), lags)[..., None]
    now, last, before = trailing_medians(signals[np.arange(len(signals))[:, None], places], 4)
    return now - np.clip(now, np.minimum(last, before), np.maximum(last, before))


def run_lengths(goes_on: ndarray, lengths: ndarray, before: ndarray) -> ndarray:
    """For each step, the ``lengths`` summed since ``goes_on`` was last False."""
    totals = before[..., None] + np.cumsum(goes_on * lengths, -1)
    return totals - np.maximum.accumulate(np.where(goes_on, 0, totals), -1)


@dataclass
class Stretches:
    """The block maxima so far. When there are twice the usual number, the stretches grow."""

    maxima: ndarray
    """(stretches, 2, statistics, channels): of minus each statistic, and of itself; -inf if none.

    The last stretch is unfinished.
    """
    length: int
    filled: int = 0

    def add(self, statistics: ndarray) -> None:
        """(statistics, channels, steps), which must not reach beyond this stretch."""
        sides = -np.fmin.reduce(statistics, 2), np.fmax.reduce(statistics, 2)
        np.fmax(self.maxima[-1], sides, out=self.maxima[-1])
        self.filled += statistics.shape[2]

    def begin_next(self) -> None:
        if len(self.maxima) == 2 * STRETCHES and self.length < _LONGEST_STRETCH:
            self.maxima = np.maximum(self.maxima[::2], self.maxima[1::2])
            self.length *= 2
        blank = np.full_like(self.maxima[:1], -np.inf)
        self.maxima, self.filled = np.concatenate([self.maxima[1 - 2 * STRETCHES :], blank]), 0

    def limits(self, spread: ndarray, slack: ndarray, clean: bool) -> tuple[ndarray, ndarray]:
        """Those of ``maxima``, NaN where too few stretches had a value; and the margins in them.

        A limit lies a margin beyond the 85th percentile of the maxima, or if the recording is
        ``clean`` beyond them all. ``slack`` is what a channel's rounding or trend may add.
        """
        ordered = np.sort(-self.maxima[:-1], 0)
        counts = np.isfinite(ordered).sum(0)
        above = [0.5, 0.35, 0.2, 0 if clean else 0.15]
        places = np.multiply.outer(above, counts.clip(1) - 1).round()
        quantiles = -np.take_along_axis(ordered, places.astype(int), 0)
        middle, often, upper, high = np.where(counts >= 4, quantiles, np.nan)
        margins = _OF_MAXIMA * (high - middle) + _OF_RANGE * high.sum(0)
        margins += _OF_SPREAD * spread + slack
        margins[:, RUNS:] = 2 * high[:, RUNS:] + 16
        limits = high + margins
        # The windows' score is scaled down only if its bursts are many.
        limits[1, 0] = np.minimum(1.1 * upper, 1.5 * often)[1, 0]
        limits[0, RUNS:] = np.nan
        limits[1, RUNS:][high[1, RUNS:] > 4 * self.length] = np.nan  # Such a run may never end.
        return limits, margins
