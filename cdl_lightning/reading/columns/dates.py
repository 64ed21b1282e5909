"""Dates, times and durations in their usual spellings, and the calendar parts of dates."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.reading.columns import parsing
from cdl_lightning.reading.columns.parsing import CellError, Cells, Distinct, NumberReader, as_mask

PARTS = ("year", "month", "day", "weekday", "hour")

# The patterns of dates are matched against text in lower case.
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH_ENDINGS = "uary|ruary|ch|il|e|y|ust|t|tember|ober|ember"
_MONTH_NAME = rf"(?P<month_name>{'|'.join(_MONTHS)})(?:{_MONTH_ENDINGS})?\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
# A time zone may follow the time. It is passed over, because dates are read on the local clock.
_TIME = (
    r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d)(?:[.,]\d+)?)?[ \x{202f}]?"
    r"(?P<am_pm>[ap]m)? ?(?:z|utc|gmt|[a-z]{1,3}t)? ?(?:[-+]\d\d(?::?\d\d)?)?"
)
# "leading" and "middle" are the day and the month, in an order that the column has to show.
_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",  # 2024-12-31
    r"(?P<leading>\d\d?)[-/.] ?(?P<middle>\d\d?)[-/.] ?(?P<year>\d{4})",  # 31.12.2024
    r"(?P<leading>\d\d?)/(?P<middle>\d\d?)/(?P<year>\d\d)",  # 12/31/24
    r"(?P<leading>\d\d)[-.](?P<middle>\d\d)[-.](?P<year>\d\d)",  # 31.12.24
    rf"{_DAY}[-/ ]?{_MONTH_NAME},?[-/ ]?{_YEAR}",  # 31-Dec-24
    rf"{_MONTH_NAME}[-/ ]{_DAY},?[-/ ]{_YEAR}",  # December 31, 2024
    rf"{_MONTH_NAME}[- ](?P<year>\d{{4}})",  # Dec 2024
    r"(?P<year>(?:19|20)\d\d)-(?P<month>0\d|1[012])",  # 2024-12
)
_EIGHT_DIGITS = r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)"  # 20241231
_OPTIONAL_TIME = rf"(?:(?:t|,? +| at ){_TIME})?"
_DATE_FORMS = [f"^{_WEEKDAY}{date}{_OPTIONAL_TIME}$" for date in _DATES]
_EIGHT_DIGIT_FORM = f"^{_WEEKDAY}{_EIGHT_DIGITS}{_OPTIONAL_TIME}$"
# A time without a date needs colons, because 18.30 alone is a number.
_TIME_FORM = f"^{_TIME.replace('[:.]', ':')}$"
# The values of the fields that a date does not state.
_DEFAULTS = {"year": 1970, "month": 1, "day": 1, "hour": 0, "minute": 0, "second": 0}

# A duration has a number of days, or two or three fields with colons between them, or both.
# Fields that start with 00 may exceed 59: ISO durations such as PT90M are rewritten so.
_MINUTES_OR_SECONDS = r"[0-5]\d|00\d+"
_DURATION = (
    r"^(?:(?P<days>-?\d+) days?[,.]? ?)?"
    rf"(?:(?P<sign>[-+]?)(?P<first>\d+):(?P<second>{_MINUTES_OR_SECONDS})"
    rf"(?::(?P<third>{_MINUTES_OR_SECONDS}))?(?P<fraction>[.,]\d+)?)?$"
)
_ISO_DURATION = r"^P(?:(\d+)D)?T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(\.\d+)?S)?$"
_DOTTED_TIME = r"^(\d+)\.([0-5]\d)\.([0-5]\d)$"

# Numbers are taken for times since 1970 only between these seconds, from 1995 to 2039.
_EARLIEST_EPOCH_SECONDS = 7.9e8
_LATEST_EPOCH_SECONDS = 2.2e9


class _Frequency(NamedTuple):
    """A pandas Period starts ``ordinal * multiple + offset`` of NumPy's ``unit`` after 1970."""

    unit: str
    multiple: int = 1
    offset: int = 0


# Any other frequency is itself one of NumPy's units.
_FREQUENCIES = {
    "A": _Frequency("Y"),
    "Q": _Frequency("M", multiple=3),
    "W": _Frequency("D", multiple=7, offset=-10),
    "H": _Frequency("h"),
    "min": _Frequency("m"),
    "T": _Frequency("m"),
    "S": _Frequency("s"),
}


