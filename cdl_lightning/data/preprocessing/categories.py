"""The step that turns a table's categories into columns of numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.preprocessing.steps import Step
from cdl_lightning.data.preprocessing.table_steps import (
    TWO_VALUE_STEP,
    overwhelming_deviation,
    rarity,
)
from cdl_lightning.data.schema import UNSEEN

# A category of many levels has a column for each of its commonest, and some that all levels share.
_N_COMMON_LEVELS = 32
_N_SHARED_COLUMNS = 32
# A category of up to this many levels has a column for each.
_MAX_ONE_HOT_LEVELS = _N_COMMON_LEVELS + _N_SHARED_COLUMNS
# The value of an indicator in a block that also has a column for rarity.
_HEIGHT_WITH_RARITIES = 0.7
# If new levels are no more likely than this, one of them deviates by twice its rarity.
_RARE_NEW_LEVELS = 0.005


@dataclass(frozen=True, eq=False)
class Categories(Step):
    """Replaces each category by a block of indicators. The blocks follow the other columns.

    Up to 64 levels are one-hot. Of more levels, the 32 commonest are. Another 32 columns then hold
    each level's target encoding, or with no labels a two-hot hash of each of the other levels.

    An unseen level makes its block missing. But with ``rarities``, as for a detector, each block
    ends in one more column that says how rare the level is, and only an empty cell is missing.
    """

    places: tuple[int, ...]
    """The input columns that hold categories."""
    n_levels: tuple[int, ...]
    """Each category's number of levels. That number also stands for an unseen level."""
    height: float
    """The value of an indicator that is on."""
    means: Tensor | None = None
    """The training mean of each column of the blocks, which is subtracted."""
    rarities: Tensor | None = None
    """For each category in turn: the rarity of each level, and then of an unseen one."""
    encodings: Tensor | None = None
    """For each category of many levels in turn: 32 numbers for each level and an unseen one."""
    identifiers: tuple[int, ...] = ()
    """The places whose indicators are all off, so that only an unseen level counts."""

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor | None, categories: Mapping[int, int]) -> Self:
        """Centred blocks, with target encodings if there are labels and many levels.

        Args:
            x: The training rows.
            targets: Their class numbers, or None.
            categories: The number of levels for each column that holds a category.
        """
        step = cls(tuple(categories), tuple(categories.values()), height=TWO_VALUE_STEP)
        if targets is not None:
            tables = [
                _target_encoding(x[:, place], targets, n_levels)
                for place, n_levels in categories.items()
                if n_levels > _MAX_ONE_HOT_LEVELS
            ]
            if tables:
                step = replace(step, encodings=torch.cat(tables))
        return replace(step, means=step._blocks(x).double().nanmean(0).nan_to_num())

    @classmethod
    def fit_with_rarities(
        cls, x: Tensor, categories: Mapping[int, int], identifiers: tuple[int, ...] = ()
    ) -> Self:
        """Blocks for a detector, which end in the level's rarity. Arguments are as in ``fit``."""
        rarities = []
        for place, n_levels in categories.items():
            level_rarities = _level_rarities(x[:, place], n_levels, n_columns=x.shape[1])
            if place in identifiers:
                level_rarities[:n_levels] = 0
                if (x[:, place] == UNSEEN).any():  # New names come all the time.
                    level_rarities[n_levels] = 0
            rarities.append(level_rarities)
        return cls(
            places=tuple(categories),
            n_levels=tuple(categories.values()),
            height=_HEIGHT_WITH_RARITIES,
            rarities=torch.cat(rarities),
            identifiers=tuple(place for place in identifiers if place in categories),
        )

    def __call__(self, x: Tensor) -> Tensor:
        blocks = self._blocks(x)
        if self.means is not None:
            blocks = blocks - self.means.to(x)
        return torch.cat([x[:, self._number_places(x.shape[1])], blocks], 1)

    def _blocks(self, x: Tensor) -> Tensor:
        """The blocks of all categories side by side, before they are centred."""
        blocks = []
        # Where the present category's entries begin in ``encodings`` and in ``rarities``.
        first_encoding = 0
        first_rarity = 0
        for place, n_levels in zip(self.places, self.n_levels, strict=True):
            levels = _level_numbers(x[:, place], n_levels)
            height = 0 if place in self.identifiers else self.height
            block = height * _indicators(levels, n_levels).to(x)
            if self.encodings is not None and n_levels > _MAX_ONE_HOT_LEVELS:
                encodings = self.encodings[first_encoding + levels].to(x)
                block[:, _N_COMMON_LEVELS:] = self.height * encodings
                first_encoding += n_levels + 1

            if self.rarities is None:
                is_missing = levels == n_levels
            else:
                rarities = self.rarities[first_rarity + levels].to(x)
                block = torch.cat([block, rarities[:, None]], 1)
                first_rarity += n_levels + 1
                is_missing = x[:, place].isnan()
            blocks.append(block.masked_fill(is_missing[:, None], torch.nan))
        return torch.cat(blocks, 1)

    def invert(self, x: Tensor) -> Tensor:
        """Each category gets the level with the largest indicator, of those that are one-hot."""
        n_numbers = x.shape[1] - sum(self._block_widths)
        n_inputs = n_numbers + len(self.places)
        raw = x.new_empty(len(x), n_inputs)
        raw[:, self._number_places(n_inputs)] = x[:, :n_numbers]

        indicators = x[:, n_numbers:]
        if self.means is not None:
            indicators = indicators + self.means
        blocks = indicators.split(self._block_widths, 1)
        for place, n_levels, block in zip(self.places, self.n_levels, blocks, strict=True):
            n_one_hot = n_levels if n_levels <= _MAX_ONE_HOT_LEVELS else _N_COMMON_LEVELS
            raw[:, place] = block[:, :n_one_hot].argmax(1)
        return raw

    def n_outputs(self, n_inputs: int) -> int:
        return n_inputs - len(self.places) + sum(self._block_widths)

    def sources(self, n_inputs: int) -> list[int]:
        """For each output column, the input column that it comes from."""
        sources = self._number_places(n_inputs)
        for place, width in zip(self.places, self._block_widths, strict=True):
            sources += [place] * width
        return sources

    @property
    def _block_widths(self) -> list[int]:
        has_rarity = self.rarities is not None
        return [block_width(n_levels, has_rarity) for n_levels in self.n_levels]

    def _number_places(self, n_inputs: int) -> list[int]:
        """The input columns that hold no category."""
        return sorted(set(range(n_inputs)) - set(self.places))


