"""The kind of a column, judged by its training cells."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.base.tensors import LARGEST_VALUE
from cdl_lightning.data.schema import ID_NAME, Column
from cdl_lightning.reading.columns import dates, parsing
from cdl_lightning.reading.columns.converting import find_levels
from cdl_lightning.reading.columns.parsing import CellError, Cells, NumberReader, flags

KINDS = ("number", "category", "category:cased", "date", "date:dmy", "date:mdy")
# In fewer rows a measurement may count up, or never repeat, by chance.
_ENOUGH_ROWS = 20
_MOST_NUMBERED_LEVELS = 20
_RANGE = r"(?i)^([<>≤≥]=? ?\d+|\d+ ?(\+|-\d+|(or |and )?(more|less|over|plus)))$"
_FAILED_NUMBER = r"(?i)^(#[a-z/0_]+[!?]|[-+]?inf(inity)?|#{3,}|err:\d+)$"
_CYCLE_DAYS = {"hour": 1, "weekday": 7, "day": 90, "month": 730, "year": np.inf}
RISING, FREE_TEXT, COUNTER = "a timestamp in order", "free text", "a row counter"


def guess(name: str, cells: Cells, numbers: NumberReader, wanted: str | None = None) -> Column:
    """``wanted`` is the user's word, one of ``KINDS``."""
    if parsing.is_vector(cells.type):
        return _vector(name, cells)
    if pa.types.is_nested(cells.type):
        return left_out(name, "nested values")
    if pa.types.is_duration(cells.type) and wanted in (None, "number"):
        return Column(name, clock="h:mm")
    if wanted.startswith("date") if wanted else parsing.is_moment(cells.type):
        return _date(name, cells, (wanted or "")[5:], keep=bool(wanted))
    if wanted in (None, "number") and parsing.is_number(cells.type):
        return Column(name) if wanted else _number(name, numbers(cells))
    text, index = parsing.distinct(cells)
    counts, filled = np.bincount(index, minlength=len(text)), ~parsing.is_missing(text)
    given, weights, coded = text.filter(filled), counts[filled], pa.types.is_dictionary(cells.type)
    is_timed = weights[dates.are_durations(given)].sum() > weights.sum() / 2
    if is_timed and (wanted == "number" or not (wanted or coded)):
        return Column(name, clock=dates.durations(cells)[1])
    if wanted == "number":
        return Column(name)
    if not filled.any():
        return left_out(name, "empty")
    if not wanted and not coded:
        if weights[dates.are_dates(given)].sum() > weights.sum() / 2:
            return _date(name, cells)
        if _meant_as_numbers(given, weights, bool(ID_NAME.search(name))):
            percent = bool(flags(pc.match_substring(given, "%")).any())
            return replace(_number(name, numbers(cells)), percent=percent)
    sizes = find_levels(text.to_pylist(), counts, cased=coded or wanted == "category:cased")
    levels = tuple(sizes)
    if not wanted and len(cells) >= _ENOUGH_ROWS / 2 and len(levels) > 2:
        different = len(levels) / counts[filled].sum()
        wordy = np.mean([level.count(" ") for level in levels[:1000]]) >= 2
        if different > (0.5 if wordy and len(levels) > _ENOUGH_ROWS else 0.8):
            return left_out(name, FREE_TEXT if wordy else "an id: nearly all different")
    if len(levels) > _MOST_NUMBERED_LEVELS:  # A model's file must not name a customer.
        levels = tuple(k for k in levels if sizes[k] > 1 + _is_personal(k)) or levels[:1]
    return Column(name, "category", levels)


def _is_personal(text: str) -> bool:
    """An email address, or capitalised words such as a full name."""
    return "@" in text or (" " in text and text.istitle() and not re.search(r"\d", text))


def left_out(name: str, reason: str) -> Column:
    return Column(name, "left out", reason=reason)


