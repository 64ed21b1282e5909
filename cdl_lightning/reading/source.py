"""What every format of table offers: named columns, for which a header may have to be found."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, pairwise, takewhile, zip_longest
from operator import not_
from typing import Any

import numpy as np
import pyarrow as pa

from cdl_lightning.reading.columns import dates, parsing
from cdl_lightning.reading.columns.parsing import Cells, from_values, looks_numeric
from cdl_lightning.reading.layout import Layout, fold, is_numbered

Batch = list[Cells]
HEAD_ROWS = 100
Record = tuple[int, list[str]]
# The names if there are any, the line on which the data start, and notes.
Header = tuple[list[str] | None, int, tuple[str, ...]]
_AMOUNT = re.compile(r"(^|\s)[-+<>]?\d+(?![\d/^])|^#.*[!?]$")


class Source:
    """Named columns, a batch of rows at a time. Formats that can be streamed override batches."""

    notes: tuple[str, ...] = ()
    index: Sequence[int] = ()
    """The columns that the format itself marks as the rows' names."""
    headerless = False
    in_memory = False
    usual_decimal: str | None = "."

    def __init__(self, title: str, names: list[str], columns: Batch, *notes: str) -> None:
        self.title, self.names, self.columns, self.notes = title, names, columns, self.notes + notes

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        """The cells of the columns at these places, in that order."""
        yield [self.columns[c] for c in columns]

    def place(self, row: int) -> str:
        """Where a person finds the row of this number."""
        return f"row {row + (not self.in_memory)}"


def numbered(width: int) -> list[str]:
    return [f"column_{i + 1}" for i in range(width)]


def plain_columns(table: pa.Table, layout: Layout) -> pa.Table:
    """Extension types become what they store, and a struct's fields columns such as ``a.b``."""
    for c, field in enumerate(table.schema):
        cells, about = table.column(c), (field.metadata or {}).get(b"ARROW:extension:metadata", b"")
        if isinstance(field.type, pa.BaseExtensionType):
            about = getattr(field.type, "__arrow_ext_serialize__", bytes)()
            cells = cells.cast(field.type.storage_type)
        period = re.search(rb'"freq": "\d*([A-Za-z]+)', about)
        if period and not any(k.name == field.name and k.kind == "number" for k in layout.table):
            cells = dates.from_periods(cells, period[1].decode())
        if cells.type != field.type:
            table = table.set_column(c, field.name, cells)
    nested = any(map(pa.types.is_struct, table.schema.types))
    return plain_columns(table.flatten(), layout) if nested else table


class Frame(Source):
    title, in_memory = "x", True

    def __init__(self, x: Any, names: list[str] | None, layout: Layout) -> None:
        if hasattr(x, "iloc") and names:  # An index is no column, unless it is asked for by name.
            absent = layout.named - set(map(fold, names))
            if levels := [name for name in x.index.names if fold(str(name or "")) in absent]:
                x, names = x.reset_index(levels), [*map(str, levels), *names]
        elif not hasattr(x, "iloc") and not isinstance(x, np.ndarray):
            x = plain_columns(x.to_arrow() if hasattr(x, "to_arrow") else pa.table(x), layout)
            names = x.column_names
        self.x, self.names, self.headerless = x, names or numbered(x.shape[1]), names is None

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        if isinstance(self.x, pa.Table):
            yield [self.x.column(c) for c in columns]
        elif isinstance(self.x, np.ndarray):
            yield [from_values(self.x[:, c].tolist()) for c in columns]
        else:
            series = [values for _, values in self.x.items()]
            yield [_from_pandas(series[c]) for c in columns]


