"""Finding out whether rows are in time order, and cutting such rows into blocks.

Rows that are close in time are alike, so a random split would flatter a model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.labels import place_in_class
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import RowTimes

# Rows in time order are cut into this many blocks, or into more of this many rows.
_MIN_BLOCKS = 25
_ROWS_PER_BLOCK = 1000

# The order is judged only from this many rows on.
_MIN_ROWS = 100
# The sign test compares at most, and needs at least, this many rows with later ones.
_MAX_COMPARISONS = 1000
_MIN_COMPARISONS = 50
# A row's distant row is a tenth of its class further on, and at least this many rows.
_CLASS_ROWS_PER_LAG = 10
_MIN_LAG = 5
# In an autocorrelated column the next row is the closer one over so many times as often as the
# distant row is, and leads by over so many standard deviations of a fair coin.
_MIN_CLOSER_RATIO = 2
_MIN_Z_SCORE = 5
# This share of the columns must be autocorrelated, unless the labels come in runs.
_MIN_AUTOCORRELATED_SHARE = 0.25

# Where several machines are logged in turn, a row's successor is the likest of the next few rows.
# These numbers of candidates are tried, since too few miss it and too many need a long file.
_CANDIDATE_COUNTS = (4, 16, 64)
# That search reads many rows for each comparison, so it makes fewer, on fewer columns, and is not
# made in rows that are too wide to be a log.
_MAX_SEARCHED_COMPARISONS = 300
_MAX_SEARCHED_COLUMNS = 64
_MAX_LOG_COLUMNS = 1000
# The search also finds rows that are merely listed near their like. Unless the labels come in runs
# too, the near row must therefore be the closer one more clearly.
_MIN_SEARCHED_CLOSER_RATIO = 3

# Labels have no trend if rows some way apart differ in them this often, as a share of chance.
_MIN_DISTANT_LABEL_CHANGES = 0.7


def time_blocks(
    rows: Rows, times: Sequence[RowTimes] = (), calendar: Sequence[int] = ()
) -> ndarray | None:
    """The number of each row's block in time, or None if the rows show no time order.

    Later blocks have higher numbers. A copy goes into the block of its original.

    Args:
        rows: All rows of their source.
        times: If the rows' own order is no time order, that of each of these columns is tried.
        calendar: The columns that hold parts of dates, which always follow the times.
    """
    distinct = rows.distinct().cut_short()
    if len(distinct) < _MIN_ROWS:
        return None
    all_columns = np.arange(distinct.source.shape[1])
    if _is_in_time_order(distinct, all_columns):
        return _with_originals(_consecutive_blocks(rows.targets), rows)

    measurements = np.setdiff1d(all_columns, calendar)
    for column in times:
        ordered = distinct[_chronological_order(column.values[distinct.index])]
        dates_tell_labels = column.are_dates and _labels_come_and_go(ordered.labelled().targets)
        if dates_tell_labels or _is_in_time_order(ordered, measurements):
            return _with_originals(_blocks_by_time(rows.targets, column.values), rows)
    return None


def is_widely_autocorrelated(rows: Rows) -> bool:
    """Whether a quarter of the columns change much less to the next row than to a distant one."""
    rows = rows.cut_short()
    return _autocorrelated_share(rows, np.arange(rows.source.shape[1])) >= _MIN_AUTOCORRELATED_SHARE


def _chronological_order(times: ndarray) -> ndarray:
    """The positions of the known times, from the earliest to the latest.

    Equal times come in a random order, or else rows that are sorted by class would seem to have
    labels in runs.
    """
    shuffled = numpy_stream(0, "ties").permutation(np.flatnonzero(~np.isnan(times)))
    return shuffled[np.argsort(times[shuffled], kind="stable")]


def _is_in_time_order(rows: Rows, columns: ndarray) -> bool:
    """Whether a quarter of these columns are autocorrelated, or one if the labels come in runs."""
    if len(rows) < _MIN_ROWS or not len(columns):
        return False
    has_runs = _labels_come_in_runs(rows.targets + 1)

    def is_enough(share: float) -> bool:
        return share >= _MIN_AUTOCORRELATED_SHARE or (has_runs and share > 0)

    if is_enough(_autocorrelated_share(rows, columns)):
        return True
    if len(columns) > _MAX_LOG_COLUMNS:
        return False
    searched = columns[_evenly_spaced(len(columns), _MAX_SEARCHED_COLUMNS)]
    ratio = _MIN_CLOSER_RATIO if has_runs else _MIN_SEARCHED_CLOSER_RATIO
    shares = (_autocorrelated_share(rows, searched, count, ratio) for count in _CANDIDATE_COUNTS)
    return any(map(is_enough, shares))


def _autocorrelated_share(
    rows: Rows, columns: ndarray, n_candidates: int = 1, min_ratio: int = _MIN_CLOSER_RATIO
) -> float:
    """The share of the columns that change much less to the next row than to one far further on.

    Only rows of one class are compared. Each of the two rows is the likest of ``n_candidates``
    consecutive ones. A column by which the rows are sorted does not count.
    """
    classes = rows.targets + 1  # For counting, the unlabelled rows are class 0.
    order = np.argsort(classes, kind="stable")
    starts, distant = _places_to_compare(classes[order], n_candidates)
    if len(starts) < _MIN_COMPARISONS:
        return 0.0

    def values_at(places: ndarray) -> ndarray:
        return rows[order[places]].raw().numpy()[:, columns]

    def changes_to(places: ndarray) -> ndarray:
        candidates = [values_at(places + offset) for offset in range(n_candidates)]
        return _smallest_changes(np.stack(candidates, axis=1) - start_values[:, None])

    start_values = values_at(starts)
    short_changes = changes_to(starts + 1)
    long_changes = changes_to(distant)
    rises_and_falls = (long_changes > 0).any(0) & (long_changes < 0).any(0)
    is_autocorrelated = rises_and_falls & _is_mostly_smaller(short_changes, long_changes, min_ratio)
    return float(is_autocorrelated.sum() / max(rises_and_falls.sum(), 1))


def _smallest_changes(changes: ndarray) -> ndarray:
    """From changes of (rows, candidates, columns), those to each row's likest candidate."""
    changes = np.nan_to_num(changes)
    sizes = np.abs(changes)
    usual_sizes = sizes.mean((0, 1))
    distances = (sizes / np.where(usual_sizes > 0, usual_sizes, 1)).sum(2)
    return changes[np.arange(len(changes)), distances.argmin(1)]


