"""Rows that are copies of one another, and so must stay on one side of every split."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from cdl_lightning.base.seeds import numpy_stream


def row_hashes(rows: ndarray) -> ndarray:
    """64 bits for each row, the same whatever the type in which its values come."""
    bits = np.where(np.isnan(rows), np.inf, rows + 0.0).astype(np.float64).view(np.uint64)
    factors = numpy_stream(0, "hashes").integers(2**63, size=rows.shape[1], dtype=np.uint64)
    return (bits ^ (bits >> np.uint64(31))) @ (2 * factors + 1)


def repeat_by_chance(distinct: ndarray, repeats: ndarray) -> bool:
    """Whether columns have so few values that new rows, too, would repeat earlier ones.

    Args:
        distinct: A sample of the different rows.
        repeats: How often each of the different rows stands.
    """
    if len(repeats) <= min(50, repeats.sum() / 10):
        return True
    # Copying repeats rows about equally often; chance repeats a few very often and most never.
    least = 1e-4 if repeats.max() > 20 * np.median(repeats) else 0.3
    n, twins = len(distinct), float(len(repeats))
    for column in distinct.T:  # A row's expected twins, were the columns independent.
        counts = np.unique(column, return_counts=True)[1]
        if (twins := twins * int(counts @ (counts - 1)) / max(n * (n - 1), 1)) < least:
            return False
    return True


class Reordered:
    """The rows ``order`` of ``source``, which are not copied."""

    def __init__(self, source: Any, order: ndarray) -> None:
        self.source, self.order, self.shape = source, order, (len(order), source.shape[1])

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: ndarray) -> ndarray:
        return self.source[self.order[index]]


def repeats_for(weights: ndarray, targets: ndarray, rng: np.random.Generator) -> ndarray:
    """How often to repeat each row, in proportion to its weight.

    Small whole numbers are taken as they are. Otherwise a typical row of the lightest class stands
    once or twice, fractions are rounded at random, and the heaviest are cut back to a budget.
    """
    if not (weights % 1).any() and weights.mean() <= 4:
        return weights.astype(np.int64)
    lightest = min(np.median(weights[targets == group]) for group in np.unique(targets))
    repeats, budget = weights / max(weights.min(), lightest / 2), max(4 * len(weights), 20_000)
    while repeats.sum() > budget:
        repeats = repeats.clip(max=0.8 * repeats.max())
    return np.floor(repeats + rng.random(len(weights))).astype(np.int64)
