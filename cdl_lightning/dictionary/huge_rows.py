"""Huge rows: the few that lie so far from the rest that they would decide any sum of squares.

The first token of a language model's context is one, and so is a row with a corrupt value.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from cdl_lightning.base.ranks import Ranks
from cdl_lightning.base.tensors import chunk_rows

ORDINARY_SHARE = 0.8
"""At least this share of the rows is ordinary. The radius is the distance that holds them."""
HUGE_RADII = 5
"""A row is huge if it is more than this many radii from the centre."""
NO_POSITION = -1
"""The position of a row that is no token of a context."""


class Bulk(NamedTuple):
    """The ball that holds most rows."""

    centre: Tensor
    radius: float
    """Infinite if nothing is known, so that no row is huge."""

    @classmethod
    def of(cls, x: Tensor, mask: Tensor | None, ranks: Ranks) -> Self:
        """The bulk of the rows of all ranks. ``x`` is zero where ``mask`` is False."""
        norms = torch.linalg.vector_norm(x, dim=1)
        is_short = norms <= _upper_quantile(_of_all_ranks(norms, ranks))
        centre = ColumnSums.of(x, mask, is_short, ranks).mean.to(x)

        all_distances = _of_all_ranks(distances_from(centre, x, mask), ranks)
        # If most rows are one and the same, as padding is, the others give the radius.
        is_median = all_distances == all_distances.median()
        if 2 * int(is_median.sum()) > len(all_distances):
            all_distances = all_distances[~is_median]
        return cls(centre, _upper_quantile(all_distances) or math.inf)

    def is_huge(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return distances_from(self.centre, x, mask) > HUGE_RADII * self.radius

    def shrunk(self, huge_rows: Tensor) -> Tensor:
        """The rows in their own directions, but no longer than the radius. NaN stays NaN."""
        rows = huge_rows.double()  # Their squares may overflow float32.
        norms = torch.linalg.vector_norm(rows.nan_to_num(), dim=1, keepdim=True)
        return (rows * (self.radius / norms).clamp_max(1)).to(huge_rows)


def distances_from(centre: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
    """Each row's distance over its observed entries. It is infinite where the squares overflow."""
    deviations = x - centre.to(x)
    if mask is not None:
        deviations.mul_(mask)
    return torch.linalg.vector_norm(deviations, dim=1)


def _of_all_ranks(values: Tensor, ranks: Ranks) -> Tensor:
    return torch.cat(ranks.collect(values.cpu()))


def _upper_quantile(values: Tensor) -> float:
    """The value that ``ORDINARY_SHARE`` of them do not exceed; infinite if there are none."""
    if not len(values):
        return math.inf
    return float(values.kthvalue(math.ceil(ORDINARY_SHARE * len(values))).values)


class ColumnSums(NamedTuple):
    """Each column's sum and its number of observed entries, in float64."""

    totals: Tensor
    counts: Tensor

    @classmethod
    def of(cls, x: Tensor, mask: Tensor | None, is_chosen: Tensor, ranks: Ranks) -> Self:
        """Over the chosen rows of all ranks. ``x`` is zero where ``mask`` is False."""
        counts = is_chosen.sum().expand(x.shape[1]) if mask is None else mask[is_chosen].sum(0)
        # In float32 the mean's last bits would depend on how the rows are divided among the ranks.
        totals = x.new_zeros(x.shape[1], dtype=torch.float64)
        size = chunk_rows(x.shape[1])
        for rows, weights in zip(x.split(size), is_chosen.split(size), strict=True):
            totals += weights.double() @ rows.double()
        return cls(ranks.sum(totals), ranks.sum(counts.double()))

    def plus(self, other: Self) -> Self:
        """The sums over the rows of both, on the other's device."""
        totals = self.totals.to(other.totals) + other.totals
        counts = self.counts.to(other.counts) + other.counts
        return type(self)(totals, counts)

    @property
    def mean(self) -> Tensor:
        """It is zero in a column that was never observed."""
        return self.totals / self.counts.clamp_min(1)


@dataclass
class HugeRowTally:
    """How many rows of a stream were huge, and where in their contexts they stood."""

    n_rows: int = 0
    by_position: dict[int, int] = field(default_factory=dict)

    def add(self, is_huge: Tensor, positions: Tensor, ranks: Ranks) -> None:
        """Count the rows of all ranks."""
        self.n_rows += ranks.count(len(is_huge))
        huge_positions = _of_all_ranks(positions.to(is_huge.device)[is_huge], ranks)
        self.by_position = dict(Counter(self.by_position) + Counter(huge_positions.tolist()))

    @property
    def notes(self) -> list[str]:
        n_huge = sum(self.by_position.values())
        if not n_huge:
            return []
        sentences = [describe_huge_rows(n_huge, self.n_rows, "training")]
        [(position, count)] = Counter(self.by_position).most_common(1)
        if position != NO_POSITION and 2 * count > n_huge:
            place = "the first token of a context" if position == 0 else "a token"
            sentences.append(f"In {count:,} of those cases it was {place} (position {position}).")
        sentences.append(
            "Huge rows were left out of the score and of any mean, and the atoms learned them "
            "at an ordinary length."
        )
        return [" ".join(sentences)]


def describe_huge_rows(n_huge: int, n_rows: int, purpose: str) -> str:
    verb = "was" if n_huge == 1 else "were"
    return (
        f"{n_huge:,} of the {n_rows:,} {purpose} rows {verb} huge: over {HUGE_RADII} times as far "
        f"from the centre as {ORDINARY_SHARE:.0%} of the rows are."
    )
