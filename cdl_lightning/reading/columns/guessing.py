"""The kind of a column, judged by its training cells. docs/input.md states the rules."""

import json
import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from cdl_lightning.base import shell
from cdl_lightning.base.tensors import LARGEST_VALUE
from cdl_lightning.data.schema import ID_NAME, Column
from cdl_lightning.reading.columns import dates, parsing
from cdl_lightning.reading.columns.levels import count_levels
from cdl_lightning.reading.columns.parsing import CellError, Cells, NumberReader

KINDS = ("number", "category", "category:cased", "date", "date:dmy", "date:mdy")

# Reasons for which a column, or the trend of a date, is left out.
SORTED_TIMESTAMP = "a timestamp in order"
FREE_TEXT = "free text"
COUNTER = "a row counter"
DISTINCT_ID = "an id: nearly all different"

# In fewer rows a measurement may count up, or never repeat, by chance.
_FEWEST_ROWS_TO_JUDGE_NUMBERS = 20
# In fewer rows, text is a category even if it never repeats.
_FEWEST_ROWS_TO_JUDGE_TEXT = 10
# Above this many different values, a column is not taken for a short list of levels.
_MANY_LEVELS = 20
# The most plain numbers that a scale such as 1, 2, 3+ may have.
_MOST_NUMBERS_IN_SCALE = 12

# A column is left out if its different values are more than this share of its filled cells.
_DISTINCT_SHARE_OF_NUMERIC_ID = 0.9
_DISTINCT_SHARE_OF_TEXT_ID = 0.8
_DISTINCT_SHARE_OF_PHRASES = 0.5

# A level of a scale, such as <5, 3+, 10-12 or "4 or more".
_RANGE = r"(?i)^([<>≤≥]=? ?\d+|\d+ ?(\+|-\d+|(or |and )?(more|less|over|plus)))$"
# What programs write in place of a number that they could not compute, such as #DIV/0! or inf.
_FAILED_NUMBER = r"(?i)^(#[a-z/0_]+[!?]|[-+]?inf(inity)?|#{3,}|err:\d+)$"
# Sorted dates keep a calendar part only if they span more than this many days.
_CYCLE_DAYS = {"hour": 1, "weekday": 7, "day": 90, "month": 730, "year": np.inf}
# The order of a column is judged by a sample of at least this many rows.
_ORDER_SAMPLE_ROWS = 2000
# Values count as sorted if sorting moves them by at most this share of the rows, on average.
_SORTED_DISPLACEMENT = 0.02


@dataclass(frozen=True)
class _TextCounts:
    """Different texts, and the number of rows that hold each."""

    texts: pa.Array
    counts: ndarray

    @property
    def n_rows(self) -> int:
        return int(self.counts.sum())

    def select(self, mask: ndarray) -> "_TextCounts":
        return _TextCounts(self.texts.filter(mask), self.counts[mask])

    def is_majority(self, mask: ndarray) -> bool:
        """Whether the texts in the mask fill more than half of the rows."""
        return bool(self.counts[mask].sum() > self.n_rows / 2)


def guess_column(
    name: str, cells: Cells, number_reader: NumberReader, kind: str | None = None
) -> Column:
    """Describe a training column. A bad cell that prevents this raises ``CellError``.

    Args:
        name: The column's name.
        cells: Its training cells.
        number_reader: The reader of the file's numbers.
        kind: One of ``KINDS`` if the user chose it, or None to judge by the cells.
    """
    if parsing.is_vector(cells.type):
        return _vector_column(name, cells)
    if pa.types.is_nested(cells.type):
        return left_out(name, "nested values")
    if pa.types.is_duration(cells.type) and kind in (None, "number"):
        return Column(name, clock="h:mm")
    if kind is not None:
        return _column_of_chosen_kind(name, cells, kind)
    if parsing.is_date(cells.type):
        return _date_column(name, cells)
    if parsing.is_number(cells.type):
        return _number_column(name, number_reader(cells))
    return _text_column(name, cells, number_reader)


def declared_category(name: str, cells: Cells) -> Column:
    """Describe a column whose levels the file declares. Even "?" or "NA" is then a level."""
    texts = _count_texts(cells)
    level_counts = count_levels(
        texts.texts.to_pylist(), texts.counts, cased=True, are_declared=True
    )
    if not level_counts:
        return left_out(name, "empty")
    return _category_if_repeated(name, level_counts, len(cells), sum(level_counts.values()))


def left_out(name: str, reason: str) -> Column:
    """Describe a column that gives no features, and say why."""
    return Column(name, "left out", reason=reason)


