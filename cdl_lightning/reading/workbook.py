"""One sheet of a workbook."""

import datetime as dt
import re
import zipfile
from pathlib import Path
from typing import Any

import python_calamine as calamine

from cdl_lightning.reading.columns.parsing import from_values, spelled
from cdl_lightning.reading.layout import Layout, Names, fold
from cdl_lightning.reading.source import HEAD_ROWS, Source, find_header, numbered

Rows = dict[int, list[Any]]
_FORMULA = re.compile(rb'<c r="(\w+)"([^>]*)><f[^<]*(?:</f>)?(?:<v>([^<]*))?')


class Sheet(Source):
    def __init__(self, path: Path, layout: Layout) -> None:
        try:
            sheets = _sheets(path, layout.key)
        except calamine.CalamineError as error:
            raise ValueError(f"as a workbook: {type(error).__name__}, {error}") from error
        if not (longest := max(map(len, sheets.values()), default=0)):
            raise ValueError(f"{path} has no rows")

        def merit(name: str) -> tuple[int, bool, bool]:
            rows = list(sheets[name].values())
            top = {fold(str(cell)) for row in rows[:HEAD_ROWS] for cell in row}
            n_wide = sum(len(row) - row.count(None) > 1 for row in rows)
            return len(layout.named & top), n_wide >= longest / 10, bool(rows)

        chosen = max(sheets, key=merit)
        if sum(map(bool, sheets.values())) > 1:
            self.notes = (f"Read the sheet {chosen!r} of {path}; --data.key names another.",)
        rows = sheets[chosen]
        used = [c for c in zip(*rows.values(), strict=True) if c.count(None) < len(c)]
        lines = enumerate(list(rows)[:HEAD_ROWS])
        head = [(line, [spelled(cells[i]) or "" for cells in used]) for i, line in lines]
        names, first_line, notes = find_header(str(path), head, layout)
        self.lines = [line for line in rows if line >= first_line]
        self.headerless, top = names is None, len(rows) - len(self.lines)
        self.notes += notes + _unsaved_formulas(path)
        names = (names + [""] * len(used))[: len(used)] if names else numbered(len(used))
        super().__init__(str(path), names, [from_values(cells[top:]) for cells in used])

    def place(self, row: int) -> str:
        return f"row {self.lines[row]}"


def _sheets(path: Path, key: str | None) -> dict[str, Rows]:
    """The sheet ``key``, or all visible ones."""
    with calamine.load_workbook(path) as book:
        sheets = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
        names = [s.name for s in sheets if key or s.visible == calamine.SheetVisibleEnum.Visible]
        if key:
            names = [names[Names(path, names, "sheet").require(key, "--data.key")]]
        return {name: _rows(book.get_sheet_by_name(name, load_merged_cells=True)) for name in names}


def _rows(sheet: calamine.CalamineSheet) -> Rows:
    """Those that are not blank, by their numbers. A merged cell counts in each of its rows."""
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    filled = {i + 1: list(map(_value, r)) for i, r in enumerate(rows) if r.count(None) < len(r)}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for line in range(top + 2, bottom + 2):
            if top + 1 in filled and line in filled and left < len(filled[line]):
                filled[line][left] = filled[top + 1][left]
    return {line: row for line, row in filled.items() if row.count(None) < len(row)}


def _value(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**63:
        return int(cell)
    if type(cell) is dt.date:  # calamine gives midnight as a date.
        return dt.datetime.combine(cell, dt.time())
    if isinstance(cell, calamine.CellError):
        return cell.value
    return None if isinstance(cell, str) and not cell.strip() else cell


def _unsaved_formulas(path: Path) -> tuple[str, ...]:
    """Libraries that write formulas compute none: they save no value, or 0 for all of them."""
    if path.suffix.lower() == ".xls":
        return ()
    with zipfile.ZipFile(path) as book:
        sheets = (book.read(name) for name in book.namelist() if "worksheets/" in name)
        found = [f for xml in sheets for f in _FORMULA.findall(xml) if b't="str"' not in f[1]]
    all_zero = all(value == b"0" for _, _, value in found)
    cells = [cell.decode() for cell, _, value in found if all_zero or not value]
    return (
        f"{path} has {len(cells):,} formulas with no saved value ({', '.join(cells[:3])}), which "
        "read as empty or 0; open it in a spreadsheet program and save it.",
    ) * bool(cells)
