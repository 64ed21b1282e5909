"""The sparse text format of svmlight and LIBSVM."""

import re

import numpy as np

from cdl_lightning.data.schema import Block, Column, Schema
from cdl_lightning.reading.layout import Layout, SparseRows, check_width
from cdl_lightning.reading.text import TextFile

# A label, perhaps a query's id, and any number of index:value pairs.
_LINE = re.compile(r"[-+.\de]+(\s+qid:\d+)?(\s+\d+:[-+.\deE]+)*")
_LINES_TO_JUDGE = 20


def is_svmlight(head: list[str]) -> bool:
    """Whether a file's first lines, ``head``, are all in this format and have some pairs."""
    uncommented = (line.partition("#")[0].strip() for line in head[:_LINES_TO_JUDGE])
    lines = [line for line in uncommented if line]
    return any(":" in line for line in lines) and all(map(_LINE.fullmatch, lines))


def read_svmlight(file: TextFile, layout: Layout) -> Block:
    """Read ``file`` as sparse rows, which form one vector column, and their labels."""
    from sklearn.datasets import load_svmlight_file

    with file.open_binary() as binary:
        x, labels = load_svmlight_file(binary, zero_based=True)
    if not (labels % 1).any():
        labels = labels.astype(np.int64)

    # Files count features from 0 or from 1. New rows may lack index 0 by chance, so a model
    # remembers where its training file started.
    first_index = 0 if (x.indices == 0).any() else 1
    is_model_of_vectors = [column.kind for column in layout.table] == ["vector"]
    start = layout.table[0].first if is_model_of_vectors else first_index
    x = x[:, start:]

    # A file is only as wide as its highest index, so new rows are padded or cut to fit the model.
    notes: tuple[str, ...] = ()
    if layout.n_features and (is_model_of_vectors or x.shape[1] < layout.n_features):
        if x.shape[1] > layout.n_features:
            notes = (f"{file.path} has features that training did not, which are passed over.",)
        x.resize(x.shape[0], layout.n_features)
    check_width(file.path, x.shape[1])

    column = Column("feature", "vector", size=x.shape[1], first=first_index)
    return Block(SparseRows(x), Schema.of_table((column,)), labels=labels, notes=notes)
