"""Arrays, tensors, sparse matrices and data frames."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cdl_lightning.base.tensors import is_sparse
from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.reading.layout import Layout, SparseRows, as_rows


def from_memory(x: Any, layout: Layout | None = None) -> Block:
    """``layout.schema`` is a model's, if the rows are new. Rows keep their number and order."""
    layout = layout or Layout()
    schema = layout.schema
    if torch.is_tensor(x):
        x = x.detach().cpu()
        x = (x.float() if x.dtype == torch.bfloat16 else x).numpy()
    elif hasattr(x, "columns"):
        if any(getattr(kind, "kind", "") == "c" for kind in getattr(x, "dtypes", ())):
            raise ValueError("Complex data not supported: x must hold real numbers")
        names = list(getattr(x, "column_names", x.columns))
        if names and all(isinstance(name, str) for name in names):
            return _table(x, names, layout)
        all_numbers = all(getattr(kind, "kind", "O") in "biuf" for kind in x.dtypes)
        if layout.id or layout.group or not all_numbers:
            return _table(x, None, layout)
        x = x.to_numpy(float, na_value=np.nan)
    elif not is_sparse(x):
        given, x = x, np.asarray(x)
        if x.dtype.kind == "U" and isinstance(given, list | tuple):
            x = np.array(given, object)
    if x.dtype.kind in "OU" and x.ndim == 2:
        if not layout.kinds and not layout.table:
            with suppress(ValueError):
                x = x.astype(float)
        if x.dtype.kind != "f":
            return _table(x, None, layout)
    return layout.check_groups(as_rows(x) if schema is None else _new_rows(x, schema), "x")


def _table(x: Any, names: list[str] | None, layout: Layout) -> Block:
    from cdl_lightning.reading.source import Frame
    from cdl_lightning.reading.tables import read_table

    schema = layout.schema
    if schema and names is None:
        widths = len(layout.table), len(layout.needed), schema.n_features
        if x.shape[1] not in widths:
            raise _wrong_width(x.shape, schema)
    block = read_table(Frame(x, names, layout), layout)
    if schema and block.rows.shape[1] != schema.n_features:
        raise _wrong_width(x.shape, schema)
    return replace(block, schema=schema) if schema else block


def _new_rows(x: Any, schema: Schema) -> Block:
    if x.dtype.kind not in "biuf":
        raise ValueError(f"x must hold real numbers, not {x.dtype}")
    shape = x.shape
    if x.ndim > 2:
        x = x.reshape(len(x), np.prod(shape[1:]))
    if x.ndim == 2 and x.shape[1] != schema.n_features and schema.table:
        used = [bool(c.features) for c in schema.table for _ in c.features or [c.name]]
        if x.shape[1] == len(used):
            x = (x.tocsr() if is_sparse(x) else x)[:, np.flatnonzero(used)]
    if x.ndim != 2 or x.shape[1] != schema.n_features:
        raise _wrong_width(shape, schema)
    return Block(SparseRows(x) if is_sparse(x) else x, schema)


def _wrong_width(shape: tuple[int, ...], schema: Schema) -> ValueError:
    return ValueError(f"expected rows of {schema.n_features} features, got shape {tuple(shape)}")