def _from_pandas(series: Any) -> Cells:
    kind = str(series.dtype)
    series = series.dt.to_timestamp() if kind.startswith("period") else series
    if kind == "category":
        levels = pa.array(map(parsing.spelled, series.array.categories), pa.string())
        codes = series.array.codes
        return pa.chunked_array([pa.DictionaryArray.from_arrays(codes, levels, mask=codes < 0)])
    if kind == "object" or kind.startswith(("Sparse", "interval")):
        return from_values(series.tolist())
    cells = pa.array(series.values if kind == "float64" else series, from_pandas=True)
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def usual_width(rows: list[list[str]]) -> int:
    """The number of cells in most rows, where a wider row counts for more."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: counts[width] * width)


def find_header(title: str, rows: list[Record], layout: Layout) -> Header:
    """Titles and prose above the header are passed over, and so are rows of units below it."""
    if not rows:
        raise ValueError(f"{title} has no rows")
    table, wanted = [cells for _, cells in rows], layout.named
    width, numeric = usual_width(table), _numeric_columns(table[len(table) // 2 :])
    used = len({i for cells in table for i, cell in enumerate(cells[:width]) if cell})
    full = [i for i, cells in enumerate(table) if _is_full(cells, used)] or [0]
    matches = [len(wanted & set(map(fold, cells))) if wanted else 0 for cells in table]
    named = [i for i in full if 2 * matches[i] >= len(wanted) > 0]
    start = max(named, key=matches.__getitem__) if named else _likeliest(rows, full, numeric, width)
    (line, cells), below, header = rows[start], table[start + 1 :], layout.header
    if header is None:
        header = bool(named) or is_header(cells, below, is_numbered(layout.needed))
        if not header and start > 0 and not rows[start - 1][1][0].startswith("#"):
            raise ValueError(
                f"{title}, line {rows[start - 1][0]}: this may be a title, or a header or "
                f"row with fewer cells than the {width} below it; remove or complete the line"
            )
    if not header:
        return None, line if layout.header is None else 1, ()
    names, notes = [name.strip() for name in cells], []
    if names[0] == "#" and len(names) == width + 1:  # As numpy.savetxt writes a header.
        del names[0]
    while len(names) > 1 and not names[-1] and not any(any(r[len(names) - 1 :]) for r in below):
        names.pop()
    if not named and not all(names[1:]):
        notes.append(f"{title}: line {line} was taken as the header, but leaves columns unnamed.")
    if layout.needed:
        trained = {fold(c.name) for c in layout.table if c.kind in ("number", "left out")}
        numeric -= {i for i, name in enumerate(names) if fold(name) in wanted - trained}
    for i in takewhile(lambda i: _are_units(below[i], below[i + 1 :], numeric), range(len(below))):
        line, units = rows[start + 1 + i]
        notes.append(
            f"{title}: line {line} was passed over as units ({' '.join(units).strip():.40})."
        )
    return names, line + 1, tuple(notes)


def _is_full(cells: list[str], used: int) -> bool:
    """Over half of its cells are filled, or all but the first ones, as above an unnamed index."""
    return 2 * sum(map(bool, cells)) > used or (not cells[0] and all(dropwhile(not_, cells)))


def _is_word(cell: str) -> bool:
    return not looks_numeric(cell) and cell.strip().lower() not in parsing.MISSING


def _numeric_columns(rows: list[list[str]]) -> set[int]:
    """Those with at least as many numbers as words."""
    columns = enumerate(zip_longest(*rows[:20], fillvalue=""))
    return {i for i, c in columns if sum(map(looks_numeric, c)) >= max(1, sum(map(_is_word, c)))}


def _likeliest(rows: list[Record], full: list[int], numeric: set[int], width: int) -> int:
    """Of the rows above the data, the one with the most different words."""
    merits, least = {}, min(sum(map(bool, cells)) for _, cells in rows[len(rows) // 2 :])
    for i in full:
        (line, cells), own = rows[i], rows[i][1][:width]
        n_numbers = sum(looks_numeric(cell) for c, cell in enumerate(cells) if c in numeric)
        if 2 * n_numbers > len(numeric) and sum(map(bool, cells)) >= least:
            break
        after_blank = i > 0 and line > rows[i - 1][0] + 1
        if i == full[0] or (not n_numbers and (numeric or after_blank)):
            n_words = len(set(filter(_is_word, own))) + (not own[0]) - any(cells[width:])
            merits[i] = n_words, after_blank and bool(numeric)
    return max(merits, key=merits.__getitem__, default=full[0])


def _are_units(cells: list[str], below: list[list[str]], numeric: set[int]) -> bool:
    """Words above numbers, in a row that has nothing in common with the data."""
    words = {i: cell for i, cell in enumerate(cells) if _is_word(cell)}
    amounts = sum(bool(_AMOUNT.search(word)) for word in words.values())
    if not numeric & words.keys() or 2 * amounts >= len(words) or any(map(looks_numeric, cells)):
        return False
    return not any(row[i : i + 1] == [words[i]] for row in below[1:] for i in words)


def is_header(cells: list[str], below: list[list[str]], trained_without: bool = False) -> bool:
    """Text above a column of numbers; or rising numbers, such as 0, 1, 2 or wavelengths."""
    words = [i for i, cell in enumerate(cells) if _is_word(cell)]
    numbers = [cell.strip() for cell in cells if looks_numeric(cell)]
    if not words:
        if len(numbers) > 2 and numbers == [str(i) for i in range(len(numbers))]:
            return True
        return len(numbers) >= 10 and _rises(cells) and not any(map(_rises, below[:10]))
    under = {i: [row[i] for row in below if i < len(row)] for i in words}
    repeated = sum(cells[i] in under[i] for i in words)
    numeric = any(cells[i] not in under[i] for i in _numeric_columns(below) & set(words))
    if numeric or trained_without:
        return numeric
    if not numbers:
        return 2 * repeated <= len(words) or any(looks_numeric(c) for r in below for c in r)
    years = all(re.fullmatch(r"(19|20)\d\d", cell) for cell in numbers) and len(numbers) > 1
    return years and not repeated and _rises(numbers)


def _rises(cells: list[str]) -> bool:
    text = [cell.replace(",", ".") for cell in cells if re.fullmatch(r"\d+([.,]\d+)?", cell)]
    return len(text) >= len(cells) - 1 and all(float(a) < float(b) for a, b in pairwise(text))
