"""Recall of the exact 10 nearest rows at 32 bytes a row, and queries a second, beside FAISS."""

from __future__ import annotations

from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import harness

import faiss
import numpy as np
from sklearn.preprocessing import normalize

import cdl_lightning as cdl

BYTES_PER_ROW = 32
N_NEIGHBOURS = 10
# These are descriptions for ``faiss.index_factory``. The last two take 64 bytes a row.
PEERS = (
    "PQ32np",
    "PCA128,RR128,PQ32np",
    "PQ64x4fs",
    "RQ31x8_Nqint8",
    "PQ64np",
    "PCA128,RR128,PQ64np",
)
TIMED_INDEXES = ("ours", "PQ32np", "PQ64x4fs")
TIMED_SET = "banking77"
# The timed indexes are filled up with copies of their rows, with this much noise.
COPY_NOISE = 0.02
BATCHED_QUERIES = 1000
SINGLE_QUERIES = 50

Index = cdl.SparseIndex | faiss.Index


class SearchSet(NamedTuple):
    """Unit rows in float32: those that an index learns from, those that it stores, and queries."""

    training_rows: np.ndarray
    stored_rows: np.ndarray
    queries: np.ndarray


class FilledIndex(NamedTuple):
    index: Index
    learned_megabytes: float
    """The size of the index before any row was stored."""


def search_set(data_folder: Path, name: str) -> SearchSet:
    split = harness.classification_set(data_folder, name).as_float32().map_samples(normalize)
    half = len(split.x_train) // 2
    return SearchSet(split.x_train[:half], split.x_train[half:], queries=split.x_test)


def build_index(name: str, data: SearchSet) -> FilledIndex:
    """Train our index or a peer's, and add the stored rows."""
    if name == "ours":
        index = cdl.SparseIndex(BYTES_PER_ROW, random_state=0).fit(data.training_rows)
        learned_bytes = index.dictionary_bytes
    else:
        index = faiss.index_factory(data.training_rows.shape[1], name)
        index.train(data.training_rows)
        learned_bytes = faiss.serialize_index(index).nbytes
    index.add(data.stored_rows)
    return FilledIndex(index, learned_bytes / 1e6)


def recall(index: Index, data: SearchSet) -> float:
    """The percentage of the index's answers that are among their query's exact nearest rows."""
    exact = np.argsort(-data.queries @ data.stored_rows.T)[:, :N_NEIGHBOURS]
    _, answers = index.search(data.queries, N_NEIGHBOURS)
    is_exact = (answers[:, :, None] == exact[:, None, :]).any(axis=2)
    return harness.percent(is_exact)


def compare_recall(names: list[str], sets: dict[str, SearchSet]) -> dict[str, Index]:
    """Print the table of recall, and return the indexes of ``TIMED_SET`` that are to be timed."""
    table = harness.Table("recall@10", *sets, "mean", "learned, MB")
    timed_indexes = {}
    for name in names:
        recalls = []
        for set_name, data in sets.items():
            index, learned_megabytes = build_index(name, data)
            recalls.append(recall(index, data))
            if set_name == TIMED_SET and name in TIMED_INDEXES:
                timed_indexes[name] = index
        table.add(name, *recalls, fmean(recalls), learned_megabytes)  # The size is the last set's.
    return timed_indexes


def noisy_copies(rows: np.ndarray, n_copies: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    copies = rows[rng.integers(len(rows), size=n_copies)]
    return normalize(copies + COPY_NOISE * rng.standard_normal(copies.shape, np.float32))


def search_one_by_one(index: Index, queries: np.ndarray) -> None:
    for query in queries:
        index.search(query[None], N_NEIGHBOURS)


def compare_speed(indexes: dict[str, Index], data: SearchSet, n_rows: int) -> None:
    """Fill each index up to ``n_rows`` rows, and time its queries."""
    copies = noisy_copies(data.stored_rows, n_rows - len(data.stored_rows))
    table = harness.Table(
        f"{n_rows:,} rows", "queries a second, 1,000 at a time", "one at a time", "seconds to add"
    )
    for name, index in indexes.items():
        adding = harness.timed(index.add, copies)
        batched = harness.best_of(3, index.search, data.queries[:BATCHED_QUERIES], N_NEIGHBOURS)
        single = harness.best_of(3, search_one_by_one, index, data.queries[:SINGLE_QUERIES])
        table.add(
            name,
            round(BATCHED_QUERIES / batched.seconds),
            round(SINGLE_QUERIES / single.seconds),
            adding.seconds,
        )


def main() -> None:
    options = harness.options(__doc__, peers=1, rows=300_000)
    names = ["ours", *PEERS] if options.peers else ["ours"]
    sets = {name: search_set(options.data, name) for name in harness.EMBEDDING_SETS}
    timed_indexes = compare_recall(names, sets)
    compare_speed(timed_indexes, sets[TIMED_SET], options.rows)


if __name__ == "__main__":
    main()
