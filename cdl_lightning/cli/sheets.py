"""Writing tables that are safe to open in a spreadsheet."""

import csv
import re
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from cdl_lightning.base.files import atomic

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
