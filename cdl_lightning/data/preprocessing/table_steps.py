"""The steps that are particular to tables. Those for numbers leave the columns ``skip`` alone."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.preprocessing.steps import Step
from cdl_lightning.data.schema import UNSEEN
from cdl_lightning.data.statistics import column_moments, without_wild_cells

_TAIL = (0.0, 0.001, 0.003, 0.01, 0.02)
_QUANTILES = (*_TAIL, *(k / 24 for k in range(1, 24)), *(1 - q for q in reversed(_TAIL)))
# A category takes at most twice this many columns.
_OWN_COLUMNS = 32


@dataclass(frozen=True, eq=False)
class Warp(Step):
    """Maps each column along a rising line through ``knots`` and ``values``, level beyond them.

    It is three parts a softly clipped z-score and one part the rank, with a spread of 1. A column
    of two values gets a step of 1.4, so that a rare category is not blown up.
    """

    knots: Tensor
    values: Tensor

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor | None, **settings: Any) -> Self:
        ordered = x.double().T.nan_to_num(torch.inf).sort().values.contiguous()
        counts = (~x.isnan()).sum(0).clamp_min(1)[:, None]
        places = (torch.tensor(_QUANTILES) * (counts - 1)).round().long()
        knots = ordered.gather(1, places).nan_to_num(posinf=0)
        mean, spread = (moment[:, None] for moment in column_moments(x))
        scores = 3 * ((knots - mean) / (3 * spread)).nan_to_num().asinh().clamp(-2, 2)
        below, upto = (torch.searchsorted(ordered, knots, right=side) for side in (False, True))
        values = 0.75 * scores + 0.25 * math.sqrt(12) * (below + upto) / (2 * counts)
        warped, low, high = cls(knots, values)(x.double()), knots[:, 0], knots[:, -1]
        mean = warped.nanmean(0).nan_to_num()
        spread = (warped - mean).square().nanmean(0).sqrt()
        two_valued = ((x == low) | (x == high) | x.isnan()).all(0)
        spread = torch.where(two_valued, (values[:, -1] - values[:, 0]) / 1.4, spread)
        values = (values - mean[:, None]) / torch.where(spread > 0, spread, 1)[:, None]
        for place, n_levels in settings["skip"].items():
            knots[place] = values[place] = torch.linspace(UNSEEN, n_levels, knots.shape[1])
        return cls(knots, values)

    def __call__(self, x: Tensor) -> Tensor:
        return _interpolate(x, self.knots, self.values)

    def invert(self, x: Tensor) -> Tensor:
        return _interpolate(x, self.values, self.knots)


def _interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    columns = x.double().T.clamp(knots[:, :1], knots[:, -1:]).contiguous()
    right = torch.searchsorted(knots, columns).clamp_(1, knots.shape[1] - 1)
    start, end = knots.gather(1, right - 1), knots.gather(1, right)
    along = (columns - start) / torch.where(end > start, end - start, 1)
    return values.gather(1, right - 1).lerp(values.gather(1, right), along).T.to(x).contiguous()


def rarity(shares: Tensor, commonest: Tensor | float) -> Tensor:
    """The z-score that is about as rare as a level with this share; 0 for any fairly common one."""
    return (2 * ((commonest / shares).log() - 1.5)).clamp_min(0).sqrt()


def unheard_of(n_columns: int) -> float:
    """A deviation that no ordinary row of this width adds up to."""
    return 4 + 4 * math.sqrt(n_columns)


@dataclass(frozen=True, eq=False)
class Deviations(Step):
    """How far each cell is from its column's median, in spreads, softly clipped.

    Past the end of a skewed column's short side, distance counts for more. A column of two values
    deviates by the rarity of the rarer. One that was constant deviates beyond all others by any
    change, whatever its units.
    """

    centre: Tensor
    spread: Tensor
    ends: Tensor
    """Two rows: where the bulk of each column begins and ends, in spreads from the centre."""
    slopes: Tensor
    """What a spread counts for, past each of those."""
    softness: Tensor
    """For each column, the size from which deviations grow only as their logarithm."""

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor | None, **settings: Any) -> Self:
        x, skip = x.double(), list(settings["skip"])
        tame, spread = without_wild_cells(x), column_moments(x)[1]
        centre = tame.nanmedian(0).values.nan_to_num()
        others = torch.where((x - centre).abs() > 1e-12 * centre.abs(), x - centre, torch.nan)
        n_others, gap = (~others.isnan()).sum(0), others.nanmean(0)
        two_valued = ~((others - gap).abs() > 1e-9 * gap.abs()).any(0) & (n_others > 0)
        share = n_others / (~x.isnan()).sum(0)
        step = gap.abs() / (1 + rarity(share, 1 - share).square()).sqrt()
        varies = two_valued | (n_others > min(3, len(x) // 100))  # A few stray cells do not count.
        spread = torch.where(two_valued, step, spread).nan_to_num() * varies
        scores = ((tame - centre) / spread).nan_to_num(0, 0, 0)
        ends = torch.from_numpy(np.quantile(scores, [0.01, 0.99], axis=0))
        # A Gaussian's bulk reaches 2.3 spreads either way.
        slopes = (2.3 / ends.abs()).square().clamp(1, 4).masked_fill(two_valued, 1)
        softness = torch.where(two_valued, 10.0, settings["softness"]).double()
        centre[skip], spread[skip], slopes[:, skip], softness[skip] = 0, 1, 1, 1e12
        # New rows come from later days: only a year before the first is unusual, by its distance.
        for place, part in settings["calendar"].items():
            if part == "year":
                centre[place], spread[place] = x[:, place].nanquantile(0.01), 1000
                ends[:, place], slopes[:, place] = 0, torch.tensor([500, 1])
            elif part in ("month", "day"):
                centre[place], spread[place] = (6.5, 12) if part == "month" else (16, 31)
                slopes[:, place] = 1
        return cls(centre, spread, ends, slopes, softness)

    def __call__(self, x: Tensor) -> Tensor:
        away = x.double() - self.centre
        changed = away.sign() * (away.abs() > 1e-6 * self.centre.abs()) + 0 * away
        scores = self._bent(away / self.spread, self.slopes)
        scores = self.softness * torch.from_numpy(np.arcsinh((scores / self.softness).numpy()))
        return torch.where(self.spread > 0, scores, changed * unheard_of(x.shape[1])).to(x)

    def invert(self, x: Tensor) -> Tensor:
        scores = self._bent(self.softness * (x / self.softness).sinh(), 1 / self.slopes)
        return self.centre + scores * self.spread

    def _bent(self, scores: Tensor, slopes: Tensor) -> Tensor:
        within = scores.clamp(*self.ends)
        return within + (scores - within) * torch.where(scores < within, slopes[0], slopes[1])


@dataclass(frozen=True, eq=False)
class Categories(Step):
    """Keeps the other columns, and appends a block of centred indicators for each category.

    Of many levels, the commonest have a column each. Another 32 columns hold the levels' target
    encodings; or with no labels, two of them stand for each other level. An unseen level is
    missing; but with ``rarities``, each block ends in one more column, which says how rare it is.
    """

    places: tuple[int, ...]
    n_levels: tuple[int, ...]
    height: float
    means: Tensor | None = None
    rarities: Tensor | None = None
    """For each category in turn: that of each level, and then of an unseen one."""
    encodings: Tensor | None = None
    """For each category of many levels in turn: 32 numbers for each level and an unseen one."""

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor | None, **settings: Any) -> Self:
        places, n_levels = tuple(settings["levels"]), tuple(settings["levels"].values())
        if not settings["by_rarity"]:
            step = cls(places, n_levels, 1.4)
            many = {p: n for p, n in settings["levels"].items() if n > 2 * _OWN_COLUMNS}
            if many and targets is not None:
                tables = [_target_encoding(x[:, place], targets, n) for place, n in many.items()]
                step = replace(step, encodings=torch.cat(tables))
            blocks = step(x)[:, x.shape[1] - len(places) :]
            return replace(step, means=blocks.double().nanmean(0).nan_to_num())
        rarities = []
        for place, n in zip(places, n_levels, strict=True):
            counts = x[:, place][x[:, place] >= 0].round().long().bincount(minlength=n).double()
            # Where many levels are very rare, a new one is nothing special (Good and Turing).
            n_unseen = (x[:, place] < -0.5).sum()
            novel = ((counts == 1).sum() + n_unseen) / (counts.sum() + n_unseen).clamp_min(1)
            shares = torch.where(counts > 1, counts / counts.sum(), novel.clamp_min(0.5 / len(x)))
            ordered = shares.sort().values
            as_rare = ordered.cumsum(0)[torch.searchsorted(ordered, shares, right=True) - 1]
            own = rarity(shares, shares.max()).minimum(rarity(as_rare, 1))
            unseen = rarity(novel, 1) * (1 if novel > 0.005 else 2)
            unseen = unseen if novel else torch.tensor(unheard_of(x.shape[1]))
            rarities += [own, unseen.double()[None]]
        return cls(places, n_levels, 0.7, None, torch.cat(rarities))

    def __call__(self, x: Tensor) -> Tensor:
        blocks, start, encoded = [], 0, 0
        for place, n in zip(self.places, self.n_levels, strict=True):
            level = x[:, place].nan_to_num(UNSEEN).round().long()[:, None]
            level = torch.where((level >= 0) & (level < n), level, n)
            block, missing = self.height * _indicators(level, n).to(x), level == n
            if self.encodings is not None and n > 2 * _OWN_COLUMNS:
                block[:, _OWN_COLUMNS:] = self.height * self.encodings[encoded + level[:, 0]].to(x)
                encoded += n + 1
            if self.rarities is not None:
                block = torch.cat([block, self.rarities[start + level].to(x)], 1)
                missing, start = x[:, place, None].isnan(), start + n + 1
            blocks.append(block.masked_fill(missing, torch.nan))
        indicators = torch.cat(blocks, 1) - (0 if self.means is None else self.means.to(x))
        return torch.cat([x[:, self._numbers(x.shape[1])], indicators], 1)

    def invert(self, x: Tensor) -> Tensor:
        """A category gets the likeliest of the levels that have a column of their own."""
        n_numbers = x.shape[1] - sum(self._widths)
        rows = x.new_empty(len(x), n_numbers + len(self.places))
        rows[:, self._numbers(rows.shape[1])] = x[:, :n_numbers]
        indicators = x[:, n_numbers:] + (0 if self.means is None else self.means)
        blocks = indicators.split(self._widths, 1)
        for place, n, block in zip(self.places, self.n_levels, blocks, strict=True):
            rows[:, place] = block[:, : n if n <= 2 * _OWN_COLUMNS else _OWN_COLUMNS].argmax(1)
        return rows

    def sources(self, n_inputs: int) -> list[int]:
        blocks = zip(self.places, self._widths, strict=True)
        return self._numbers(n_inputs) + [place for place, width in blocks for _ in range(width)]

    def n_outputs(self, n_inputs: int) -> int:
        return n_inputs - len(self.places) + sum(self._widths)

    @property
    def _widths(self) -> list[int]:
        return [block_width(n, self.rarities is not None) for n in self.n_levels]

    def _numbers(self, n_inputs: int) -> list[int]:
        return sorted(set(range(n_inputs)) - set(self.places))


def _target_encoding(levels: Tensor, targets: Tensor, n_levels: int) -> Tensor:
    """Each level's class shares less the overall ones, shrunk by empirical Bayes.

    The variance between the levels is estimated by one-way ANOVA, so a category that says nothing
    of the classes gets zeros. Of many classes, a random projection is taken.
    """
    known = (levels >= 0) & (targets >= 0)
    level, n_classes = levels[known].round().long(), int(targets.max()) + 1
    generator, codes = torch.Generator().manual_seed(0), torch.eye(n_classes, _OWN_COLUMNS)
    if n_classes > _OWN_COLUMNS:
        codes = unit_rows(torch.randn(codes.shape, generator=generator))
    y = codes[targets[known]].double()
    y, counts = y - y.mean(0), level.bincount(minlength=n_levels + 1).double()[:, None]
    means = y.new_zeros(n_levels + 1, _OWN_COLUMNS).index_add_(0, level, y) / counts.clamp_min(1)
    n_seen = int((counts > 0).sum())
    if not 1 < n_seen < len(y):
        return 0 * means
    within = (y - means[level]).square().sum() / (len(y) - n_seen)
    by_chance = within * (n_seen - 1) * (1 + 2 * (2 / n_seen + 2 / (len(y) - n_seen)) ** 0.5)
    between = ((counts * means.square()).sum() - by_chance).clamp_min(0) / len(y)
    return means * counts * between / (counts * between + within + 1e-12)


def block_width(n_levels: int, by_rarity: bool) -> int:
    return min(n_levels, 2 * _OWN_COLUMNS) + by_rarity


def _indicators(level: Tensor, n_levels: int) -> Tensor:
    """Of a column of levels, in which ``n_levels`` stands for none."""
    own, columns = _OWN_COLUMNS, torch.arange(block_width(n_levels, False))
    if n_levels <= 2 * own:
        return level == columns
    first = level % own
    second = (first + 1 + (level // own) % (own - 1)) % own
    shared = ((first + own == columns) | (second + own == columns)) * 0.5**0.5
    return torch.where(level < own, level == columns, shared) * (level < n_levels)
