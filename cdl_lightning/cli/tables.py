"""How the commands read their input, and write answers as tables or sparse matrices."""

import csv
import re
import shutil
import sys
import tempfile
import zipfile
from argparse import Namespace
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.files import atomic
from cdl_lightning.reading import Layout

_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")


def as_text(cell: Any) -> str:
    """An id, label or name. An apostrophe goes before what a spreadsheet would run as a formula."""
    text = str(cell)
    runs = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if runs and not _NUMBER.fullmatch(text) else text


def printed(values: Any) -> list[str]:
    return [f"{value:.7g}" for value in np.asarray(values).tolist()]


def write_answers(path: Path | None, lines: Iterable[Iterable[Any]]) -> None:
    """A header and its rows: to ``path``, all or nothing, or to standard output."""
    suffix, n_lines = path.suffix.lower() if path else ".csv", 0
    if suffix not in (".csv", ".tsv", ".txt"):
        raise ValueError(f"{path}: the output is a text table; name it .csv or .tsv")
    with ExitStack() as stack:
        file: Any = sys.stdout
        if path:
            draft = stack.enter_context(atomic(path))
            file = stack.enter_context(draft.open("w", encoding="utf-8", newline=""))
        # The writer quotes a cell for the characters of its line end, so that must have both.
        ends_in_newline = SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))
        writer = csv.writer(ends_in_newline, delimiter="\t" if suffix == ".tsv" else ",")
        for line in lines:
            writer.writerow(line)
            n_lines += 1
    if path:
        print(f"Wrote {n_lines - 1:,} rows to {path}", file=sys.stderr)


def layout_of(options: Namespace) -> Layout:
    given = {n: getattr(options, n) for n in ("id", "key", "samples", "decimal", "encoding")}
    header = options.header and options.header == "true"
    return Layout(**given, header=header, ignore=getattr(options, "ignore", None) or ())


_TYPES: dict[str, np.dtype] = {
    "data": np.dtype("<f4"),
    "indices": np.dtype("<i8"),
    "indptr": np.dtype("<i8"),
}


def write_sparse(path: Path, parts: Iterable[Codes], n_atoms: int) -> int:
    """Write the codes as one CSR matrix, and return its number of rows."""
    with atomic(path) as draft, ExitStack() as stack:
        files = {n: stack.enter_context(tempfile.TemporaryFile(dir=draft.parent)) for n in _TYPES}
        files["indptr"].write(bytes(8))
        n_rows = n_values = 0
        for codes in parts:
            used = codes.values != 0
            arrays = codes.values[used], codes.indices[used], n_values + used.sum(1).cumsum(0)
            for name, array in zip(_TYPES, arrays, strict=True):
                files[name].write(array.numpy().astype(_TYPES[name]).tobytes())
            n_rows, n_values = n_rows + len(used), n_values + int(used.sum())
        with draft.open("wb") as start:
            np.savez(start, format=b"csr", shape=(n_rows, n_atoms))
        with zipfile.ZipFile(draft, "a") as archive:
            for name, file in files.items():
                shape = (file.tell() // _TYPES[name].itemsize,)
                header = {"descr": _TYPES[name].str, "fortran_order": False, "shape": shape}
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array_header_1_0(member, header)
                    file.seek(0)
                    shutil.copyfileobj(file, member)
    return n_rows
