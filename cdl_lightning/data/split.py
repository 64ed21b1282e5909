"""The one splitter, for model selection, calibration, thresholds and the reported score.

New rows will come from other groups and from later times, so held-out rows do too.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy import ndarray

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.labels import place_in_class
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.rows import Rows

MOST_HELD_OUT = 5000
# Rows in time order are cut into this many blocks, or into more of this many rows.
_BLOCKS, _BLOCK_ROWS = 25, 1000
# Order is judged from this many rows on, by this many of them.
_FEWEST_ORDERED, _ORDER_SAMPLE = 100, 1000


@dataclass(frozen=True, eq=False)
class Split:
    everything: Rows
    is_held_out: ndarray

    @classmethod
    def draw(cls, rows: Rows, share: float, seed: int) -> Self:
        """Holds out ``share`` of each class's groups, if that leaves two rows on both sides."""
        share, rng = min(share, MOST_HELD_OUT / len(rows)), numpy_stream(seed, "split")
        group_of, classes = _groups_and_strata(rows)
        place, size = place_in_class(classes, None if rows.in_time_order else rng)
        quota = (size * share + 1e-9).astype(size.dtype)
        too_small = (quota == 0) & (size > 1) & (classes >= 0)
        if rows.all_groups is not None:  # One group may be many rows.
            is_owed = (size * share >= 0.4) | (not quota.any())
            quota += (quota == 0) & (size > 1) & (share > 0) & is_owed
        elif too_small.sum() > 0.1 * (classes >= 0).sum():  # Such classes give one by chance.
            quota += too_small & (rng.random(classes.max() + 1)[classes] < size * share)
        held = place < quota
        if group_of is not None:  # A group takes no class or large part of the rows with it.
            counts = np.bincount(group_of)
            held &= counts <= max(10 * np.median(counts), len(rows) / 100)
            held[group_of[~np.isin(rows.targets, rows.targets[~held[group_of]])]] = False
            held = held[group_of]
        return cls(rows, held & (2 <= held.sum() <= len(held) - 2))

    @property
    def train(self) -> Rows:
        return self.everything[~self.is_held_out]

    @property
    def held_out(self) -> Rows:
        return self.everything[self.is_held_out]

    @property
    def preprocessor(self) -> Preprocessor:
        return self.everything.preprocessor

    def relabelled(self, targets: ndarray) -> Self:
        return replace(self, everything=self.everything.relabelled(targets))

    def preprocessed(self, preprocessor: Preprocessor) -> Self:
        return replace(self, everything=self.everything.preprocessed(preprocessor).cached())


def hold_out_last(rows: Rows, count: int) -> Split:
    return Split(rows, np.arange(len(rows)) >= len(rows) - count)


def folds(rows: Rows, n_folds: int, rng: np.random.Generator) -> ndarray:
    """Each row's fold. Folds share out each class, keep groups whole, and in time are unbroken."""
    group_of, classes = _groups_and_strata(rows)
    place, size = place_in_class(classes, None if rows.in_time_order else rng)
    fold = place * n_folds // size if rows.in_time_order else place % n_folds
    return fold if group_of is None else fold[group_of]


def kind_of_split(rows: Rows) -> str:
    if rows.in_time_order:
        return "time blocks"
    return "random rows" if rows.all_groups is None else "groups"


def _groups_and_strata(rows: Rows) -> tuple[ndarray | None, ndarray]:
    """Each row's group (None if each is its own), and each group's stratum.

    That is the class of which the group holds the largest share. Classes that are spread over
    other strata too need none of their own, and share one.
    """
    if rows.all_groups is None and rows.originals is None:
        return None, rows.all_targets[rows.index]
    targets, group_of = rows.targets + 1, np.unique(rows.groups, return_inverse=True)[1]
    sizes = np.bincount(targets)
    cell = np.unique(group_of * len(sizes) + targets, return_inverse=True)[1]
    share_of_class = np.bincount(cell)[cell] / sizes[targets] * (targets > 0)
    order = np.lexsort((share_of_class, group_of))
    strata = targets[order[np.cumsum(np.bincount(group_of)) - 1]]
    is_spread = np.bincount(targets, strata[group_of] == targets) < 0.9 * sizes
    return group_of, np.where(is_spread[strata] & (strata > 0), len(sizes), strata) - 1