class _Places(NamedTuple):
    starts: ndarray
    distant: ndarray


def _places_to_compare(sorted_classes: ndarray, n_candidates: int) -> _Places:
    """Evenly spaced places among rows sorted by class, and for each a distant one in its class.

    A place is left out if its class has no room for the distant candidates, well past the near.
    """
    class_sizes = np.bincount(sorted_classes)
    class_ends = np.cumsum(class_sizes)
    n_places = _MAX_COMPARISONS if n_candidates == 1 else _MAX_SEARCHED_COMPARISONS
    starts = _evenly_spaced(len(sorted_classes), n_places)
    start_classes = sorted_classes[starts]
    lags = np.maximum(class_sizes[start_classes] // _CLASS_ROWS_PER_LAG, _MIN_LAG)
    distant = starts + lags
    has_room = (distant + n_candidates <= class_ends[start_classes]) & (lags >= 2 * n_candidates)
    return _Places(starts[has_room], distant[has_room])


def _evenly_spaced(length: int, most: int) -> ndarray:
    """At most ``most`` different positions, from 0 to ``length - 1``."""
    return np.unique(np.linspace(0, length - 1, most).astype(int))


def _is_mostly_smaller(short_changes: ndarray, long_changes: ndarray, min_ratio: int) -> ndarray:
    """For each column, whether the short change is clearly more often the smaller of the two.

    This is a sign test, so that neither an extreme row nor a column's units matter.
    """
    n_smaller = (np.abs(short_changes) < np.abs(long_changes)).sum(0)
    n_larger = (np.abs(short_changes) > np.abs(long_changes)).sum(0)
    is_significant = n_smaller - n_larger > _MIN_Z_SCORE * np.sqrt(n_smaller + n_larger)
    return is_significant & (n_smaller > min_ratio * n_larger)


def _labels_come_in_runs(classes: ndarray) -> bool:
    """Whether the class changes under half as often as in a random order, yet is not sorted."""
    n_changes = np.count_nonzero(np.diff(classes))
    is_rare = n_changes < _chance_of_other_class(classes) * len(classes) / 2
    return bool(is_rare) and not _is_sorted_by_class(classes)


def _labels_come_and_go(classes: ndarray) -> bool:
    """Whether the labels come in runs, and those are no lasting trend, as age is in birth dates.

    The parts of a date would then be enough to look up the label of a row between two others.
    """
    if len(classes) < _MIN_ROWS or not _labels_come_in_runs(classes):
        return False
    longest_lag = len(classes) // _CLASS_ROWS_PER_LAG
    lags = (longest_lag, longest_lag // 2, longest_lag // 3)  # One may be the labels' period.
    share_changed = max(np.mean(classes[lag:] != classes[:-lag]) for lag in lags)
    return bool(share_changed >= _MIN_DISTANT_LABEL_CHANGES * _chance_of_other_class(classes))


def _chance_of_other_class(classes: ndarray) -> float:
    """The probability that two random rows differ in their class."""
    return float(1 - np.square(np.bincount(classes) / len(classes)).sum())


def _is_sorted_by_class(targets: ndarray) -> bool:
    """Whether the class changes fewer than twice for each class, from one row to the next."""
    n_changes = np.count_nonzero(np.diff(targets))
    return bool(n_changes < 2 * len(np.unique(targets)))


def _consecutive_blocks(targets: ndarray) -> ndarray:
    """The number of each row's block of consecutive rows.

    Rows that are sorted by class have a time order only within each class, so each class is then
    cut into blocks as a series of its own.
    """
    series = np.zeros(len(targets), int)
    if _is_sorted_by_class(targets):
        series = targets
    places_from_end, series_lengths = place_in_class(series, rng=None)
    times = series_lengths.astype(int) - 1 - places_from_end

    n_blocks = max(_MIN_BLOCKS, len(targets) // _ROWS_PER_BLOCK)
    first_block_of_series = (series + 1) * n_blocks
    return first_block_of_series + times * n_blocks // series_lengths


def _blocks_by_time(targets: ndarray, times: ndarray) -> ndarray:
    """The blocks of the rows in the order of ``times``. Rows of one time share a block.

    A row whose time is unknown counts as the earliest, so that it is trained on.
    """
    times = np.where(np.isnan(times), -np.inf, times)
    order = np.argsort(times, kind="stable")
    first_of_same_time = np.searchsorted(times[order], times)
    return _consecutive_blocks(targets[order])[first_of_same_time]


def _with_originals(blocks: ndarray, rows: Rows) -> ndarray:
    if rows.originals is None:
        return blocks
    return blocks[rows.originals]
