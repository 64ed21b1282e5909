"""How a text table separates its cells: recognising that, and splitting lines by it."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from cdl_lightning.reading.columns.parsing import looks_numeric
from cdl_lightning.reading.header import HEAD_ROWS, Record, is_header, usual_width
from cdl_lightning.reading.text import MAX_LINE_LENGTH

# If several separators are equally plausible, the first of these wins.
_SEPARATORS = (",", ";", "\t", "|", " ")
# A row of a wide table is judged by this many of its cells.
_JUDGED_CELLS = 200
# The start of a list such as [0.1, 0.2], which a wrong separator would cut into several cells.
_START_OF_LIST = re.compile(r"\[-?\d[-+.\de]*")
_OTHER_SEPARATOR = re.compile(r"[,;\t|]")
_SEPARATOR_AMONG_NUMBERS = re.compile(r"^\d.*[;\t]|[;\t]-?\d+$")
_PLAIN_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE)


class Dialect(NamedTuple):
    """How lines are split into cells. The separator " " stands for any run of spaces."""

    separator: str
    has_quoting: bool = True
    """Whether double quotes enclose cells. Among word vectors, a quote is an ordinary token."""


class OpenQuote(Exception):
    """A quote that is never closed, or is closed only by a quote of a later row."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def split_records(lines: Iterable[str], dialect: Dialect, strict: bool) -> Iterator[Record]:
    """Yield the rows that are not blank, or raise ``OpenQuote``.

    With ``strict``, a row that spans several lines is checked for a quote that was left open.
    """
    lines_of_row: list[str] = []

    def remember_lines() -> Iterator[str]:
        for line in lines:
            if dialect.separator == " ":
                line = _trim_spaced_line(line, dialect)
            lines_of_row.append(line)
            yield line

    reader = csv.reader(
        remember_lines(),
        delimiter=dialect.separator,
        quotechar='"' if dialect.has_quoting else None,
        skipinitialspace=True,
    )
    try:
        while (cells := _next_row(reader)) is not None:
            if strict and len(lines_of_row) > 1:
                _check_multiline_row(lines_of_row, cells, dialect.separator)
            if any(map(str.strip, cells)):
                yield Record(reader.line_num, cells)
            lines_of_row.clear()
    except csv.Error as error:
        first_line = reader.line_num - len(lines_of_row) + 1
        raise OpenQuote(first_line, str(error)) from error


def _trim_spaced_line(line: str, dialect: Dialect) -> str:
    """Strip a line whose cells are separated by spaces. Among word vectors, tabs are spaces too."""
    if not dialect.has_quoting:
        line = line.replace("\t", " ")
    return line.strip(" \t\r\n")


def _check_multiline_row(lines: list[str], cells: list[str], separator: str) -> None:
    """Raise ``csv.Error`` if the row's quotes are malformed, or each line is a row in itself."""
    _next_row(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    if len(cells) > 2 and all(line.count(separator) == len(cells) - 1 for line in lines):
        raise csv.Error("one cell holds the rows below it")


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """Read one row, whose cells may be long.

    The limit on a cell's length is the whole process's, so it is raised only during this call.
    """
    previous_limit = csv.field_size_limit(MAX_LINE_LENGTH)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(previous_limit)


def first_records(head: list[str], dialect: Dialect) -> list[Record]:
    """Split a file's first lines as far as they can be: the dialect may be wrong, or a row cut."""
    records = []
    with suppress(OpenQuote):
        for record in islice(split_records(head, dialect, strict=False), HEAD_ROWS):
            records.append(record)
    return records


def detect_dialect(head: list[str]) -> Dialect:
    """Choose the most plausible separator for a file that starts with the lines ``head``."""
    dialects = map(Dialect, _SEPARATORS)
    return max(dialects, key=lambda dialect: _plausibility(head, dialect))


def _plausibility(head: list[str], dialect: Dialect) -> tuple[float, int]:
    """Score a separator. The right one cuts rows of one width into cells, many of them numbers.

    The second value breaks ties between positive scores in favour of more columns.
    """
    rows = [record.cells for record in first_records(head, dialect)]
    if not rows:
        return 0, 0
    width = usual_width(rows)
    regular_rows = [row for row in rows if len(row) == width]
    cells = [cell for row in regular_rows for cell in row[:_JUDGED_CELLS]]
    if any(map(_START_OF_LIST.fullmatch, cells)):
        return -1, 0

    score_per_row = sum(_cell_score(cell, dialect.separator) for cell in cells) / len(cells)
    if width > 1 and dialect.separator != " ":  # Spaces also occur inside cells.
        score_per_row += 0.5
    score = score_per_row * len(regular_rows)
    if score <= 0:
        return score, 0
    return score, width


def _cell_score(cell: str, separator: str) -> int:
    """Return 1 for a number, -1 for a sign that the line was cut in the wrong places, or else 0."""
    if looks_numeric(cell) and not cell.endswith(","):
        return 1
    # That sign is another separator inside the cell: commas cut 13,7;1,6 into 13, "7;1" and 6.
    other_separator = _OTHER_SEPARATOR if separator == " " else _SEPARATOR_AMONG_NUMBERS
    if other_separator.search(cell):
        return -1
    return 0


class WordVectors(NamedTuple):
    """The form of a file in which each line is a token and its vector."""

    dialect: Dialect
    first_data_line: int
    width: int
    """The number of cells in a line, with the token."""


def detect_word_vectors(head: list[str]) -> WordVectors | None:
    """Recognise the text formats of GloVe, word2vec and fastText by the first lines, ``head``."""
    lines = [line.rstrip(" \t\r\n") for line in head[:HEAD_ROWS] if line.strip()]
    if len(lines) < 2:
        return None
    separator = "\t" if lines[-1].count("\t") > 1 else " "
    rows = [re.split(f"[\t{separator}]", line) for line in lines]
    width = len(rows[-1])
    if width < 3:
        return None

    # word2vec and fastText start with a line that gives the numbers of tokens and dimensions.
    has_size_line = bool(re.fullmatch(rf"\d+\s{width - 1}", lines[0]))
    if has_size_line:
        rows = rows[1:]
    for row in rows:
        if len(row) != width or not all(map(_PLAIN_NUMBER.fullmatch, row[1:_JUDGED_CELLS])):
            return None

    dialect = Dialect(separator, has_quoting=False)
    if has_size_line:
        return WordVectors(dialect, first_data_line=2, width=width)
    if separator == "\t" and is_header(rows[0], rows[1:]):
        return None
    if not _is_vocabulary([row[0] for row in rows]):
        return None
    return WordVectors(dialect, first_data_line=1, width=width)


def _is_vocabulary(tokens: list[str]) -> bool:
    """Whether the tokens all differ and are mostly words: not numbers, nor the cells of a CSV."""
    csv_cell = re.compile(r'\d[,;]|^".+"$')
    words = [token for token in tokens if not looks_numeric(token) and not csv_cell.search(token)]
    return len(set(tokens)) == len(tokens) and 2 * len(words) > len(tokens)
