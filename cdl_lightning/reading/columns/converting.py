"""A column's cells as the raw numbers that its kind gives."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.base.tensors import LARGEST_VALUE
from cdl_lightning.data.schema import Column
from cdl_lightning.reading.columns import dates, parsing
from cdl_lightning.reading.columns.levels import encode_levels
from cdl_lightning.reading.columns.parsing import CellError, Cells, NumberReader

# The size of the tiles in which columns are transposed into rows.
_TILE_CELLS = 2**19
_FEWEST_TILE_ROWS = 4096


class Converted(NamedTuple):
    """One column's share of the raw rows."""

    values: ndarray
    """Of shape (rows, the column's features)."""
    unseen: dict[int, str]
    """By row, the text of levels that training did not have."""


class Novelty(NamedTuple):
    """Something that a column's new cells have, and its training cells had not."""

    column_name: str
    description: str


class Converter:
    """Converts one file's columns, block after block, and remembers how the file spells them."""

    def __init__(self, number_reader: NumberReader) -> None:
        self.novelties = Counter[Novelty]()
        """The number of rows so far that had each novelty."""
        self._number_reader = number_reader
        self._date_orders: dict[str, str] = {}

    def convert(self, column: Column, cells: Cells) -> Converted:
        """Read ``cells`` as the kind that ``column`` gives. A bad cell raises ``CellError``."""
        if column.kind == "category":
            codes, unseen = encode_levels(cells, column.levels)
            self.novelties[Novelty(column.name, "unseen levels")] += len(unseen)
            return Converted(codes[:, None], unseen)

        if column.kind == "date":
            values = self._dates(column, cells)
        elif column.kind == "vector":
            values = self._vectors(column, cells)
        elif column.clock and not parsing.is_number(cells.type):
            values = dates.durations(cells, column.clock).seconds[:, None]
        else:
            values = self._numbers(cells)[:, None]
            if column.percent:
                _refuse_bare_percentages(values, cells)
        return Converted(values, unseen={})

    def _numbers(self, cells: Cells) -> ndarray:
        """Parse numbers, and refuse those that are too large to train on."""
        values = self._number_reader(cells).to_numpy()
        is_too_large = np.abs(values) > LARGEST_VALUE
        if is_too_large.any():
            row = is_too_large.argmax()
            raise CellError(
                row,
                f"{values[row]:g} is infinite or beyond {LARGEST_VALUE:g}; leave the cell empty "
                "if it is unknown",
            )
        return values

    def _dates(self, column: Column, cells: Cells) -> ndarray:
        """Return the column's calendar parts, of shape (rows, parts)."""
        order = self._date_orders.get(column.name, column.order)
        try:
            moments = dates.moments(cells, order)
        except dates.AmbiguousDateOrder as error:
            raise CellError(error.row, f"{error}; write the dates as 2024-12-31") from None
        self._date_orders[column.name] = moments.order
        values = np.stack(dates.calendar_parts(moments.times, column.parts), axis=1)

        # A part that every training date stated is missing in a new date that lacks it.
        for part in column.stated:
            if part in moments.unstated:
                lacks_part = moments.unstated[part]
                values[lacks_part, column.parts.index(part)] = np.nan
                novelty = Novelty(column.name, f"dates with no {part}")
                self.novelties[novelty] += int(lacks_part.sum())
        return values

    def _vectors(self, column: Column, cells: Cells) -> ndarray:
        """Return the lists' entries, of shape (rows, size). An empty list gives a row of NaN."""
        values = np.full((len(cells), column.size), np.nan)
        if cells.null_count == len(cells):
            return values
        if not parsing.is_vector(cells.type):
            raise CellError(0, f"the model needs lists of {column.size} numbers here")

        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        has_wrong_length = (lengths > 0) & (lengths != column.size)
        if has_wrong_length.any():
            row = has_wrong_length.argmax()
            raise CellError(
                row,
                f"the lists differ in length: this has {lengths[row]} entries, not {column.size}",
            )

        filled_rows = np.flatnonzero(lengths)
        try:
            entries = self._numbers(pc.list_flatten(cells))
        except CellError as error:  # Its row is a position among the entries of all lists.
            raise CellError(filled_rows[error.row // column.size], str(error)) from None
        values[filled_rows] = entries.reshape(-1, column.size)
        return values


def _refuse_bare_percentages(values: ndarray, cells: Cells) -> None:
    """Where training had 45%, a new 0.45 is the same number, but a bare 45 is a mistake."""
    if parsing.may_contain(parsing.as_text(cells), b"%"):
        return
    is_above_one = np.abs(values) > 1
    if is_above_one.any():
        raise CellError(is_above_one.argmax(), "the model learned percentages here: add the % sign")


def side_by_side(parts: list[ndarray], n_rows: int) -> ndarray:
    """Do what ``np.hstack`` does, a tile at a time, so that the transposing is done in cache."""
    width = sum(part.shape[1] for part in parts)
    rows = np.empty((n_rows, width))
    tile_rows = max(_FEWEST_TILE_ROWS, _TILE_CELLS // width)
    for start in range(0, n_rows, tile_rows):
        tile = slice(start, start + tile_rows)
        rows[tile] = np.concatenate([part[tile].T for part in parts]).T
    return rows
