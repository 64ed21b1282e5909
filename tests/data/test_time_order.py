"""Time orders that the rows' own order hides, and groups that leave nothing to hold out."""

import numpy as np
import pandas as pd
import pytest

import cdl_lightning as cdl
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.data.split import Split
from cdl_lightning.reading import Layout, from_memory

N_ROWS = 1500
TIMES = pd.date_range("2024-03-01", periods=N_ROWS, freq="7min")


def slow_labels(rng, n_rows=N_ROWS):
    return np.repeat(rng.integers(2, size=n_rows // 50), 50)


def machines(machine_of_row, rng):
    """Four columns, which take a random walk of their own for each machine."""
    n_machines = machine_of_row.max() + 1
    walks = rng.standard_normal((len(machine_of_row), n_machines, 4)).cumsum(0)
    walks += 100 * rng.standard_normal((n_machines, 4))
    return walks[np.arange(len(machine_of_row)), machine_of_row]


def log(rng, drifts=True):
    x = machines(np.zeros(N_ROWS, int), rng) if drifts else rng.standard_normal((N_ROWS, 4))
    return pd.DataFrame(x, columns=list("abcd")).assign(y=slow_labels(rng))


def rows_of(frame, **layout):
    return Dataset.checked(from_memory(frame, Layout(label="y", **layout))).rows


@pytest.mark.parametrize("n_machines", [2, 3, 10, 25])
@pytest.mark.parametrize("in_turn", [True, False])
def test_machines_that_share_a_log_are_in_time_order(n_machines, in_turn):
    rng = np.random.default_rng(0)
    machine = np.arange(3000) % n_machines if in_turn else rng.integers(n_machines, size=3000)
    x = machines(machine, rng)
    y = slow_labels(rng, 3000)
    assert Dataset.checked(Block(x, Schema((4,)), y)).rows.in_time_order
    for order in (rng.permutation(3000), np.lexsort((rng.random(3000), y))):
        assert not Dataset.checked(Block(x[order], Schema((4,)), y[order])).rows.in_time_order


@pytest.mark.parametrize(
    ("columns", "layout"),
    [
        ({"when": TIMES}, {}),
        ({"when": TIMES.astype(str)}, {"id": "when"}),
        ({"when": 1.7e9 + 60 * np.arange(N_ROWS)}, {}),
        ({"Time (s)": np.arange(N_ROWS) / 4}, {}),
        ({"step": np.arange(N_ROWS)}, {}),
        ({"day": TIMES.strftime("%Y-%m-%d"), "clock": TIMES.strftime("%H:%M:%S")}, {}),
    ],
)
def test_shuffled_rows_are_cut_into_blocks_by_their_times(columns, layout):
    frame = log(np.random.default_rng(0)).assign(**columns).sample(frac=1, random_state=0)
    rows = rows_of(frame, **layout)
    assert rows.in_time_order
    assert rows.groups.tolist() == (25 + frame.index // 60).tolist()


def test_dates_alone_leak_labels_that_come_and_go_but_not_a_trend():
    rng = np.random.default_rng(0)
    frame = log(rng, drifts=False).assign(when=TIMES)
    assert rows_of(frame.sample(frac=1, random_state=0)).in_time_order
    trend = (np.arange(N_ROWS) > 700) ^ (rng.random(N_ROWS) < 0.03)
    assert not rows_of(frame.assign(y=trend).sample(frac=1, random_state=0)).in_time_order


def test_dates_that_say_nothing_leave_the_split_as_it_is():
    rng = np.random.default_rng(0)
    frame = log(rng, drifts=False).sort_values("y")
    dated = frame.assign(joined=rng.permutation(TIMES.normalize()))
    held_out = [Split.draw(rows_of(table), 0.2, seed=0).is_held_out for table in (frame, dated)]
    np.testing.assert_array_equal(*held_out)


def test_the_score_of_a_shuffled_log_is_near_chance():
    frame = log(np.random.default_rng(1)).assign(when=TIMES).sample(frac=1, random_state=0)
    classifier = cdl.DictionaryClassifier(0, contrast_steps=0).fit(frame.drop(columns="y"), frame.y)
    assert classifier.summary_["held_out"]["value"] < 0.7


def test_labels_in_runs_give_sequences_no_time_order():
    x = np.random.default_rng(0).standard_normal((130, 40))
    x[:, 0] = np.sin(np.arange(130) / 9)
    y = np.arange(130) // 13 % 2
    assert cdl.VectorDataModule(x, y).dataset.rows.in_time_order
    assert not cdl.VectorDataModule(x, y, sequences=True).dataset.rows.in_time_order
    windows_of_a_drift = 0.01 * x + x[:, :1]
    assert cdl.VectorDataModule(windows_of_a_drift, y, sequences=True).dataset.rows.in_time_order


@pytest.mark.parametrize(
    ("groups", "note"),
    [
        (np.zeros(60), "All rows are in one group"),
        (np.arange(60) % 3, "Each class lies in one group"),
        (np.arange(60) * (np.arange(60) % 3 > 0), r"1 of the 3 classes \(0\)"),
    ],
)
def test_groups_that_cannot_be_held_out_get_a_note(groups, note):
    x = np.random.default_rng(0).standard_normal((60, 4))
    y = np.arange(60) % 3
    with pytest.warns(UserWarning, match=note) as warned:
        classifier = cdl.DictionaryClassifier(0, contrast_steps=0).fit(x, y, groups=groups)
    assert classifier.summary_["notes"] == [str(warning.message) for warning in warned]
    with pytest.warns(UserWarning, match=note):
        cdl.VectorDataModule(x, y, group=groups, sequences=True)
