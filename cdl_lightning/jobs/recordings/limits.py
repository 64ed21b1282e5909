"""The limits within which each channel's statistics usually stay.

They come from block maxima: a recording is cut into blocks, and what a statistic reaches in several
of them is usual. So a nightly spike is usual, and a failure that lasts a day is not.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from cdl_lightning.jobs.recordings.channels import ChannelProfiles
from cdl_lightning.jobs.recordings.statistics import RUNS, STATISTICS, WINDOWS

# The two sides of a statistic. On the lower side, its maxima and limit are those of its negative.
LOWER = 0
UPPER = 1

# Training is cut into about so many blocks. What recurs in many of them, such as a nightly spike,
# is then usual, and a failure that fills a few is not.
N_TRAINING_BLOCKS = 32
# A statistic has no limit unless it had a value in so many blocks.
_MIN_BLOCKS = 4
# Unless training is clean, this share of the blocks may hold anomalies.
_ANOMALOUS_BLOCK_SHARE = 0.15

# A margin is the sum of these multiples of three spreads; see ``BlockMaxima.limits``.
_MARGIN_PER_SCATTER = 0.5
_MARGIN_PER_RANGE = 0.15
_MARGIN_PER_SPREAD = 0.25
# A run's margin is this multiple of its usual maximum, plus so many steps.
_MARGIN_PER_RUN_LENGTH = 2
_MIN_RUN_MARGIN = 16
# A run whose usual maximum is longer than so many blocks may never end, so it has no limit.
_ENDLESS_RUN_BLOCKS = 4


class Limits(NamedTuple):
    """Both fields are (2 sides, statistics, channels), and NaN where there is no limit."""

    bounds: ndarray
    """For ``WINDOWS`` the upper one is no limit, but the height of the channel's usual bursts."""
    margins: ndarray
    """How far a bound lies beyond the usual maximum. An excess is measured in these."""


@dataclass
class BlockMaxima:
    """Each statistic's extremes in consecutive blocks of steps, the last of which is unfinished."""

    values: ndarray
    """(blocks, 2 sides, statistics, channels), with -inf where a statistic had no value."""
    block_length: int
    n_filled: int = 0
    """The number of steps in the last block so far."""

    @classmethod
    def empty(cls, n_channels: int, block_length: int) -> Self:
        return cls(np.full((1, 2, len(STATISTICS), n_channels), -np.inf), block_length)

    @property
    def n_remaining(self) -> int:
        """The number of steps that the last block still takes."""
        return self.block_length - self.n_filled

    def add(self, statistics: ndarray) -> None:
        """Take in (statistics, channels, steps), for at most ``n_remaining`` steps."""
        lowest = np.fmin.reduce(statistics, axis=2)
        highest = np.fmax.reduce(statistics, axis=2)
        last_block = self.values[-1]
        np.fmax(last_block, [-lowest, highest], out=last_block)
        self.n_filled += statistics.shape[2]

    def begin_next_block(self) -> None:
        empty_block = np.full_like(self.values[:1], -np.inf)
        self.values = np.concatenate([self.values, empty_block])
        self.n_filled = 0

    def limits(self, profiles: ChannelProfiles, is_clean: bool) -> Limits:
        """Put each limit a margin beyond the usual maximum of the finished blocks.

        The usual maximum is the 85th percentile of the maxima, or if training ``is_clean`` the
        highest. With it as u, and the usual range from the lower side's u to the upper side's,

            margin = 0.5 (u - median of the maxima) + 0.15 range + 0.25 spread + slack
        """
        anomalous_share = 0 if is_clean else _ANOMALOUS_BLOCK_SHARE
        median, p65, p80, usual_maxima = self.exceeded_by([0.5, 0.35, 0.2, anomalous_share])
        usual_range = usual_maxima[LOWER] + usual_maxima[UPPER]
        margins = _MARGIN_PER_SCATTER * (usual_maxima - median) + _MARGIN_PER_RANGE * usual_range
        margins += _MARGIN_PER_SPREAD * profiles.spread + profiles.slack
        margins[:, RUNS] = _MARGIN_PER_RUN_LENGTH * usual_maxima[:, RUNS] + _MIN_RUN_MARGIN
        bounds = usual_maxima + margins

        # These lower percentiles are high only if the windows' score bursts in many blocks.
        bounds[UPPER, WINDOWS] = np.minimum(1.1 * p80[UPPER, WINDOWS], 1.5 * p65[UPPER, WINDOWS])
        bounds[LOWER, RUNS] = np.nan  # No run is too short.
        is_endless = usual_maxima[UPPER, RUNS] > _ENDLESS_RUN_BLOCKS * self.block_length
        bounds[UPPER, RUNS][is_endless] = np.nan
        return Limits(bounds, margins)

    def exceeded_by(self, shares: list[float]) -> ndarray:
        """For each share, the maximum that this share of the finished blocks exceeds.

        Only the blocks in which a statistic had a value count, and too few of them give NaN.
        """
        descending = -np.sort(-self.values[:-1], axis=0)
        n_blocks = np.isfinite(descending).sum(0)
        ranks = np.multiply.outer(shares, n_blocks.clip(1) - 1).round().astype(int)
        quantiles = np.take_along_axis(descending, ranks, axis=0)
        return np.where(n_blocks >= _MIN_BLOCKS, quantiles, np.nan)
