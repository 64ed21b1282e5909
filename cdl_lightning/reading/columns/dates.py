"""Dates and times, in the usual spellings, as their calendar parts."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.reading.columns import parsing
from cdl_lightning.reading.columns.parsing import CellError, Cells, NumberReader, flags

PARTS = ("year", "month", "day", "weekday", "hour")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_ENDINGS = "uary|ruary|ch|il|e|y|ust|t|tember|ober|ember"
_NAMED = rf"(?P<name>{'|'.join(_MONTHS)})(?:{_ENDINGS})?\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_TIME = (
    r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d)(?:[.,]\d+)?)?[ \x{202f}]?"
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
_CLOCK = _TIME.replace("[:.]", ":")  # Without a date, 18.30 is a number.
_FORMS = [*(rf"^{_WEEKDAY}{date}(?:(?:t|,? +| at ){_TIME})?$" for date in _DATES), f"^{_CLOCK}$"]
_DEFAULTS = {"year": 1970, "month": 1, "day": 1, "hour": 0, "minute": 0, "second": 0}
_SIXTY = r"[0-5]\d|00\d+"
_DURATION = (
    r"^(?:(?P<days>-?\d+) days?[,.]? ?)?"
    rf"(?:(?P<sign>[-+]?)(?P<a>\d+):(?P<b>{_SIXTY})(?::(?P<c>{_SIXTY}))?(?P<fraction>[.,]\d+)?)?$"
)
_ISO = r"^P(?:(\d+)D)?T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(\.\d+)?S)?$"
_DOTTED = r"^(\d+)\.([0-5]\d)\.([0-5]\d)$"
# For each frequency of a pandas Period: NumPy's unit, and the multiple and offset in that unit.
_PERIODS = {"A": ("Y", 1, 0), "Q": ("M", 3, 0), "W": ("D", 7, -10), "H": ("h", 1, 0)}
_PERIODS |= {"min": ("m", 1, 0), "T": ("m", 1, 0), "S": ("s", 1, 0)}


class EitherOrder(CellError):
    """Day and month cannot be told apart."""


def are_dates(text: pa.Array) -> ndarray:
    anyhow = "|".join(_FORMS[:-2] + _FORMS[-1:])  # Eight digits alone are a number.
    return flags(pc.match_substring_regex(pc.utf8_lower(text), anyhow))


def are_durations(text: pa.Array) -> ndarray:
    """18.00.00 is a time, and not a date, where a cell's month would be 00."""
    dotted = [_DOTTED] if flags(pc.match_substring(text, ".00.")).any() else []
    return flags(pc.match_substring_regex(text, "|".join([_DURATION, _ISO, *dotted])))


def moments(cells: Cells, order: str = "") -> tuple[ndarray, str, dict[str, ndarray]]:
    """Local times or NaT; "dmy" or "mdy" if that mattered; and for each part, the rows without."""
    if parsing.is_moment(cells.type):
        local = pc.local_timestamp(cells) if getattr(cells.type, "tz", None) else cells
        times = local.to_numpy().astype("M8[s]")
        known = times[~np.isnat(times)]
        midnights = (known == known.astype("M8[D]")).all() and (known != known[:1]).any()
        no_hours = midnights or pa.types.is_date(cells.type)
        return times, order, {"hour": ~np.isnat(times) & no_hours}
    text, index = parsing.distinct(cells)
    if len(text) and parsing.are_numbers(text).any() and not are_dates(text).any():
        numbers = NumberReader(None)(cells).to_numpy()
        if (times := from_epoch(numbers)) is not None:
            return times, order, {}
    fields, found = _fields(text)
    absent = {part: found & (fields[part] < 0) for part in ("year", "hour")}
    absent["day"] = absent["weekday"] = found & (fields["day"] < 0) & (fields["first"] < 0)
    absent["month"] = absent["year"]
    fields |= {k: np.where(fields[k] < 0, default, fields[k]) for k, default in _DEFAULTS.items()}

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
    if (wrong := ~valid & ~parsing.is_missing(text)).any():
        row, cell = first_of(wrong)
        which = f" with the {'month' if order == 'mdy' else 'day'} first" * bool(order)
        raise CellError(row, f"{cell!r} is not a date{which}; write it as 2024-12-31, or empty it")
    seconds = 3600 * fields["hour"] + 60 * fields["minute"] + fields["second"]
    times = np.where(valid, days.astype("M8[s]") + seconds, np.datetime64("NaT", "s"))
    return times[index], order, {part: rows[index] for part, rows in absent.items()}


