"""One sheet of an Excel workbook."""

from __future__ import annotations

from contextlib import closing
from itertools import zip_longest
from pathlib import Path
from typing import Any

from cdl_lightning.reading.columns.cells import from_values, spelled
from cdl_lightning.reading.headers import HEAD_ROWS, find_header
from cdl_lightning.reading.layout import Layout, Names, check_size, fold
from cdl_lightning.reading.source import Loaded, numbered

Rows = list[tuple[int, tuple[Any, ...]]]


class Sheet(Loaded):
    """Read with openpyxl, which keeps a failed formula's #DIV/0! apart from an empty cell."""

    def __init__(self, path: Path, layout: Layout) -> None:
        sheets = _sheets(path, layout.key)
        wanted = {fold(name) for name in (layout.label, layout.id, *layout.needed) if name}

        def merit(name: str) -> tuple[int, bool]:
            top = {fold(str(cell)) for _, row in sheets[name][:20] for cell in row}
            filled = [sum(cell is not None for cell in row) for _, row in sheets[name]]
            return len(wanted & top), sum(count > 1 for count in filled) >= longest / 10

        longest = max(map(len, sheets.values()))
        chosen = max(sheets, key=merit)
        if len(sheets) > 1:
            self.notes = (f"Read the sheet {chosen!r} of {path}; --data.key names another.",)
        rows = sheets[chosen]
        columns = zip_longest(*(row for _, row in rows))
        used = [cells for cells in columns if any(cell is not None for cell in cells)]
        head = [
            (line, [spelled(cells[i]) or "" for cells in used])
            for i, (line, _) in enumerate(rows[:HEAD_ROWS])
        ]
        names, first_line = find_header(str(path), head, layout)
        self.lines = [line for line, _ in rows if line >= first_line]
        self.headerless, top = names is None, len(rows) - len(self.lines)
        names = (names + [""] * len(used))[: len(used)] if names else numbered(len(used))
        if any(all(cell is None for cell in cells[top:]) for cells in used):
            self.notes += ("A formula reads as empty until a spreadsheet has saved its result.",)
        super().__init__(str(path), names, [from_values(cells[top:]) for cells in used])

    def place(self, row: int) -> str:
        return f"row {self.lines[row]}"


def _sheets(path: Path, key: str | None) -> dict[str, Rows]:
    """The rows that are not blank, with their numbers, of the sheet ``key`` or all visible ones."""
    import openpyxl

    found: dict[str, Rows] = {}
    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (KeyError, SyntaxError) as error:
        raise ValueError(f"it is no workbook: {error}") from error
    with closing(book):
        sheets = [sheet for sheet in book.worksheets if key or sheet.sheet_state == "visible"]
        if key:
            sheets = [
                sheets[Names(path, [s.title for s in sheets], "sheet").require(key, "--data.key")]
            ]
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs record a wrong size.
            for line, row in enumerate(sheet.iter_rows(values_only=True), 1):
                if any(cell is not None and str(cell).strip() for cell in row):
                    found.setdefault(sheet.title, []).append((line, row))
                    check_size(path, len(found[sheet.title]), len(row))
    if not found:
        raise ValueError(f"{path} has no rows")
    return found
