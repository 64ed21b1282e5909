"""Statistics of each channel's latest samples, and the limits within which they usually stay.

The limits come from block maxima: a recording is cut into stretches, and what a statistic reaches
in several of them is usual. So a nightly spike is, and a failure that lasts a day is not.
"""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

# The last three are lengths of runs: at one value, at the channel's resting value, and of no value.
STATISTICS = (
    "windows",
    "value",
    "level",
    "jump",
    "shift",
    "season",
    "relation",
    "frozen",
    "idle",
    "gap",
)
RUNS = STATISTICS.index("frozen")
# The steps that a shift looks back.
HISTORY = 32
STRETCHES, _LONGEST_STRETCH = 32, 512
P = dict(q=0.85, a=1.0, b=0.15, c=0.0, off=(), r=3, f=16, g=16, qw=0.85, aw=1.0, bw=0.0)


def trailing_means(x: ndarray, span: int) -> ndarray:
    """Of the known values among each step's last ``span``, a power of two, if half are known.

    Sums by doubling give the same bits wherever ``x`` begins.
    """
    missing = np.isnan(x)
    sums = np.stack([np.where(missing, 0, x), ~missing])
    for lag in (2**power for power in range(span.bit_length() - 1)):
        sums[..., lag:] = sums[..., lag:] + sums[..., :-lag]
    return sums[0] / np.where(2 * sums[1] >= span, sums[1], np.nan)


def recent_statistics(x: ndarray) -> list[ndarray]:
    """The value, level, jump and shift of each channel, at the steps from ``HISTORY`` on."""
    short, long = trailing_means(x, 4), trailing_means(x, 16)
    jumps, shifts = (m[:, HISTORY:] - m[:, HISTORY - n : -n] for m, n in ((short, 4), (long, 16)))
    return [x[:, HISTORY:], long[:, HISTORY:], jumps, shifts]


def seasonal_errors(signals: ndarray, steps: ndarray, lags: ndarray) -> ndarray:
    """How far the mean of the last 4 samples lies outside those one and two seasons earlier."""
    places = np.arange(steps[0] - 3, steps[-1] + 1) - np.multiply.outer(range(3), lags)[..., None]
    values = signals[np.arange(len(signals))[:, None], places]
    now, last, before = trailing_means(values, 4)[..., 3:]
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

    def limits(self, slack: ndarray) -> tuple[ndarray, ndarray]:
        """Those of ``maxima``, NaN where too few stretches had a value; and the margins in them.

        ``slack`` is added to each channel's margins: what rounding or a trend may bring.
        """
        ordered = np.sort(-self.maxima[:-1], 0)
        counts = np.isfinite(ordered).sum(0)
        places = (
            np.multiply.outer([0.5, 1 - P["q"], 1 - P["qw"]], counts.clip(1) - 1)
            .round()
            .astype(int)
        )
        middle, high, hw = np.where(counts >= 4, -np.take_along_axis(ordered, places, 0), np.nan)
        margins = (
            P["a"] * (high - middle) + P["b"] * high.sum(0) + P["c"] * high[:, 1:2].sum(0) + slack
        )
        high[:, 0] = hw[:, 0]
        margins[:, 0] = P["aw"] * (hw - middle)[:, 0] + P["bw"] * hw[:, 0]
        margins[:, RUNS:] = (P["r"] - 1) * high[:, RUNS:] + np.array([[P["f"]], [P["f"]], [P["g"]]])
        limits = high + margins
        limits[0, RUNS:] = limits[0, 0] = np.nan
        limits[1, RUNS:][high[1, RUNS:] > 4 * self.length] = np.nan  # Such a run may never end.
        limits[:, list(P["off"])] = np.nan
        return limits, margins
