"""Which columns of a table are features, ids and labels."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import numpy as np

from cdl_lightning.base.tensors import LARGEST_VALUE
from cdl_lightning.data.readers.delimited import DelimitedTable
from cdl_lightning.data.readers.layout import Block, Layout, check_size
from cdl_lightning.data.readers.names import Names
from cdl_lightning.data.readers.parquet import ParquetTable
from cdl_lightning.data.schema import Column, Schema

# What pandas and R call the row numbers that they save. As a feature these would leak the order.
_ROW_NUMBERS = re.compile(r"|Unnamed: 0|__index_level_\d+__")


def stream_table(path: Path, layout: Layout, whole: bool = False) -> Iterator[Block]:
    kind = ParquetTable if path.suffix.lower() in (".parquet", ".pq") else DelimitedTable
    table = kind(path, layout)
    if whole:
        table.check_size()
    table.names = [n or (f"column_{i + 1}" if i else "") for i, n in enumerate(table.names)]
    features, id_, label = _roles(Names(path, table.names), layout)
    columns = [table.names[c] for c in features]
    id_column = None if id_ is None else table.names[id_] or "id"
    texts = [c for c in (id_, label) if c is not None]
    for values, words, places in table.blocks(features, texts):
        if len(bad := np.argwhere(np.abs(values) > LARGEST_VALUE)):
            row, column = bad[0]
            raise ValueError(
                f"{path}, {places[row]}, column {columns[column]!r}: {values[row, column]:g} is "
                f"infinite or beyond {LARGEST_VALUE:g}; leave the cell empty if it is unknown"
            )
        ids, labels = None if id_ is None else words[0], None if label is None else words[-1]
        if ids is not None:  # A row with neither id nor values is only a rule or a spacer.
            kept = ~np.isnan(values).all(1) | np.array(ids, object).astype(bool)
            values, ids, labels = (
                values[kept],
                list(compress(ids, kept)),
                labels and list(compress(labels, kept)),
            )
        yield Block(values, Schema.of_table(tuple(map(Column, columns)), id_column), labels, ids)


def read_table(path: Path, layout: Layout) -> Block:
    blocks, n_rows = [], 0
    for block in stream_table(path, layout, whole=True):
        n_rows += len(block.rows)
        check_size(path, n_rows, block.rows.shape[1])
        blocks.append(block)
    if not blocks:
        raise ValueError(f"{path} has a header but no rows")
    first = blocks[0]
    filled = np.any([~np.isnan(block.rows).all(0) for block in blocks], axis=0)
    if not filled.any():
        raise ValueError(f"{path}: every feature column is empty")
    columns = tuple(compress(first.schema.columns or (), filled))
    rows = np.concatenate(
        [block.rows if filled.all() else block.rows[:, filled] for block in blocks]
    )
    labels = None if first.labels is None else [cell for block in blocks for cell in block.labels]
    ids = None if first.ids is None else [cell for block in blocks for cell in block.ids or ()]
    if not (known := ~np.isnan(rows).all(1)).all():
        rows, labels = rows[known], labels and list(compress(labels, known))
        ids = ids and list(compress(ids, known))
    _refuse_totals(path, rows)
    _refuse_case_twins(path, labels or [])
    return Block(
        rows, Schema.of_table(tuple(map(Column, columns)), first.schema.id_column), labels, ids
    )


def _roles(names: Names, layout: Layout) -> tuple[list[int], int | None, int | None]:
    label = None if layout.label is None else names.require(layout.label, "--data.label")
    numbering = [c for c, name in enumerate(names.names) if _ROW_NUMBERS.fullmatch(name)]
    if layout.id is not None:
        id_: int | None = names.require(layout.id, "--data.id")
    else:
        found = [names.get(layout.known_id or "id"), names.get("id"), *numbering]
        id_ = next((c for c in found if c is not None and c != label), None)
    if layout.columns is not None:
        return [names.require(name, "the model needs it") for name in layout.columns], id_, label
    ignored = {id_, label, *numbering}
    for name in layout.ignore:
        spread = [c for c, other in enumerate(names.names) if other.startswith(f"{name}[")]
        ignored.update(spread or [names.require(name, "--data.ignore")])
    features = [c for c in range(len(names.names)) if c not in ignored]
    if not features:
        raise ValueError(f"{names.path} has no feature columns besides its id and label")
    for c in features:
        names.get(names.names[c])  # Predictions match columns by name, so a name must be unique.
    return features, id_, label


def _refuse_totals(path: Path, rows: np.ndarray) -> None:
    last, sums = rows[-1], np.nansum(rows[:-1], axis=0)
    filled = np.nan_to_num(last) != 0
    # In sparse counts a row can equal the sums by chance, but then it does not exceed the others.
    beyond = np.abs(last) > np.abs(np.nan_to_num(rows[:-1])).max(0, initial=0)
    if len(rows) > 4 and beyond.any() and np.allclose(last[filled], sums[filled], rtol=1e-3):
        raise ValueError(f"{path}: the last row is the total of the rows above it; remove it")


def _refuse_case_twins(path: Path, labels: list[str]) -> None:
    """Short labels such as a and A, or Aa and AA, are left alone: their case is often meant."""
    seen: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if len(label) > 2 and (twin := seen.setdefault(label.casefold(), label)) != label:
            raise ValueError(
                f"{path}: the labels {twin!r} and {label!r} differ only in letter case; "
                "spell them alike if they are one class, or rename one"
            )
