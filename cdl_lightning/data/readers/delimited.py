"""CSV and its relatives: finding the separator and the header, and reading blocks of rows."""

from __future__ import annotations

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from bs4 import UnicodeDammit

from cdl_lightning.data.readers.layout import MAX_CELLS, Layout, check_size
from cdl_lightning.data.readers.names import fold
from cdl_lightning.data.readers.numbers import MISSING, NumberReader, looks_numeric

MAX_LINE = 2**24
_HEAD_CHARACTERS, _HEAD_ROWS = 2**18, 100
_BLOCK_CELLS = 2**18


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if not m.is_dir() and "__MACOSX" not in m.filename]
        if len(members) != 1:
            raise ValueError(f"{path} holds {len(members)} files; unpack it and give one")
        return archive.open(members[0])


OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


class DelimitedTable:
    def __init__(self, path: Path, layout: Layout) -> None:
        self.path = path
        with self._open() as file:
            sample = file.read(2**20) + file.readline(MAX_LINE)
        sample += bytes(-len(sample) % 4)  # In UTF-16 a line ends half a character later.
        found = UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"]).original_encoding
        self.encoding = layout.encoding or found or "utf-8"
        try:
            codecs.lookup(self.encoding)
        except LookupError as error:
            raise ValueError(f"{path}: {error}; try utf-8, cp1252 or utf-16") from error
        head = self._head()
        self.separator = max(",;\t| ", key=lambda separator: _plausibility(head, separator))
        rows = list(islice(_records(head, self.separator), _HEAD_ROWS))
        if not rows:
            raise ValueError(f"{path} has no rows")
        self.names, self.first_line = self._find_header(rows, layout)
        check_size(path, 0, len(self.names) - 2)
        self.numbers = NumberReader(layout.decimal, usual=None if self.separator == ";" else ".")

    def check_size(self) -> None:
        """No number needs 32 bytes, so a larger file is refused before it is read."""
        if self.path.stat().st_size > 32 * MAX_CELLS:
            check_size(self.path, MAX_CELLS + 1, 1)

    def blocks(self, features: Sequence[int], texts: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        """For each block: its numbers, its columns of text, and a name for each row's place."""
        records = (
            r for r in _records(self._lines(), self.separator, self.path) if r[0] >= self.first_line
        )
        width = len(self.names)
        while block := list(islice(records, max(1, _BLOCK_CELLS // width))):
            for line, cells in block:
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    raise ValueError(
                        f"{self.path}, line {line}: {len(cells)} cells where the header has "
                        f"{width}; mend or remove it, and quote cells holding {self.separator!r}"
                    )
            places = [f"line {line}" for line, _ in block]
            flat = pa.array([cells[c] for _, cells in block for c in features], pa.string())

            def where(cell: int, places: list[str] = places) -> str:
                row, column = divmod(cell, len(features))
                return f"{self.path}, {places[row]}, column {self.names[features[column]]!r}"

            values = self.numbers(flat, where).reshape(len(block), len(features))
            yield values, [[cells[c].strip() for _, cells in block] for c in texts], places

    def _open(self) -> IO[bytes]:
        opener = OPENERS.get(self.path.suffix.lower())
        return opener(self.path) if opener else self.path.open("rb")

    def _lines(self) -> Iterator[str]:
        with io.TextIOWrapper(self._open(), self.encoding, newline="") as file:
            try:
                while line := file.readline(MAX_LINE):
                    if len(line) == MAX_LINE or "\0" in line:
                        raise ValueError(
                            f"{self.path} is no text table (it is binary, or a line is over "
                            f"{MAX_LINE:,} characters); save it as CSV or Parquet"
                        )
                    yield line.removeprefix("\ufeff")
            except UnicodeError as error:
                raise ValueError(
                    f"{self.path} is not all {self.encoding} text; save it as UTF-8, or name "
                    "its encoding with --data.encoding"
                ) from error

    def _head(self) -> list[str]:
        head, size = [], 0
        for line in self._lines():
            head.append(line)
            size += len(line)
            if size > _HEAD_CHARACTERS and len(head) >= 12:
                break
        return head

    def _find_header(
        self, rows: list[tuple[int, list[str]]], layout: Layout
    ) -> tuple[list[str], int]:
        """The column names, and the line on which the data start. Titles above are passed over."""
        width = _usual_width([cells for _, cells in rows])
        wanted = {fold(n) for n in (layout.label, layout.id, *(layout.columns or ())) if n}
        full = [i for i, (_, cells) in enumerate(rows) if 2 * sum(map(bool, cells)) > width]
        start = full[0] if full else 0
        matches = [len(wanted & set(map(fold, cells))) for _, cells in rows]
        named = [i for i in full if 2 * matches[i] >= len(wanted) > 0]
        if named:
            start = max(named, key=matches.__getitem__)
        line, cells = rows[start]
        below = [cells for _, cells in rows[start + 1 :]]
        header = layout.header
        if header is None:
            header = bool(named) or _is_header(cells, below)
            if not header and start > 0 and not rows[start - 1][1][0].startswith("#"):
                raise ValueError(
                    f"{self.path}, line {rows[start - 1][0]}: this may be a title, or a header or "
                    f"row with fewer cells than the {width} below it; remove or complete the line"
                )
        if not header:
            return [f"column_{i + 1}" for i in range(width)], line if layout.header is None else 1
        names = [name.strip() for name in cells]
        if names[0] == "#" and len(names) == width + 1:  # As numpy.savetxt writes a header.
            del names[0]
        while len(names) > 1 and not names[-1] and not any(any(r[len(names) - 1 :]) for r in below):
            names.pop()
        return names, line + 1


def _records(
    lines: Any, separator: str, path: Path | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells of the rows that are not blank. Without ``path``, a lenient trial."""
    if separator == " ":
        lines = (line.strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
    except csv.Error as error:
        if path:
            raise ValueError(
                f"{path}, line {reader.line_num}: {error}; is a quote left open?"
            ) from error


def _usual_width(rows: list[list[str]]) -> int:
    """The number of cells in most rows, where a wider row counts for more."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: counts[width] * width)


def _plausibility(head: list[str], separator: str) -> tuple[float, int]:
    """The right separator cuts rows of one width into cells that are mostly numbers."""
    rows = [cells for _, cells in islice(_records(head, separator), _HEAD_ROWS)]
    width = _usual_width(rows) if rows else 0
    cells = [cell for row in rows if len(row) == width for cell in row[:200]]
    # Text holding another separator is a sign of a wrong cut: 13,7;1,6 would give "7;1".
    wrong = sum(";" in cell or "\t" in cell for cell in cells if cell[:1].isdigit())
    numeric = sum(map(looks_numeric, cells))
    return (numeric - wrong) / max(len(cells), 1) * sum(len(row) == width for row in rows), width


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    """Text above a column of numbers; or rising numbers, such as 0, 1, 2 or wavelengths."""
    words = [
        i for i, c in enumerate(cells) if not looks_numeric(c) and c.strip().lower() not in MISSING
    ]
    if words:
        numeric_below = (looks_numeric(row[i]) for i in words for row in below if i < len(row))
        return not any(map(looks_numeric, cells)) or any(numeric_below)
    given = [cell.strip() for cell in cells if cell.strip()]
    if len(given) > 2 and given == [str(i) for i in range(len(given))]:
        return True
    return len(given) >= 10 and _rises(cells) and not any(map(_rises, below[:10]))


def _rises(cells: list[str]) -> bool:
    text = [cell.replace(",", ".") for cell in cells if re.fullmatch(r"\d+([.,]\d+)?", cell)]
    return len(text) >= len(cells) - 1 and all(float(a) < float(b) for a, b in pairwise(text))
