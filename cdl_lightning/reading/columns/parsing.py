"""A column's cells as Arrow holds them, and as text or as numbers with either decimal mark."""

import math
import numbers
import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from pyarrow import types

Cells: TypeAlias = pa.ChunkedArray
MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-"]
_ENTRY = r"(np\.\w+\()?([-+.\de]+|nan)\)?"
_LIST = re.compile(rf"\s*\[\s*({_ENTRY}[,\s]+){{3,}}{_ENTRY}\s*\]\s*", re.IGNORECASE)
_SPACES = " '\u2019\u00a0\u202f"
_UNIT = "[ \u00a0\u202f]*[$€£¥₹%][ \u00a0\u202f]*"
_LOOKS_NUMERIC = re.compile(
    rf"\(?[-+\u2212]?({_UNIT}-?)?(\d[\d{_SPACES}.,]*|[.,]\d+)(e[-+]?\d+)?({_UNIT})?\)?", re.I
)
_USUAL_GAPS = [gap for mark in MISSING for gap in (mark, mark.upper())] + ["NaN", "None"]
_SAMPLE_CELLS = 2**16


class CellError(ValueError):
    """What is wrong with a column, and in which of its rows."""

    def __init__(self, row: int | np.integer, complaint: str) -> None:
        super().__init__(complaint)
        self.row = int(row)


def is_number(kind: pa.DataType) -> bool:
    plain = types.is_primitive(kind) and not types.is_temporal(kind)
    return plain or types.is_null(kind) or types.is_decimal(kind) or types.is_duration(kind)


def is_text(kind: pa.DataType) -> bool:
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)


def is_moment(kind: pa.DataType) -> bool:
    return types.is_timestamp(kind) or types.is_date(kind)


def is_vector(kind: pa.DataType) -> bool:
    listed = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return listed and (is_number(kind.value_type) or is_text(kind.value_type))


def from_values(values: Sequence[Any]) -> Cells:
    """Python objects. A mixture becomes text, as a CSV would hold it."""
    kinds = set(map(type, values)) - {type(None)}
    try:
        if len(kinds) < 2 or kinds in ({int, float}, {list, ndarray}):
            return pa.chunked_array([pa.array(values, from_pandas=True)])
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    if float in kinds and kinds & {list, ndarray}:  # pandas marks a missing list with NaN.
        return from_values([None if isinstance(value, float) else value for value in values])
    texts = {value for value in values if isinstance(value, str)}
    if float in kinds and texts and {text.strip().lower() for text in texts} <= set(MISSING):
        return from_values([None if isinstance(value, str) else value for value in values])
    return pa.chunked_array([list(map(_unmistakable, values))], pa.string())


def _unmistakable(value: Any) -> str | None:
    """The number 1.201 must not be taken for 1201 where other cells have a decimal comma."""
    text = spelled(value)
    return f"{text}0" if isinstance(value, float) and str(text)[-4:-3] == "." else text


def spelled(value: Any) -> str | None:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return None if math.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, bytes):
        if len(value) == 16 and not value.isascii():
            return str(uuid.UUID(bytes=value))
        return value.decode(errors="backslashreplace")
    return str(value)


def as_text(cells: Cells) -> Cells:
    """Without surrounding spaces, and "" where there is nothing."""
    if types.is_duration(cells.type):
        cells = in_seconds(cells)
    if types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
        with suppress(pa.ArrowInvalid):  # Whole numbers are spelled without an exponent.
            cells = cells.cast(pa.int64())
    if not (is_text(cells.type) or is_number(cells.type) or types.is_temporal(cells.type)):
        cells = pa.chunked_array([[spelled(value) for value in cells.to_pylist()]], pa.string())
    return pc.utf8_trim_whitespace(cells.cast(pa.string())).fill_null("")


