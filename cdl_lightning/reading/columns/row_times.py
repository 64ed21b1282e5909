"""The columns that say when each row was recorded, by which shuffled rows are put in order."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from numpy import ndarray

from cdl_lightning.data.schema import Column, RowTimes
from cdl_lightning.reading.columns import dates, guessing, parsing
from cdl_lightning.reading.columns.parsing import CellError, Cells, NumberReader
from cdl_lightning.reading.layout import normalise_name

# A normalised name of a column of numbers that count time, such as "t", "step" or "time (s)".
_NAME_OF_TIME = re.compile(
    r"t|ts|step|tick|cycle|seconds|elapsed|date|(.*\W)?time ?(stamp)?(\W.*)?"
)
# Each column that is tried costs a sort and a test.
_MOST_COLUMNS = 4
_JUDGED_IDS = 1000
_SECONDS_PER_DAY = 86_400


def find_times(
    columns: Iterable[tuple[Column, Cells]], number_reader: NumberReader
) -> tuple[RowTimes, ...]:
    """Return the first few columns of dates, of times since 1970, or of numbers named as times.

    Dates with no time of day get that of the first column of clock times, if there is one.
    """
    found: list[RowTimes] = []
    times_of_day = None
    for column, cells in columns:
        with suppress(CellError):  # Of an id, only the first cells were judged.
            if column.clock and times_of_day is None and not parsing.is_number(cells.type):
                times_of_day = np.nan_to_num(dates.durations(cells, column.clock).seconds)
            elif len(found) < _MOST_COLUMNS:
                times = _read_times(column, cells, number_reader)
                if times is not None:
                    found.append(times)

    if times_of_day is None:
        return tuple(found)
    if not found:
        return (RowTimes(times_of_day, are_dates=False),)
    return tuple(_with_times_of_day(times, times_of_day) for times in found)


def _read_times(column: Column, cells: Cells, number_reader: NumberReader) -> RowTimes | None:
    if column.kind == "date" or column.reason == guessing.SORTED_TIMESTAMP:
        return _read_dates(column, cells)
    is_plain_number = column.kind == "number" and not column.clock
    if not is_plain_number and column.reason != guessing.COUNTER:
        return None

    values = number_reader(cells).to_numpy()
    if dates.from_epoch(values) is not None:
        return RowTimes(values, are_dates=True)
    if _NAME_OF_TIME.fullmatch(normalise_name(column.name)):
        return RowTimes(values, are_dates=False)
    return None


def _read_dates(column: Column, cells: Cells) -> RowTimes:
    try:
        times = dates.moments(cells, column.order).times
    except dates.AmbiguousDateOrder:  # A column that is left out does not keep its order.
        times = dates.moments(cells, dates.evenest_order(cells)).times
    seconds = (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return RowTimes(seconds, are_dates=True)


def _with_times_of_day(times: RowTimes, times_of_day: ndarray) -> RowTimes:
    """Add the times of day to dates that are all at midnight."""
    are_days = times.are_dates and not np.nan_to_num(times.values % _SECONDS_PER_DAY).any()
    if not are_days or times_of_day.max() > _SECONDS_PER_DAY:
        return times
    return times._replace(values=times.values + times_of_day)


def describe_id(name: str, cells: Cells, number_reader: NumberReader) -> Column:
    """Judge a column of ids as if it were a feature, since a log's rows may be named by time."""
    try:
        return guessing.guess_column(name, cells[:_JUDGED_IDS], number_reader)
    except CellError:
        return guessing.left_out(name, guessing.DISTINCT_ID)
