"""Finds the header among the first rows of a text table or a sheet."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, pairwise, zip_longest
from typing import NamedTuple

from cdl_lightning.reading.columns.parsing import MISSING, looks_numeric
from cdl_lightning.reading.layout import Layout, are_default_names, normalise_name

# The number of rows at the top of a table by which its header and its dialect are judged.
HEAD_ROWS = 100
# A row of numbers alone, such as wavelengths, needs this many to be taken for a header.
_FEWEST_RISING_NAMES = 10
_MOST_HEADER_ROWS = 3
# A bad cell of data such as "about 13" or "#DIV/0!", as opposed to a unit such as "1/s".
_BAD_NUMBER = re.compile(r"(^|\s)[-+<>]?\d+(?![\d/^])|^#.*[!?]$")
_YEAR = re.compile(r"(19|20)\d\d")


class Record(NamedTuple):
    """A row that is not blank."""

    line: int
    """Its line in the file, counted from 1. For a row of several lines, this is the last."""
    cells: list[str]


class Header(NamedTuple):
    """What stands above a table's data."""

    names: list[str] | None
    """None if the table has no header."""
    first_data_line: int
    notes: tuple[str, ...] = ()


def find_header(title: str, records: list[Record], layout: Layout) -> Header:
    """Find the names, passing over titles and prose above them and rows of units below them.

    Args:
        title: What messages call the table.
        records: Its first rows.
        layout: It may say whether there is a header, and which names to expect there.
    """
    if not records:
        raise ValueError(f"{title} has no rows")
    if layout.header is not None and not layout.header:
        return Header(names=None, first_data_line=1)

    rows = [record.cells for record in records]
    width = usual_width(rows)
    numeric_columns = _numeric_columns(rows[len(rows) // 2 :])
    candidates = _full_rows(rows, width)

    start = _row_with_expected_names(rows, candidates, layout.expected_names)
    has_expected_names = start is not None
    if start is None:
        start = _likeliest_header_row(records, candidates, numeric_columns, width)
    line, cells = records[start]
    below = rows[start + 1 :]

    is_certain = layout.header or has_expected_names
    if not is_certain and not is_header(cells, below, are_default_names(layout.used_names)):
        if start > 0:
            _refuse_unless_comment(title, records[start - 1], width)
        return Header(names=None, first_data_line=line)

    notes = []
    end = start + 1
    stacked = _stacked_header(rows, start, numeric_columns, layout)
    if stacked is not None:
        cells = stacked.names
        end = stacked.rows.stop
        lines = f"lines {records[stacked.rows.start].line} to {records[end - 1].line}"
        example = max(cells, key=len)
        notes.append(f"{title}: {lines} were joined into names such as {example!r:.40}.")
    names = _clean_names(cells, rows[end:], width)
    if not has_expected_names and not all(names[1:]):
        notes.append(f"{title}: line {line} was taken as the header, but leaves columns unnamed.")

    numeric_columns -= _columns_not_trained_as_numbers(names, layout)
    units = _rows_of_units(records[end:], numeric_columns)
    notes += [_note_on_units(title, record) for record in units]
    last_line = records[end + len(units) - 1].line
    return Header(names, first_data_line=last_line + 1, notes=tuple(notes))


def usual_width(rows: list[list[str]]) -> int:
    """Return the number of cells in most rows, where a wider row counts for more."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: counts[width] * width)


def _is_word(cell: str) -> bool:
    """Whether the cell is neither a number nor a missing value."""
    return not looks_numeric(cell) and cell.strip().lower() not in MISSING


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _numeric_columns(rows: list[list[str]]) -> set[int]:
    """Return the columns whose top cells have some numbers, and no more words than numbers."""
    numeric_columns = set()
    for position, cells in enumerate(zip_longest(*rows[:20], fillvalue="")):
        n_numbers = sum(map(looks_numeric, cells))
        if n_numbers > 0 and n_numbers >= sum(map(_is_word, cells)):
            numeric_columns.add(position)
    return numeric_columns


def _full_rows(rows: list[list[str]], width: int) -> list[int]:
    """Return the indices of the rows that are full enough to be a header, or else the first row.

    Such a row fills over half of the columns in use, or else all but its first cells, as the
    header above an unnamed index does.
    """
    columns_in_use: set[int] = set()
    for cells in rows:
        columns_in_use.update(position for position, cell in enumerate(cells[:width]) if cell)

    full_rows = []
    for i, cells in enumerate(rows):
        is_over_half_filled = 2 * _count_filled(cells) > len(columns_in_use)
        lacks_only_first_cells = not cells[0] and all(dropwhile(lambda cell: not cell, cells))
        if is_over_half_filled or lacks_only_first_cells:
            full_rows.append(i)
    return full_rows or [0]


def _row_with_expected_names(
    rows: list[list[str]], candidates: list[int], expected_names: set[str]
) -> int | None:
    """Return the candidate with the most of the expected names, if it has at least half of them."""
    if not expected_names:
        return None
    n_matches = {i: len(expected_names & set(map(normalise_name, rows[i]))) for i in candidates}
    best = max(candidates, key=lambda i: n_matches[i])
    if 2 * n_matches[best] < len(expected_names):
        return None
    return best


class _HeaderScore(NamedTuple):
    """How much a row looks like a header. Scores are compared field by field."""

    n_names: int
    wins_ties: bool


def _likeliest_header_row(
    records: list[Record], candidates: list[int], numeric_columns: set[int], width: int
) -> int:
    """Return the candidate above the data that has the most different words.

    The data start at the first row that has numbers in most numeric columns. The first candidate
    competes with the rows that have no number there, and a blank line above a row breaks a tie. In
    a table without numeric columns, it competes with the rows that follow a blank line.
    """
    fewest_filled = min(_count_filled(record.cells) for record in records[len(records) // 2 :])
    scores: dict[int, _HeaderScore] = {}
    for i in candidates:
        line, cells = records[i]
        numeric_cells = [cells[position] for position in numeric_columns if position < len(cells)]
        n_numbers = sum(map(looks_numeric, numeric_cells))
        if 2 * n_numbers > len(numeric_columns) and _count_filled(cells) >= fewest_filled:
            break

        follows_blank = i > 0 and line > records[i - 1].line + 1
        competes = n_numbers == 0 if numeric_columns else follows_blank
        if competes or i == candidates[0]:
            wins_ties = follows_blank and bool(numeric_columns)
            scores[i] = _HeaderScore(_count_names(cells, width), wins_ties)
    return max(scores, key=lambda i: scores[i], default=candidates[0])


def _count_names(cells: list[str], width: int) -> int:
    """Count the different names that this row would give to a table of ``width`` columns."""
    n_names = len(set(filter(_is_word, cells[:width])))
    if not cells[0]:  # An index is often left unnamed.
        n_names += 1
    if any(cells[width:]):  # Text that overflows the table suggests prose.
        n_names -= 1
    return n_names


class _StackedHeader(NamedTuple):
    """A header of several rows, such as "inlet" and "outlet" above "temp" and "flow"."""

    names: list[str]
    rows: range


def _stacked_header(
    rows: list[list[str]], start: int, numeric_columns: set[int], layout: Layout
) -> _StackedHeader | None:
    """Join the header's row, ``start``, with its neighbours if only that names the columns.

    In training that is so if a row repeats its names, and the joined ones all differ. For a model,
    it is so if the joined names include more of those that the model expects.
    """
    for span in _spans_around(start, len(rows)):
        levels = rows[span.start : span.stop]
        if not all(_may_be_names(cells, numeric_columns) for cells in levels):
            continue
        names = _joined_names(levels)
        if _has_repeats(names):
            continue
        if layout.used_names:
            is_needed = _count_expected(names, layout) > _count_expected(rows[start], layout)
        else:
            is_needed = _has_repeats(rows[start]) or _repeats_under_spans(levels)
        if is_needed:
            return _with_name_of_index(_StackedHeader(names, span), rows)
    return None


def _spans_around(start: int, n_rows: int) -> Iterator[range]:
    """Yield the runs of rows that include ``start`` and leave data below: short and high first."""
    for length in range(2, _MOST_HEADER_ROWS + 1):
        for first in range(max(0, start - length + 1), start + 1):
            if first + length < n_rows:
                yield range(first, first + length)


def _may_be_names(cells: list[str], numeric_columns: set[int]) -> bool:
    """Whether the row has words, or years that repeat, where the data have numbers."""
    above_numbers = [cells[i] for i in numeric_columns if i < len(cells) and cells[i]]
    are_years = all(map(_YEAR.fullmatch, above_numbers)) and _has_repeats(above_numbers)
    return are_years or (bool(above_numbers) and all(map(_is_word, above_numbers)))


def _has_repeats(cells: list[str]) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()]
    return len(set(names)) < len(names)


def _repeats_under_spans(levels: list[list[str]]) -> bool:
    """Whether the lowest row repeats its names below wider cells, as a row of units does not."""
    top_cells = list(dropwhile(lambda cell: not cell, levels[0]))
    has_spans = _has_repeats(top_cells) or "" in top_cells[: len(levels[-1])]
    return has_spans and _has_repeats(levels[-1])


def _count_expected(names: list[str], layout: Layout) -> int:
    return len(layout.expected_names.intersection(map(normalise_name, names)))


def _joined_names(levels: list[list[str]]) -> list[str]:
    """Join each column's cells with spaces.

    A blank cell continues the one to its left, as a merged cell does, but only above a name that
    repeats. So a last column called "label" keeps that name.
    """
    columns = [[cell.strip() for cell in cells] for cells in zip_longest(*levels, fillvalue="")]
    counts = Counter(cells[-1] for cells in columns)
    spanning = [""] * len(levels)
    names = []
    for cells in columns:
        spanning = [cell or left for cell, left in zip(cells, spanning, strict=True)]
        is_ambiguous = cells[-1] and counts[cells[-1]] > 1
        parts = spanning if is_ambiguous else cells
        # A cell that is merged down stands in each of its rows.
        names.append(" ".join(dict.fromkeys(filter(None, parts))))
    return names


def _with_name_of_index(header: _StackedHeader, rows: list[list[str]]) -> _StackedHeader:
    """Add the row in which pandas names the index, below a header of several rows."""
    first_cell, *other_cells = rows[header.rows.stop]
    if header.names[0] or any(other_cells) or not _is_word(first_cell):
        return header
    with_next_row = range(header.rows.start, header.rows.stop + 1)
    return _StackedHeader([first_cell, *header.names[1:]], with_next_row)


def _refuse_unless_comment(title: str, record: Record, width: int) -> None:
    """Refuse a short line above data that have no header, as it may itself be a header or data."""
    if not record.cells[0].startswith("#"):
        raise ValueError(
            f"{title}, line {record.line}: this may be a title, or a header or "
            f"row with fewer cells than the {width} below it; remove or complete the line"
        )


def _clean_names(cells: list[str], below: list[list[str]], width: int) -> list[str]:
    """Strip the header's cells, and drop the last columns if they have neither name nor values."""
    names = [cell.strip() for cell in cells]
    if names[0] == "#" and len(names) == width + 1:  # numpy.savetxt starts a header so.
        del names[0]

    while len(names) > 1 and not names[-1]:
        last = len(names) - 1
        if any(any(row[last:]) for row in below):
            break
        names.pop()
    return names


def _columns_not_trained_as_numbers(names: list[str], layout: Layout) -> set[int]:
    """Return the expected columns in which a word is data to the model, and so is no unit."""
    if not layout.used_names:
        return set()
    text_names = layout.expected_names
    for column in layout.table:
        if column.kind in ("number", "left out"):
            text_names.discard(normalise_name(column.name))
    return {position for position, name in enumerate(names) if normalise_name(name) in text_names}


def _rows_of_units(records: list[Record], numeric_columns: set[int]) -> list[Record]:
    """Return the rows of units with which the records below a header begin."""
    rows = [record.cells for record in records]
    for i, cells in enumerate(rows):
        # The next row is not compared, because it may be a second row with the same units.
        if not _is_row_of_units(cells, data=rows[i + 2 :], numeric_columns=numeric_columns):
            return records[:i]
    return records


def _is_row_of_units(cells: list[str], data: list[list[str]], numeric_columns: set[int]) -> bool:
    """Whether the row has words above numbers, and has nothing in common with the data."""
    words = {position: cell for position, cell in enumerate(cells) if _is_word(cell)}
    if numeric_columns.isdisjoint(words) or any(map(looks_numeric, cells)):
        return False

    bad_numbers = list(filter(_BAD_NUMBER.search, words.values()))
    if 2 * len(bad_numbers) >= len(words):
        return False
    return not any(word in _column_cells(data, position) for position, word in words.items())


def _note_on_units(title: str, record: Record) -> str:
    units = " ".join(record.cells).strip()
    return f"{title}: line {record.line} was passed over as units ({units:.40})."


def _column_cells(rows: list[list[str]], position: int) -> list[str]:
    """Return a column's cells, from the rows that are long enough to have one."""
    return [row[position] for row in rows if position < len(row)]


def is_header(cells: list[str], below: list[list[str]], trained_headerless: bool = False) -> bool:
    """Judge whether a row names the columns, or is the first row of data.

    Args:
        cells: The row.
        below: The rows that follow it.
        trained_headerless: Whether the model's training table had no header. Words then make a
            header only above numbers.
    """
    word_columns = {position for position, cell in enumerate(cells) if _is_word(cell)}
    numbers = [cell.strip() for cell in cells if looks_numeric(cell)]
    if not word_columns:
        return _is_header_of_numbers(cells, numbers, below)

    # A word that recurs in its column is a value, and not a name.
    recurring = {
        position for position in word_columns if cells[position] in _column_cells(below, position)
    }
    if _numeric_columns(below) & (word_columns - recurring):
        return True
    if trained_headerless:
        return False

    if numbers:  # Numbers beside words are names only if they are years, as in "land, 2019, 2020".
        are_years = all(map(_YEAR.fullmatch, numbers))
        return are_years and len(numbers) > 1 and not recurring and _rises(numbers)
    if 2 * len(recurring) <= len(word_columns):
        return True
    return any(looks_numeric(cell) for row in below for cell in row)


def _is_header_of_numbers(cells: list[str], numbers: list[str], below: list[list[str]]) -> bool:
    """Whether a row without words is 0, 1, 2, ..., or rises like wavelengths, unlike the data."""
    if len(numbers) > 2 and numbers == [str(i) for i in range(len(numbers))]:
        return True
    if len(numbers) < _FEWEST_RISING_NAMES:
        return False
    return _rises(cells) and not any(map(_rises, below[:10]))


def _rises(cells: list[str]) -> bool:
    """Whether the cells, but for at most one, are unsigned numbers that strictly increase."""
    numbers = [cell for cell in cells if re.fullmatch(r"\d+([.,]\d+)?", cell)]
    if len(numbers) < len(cells) - 1:
        return False
    values = (float(number.replace(",", ".")) for number in numbers)
    return all(value < following for value, following in pairwise(values))
