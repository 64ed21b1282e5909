"""Scanning every code for the rows that score highest with a query.

A row's score is ``weight * (query · mean + Σ level * (query · atom))`` over its slots. A query's
products with the atoms and the mean are computed once, and then looked up for every row.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from cdl_lightning.kernels import packed, simd, threads
from cdl_lightning.search.codec import WEIGHTS, Codec

# A batch has one query for each float32 in the kernel's SIMD vectors.
_QUERIES_PER_BATCH = packed.QUERY_VECTORS * simd.BYTES // 4
# Fewer queries than this are scanned for one at a time.
_FEWEST_BATCHED_QUERIES = 3
# A thread takes this many rows at a time.
_ROWS_PER_SPAN = 2**14
# The cost of one slot of one row, in the multiply-adds that ``threads.share`` counts.
_SLOT_COST = 10


class Matches(NamedTuple):
    """Each query's candidates. Both arrays are (queries, candidates)."""

    scores: ndarray
    rows: ndarray
    """The rows' numbers in the index."""

    def best(self, k: int) -> "Matches":
        """Each query's ``k`` best candidates, best first. Ties go to the earlier row."""
        order = np.lexsort((self.rows, -self.scores))[:, :k]
        return Matches(
            np.take_along_axis(self.scores, order, 1), np.take_along_axis(self.rows, order, 1)
        )


def best_matches(codec: Codec, codes: ndarray, queries: Tensor, k: int) -> Matches:
    """The ``k`` rows that score highest with each unit query, best first."""
    scores = np.empty((len(queries), k), np.float32)
    rows = np.empty((len(queries), k), int)
    batch_size = _QUERIES_PER_BATCH if len(queries) >= _FEWEST_BATCHED_QUERIES else 1
    for start in range(0, len(queries), batch_size):
        batch = slice(start, start + batch_size)
        n_queries = len(queries[batch])
        table = _product_table(codec, queries[batch], batch_size)
        scores[batch], rows[batch] = _scan(codec, codes, table, n_queries, k).best(k)
    return Matches(scores, rows)


def _product_table(codec: Codec, queries: Tensor, batch_size: int) -> ndarray:
    """The queries' products with the atoms and the mean, as (atoms + 1, batch_size).

    Each query has a column. The columns that a short batch leaves over are zero.
    """
    if batch_size == 1:
        products = np.einsum("af,qf->aq", codec.atoms_and_mean.numpy(), queries.numpy())
    else:
        products = (codec.atoms_and_mean @ queries.T).numpy()
    table = simd.aligned((len(products), batch_size), products.dtype)
    table[:, : len(queries)] = products
    table[:, len(queries) :] = 0
    return table


def _scan(codec: Codec, codes: ndarray, table: ndarray, n_queries: int, k: int) -> Matches:
    """Share the codes among threads, and return the ``k`` best rows of each, side by side."""
    batch_size = table.shape[1]
    layout = packed.Layout(codec.fields, codec.levels.numpy(), WEIGHTS)
    thread_matches: list[Matches] = []

    def work(spans: threads.Spans) -> None:
        # The kernels keep each query's best rows so far as a heap in these arrays.
        scores = np.full((n_queries, k), -np.inf, np.float32)
        rows = np.full((n_queries, k), -1)
        heaps = packed.Heaps(scores, rows)
        # Row 0 holds the score that each query must beat, which is infinite in an unused column.
        # Row 1 is the kernel's scratch space.
        thresholds = np.full((2, batch_size), np.inf, np.float32)
        thresholds[0, :n_queries] = -np.inf

        for start, stop in spans:
            if batch_size == 1:
                packed.scan_one(codes[start:stop], layout, table.ravel(), start, heaps)
            else:
                packed.scan_many(codes[start:stop], layout, table, thresholds, start, heaps)
        thread_matches.append(Matches(scores, rows))

    cost = _SLOT_COST * len(codes) * len(codec.fields)
    threads.share(work, len(codes), grain=_ROWS_PER_SPAN, cost=cost)
    return Matches(
        scores=np.hstack([matches.scores for matches in thread_matches]),
        rows=np.hstack([matches.rows for matches in thread_matches]),
    )