class AmbiguousDateOrder(CellError):
    """Day and month cannot be told apart."""


class Moments(NamedTuple):
    """A column of dates, as it was read."""

    times: ndarray
    """Seconds on the local clock, as datetime64. A missing date is NaT."""
    order: str
    """Either "dmy" or "mdy", if the order of day and month was given or mattered; else ""."""
    unstated: dict[str, ndarray]
    """For a calendar part, the mask of the dates that do not state it."""


class Durations(NamedTuple):
    """A column of durations, as it was read."""

    seconds: ndarray
    clock: str
    """Whether a cell such as 25:11 is "h:mm" or "m:ss"."""


@dataclass(frozen=True)
class _DateFields:
    """The numbers that were found in texts of dates."""

    values: dict[str, ndarray]
    """By the name of its group in the patterns, a field of each text; -1 where a text lacks it."""
    is_matched: ndarray
    """The mask of the texts that have the form of a date."""


def are_dates(text: pa.Array) -> ndarray:
    """Return a mask of the cells that have the form of a date. Eight digits alone do not."""
    return parsing.matches(pc.utf8_lower(text), "|".join([*_DATE_FORMS, _TIME_FORM]))


def are_durations(text: pa.Array) -> ndarray:
    """Return a mask of the cells that have the form of a duration or a time of day."""
    forms = [_DURATION, _ISO_DURATION]
    # 18.05.09 may be a date, unless another cell such as 18.00.00 would then have the month 00.
    if as_mask(pc.match_substring(text, ".00.")).any():
        forms.append(_DOTTED_TIME)
    return parsing.matches(text, "|".join(forms))


def moments(cells: Cells, order: str = "") -> Moments:
    """Read a column of typed dates, of numbers that count time since 1970, or of spelled dates.

    ``order`` is "dmy" or "mdy". Without it, the cells must show the order of day and month
    wherever it matters, or else ``AmbiguousDateOrder`` is raised.
    """
    if parsing.is_date(cells.type):
        return _typed_moments(cells, order)

    column = parsing.distinct(cells)
    texts = column.texts
    if len(texts) and parsing.are_numbers(texts).any() and not are_dates(texts).any():
        times = from_epoch(NumberReader(None)(cells).to_numpy())
        if times is not None:
            return Moments(times, order, unstated={})
    return _spelled_moments(column, order)


def _typed_moments(cells: Cells, order: str) -> Moments:
    """Read Arrow's dates or timestamps. Timestamps at midnight on several days state no hour."""
    if pa.types.is_timestamp(cells.type) and cells.type.tz:
        cells = pc.local_timestamp(cells)
    times = cells.to_numpy().astype("M8[s]")

    is_filled = ~np.isnat(times)
    filled_times = times[is_filled]
    all_at_midnight = (filled_times == filled_times.astype("M8[D]")).all()
    on_several_days = (filled_times != filled_times[:1]).any()
    has_no_hours = pa.types.is_date(cells.type) or (all_at_midnight and on_several_days)
    return Moments(times, order, unstated={"hour": is_filled & has_no_hours})


def _spelled_moments(column: Distinct, order: str) -> Moments:
    """Parse each different text once, and spread the results over the rows."""
    fields = _extract_fields(column.texts)
    if not order:
        order = _infer_order(fields, column)
    times = _to_times(fields, order)

    is_invalid = np.isnat(times) & ~parsing.is_missing(column.texts)
    if is_invalid.any():
        row, cell = _first_cell(column, is_invalid)
        hint = {"": "", "dmy": " with the day first", "mdy": " with the month first"}[order]
        raise CellError(row, f"{cell!r} is not a date{hint}; write it as 2024-12-31, or empty it")

    unstated = {part: mask[column.inverse] for part, mask in _unstated_parts(fields).items()}
    return Moments(times[column.inverse], order, unstated)


def _extract_fields(texts: pa.Array) -> _DateFields:
    """Match each text with the first form of date that fits it, and collect its numbers."""
    names = (*_DEFAULTS, "leading", "middle")
    values = {name: np.full(len(texts), -1, np.int64) for name in names}
    is_matched = np.zeros(len(texts), bool)
    texts = pc.utf8_lower(texts)

    for form in (*_DATE_FORMS, _EIGHT_DIGIT_FORM, _TIME_FORM):
        unmatched_rows = np.flatnonzero(~is_matched)
        if not len(unmatched_rows):
            break
        groups = pc.extract_regex(texts.take(unmatched_rows), form)
        rows = unmatched_rows[as_mask(groups.is_valid())]
        is_matched[rows] = True
        _store_groups(groups.drop_null(), rows, values)

    # Two-digit years run from 1950 to 2049.
    year = values["year"]
    year += np.select([year < 0, year < 50, year < 100], [0, 2000, 1900])
    return _DateFields(values, is_matched)


