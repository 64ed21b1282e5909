"""A column's cells as Arrow holds them, and as text or as numbers with either decimal mark."""

import math
import numbers
import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from pyarrow import types

Cells: TypeAlias = pa.ChunkedArray

# The texts, in lower case, that stand for a missing value.
MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-"]
# Their usual spellings, which can be matched without first making a lower-case copy of a column.
_MISSING_AS_SPELLED = [*MISSING, *(text.upper() for text in MISSING), "NaN", "None"]

# A list of four or more numbers, such as [1, 2, 3, 4], [1 2 3 4] or [np.float64(1.0), ...].
_LIST_ENTRY = r"(np\.\w+\()?([-+.\de]+|nan)\)?"
_LIST = re.compile(rf"\s*\[\s*({_LIST_ENTRY}[,\s]+){{3,}}{_LIST_ENTRY}\s*\]\s*", re.IGNORECASE)

# The spaces and apostrophes that group thousands, whichever the decimal mark is.
_GROUPING = " '\u2019\u00a0\u202f"
# A currency or percent sign, with the spaces around it.
_UNIT = "[ \u00a0\u202f]*[$€£¥₹%][ \u00a0\u202f]*"
_LOOKS_NUMERIC = re.compile(
    rf"\(?[-+\u2212]?({_UNIT}-?)?(\d[\d{_GROUPING}.,]*|[.,]\d+)(e[-+]?\d+)?({_UNIT})?\)?",
    re.IGNORECASE,
)
# The number of cells, over all columns, that vote on a file's decimal mark.
_VOTING_CELLS = 2**16


class CellError(ValueError):
    """What is wrong with a column, and in which of its rows."""

    def __init__(self, row: int | np.integer, complaint: str) -> None:
        super().__init__(complaint)
        self.row = int(row)


class WordAmongNumbers(CellError):
    """A cell that looks like no number, so that its column may not be meant as numbers at all."""


def is_number(data_type: pa.DataType) -> bool:
    """Whether cells of this type are numbers without parsing. Booleans and durations are."""
    if types.is_null(data_type) or types.is_decimal(data_type) or types.is_duration(data_type):
        return True
    return types.is_primitive(data_type) and not types.is_temporal(data_type)


def is_text(data_type: pa.DataType) -> bool:
    """Whether this is any of Arrow's string types."""
    return (
        types.is_string(data_type)
        or types.is_large_string(data_type)
        or types.is_string_view(data_type)
    )


def is_date(data_type: pa.DataType) -> bool:
    """Whether this is a type of date, with or without a time of day."""
    return types.is_timestamp(data_type) or types.is_date(data_type)


def is_vector(data_type: pa.DataType) -> bool:
    """Whether each cell is a list of numbers, or of text that may spell numbers."""
    is_list = (
        types.is_list(data_type)
        or types.is_large_list(data_type)
        or types.is_fixed_size_list(data_type)
    )
    return is_list and (is_number(data_type.value_type) or is_text(data_type.value_type))


def from_values(values: Sequence[object]) -> Cells:
    """Make a column of Python objects. A mixture of types becomes text, as a CSV would hold it."""
    value_types = set(map(type, values)) - {type(None)}
    if len(value_types) < 2 or value_types in ({int, float}, {list, ndarray}):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.chunked_array([pa.array(values, from_pandas=True)])

    if float in value_types and value_types & {list, ndarray}:
        # pandas marks a missing list with NaN.
        return from_values([None if isinstance(value, float) else value for value in values])

    texts = {value for value in values if isinstance(value, str)}
    if float in value_types and texts and all(text.strip().lower() in MISSING for text in texts):
        # These are numbers, with gaps that are marked by text such as "N/A".
        return from_values([None if isinstance(value, str) else value for value in values])

    return pa.chunked_array([list(map(_spelled_unambiguously, values))], pa.string())


def _spelled_unambiguously(value: object) -> str | None:
    """Spell the float 1.201 as 1.2010, so that it is not read as 1201 among decimal commas."""
    text = spelled(value)
    if isinstance(value, float) and text is not None and text[-4:-3] == ".":
        return f"{text}0"
    return text


