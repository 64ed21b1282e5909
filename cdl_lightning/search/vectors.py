"""An index's vectors and ids, from what the readers find in arrays, frames and files."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, Self, TypeGuard

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import (
    as_tensor,
    chunk_rows,
    is_sparse,
    masked_as_nan,
    refuse_masked,
    unit_rows,
)
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.schema import Column, Schema
from cdl_lightning.reading import Block, Layout, from_memory, is_frame
from cdl_lightning.reading.pairs import (
    require_equal_counts,
    require_equal_widths,
    require_same_order,
    shares_a_name,
)

ColumnNames = tuple[str, ...]

# Each call of the encoder computes the atoms' Gram matrix, so it gets several usual chunks at once.
CHUNKS_PER_ENCODING = 4

_LABEL_NAMES = ("label", "class", "target")
# Columns that are unlike the rest are left out if they are at most this share of all.
_MOST_ODD_SHARE = 0.25
# A column of whole numbers counts as such only if more than this share of it is not zero.
_LEAST_NONZERO_SHARE = 0.1


class RowSource(Protocol):
    """Rows that are read by an array of their numbers, such as an array or a memory map."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, row_numbers: ndarray, /) -> ndarray: ...


class Vectors(NamedTuple):
    rows: RowSource
    columns: ColumnNames | None
    """The names of the features, if each was a column of a table."""
    ids: Sequence[str] | None = None


class _PandasFrame(Protocol):
    """What is used of pandas's DataFrame, which is recognised without importing pandas."""

    columns: Iterable[object]

    def rename(self, *, columns: Callable[[object], str]) -> Self: ...


def read_vectors(
    x: object,
    columns: ColumnNames | None = None,
    n_features: int | None = None,
    are_partners: bool = False,
) -> Vectors:
    """The vectors in what a user passed.

    Args:
        x: An array, a tensor, a sparse matrix, a frame, a column of vectors, one vector, or a
            ``Block`` that has been read already.
        columns, n_features: Those of the index, if it has been fitted.
        are_partners: Whether their columns may have other names altogether.
    """
    if isinstance(x, Block):
        return _vectors_of_block(x)
    refuse_masked(x, "x")
    data = _as_frame_or_matrix(masked_as_nan(x))
    if np.shape(data)[:1] == (0,):  # type: ignore[call-overload]
        return Vectors(np.empty((0, n_features or 0)), None)

    # A table is read twice: to learn what its columns hold, and then only for those of the vector.
    block = from_memory(data)
    if are_partners and not shares_a_name(block, columns or ()):
        columns = None
    schema = vector_schema(block, "x", columns, n_features)
    if schema is not None:
        block = replace(from_memory(data, Layout(schema=schema)), ids=block.ids)
    return _vectors_of_block(block)


def _as_frame_or_matrix(x: object) -> object:
    """``x`` in a form that has one row for each vector, as ``from_memory`` needs."""
    if _is_pandas_frame(x) and any(isinstance(name, str) for name in x.columns):
        return x.rename(columns=str)  # The columns are matched by name only if all names are text.
    if is_frame(x) or is_sparse(x):
        return x

    array = x if isinstance(x, Tensor) else np.asarray(x)
    if array.ndim != 1 or len(array) == 0:
        return array
    is_column_of_vectors = array.dtype == object and any(np.ndim(cell) for cell in array)
    if is_column_of_vectors:
        return array[:, None]
    return array[None]  # It is a single vector.


def _is_pandas_frame(x: object) -> TypeGuard[_PandasFrame]:
    return hasattr(x, "iloc") and hasattr(x, "columns")


def _vectors_of_block(block: Block) -> Vectors:
    table = block.schema.table or ()
    names = tuple(column.name for column in table if column.kind == "number")
    return Vectors(block.rows, names or None, block.ids)


def vector_schema(
    block: Block, source: str, columns: ColumnNames | None, n_features: int | None
) -> Schema | None:
    """The schema that reads only the vectors of a table, or None if the block is no table.

    The vector is the table's column of lists; or else the index's own ``columns``; or else the
    table's columns of numbers. The reader's notes are passed on as warnings.

    Args:
        block: Some rows, read with all their columns.
        source: What messages call the input.
        columns, n_features: Those of the index, if it has been fitted. If it has not, a warning
            lists the columns that are left out.
    """
    for note in block.notes:
        warnings.warn(note, stacklevel=4)
    table = block.schema.table
    if not table:
        return None

    list_columns = [column for column in table if column.kind == "vector"]
    if len(list_columns) > 1:
        names = " and ".join(repr(column.name) for column in list_columns)
        raise ValueError(f"{source} has vectors in {names}: leave out all but one (--ignore)")
    if list_columns:
        vector_columns = list_columns
    elif columns:
        vector_columns = [Column(name) for name in columns]
    else:
        vector_columns = _coordinate_columns(block, n_features)
    if not vector_columns:
        raise ValueError(f"{source} has no vectors: no column holds numbers, or lists of them")

    if n_features is None:
        unused_names = [repr(column.name) for column in table if column not in vector_columns]
        if unused_names:
            warnings.warn(f"Not part of the vectors: {', '.join(unused_names)}", stacklevel=4)
    schema = Schema.of_table(tuple(vector_columns), block.schema.id_column)
    return replace(schema, decimal_comma=block.schema.decimal_comma)