def _store_groups(groups: pa.StructArray, rows: ndarray, values: dict[str, ndarray]) -> None:
    """Write the groups that a pattern captured in ``rows`` into ``values``, as numbers."""
    for group, captured in zip(groups.type, groups.flatten(), strict=True):
        is_filled = ~as_mask(pc.equal(captured, ""))
        filled_rows = rows[is_filled]
        text = captured.filter(is_filled)

        if group.name == "month_name":
            values["month"][filled_rows] = pc.index_in(text, pa.array(_MONTHS)).to_numpy() + 1
        elif group.name == "am_pm":
            hour = values["hour"][filled_rows] % 12
            values["hour"][filled_rows] = np.where(as_mask(pc.equal(text, "pm")), hour + 12, hour)
        else:
            values[group.name][filled_rows] = text.cast(pa.int64())


def _infer_order(fields: _DateFields, column: Distinct) -> str:
    """Tell "dmy" from "mdy" by the fields above 12. Return "" if the order changes no date."""
    leading = fields.values["leading"]
    middle = fields.values["middle"]
    order_matters = leading != middle
    if not order_matters.any():
        return ""

    n_day_first = (leading > 12).sum()
    n_month_first = (middle > 12).sum()
    if not n_day_first and not n_month_first:
        row, cell = _first_cell(column, order_matters)
        raise AmbiguousDateOrder(row, f"in {cell!r} the day or the month could come first")
    return "dmy" if n_day_first >= n_month_first else "mdy"


def _first_cell(column: Distinct, text_mask: ndarray) -> tuple[int, str]:
    """Return the first row whose text is in the mask, and that text cut short for a message."""
    row = int(text_mask[column.inverse].argmax())
    return row, column.texts[int(column.inverse[row])].as_py()[:40]


def _to_times(fields: _DateFields, order: str) -> ndarray:
    """Combine the fields into datetime64 seconds, with NaT where they make no real date."""
    values = dict(fields.values)
    for name, default in _DEFAULTS.items():
        values[name] = np.where(values[name] < 0, default, values[name])

    if order == "mdy":
        month_field = "leading"
        day_field = "middle"
    else:
        day_field = "leading"
        month_field = "middle"
    depends_on_order = values["leading"] >= 0
    day = np.where(depends_on_order, values[day_field], values["day"])
    month = np.where(depends_on_order, values[month_field], values["month"])

    month_start = ((values["year"] - 1970) * 12 + month - 1).astype("M8[M]")
    date = month_start.astype("M8[D]") + (day - 1)
    seconds = 3600 * values["hour"] + 60 * values["minute"] + values["second"]

    is_valid = fields.is_matched & (month >= 1) & (month <= 12)
    is_valid &= date.astype("M8[M]") == month_start  # 30 February would spill into March.
    is_valid &= (values["hour"] <= 24) & (values["minute"] < 60)
    return np.where(is_valid, date.astype("M8[s]") + seconds, np.datetime64("NaT", "s"))


def _unstated_parts(fields: _DateFields) -> dict[str, ndarray]:
    """For each calendar part, return the mask of the dates that do not state it."""
    lacks = {name: fields.is_matched & (values < 0) for name, values in fields.values.items()}
    lacks_day = lacks["day"] & lacks["leading"]
    return {
        "year": lacks["year"],
        "month": lacks["year"],  # Every form that has a year has a month.
        "day": lacks_day,
        "weekday": lacks_day,
        "hour": lacks["hour"],
    }


def evenest_order(cells: Cells) -> str:
    """Choose "dmy" or "mdy" for dates in a sequence: the wrong order leaves long gaps in it."""

    def longest_gap(order: str) -> np.timedelta64:
        times = np.sort(moments(cells, order).times)
        return np.diff(times[~np.isnat(times)]).max(initial=0)

    return min(("dmy", "mdy"), key=longest_gap)


