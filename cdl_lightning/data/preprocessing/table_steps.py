"""The steps that bring a table's columns of numbers to one scale. Categories pass through."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.data.preprocessing.steps import Step
from cdl_lightning.data.schema import UNSEEN, Schema
from cdl_lightning.data.statistics import column_moments, without_wild_cells

TWO_VALUE_STEP = 1.4
"""The distance between the two values of a warped column, or of a category's indicator."""

# A warp has its knots at these quantiles, which lie closer together in the tails.
_LOW_QUANTILES = (0.0, 0.001, 0.003, 0.01, 0.02)
_MIDDLE_QUANTILES = tuple(k / 24 for k in range(1, 24))
_HIGH_QUANTILES = tuple(1 - quantile for quantile in reversed(_LOW_QUANTILES))
_QUANTILES = _LOW_QUANTILES + _MIDDLE_QUANTILES + _HIGH_QUANTILES
# Its z-scores grow only as their logarithm from about the first size on, and stop at the second.
_Z_SCORE_SOFTNESS = 3
_MAX_Z_SCORE = 6
# The rank's share in the blend with the z-score.
_RANK_SHARE = 0.25

# The bulk of a column lies between these quantiles. A Gaussian's reaches 2.3 spreads either way.
_BULK_QUANTILES = [0.01, 0.99]
_GAUSSIAN_REACH = 2.3
# Past the end of a shorter bulk, distance counts up to this many times.
_MAX_SLOPE = 4
_TWO_VALUE_SOFTNESS = 10.0
# At this softness, nothing is clipped.
_NO_CLIPPING = 1e12
# The square of a larger float64 could overflow.
_LARGEST_SQUARED = 1e150
# A constant column has changed if a value differs by this share of the constant.
_MIN_RELATIVE_CHANGE = 1e-6
# A level is fairly common down to e ** -1.5, or 22%, of the commonest one's share.
_COMMON_LOG_RATIO = 1.5


@dataclass(frozen=True, eq=False)
class Warp(Step):
    """Maps each column by a rising, piecewise linear function, which is flat beyond its knots.

    The function is three parts a softly clipped z-score and one part the rank, scaled to a mean of
    0 and a spread of 1. A column of two values gets a step of 1.4 instead of that spread, so that
    a rare value is not blown up.
    """

    knots: Tensor
    """Quantiles of each training column, (columns, knots)."""
    values: Tensor
    """What each knot is mapped to."""

    @classmethod
    def fit(cls, x: Tensor, categories: Mapping[int, int]) -> Self:
        """Fit to training rows ``x``. ``categories`` is the schema's, and those columns stay."""
        knots, ranks = _knots_and_ranks(x)
        mean, spread = column_moments(x)
        scaled = ((knots - mean[:, None]) / (_Z_SCORE_SOFTNESS * spread[:, None])).nan_to_num()
        z_scores = (_Z_SCORE_SOFTNESS * scaled.asinh()).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        values = (1 - _RANK_SHARE) * z_scores + _RANK_SHARE * ranks
        values = _standardised_values(x, knots, values)

        for place, n_levels in categories.items():
            identity = torch.linspace(UNSEEN, n_levels, knots.shape[1])
            knots[place] = identity
            values[place] = identity
        return cls(knots, values)

    def __call__(self, x: Tensor) -> Tensor:
        return _interpolate(x, self.knots, self.values)

    def invert(self, x: Tensor) -> Tensor:
        return _interpolate(x, knots=self.values, values=self.knots)