def joined_text(columns: Sequence[Cells]) -> Cells:
    """With spaces between. A date beside its time, in a column of its own, loses its 00:00:00."""
    *firsts, last = map(as_text, columns)
    firsts = [pc.replace_substring_regex(text, r" 00:00:00(\.0*)?$", "") for text in firsts]
    return as_text(pc.binary_join_element_wise(*firsts, last, " ")) if firsts else last


def in_seconds(durations: Cells) -> Cells:
    return pa.chunked_array([durations.to_numpy() / np.timedelta64(1, "s")])


def as_lists(cells: Cells) -> Cells:
    """Text such as ``[0.1, -2, 3, 4]``, which is how a CSV holds vectors, as lists."""
    top = cells[:100].to_pylist() if is_text(cells.type) else ()
    if not _LIST.fullmatch(next(filter(None, top), "")):
        return cells
    inner = pc.replace_substring_regex(cells.cast(pa.large_string()), r"np\.\w+\(|\)", "")
    inner = pc.utf8_trim(inner, "[] \t\r\n")
    return pc.split_pattern_regex(pc.if_else(pc.equal(inner, ""), None, inner), r"[,\s]+")


def distinct(cells: Cells) -> tuple[pa.Array, ndarray]:
    """The different texts, and each row's position among them."""
    if not len(cells):  # Older releases of pyarrow cannot join no chunks of a dictionary.
        return pa.array([], pa.string()), np.empty(0, int)
    if types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if not is_text(cells.type):
        cells = as_text(cells)
    coded = pc.dictionary_encode(cells.cast(pa.large_string()), "encode").combine_chunks()
    text = as_text(coded.dictionary)  # Fewer to trim than there are cells.
    values = pc.unique(text)
    return values, pc.index_in(text, values).to_numpy()[coded.indices.to_numpy()]


def is_missing(text: pa.Array) -> ndarray:
    return flags(pc.is_in(pc.utf8_lower(text), pa.array(MISSING)))


def flags(mask: pa.Array | Cells) -> ndarray:
    return np.asarray(mask.fill_null(False), bool)


def holds(text: Cells, *marks: bytes) -> bool:
    """False only if no cell has any of the marks. It scans bytes, far faster than a search."""
    stores = (bytes(chunk.buffers()[2] or b"") for chunk in text.chunks)
    return any(mark in store for store in stores for mark in marks)


def looks_numeric(cell: str) -> bool:
    return bool(_LOOKS_NUMERIC.fullmatch(cell.strip()))


def _starts_with_numbers(cells: Cells) -> bool:
    top = [cell for cell in cells[:10].to_pylist() if cell and len(cell.strip()) > 2]
    return 2 * sum(map(looks_numeric, top)) >= len(top)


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

    def settle(self, texts: Iterable[Cells]) -> None:
        """Lets the tops of all columns of numbers vote on the mark, before any one is read."""
        if self.decimal is None and (columns := list(filter(_starts_with_numbers, texts))):
            rows = max(1, _SAMPLE_CELLS // len(columns))
            tops = [chunk for cells in columns for chunk in cells[:rows].cast(pa.string()).chunks]
            self._vote(_tidy(as_text(pa.chunked_array(tops, pa.string()).combine_chunks())))

    def plain(self, text: Cells) -> Cells | None:
        """The quick way, for a column of bare numbers; None for any other."""
        if self.decimal != "." and holds(text, b"."):
            return None
        if self.decimal == ",":
            text = pc.replace_substring(text, ",", ".")
        text = pc.if_else(pc.is_in(text, pa.array(_USUAL_GAPS)), pa.scalar(None, text.type), text)
        try:
            text[:64].cast(pa.float64())  # A cast that fails is slow, so a few cells go first.
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            return None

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
                doubt = f"in {text[row].as_py()!r}, '{mark}' could mark decimals or thousands"
                fix = "say which is the decimal mark with --data.decimal . or ,"
                raise CellError(row, f"{doubt}; {fix}")
            if row >= 0:
                self.decimal = mark
        return "."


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