def durations(cells: Cells, clock: str = "") -> Durations:
    """Read text such as ``1 day, 0:25:11`` as seconds.

    ``clock`` says whether 25:11 is "h:mm" or "m:ss". Without it, the cells decide.
    """
    # Dotted times and ISO durations are first rewritten with colons.
    text = pc.replace_substring_regex(parsing.as_text(cells), _DOTTED_TIME, r"\1:\2:\3")
    text = pc.replace_substring_regex(text, _ISO_DURATION, r"0\1 days 0\2:00\3:00\4\5")
    groups = pc.extract_regex(pc.replace_substring(text, ",", "."), _DURATION)

    is_missing = parsing.is_missing(text)
    bad_rows = np.flatnonzero(as_mask(groups.is_null()) & ~is_missing)
    if len(bad_rows):
        cell = text[int(bad_rows[0])].as_py()[:40]
        raise CellError(bad_rows[0], f"{cell!r} is not a duration; write it as 0:25:11")

    days, first, second, third, fraction = (
        NumberReader(".")(pc.struct_field(groups, name)).to_numpy()
        for name in ("days", "first", "second", "third", "fraction")
    )
    has_two_fields = ~np.isnan(second) & np.isnan(third)
    if not clock:
        clock = _infer_clock(has_two_fields, first=first, third=third, fraction=fraction)

    # The fields are read as h:mm:ss, which makes those of m:ss 60 times too large.
    whole_seconds = np.nansum([3600 * first, 60 * second, third], 0)
    if clock == "m:ss":
        whole_seconds[has_two_fields] /= 60
    sign = np.where(as_mask(pc.equal(pc.struct_field(groups, "sign"), "-")), -1, 1)
    seconds = np.nansum([86400 * days, sign * whole_seconds, sign * fraction], 0)
    return Durations(np.where(is_missing, np.nan, seconds), clock)


def _infer_clock(has_two_fields: ndarray, first: ndarray, third: ndarray, fraction: ndarray) -> str:
    """Take 18:30 for hours and minutes, unless the column shows minutes and seconds.

    It shows them by a mixture such as 59:30 and 1:02:03, by a first field above 24, or by a
    fraction. A field that a cell lacks is NaN.
    """
    n_with_three_fields = (~np.isnan(third)).sum()
    is_mixture = 0 < n_with_three_fields < 10 * has_two_fields.sum()
    is_no_time_of_day = has_two_fields & ((first > 24) | ~np.isnan(fraction))
    if is_mixture or is_no_time_of_day.any():
        return "m:ss"
    return "h:mm"


def from_periods(ordinals: Cells, frequency: str) -> Cells:
    """Return the times at which pandas Periods start, given their ordinals and frequency."""
    if frequency == "B":  # Business days have no unit in NumPy, and stay numbers.
        return ordinals
    unit, multiple, offset = _FREQUENCIES.get(frequency, _Frequency(unit=frequency))
    times = (ordinals.fill_null(0).to_numpy() * multiple + offset).astype(f"M8[{unit}]")
    return pa.chunked_array([pa.array(times.astype("M8[us]"), mask=as_mask(ordinals.is_null()))])


def from_epoch(values: ndarray) -> ndarray | None:
    """Read numbers as the seconds, or milli-, micro- or nanoseconds, since 1970.

    Return None unless one of these units puts them all between 1995 and 2039.
    """
    smallest = np.fmin.reduce(values)
    largest = np.fmax.reduce(values)
    for per_second in (1, 1e3, 1e6, 1e9):
        earliest = _EARLIEST_EPOCH_SECONDS * per_second
        latest = _LATEST_EPOCH_SECONDS * per_second
        if earliest < smallest and largest < latest:
            return (values / per_second).astype("M8[s]")
    return None


def calendar_parts(times: ndarray, parts: tuple[str, ...]) -> list[ndarray]:
    """Return the values of each of ``parts``, with NaN for a missing time. Monday is weekday 0."""
    days = times.astype("M8[D]")
    months = times.astype("M8[M]")
    values = {
        "year": months.astype(np.int64) // 12 + 1970,
        "month": months.astype(np.int64) % 12 + 1,
        "day": (days - months).astype(np.int64) + 1,
        "weekday": (days.astype(np.int64) + 3) % 7,  # 1 January 1970 was a Thursday.
        "hour": (times - days).astype(np.int64) // 3600,
    }
    return [np.where(np.isnat(times), np.nan, values[part]) for part in parts]
