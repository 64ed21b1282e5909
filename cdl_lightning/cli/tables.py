"""How the commands read their input, and write answers as tables or sparse matrices."""

import csv
import math
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import numpy as np

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.files import atomic
from cdl_lightning.reading import Layout

# A cell is text, or a number; NaN is an empty one.
Line = Sequence[str | int | float]
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")
_SHEET_ROWS, _CELL_CHARACTERS, _PARQUET_CELLS = 1_048_576, 32_767, 2**19


def write_answers(path: Path | None, lines: Iterable[Line]) -> None:
    """A header and its rows: to ``path``, all or nothing, or to standard output."""
    if path is None:
        _write_text(sys.stdout, lines, ",")
        return
    if (suffix := path.suffix.lower()) not in (".csv", ".tsv", ".txt", *_TYPED):
        raise ValueError(f"{path}: the output is a table; name it .csv, .tsv, .xlsx or .parquet")
    with atomic(path) as draft:
        if suffix in _TYPED:
            n_rows = _TYPED[suffix](draft, iter(lines))
        else:
            with draft.open("w", encoding="utf-8", newline="") as file:
                n_rows = _write_text(file, lines, "\t" if suffix == ".tsv" else ",")
    print(f"Wrote {n_rows:,} rows to {path}", file=sys.stderr)


def is_typed(path: Path | None) -> bool:
    """Whether its format tells numbers from text."""
    return path is not None and path.suffix.lower() in _TYPED


def _write_text(file: TextIO, lines: Iterable[Line], delimiter: str) -> int:
    # The writer quotes a cell for the characters of its line end, so that must have both.
    ends_in_newline: Any = SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))
    writer, n_rows = csv.writer(ends_in_newline, delimiter=delimiter), -1
    for line in lines:
        writer.writerow(map(_spelled, line))
        n_rows += 1
    return n_rows


def _spelled(cell: str | int | float) -> str:
    """An apostrophe goes before text that a spreadsheet would run as a formula."""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.7g}"
    text = str(cell)
    runs = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if runs and not _NUMBER.fullmatch(text) else text


def _write_workbook(path: Path, lines: Iterator[Line]) -> int:
    from xlsxwriter import Workbook

    with Workbook(path, {"constant_memory": True, "nan_inf_to_errors": True}) as book:
        sheet = book.add_worksheet("answers")
        sheet.freeze_panes(1, 0)
        for row, line in enumerate(lines):
            if row >= _SHEET_ROWS or max(len(str(cell)) for cell in line) > _CELL_CHARACTERS:
                raise ValueError(
                    f"a sheet holds {_SHEET_ROWS:,} rows, and a cell {_CELL_CHARACTERS:,} "
                    "characters: write .csv or .parquet"
                )
            for column, cell in enumerate(line):
                if isinstance(cell, str) and cell.startswith("<r>"):  # It would pass as markup.
                    sheet.write_rich_string(row, column, *"<r", cell[2:])
                elif isinstance(cell, str):
                    sheet.write_string(row, column, cell)
                elif not math.isnan(cell):
                    sheet.write_number(row, column, cell)
    return row


def _write_parquet(path: Path, lines: Iterator[Line]) -> int:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    names, n_rows = list(next(lines)), 0

    def following() -> pa.Table:
        batch = list(islice(lines, -(-_PARQUET_CELLS // len(names))))
        columns = zip(*batch, strict=True) if batch else [()] * len(names)
        return pa.table([pa.array(cells, from_pandas=True) for cells in columns], names)

    table = following()
    types = (pa.float64() if kind == pa.null() else kind for kind in table.schema.types)
    with ParquetWriter(path, pa.schema(zip(names, types, strict=True))) as writer:
        while len(table):
            writer.write_table(table.cast(writer.schema))
            n_rows, table = n_rows + len(table), following()
    return n_rows


_TYPED = {".xlsx": _write_workbook, ".parquet": _write_parquet}


def layout_of(options: Namespace) -> Layout:
    given = {n: getattr(options, n) for n in ("id", "key", "samples", "decimal", "encoding")}
    header = options.header and options.header == "true"
    ignore, keep = getattr(options, "ignore", None) or (), getattr(options, "keep", None)
    return Layout(**given, header=header, ignore=ignore, keep=keep)


def write_sparse(path: Path, parts: Iterable[Codes]) -> None:
    """The codes as one CSR matrix."""
    from scipy import sparse

    matrix = sparse.vstack([codes.to_csr().astype(np.float32) for codes in parts])
    with atomic(path) as draft, draft.open("wb") as file:
        sparse.save_npz(file, matrix, compressed=False)
    print(f"Wrote {matrix.shape[0]:,} rows to {path}", file=sys.stderr)
