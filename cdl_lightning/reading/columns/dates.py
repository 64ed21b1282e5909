"""Dates and times, in the usual spellings, as their calendar parts."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.reading.columns.cells import (
    CellError,
    Cells,
    distinct,
    flags,
    is_missing,
    is_moment,
)
from cdl_lightning.reading.columns.numbers import NumberReader, are_numbers

PARTS = ("year", "month", "day", "weekday", "hour")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_ENDINGS = "uary|ruary|ch|il|e|y|ust|t|tember|ober|ember"
_NAMED = rf"(?P<name>{'|'.join(_MONTHS)})(?:{_ENDINGS})?\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?[ \x{202f}]?"
    r"(?P<half>[ap]m)? ?(?:z|utc|gmt|[a-z]{1,3}t)? ?(?:[-+]\d\d(?::?\d\d)?)?"
)
# "first" and "next" are the day and the month, in an order that the column has to show.
_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<first>\d\d?)[-/.] ?(?P<next>\d\d?)[-/.] ?(?P<year>\d{4})",
    r"(?P<first>\d\d?)/(?P<next>\d\d?)/(?P<year>\d\d)",
    r"(?P<first>\d\d)[-.](?P<next>\d\d)[-.](?P<year>\d\d)",
    rf"{_DAY}[-/ ]?{_NAMED},?[-/ ]?{_YEAR}",
    rf"{_NAMED}[-/ ]{_DAY},?[-/ ]{_YEAR}",
    rf"{_NAMED}[- ](?P<year>\d{{4}})",
    r"(?P<year>(?:19|20)\d\d)-(?P<month>0\d|1[012])",
    r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
)
_FORMS = [*(rf"^{_WEEKDAY}{date}(?:(?:t|,? +| at ){_TIME})?$" for date in _DATES), f"^{_TIME}$"]
_DEFAULTS = {"year": 1970, "month": 1, "day": 1, "hour": 0, "minute": 0, "second": 0}


class EitherOrder(CellError):
    """Day and month cannot be told apart."""


def are_dates(text: pa.Array) -> ndarray:
    anyhow = "|".join(_FORMS[:-2] + _FORMS[-1:])  # Eight digits alone are a number.
    return flags(pc.match_substring_regex(pc.utf8_lower(text), anyhow))


def moments(cells: Cells, order: str = "") -> tuple[ndarray, str]:
    """Times on the local clock, NaT where missing; and "dmy" or "mdy" if that mattered."""
    if is_moment(cells.type):
        local = pc.local_timestamp(cells) if getattr(cells.type, "tz", None) else cells
        return local.to_numpy().astype("M8[s]"), order
    text, index = distinct(cells)
    if len(text) and are_numbers(text).any() and not are_dates(text).any():
        numbers = NumberReader(".")(cells).to_numpy()
        if (times := from_epoch(numbers)) is not None:
            return times, order
    fields, found = _fields(text)

    def first_of(wrong: ndarray) -> tuple[int, str]:
        row = int(wrong[index].argmax())
        return row, text[int(index[row])].as_py()[:40]

    first, next_ = fields["first"], fields["next"]
    if not order and (first != next_).any():
        day_first, month_first = (first > 12).sum(), (next_ > 12).sum()
        if not day_first and not month_first:
            row, cell = first_of(first != next_)
            raise EitherOrder(row, f"in {cell!r} the day or the month could come first")
        order = "dmy" if day_first >= month_first else "mdy"
    day, month = (next_, first) if order == "mdy" else (first, next_)
    day = np.where(first >= 0, day, fields["day"])
    month = np.where(first >= 0, month, fields["month"])
    start = ((fields["year"] - 1970) * 12 + month - 1).astype("M8[M]")
    days = start.astype("M8[D]") + (day - 1)
    valid = found & (month >= 1) & (month <= 12) & (days.astype("M8[M]") == start)
    valid &= (fields["hour"] <= 24) & (fields["minute"] < 60)
    if (wrong := ~valid & ~is_missing(text)).any():
        row, cell = first_of(wrong)
        which = f" with the {'month' if order == 'mdy' else 'day'} first" * bool(order)
        raise CellError(row, f"{cell!r} is not a date{which}; write it as 2024-12-31, or empty it")
    seconds = 3600 * fields["hour"] + 60 * fields["minute"] + fields["second"]
    return np.where(valid, days.astype("M8[s]") + seconds, np.datetime64("NaT", "s"))[index], order


def from_epoch(values: ndarray) -> ndarray | None:
    """Seconds since 1970, or their thousandths and so on, if all fall between 1995 and 2040."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    for unit in (1, 1e3, 1e6, 1e9):
        if 7.9e8 * unit < low and high < 2.2e9 * unit:
            return (values / unit).astype("M8[s]")
    return None


def calendar(times: ndarray, parts: tuple[str, ...]) -> list[ndarray]:
    days, months = times.astype("M8[D]"), times.astype("M8[M]")
    every = {
        "year": months.astype(np.int64) // 12 + 1970,
        "month": months.astype(np.int64) % 12 + 1,
        "day": (days - months).astype(np.int64) + 1,
        "weekday": (days.astype(np.int64) + 3) % 7,
        "hour": (times - days).astype(np.int64) // 3600,
    }
    return [np.where(np.isnat(times), np.nan, every[part]) for part in parts]


def _fields(text: pa.Array) -> tuple[dict[str, ndarray], ndarray]:
    """The numbers in each cell, and whether it has the form of a date."""
    defaults = _DEFAULTS | {"first": -1, "next": -1}
    fields = {name: np.full(len(text), value, np.int64) for name, value in defaults.items()}
    text, found = pc.utf8_lower(text), np.zeros(len(text), bool)
    for form in _FORMS:
        if not len(left := np.flatnonzero(~found)):
            break
        match = pc.extract_regex(text.take(left), form)
        rows, match = left[flags(match.is_valid())], match.drop_null()
        found[rows] = True
        for field, cells in zip(match.type, match.flatten(), strict=True):
            if field.name == "name":
                fields["month"][rows] = pc.index_in(cells, pa.array(_MONTHS)).to_numpy() + 1
            elif field.name == "half":
                hour = fields["hour"][rows]
                clock = hour % 12 + 12 * flags(pc.equal(cells, "pm"))
                fields["hour"][rows] = np.where(flags(pc.equal(cells, "")), hour, clock)
            else:
                fields[field.name][rows] = pc.utf8_lpad(cells, 1, "0").cast(pa.int64())
    year = fields["year"]
    fields["year"] = np.where(year < 100, year + np.where(year < 50, 2000, 1900), year)
    return fields, found
