"""One sheet of a workbook."""

import datetime as dt
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import python_calamine as calamine

from cdl_lightning.reading.columns.parsing import from_values, spelled
from cdl_lightning.reading.header import HEAD_ROWS, Record, find_header
from cdl_lightning.reading.layout import Layout, Names, default_names, normalise_name
from cdl_lightning.reading.source import LoadedTable

# The rows of a sheet that are not blank, by their numbers from 1. An empty cell is None.
SheetRows: TypeAlias = dict[int, list[object]]

# A cell with a formula in a sheet's XML: its address, its other attributes and its saved value.
_FORMULA = re.compile(rb'<c r="(\w+)"([^>]*)><f[^<]*(?:</f>)?(?:<v>([^<]*))?')


class Sheet(LoadedTable):
    """The sheet that ``layout.key`` names, or else the first that holds the table."""

    options = frozenset({"key", "header"})

    def __init__(self, path: Path, layout: Layout) -> None:
        sheets = _load_sheets(path, layout.key)
        filled_sheets = [name for name, rows in sheets.items() if rows]
        if not filled_sheets:
            raise ValueError(f"{path} has no rows")
        sheet_name = _choose_sheet(sheets, layout)
        row_numbers = list(sheets[sheet_name])
        columns = list(filter(_count_filled, zip(*sheets[sheet_name].values(), strict=True)))

        header = find_header(str(path), _first_records(row_numbers, columns), layout)
        self.headerless = header.names is None
        self._data_row_numbers = [row for row in row_numbers if row >= header.first_data_line]
        n_rows_above = len(row_numbers) - len(self._data_row_numbers)

        notes = header.notes + _notes_on_formulas(path)
        if len(filled_sheets) > 1:
            notes = (f"Read the sheet {sheet_name!r} of {path}; --data.key names another.", *notes)
        super().__init__(
            title=str(path),
            names=_name_all_columns(header.names, len(columns)),
            columns=[from_values(cells[n_rows_above:]) for cells in columns],
            notes=notes,
        )

    def locate_row(self, row: int) -> str:
        return f"row {self._data_row_numbers[row]}"


def _load_sheets(path: Path, key: str | None) -> dict[str, SheetRows]:
    """Load the sheet ``key``, or without a key all visible ones."""
    try:
        with calamine.load_workbook(path) as book:
            return {
                name: _load_rows(book.get_sheet_by_name(name, load_merged_cells=True))
                for name in _sheet_names(book, path, key)
            }
    except calamine.CalamineError as error:
        raise ValueError(f"as a workbook: {type(error).__name__}, {error}") from error


def _sheet_names(book: calamine.CalamineWorkbook, path: Path, key: str | None) -> list[str]:
    """Name the worksheet that matches ``key``, hidden or not; or without a key all visible ones."""
    worksheet = calamine.SheetTypeEnum.WorkSheet
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == worksheet]
    if key:
        names = Names(path, [sheet.name for sheet in sheets], noun="sheet")
        return [names[names.require(key, "--data.key")]]
    return [sheet.name for sheet in sheets if sheet.visible == calamine.SheetVisibleEnum.Visible]


def _load_rows(sheet: calamine.CalamineSheet) -> SheetRows:
    """Load the rows that are not blank. A cell that is merged down counts in each of its rows."""
    grid = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    rows = {
        number: list(map(_cell_value, cells))
        for number, cells in enumerate(grid, 1)
        if _count_filled(cells)
    }

    for (top, column), (bottom, _) in sheet.merged_cell_ranges:
        first_row = top + 1  # calamine counts from 0.
        last_row = bottom + 1
        for row in range(first_row + 1, last_row + 1):
            if first_row in rows and row in rows and column < len(rows[row]):
                rows[row][column] = rows[first_row][column]

    # A row that held only spaces has become blank.
    return {number: cells for number, cells in rows.items() if _count_filled(cells)}


def _count_filled(cells: Sequence[object]) -> int:
    return len(cells) - cells.count(None)


def _cell_value(cell: object) -> object:
    """Turn calamine's value into what a person sees in the cell, or None if that is nothing."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**63:
        return int(cell)
    if type(cell) is dt.date:  # calamine gives midnight as a date.
        return dt.datetime.combine(cell, dt.time())
    if isinstance(cell, calamine.CellError):
        return cell.value
    if isinstance(cell, str) and not cell.strip():
        return None
    return cell


class _SheetScore(NamedTuple):
    """The signs that a sheet holds the table, from the strongest to the weakest."""

    n_expected_names: int
    is_sizeable: bool
    """Whether its rows of several cells are at least a tenth of the longest sheet's rows."""
    has_rows: bool


def _choose_sheet(sheets: dict[str, SheetRows], layout: Layout) -> str:
    """Name the first sheet that holds the table, passing over cover sheets and notes."""
    most_rows = max(map(len, sheets.values()))

    def score(name: str) -> _SheetScore:
        rows = list(sheets[name].values())
        top_texts = {normalise_name(str(cell)) for row in rows[:HEAD_ROWS] for cell in row}
        n_wide_rows = sum(1 for row in rows if _count_filled(row) > 1)
        return _SheetScore(
            n_expected_names=len(layout.expected_names & top_texts),
            is_sizeable=n_wide_rows >= most_rows / 10,
            has_rows=bool(rows),
        )

    return max(sheets, key=score)


def _first_records(row_numbers: list[int], columns: list[tuple[object, ...]]) -> list[Record]:
    """Spell the top rows as a CSV would, so that the header is found in the same way."""
    records = []
    for i, row_number in enumerate(row_numbers[:HEAD_ROWS]):
        records.append(Record(row_number, [spelled(cells[i]) or "" for cells in columns]))
    return records


def _name_all_columns(header_names: list[str] | None, width: int) -> list[str]:
    """Pad the header's names with "" to the sheet's width; or without any give default names."""
    if not header_names:
        return default_names(width)
    return header_names + [""] * (width - len(header_names))


def _notes_on_formulas(path: Path) -> tuple[str, ...]:
    """Return a note if the workbook has formulas whose values were never computed.

    Libraries that write formulas compute none: they save no value, or 0 for all of them.
    """
    if path.suffix.lower() == ".xls":
        return ()
    formulas = _find_formulas(path)
    if not all(formula.value == b"0" for formula in formulas):
        formulas = [formula for formula in formulas if not formula.value]
    if not formulas:
        return ()

    examples = ", ".join(formula.address.decode() for formula in formulas[:3])
    return (
        f"{path} has {len(formulas):,} formulas with no saved value ({examples}), which "
        "read as empty or 0; open it in a spreadsheet program and save it.",
    )


class _Formula(NamedTuple):
    """A cell that holds a formula, and the value that was saved for it, which may be empty."""

    address: bytes
    value: bytes


def _find_formulas(path: Path) -> list[_Formula]:
    """List the formulas of all sheets, except those that give text, which may rightly be empty."""
    formulas = []
    with zipfile.ZipFile(path) as book:
        sheet_files = [name for name in book.namelist() if "worksheets/" in name]
        for name in sheet_files:
            for address, attributes, value in _FORMULA.findall(book.read(name)):
                if b't="str"' not in attributes:
                    formulas.append(_Formula(address, value))
    return formulas
