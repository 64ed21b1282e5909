"""The one splitter, for model selection, calibration, thresholds and the reported score.

New rows will come from other groups and from later times, so held-out rows do too. The splitter
therefore deals out whole groups, and ``grouped`` decides what those are: the rows with one name,
a block of consecutive rows if the rows are in time order, or else a row with its copies.

Each group belongs to a stratum, which is as a rule its class, and every stratum is split in the
same proportion.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import masked_as_none
from cdl_lightning.data.labels import on_cpu, place_in_class, share_of
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import RowTimes
from cdl_lightning.data.time_order import is_widely_autocorrelated, time_blocks

MAX_HELD_OUT_ROWS = 5000
"""The share that is held out is lowered so that it comes to no more than about this many rows."""
# Nothing is held out unless both sides get this many rows.
_MIN_ROWS_PER_SIDE = 2
# A stratum whose share comes to less than one group gives one if it comes to this much of one.
_ROUND_UP_FROM = 0.4
# Classes too small to give a row do so by chance, if they hold over this share of labelled rows.
_MAX_SHARE_IN_SMALL_CLASSES = 0.1
# A group is never held out if it is over so many times the median group, and also over this share
# of all rows.
_LARGE_GROUP_RATIO = 10
_LARGE_GROUP_SHARE = 0.01
# A class has a stratum to itself if at least this share of its rows would lie in that stratum.
_MIN_SHARE_IN_STRATUM = 0.9
# As the name of a group, each of these texts means that the row has none.
_BLANK_NAMES = ["", "None", "nan", "<NA>"]
_MOST_CLASSES_NAMED = 5


@dataclass(frozen=True, eq=False)
class Split:
    """Rows divided into training rows and held-out rows, which share one preprocessing.

    Attributes:
        everything: The rows of both sides.
        is_held_out: A boolean for each row of ``everything``. All may be False.
    """

    everything: Rows
    is_held_out: ndarray

    @classmethod
    def draw(cls, rows: Rows, share: float, seed: int) -> Self:
        """Hold out ``share`` of each stratum's groups: random ones, or in time order the last.

        Nothing is held out if that would leave fewer than two rows on either side.
        """
        share = min(share, MAX_HELD_OUT_ROWS / len(rows))
        rng = numpy_stream(seed, "split")
        group_of_row, strata = _groups_and_strata(rows)
        places, stratum_sizes = place_in_class(strata, None if rows.in_time_order else rng)
        if rows.all_groups is None:
            quotas = _quotas_of_rows(strata, stratum_sizes, share, rng)
        else:
            quotas = _quotas_of_groups(stratum_sizes, share)

        is_drawn = places < quotas
        if group_of_row is None:
            is_held_out = is_drawn
        else:
            is_held_out = _rows_to_hold_out(is_drawn, group_of_row, rows.targets)

        n_held_out = is_held_out.sum()
        if min(n_held_out, len(rows) - n_held_out) < _MIN_ROWS_PER_SIDE:
            is_held_out[:] = False
        return cls(rows, is_held_out)

    @property
    def train(self) -> Rows:
        """The rows that are not held out."""
        return self.everything[~self.is_held_out]

    @property
    def held_out(self) -> Rows:
        """The held-out rows, of which there may be none."""
        return self.everything[self.is_held_out]

    @property
    def preprocessor(self) -> Preprocessor:
        """The steps with which both sides are loaded."""
        return self.everything.preprocessor

    def relabelled(self, targets: ndarray) -> Self:
        """The same split, with a new class number for each row of the source."""
        return replace(self, everything=self.everything.relabelled(targets))

    def preprocessed(self, preprocessor: Preprocessor) -> Self:
        """The same split with this preprocessing, which is done at once if the rows are few."""
        return replace(self, everything=self.everything.preprocessed(preprocessor).cached())


def _quotas_of_rows(
    strata: ndarray, stratum_sizes: ndarray, share: float, rng: np.random.Generator
) -> ndarray:
    """For each row, how many rows of its class to hold out. A row and its copies count as one.

    The share is rounded down. If that would leave out many rows, as it does with many tiny classes,
    each such class gives one row with the probability ``size * share``.
    """
    quotas = share_of(stratum_sizes, share)
    is_labelled = strata >= 0
    is_in_small_class = (quotas == 0) & (stratum_sizes > 1) & is_labelled
    if is_in_small_class.sum() > _MAX_SHARE_IN_SMALL_CLASSES * is_labelled.sum():
        draw_of_class = rng.random(strata.max() + 1)
        gives_one = draw_of_class[strata] < stratum_sizes * share
        quotas[is_in_small_class & gives_one] = 1
    return quotas


def _quotas_of_groups(stratum_sizes: ndarray, share: float) -> ndarray:
    """For each group, how many groups of its stratum to hold out.

    A group may be many rows, so there may be too few groups for the share to come to one. It is
    then rounded up if it comes close, or if no stratum at all would give a group.
    """
    quotas = share_of(stratum_sizes, share)
    if share <= 0:
        return quotas
    rounds_up = (quotas == 0) & (stratum_sizes > 1)
    if quotas.any():
        rounds_up &= stratum_sizes * share >= _ROUND_UP_FROM
    quotas[rounds_up] = 1
    return quotas


def _rows_to_hold_out(is_drawn: ndarray, group_of_row: ndarray, targets: ndarray) -> ndarray:
    """True for the rows of the drawn groups, but for groups that training cannot do without.

    Those are the very large groups, and the groups that would take the last rows of a class.
    """
    group_sizes = np.bincount(group_of_row)
    max_size = max(_LARGE_GROUP_RATIO * np.median(group_sizes), _LARGE_GROUP_SHARE * len(targets))
    is_held_out = is_drawn & (group_sizes <= max_size)

    training_targets = targets[~is_held_out[group_of_row]]
    is_in_lost_class = ~np.isin(targets, training_targets)
    is_held_out[group_of_row[is_in_lost_class]] = False
    return is_held_out[group_of_row]


def hold_out_last(rows: Rows, count: int) -> Split:
    """The split that holds out the last ``count`` rows, whatever their classes and groups."""
    return Split(rows, np.arange(len(rows)) >= len(rows) - count)


def folds(rows: Rows, n_folds: int, rng: np.random.Generator) -> ndarray:
    """Each row's fold, from 0 to ``n_folds - 1``.

    The folds share out each stratum, and keep groups whole. If the rows are in time order, a fold
    has one unbroken stretch of each stratum.
    """
    group_of_row, strata = _groups_and_strata(rows)
    if rows.in_time_order:
        places, stratum_sizes = place_in_class(strata, rng=None)
        fold_of_group = places * n_folds // stratum_sizes
    else:
        fold_of_group = place_in_class(strata, rng).places % n_folds
    if group_of_row is None:
        return fold_of_group
    return fold_of_group[group_of_row]


def kind_of_split(rows: Rows) -> str:
    """What a split of these rows holds out, in the words of a model's summary."""
    if rows.in_time_order:
        return "time blocks"
    if rows.all_groups is None:
        return "random rows"
    return "groups"


