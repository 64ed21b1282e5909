"""Reading a recording's times as numbers. Dates and durations become seconds."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.reading.columns import dates, parsing
from cdl_lightning.reading.columns.parsing import CellError, Cells, as_text, is_text

# The types to which Arrow casts text in ISO's spelling, without and with a zone.
_TIMESTAMP_TYPES = (
    pa.timestamp("us"),
    pa.timestamp("us", "UTC"),
    pa.timestamp("ns"),
    pa.timestamp("ns", "UTC"),
)
_UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SECONDS_PER_DAY = 86400
# Such as 20241231, 202412312359 or 20241231235959.
_DIGITS_OF_DATE = re.compile(r"(19|20)\d{6}(\d{4}|\d{6})?")
_DIGIT_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# The decimals after the seconds of 12:30:05.25 or of 12.30.05,25.
_DECIMALS_OF_SECOND = r"(?::|\s\d+\.\d\d\.)\d\d[.,](?P<digits>\d+)"
# So many cells show whether a column of text holds durations, dates or numbers.
_CELLS_TO_TELL_KIND = 100
# A failing cast of more cells than this is slow to say so, so it is tried on one cell first.
_MAX_CELLS_WITHOUT_TRIAL = 100


def read_times(parts: Iterable[Cells], decimal: str | None, nearby_time: float | None) -> ndarray:
    """Read a column of times, which comes in consecutive parts. Raises ``CellError``.

    Arrow casts numbers, typed times and ISO text a part at a time. The parts in other spellings
    are read together at the end, since it may take all their rows to tell day from month.

    Args:
        parts: The column's cells.
        decimal: The decimal mark of numbers, or None to guess it.
        nearby_time: A time in seconds near these, for when they cannot tell day from month.
    """
    times_of_parts: list[ndarray] = []
    spelled_parts: dict[int, Cells] = {}  # By the number of their first row.
    n_rows = 0
    for cells in parts:
        part_times = _cast_to_numbers(cells)
        if part_times is None:
            spelled_parts[n_rows] = cells
            part_times = np.empty(len(cells))
        times_of_parts.append(part_times)
        n_rows += len(cells)

    times = np.concatenate(times_of_parts)
    if spelled_parts:
        _fill_in_spelled_parts(times, spelled_parts, decimal, nearby_time)
    has_time = np.isfinite(times)
    if not has_time.all():
        raise CellError(has_time.argmin(), "it has no time; give it one, or remove the row")
    return times


def _fill_in_spelled_parts(
    times: ndarray, parts: dict[int, Cells], decimal: str | None, nearby_time: float | None
) -> None:
    """Parse the ``parts`` as one column, and write each into ``times`` from its first row on."""
    chunks = [chunk for cells in parts.values() for chunk in as_text(cells).chunks]
    rows = np.concatenate([first_row + np.arange(len(cells)) for first_row, cells in parts.items()])
    try:
        times[rows] = _parse_text(pa.chunked_array(chunks), decimal, nearby_time)
    except CellError as error:
        raise CellError(rows[error.row], str(error)) from None


def _cast_to_numbers(cells: Cells) -> ndarray | None:
    """The times by the first of Arrow's casts that takes every cell, or None if none does."""
    cells = _digits_as_dates(cells)
    for target in _cast_targets(cells.type):
        with suppress(pa.ArrowException):
            if len(cells) > _MAX_CELLS_WITHOUT_TRIAL:
                cells[:1].cast(target)
            if target == pa.float64():
                return cells.cast(target, safe=False).to_numpy()
            counts = cells.cast(target).cast(pa.int64()).to_numpy()
            return counts / _UNITS_PER_SECOND[target.unit]
    return None


def _digits_as_dates(cells: Cells) -> Cells:
    """Turn cells such as 20241231 into timestamps, and leave any other column as it is."""
    first_cell = str(cells[0].as_py()) if len(cells) else ""
    if _DIGITS_OF_DATE.fullmatch(first_cell):
        with suppress(pa.ArrowException):
            return pc.strptime(as_text(cells), _DIGIT_FORMATS[len(first_cell)], "s")
    return cells


def _cast_targets(cell_type: pa.DataType) -> tuple[pa.DataType, ...]:
    """The types to try for such cells, in order."""
    if pa.types.is_timestamp(cell_type) or pa.types.is_duration(cell_type):
        return (cell_type,)
    if pa.types.is_date(cell_type):
        return _TIMESTAMP_TYPES
    if is_text(cell_type):
        return (pa.float64(), *_TIMESTAMP_TYPES)
    return (pa.float64(),)


def _parse_text(text: Cells, decimal: str | None, nearby_time: float | None) -> ndarray:
    """Parse durations, dates or numbers, whichever the first cells show."""
    first_cells = text[:_CELLS_TO_TELL_KIND].combine_chunks()
    if dates.are_durations(first_cells.filter(~parsing.is_missing(first_cells))).any():
        return dates.durations(text).seconds
    if dates.are_dates(first_cells).any():
        return _whole_seconds(text, nearby_time) + _fractions_of_second(text)
    return parsing.NumberReader(decimal)(text).to_numpy()


def _whole_seconds(text: Cells, nearby_time: float | None) -> ndarray:
    """Dates as seconds since 1970.

    If no cell tells day from month, the order that spaces them most evenly is taken. Within one
    day both are even, and then the order that comes closer to ``nearby_time`` is taken.
    """

    def seconds_in(order: str) -> ndarray:
        moments = dates.moments(text, order).times
        return (moments - np.datetime64(0, "s")) / np.timedelta64(1, "s")

    with suppress(dates.AmbiguousDateOrder):
        return seconds_in(order="")
    seconds = seconds_in(dates.evenest_order(text))
    if nearby_time is not None and np.ptp(seconds) < _SECONDS_PER_DAY:
        readings = [seconds_in("dmy"), seconds_in("mdy")]
        return min(readings, key=lambda reading: abs(reading[0] - nearby_time))
    return seconds


def _fractions_of_second(text: Cells) -> ndarray:
    """The decimals of each date's seconds, which ``dates.moments`` leaves out; 0 if it has none."""
    digits = pc.struct_field(pc.extract_regex(text, _DECIMALS_OF_SECOND), "digits").fill_null("")
    # This spells "0.<digits>0", which is a number even with no digits. The last is the separator.
    fractions = pc.binary_join_element_wise("0.", digits, "0", "")
    return fractions.cast(pa.float64()).to_numpy()