def block_width(n_levels: int, has_rarity: bool) -> int:
    """The number of columns that a category of so many levels becomes."""
    n_indicators = min(n_levels, _MAX_ONE_HOT_LEVELS)
    if has_rarity:
        return n_indicators + 1
    return n_indicators


def _level_numbers(column: Tensor, n_levels: int) -> Tensor:
    """A category's column as whole numbers, with ``n_levels`` for a missing or unseen level."""
    levels = column.nan_to_num(UNSEEN).round().long()
    return torch.where((levels >= 0) & (levels < n_levels), levels, n_levels)


def _indicators(levels: Tensor, n_levels: int) -> Tensor:
    """A one-hot or two-hot row of length 1 for each level, and zeros for an unseen one."""
    levels = levels[:, None]
    columns = torch.arange(block_width(n_levels, has_rarity=False))
    one_hot = levels == columns
    if n_levels <= _MAX_ONE_HOT_LEVELS:
        return one_hot

    # The two columns always differ, as the step from the first is between 1 and 31.
    first = levels % _N_SHARED_COLUMNS
    step = 1 + (levels // _N_SHARED_COLUMNS) % (_N_SHARED_COLUMNS - 1)
    second = (first + step) % _N_SHARED_COLUMNS
    shared_columns = columns - _N_COMMON_LEVELS
    two_hot = ((shared_columns == first) | (shared_columns == second)) * 0.5**0.5
    indicators = torch.where(levels < _N_COMMON_LEVELS, one_hot, two_hot)
    return indicators.masked_fill(levels == n_levels, 0)


def _target_encoding(column: Tensor, targets: Tensor, n_levels: int) -> Tensor:
    """Each level's class shares less the overall ones, shrunk by empirical Bayes.

    With the variances between and within the levels from a one-way ANOVA, the mean of a level with
    n rows is multiplied by ``n between / (n between + within)``. So a category that says nothing of
    the classes gets zeros. The result is (n_levels + 1, 32), and its last row is an unseen level's.
    """
    is_complete = (column >= 0) & (targets >= 0)
    levels = column[is_complete].round().long()
    y = _class_vectors(n_classes=int(targets.max()) + 1)[targets[is_complete]].double()
    y = y - y.mean(0)
    counts = levels.bincount(minlength=n_levels + 1).double()[:, None]
    sums = y.new_zeros(n_levels + 1, _N_SHARED_COLUMNS).index_add_(0, levels, y)
    level_means = sums / counts.clamp_min(1)

    n_present = int((counts > 0).sum())
    degrees_within = len(y) - n_present
    if n_present <= 1 or degrees_within <= 0:  # One of the two variances cannot be estimated.
        return 0 * level_means
    within = (y - level_means[levels]).square().sum() / degrees_within
    # Chance alone gives an F ratio of 1. Only what exceeds that by two standard errors counts.
    standard_error = (2 / n_present + 2 / degrees_within) ** 0.5
    squares_by_chance = within * (n_present - 1) * (1 + 2 * standard_error)
    squares_between = (counts * level_means.square()).sum()
    between = (squares_between - squares_by_chance).clamp_min(0) / len(y)
    return level_means * counts * between / (counts * between + within + 1e-12)


def _class_vectors(n_classes: int) -> Tensor:
    """A unit row of 32 numbers for each class: one-hot, or with more classes a fixed random one."""
    if n_classes <= _N_SHARED_COLUMNS:
        return torch.eye(n_classes, _N_SHARED_COLUMNS)
    generator = torch.Generator().manual_seed(0)
    return unit_rows(torch.randn(n_classes, _N_SHARED_COLUMNS, generator=generator))


def _level_rarities(column: Tensor, n_levels: int, n_columns: int) -> Tensor:
    """The rarity, as a z-score, of each level of a training column, and last of an unseen level.

    A level is rare only if it is so both against the commonest level and together with all levels
    that are no commoner. Where most rows have some rare level, no such level stands out.
    """
    counts = column[column >= 0].round().long().bincount(minlength=n_levels).double()
    n_unseen = (column < UNSEEN / 2).sum()
    # By Good and Turing, a new level is as likely as the levels that occur once are together.
    chance_of_new = ((counts == 1).sum() + n_unseen) / (counts.sum() + n_unseen).clamp_min(1)
    share_of_single = chance_of_new.clamp_min(0.5 / len(column))
    shares = torch.where(counts > 1, counts / counts.sum(), share_of_single)

    sorted_shares = shares.sort().values
    n_no_commoner = torch.searchsorted(sorted_shares, shares, right=True)
    tail_shares = sorted_shares.cumsum(0)[n_no_commoner - 1]
    rarities = torch.minimum(rarity(shares, shares.max()), rarity(tail_shares, 1))
    unseen_rarity = _unseen_rarity(chance_of_new, n_columns)
    return torch.cat([rarities, unseen_rarity.double()[None]])


def _unseen_rarity(chance_of_new: Tensor, n_columns: int) -> Tensor:
    """The rarity of an unseen level. It outweighs all else if training suggests no new levels."""
    if chance_of_new == 0:
        return torch.tensor(overwhelming_deviation(n_columns))
    if chance_of_new <= _RARE_NEW_LEVELS:
        return 2 * rarity(chance_of_new, 1)
    return rarity(chance_of_new, 1)
