"""Arrays, tensors, sparse matrices and data frames."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.base.tensors import is_sparse, masked_as_nan
from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.reading.layout import Array, Layout, SparseRows, as_rows

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

# A polars frame is one too. Frames are recognised by their attributes, so that none of these
# libraries has to be imported.
DataFrame: TypeAlias = "pd.DataFrame | pa.Table"


def from_memory(x: object, layout: Layout | None = None) -> Block:
    """Read data that the caller holds. The rows keep their number and their order.

    Args:
        x: An array, nested lists, a tensor, a sparse matrix, or a pandas, polars or Arrow frame.
        layout: How to read it. If the rows are new, ``layout.schema`` is the model's.
    """
    layout = layout or Layout()
    if is_frame(x):
        return _read_frame(x, layout)
    return _read_array(_as_array(x), layout)


def from_complex(array: Array) -> Block:
    """Complex training samples, which only a caller that can learn from them asks for."""
    schema = replace(as_rows(array.real).schema, image_shape=None, is_complex=True)
    return _new_rows(array, schema)


def is_frame(x: object) -> TypeGuard[DataFrame]:
    """Recognise a pandas, polars or Arrow frame without importing its library."""
    return hasattr(x, "columns")


def _as_array(x: object) -> Array:
    """Convert ``x`` to a NumPy array, unless it is a sparse matrix."""
    if isinstance(x, torch.Tensor):
        tensor = x.detach().cpu().resolve_conj()
        if tensor.dtype == torch.bfloat16:  # NumPy has no such type.
            tensor = tensor.float()
        return tensor.numpy()
    if is_sparse(x):
        return x

    x = masked_as_nan(x)
    array = np.asarray(x)
    if array.dtype.kind == "U" and isinstance(x, list | tuple):
        return np.array(x, object)  # Numbers that stand beside text must not become text.
    return array


def _read_frame(frame: DataFrame, layout: Layout) -> Block:
    """Read a frame by its columns' names if they are all strings, and otherwise by position."""
    # Only pandas's dtypes have NumPy's letter for their kind. An Arrow table has no dtypes at all,
    # and keeps its cells, not its names, in `columns`.
    dtype_kinds = {getattr(dtype, "kind", "O") for dtype in getattr(frame, "dtypes", ())}
    if "c" in dtype_kinds:
        raise ValueError("Complex data not supported: x must hold real numbers")

    names = list(getattr(frame, "column_names", frame.columns))
    if names and all(isinstance(name, str) for name in names):
        return _read_table(frame, names, layout)
    if layout.id or layout.group or not dtype_kinds <= set("biuf"):
        return _read_table(frame, None, layout)
    return _read_array(frame.to_numpy(float, na_value=np.nan), layout)


def _read_array(array: Array, layout: Layout) -> Block:
    """Read an array of numbers as rows, and a matrix of other objects as a table."""
    if array.dtype.kind in "OU" and array.ndim == 2:
        if not layout.kinds and not layout.table:
            with suppress(ValueError):
                array = array.astype(float)
        if array.dtype.kind != "f":
            return _read_table(array, None, layout)

    block = as_rows(array) if layout.schema is None else _new_rows(array, layout.schema)
    layout.check_groups(block, "x")
    return block


def _read_table(x: DataFrame | ndarray, names: list[str] | None, layout: Layout) -> Block:
    """Read columns as a file's are read. Without ``names``, they are taken by position."""
    from cdl_lightning.reading.source import Frame
    from cdl_lightning.reading.tables import read_table

    schema = layout.schema
    if schema is None:
        return read_table(Frame(x, names, layout), layout)

    # Unnamed columns may be all those of training, or the used ones, or one for each feature.
    valid_widths = (len(layout.table), len(layout.used_names), schema.n_features)
    if names is None and x.shape[1] not in valid_widths:
        raise _wrong_width(x.shape, schema)
    block = read_table(Frame(x, names, layout), layout)
    if block.rows.shape[1] != schema.n_features:
        raise _wrong_width(x.shape, schema)
    return replace(block, schema=schema)


def _new_rows(array: Array, schema: Schema) -> Block:
    """Check an array of new samples against a model's schema, and flatten it into rows."""
    if array.dtype.kind not in ("biufc" if schema.is_complex else "biuf"):
        raise ValueError(f"x must hold real numbers, not {array.dtype}")

    rows = array
    if rows.ndim > 2:
        rows = rows.reshape(len(rows), np.prod(rows.shape[1:]))
    if rows.ndim == 2 and rows.shape[1] != schema.n_features:
        rows = _drop_left_out_columns(rows, schema)
    if rows.ndim != 2 or rows.shape[1] != schema.n_features:
        raise _wrong_width(array.shape, schema)

    if is_sparse(rows):
        return Block(SparseRows(rows), schema)
    return Block(rows, schema)


def _drop_left_out_columns(rows: Array, schema: Schema) -> Array:
    """Drop the columns that training left out, if ``rows`` is just as wide as it is with them."""
    if not schema.table:
        return rows
    is_feature = []
    for column in schema.table:
        if column.features:
            is_feature += [True] * len(column.features)
        else:
            is_feature.append(False)
    if rows.shape[1] != len(is_feature):
        return rows

    if not isinstance(rows, ndarray):
        rows = rows.tocsr()  # Not every sparse format can be indexed.
    return rows[:, np.flatnonzero(is_feature)]


def _wrong_width(shape: tuple[int, ...], schema: Schema) -> ValueError:
    message = f"expected rows of {schema.n_features} features, got shape {tuple(shape)}"
    if len(shape) > 2 and shape[-1] == schema.n_features:
        message += f"; if each token is a row, give x.reshape(-1, {schema.n_features})"
    return ValueError(message)
