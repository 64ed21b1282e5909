"""A column's cells as Arrow holds them: numbers, moments, lists of numbers, or text."""

from __future__ import annotations

import math
import numbers
import re
import uuid
from collections.abc import Sequence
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
_NUMBER_TESTS = (
    types.is_floating,
    types.is_integer,
    types.is_boolean,
    types.is_decimal,
    types.is_duration,
    types.is_null,
)


class CellError(ValueError):
    """What is wrong with a column, and in which of its rows."""

    def __init__(self, row: int, complaint: str) -> None:
        super().__init__(complaint)
        self.row = int(row)


class Values(Sequence):
    """Arrow's cells as Python's values, one at a time."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, at: Any) -> Any:
        return Values(self.cells[at]) if isinstance(at, slice) else self.cells[int(at)].as_py()


def is_number(kind: pa.DataType) -> bool:
    return any(test(kind) for test in _NUMBER_TESTS)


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
