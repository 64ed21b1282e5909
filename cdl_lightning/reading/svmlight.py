"""The sparse text format of svmlight and LIBSVM: a label, then pairs of index and value."""

from __future__ import annotations

import re

import numpy as np

from cdl_lightning.data.block import Block
from cdl_lightning.data.schema import Column, Schema
from cdl_lightning.reading.layout import Layout, check_size
from cdl_lightning.reading.lazy import SparseRows
from cdl_lightning.reading.text import TextFile

_LINE = re.compile(r"[-+.\de]+(\s+qid:\d+)?(\s+\d+:[-+.\deE]+)*")


def is_svmlight(head: list[str]) -> bool:
    lines = [text for line in head[:20] if (text := line.partition("#")[0].strip())]
    return any(":" in line for line in lines) and all(map(_LINE.fullmatch, lines))


def read_svmlight(file: TextFile, layout: Layout) -> Block:
    from sklearn.datasets import load_svmlight_file

    with file.binary() as stream:
        x, y = load_svmlight_file(stream, zero_based=True)
    # Files count from 0 or from 1. New rows may lack index 0 by chance, so the model knows which.
    first = int(x.indices.min(initial=1) > 0)
    table = layout.schema and layout.schema.table
    trained = table[0] if table and len(table) == 1 and table[0].kind == "vector" else None
    x = x[:, trained.first if trained else first :]
    notes: tuple[str, ...] = ()
    if layout.n_features and (trained or x.shape[1] < layout.n_features):
        if x.shape[1] > layout.n_features:
            notes = (f"{file.path} has features that training did not, which are passed over.",)
        x.resize(x.shape[0], layout.n_features)
    check_size(file.path, 0, x.shape[1])
    schema = Schema.of_table((Column("feature", "vector", size=x.shape[1], first=first),))
    return Block(SparseRows(x), schema, y if (y % 1).any() else y.astype(np.int64), notes=notes)
