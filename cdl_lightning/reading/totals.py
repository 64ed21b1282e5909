"""Rows of totals or means at the foot of a table, which are no samples."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
from numpy import ndarray

from cdl_lightning.data.schema import Block
from cdl_lightning.reading.columns import parsing
from cdl_lightning.reading.columns.parsing import CellError, Cells, NumberReader
from cdl_lightning.reading.source import Batch

_TOTAL = re.compile(
    r"(?i)((grand |sub-?|overall )?totals?( general| général)?|sum|overall|all"
    r"|totale|totaal|summe|gesamt(summe|ergebnis)?|suma|合计|总计|合計)[:. ]*"
)
_MEAN = re.compile(r"(?i)(average|avg|mean|mittelwert|moyenne|promedio)[:. ]*")
# A total or a mean may have been rounded by this share.
_ROUNDING = 1e-3
# A total of many rows is over this many times the largest of them.
_TOTAL_RATIO = 2
# In fewer rows, the last is not suspected of being a total unless it is named so.
_FEWEST_ROWS_WITH_TOTAL = 5
# A last batch of fewer rows says too little about the rows above a total.
_FEWEST_ROWS_IN_LAST_BATCH = 20


def with_short_end_joined(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield the same rows, but join a last batch of very few to the batch before it."""
    held: Batch | None = None
    for batch, next_batch in pairwise(chain(batches, [None])):
        assert batch is not None
        if held is not None and next_batch is None and _is_short_end(held, batch):
            pairs = zip(held, batch, strict=True)
            batch = [pa.chunked_array(a.chunks + b.chunks, a.type) for a, b in pairs]
        elif held is not None:
            yield held
        held = batch
    if held is not None:
        yield held


def _is_short_end(before: Batch, last: Batch) -> bool:
    have_same_types = [cells.type for cells in before] == [cells.type for cells in last]
    return have_same_types and len(last[0]) < _FEWEST_ROWS_IN_LAST_BATCH


def summary_rows(
    columns: Mapping[int, Cells],
    n_rows: int,
    levels: Mapping[int, Sequence[str]],
    decimal: str | None,
) -> list[str]:
    """Return the names, such as "Total", of the last rows, if they sum up the rows above them.

    A name alone is not enough, since a company may be called Total and a rating be Average.

    Args:
        columns: The cells of a table's last rows, by the column's position.
        n_rows: The number of those rows.
        levels: By position, the levels of a model's categories, which name no summary.
        decimal: The table's decimal mark, if it is known.
    """
    named_rows = {}
    for row in reversed(range(1, n_rows)):
        name = _summary_name(columns, row, levels)
        if name is None:
            break
        named_rows[row] = name

    n_samples = n_rows - len(named_rows)
    names: list[str] = []
    for row, name in named_rows.items():
        samples_and_row = np.append(np.arange(n_samples), row)
        if not _sums_up(name, [cells.take(samples_and_row) for cells in columns.values()], decimal):
            break
        names.insert(0, name)
    return names


def _summary_name(
    columns: Mapping[int, Cells], row: int, levels: Mapping[int, Sequence[str]]
) -> str | None:
    """Return the row's word for a total or a mean, unless that is a usual value of its column."""
    for position, cells in columns.items():
        if not parsing.is_text(cells.type):
            continue
        name = (cells[row].as_py() or "").strip()
        if not _TOTAL.fullmatch(name) and not _MEAN.fullmatch(name):
            continue
        if name not in (*levels.get(position, ()), *parsing.as_text(cells[:row]).to_pylist()):
            return name
    return None


def _sums_up(name: str, columns: list[Cells], decimal: str | None) -> bool:
    """Whether the last cells of the columns are what a row of this name would hold."""
    numbers = _columns_of_numbers(columns, decimal)
    if _TOTAL.fullmatch(name) and (_has_new_gap(columns) or any(map(_ends_in_total, numbers))):
        return True
    return 2 * sum(map(_ends_in_mean, numbers)) > len(numbers)


def _columns_of_numbers(columns: Iterable[Cells], decimal: str | None) -> list[ndarray]:
    """Read the columns that hold numbers, both in the last row and above it."""
    numbers = []
    for cells in columns:
        if not parsing.is_number(cells.type) and not parsing.is_text(cells.type):
            continue
        try:
            values = NumberReader(decimal, ".")(cells).to_numpy()
        except CellError:
            continue
        is_filled = ~np.isnan(values)
        if is_filled[-1] and is_filled[:-1].any():
            numbers.append(values[is_filled])
    return numbers


def _has_new_gap(columns: Iterable[Cells]) -> bool:
    """Whether some column is empty in the last row alone."""
    for cells in columns:
        if parsing.as_text(cells[-1:])[0].as_py():
            continue
        if "" not in parsing.as_text(cells[:-1]).to_pylist():
            return True
    return False


def _ends_in_total(values: ndarray) -> bool:
    """Whether the last value is the sum of the others, or of those and many earlier ones."""
    last = values[-1]
    above = values[:-1]
    is_sum = last != 0 and np.isclose(last, above.sum(), rtol=_ROUNDING)
    is_far_larger = np.ptp(above) > 0 and abs(last) > _TOTAL_RATIO * np.abs(above).max()
    return bool(is_sum or is_far_larger)


def _ends_in_mean(values: ndarray) -> bool:
    """Whether the last value is the mean of the others, to a tenth of their spread."""
    above = values[:-1]
    return bool(np.isclose(values[-1], above.mean(), rtol=_ROUNDING, atol=above.std() / 10))


def refuse_unnamed_total(title: str, block: Block) -> None:
    """Refuse a last row in which every non-zero number is the sum of the numbers above it."""
    rows = block.rows
    if len(rows) < _FEWEST_ROWS_WITH_TOTAL:
        return

    # In sparse counts a row can equal the sums by chance, but it then exceeds no row above it.
    exceeds_other_rows = False
    for feature in np.flatnonzero(np.nan_to_num(rows[-1])):
        if block.schema.sources[feature].kind not in ("number", "vector"):
            continue
        last = rows[-1, feature]
        above = np.nan_to_num(rows[:-1, feature])
        if not np.isclose(last, above.sum(), rtol=_ROUNDING):
            return
        if abs(last) > np.abs(above).max():
            exceeds_other_rows = True
    if exceeds_other_rows:
        raise ValueError(f"{title}: the last row is the total of the rows above it; remove it")
