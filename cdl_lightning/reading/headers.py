"""Finding the header among a table's first rows."""

from __future__ import annotations

import re
from collections import Counter
from itertools import pairwise

from cdl_lightning.reading.columns.cells import MISSING
from cdl_lightning.reading.columns.numbers import looks_numeric
from cdl_lightning.reading.layout import Layout, fold, is_numbered

HEAD_ROWS = 100
Record = tuple[int, list[str]]


def usual_width(rows: list[list[str]]) -> int:
    """The number of cells in most rows, where a wider row counts for more."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: counts[width] * width)


def find_header(title: str, rows: list[Record], layout: Layout) -> tuple[list[str] | None, int]:
    """The names if there are any, and the line on which the data start. Titles are passed over."""
    if not rows:
        raise ValueError(f"{title} has no rows")
    width = usual_width([cells for _, cells in rows])
    used = len({i for _, cells in rows for i, cell in enumerate(cells[:width]) if cell})
    wanted = {fold(n) for n in (layout.label, layout.id, *layout.needed) if n}
    full = [i for i, (_, cells) in enumerate(rows) if 2 * sum(map(bool, cells)) > used]
    start = full[0] if full else 0
    matches = [len(wanted & set(map(fold, cells))) if wanted else 0 for _, cells in rows]
    named = [i for i in full if 2 * matches[i] >= len(wanted) > 0]
    if named:
        start = max(named, key=matches.__getitem__)
    elif len(rows) > start + 2 and _is_title(*(cells for _, cells in rows[start : start + 3])):
        start += 1
    line, cells = rows[start]
    below = [cells for _, cells in rows[start + 1 :]]
    header = layout.header
    if header is None:
        header = bool(named) or _is_header(cells, below, is_numbered(layout.needed))
        if not header and start > 0 and not rows[start - 1][1][0].startswith("#"):
            raise ValueError(
                f"{title}, line {rows[start - 1][0]}: this may be a title, or a header or "
                f"row with fewer cells than the {width} below it; remove or complete the line"
            )
    if not header:
        return None, line if layout.header is None else 1
    names = [name.strip() for name in cells]
    if names[0] == "#" and len(names) == width + 1:  # As numpy.savetxt writes a header.
        del names[0]
    while len(names) > 1 and not names[-1] and not any(any(r[len(names) - 1 :]) for r in below):
        names.pop()
    return names, line + 1


def _is_title(cells: list[str], second: list[str], third: list[str]) -> bool:
    """A row with gaps, above a full row of words that has numbers below it."""
    words = all(cell and not looks_numeric(cell) and cell.lower() not in MISSING for cell in second)
    fewer = sum(map(bool, cells)) < len(second) - (not cells[0])
    return words and fewer and any(map(looks_numeric, third))


def _is_header(cells: list[str], below: list[list[str]], trained_without: bool) -> bool:
    """Text above a column of numbers; or rising numbers, such as 0, 1, 2 or wavelengths."""
    words = [
        i for i, c in enumerate(cells) if not looks_numeric(c) and c.strip().lower() not in MISSING
    ]
    numbers = [cell.strip() for cell in cells if looks_numeric(cell)]
    if not words:
        if len(numbers) > 2 and numbers == [str(i) for i in range(len(numbers))]:
            return True
        return len(numbers) >= 10 and _rises(cells) and not any(map(_rises, below[:10]))
    under = {i: [row[i] for row in below if i < len(row)] for i in words}
    repeated = sum(cells[i] in under[i] for i in words)
    numeric = any(
        looks_numeric(cell) for i in words if cells[i] not in under[i] for cell in under[i]
    )
    if numeric or trained_without:
        return numeric
    if not numbers:
        return 2 * repeated <= len(words) or any(looks_numeric(c) for r in below for c in r)
    years = all(re.fullmatch(r"(19|20)\d\d", cell) for cell in numbers) and len(numbers) > 1
    return years and not repeated and _rises(numbers)


def _rises(cells: list[str]) -> bool:
    text = [cell.replace(",", ".") for cell in cells if re.fullmatch(r"\d+([.,]\d+)?", cell)]
    return len(text) >= len(cells) - 1 and all(float(a) < float(b) for a, b in pairwise(text))
