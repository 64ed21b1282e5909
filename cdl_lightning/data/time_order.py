"""Finding out whether rows are in time order, and cutting such rows into blocks.

Rows that are close in time are alike, so a random split would flatter a model.
"""

import numpy as np
from numpy import ndarray

from cdl_lightning.data.labels import place_in_class
from cdl_lightning.data.rows import Rows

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


def is_in_time_order(rows: Rows) -> bool:
    """Whether columns change much less to the next row of a class than to one a tenth further on.

    A quarter of the columns must do so, or just one if the labels come in runs too. A column by
    which the rows are sorted does not count.
    """
    if len(rows) < _MIN_ROWS:
        return False
    classes = rows.targets + 1  # For counting, the unlabelled rows are class 0.
    by_class = np.argsort(classes, kind="stable")
    starts, distant = _places_to_compare(classes[by_class])
    if len(starts) < _MIN_COMPARISONS:
        return False

    def values_at(places: ndarray) -> ndarray:
        return rows[by_class[places]].cut_short().raw().numpy()

    start_values = values_at(starts)
    short_changes = np.nan_to_num(values_at(starts + 1) - start_values)
    long_changes = np.nan_to_num(values_at(distant) - start_values)
    rises_and_falls = (long_changes > 0).any(0) & (long_changes < 0).any(0)
    is_autocorrelated = rises_and_falls & _is_mostly_smaller(short_changes, long_changes)

    if not is_autocorrelated.any():
        return False
    are_many = is_autocorrelated.sum() >= _MIN_AUTOCORRELATED_SHARE * rises_and_falls.sum()
    return bool(are_many or _labels_come_in_runs(classes))


def _places_to_compare(sorted_classes: ndarray) -> tuple[ndarray, ndarray]:
    """Evenly spaced places among rows sorted by class, and for each a distant one in its class.

    A place that is too near the end of its class for that is left out.
    """
    class_sizes = np.bincount(sorted_classes)
    class_ends = np.cumsum(class_sizes)
    starts = np.unique(np.linspace(0, len(sorted_classes) - 1, _MAX_COMPARISONS).astype(int))
    start_classes = sorted_classes[starts]
    distant = starts + np.maximum(class_sizes[start_classes] // _CLASS_ROWS_PER_LAG, _MIN_LAG)
    is_within_class = distant < class_ends[start_classes]
    return starts[is_within_class], distant[is_within_class]


def _is_mostly_smaller(short_changes: ndarray, long_changes: ndarray) -> ndarray:
    """For each column, whether the short change is clearly more often the smaller of the two.

    This is a sign test, so that neither an extreme row nor a column's units matter.
    """
    n_smaller = (np.abs(short_changes) < np.abs(long_changes)).sum(0)
    n_larger = (np.abs(short_changes) > np.abs(long_changes)).sum(0)
    is_significant = n_smaller - n_larger > _MIN_Z_SCORE * np.sqrt(n_smaller + n_larger)
    return is_significant & (n_smaller > _MIN_CLOSER_RATIO * n_larger)


def _labels_come_in_runs(classes: ndarray) -> bool:
    """Whether the class changes under half as often as in a random order, yet is not sorted."""
    n_rows = len(classes)
    chance_of_same_class = np.square(np.bincount(classes) / n_rows).sum()
    n_changes_by_chance = (1 - chance_of_same_class) * n_rows
    n_changes = np.count_nonzero(np.diff(classes))
    return bool(n_changes < n_changes_by_chance / 2) and not _is_sorted_by_class(classes)


def _is_sorted_by_class(targets: ndarray) -> bool:
    """Whether the class changes fewer than twice for each class, from one row to the next."""
    n_changes = np.count_nonzero(np.diff(targets))
    return bool(n_changes < 2 * len(np.unique(targets)))


def time_blocks(rows: Rows) -> ndarray:
    """The number of each row's block of consecutive rows. Later blocks have higher numbers.

    Rows that are sorted by class have a time order only within each class, so each class is then
    cut into blocks as a series of its own. A copy goes into the block of its original.
    """
    series = np.zeros(len(rows), int)
    if _is_sorted_by_class(rows.targets):
        series = rows.targets
    places_from_end, series_lengths = place_in_class(series, rng=None)
    times = series_lengths.astype(int) - 1 - places_from_end

    n_blocks = max(_MIN_BLOCKS, len(rows) // _ROWS_PER_BLOCK)
    first_block_of_series = (series + 1) * n_blocks
    blocks = first_block_of_series + times * n_blocks // series_lengths
    if rows.originals is None:
        return blocks
    return blocks[rows.originals]
