"""Discounts on the scores of a large, harmless minority that would take most of the alarms.

A minority is a level of one category. It is allowed a quota of the alarms, so its most unusual rows
are still flagged. A range of numbers is never one, since it may be a sensor's fault, as -999 is.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

# A minority holds more than this share of the rows, and more than the share that is to be flagged.
_LEAST_ROW_SHARE = 0.01
_MOST_ROW_SHARE = 0.5

# A minority may take this share of the alarms,
_ALLOWED_ALARM_SHARE = 0.25
# or this multiple of its share of the rows, if that is more.
_ALLOWED_OVERREPRESENTATION = 2.4
# It is discounted only if it takes clearly more: this multiple of what it may.
_TOLERATED_EXCESS = 1.15

# Nothing is discounted if fewer rows than this are to be flagged.
_FEWEST_ALARMS = 10
_MOST_DISCOUNTS = 8
# Every discount lowers the scores, even where they tie with those of other rows.
_LARGEST_FACTOR = 0.99

_Array = TypeVar("_Array", ndarray, Tensor)


class Mode(NamedTuple):
    """The rows whose raw value in ``column`` is from ``low`` to ``high``, inclusive.

    For a level the two are equal. Models up to format 5 may also hold ranges of numbers.
    """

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


def discount_minorities(
    raw: ndarray, categories: Iterable[int], scores: ndarray, contamination: float
) -> Discounted:
    """Lower the scores of one minority after another, until none takes too many of the alarms.

    Args:
        raw: (rows, columns), in the input's units, with NaN where a cell is missing.
        categories: The columns that hold the numbers of levels.
        scores: The anomaly score of each row.
        contamination: The share of the rows that are to be flagged.
    """
    n_alarms = contamination * len(raw)
    modes = list(_minority_levels(raw, categories, max(contamination, _LEAST_ROW_SHARE)))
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


def _minority_levels(raw: ndarray, categories: Iterable[int], least_share: float) -> Iterator[Mode]:
    """The levels that hold more than ``least_share`` of the rows, but under half."""
    for column in categories:
        levels, counts = np.unique(raw[:, column], return_counts=True)
        shares = counts / len(raw)
        is_minority = (least_share < shares) & (shares < _MOST_ROW_SHARE) & ~np.isnan(levels)
        for level in levels[is_minority].tolist():
            yield Mode(column, low=level, high=level)


def one_hot_columns(raw: ndarray) -> Iterator[int]:
    """The columns in blocks of adjacent indicators, of which exactly one is on in every row.

    A lone indicator is left out, since it may be the flag of a fault.
    """
    first = 0
    n_on = np.zeros(len(raw))
    for column, values in enumerate(raw.T):
        n_on += values
        is_indicator = ((values == 0) | (values == 1)).all()
        if is_indicator and n_on.max() > 1:  # This column begins another block.
            first = column
            n_on = values.astype(float)
        is_complete = is_indicator and n_on.min() == 1
        if is_complete:
            yield from range(first, column + 1)
        if is_complete or not is_indicator:
            first = column + 1
            n_on = np.zeros(len(raw))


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