def _coordinate_columns(block: Block, n_features: int | None) -> list[Column]:
    """The columns of numbers, without a label and without the few that are unlike the rest.

    If there are just ``n_features`` columns of numbers, all are coordinates.
    """
    sources = block.schema.sources
    positions = [position for position, column in enumerate(sources) if column.kind == "number"]
    columns = [sources[position] for position in positions]
    if not columns or len(columns) == n_features:
        return columns

    # The names of a numbered series, such as e0 to e383, share their pattern, e#.
    patterns = [re.sub(r"\d+", "#", column.name.lower()) for column in columns]
    pattern_counts = Counter(patterns)
    is_outside_series = np.array([pattern_counts[pattern] == 1 for pattern in patterns])

    x = np.nan_to_num(block.rows[:, positions])
    is_whole = (x == x.round()).all(0) & ((x != 0).mean(0) > _LEAST_NONZERO_SHARE)

    is_left_out = np.isin(patterns, _LABEL_NAMES)
    for is_odd in (is_outside_series, is_whole):
        if is_odd.mean() <= _MOST_ODD_SHARE:
            is_left_out |= is_odd
    return [columns[i] for i in np.flatnonzero(~is_left_out)]


def id_texts(ids: Iterable[object]) -> list[str]:
    """The ids as text, from a list, an array, a tensor or a frame's column. None may be missing."""
    refuse_masked(ids, "ids")
    from cdl_lightning.reading.columns.parsing import spelled

    is_one_dimensional = getattr(ids, "ndim", 1) == 1
    if isinstance(ids, str | bytes | set) or not is_one_dimensional:
        raise ValueError("ids must be a list with an id for each row")

    texts = []
    for row, value in enumerate(ids):
        if isinstance(value, Tensor):
            value = value.item()
        elif hasattr(value, "as_py"):  # It is one of Arrow's scalars.
            value = value.as_py()
        text = spelled(value)
        if not text:
            raise ValueError(f"row {row} has no id; give an id for each row")
        texts.append(text)
    return texts


def unit_chunks(
    rows: RowSource,
    row_numbers: ndarray | None = None,
    noun: str = "row",
    preprocessor: Preprocessor | None = None,
) -> Iterator[Tensor]:
    """Yield the rows with these numbers, by default all, in float32 and scaled to length 1.

    There is at least one chunk, even if it is empty. ``noun`` is what messages call a row. Any
    ``preprocessor`` is applied before the scaling.
    """
    if row_numbers is None:
        row_numbers = np.arange(len(rows))
    chunk_size = CHUNKS_PER_ENCODING * chunk_rows(rows.shape[1])
    for start in range(0, max(len(row_numbers), 1), chunk_size):
        chunk_numbers = row_numbers[start : start + chunk_size]
        x = np.asarray(rows[chunk_numbers])
        if x.dtype != np.float32:
            x = x.astype(float)
        require_directions(x, chunk_numbers, noun)
        if preprocessor is None or not preprocessor.steps:
            yield _unit_vectors(as_tensor(x))
        else:
            yield mapped_unit_rows(as_tensor(x, torch.float64), preprocessor)


def mapped_unit_rows(raw: Tensor, preprocessor: Preprocessor) -> Tensor:
    """The preprocessed rows in float32 and at length 1. One that becomes zero stays so."""
    x, _ = preprocessor(raw)
    return unit_rows(x).float()


def require_directions(x: ndarray, row_numbers: Sequence[int] | ndarray, noun: str) -> None:
    """Refuse a row that is zero or not finite, by ``noun`` and its entry in ``row_numbers``."""
    is_zero = (x == 0).all(1)
    invalid_rows = np.flatnonzero(is_zero | ~np.isfinite(x).all(1))
    if len(invalid_rows):
        row = invalid_rows[0]
        problem = "is all zeros" if is_zero[row] else "has a missing or infinite value"
        raise ValueError(f"{noun} {row_numbers[row]} {problem}, so it has no cosine: leave it out")


def _unit_vectors(x: Tensor) -> Tensor:
    # Dividing by the largest entry first keeps huge and tiny rows within float32.
    largest = x.amax(1, keepdim=True).maximum(-x.amin(1, keepdim=True))
    scaled = (x / largest).float()
    return scaled.div_(torch.linalg.vector_norm(scaled, dim=1, keepdim=True))


def read_partners(paired: object, sample: Vectors) -> RowSource:
    """The vectors in ``paired``, which are refused unless they pair up with those of the sample."""
    n_rows, width = sample.rows.shape
    partners = read_vectors(paired, sample.columns, width, are_partners=True)
    names = "the sample", "paired"
    require_equal_counts(n_rows, len(partners.rows), *names)
    require_equal_widths(width, partners.rows.shape[1], *names)
    require_same_order(sample.ids, partners.ids, *names)
    return partners.rows
