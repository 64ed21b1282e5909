"""A column's cells as the raw numbers that its kind gives."""

import re
import unicodedata
from collections import Counter, defaultdict
from functools import lru_cache

import numpy as np
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.base.tensors import LARGEST_VALUE
from cdl_lightning.data.schema import UNSEEN, Column
from cdl_lightning.reading.columns import dates, parsing
from cdl_lightning.reading.columns.parsing import CellError, Cells, NumberReader

_TILE_CELLS = 2**19
_WHOLE = re.compile(r"0*(\d+)([.,]0{1,2})?")


class Converter:
    """Converts one file's columns, block after block, and remembers how the file spells them."""

    def __init__(self, numbers: NumberReader) -> None:
        self.numbers, self.orders = numbers, dict[str, str]()
        self.novelties = Counter[tuple[str, str]]()
        """The number of rows in which a column had something that training had not."""

    def __call__(self, column: Column, cells: Cells) -> tuple[ndarray, dict[int, str]]:
        """The raw values, and by row the text of unseen levels."""
        if column.kind == "category":
            codes, unseen = _encode(cells, column.levels)
            self.novelties[column.name, "unseen levels"] += len(unseen)
            return codes[:, None], unseen
        if column.kind == "date":
            return self._date(column, cells), {}
        if column.kind == "vector":
            return self._vector(column, cells), {}
        if column.clock and not parsing.is_number(cells.type):
            return dates.durations(cells, column.clock)[0][:, None], {}
        values = self._number(cells)
        is_bare = column.percent and not parsing.holds(parsing.as_text(cells), b"%")
        if is_bare and (large := np.abs(values) > 1).any():
            raise CellError(large.argmax(), "the model learned percentages here: add the % sign")
        return values[:, None], {}

    def _number(self, cells: Cells) -> ndarray:
        values = self.numbers(cells).to_numpy()
        if (beyond := np.abs(values) > LARGEST_VALUE).any():
            what = f"{values[beyond][0]:g} is infinite or beyond {LARGEST_VALUE:g}"
            raise CellError(beyond.argmax(), f"{what}; leave the cell empty if it is unknown")
        return values

    def _date(self, column: Column, cells: Cells) -> ndarray:
        try:
            order = self.orders.get(column.name, column.order)
            times, self.orders[column.name], absent = dates.moments(cells, order)
        except dates.EitherOrder as error:
            raise CellError(error.row, f"{error}; write the dates as 2024-12-31") from None
        values = np.stack(dates.calendar(times, column.parts), axis=1)
        for part in filter(absent.__contains__, column.stated):
            values[absent[part], column.parts.index(part)] = np.nan
            self.novelties[column.name, f"dates with no {part}"] += int(absent[part].sum())
        return values

    def _vector(self, column: Column, cells: Cells) -> ndarray:
        out = np.full((len(cells), column.size), np.nan)
        if cells.null_count == len(cells):
            return out
        if not parsing.is_vector(cells.type):
            raise CellError(0, f"the model needs lists of {column.size} numbers here")
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        if len(odd := np.flatnonzero((lengths > 0) & (lengths != column.size))):
            sizes = f"this has {lengths[odd[0]]} entries, not {column.size}"
            raise CellError(odd[0], f"the lists differ in length: {sizes}")
        rows = np.flatnonzero(lengths)
        try:
            out[rows] = self._number(pc.list_flatten(cells)).reshape(-1, column.size)
        except CellError as error:
            raise CellError(rows[error.row // column.size], str(error)) from None
        return out


def side_by_side(parts: list[ndarray], n_rows: int) -> ndarray:
    """Columns as rows, a tile at a time so that the turning happens in the cache."""
    rows = np.empty((n_rows, sum(part.shape[1] for part in parts)))
    step = max(4096, _TILE_CELLS // rows.shape[1])
    for top in range(0, n_rows, step):
        rows[top : top + step] = np.concatenate([part[top : top + step].T for part in parts]).T
    return rows


def level_key(text: str, cased: bool = False) -> str:
    """Spaces do not matter, nor what a spreadsheet does to 007 or 7.0."""
    key = " ".join(unicodedata.normalize("NFKC", text).split())
    return whole[1] if (whole := _WHOLE.fullmatch(key)) else key if cased else key.casefold()


def find_levels(texts: list[str], counts: ndarray, cased: bool) -> dict[str, int]:
    """The levels and their rows: the commonest first, each as it is most often spelled."""
    found = defaultdict[str, Counter[str]](Counter)
    for text, count in sorted(zip(texts, counts.tolist(), strict=True)):
        found[level_key(text)][" ".join(text.split())] += count
    usual = {key: spellings.most_common(1)[0][0] for key, spellings in found.items()}
    # Among words, "none" is an answer; and so is "-" beside "+".
    gaps = set(parsing.MISSING) - {"none"} - ({"-"} if "+" in found else set())
    if all(usual[key].isupper() for key in found.keys() - gaps | {"na"} & found.keys()):
        gaps.discard("na")  # Among codes in capitals, it may be Namibia or North America.
    levels = Counter[str]()
    for key in sorted(found.keys() - gaps):
        apart = _case_matters(key, found[key], cased)
        levels.update(found[key] if apart else {usual[key]: found[key].total()})
    return dict(levels.most_common())


def _case_matters(key: str, spellings: Counter[str], cased: bool) -> bool:
    """It does where two spellings are common, unless they are just red, Red or RED."""
    if len({level_key(text, cased=True) for text in spellings}) < 2:
        return False
    common = {text for text, n in spellings.items() if n >= max(3, spellings.total() / 50)}
    is_word = len(set(key)) > 1 and common <= {key, key.upper(), key.title(), key.capitalize()}
    return cased or (len(common) > 1 and not is_word)


@lru_cache(maxsize=256)
def _positions(levels: tuple[str, ...]) -> tuple[dict[str, int], dict[str, float]]:
    """By exact spelling; and whatever the letter case, where that leaves no doubt."""
    keys = list(map(level_key, levels))
    counts, exact = Counter(keys), {level_key(text, cased=True): i for i, text in enumerate(levels)}
    folded = {key: i for i, key in enumerate(keys) if counts[key] == 1}
    return exact, dict.fromkeys(parsing.MISSING, np.nan) | folded


def _encode(cells: Cells, levels: tuple[str, ...]) -> tuple[ndarray, dict[int, str]]:
    """Each cell's position among the levels, and by row the text of those that have none."""
    values, index = parsing.distinct(cells)
    texts, (exact, folded) = values.to_pylist(), _positions(levels)
    found = [exact.get(level_key(t, cased=True), folded.get(level_key(t), UNSEEN)) for t in texts]
    codes = np.array(found, float)[index]
    return codes, {row: texts[index[row]] for row in np.flatnonzero(codes == UNSEEN).tolist()}
