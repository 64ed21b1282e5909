"""Cells of text as numbers, with either decimal mark."""

from __future__ import annotations

import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"]
_SPACES = " '\u2019\u00a0\u202f"
_LOOKS_NUMERIC = re.compile(rf"[-+\u2212]?(\d[\d{_SPACES}.,]*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


def looks_numeric(cell: str) -> bool:
    return bool(_LOOKS_NUMERIC.fullmatch(cell.strip()))


def _pattern(decimal: str) -> str:
    group = _SPACES + ("," if decimal == "." else ".")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)"
    return rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?$"


class NumberReader:
    """Reads one file's numbers. The first cells that can have only one meaning set the mark."""

    def __init__(self, decimal: str | None, usual: str | None = ".") -> None:
        """``usual`` settles cells such as 1.234 when nothing else does; None refuses them."""
        self.decimal, self.usual = decimal, usual

    def __call__(self, cells: pa.Array, where: Callable[[int], str]) -> ndarray:
        """float64 values, NaN where missing. ``where`` names the place of a cell, for errors."""
        text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "\u2212", "-")
        text = pc.if_else(pc.is_in(text, pa.array(MISSING)), pa.scalar(None, text.type), text)
        if self.decimal == ".":
            try:
                return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)
            except pa.ArrowInvalid:
                pass  # Thousands are grouped, or a cell is wrong.
        text = pc.if_else(
            pc.equal(text, "true"), "1", pc.if_else(pc.equal(text, "false"), "0", text)
        )
        decimal = self.decimal or self._find_mark(text, where)
        wrong = pc.index(pc.match_substring_regex(text, _pattern(decimal)), False).as_py()
        if wrong >= 0:
            raise ValueError(f"{where(wrong)}: {_complaint(cells[wrong].as_py().strip(), decimal)}")
        text = pc.replace_substring_regex(text, rf"[^-+e\d{decimal}]", "")
        text = pc.replace_substring(text, ",", ".")
        return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)

    def _find_mark(self, text: pa.Array, where: Callable[[int], str]) -> str:
        point, comma = (pc.match_substring_regex(text, _pattern(mark)) for mark in ".,")
        points, commas = (
            pc.sum(pc.and_not(a, b)).as_py() for a, b in ((point, comma), (comma, point))
        )
        if points or commas:
            self.decimal = "." if points >= commas else ","
            return self.decimal
        for mark in ",.":
            first = pc.index(pc.and_(point, pc.match_substring(text, mark)), True).as_py()
            if first >= 0 and mark != self.usual:
                raise ValueError(
                    f"{where(first)}: in {text[first].as_py()!r}, '{mark}' could mark decimals or "
                    "thousands; say which is the decimal mark with --data.decimal . or ,"
                )
            if first >= 0:
                self.decimal = mark
        return "."


def _complaint(cell: str, decimal: str) -> str:
    if cell.lower().lstrip("+-") in ("inf", "infinity"):
        return f"{cell!r} is infinite; leave the cell empty if the value is unknown"
    if looks_numeric(cell):
        return (
            f"{cell!r} is not a number with the decimal mark '{decimal}'; use one mark throughout"
        )
    return (
        f"{cell[:40]!r} is not a number; correct or empty the cell, or if the column is no "
        "feature, name it with --data.label, --data.id or --data.ignore"
    )