def _column_of_chosen_kind(name: str, cells: Cells, kind: str) -> Column:
    """Describe a column whose kind the user chose. It is never taken for an id or a counter."""
    if kind.startswith("date"):
        return _date_column(name, cells, order=kind.partition(":")[2], keep_trend=True)
    if kind == "number" and parsing.is_number(cells.type):
        return Column(name)

    all_texts = _count_texts(cells)
    filled = all_texts.select(~parsing.is_missing(all_texts.texts))
    if kind == "number":
        if filled.is_majority(dates.are_durations(filled.texts)):
            return Column(name, clock=dates.durations(cells).clock)
        return Column(name)

    if not filled.n_rows:
        return left_out(name, "empty")
    cased = kind == "category:cased" or pa.types.is_dictionary(cells.type)
    return _category_column(
        name, count_levels(all_texts.texts.to_pylist(), all_texts.counts, cased)
    )


def _text_column(name: str, cells: Cells, number_reader: NumberReader) -> Column:
    """Judge text as durations, dates, numbers, ids or free text, and failing those a category."""
    all_texts = _count_texts(cells)
    filled = all_texts.select(~parsing.is_missing(all_texts.texts))
    if not filled.n_rows:
        return left_out(name, "empty")

    is_categorical_type = pa.types.is_dictionary(cells.type)
    if not is_categorical_type:
        if filled.is_majority(dates.are_durations(filled.texts)):
            return Column(name, clock=dates.durations(cells).clock)
        if filled.is_majority(dates.are_dates(filled.texts)):
            return _date_column(name, cells)
        if _is_meant_as_numbers(name, filled):
            has_percent = parsing.as_mask(pc.match_substring(filled.texts, "%")).any()
            return replace(_number_column(name, number_reader(cells)), percent=bool(has_percent))

    level_counts = count_levels(all_texts.texts.to_pylist(), all_texts.counts, is_categorical_type)
    return _category_if_repeated(name, level_counts, len(cells), filled.n_rows)


def _category_if_repeated(
    name: str, level_counts: dict[str, int], n_rows: int, n_filled_rows: int
) -> Column:
    """Describe a category, or leave out text that repeats too little to be one."""
    if n_rows >= _FEWEST_ROWS_TO_JUDGE_TEXT:
        reason = _why_no_category(list(level_counts), n_filled_rows)
        if reason:
            return left_out(name, reason)
    return _category_column(name, level_counts)


def _count_texts(cells: Cells) -> _TextCounts:
    texts, inverse = parsing.distinct(cells)
    return _TextCounts(texts, np.bincount(inverse, minlength=len(texts)))


def _why_no_category(levels: list[str], n_filled_rows: int) -> str | None:
    """Return the reason to leave out text that repeats too little, or None if it repeats enough."""
    if len(levels) <= 2:
        return None
    distinct_share = len(levels) / n_filled_rows
    are_phrases = np.mean([level.count(" ") for level in levels[:1000]]) >= 2

    if distinct_share > _DISTINCT_SHARE_OF_TEXT_ID:
        return FREE_TEXT if are_phrases else DISTINCT_ID
    if are_phrases and len(levels) > _MANY_LEVELS and distinct_share > _DISTINCT_SHARE_OF_PHRASES:
        return FREE_TEXT
    return None


def _category_column(name: str, level_counts: dict[str, int]) -> Column:
    """Describe a category. Among many levels the rare ones go: a model must not name a customer."""
    levels = tuple(level_counts)
    if len(levels) <= _MANY_LEVELS:
        return Column(name, "category", levels)

    common_levels = []
    for level, count in level_counts.items():
        fewest_rows = 3 if _may_name_a_person(level) else 2
        if count >= fewest_rows:
            common_levels.append(level)
    if not common_levels:
        common_levels = [levels[0]]
    return Column(name, "category", tuple(common_levels))


def _may_name_a_person(text: str) -> bool:
    """Whether the text is an email address, or capitalised words such as a full name."""
    return "@" in text or (" " in text and text.istitle() and not re.search(r"\d", text))


def _is_meant_as_numbers(name: str, filled: _TextCounts) -> bool:
    """Tell numbers with a few bad cells from levels such as 1, 2, 3+, and from codes.

    The bad cells of a column that is meant as numbers are reported when it is read.
    """
    is_numeric = parsing.are_numbers(filled.texts)
    if is_numeric.all():
        return True
    if not is_numeric.any() or ID_NAME.search(name):
        return False

    numbers = filled.select(is_numeric)
    words = filled.select(~is_numeric)
    word_share = words.n_rows / filled.n_rows

    # Many different numbers are measurements, if the words are rare or few.
    if len(numbers.texts) > _MANY_LEVELS:
        return word_share <= 0.2 or len(words.texts) <= min(10, len(numbers.texts) / 4)

    is_failed_number = parsing.matches(words.texts, _FAILED_NUMBER)
    if word_share > 0.5:
        return bool(is_failed_number.all())
    if is_failed_number.any():
        return True

    # A scale such as 1, 2, 3+ is a category, unless some of its numbers have fractions.
    if len(numbers.texts) <= _MOST_NUMBERS_IN_SCALE and _are_levels_of_scale(words, word_share):
        return bool(parsing.matches(numbers.texts, r"[.,]\d*[1-9]").any())

    # Words that recur among recurring numbers are levels, as in 9, 10, J, Q.
    words_recur = 2 * len(filled.texts) <= filled.n_rows and words.counts.max() > 2
    return not (words_recur and word_share >= 0.05)