class _Strata(NamedTuple):
    group_of_row: ndarray | None
    """Each row's group, numbered from 0. None if each row is a group of its own."""
    stratum_of_group: ndarray
    """A class number, ``UNLABELLED``, or the number after the last class."""


def _groups_and_strata(rows: Rows) -> _Strata:
    """Number the groups, and give each a stratum.

    That is the class of which the group holds the largest share. A class that is spread over
    other strata too will be held out along with them, so all such classes share one stratum.
    """
    if rows.all_groups is None and rows.originals is None:
        return _Strata(group_of_row=None, stratum_of_group=rows.all_targets[rows.index])

    _, group_of_row = np.unique(rows.groups, return_inverse=True)
    classes = rows.targets + 1  # For counting, the unlabelled rows are class 0.
    class_sizes = np.bincount(classes)
    strata = _main_class_of_groups(group_of_row, classes, class_sizes)

    n_in_own_stratum = np.bincount(classes, weights=strata[group_of_row] == classes)
    is_spread = n_in_own_stratum < _MIN_SHARE_IN_STRATUM * class_sizes
    shared_stratum = len(class_sizes)
    strata = np.where(is_spread[strata] & (strata > 0), shared_stratum, strata)
    return _Strata(group_of_row, stratum_of_group=strata - 1)


