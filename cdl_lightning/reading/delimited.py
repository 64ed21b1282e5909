"""CSV and its relatives. We find the dialect and the header, and pyarrow parses the rows."""

import csv
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from cdl_lightning.reading import source
from cdl_lightning.reading.columns.parsing import as_text, flags, holds, looks_numeric
from cdl_lightning.reading.layout import Layout, fold
from cdl_lightning.reading.source import HEAD_ROWS, Batch, Record, Source
from cdl_lightning.reading.text import MAX_LINE, TextFile

_BLOCK_CELLS = 2**20


class DelimitedTable(Source):
    def __init__(self, file: TextFile, layout: Layout) -> None:
        self.file, self.title, self.notes = file, str(file.path), file.notes
        headed = layout.header or layout.named & set(map(fold, "".join(file.head[:1]).split()))
        vectors = None if headed else _word_vectors(file.head)
        self.quoted = vectors is None
        if vectors:
            names, self.index = None, [0]
            self.separator, self.first_line, width = vectors
        else:
            self.separator = max(",;\t| ", key=lambda mark: _plausibility(file.head, mark))
            rows = list(islice(_records(file.head, self.separator), HEAD_ROWS))
            names, self.first_line, notes = source.find_header(self.title, rows, layout)
            self.notes += notes
            width = source.usual_width([cells for _, cells in rows])
            if names and self._has_row_names(len(names), rows):
                names.insert(0, "")
        self.names, self.headerless = names or source.numbered(width), names is None
        self.usual_decimal = None if self.separator == ";" else "."

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        done = yield from self._regular(columns)
        if done is None:
            return
        records, width = islice(self._rows(), done, None), len(self.names)
        while block := list(islice(records, max(1, _BLOCK_CELLS // 4 // width))):
            for line, cells in block:
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    raise ValueError(
                        f"{self.title}, line {line}: {len(cells)} cells where the header has "
                        f"{width}; mend or remove it, and quote cells holding {self.separator!r}"
                    )
            yield [pa.chunked_array([[row[c] for _, row in block]], pa.string()) for c in columns]

    def place(self, row: int) -> str:
        return f"line {next(islice(self._rows(), row, None))[0]}"

    def _regular(self, columns: Sequence[int]) -> Generator[Batch, None, int | None]:
        """As far as pyarrow can go. If that is not the end, returns the number of rows read.

        It stops at uneven rows, spaces that align or precede a quote, and cells of several lines.
        """
        if self.separator == " " and self.quoted:
            return 0
        done, size = 0, max(8 * _BLOCK_CELLS, min(2**26, 8 * len(self.names) ** 2))
        with self.file.open() as file:
            for _ in range(self.first_line - 1):
                file.readline()
            while text := file.read(size):
                if (table := self._parse(text + file.readline(MAX_LINE))) is None:
                    return done
                done += len(table)
                yield [table.column(c) for c in columns]
        return None

    def _parse(self, text: str) -> pa.Table | None:
        quotes, width = self.quoted and '"' in text, len(self.names)
        if "\0" in text:
            return None
        types = {f"f{c}": pa.string() for c in range(width)}
        try:
            size = max(2**20, 2048 * width)
            table = arrow_csv.read_csv(
                pa.BufferReader(text.encode()),
                arrow_csv.ReadOptions(autogenerate_column_names=True, block_size=size),
                arrow_csv.ParseOptions(delimiter=self.separator, quote_char=quotes and '"'),
                arrow_csv.ConvertOptions(
                    column_types=types, null_values=[""], strings_can_be_null=True
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = table.columns
        if len(columns) < width or any(c.null_count < len(c) for c in columns[width:]):
            return None
        texts = columns[:width] if quotes else []
        if any(holds(cells, b"\n", b"\r") for cells in texts):
            return None
        if any(holds(cells, b'"') for cells in texts) and f'{self.separator} "' in text:
            return None
        blank = np.ones(len(table), bool)
        for cells in columns[:width]:
            blank &= flags(pc.equal(as_text(cells), ""))
            if not blank.any():
                return table
        return table.filter(~blank)

    def _rows(self) -> Iterator[Record]:
        records = _records(self.file.lines(), self.separator, self.quoted, self.title)
        return (record for record in records if record[0] >= self.first_line)

    def _has_row_names(self, n_names: int, rows: list[Record]) -> bool:
        """R's write.table gives them no place in the header."""
        below = [cells for line, cells in rows if line >= self.first_line]
        longer = all(len(cells) == n_names + 1 for cells in below) and any(c[-1] for c in below)
        like_r = self.separator in " \t" or self.file.head[self.first_line - 2].startswith('"')
        return longer and like_r and len({cells[0] for cells in below}) == len(below)


def _records(
    lines: Iterable[str], separator: str, quoted: bool = True, title: str | None = None
) -> Iterator[Record]:
    """Line numbers and cells of the rows that are not blank. Without ``title``, a lenient trial."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines:
            line = line if quoted or separator != " " else line.replace("\t", " ")
            taken.append(line.strip(" \t\r\n") if separator == " " else line)
            yield taken[-1]

    quote = '"' if quoted else None
    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True, quotechar=quote)
    try:
        while (cells := _next_row(reader)) is not None:
            if title and len(taken) > 1:
                _next_row(csv.reader(taken, reader.dialect, strict=True))
                if len(cells) > 2 and all(t.count(separator) == len(cells) - 1 for t in taken):
                    raise csv.Error("one cell holds the rows below it")
            if any(map(str.strip, cells)):
                yield reader.line_num, cells
            taken.clear()
    except csv.Error as error:
        if title:
            line = reader.line_num - len(taken) + 1
            raise ValueError(f"{title}, line {line}: a quote is left open ({error})") from error


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """The limit on a cell's length is the whole process's, so it is raised only for this call."""
    limit = csv.field_size_limit(MAX_LINE)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(limit)


def _plausibility(head: list[str], separator: str) -> tuple[float, int]:
    """The right separator cuts rows of one width into cells, many of which are numbers."""
    rows = [cells for _, cells in islice(_records(head, separator), HEAD_ROWS)]
    width = source.usual_width(rows) if rows else 0
    cells = [cell for row in rows if len(row) == width for cell in row[:200]]
    # A number beside another separator is a sign of a wrong cut: 13,7;1,6 would give "7;1".
    other = r"[,;\t|]" if separator == " " else r"^\d.*[;\t]|[;\t]-?\d+$"
    merit = sum((looks_numeric(c) and c[-1] != ",") or -bool(re.search(other, c)) for c in cells)
    if any(re.fullmatch(r"\[-?\d[-+.\de]*", cell) for cell in cells):  # A list is one cell.
        return -1, 0
    share = merit / max(len(cells), 1) + 0.5 * (width > 1 and separator != " ")
    return share * sum(len(row) == width for row in rows), width if share > 0 else 0


def _word_vectors(head: list[str]) -> tuple[str, int, int] | None:
    """If each line is a token and its numbers: the separator, first line and number of cells."""
    lines = [line.rstrip(" \t\r\n") for line in head[:HEAD_ROWS] if line.strip()]
    separator = "\t" if lines and lines[-1].count("\t") > 1 else " "
    rows = [re.split(f"[\t{separator}]", line) for line in lines]
    if len(rows) < 2 or len(rows[-1]) < 3:
        return None
    counted = bool(re.fullmatch(rf"\d+\s{len(rows[-1]) - 1}", lines[0]))
    rows = rows[counted:]
    tokens = [row[0] for row in rows]
    number = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.I).fullmatch
    if not all(len(row) == len(rows[0]) and all(map(number, row[1:200])) for row in rows):
        return None
    if separator == "\t" and not counted and source.is_header(rows[0], rows[1:]):
        return None
    words = sum(not looks_numeric(t) and not re.search(r'\d[,;]|^".+"$', t) for t in tokens)
    different = len(set(tokens)) == len(tokens) and 2 * words > len(tokens)
    return (separator, 1 + counted, len(rows[0])) if counted or different else None
