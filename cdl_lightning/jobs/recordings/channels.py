"""What training finds out about each channel: its usual values, its period, and if it counts."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from cdl_lightning.jobs.recordings.descriptors import is_restart

# A longer signal is summarised by about so many evenly spaced samples.
_MAX_SUMMARY_SAMPLES = 100_003
# The precision is these shares of the spread and of the median, and is never quite zero.
_PRECISION_PER_SPREAD = 0.002
_PRECISION_PER_MEDIAN = 1e-6
_MIN_PRECISION = 1e-30
# The smallest change between two samples is the sensor's resolution, given so many changes.
_MIN_CHANGES_FOR_RESOLUTION = 20
# A channel rests at its commonest value if more than this share of its samples have it.
_MIN_RESTING_SHARE = 0.1
# A channel has a trend if the means of so many consecutive parts all rise, or all fall.
_TREND_PARTS = 10
# A trend may go on for so many spreads before it passes a limit.
_TREND_SLACK = 10

# A counter rises at least so many times, and falls at most this share as often.
_MIN_COUNTER_RISES = 20
_MAX_COUNTER_FALLS_PER_RISE = 0.03

# The autocorrelation is taken of at most so many steps, which are clipped to these quantiles.
_MAX_AUTOCORRELATION_STEPS = 2**16
_AUTOCORRELATION_QUANTILES = (0.005, 0.995)
# A period fits into those steps at least so many times.
_MIN_CYCLES = 4
# A season needs fewer, since a week that is missed makes every weekend odd.
_MIN_SEASON_CYCLES = 2.9
_SHORTEST_PERIOD = 6
# A peak is clear if it reaches this height, and so many of white noise's standard errors.
_MIN_PEAK_HEIGHT = 0.1
_MIN_PEAK_STANDARD_ERRORS = 4
# The period is the first peak that has this share of the highest peak's height.
_PERIOD_HEIGHT_SHARE = 0.85
# The season is the first peak whose mismatch is at most this factor times the least, plus a bit.
_SEASON_MISMATCH_FACTOR = 1.3
_SEASON_MISMATCH_ALLOWANCE = 0.01


class ChannelProfiles(NamedTuple):
    """What a model keeps of its channels' summaries. Each field has an entry for each channel."""

    centre: ndarray
    spread: ndarray
    resting_value: ndarray
    """Infinity for a channel that has none."""
    slack: ndarray
    """What rounding or a trend may add to a statistic, and therefore widens its limits."""


@dataclass(frozen=True)
class ChannelSummary:
    """The usual values of one channel's signal, in the signal's units."""

    median: float
    spread: float
    """The typical distance from the median."""
    precision: float
    """A smaller difference than this is taken for the rounding of floats."""
    resolution: float
    """The sensor's smallest change, or 0 if it changed too seldom to tell."""
    resting_value: float
    """The value at which it often rests, as a solar panel does at night, or else infinity."""
    has_trend: bool
    """Whether its level rises or falls throughout, so that no level is usual."""

    @classmethod
    def of(cls, signal: ndarray) -> Self | None:
        """Summarise the signal. Returns None if all the samples that it looks at are missing."""
        stride = math.ceil(len(signal) / _MAX_SUMMARY_SAMPLES)
        samples = signal[::stride]
        samples = samples[~np.isnan(samples)]
        if not len(samples):
            return None

        median = np.median(samples)
        spread = robust_rms(np.abs(samples - median))
        precision = _PRECISION_PER_SPREAD * spread + _PRECISION_PER_MEDIAN * abs(median)
        return cls(
            median=median,
            spread=spread,
            precision=precision + _MIN_PRECISION,
            resolution=_resolution(samples),
            resting_value=_resting_value(samples),
            has_trend=_has_trend(samples),
        )

    @property
    def slack(self) -> float:
        """What rounding or a trend may add to one of the channel's statistics."""
        slack = self.precision + self.resolution
        if self.has_trend:
            slack += _TREND_SLACK * self.spread
        return slack


def profiles_of(summaries: list[ChannelSummary | None]) -> ChannelProfiles:
    """Gather the channels' profiles. A channel with no summary gets neutral values."""
    n_channels = len(summaries)
    profiles = ChannelProfiles(
        centre=np.zeros(n_channels),
        spread=np.ones(n_channels),
        resting_value=np.full(n_channels, np.inf),
        slack=np.ones(n_channels),
    )
    for channel, summary in enumerate(summaries):
        if summary is not None:
            profiles.centre[channel] = summary.median
            profiles.spread[channel] = summary.spread + summary.precision
            profiles.resting_value[channel] = summary.resting_value
            profiles.slack[channel] = summary.slack
    return profiles