def evenest_order(cells: Cells) -> str:
    """For dates in a sequence: the wrong order of day and month makes long jumps between them."""
    readings = {order: np.sort(moments(cells, order)[0]) for order in ("dmy", "mdy")}
    return min(readings, key=lambda o: np.diff(readings[o][~np.isnat(readings[o])]).max(initial=0))


def durations(cells: Cells, clock: str = "") -> tuple[ndarray, str]:
    """Text such as ``1 day, 0:25:11`` in seconds; and whether 25:11 was "h:mm" or "m:ss"."""
    text = pc.replace_substring_regex(parsing.as_text(cells), _DOTTED, r"\1:\2:\3")
    text = pc.replace_substring_regex(text, _ISO, r"0\1 days 0\2:00\3:00\4\5")
    match = pc.extract_regex(pc.replace_substring(text, ",", "."), _DURATION)
    if len(wrong := np.flatnonzero(flags(match.is_null()) & ~parsing.is_missing(text))):
        cell = text[int(wrong[0])].as_py()[:40]
        raise CellError(wrong[0], f"{cell!r} is not a duration; write it as 0:25:11")
    sign = np.where(flags(pc.equal(pc.struct_field(match, "sign"), "-")), -1, 1)
    fields = (pc.struct_field(match, name) for name in ("days", "a", "b", "c", "fraction"))
    days, a, b, c, fraction = (NumberReader(".")(field).to_numpy() for field in fields)
    short = np.isnan(c) & ~np.isnan(b)
    mixed = (c >= 0).any() and 10 * short.sum() > (c >= 0).sum()  # As in 59:30 and 1:02:03.
    clock = clock or ("m:ss" if mixed or (short & ((a > 24) | (fraction >= 0))).any() else "h:mm")
    whole = np.nansum([3600 * a, 60 * b, c], 0) / np.where(short & (clock == "m:ss"), 60, 1)
    seconds = np.nansum([86400 * days, sign * whole, sign * fraction], 0)
    return np.where(parsing.is_missing(text), np.nan, seconds), clock


def from_periods(ordinals: Cells, frequency: str) -> Cells:
    """The times at which pandas Periods start."""
    if frequency == "B":  # Business days have no unit in NumPy, and stay numbers.
        return ordinals
    unit, multiple, offset = _PERIODS.get(frequency, (frequency, 1, 0))
    times = (ordinals.fill_null(0).to_numpy() * multiple + offset).astype(f"M8[{unit}]")
    return pa.chunked_array([pa.array(times.astype("M8[us]"), mask=flags(ordinals.is_null()))])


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
    """The numbers in each cell, -1 for those it lacks, and whether it has the form of a date."""
    fields = {name: np.full(len(text), -1, np.int64) for name in (*_DEFAULTS, "first", "next")}
    text, found = pc.utf8_lower(text), np.zeros(len(text), bool)
    for form in _FORMS:
        if not len(left := np.flatnonzero(~found)):
            break
        match = pc.extract_regex(text.take(left), form)
        rows, match = left[flags(match.is_valid())], match.drop_null()
        found[rows] = True
        for field, cells in zip(match.type, match.flatten(), strict=True):
            given = ~flags(pc.equal(cells, ""))
            own, cells = rows[given], cells.filter(given)
            if field.name == "name":
                fields["month"][own] = pc.index_in(cells, pa.array(_MONTHS)).to_numpy() + 1
            elif field.name == "half":
                fields["hour"][own] = fields["hour"][own] % 12 + 12 * flags(pc.equal(cells, "pm"))
            else:
                fields[field.name][own] = cells.cast(pa.int64())
    year = fields["year"]
    year += np.select([year < 0, year < 50, year < 100], [0, 2000, 1900])
    return fields, found