def grouped(rows: Rows, names: Any, is_asked: bool) -> Rows:
    """The rows in groups of equal ``names``; or if no name repeats, in any blocks of time."""
    if names is not None:
        names = np.asarray(names.cpu() if hasattr(names, "cpu") else names).astype(str).ravel()
        if len(names) != len(rows):
            raise ValueError(f"there are {len(rows)} rows but {len(names)} groups")
        blank = np.isin(names, ["", "None", "nan", "<NA>"])
        groups = np.where(blank, len(rows) + rows.index, np.unique(names, return_inverse=True)[1])
        if len(np.unique(groups)) < len(rows) or is_asked:
            return rows.changed(all_groups=_with_copies(groups, rows.originals))
    if not _is_in_time_order(rows.distinct()):
        return rows
    # Rows that are sorted by class have an order only within each class.
    classes = rows.all_targets if _is_sorted_by_class(rows.targets) else np.zeros(len(rows), int)
    from_end, size = (part.astype(int) for part in place_in_class(classes, None))
    n_blocks = max(_BLOCKS, len(rows) // _BLOCK_ROWS)
    blocks = (classes.astype(int) + 1) * n_blocks + (size - 1 - from_end) * n_blocks // size
    blocks = blocks if rows.originals is None else blocks[rows.originals]
    return rows.changed(all_groups=blocks, in_time_order=True)


def _with_copies(groups: ndarray, originals: ndarray | None) -> ndarray:
    """A copy joins the group of the first row like it, unless its own group has other rows."""
    if originals is None:
        return groups
    return np.where(np.bincount(groups)[groups] == 1, groups[originals], groups)


def _is_sorted_by_class(targets: ndarray) -> bool:
    return bool(np.count_nonzero(np.diff(targets)) < 2 * len(np.unique(targets)))


def _is_in_time_order(rows: Rows) -> bool:
    """Whether columns change much less to the next row of a class than to one a tenth further on.

    A quarter of the columns must do so, or just one if the labels come in runs too. A column that
    the rows are sorted by does not count.
    """
    if len(rows) < _FEWEST_ORDERED:
        return False
    targets = rows.targets + 1
    sizes, order = np.bincount(targets), np.argsort(targets, kind="stable")
    starts = np.unique(np.linspace(0, len(rows) - 1, _ORDER_SAMPLE).astype(int))
    ends = starts + np.maximum(sizes[targets[order[starts]]] // 10, 5)
    fits = ends < np.cumsum(sizes)[targets[order[starts]]]
    if fits.sum() < _FEWEST_ORDERED / 2:
        return False
    here, near, far = (rows[order[at[fits]]].raw().numpy() for at in (starts, starts + 1, ends))
    short, long = np.nan_to_num(near - here), np.nan_to_num(far - here)
    varies = (long > 0).any(0) & (long < 0).any(0)
    # A sign test, so that neither a wild row nor a column's units matter.
    closer, further = (np.abs(short) < np.abs(long)).sum(0), (np.abs(short) > np.abs(long)).sum(0)
    is_slow = varies & (closer > 2 * further) & (closer - further > 5 * np.sqrt(closer + further))
    by_chance = (1 - np.square(sizes / len(rows)).sum()) * len(rows)
    n_changes = np.count_nonzero(np.diff(targets))
    has_runs = n_changes < by_chance / 2 and not _is_sorted_by_class(targets)
    return bool(is_slow.any() and (has_runs or 4 * is_slow.sum() >= varies.sum()))
