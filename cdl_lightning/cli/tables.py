"""How the commands read their input, and write answers as tables or sparse matrices."""

import csv
import io
import math
import re
import sys
import tempfile
import traceback
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.files import atomic
from cdl_lightning.reading import Layout

if TYPE_CHECKING:
    import pyarrow
    from xlsxwriter.worksheet import Worksheet

Cell = str | int | float
"""Text or a number. NaN is an empty cell."""
Line = Sequence[Cell]

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": ","}
_TYPED_SUFFIXES = (".xlsx", ".parquet")
_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")
# These three are Excel's limits.
_MAX_SHEET_ROWS = 1_048_576
_MAX_SHEET_COLUMNS = 16_384
_MAX_CELL_CHARACTERS = 32_767
# A Parquet file is written in batches of about this many cells.
_PARQUET_BATCH_CELLS = 2**19


def layout_of(options: Namespace) -> Layout:
    """How a command's options say that its input is to be read."""
    has_header = {"true": True, "false": False, None: None}[options.header]
    return Layout(
        id=options.id or options.time,  # A recording's rows are named by their times.
        time=options.time,
        key=options.key,
        samples=options.samples,
        decimal=options.decimal,
        encoding=options.encoding,
        header=has_header,
        ignore=options.ignore or (),
        keep=options.keep,
    )


def write_answers(path: Path | None, lines: Iterable[Line]) -> None:
    """Write a table. A file is written completely or not at all.

    Args:
        path: Its suffix chooses the format. With None, CSV goes to standard output.
        lines: The header, and then the rows.
    """
    if path is None:
        _write_text(sys.stdout, lines, delimiter=",")
        return
    suffix = path.suffix.lower()
    if not names_a_table(path):
        raise ValueError(f"{path}: the output is a table; name it .csv, .tsv, .xlsx or .parquet")

    with atomic(path) as draft:
        if suffix == ".xlsx":
            n_rows = _write_workbook(draft, lines)
        elif suffix == ".parquet":
            n_rows = _write_parquet(draft, iter(lines))
        else:
            with draft.open("w", encoding="utf-8", newline="") as file:
                n_rows = _write_text(file, lines, _DELIMITERS[suffix])
    print(f"Wrote {n_rows:,} rows to {path}", file=sys.stderr)


def names_a_table(path: Path) -> bool:
    """Whether the path has the suffix of a format that ``write_answers`` writes."""
    return path.suffix.lower() in (*_DELIMITERS, *_TYPED_SUFFIXES)


def input_names(
    id_name: str, kept_names: Collection[str], answer_names: Collection[str]
) -> list[str]:
    """The names under which the id and the ``--keep`` columns are written beside the answers.

    A name that is taken gets a prefix, as often as it needs one. No other name changes.

    >>> input_names("row", ["row", "label", "input_label"], ["label"])
    ['row', 'input_row', 'input_input_label', 'input_label']
    """
    taken = {id_name, *kept_names, *answer_names}

    def prefixed(prefix: str, name: str) -> str:
        while name in taken:
            name = prefix + name
        taken.add(name)
        return name

    names = [prefixed("id_", id_name) if id_name in answer_names else id_name]
    for name in kept_names:
        is_taken = name == id_name or name in answer_names
        names.append(prefixed("input_", name) if is_taken else name)
    return names


def has_typed_cells(path: Path | None) -> bool:
    """Whether the format of this output tells numbers from text."""
    return path is not None and path.suffix.lower() in _TYPED_SUFFIXES


def write_sparse(path: Path, parts: Iterable[Codes]) -> None:
    """Write the codes of consecutive blocks of rows to ``path``, as one float32 CSR matrix."""
    from scipy import sparse

    matrix = sparse.vstack([codes.to_csr().astype(np.float32) for codes in parts])
    with atomic(path) as draft, draft.open("wb") as file:
        sparse.save_npz(file, matrix, compressed=False)
    print(f"Wrote {matrix.shape[0]:,} rows to {path}", file=sys.stderr)


@dataclass(frozen=True)
class _UnixLineEnds:
    """Passes the lines of a CSV writer on to a file, with LF in place of their final CR LF.

    The writer quotes a cell only for the characters of its own line end, so that must have both.
    """

    file: TextIO

    def write(self, line: str) -> int:
        return self.file.write(line.removesuffix("\r\n") + "\n")