def spelled(value: object) -> str | None:
    """Return the text that a CSV would hold for ``value``, or None if the value is missing."""
    # pandas's missing values are recognised by name, so that pandas need not be imported.
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        if math.isnan(value):
            return None
        return str(value).removesuffix(".0")
    if isinstance(value, bytes):
        if len(value) == 16 and not value.isascii():
            return str(uuid.UUID(bytes=value))
        return value.decode(errors="backslashreplace")
    return str(value)


def as_text(cells: Cells) -> Cells:
    """Return cells of any type as text without surrounding spaces. A null or NaN becomes ""."""
    return pc.utf8_trim_whitespace(as_written(cells))


def as_written(cells: Cells) -> Cells:
    """Return cells of any type as text, with all their spaces. A null or NaN becomes ""."""
    if types.is_duration(cells.type):
        cells = _in_seconds(cells)
    if types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
        with suppress(pa.ArrowInvalid):  # Whole numbers are spelled without an exponent.
            cells = cells.cast(pa.int64())

    arrow_can_spell = is_text(cells.type) or is_number(cells.type) or types.is_temporal(cells.type)
    if not arrow_can_spell:
        cells = pa.chunked_array([[spelled(value) for value in cells.to_pylist()]], pa.string())
    return cells.cast(pa.string()).fill_null("")


def joined_text(columns: Sequence[Cells]) -> Cells:
    """Join the cells of each row with spaces.

    All columns but the last lose a final 00:00:00, so that a column of dates and a column of times
    of day join into valid timestamps.
    """
    *leading, last = map(as_text, columns)
    if not leading:
        return last
    leading = [pc.replace_substring_regex(text, r" 00:00:00(\.0*)?$", "") for text in leading]
    return as_text(pc.binary_join_element_wise(*leading, last, " "))


def _in_seconds(durations: Cells) -> Cells:
    return pa.chunked_array([durations.to_numpy() / np.timedelta64(1, "s")])


def split_vectors(cells: Cells) -> Cells:
    """Split text such as ``[0.1, -2, 3, 4]``, which is how a CSV holds vectors, into lists.

    The column is judged by its first filled cell. Any other column is returned as it is.
    """
    if not is_text(cells.type):
        return cells
    first_text = next(filter(None, cells[:100].to_pylist()), "")
    if not _LIST.fullmatch(first_text):
        return cells

    entries = pc.replace_substring_regex(cells.cast(pa.large_string()), r"np\.\w+\(|\)", "")
    entries = pc.utf8_trim(entries, "[] \t\r\n")
    entries = pc.if_else(pc.equal(entries, ""), None, entries)
    return pc.split_pattern_regex(entries, r"[,\s]+")


class Distinct(NamedTuple):
    """A column's different texts. The cell in row ``i`` is ``texts[inverse[i]]``."""

    texts: pa.Array
    inverse: ndarray


def distinct(cells: Cells) -> Distinct:
    """Find the different texts of ``cells``, after surrounding spaces are removed."""
    if not len(cells):  # Older releases of pyarrow cannot join no chunks of a dictionary.
        return Distinct(pa.array([], pa.string()), np.empty(0, int))
    if types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if not is_text(cells.type):
        cells = as_text(cells)

    # Encoding comes first, because it leaves fewer texts to trim than there are cells.
    encoded = pc.dictionary_encode(cells.cast(pa.large_string()), "encode").combine_chunks()
    trimmed = as_text(encoded.dictionary)
    texts = pc.unique(trimmed)
    inverse = pc.index_in(trimmed, texts).to_numpy()[encoded.indices.to_numpy()]
    return Distinct(texts, inverse)


def is_missing(text: pa.Array) -> ndarray:
    """Return a mask of the cells that stand for a missing value."""
    return as_mask(pc.is_in(pc.utf8_lower(text), pa.array(MISSING)))


def as_mask(booleans: pa.Array | Cells) -> ndarray:
    """Return Arrow's booleans as a NumPy mask, in which a null is False."""
    return np.asarray(booleans.fill_null(False), bool)


def matches(text: pa.Array | Cells, pattern: str) -> ndarray:
    """Return a mask of the cells in which the regular expression ``pattern`` is found."""
    return as_mask(pc.match_substring_regex(text, pattern))


