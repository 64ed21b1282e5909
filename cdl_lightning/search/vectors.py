"""An index's vectors and ids, from what the readers find in arrays, frames and files."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import as_tensor, chunk_rows, is_sparse
from cdl_lightning.data.schema import Column, Schema
from cdl_lightning.reading import Block, Layout, from_memory

Names = tuple[str, ...] | None


def read_vectors(x: Any, columns: Names = None, width: int | None = None) -> tuple[Any, Names]:
    """Rows that an array of row numbers can index, and their columns' names if they have some."""
    if hasattr(x, "iloc") and any(isinstance(name, str) for name in getattr(x, "columns", ())):
        x = x.rename(columns=str)
    if not (isinstance(x, Block) or hasattr(x, "columns") or is_sparse(x)):
        x = x if torch.is_tensor(x) else np.asarray(x)
        if x.ndim == 1 and len(x):  # One vector, or a column of them.
            x = x[:, None] if x.dtype == object and any(map(np.ndim, x)) else x[None]
    if not isinstance(x, Block):
        if x.shape[:1] == (0,):
            return np.empty((0, width or 0)), None
        block = from_memory(x)
        schema = vector_schema(block, "x", columns, width)
        x = from_memory(x, Layout(schema=schema)) if schema else block
    table = x.schema.table or ()
    return x.rows, tuple(column.name for column in table if column.kind == "number") or None


def vector_schema(block: Block, title: str, columns: Names, width: int | None) -> Schema | None:
    """A table's column of lists; else the index's ``columns``; else its columns of numbers."""
    for note in block.notes:
        warnings.warn(note, stacklevel=4)
    if not (table := block.schema.table):
        return None
    used = [column for column in table if column.kind == "vector"]
    if len(used) > 1:
        names = " and ".join(repr(column.name) for column in used)
        raise ValueError(f"{title} has vectors in {names}: leave out all but one (--ignore)")
    used = used or [Column(name) for name in columns or ()] or _coordinates(block, width)
    if not used:
        raise ValueError(f"{title} has no vectors: no column holds numbers, or lists of them")
    if width is None and (others := [repr(c.name) for c in table if c not in used]):
        warnings.warn(f"Not part of the vectors: {', '.join(others)}", stacklevel=4)
    schema = Schema.of_table(tuple(used), block.schema.id_column)
    return replace(schema, decimal_comma=block.schema.decimal_comma)


def _coordinates(block: Block, width: int | None) -> list[Column]:
    """The columns of numbers, without a label and without the few that are unlike the rest."""
    sources = block.schema.sources
    places = [place for place, column in enumerate(sources) if column.kind == "number"]
    if len(places) in (0, width):
        return [sources[place] for place in places]
    x = np.nan_to_num(block.rows[:, places])
    stems = [re.sub(r"\d+", "#", sources[place].name.lower()) for place in places]
    counts, left_out = Counter(stems), np.isin(stems, ("label", "class", "target"))
    unnumbered = np.array([counts[stem] == 1 for stem in stems])
    whole = (x == x.round()).all(0) & ((x != 0).mean(0) > 0.1)
    for odd in (unnumbered, whole):
        if odd.mean() <= 0.25:
            left_out |= odd
    return [sources[place] for place in np.compress(~left_out, places)]


def id_texts(ids: Any) -> list[str]:
    from cdl_lightning.reading.columns.parsing import spelled

    if isinstance(ids, str | bytes | set) or getattr(ids, "ndim", 1) != 1:
        raise ValueError("ids must be a list with an id for each row")
    values = (v.item() if torch.is_tensor(v) else v for v in ids)
    texts = [spelled(v.as_py() if hasattr(v, "as_py") else v) or "" for v in values]
    if "" in texts:
        raise ValueError(f"row {texts.index('')} has no id; give an id for each row")
    return texts


def unit_chunks(rows: Any, numbers: ndarray | None = None, what: str = "row") -> Iterator[Tensor]:
    """The rows with these numbers, by default all, in float32 and scaled to length 1."""
    numbers = np.arange(len(rows)) if numbers is None else numbers
    step = 4 * chunk_rows(rows.shape[1])  # Each chunk that is encoded pays for a Gram matrix.
    for start in range(0, max(len(numbers), 1), step):
        x = np.asarray(rows[numbers[start : start + step]], float)
        yield as_tensor(directions(x, numbers[start:], what))


def directions(x: ndarray, numbers: Sequence[int] | ndarray, what: str) -> ndarray:
    largest = np.abs(x).max(1, keepdims=True)
    if len(bad := np.flatnonzero(~np.isfinite(largest) | (largest == 0))):
        problem = "is all zeros" if largest[bad[0], 0] == 0 else "has a missing or infinite value"
        raise ValueError(f"{what} {numbers[bad[0]]} {problem}, so it has no cosine: leave it out")
    x = (x / largest).astype(np.float32)
    return x / np.linalg.norm(x, axis=1, keepdims=True)
