"""A cluster of a table in words: how its columns differ, and what its ignored columns hold."""

from collections.abc import Iterator
from html import escape
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.data.schema import IgnoredColumn, Schema, in_words, rounded
from cdl_lightning.data.statistics import column_moments, without_wild_cells
from cdl_lightning.report.summary import Html, display_name

_MAX_DIFFERENCES = 4
# A difference is named if it has this many standard deviations, and this share of the largest.
_MIN_DIFFERENCE = 0.25
_MIN_SHARE_OF_LARGEST = 0.3
# This is added to the variance of a level's indicator, so that a rare level does not stand out.
_LEVEL_VARIANCE_FLOOR = 0.02
_MAX_VALUE_LENGTH = 40
# A column is not named beside another if the two correlate this strongly, as they say the same.
_MAX_CORRELATION = 0.8
# Nor if they are equal in this share of the rows, as the levels "no internet" of two services are.
_MIN_EQUAL_SHARE = 0.99


class _Difference(NamedTuple):
    """How a cluster differs from all rows in one column."""

    size: float
    """In standard deviations of the column."""
    place: int
    words: str
    values: ndarray
    """What the words speak of, for each row: the number, or whether it has the level."""


def describe_differences(schema: Schema, raw: Tensor, is_member: ndarray) -> Html:
    """Name the columns in which a cluster's members differ most from all rows."""
    differences = sorted(_differences(schema, raw, is_member), key=lambda each: -each.size)
    largest_size = differences[0].size if differences else 0
    least_size = max(_MIN_DIFFERENCE, _MIN_SHARE_OF_LARGEST * largest_size)
    named: list[_Difference] = []
    lines = []
    for difference in differences:
        if difference.size < least_size or len(named) == _MAX_DIFFERENCES:
            break
        if not any(_say_the_same(difference, other, is_member) for other in named):
            named.append(difference)
            title = schema.title_of(difference.place)
            lines.append(f"<b>{escape(title)}</b>: {escape(difference.words)}")
    return Html("<br>".join(lines) or "near the average")


def _say_the_same(first: _Difference, second: _Difference, is_member: ndarray) -> bool:
    """Whether two columns are nearly equal, or correlate for more reason than the cluster."""
    if np.mean(first.values == second.values) > _MIN_EQUAL_SHARE:
        return True
    pairs = np.column_stack([first.values, second.values])
    is_complete = ~np.isnan(pairs).any(1)
    if not is_complete.any():
        return False
    # The members and the other rows are centred separately, which takes out the cluster's effect.
    sides = [pairs[is_complete & is_member], pairs[is_complete & ~is_member]]
    centred = np.concatenate([side - side.mean(0) for side in sides if len(side)])
    products = centred.T @ centred
    return bool(products[0, 1] ** 2 > _MAX_CORRELATION**2 * products[0, 0] * products[1, 1])


def describe_ignored(column: IgnoredColumn, rows: ndarray) -> str:
    """The mean in these rows; or the share of the rarer of two levels, or else of the commonest."""
    values = column.values[rows]
    values = values[~np.isnan(values)]
    if not len(values):
        return ""
    if not column.levels:
        mean = values.mean()
        return f"{mean:.3g}" if abs(mean) < 100 else f"{mean:,.0f}"
    levels, counts = np.unique(column.values[~np.isnan(column.values)], return_counts=True)
    shares = (values[:, None] == levels).mean(0)
    shown = counts.argmin() if len(levels) == 2 else shares.argmax()
    name = display_name(column.levels[int(levels[shown])], _MAX_VALUE_LENGTH)
    return f"{name}: {shares[shown]:.0%}"


def _differences(schema: Schema, raw: Tensor, is_member: ndarray) -> Iterator[_Difference]:
    """One for each column that can differ: by a level if it has levels, and else by its mean."""
    moments = column_moments(raw)
    member_means = without_wild_cells(raw)[is_member].nanmean(0)
    for place, values in enumerate(raw.T):
        levels = values[~values.isnan()].unique()
        mean = float(moments.mean[place])
        spread = float(moments.spread[place])
        member_mean = float(member_means[place])
        if place in schema.categories or len(levels) == 2:
            yield _level_difference(schema, place, values, levels, is_member)
        elif spread > 0 and not np.isnan(member_mean):
            direction = "higher" if member_mean > mean else "lower"
            in_cluster = _value_text(schema, place, rounded(member_mean, spread))
            overall = _value_text(schema, place, rounded(mean, spread))
            words = f"{direction}, about {in_cluster} (overall {overall})"
            size = abs(member_mean - mean) / spread
            yield _Difference(size=size, place=place, words=words, values=values.numpy())


def _level_difference(
    schema: Schema, place: int, values: Tensor, levels: Tensor, is_member: ndarray
) -> _Difference:
    """The level of a column that is most over-represented among a cluster's members."""
    indicators = (values[:, None] == levels).double()
    member_shares = indicators[is_member].mean(0)
    shares = indicators.mean(0)
    deviations = torch.sqrt(shares * (1 - shares) + _LEVEL_VARIANCE_FLOOR)
    size, best = ((member_shares - shares) / deviations).max(0)

    level = _value_text(schema, place, float(levels[best]))
    words = f"{level} in {member_shares[best]:.0%} (overall {shares[best]:.0%})"
    return _Difference(
        size=float(size), place=place, words=words, values=indicators[:, best].numpy()
    )


def _value_text(schema: Schema, place: int, value: float) -> str:
    """A raw value as the user would write it."""
    spelled = in_words(schema, place, value)
    if isinstance(spelled, str):
        return display_name(spelled, _MAX_VALUE_LENGTH)
    if schema.sources[place].kind == "date":  # A year takes no thousands separator.
        return f"{spelled:.10g}"
    return f"{spelled:,.10g}"
