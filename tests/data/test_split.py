"""The splitter, and the groups that it finds in rows that come with none."""

import numpy as np
import pytest
from scipy.signal import lfilter

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.data.split import Split, folds


def checked_rows(x, y=None):
    return Dataset.checked(Block(x, Schema(x.shape[1:]), y)).rows


def series(n_rows, n_slow=4, n_columns=4, memory=0.98):
    """Noise, of which the first ``n_slow`` columns are autoregressive."""
    x = np.random.default_rng(0).standard_normal((n_rows, n_columns))
    x[:, :n_slow] = lfilter([1], [1, -memory], x[:, :n_slow], axis=0)
    return x


def test_folds_share_out_each_class():
    y = np.arange(120) % 10
    fold = folds(checked_rows(series(120, n_slow=0), y), 3, np.random.default_rng(0))
    assert (np.bincount(3 * y + fold) == 4).all()


def test_the_last_rows_in_time_are_held_out_and_folds_are_unbroken():
    rows = checked_rows(series(500))
    assert Split.draw(rows, 0.2, seed=0).held_out.index.tolist() == list(range(400, 500))
    fold = folds(rows, 5, np.random.default_rng(0))
    assert np.count_nonzero(np.diff(fold)) == 4


def test_rows_that_are_sorted_by_class_are_cut_into_blocks_within_each_class():
    rows = checked_rows(series(500), np.repeat([0, 1], [400, 100]))
    held_out = Split.draw(rows, 0.2, seed=0).held_out
    assert held_out.index.tolist() == [*range(320, 400), *range(480, 500)]
    assert len(np.unique(rows.groups)) == 50


@pytest.mark.parametrize(("n_rows", "n_blocks"), [(500, 25), (30_000, 30)])
def test_there_are_25_blocks_or_more_of_a_thousand_rows(n_rows, n_blocks):
    assert len(np.unique(checked_rows(series(n_rows)).groups)) == n_blocks


def test_time_order_is_judged_from_a_hundred_rows_on():
    waves = np.sin(np.arange(100)[:, None] / [5, 7])
    assert checked_rows(waves).in_time_order
    assert not checked_rows(waves[:99]).in_time_order


def test_a_row_is_compared_with_the_next_of_its_own_class():
    """The classes are too many for their turns to be found without the labels."""
    waves = np.sin(np.arange(40)[:, None] / 5 + np.random.default_rng(0).uniform(0, 7, 400))
    interleaved = waves.reshape(4000, 4) + np.tile(series(100, n_slow=0), (40, 1))
    assert checked_rows(interleaved, np.arange(4000) % 100).in_time_order
    assert not checked_rows(interleaved).in_time_order


def test_a_weak_autocorrelation_is_no_time_order():
    """The next row is the closer one significantly more often than not, but not twice as often."""
    assert not checked_rows(series(3000, memory=0.55)).in_time_order


def test_a_quarter_of_the_columns_must_be_slow_unless_the_labels_come_in_runs():
    assert checked_rows(series(1000, n_slow=2, n_columns=8)).in_time_order
    x = series(1000, n_slow=1, n_columns=8)
    assert not checked_rows(x, np.arange(1000) % 2).in_time_order
    assert checked_rows(x, np.arange(1000) // 50 % 2).in_time_order


def test_a_monotonic_column_is_no_time_order():
    x = series(500, n_slow=0, n_columns=2)
    x[:, 0].sort()
    assert not checked_rows(x).in_time_order


def test_equal_rows_are_copies_unless_they_are_equal_by_chance():
    rng = np.random.default_rng(0)
    assert checked_rows(rng.integers(2, size=(400, 8))).originals is None
    few_kinds = rng.standard_normal((20, 3))[rng.integers(20, size=400)]
    assert checked_rows(few_kinds).originals is None
    copied = np.tile(rng.standard_normal((200, 3)), (2, 1))
    assert checked_rows(copied).originals.tolist() == 2 * list(range(200))


def test_a_row_and_its_copies_stay_on_one_side():
    rows = checked_rows(np.tile(series(50, n_slow=0), (3, 1)))
    is_held_out = Split.draw(rows, 0.2, seed=0).is_held_out.reshape(3, 50)
    assert is_held_out[0].sum() == 10
    assert (is_held_out == is_held_out[0]).all()