def _meant_as_numbers(text: pa.Array, counts: ndarray, named_id: bool) -> bool:
    """Numbers with a few bad cells are; levels such as 1, 2, 3+ and codes of all sorts are not."""
    numeric = parsing.are_numbers(text)
    if numeric.all() or not numeric.any() or named_id:
        return bool(numeric.all())
    words, n_words = text.filter(~numeric), counts[~numeric].sum()
    share, n_numbers = n_words / counts.sum(), numeric.sum()
    failed = flags(pc.match_substring_regex(words, _FAILED_NUMBER))
    if n_numbers > _MOST_NUMBERED_LEVELS:
        return bool(share <= 0.2 or len(words) <= min(10, n_numbers / 4))
    if failed.any() or share > 0.5:
        return bool(failed.all() or share <= 0.5)
    open_ended = flags(pc.match_substring_regex(words, r"(?i)[+a-z]$")).all()
    is_level = n_words > 2 or share >= 0.05 or open_ended
    if is_level and flags(pc.match_substring_regex(words, _RANGE)).all() and n_numbers <= 12:
        return bool(flags(pc.match_substring_regex(text.filter(numeric), r"[.,]\d*[1-9]")).any())
    repeated = 2 * len(text) <= counts.sum() and counts[~numeric].max() > 2
    return not (repeated and share >= 0.05)


def _number(name: str, cells: Cells) -> Column:
    values = cells.to_numpy()
    values = values[~np.isnan(values)]
    if not len(values):
        return left_out(name, "empty")
    if len(values) < _ENOUGH_ROWS or not np.isfinite(values).all():
        return Column(name)
    if dates.from_epoch(values) is not None and _in_order(values):
        return _date(name, cells)
    if (values != np.floor(values)).any():
        return Column(name)
    # So many measurements in so narrow a range would have about nine pairs of equal values.
    different = len(pc.unique(values)) / len(values)
    if len(values) ** 2 >= 18 * np.ptp(values) and different == 1:
        return left_out(name, COUNTER)
    if different > 0.9 and (ID_NAME.search(name) or np.median(values) > LARGEST_VALUE):
        return left_out(name, "an id: nearly all different")
    return Column(name)


def _in_order(values: ndarray) -> bool:
    """Rising or falling, but for a few rows or a little jitter."""
    if len(values) < _ENOUGH_ROWS:
        return False
    values = values[:: max(1, len(values) // 2000)].astype(float)
    places = np.arange(len(values))
    away = min(np.abs((sign * values).argsort(kind="stable") - places).mean() for sign in (1, -1))
    return bool(away <= 0.02 * len(values) and len(np.unique(values)) > 3)


def _date(name: str, cells: Cells, order: str = "", keep: bool = False) -> Column:
    """In sorted rows, a part whose cycle does not repeat is only the trend, and is left out."""
    try:
        times, order, absent = dates.moments(cells, order)
    except dates.EitherOrder as error:
        if not keep and (column := _date(name, cells, dates.evenest_order(cells))).reason == RISING:
            return column
        fix = f'say which with --data.kinds \'{{{name}: "date:dmy"}}\' or "date:mdy"'
        raise CellError(error.row, f"{error}; {fix} (kinds= in Python)") from None
    times = times[~np.isnat(times)]
    if not len(times):
        return left_out(name, "empty")
    values, reason = dates.calendar(times, dates.PARTS), RISING * _in_order(times)
    parts = tuple(part for part, v in zip(dates.PARTS, values, strict=True) if np.ptp(v))
    if reason and not keep:
        parts = tuple(p for p in parts if np.ptp(times) / np.timedelta64(1, "D") > _CYCLE_DAYS[p])
    if not parts:
        return left_out(name, reason or "one date")
    stated = tuple(part for part in parts if not np.any(absent.get(part, False)))
    return Column(name, "date", parts=parts, reason=reason, order=order, stated=stated)


def _vector(name: str, cells: Cells) -> Column:
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    if not lengths.any():
        return left_out(name, "empty")
    top = pc.list_flatten(cells)[:1000]
    if not parsing.is_number(top.type) and not parsing.are_numbers(parsing.distinct(top)[0]).any():
        return left_out(name, "lists of text")
    return Column(name, "vector", size=int(np.bincount(lengths[lengths > 0]).argmax()))
