"""The driver of the scan: queries in batches, and the stored rows shared among the threads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy import ndarray
from torch import Tensor

from cdl_lightning.kernels import packed, threads
from cdl_lightning.kernels.simd import BYTES, aligned
from cdl_lightning.search.codec import WEIGHTS, Codec

_BATCH = packed.QUERY_VECTORS * BYTES // 4
# Fewer queries than this are scanned for one by one.
_FEW = 3
_SPAN = 2**14


def best_rows(
    codec: Codec, parts: Sequence[ndarray], queries: Tensor, k: int
) -> tuple[ndarray, ndarray]:
    """Scores and rows, best first; of equal scores the earlier row."""
    scores, rows = np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64)
    size = _BATCH if len(queries) >= _FEW else 1
    for own in (slice(start, start + size) for start in range(0, len(queries), size)):
        products = (
            np.einsum("af,qf->aq", codec.table.numpy(), queries[own].numpy())
            if size == 1
            else (codec.table @ queries[own].T).numpy()
        )
        scores[own], rows[own] = ranked(*_scan(codec, parts, products, size, k), k)
    return scores, rows


def ranked(scores: ndarray, rows: ndarray, k: int) -> tuple[ndarray, ndarray]:
    order = np.lexsort((rows, -scores))[:, :k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1)


def _scan(
    codec: Codec, parts: Sequence[ndarray], products: ndarray, size: int, k: int
) -> tuple[ndarray, ndarray]:
    """Each thread's best rows, side by side."""
    n_queries, firsts = products.shape[1], np.cumsum([0, *map(len, parts)]).tolist()
    table, found = aligned((len(products), size), products.dtype), []
    table[:, :n_queries], table[:, n_queries:] = products, 0
    given = codec.fields, codec.levels.numpy(), WEIGHTS

    def work(spans: threads.Spans) -> None:
        best = np.full((n_queries, k), -np.inf, np.float32), np.full((n_queries, k), -1)
        room = np.full((2, size), np.inf, np.float32)
        room[0, :n_queries] = -np.inf
        for start, stop in spans:
            for first, part in zip(firsts, parts, strict=False):
                if len(codes := part[max(start - first, 0) : max(stop - first, 0)]):
                    if size == 1:
                        packed.scan_one(codes, *given, table.ravel(), max(start, first), *best)
                    else:
                        packed.scan_many(codes, *given, table, room, max(start, first), *best)
        found.append(best)

    threads.share(work, firsts[-1], _SPAN, cost=10 * firsts[-1] * len(codec.fields))
    return np.hstack([scores for scores, _ in found]), np.hstack([rows for _, rows in found])