def robust_rms(magnitudes: ndarray) -> float:
    """The root mean square, after a few wild values are cut to 3 times the 90th percentile."""
    ceiling = 3 * np.quantile(magnitudes, 0.9)
    if ceiling == 0:  # The few values that are not zero are all there is to measure.
        ceiling = np.inf
    return float(np.sqrt(np.mean(np.minimum(magnitudes, ceiling) ** 2)))


def _resolution(samples: ndarray) -> float:
    changes = np.abs(np.diff(samples))
    changes = changes[changes > 0]
    return changes.min() if len(changes) >= _MIN_CHANGES_FOR_RESOLUTION else 0


def _resting_value(samples: ndarray) -> float:
    values, counts = np.unique(samples, return_counts=True)
    if counts.max() > _MIN_RESTING_SHARE * len(samples):
        return values[counts.argmax()]
    return np.inf


def _has_trend(samples: ndarray) -> bool:
    parts = np.array_split(samples, min(_TREND_PARTS, len(samples)))
    changes = np.diff([part.mean() for part in parts])
    return bool((changes > 0).all() or (changes < 0).all())


def is_counter(samples: ndarray) -> bool:
    """Whether the samples only rise, as a meter's do, but for a few restarts or faulty readings."""
    changes = np.diff(samples.astype(float))
    n_rises = (changes > 0).sum()
    n_falls = (changes < 0).sum()
    return bool(n_rises >= _MIN_COUNTER_RISES and n_falls <= _MAX_COUNTER_FALLS_PER_RISE * n_rises)


def wraps_around(counts: ndarray) -> bool:
    """Whether a counter restarted more than once, so that restarts are usual for it."""
    increments = np.diff(counts.astype(float))
    return bool(is_restart(increments, counts[1:]).sum() > 1)


class Periods(NamedTuple):
    """The lags at which a signal repeats, such as a day and a week. Both are 0 if it does not."""

    period: int
    """The shortest lag at which it repeats nearly as well as at any."""
    season: int
    """The lag at which it repeats best."""


def find_periods(signal: ndarray) -> Periods:
    """Find a signal's period and season among the clear peaks of its autocorrelation."""
    from scipy.signal import find_peaks

    x = _centred_beginning(signal)
    n = len(x)
    # The FFT is padded to 2n, so that products[lag] is the sum of x[t] * x[t + lag].
    products = np.fft.irfft(np.abs(np.fft.rfft(x, 2 * n)) ** 2)[: int(n / _MIN_SEASON_CYCLES) + 1]
    energy = products[0]
    if not energy > 0:
        return Periods(period=0, season=0)

    clear_height = max(_MIN_PEAK_HEIGHT, _MIN_PEAK_STANDARD_ERRORS / np.sqrt(n))
    lags, _ = find_peaks(products / energy, height=clear_height, prominence=clear_height)
    lags = lags[lags >= _SHORTEST_PERIOD]
    may_be_period = lags < n // _MIN_CYCLES
    if not may_be_period.any():
        return Periods(period=0, season=0)

    heights = products[lags]
    is_high = heights >= _PERIOD_HEIGHT_SHARE * heights[may_be_period].max()
    # A longer lag sums fewer products. The unbiased autocorrelation makes up for that.
    unbiased = heights / (n - lags) * n / energy
    least_mismatch = 1 - unbiased.max()
    is_close = 1 - unbiased <= _SEASON_MISMATCH_FACTOR * least_mismatch + _SEASON_MISMATCH_ALLOWANCE
    return Periods(period=int(lags[np.argmax(is_high)]), season=int(lags[np.argmax(is_close)]))


def _centred_beginning(signal: ndarray) -> ndarray:
    """The steps from the first sample on, clipped and centred, with 0 where one is missing."""
    first_sample = int(np.argmin(np.isnan(signal)))
    x = signal[first_sample : first_sample + _MAX_AUTOCORRELATION_STEPS].astype(float)
    if np.isnan(x).all():
        return np.zeros_like(x)
    x = x.clip(*np.nanquantile(x, _AUTOCORRELATION_QUANTILES))
    return np.nan_to_num(x - np.nanmean(x))
