"""Writing tables that are safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from cdl_lightning.base.files import atomic

_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")


def as_text(cell: Any) -> str:
    """An id, label or name. An apostrophe goes before what a spreadsheet would run as a formula."""
    text = str(cell)
    runs = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if runs and not _NUMBER.fullmatch(text) else text


@contextmanager
def sheet(path: Path | None) -> Iterator[Callable[[Iterable[Iterable[Any]]], None]]:
    """A function that writes rows to ``path``, all or nothing, or to standard output."""
    suffix = path.suffix.lower() if path else ".csv"
    if suffix not in (".csv", ".tsv", ".txt"):
        raise ValueError(f"{path}: the output is a text table; name it .csv or .tsv")
    with ExitStack() as stack:
        file: Any = sys.stdout
        if path:
            file = stack.enter_context(
                stack.enter_context(atomic(path)).open("w", encoding="utf-8", newline="")
            )
        yield csv.writer(
            file, delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\n"
        ).writerows