def _knots_and_ranks(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's quantiles, and their ranks in it, both (columns, knots).

    Tied cells share their middle rank. Ranks run from 0 to the root of 12, for a spread of 1.
    """
    # Missing cells become infinite, and so come last.
    sorted_columns = x.double().T.nan_to_num(torch.inf).sort().values.contiguous()
    n_observed = (~x.isnan()).sum(0).clamp_min(1)[:, None]
    positions = (torch.tensor(_QUANTILES) * (n_observed - 1)).round().long()
    knots = sorted_columns.gather(1, positions).nan_to_num(posinf=0)

    n_below = torch.searchsorted(sorted_columns, knots)
    n_up_to = torch.searchsorted(sorted_columns, knots, right=True)
    ranks = math.sqrt(12) * (n_below + n_up_to) / (2 * n_observed)
    return knots, ranks


def _standardised_values(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """The knots' ``values``, shifted and scaled so that the warped ``x`` has mean 0 and spread 1.

    A column of two values is scaled to a step of ``TWO_VALUE_STEP`` instead.
    """
    warped = _interpolate(x.double(), knots, values)
    mean = warped.nanmean(0).nan_to_num()
    spread = (warped - mean).square().nanmean(0).sqrt()

    is_two_valued = ((x == knots[:, 0]) | (x == knots[:, -1]) | x.isnan()).all(0)
    value_range = values[:, -1] - values[:, 0]
    divisor = torch.where(is_two_valued, value_range / TWO_VALUE_STEP, spread)
    divisor = torch.where(divisor > 0, divisor, 1)
    return (values - mean[:, None]) / divisor[:, None]


def _interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """``np.interp(x[:, j], knots[j], values[j])`` for all columns j at once. Knots may repeat."""
    columns = x.double().T.clamp(knots[:, :1], knots[:, -1:]).contiguous()
    upper = torch.searchsorted(knots, columns).clamp_(1, knots.shape[1] - 1)
    lower = upper - 1

    lower_knots = knots.gather(1, lower)
    widths = knots.gather(1, upper) - lower_knots
    fractions = (columns - lower_knots) / torch.where(widths > 0, widths, 1)
    interpolated = values.gather(1, lower).lerp(values.gather(1, upper), fractions)
    return interpolated.T.to(x).contiguous()


def rarity(shares: Tensor, commonest: Tensor | float) -> Tensor:
    """The z-score that is about as rare as a level with this share; 0 for any fairly common one.

    A Gaussian's density at z is ``exp(-z ** 2 / 2)`` of its peak. This solves for z with the ratio
    of the level's share to that of the ``commonest``, less an allowance for fairly common levels.
    """
    log_ratios = (commonest / shares).log()
    return (2 * (log_ratios - _COMMON_LOG_RATIO)).clamp_min(0).sqrt()


def overwhelming_deviation(n_columns: int) -> float:
    """A deviation well above the length of an ordinary row, which is the root of its width."""
    return 4 + 4 * math.sqrt(n_columns)


@dataclass(frozen=True, eq=False)
class Deviations(Step):
    """For a detector: how far each cell is from its column's median, in spreads, softly clipped.

    Past the end of a skewed column's short side, such as below zero for an amount, distance counts
    for more. In a column of two values, the rarer one deviates by its rarity. In a column that was
    constant, any change outweighs all other columns, whatever its units.
    """

    centre: Tensor
    spread: Tensor
    """0 for a column that was constant."""
    ends: Tensor
    """(2, columns): where the bulk of each column begins and ends, in spreads from the centre."""
    slopes: Tensor
    """(2, columns): what a spread counts for below the bulk, and above it."""
    softness: Tensor
    """For each column, the size from which deviations grow only as their logarithm."""
    fault_codes: tuple[tuple[int, float], ...] = ()
    """Pairs of a column and a value, such as -999, that counts as missing."""
    numeric_ids: tuple[int, ...] = ()
    """The columns whose numbers are ids, and so never deviate."""

    @classmethod
    def fit(
        cls,
        x: Tensor,
        softness: float,
        schema: Schema,
        identifiers: tuple[int, ...] = (),
        fault_codes: tuple[tuple[int, float], ...] = (),
    ) -> Self:
        """Fit to training rows ``x``. The other arguments are as in ``Preprocessing``."""
        x = x.double().masked_fill(holds_fault_code(x, fault_codes), torch.nan)
        without_wild = without_wild_cells(x)
        centre = without_wild.nanmedian(0).values.nan_to_num()
        spread, is_two_valued = _deviation_units(x, centre)

        z_scores = ((without_wild - centre) / spread).nan_to_num(nan=0, posinf=0, neginf=0)
        ends = torch.from_numpy(np.quantile(z_scores, _BULK_QUANTILES, axis=0))
        slopes = (_GAUSSIAN_REACH / ends.abs()).square().clamp(1, _MAX_SLOPE)
        step = cls(
            centre=centre,
            spread=spread,
            ends=ends,
            slopes=slopes.masked_fill(is_two_valued, 1),
            softness=torch.where(is_two_valued, _TWO_VALUE_SOFTNESS, softness).double(),
            fault_codes=fault_codes,
            numeric_ids=tuple(place for place in identifiers if place not in schema.categories),
        )
        step._pass_through(list(schema.categories))
        for place, part in schema.calendar.items():
            step._allow_later_dates(place, part, x[:, place])
        return step

    def _pass_through(self, places: list[int]) -> None:
        """During a fit, set these columns' parameters so that the step leaves them as they are."""
        self.centre[places] = 0
        self.spread[places] = 1
        self.slopes[:, places] = 1
        self.softness[places] = _NO_CLIPPING

    def _allow_later_dates(self, place: int, part: str, column: Tensor) -> None:
        """During a fit, set the parameters of one part of a date so that a later day is usual.

        New rows come from later days. So the month and the day count little, whichever of them
        training had, and a year counts only if it is earlier than those of training.
        """
        if part == "year":  # An earlier year counts 500 / 1000 for each year, a later one 1 / 1000.
            self.centre[place] = column.nanquantile(_BULK_QUANTILES[0])
            self.spread[place] = 1000
            self.ends[:, place] = 0
            self.slopes[:, place] = torch.tensor([500, 1])
        elif part in ("month", "day"):  # The whole cycle spans one spread.
            cycle_length = 12 if part == "month" else 31
            self.centre[place] = (1 + cycle_length) / 2
            self.spread[place] = cycle_length
            self.slopes[:, place] = 1

    def __call__(self, x: Tensor) -> Tensor:
        offsets = x.double() - self.centre
        if self.fault_codes:
            offsets.masked_fill_(holds_fault_code(x, self.fault_codes), torch.nan)
        scores = self._with_tail_slopes(offsets / self.spread, self.slopes)
        deviations = _asinh(scores.div_(self.softness)).mul_(self.softness)

        was_constant = self.spread == 0
        if was_constant.any():  # Only the sign of a change counts.
            changes = offsets[:, was_constant]
            has_changed = changes.abs() > _MIN_RELATIVE_CHANGE * self.centre[was_constant].abs()
            signs = changes.sign() * has_changed + 0 * changes  # The last term keeps NaN.
            deviations[:, was_constant] = signs * overwhelming_deviation(x.shape[1])
        if self.numeric_ids:
            deviations[:, list(self.numeric_ids)] = 0
        return deviations.to(x)

    def invert(self, x: Tensor) -> Tensor:
        scores = self.softness * (x / self.softness).sinh()
        return self.centre + self._with_tail_slopes(scores, 1 / self.slopes) * self.spread

    def _with_tail_slopes(self, z_scores: Tensor, slopes: Tensor) -> Tensor:
        """The z-scores, with their excess below and above the bulk multiplied by these slopes."""
        low_end, high_end = self.ends
        low_slope, high_slope = slopes
        within_bulk = z_scores.clamp(low_end, high_end)
        excess = z_scores - within_bulk
        within_bulk.addcmul_(excess.clamp_max(0), low_slope)
        return within_bulk.addcmul_(excess.clamp_min_(0), high_slope)


def _asinh(x: Tensor) -> Tensor:
    """``log1p(|x| + x^2 / (1 + sqrt(1 + x^2)))`` with x's sign. Torch's own is not vectorised."""
    sizes = x.abs().clamp_max_(_LARGEST_SQUARED)
    squares = sizes.square()
    return sizes.addcdiv_(squares, (1 + squares).sqrt_().add_(1)).log1p_().copysign_(x)


def holds_fault_code(raw: Tensor, fault_codes: tuple[tuple[int, float], ...]) -> Tensor:
    """Whether each cell holds one of its column's codes, in whichever float type it came."""
    is_code = torch.zeros(raw.shape, dtype=torch.bool, device=raw.device)
    for place, code in fault_codes:
        is_code[:, place] |= raw[:, place].float() == code
    return is_code


class _Units(NamedTuple):
    spread: Tensor
    is_two_valued: Tensor


def _deviation_units(x: Tensor, centre: Tensor) -> _Units:
    """For each column, the distance from its ``centre`` that counts as a deviation of 1.

    As a rule it is the standard deviation. In a column of two values, it is such that the rarer
    deviates by ``sqrt(1 + rarity ** 2)``. It is 0 if only a few stray cells differ from the others.
    """
    # Both tolerances allow for rounding.
    is_off_centre = (x - centre).abs() > 1e-12 * centre.abs()
    offsets = torch.where(is_off_centre, x - centre, torch.nan)
    mean_offset = offsets.nanmean(0)
    offsets_differ = ((offsets - mean_offset).abs() > 1e-9 * mean_offset.abs()).any(0)
    n_off_centre = is_off_centre.sum(0)
    is_two_valued = (n_off_centre > 0) & ~offsets_differ

    share_off_centre = n_off_centre / (~x.isnan()).sum(0)
    rarer_deviation = (1 + rarity(share_off_centre, 1 - share_off_centre).square()).sqrt()
    two_value_spread = mean_offset.abs() / rarer_deviation
    spread = torch.where(is_two_valued, two_value_spread, column_moments(x).spread).nan_to_num()

    max_stray_cells = min(3, len(x) // 100)
    varies = is_two_valued | (n_off_centre > max_stray_cells)
    return _Units(torch.where(varies, spread, 0), is_two_valued)