def may_contain(text: Cells, *substrings: bytes) -> bool:
    """Return False only if no cell contains any of the substrings.

    This scans Arrow's byte buffers, which is far faster than a search of the cells. A buffer may
    also hold bytes of cells that were sliced away, so True is not certain.
    """
    buffers = (bytes(chunk.buffers()[2] or b"") for chunk in text.chunks)
    return any(substring in buffer for buffer in buffers for substring in substrings)


def looks_numeric(cell: str) -> bool:
    """Whether one cell resembles a number. Unlike ``are_numbers``, this allows any grouping."""
    return bool(_LOOKS_NUMERIC.fullmatch(cell.strip()))


def are_numbers(text: pa.Array) -> ndarray:
    """Return a mask of the cells that are numbers under one decimal mark or the other."""
    normalised = _normalise(text)
    return as_mask(pc.or_(_is_valid_number(normalised, "."), _is_valid_number(normalised, ",")))


def _normalise(text: Cells) -> Cells:
    """Reduce the spellings of numbers to signs, digits and marks.

    Currency and percent signs go, an accountant's (3.00) becomes -3.00, true and false become 1
    and 0, and a missing value becomes null.
    """
    text = pc.replace_substring(pc.utf8_lower(text), "\u2212", "-")
    text = pc.replace_substring_regex(text, rf"^([-+(]?){_UNIT}|{_UNIT}(\)?)$", r"\1\2")
    text = pc.replace_substring_regex(text, r"^\(([\d.,]+)\)$", r"-\1")
    text = _null_where_in(text, MISSING)
    text = pc.if_else(pc.equal(text, "false"), "0", text)
    return pc.if_else(pc.equal(text, "true"), "1", text)


def _cast_to_numbers(text: Cells) -> Cells | None:
    """The cells as Arrow reads numbers, or None if it cannot read them all."""
    try:
        text[:64].cast(pa.float64())  # A cast that fails is slow, so a few cells go first.
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _null_where_in(text: Cells, spellings: list[str]) -> Cells:
    return pc.if_else(pc.is_in(text, pa.array(spellings)), pa.scalar(None, text.type), text)


def _is_valid_number(normalised: Cells, decimal: str) -> Cells:
    """Test whether each cell is a number with this decimal mark. A null cell gives null."""
    if decimal == ".":
        grouping = _GROUPING + ","
        indian_grouping = r"|[1-9]\d?(,\d\d)+,\d{3}"  # As in 12,34,567.
    else:
        grouping = _GROUPING + "."
        indian_grouping = ""
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping}]\d{{3}})+{indian_grouping})"
    number = rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?$"
    return pc.match_substring_regex(normalised, number)


