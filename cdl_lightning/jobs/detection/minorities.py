"""Discounts on the scores of a large, harmless minority that would take most of the alarms.

A minority is a mode of one column: a category's level, or a range of values that a gap separates
from the others. It is allowed a quota of the alarms, so its most unusual rows are still flagged.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

# A minority holds more than this share of the rows, and more than the share that is to be flagged.
_LEAST_ROW_SHARE = 0.01
_MOST_ROW_SHARE = 0.5

# Gaps in a column are sought between about this many of its quantiles.
_N_QUANTILES = 200
# A mode reaches beyond its outermost quantiles by a margin, here in median gaps between quantiles.
# The first margin suits a narrow mode, and the second a mode that is as wide as the bulk.
_MARGINS = np.array([5, 100])

# A minority may take this share of the alarms,
_ALLOWED_ALARM_SHARE = 0.25
# or this multiple of its share of the rows, if that is more.
_ALLOWED_OVERREPRESENTATION = 2.4
# It is discounted only if it takes clearly more: this multiple of what it may.
_TOLERATED_EXCESS = 1.15

_FEWEST_ALARMS = 10
_MOST_DISCOUNTS = 8
# Every discount lowers the scores, even where they tie with those of other rows.
_LARGEST_FACTOR = 0.99

_Array = TypeVar("_Array", ndarray, Tensor)


class Mode(NamedTuple):
    """The rows whose raw value in ``column`` is from ``low`` to ``high``, inclusive."""

    column: int
    low: float
    high: float

    def contains(self, raw: _Array) -> _Array:
        """For each of the raw rows, whether it is in this mode."""
        values = raw[:, self.column]
        return (values >= self.low) & (values <= self.high)


class Discount(NamedTuple):
    """The scores of the rows in ``mode`` are multiplied by ``factor``."""

    mode: Mode
    factor: float


class Discounted(NamedTuple):
    discounts: list[Discount]
    scores: ndarray
    """The rows' scores after all of the discounts."""


def discount_minorities(raw: ndarray, scores: ndarray, contamination: float) -> Discounted:
    """Lower the scores of one minority after another, until none takes too many of the alarms.

    Args:
        raw: (rows, columns), in the input's units, with NaN where a cell is missing.
        scores: The anomaly score of each row.
        contamination: The share of the rows that are to be flagged.
    """
    n_alarms = contamination * len(raw)
    modes = list(_minority_modes(raw, least_share=max(contamination, _LEAST_ROW_SHARE)))
    if not modes or n_alarms < _FEWEST_ALARMS:
        return Discounted([], scores)

    is_in_mode = np.array([mode.contains(raw) for mode in modes])
    row_shares = is_in_mode.mean(1)
    allowed_shares = np.maximum(_ALLOWED_OVERREPRESENTATION * row_shares, _ALLOWED_ALARM_SHARE)

    discounts = []
    for _ in range(_MOST_DISCOUNTS):
        is_flagged = scores >= np.quantile(scores, 1 - contamination)
        excesses = is_in_mode[:, is_flagged].mean(1) / allowed_shares
        worst = excesses.argmax()
        if excesses[worst] < _TOLERATED_EXCESS:
            break
        quota = allowed_shares[worst] * n_alarms
        factor = _factor_for_quota(scores, is_in_mode[worst], quota, n_alarms)
        scores = np.where(is_in_mode[worst], factor * scores, scores)
        discounts.append(Discount(modes[worst], factor))
    return Discounted(discounts, scores)


def _factor_for_quota(scores: ndarray, is_in_mode: ndarray, quota: float, n_alarms: float) -> float:
    """The factor on a mode's scores that leaves it ``quota`` of the ``n_alarms`` highest scores.

    It brings the mode's first score past its quota down to the lowest score with which the other
    rows fill the remaining alarms.
    """
    n_other_alarms = max(int(n_alarms - quota), 1)
    lowest_other_alarm = np.sort(scores[~is_in_mode])[-n_other_alarms]
    first_past_quota = np.sort(scores[is_in_mode])[-int(quota) - 1]
    return min(lowest_other_alarm / first_past_quota, _LARGEST_FACTOR)


def _minority_modes(raw: ndarray, least_share: float) -> Iterator[Mode]:
    """The modes of all columns that hold more than ``least_share`` of the rows, but under half."""
    for column, values in enumerate(np.sort(raw, axis=0).T):
        values = values[~np.isnan(values)]
        for lows, highs in _separate_ranges(values):
            n_rows = values.searchsorted(highs, "right") - values.searchsorted(lows)
            shares = n_rows / len(raw)
            is_minority = (least_share < shares) & (shares < _MOST_ROW_SHARE)
            for low, high in zip(lows[is_minority], highs[is_minority], strict=True):
                yield Mode(column, low, high)


def _separate_ranges(sorted_values: ndarray) -> Iterator[tuple[ndarray, ndarray]]:
    """For each margin, the low and the high ends of the ranges into which the values fall.

    Each quantile covers the values within the margin of it, and a range ends where two successive
    quantiles do not overlap. In a column of a few levels the margin is 0, so each level is a range.
    """
    quantiles = sorted_values[:: max(1, len(sorted_values) // _N_QUANTILES)]
    if len(quantiles) <= 2:
        return
    gaps = np.diff(quantiles, append=np.inf)
    for margin in np.unique(_MARGINS * np.median(gaps)):
        lasts = np.flatnonzero(gaps > 2 * margin)
        firsts = np.append(0, lasts[:-1] + 1)
        yield quantiles[firsts] - margin, quantiles[lasts] + margin


def pack_discounts(discounts: list[Discount]) -> Tensor | None:
    """The form that a model file holds: rows of (column, low, high, factor), or None for none."""
    if not discounts:
        return None
    return torch.tensor([(*mode, factor) for mode, factor in discounts], dtype=torch.float64)


def unpack_discounts(table: Tensor | None) -> list[Discount]:
    """The inverse of ``pack_discounts``."""
    if table is None:
        return []
    return [
        Discount(Mode(int(column), low, high), factor)
        for column, low, high, factor in table.tolist()
    ]