def _main_class_of_groups(group_of_row: ndarray, classes: ndarray, class_sizes: ndarray) -> ndarray:
    """For each group, the class of whose rows it holds the largest share.

    Class 0 stands for no label, and is chosen only for a group that has no other.
    """
    _, pair_of_row = np.unique(group_of_row * len(class_sizes) + classes, return_inverse=True)
    n_in_same_group_and_class = np.bincount(pair_of_row)[pair_of_row]
    share_of_class = np.where(classes > 0, n_in_same_group_and_class / class_sizes[classes], 0)

    by_group_then_share = np.lexsort((share_of_class, group_of_row))
    last_of_each_group = np.cumsum(np.bincount(group_of_row)) - 1
    return classes[by_group_then_share[last_of_each_group]]


def grouped(
    rows: Rows,
    names: object,
    is_asked: bool,
    times: Sequence[RowTimes] = (),
    calendar: Sequence[int] = (),
) -> Rows:
    """The same rows, with the groups that no split may divide.

    Rows with one name form a group. Failing that, rows that are in time order are cut into blocks.
    Other rows get no groups.

    Args:
        rows: All rows of their source.
        names: None, or a name for each row, such as its id.
        is_asked: Whether the names were given as groups. Otherwise they count only if some repeat.
        times: The columns that may give a time order to rows that were shuffled.
        calendar: The columns of the rows that hold parts of dates.
    """
    if names is not None:
        groups = _numbered_groups(rows, names)
        if is_asked or len(np.unique(groups)) < len(rows):
            return rows.changed(all_groups=_with_copies(groups, rows.originals))
    blocks = time_blocks(rows, times, calendar)
    if blocks is None:
        return rows
    return rows.changed(all_groups=blocks, in_time_order=True)


def grouped_as_sequences(rows: Rows) -> Rows:
    """The same rows, without a time order for which their labels were the main evidence.

    Sequences are often recorded a class at a time, and one slow column among their many says
    little. Windows of one drifting recording, in which many columns are slow, keep their blocks.
    """
    if rows.in_time_order and not is_widely_autocorrelated(rows.distinct()):
        return rows.changed(all_groups=None, in_time_order=False)
    return rows


def notes_on_groups(rows: Rows, classes: ndarray | None) -> tuple[str, ...]:
    """A note if the rows' named groups keep all of them, or whole classes, from being held out."""
    if rows.all_groups is None or rows.in_time_order:
        return ()
    if np.ptp(rows.groups) == 0:
        return (
            "All rows are in one group, so none can be held out, and there is no score or "
            "calibration. Give several groups, or none.",
        )
    if classes is None:
        return ()

    confined = [
        repr(name)
        for name, members in zip(classes.tolist(), rows.by_class(), strict=True)
        if len(members.distinct()) > 1 and np.ptp(members.groups) == 0
    ]
    if not confined:
        return ()
    if len(confined) == len(classes):
        return (
            "Each class lies in one group, so a classifier can hold out no rows, and has no score "
            "or calibration. Give several groups for each class, or none.",
        )
    examples = ", ".join(confined[:_MOST_CLASSES_NAMED])
    return (
        f"{len(confined):,} of the {len(classes):,} classes ({examples}) each lie in one group, "
        "which a classifier cannot hold out, so its score says nothing of them.",
    )


def notes_on_blank_groups(names: object) -> tuple[str, ...]:
    """A note if some of the groups' ``names``, which may be None, are blank."""
    n_blank = 0 if names is None else np.isin(_as_texts(names), _BLANK_NAMES).sum()
    if not n_blank:
        return ()
    return (
        f"{n_blank:,} sample(s) have no group, and each counts as a group of its own. If some "
        "belong together or to a named group, the held-out score is too high.",
    )


def _as_texts(names: object) -> ndarray:
    return np.asarray(masked_as_none(on_cpu(names))).astype(str).ravel()


def _numbered_groups(rows: Rows, names: object) -> ndarray:
    """A number for each row, which rows of one name share. A row with a blank name is alone."""
    texts = _as_texts(names)
    if len(texts) != len(rows):
        raise ValueError(f"there are {len(rows)} rows but {len(texts)} groups")
    _, numbers = np.unique(texts, return_inverse=True)
    unshared_numbers = len(rows) + rows.index
    return np.where(np.isin(texts, _BLANK_NAMES), unshared_numbers, numbers)


def _with_copies(groups: ndarray, originals: ndarray | None) -> ndarray:
    """The groups, after each copy that is alone in its group has joined that of its original."""
    if originals is None:
        return groups
    is_alone = np.bincount(groups)[groups] == 1
    return np.where(is_alone, groups[originals], groups)