class NumberReader:
    """Reads one file's numbers. The first cells that can be read only one way set the decimal mark.

    Args:
        decimal: The decimal mark, or None if the cells must show it.
        usual_decimal: The mark to assume for a cell such as 1.234 when no other cell settles the
            matter. With None, such a cell is refused.
    """

    def __init__(self, decimal: str | None, usual_decimal: str | None = ".") -> None:
        self.decimal = decimal
        self.usual_decimal = usual_decimal

    def __call__(self, cells: Cells) -> Cells:
        """Return the cells as float64. A ``CellError`` names the first that is not a number."""
        if types.is_duration(cells.type):
            return _in_seconds(cells)
        if cells.type == pa.float64():
            return cells
        if is_number(cells.type):
            return cells.cast(pa.float64(), safe=False)

        text = as_text(cells)
        values = self.parse_bare(text)
        if values is not None:
            return values
        return _scale_percentages(self._parse_formatted(text), text)

    def settle_decimal(self, columns: Iterable[Cells]) -> None:
        """Let the top cells of all numeric columns vote on the decimal mark, if it is unknown."""
        if self.decimal is not None:
            return
        numeric_columns = list(filter(_starts_with_numbers, columns))
        if not numeric_columns:
            return

        n_rows = max(1, _VOTING_CELLS // len(numeric_columns))
        chunks = []
        for cells in numeric_columns:
            chunks += cells[:n_rows].cast(pa.string()).chunks
        sample = pa.chunked_array(chunks, pa.string()).combine_chunks()
        self._vote_on_decimal(_normalise(as_text(sample)))

    def parse_bare(self, text: Cells) -> Cells | None:
        """Parse numbers without units or grouping by a fast cast; return None for other text."""
        if self.decimal != "." and may_contain(text, b"."):
            return None
        if self.decimal == ",":
            text = pc.replace_substring(text, ",", ".")
        # The search for words such as NA takes as long as the cast, and few columns have any.
        values = _cast_to_numbers(text)
        if values is None:
            values = _cast_to_numbers(_null_where_in(text, _MISSING_AS_SPELLED))
        return values

    def _parse_formatted(self, text: Cells) -> Cells:
        """Parse numbers that may have units, brackets and grouped thousands."""
        normalised = _normalise(text)
        if not self.decimal:
            self._vote_on_decimal(normalised)
        decimal = self.decimal
        if not decimal:
            self._assume_usual_decimal(normalised)
            decimal = "."

        bad_rows = np.flatnonzero(as_mask(pc.invert(_is_valid_number(normalised, decimal))))
        if len(bad_rows):
            cell = text[int(bad_rows[0])].as_py()
            raise _not_a_number(int(bad_rows[0]), cell, decimal, n_more=len(bad_rows) - 1)

        ungrouped = pc.replace_substring_regex(normalised, rf"[^-+e\d{decimal}]", "")
        return pc.replace_substring(ungrouped, ",", ".").cast(pa.float64())

    def _vote_on_decimal(self, normalised: Cells) -> None:
        """Choose the mark under which more cells are valid, if any cell tells the two apart."""
        valid_with_point = as_mask(_is_valid_number(normalised, "."))
        valid_with_comma = as_mask(_is_valid_number(normalised, ","))
        if (valid_with_point != valid_with_comma).any():
            self.decimal = "." if valid_with_point.sum() >= valid_with_comma.sum() else ","

    def _assume_usual_decimal(self, normalised: Cells) -> None:
        """Settle cells such as 1.234 and 1,234, which are valid under both marks.

        If such a cell holds the usual decimal mark, that is adopted. Any other mark is refused.
        """
        is_valid = _is_valid_number(normalised, ".")
        for mark in ",.":
            is_ambiguous = pc.and_(is_valid, pc.match_substring(normalised, mark))
            row = pc.index(is_ambiguous, True).as_py()
            if row < 0:
                continue
            if mark != self.usual_decimal:
                raise CellError(
                    row,
                    f"in {normalised[row].as_py()!r}, '{mark}' could mark decimals or thousands; "
                    "say which is the decimal mark with --data.decimal . or ,",
                )
            self.decimal = mark


def _starts_with_numbers(cells: Cells) -> bool:
    """Whether at least half of the top cells look numeric, not counting the very short ones."""
    top_cells = [cell for cell in cells[:10].to_pylist() if cell and len(cell.strip()) > 2]
    return 2 * sum(map(looks_numeric, top_cells)) >= len(top_cells)


def _scale_percentages(values: Cells, text: Cells) -> Cells:
    """Divide the values by 100 if their text has % signs. Only a zero may then lack the sign."""
    has_sign = as_mask(pc.match_substring(text, "%"))
    if not has_sign.any():
        return values

    bare_rows = np.flatnonzero(~has_sign & as_mask(pc.not_equal(values, 0)))
    if len(bare_rows):
        cell = text[int(bare_rows[0])].as_py()
        raise CellError(bare_rows[0], f"{cell!r} has no % sign, as others do; write them alike")
    return pc.divide(values, 100)


def _not_a_number(row: int, cell: str, decimal: str, n_more: int) -> CellError:
    """Explain a bad cell and how to mend it. ``n_more`` counts the bad cells below it."""
    more = f" (and {n_more:,} more below)" if n_more else ""
    if cell.lower().lstrip("+-") in ("inf", "infinity"):
        advice = "leave the cell empty if the value is unknown"
        return CellError(row, f"{cell!r} is infinite{more}; {advice}")
    if cell == "...":
        advice = "save it as a list, or as Parquet"
        return CellError(row, f"NumPy cut this vector short with '...'; {advice}")
    if looks_numeric(cell):
        problem = f"{cell!r} is not a number with the decimal mark '{decimal}'{more}"
        return CellError(row, f"{problem}; use one mark throughout")
    return WordAmongNumbers(row, f"{cell[:40]!r} is not a number{more}")
