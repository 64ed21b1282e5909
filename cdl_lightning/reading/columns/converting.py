"""A column's cells as the raw numbers that its kind gives."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.base.tensors import LARGEST_VALUE
from cdl_lightning.data.schema import UNSEEN, Column
from cdl_lightning.reading.columns import dates
from cdl_lightning.reading.columns.cells import (
    MISSING,
    CellError,
    Cells,
    as_text,
    distinct,
    holds,
    is_vector,
)
from cdl_lightning.reading.columns.numbers import NumberReader

_TILE_CELLS = 2**19
_WHOLE = re.compile(r"0*(\d+)([.,]0{1,2})?")


class Converter:
    """Converts one file's columns, block after block, and remembers how the file spells them."""

    def __init__(self, numbers: NumberReader) -> None:
        self.numbers, self.orders = numbers, dict[str, str]()

    def __call__(self, column: Column, cells: Cells) -> tuple[Cells | ndarray, dict[int, str]]:
        """The raw values, and by row the text of unseen levels."""
        if column.kind == "category":
            codes, unseen = _encode(cells, column.levels)
            return codes[:, None], unseen
        if column.kind == "date":
            return self._date(column, cells), {}
        if column.kind == "vector":
            return self._vector(column, cells), {}
        values = self._number(cells)
        is_bare = column.percent and not holds(as_text(cells), b"%")
        if is_bare and (large := np.abs(values.to_numpy()) > 1).any():
            raise CellError(large.argmax(), "the model learned percentages here: add the % sign")
        return values, {}

    def _number(self, cells: Cells) -> Cells:
        values = self.numbers(cells)
        if (beyond := np.abs(values.to_numpy()) > LARGEST_VALUE).any():
            row = int(beyond.argmax())
            raise CellError(
                row,
                f"{values[row].as_py():g} is infinite or beyond {LARGEST_VALUE:g}; leave the cell "
                "empty if it is unknown",
            )
        return values

    def _date(self, column: Column, cells: Cells) -> ndarray:
        try:
            order = self.orders.get(column.name, column.order)
            times, self.orders[column.name] = dates.moments(cells, order)
        except dates.EitherOrder as error:
            raise CellError(error.row, f"{error}; write the dates as 2024-12-31") from None
        return np.stack(dates.calendar(times, column.parts), axis=1)

    def _vector(self, column: Column, cells: Cells) -> ndarray:
        out = np.full((len(cells), column.size), np.nan)
        if cells.null_count == len(cells):
            return out
        if not is_vector(cells.type):
            raise CellError(0, f"the model needs lists of {column.size} numbers here")
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        if len(odd := np.flatnonzero((lengths > 0) & (lengths != column.size))):
            sizes = f"this has {lengths[odd[0]]} entries, not {column.size}"
            raise CellError(odd[0], f"the lists differ in length: {sizes}")
        rows = np.flatnonzero(lengths)
        try:
            out[rows] = self._number(pc.list_flatten(cells)).to_numpy().reshape(-1, column.size)
        except CellError as error:
            raise CellError(rows[error.row // column.size], str(error)) from None
        return out


def side_by_side(parts: list[Cells | ndarray], n_rows: int) -> ndarray:
    """Columns as rows, a tile at a time so that the turning happens in the cache."""
    widths = [1 if isinstance(part, pa.ChunkedArray) else part.shape[1] for part in parts]
    starts = np.cumsum([0, *widths]).tolist()
    rows = np.empty((n_rows, starts[-1]))
    step = max(4096, _TILE_CELLS // starts[-1])

    def fill(top: int) -> None:
        tile = np.empty((starts[-1], min(step, n_rows - top)))
        for part, start, end in zip(parts, starts, starts[1:], strict=False):
            piece = part[top : top + step]
            tile[start:end] = piece.T if isinstance(piece, ndarray) else piece.to_numpy()
        rows[top : top + step] = tile.T

    if n_rows <= step:
        fill(0)
    else:
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            list(pool.map(fill, range(0, n_rows, step)))
    return rows


def level_key(text: str) -> str:
    """Letter case and spaces do not matter, nor what a spreadsheet does to 007 or 7.0."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return whole[1] if (whole := _WHOLE.fullmatch(key)) else key


def find_levels(texts: list[str], counts: ndarray, least: int = 0) -> tuple[str, ...]:
    """Of ``least`` rows or more: the commonest first, each as it is most often spelled."""
    totals, spellings = Counter[str](), dict[str, str]()
    for count, text in sorted(zip((-counts).tolist(), texts, strict=True)):
        key = level_key(text)
        totals[key] -= count
        spellings.setdefault(key, text)
    # Among words, "none" is an answer; and so is "-" beside "+".
    gaps = set(MISSING) - {"none"} - ({"-"} if "+" in totals else set())
    if all(spellings[key].isupper() for key in totals.keys() - gaps | {"na"} & totals.keys()):
        gaps.discard("na")  # Among codes in capitals, it may be Namibia or North America.
    keys = sorted(
        (key for key in totals.keys() - gaps if totals[key] >= least),
        key=lambda key: (-totals[key], key),
    )
    return tuple(spellings[key] for key in keys)


@lru_cache(maxsize=256)
def _positions(levels: tuple[str, ...]) -> dict[str, float]:
    return dict.fromkeys(MISSING, np.nan) | {level_key(text): i for i, text in enumerate(levels)}


def _encode(cells: Cells, levels: tuple[str, ...]) -> tuple[ndarray, dict[int, str]]:
    """Each cell's position among the levels, and by row the text of those that have none."""
    values, index = distinct(cells)
    texts, positions = values.to_pylist(), _positions(levels)
    codes = np.array([positions.get(level_key(text), UNSEEN) for text in texts], float)[index]
    return codes, {row: texts[index[row]] for row in np.flatnonzero(codes == UNSEEN).tolist()}