def _write_text(file: TextIO, lines: Iterable[Line], delimiter: str) -> int:
    """Write delimited text, and return the number of rows below the header."""
    writer = csv.writer(_UnixLineEnds(file), delimiter=delimiter)
    n_lines = 0
    for line in lines:
        writer.writerow(map(_cell_text, line))
        n_lines += 1
    return n_lines - 1


def _cell_text(cell: Cell) -> str:
    """The cell as text, with an apostrophe before it if a spreadsheet would run it as a formula."""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.7g}"
    text = str(cell)
    starts_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    if starts_formula and not _PLAIN_NUMBER.fullmatch(text):
        return f"'{text}"
    return text


def _write_workbook(path: Path, lines: Iterable[Line]) -> int:
    """Write an Excel workbook of one sheet, and return the number of rows below the header.

    XlsxWriter cleans up nothing after a failure. So its temporary files get a folder of their own,
    and it packs the workbook in memory, where closing the archive cannot fail a second time.
    """
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    archive = io.BytesIO()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = {"constant_memory": True, "nan_inf_to_errors": True, "tmpdir": folder}
        workbook = Workbook(archive, settings)
        sheet = workbook.add_worksheet("answers")
        try:
            n_rows = _fill_sheet(sheet, lines)
            workbook.close()
        except FileCreateError as error:
            (cause,) = error.args
            traceback.clear_frames(cause.__traceback__)  # This closes the unfinished archive.
            raise cause from None
        finally:
            with suppress(OSError):
                sheet.row_data_fh.close()
    path.write_bytes(archive.getbuffer())
    return n_rows


def _fill_sheet(sheet: "Worksheet", lines: Iterable[Line]) -> int:
    """Write the lines, of which XlsxWriter would silently drop whatever is over Excel's limits."""
    sheet.freeze_panes(1, 0)  # The header stays in sight.
    for row, line in enumerate(lines):
        longest_cell = max(len(str(cell)) for cell in line)
        is_outside_sheet = row >= _MAX_SHEET_ROWS or len(line) > _MAX_SHEET_COLUMNS
        if is_outside_sheet or longest_cell > _MAX_CELL_CHARACTERS:
            raise ValueError(
                f"a sheet holds {_MAX_SHEET_ROWS:,} rows of {_MAX_SHEET_COLUMNS:,} columns, and a "
                f"cell {_MAX_CELL_CHARACTERS:,} characters: write .csv or .parquet"
            )
        _write_sheet_row(sheet, row, line)
    return row


def _write_sheet_row(sheet: "Worksheet", row: int, line: Line) -> None:
    """Write each cell by its type, so that no text is taken for a formula or a link."""
    for column, cell in enumerate(line):
        if isinstance(cell, str) and cell.startswith("<r>"):
            # XlsxWriter would pass such text on as markup. In three fragments it is escaped.
            sheet.write_rich_string(row, column, "<", "r", cell[2:])
        elif isinstance(cell, str):
            sheet.write_string(row, column, cell)
        elif not math.isnan(cell):
            sheet.write_number(row, column, cell)


def _write_parquet(path: Path, lines: Iterator[Line]) -> int:
    """Write a Parquet file whose types are those of the first batch, and return its row count."""
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    header = list(next(lines))
    batch = _next_parquet_batch(lines, header)
    # A column that is empty throughout the first batch holds NaN, so its later cells are numbers.
    types = [pyarrow.float64() if kind == pyarrow.null() else kind for kind in batch.schema.types]

    n_rows = 0
    with ParquetWriter(path, pyarrow.schema(zip(header, types, strict=True))) as writer:
        while len(batch):
            writer.write_table(batch.cast(writer.schema))
            n_rows += len(batch)
            batch = _next_parquet_batch(lines, header)
    return n_rows


def _next_parquet_batch(lines: Iterator[Line], header: Line) -> "pyarrow.Table":
    """The next lines as a table, with null for NaN. It has no rows once the lines have ended."""
    import pyarrow

    rows = list(islice(lines, math.ceil(_PARQUET_BATCH_CELLS / len(header))))
    if not rows:
        return pyarrow.table([pyarrow.array([]) for _ in header], header)
    columns = zip(*rows, strict=True)
    return pyarrow.table([pyarrow.array(cells, from_pandas=True) for cells in columns], header)
