"""Rows that are copies of one another, and so must stay on one side of every split."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from cdl_lightning.base.seeds import numpy_stream


def row_hashes(rows: ndarray) -> ndarray:
    """64 bits for each row, the same whatever the type in which its values come."""
    bits = np.where(np.isnan(rows), np.inf, rows + 0.0).astype(np.float64).view(np.uint64)
    factors = numpy_stream(0, "hashes").integers(2**63, size=rows.shape[1], dtype=np.uint64)
    return (bits ^ (bits >> np.uint64(31))) @ (2 * factors + 1)


def repeat_by_chance(distinct: ndarray, n_distinct: int) -> bool:
    """Whether columns have so few values that new rows, too, would repeat earlier ones.

    ``distinct`` is a sample of the ``n_distinct`` different rows.
    """
    n, expected = len(distinct), float(n_distinct)
    for column in distinct.T:
        counts = np.unique(column, return_counts=True)[1]
        if (expected := expected * int(counts @ (counts - 1)) / max(n * (n - 1), 1)) < 0.05:
            return False
    return True


def repeats_for(weights: ndarray, rng: np.random.Generator) -> ndarray:
    """How often to repeat each row, in proportion to its weight: about four times at most, in the
    mean. Small whole numbers are taken as they are, and other weights are rounded at random."""
    given = weights[weights > 0]
    whole = not (given % 1).any() and given.mean() <= 4
    unit = 1 if whole else max(given.min(), given.mean() / 4)
    return np.floor(weights / unit + rng.random(len(weights))).astype(np.int64)
