"""The highest of a few linear scores of each row, in one pass over the rows."""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import threads
from cdl_lightning.kernels.jit import kernel
from cdl_lightning.kernels.products import GROUP_ATOMS, correlate_four
from cdl_lightning.kernels.rowwise import dot

UNDECIDED = -1
# So many rows stay in the first cache while all scores are computed.
_BLOCK_ROWS = 48
_ROWS_PER_SPAN = 2**13
# Reading a number from memory takes as long as this many multiply-adds.
_READING_COST = 30


def highest_scores(x: ndarray, weights: ndarray, intercepts: ndarray, limit: float) -> ndarray:
    """``argmax(x @ weights.T + intercepts, axis=1)``, for contiguous arrays of one float type.

    A row that holds NaN, or is longer than ``limit``, gets ``UNDECIDED``.
    """
    winners = np.empty(len(x), np.int64)

    def work(spans: threads.Spans) -> None:
        rows = np.arange(_BLOCK_ROWS)
        scores = np.empty((_BLOCK_ROWS, len(weights) + GROUP_ATOMS), x.dtype)
        for start, stop in spans:
            _find_winners(x[start:stop], weights, intercepts, limit, rows, scores, winners[start:])

    threads.share(work, len(x), _ROWS_PER_SPAN, cost=x.size * (len(weights) + _READING_COST))
    return winners


@kernel
def _find_winners(
    x: ndarray,
    weights: ndarray,
    intercepts: ndarray,
    limit: float,
    rows: ndarray,
    scores: ndarray,
    out: ndarray,
) -> None:
    """``rows`` is 0, 1, 2, ... for a block, and ``scores`` has room for its products."""
    for start in range(0, len(x), len(rows)):
        block = x[start : start + len(rows)]
        for first in range(0, len(weights), GROUP_ATOMS):
            correlate_four(block, rows[: len(block)], weights, first, scores)
        for i in range(len(block)):
            winner = 0
            highest = -np.inf
            for k in range(len(weights)):
                score = scores[i, k] + intercepts[k]
                winner = k if score > highest else winner
                highest = max(highest, score)
            out[start + i] = winner if dot(block, i, block, i) <= limit**2 else UNDECIDED
