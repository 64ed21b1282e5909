"""Cells as numbers, with either decimal mark."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.reading.columns.cells import (
    MISSING,
    CellError,
    Cells,
    as_text,
    flags,
    holds,
    in_seconds,
    is_number,
)

_SPACES = " '\u2019\u00a0\u202f"
_UNIT = "[ \u00a0\u202f]*[$€£¥₹%][ \u00a0\u202f]*"
_LOOKS_NUMERIC = re.compile(
    rf"\(?[-+\u2212]?({_UNIT}-?)?(\d[\d{_SPACES}.,]*|[.,]\d+)(e[-+]?\d+)?({_UNIT})?\)?", re.I
)
USUAL_GAPS = [gap for mark in MISSING for gap in (mark, mark.upper())] + ["NaN", "None"]
_SAMPLE_CELLS = 2**16


def looks_numeric(cell: str) -> bool:
    return bool(_LOOKS_NUMERIC.fullmatch(cell.strip()))


def are_numbers(text: pa.Array) -> ndarray:
    """Which cells are numbers under one decimal mark or the other."""
    tidy = _tidy(text)
    return flags(pc.or_(_fits(tidy, "."), _fits(tidy, ",")))


def _fits(text: Cells, decimal: str) -> Cells:
    group = _SPACES + ("," if decimal == "." else ".")
    lakhs = r"|[1-9]\d?(,\d\d)+,\d{3}" * (decimal == ".")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+{lakhs})"
    number = rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?$"
    return pc.match_substring_regex(text, number)


def _tidy(text: Cells) -> Cells:
    """Less currency and percent signs and accountants' brackets, and null where missing."""
    text = pc.replace_substring(pc.utf8_lower(text), "\u2212", "-")
    text = pc.replace_substring_regex(text, rf"^([-+(]?){_UNIT}|{_UNIT}(\)?)$", r"\1\2")
    text = pc.replace_substring_regex(text, r"^\(([\d.,]+)\)$", r"-\1")
    text = pc.if_else(pc.is_in(text, pa.array(MISSING)), pa.scalar(None, text.type), text)
    return pc.if_else(pc.equal(text, "true"), "1", pc.if_else(pc.equal(text, "false"), "0", text))


class NumberReader:
    """Reads one file's numbers. The first cells that can have only one meaning set the mark."""

    def __init__(self, decimal: str | None, usual: str | None = ".") -> None:
        """``usual`` settles cells such as 1.234 when nothing else does; None refuses them."""
        self.decimal, self.usual = decimal, usual

    def settle(self, columns: Sequence[Cells]) -> None:
        """Lets the tops of all columns of numbers vote on the mark, before any one is read."""
        if self.decimal is None and columns:
            rows = max(1, _SAMPLE_CELLS // len(columns))
            tops = [chunk for cells in columns for chunk in cells[:rows].cast(pa.string()).chunks]
            self._vote(_tidy(as_text(pa.chunked_array(tops, pa.string()).combine_chunks())))

    def plain(self, text: Cells) -> Cells | None:
        """The quick way, for a column of bare numbers; None for any other."""
        if self.decimal != "." and holds(text, b"."):
            return None
        if self.decimal == ",":
            text = pc.replace_substring(text, ",", ".")
        chunks = []
        for chunk in text.chunks:
            try:
                chunks.append(_floats(chunk))
            except pa.ArrowInvalid:
                return None
        return pa.chunked_array(chunks, pa.float64())

    def __call__(self, cells: Cells) -> Cells:
        """As float64."""
        if pa.types.is_duration(cells.type):
            return in_seconds(cells)
        if is_number(cells.type):
            return cells if cells.type == pa.float64() else cells.cast(pa.float64(), safe=False)
        cells = as_text(cells)
        if (values := self.plain(cells)) is not None:
            return values
        text = _tidy(cells)
        decimal = self.decimal or self._vote(text) or self._assume(text)
        if len(wrong := np.flatnonzero(flags(pc.invert(_fits(text, decimal))))):
            more = f" (and {len(wrong) - 1:,} more below)" * (len(wrong) > 1)
            raise CellError(wrong[0], _complaint(cells[int(wrong[0])].as_py(), decimal, more))
        text = pc.replace_substring_regex(text, rf"[^-+e\d{decimal}]", "")
        values = pc.replace_substring(text, ",", ".").cast(pa.float64())
        percent = flags(pc.match_substring(cells, "%"))
        if not percent.any():
            return values
        if len(bare := np.flatnonzero(~percent & flags(pc.not_equal(values, 0)))):
            cell = cells[int(bare[0])].as_py()
            raise CellError(bare[0], f"{cell!r} has no % sign, as others do; write them alike")
        return pc.divide(values, 100)

    def _vote(self, text: Cells) -> str | None:
        point, comma = flags(_fits(text, ".")), flags(_fits(text, ","))
        if (point != comma).any():
            self.decimal = "." if point.sum() >= comma.sum() else ","
        return self.decimal

    def _assume(self, text: Cells) -> str:
        for mark in ",.":
            first = pc.index(pc.and_(_fits(text, "."), pc.match_substring(text, mark)), True)
            if (row := first.as_py()) >= 0 and mark != self.usual:
                raise CellError(
                    row,
                    f"in {text[row].as_py()!r}, '{mark}' could mark decimals or thousands; say "
                    "which is the decimal mark with --data.decimal . or ,",
                )
            if row >= 0:
                self.decimal = mark
        return "."


def _floats(text: pa.Array) -> pa.Array:
    try:
        if len(text) > 1000:
            text[:64].cast(pa.float64())  # A cast that fails is slow, so a few cells go first.
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        text = pc.if_else(pc.is_in(text, pa.array(USUAL_GAPS)), pa.scalar(None, text.type), text)
        text[:64].cast(pa.float64())
        return text.cast(pa.float64())


def _complaint(cell: str, decimal: str, more: str) -> str:
    if cell.lower().lstrip("+-") in ("inf", "infinity"):
        return f"{cell!r} is infinite{more}; leave the cell empty if the value is unknown"
    if cell == "...":
        return "NumPy cut this vector short with '...'; save it as a list, or as Parquet"
    if looks_numeric(cell):
        return (
            f"{cell!r} is not a number with the decimal mark '{decimal}'{more}; use one mark "
            "throughout"
        )
    return (
        f"{cell[:40]!r} is not a number{more}; correct or empty the cell, or name the column in "
        "--data.ignore, or as a category in --data.kinds"
    )
