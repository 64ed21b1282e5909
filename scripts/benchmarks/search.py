"""Recall of the exact 10 nearest rows at 32 bytes a row, and queries a second, beside FAISS."""

from __future__ import annotations

from typing import Any

import harness

import faiss
import numpy as np
from sklearn.preprocessing import normalize

import cdl_lightning as cdl

PEERS = (
    "PQ32np",
    "PCA128,RR128,PQ32np",
    "PQ64x4fs",
    "RQ31x8_Nqint8",
    "PQ64np",
    "PCA128,RR128,PQ64np",
)
TIMED = ("ours", "PQ32np", "PQ64x4fs")


def build(name: str, sample: Any) -> tuple[Any, float]:
    """An empty index, and the megabytes of what it has learned."""
    if name == "ours":
        index = cdl.SparseIndex(32, random_state=0).fit(sample)
        return index, index.dictionary_bytes / 1e6
    index = faiss.index_factory(sample.shape[1], name)
    index.train(sample)
    return index, faiss.serialize_index(index).nbytes / 1e6


def main() -> None:
    options = harness.options(__doc__, peers=1, rows=300_000)
    names, sets, found = ("ours", *PEERS * options.peers), {}, {}
    for name in harness.EMBEDDING_SETS:
        train, _, test, _ = harness.classification_set(options.data, name)
        train, queries = (normalize(x.astype(np.float32)) for x in (train, test))
        sets[name] = train[: len(train) // 2], train[len(train) // 2 :], queries
    table = harness.Table("recall@10", *sets, "mean", "learned, MB")
    for name in names:
        recalls = []
        for sample, stored, queries in sets.values():
            (index, size), truth = build(name, sample), np.argsort(-queries @ stored.T)[:, :10]
            index.add(stored)
            rows = index.search(queries, 10)[1]
            recalls.append(100 * float((rows[:, :, None] == truth[:, None]).any(2).mean()))
            found.setdefault(name, index)
        table.add(name, *recalls, float(np.mean(recalls)), size)
    (_, stored, queries), rng = sets["banking77"], np.random.default_rng(0)
    copies = stored[rng.integers(len(stored), size=options.rows - len(stored))]
    copies = normalize(copies + 0.02 * rng.standard_normal(copies.shape, np.float32))
    table = harness.Table(
        f"{options.rows:,} rows",
        "queries a second, 1,000 at a time",
        "one at a time",
        "seconds to add",
    )
    for name, index in ((name, found[name]) for name in TIMED if name in found):
        adding = harness.timed(index.add, copies)[1]
        many = harness.best_of(3, index.search, queries[:1000], 10)[1]
        single = harness.best_of(3, lambda i: [i.search(q[None], 10) for q in queries[:50]], index)[
            1
        ]
        table.add(name, round(1000 / many), round(50 / single), adding)


if __name__ == "__main__":
    main()