def _are_levels_of_scale(words: _TextCounts, word_share: float) -> bool:
    """Whether all words are ranges, and either open-ended like 3+ or too frequent to be slips."""
    if not parsing.matches(words.texts, _RANGE).all():
        return False
    are_open_ended = parsing.matches(words.texts, r"(?i)[+a-z]$").all()
    return bool(are_open_ended or words.n_rows > 2 or word_share >= 0.05)


def _number_column(name: str, cells: Cells) -> Column:
    """Judge float64 cells as sorted times since 1970, a row counter, an id, or a measurement."""
    values = cells.to_numpy()
    values = values[~np.isnan(values)]
    if not len(values):
        return left_out(name, "empty")
    if len(values) < _FEWEST_ROWS_TO_JUDGE_NUMBERS or not np.isfinite(values).all():
        return Column(name)
    if dates.from_epoch(values) is not None and _is_nearly_sorted(values):
        return _date_column(name, cells)
    if (values != np.floor(values)).any():
        return Column(name)

    # Among n random whole numbers in a range r, about n² / 2r pairs are equal. Where nine or more
    # such pairs are expected and there is none, the numbers were not measured but counted.
    distinct_share = len(pc.unique(values)) / len(values)
    if distinct_share == 1 and len(values) ** 2 >= 18 * np.ptp(values):
        return left_out(name, COUNTER)

    is_nearly_unique = distinct_share > _DISTINCT_SHARE_OF_NUMERIC_ID
    if is_nearly_unique and (ID_NAME.search(name) or np.median(values) > LARGEST_VALUE):
        return left_out(name, DISTINCT_ID)
    return Column(name)


def _is_nearly_sorted(values: ndarray) -> bool:
    """Whether the values rise or fall, but for a few rows or a little jitter."""
    if len(values) < _FEWEST_ROWS_TO_JUDGE_NUMBERS:
        return False
    stride = max(1, len(values) // _ORDER_SAMPLE_ROWS)
    sample = values[::stride].astype(float)

    positions = np.arange(len(sample))
    displacement_if_rising = np.abs(sample.argsort(kind="stable") - positions).mean()
    displacement_if_falling = np.abs((-sample).argsort(kind="stable") - positions).mean()
    displacement = min(displacement_if_rising, displacement_if_falling)
    return bool(displacement <= _SORTED_DISPLACEMENT * len(sample) and len(np.unique(sample)) > 3)


def _date_column(name: str, cells: Cells, order: str = "", keep_trend: bool = False) -> Column:
    """Describe dates, and ask for the order of day and month if the cells do not show it."""
    try:
        moments = dates.moments(cells, order)
    except dates.AmbiguousDateOrder as error:
        # Sorted dates show the order in another way: only one reading of them is evenly spaced.
        if not keep_trend:
            column = _date_column(name, cells, dates.evenest_order(cells))
            if column.reason == SORTED_TIMESTAMP:
                return column
        kinds = shell.quote(json.dumps({name: "date:dmy"}, ensure_ascii=False))
        fix = f"say which with --data.kinds {kinds}, or date:mdy"
        raise CellError(error.row, f"{error}; {fix} (kinds= in Python)") from None
    return _column_of_moments(name, moments, keep_trend)


def _column_of_moments(name: str, moments: dates.Moments, keep_trend: bool) -> Column:
    """Keep the calendar parts that vary.

    In sorted rows, a part whose cycle does not repeat would only tell a model where in the file a
    row stood. It is left out, unless ``keep_trend``.
    """
    times = moments.times[~np.isnat(moments.times)]
    if not len(times):
        return left_out(name, "empty")

    values_by_part = zip(dates.PARTS, dates.calendar_parts(times, dates.PARTS), strict=True)
    parts = tuple(part for part, values in values_by_part if np.ptp(values))
    is_sorted = _is_nearly_sorted(times)
    if is_sorted and not keep_trend:
        span_days = np.ptp(times) / np.timedelta64(1, "D")
        parts = tuple(part for part in parts if span_days > _CYCLE_DAYS[part])
    reason = SORTED_TIMESTAMP if is_sorted else ""
    if not parts:
        return left_out(name, reason or "one date")

    sometimes_unstated = {part for part, mask in moments.unstated.items() if mask.any()}
    return Column(
        name,
        "date",
        parts=parts,
        reason=reason,
        order=moments.order,
        stated=tuple(part for part in parts if part not in sometimes_unstated),
    )


def _vector_column(name: str, cells: Cells) -> Column:
    """Describe lists of numbers by their commonest length."""
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    if not lengths.any():
        return left_out(name, "empty")

    first_entries = pc.list_flatten(cells)[:1000]
    if not parsing.is_number(first_entries.type):
        texts = parsing.distinct(first_entries).texts
        if not parsing.are_numbers(texts).any():
            return left_out(name, "lists of text")
    return Column(name, "vector", size=int(np.bincount(lengths[lengths > 0]).argmax()))
