"""Columns that are nearly, but not quite, of one kind."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cdl_lightning import reading

RNG = np.random.default_rng(0)


def read(**columns):
    other = RNG.standard_normal(len(next(iter(columns.values()))))
    return reading.from_memory(pd.DataFrame(columns | {"other": other}))


def test_a_counter_with_gaps_and_times_out_of_step_are_left_out():
    times = 1.7e9 + 60 * np.arange(200) + RNG.integers(150, size=200)
    table = read(
        n=np.delete(np.arange(230), slice(5, 215, 7)), t=times, size=RNG.permutation(times)
    ).schema.table
    assert [column.reason for column in table[:3]] == ["a row counter", "a timestamp in order", ""]


@pytest.mark.parametrize("bad", [["#DIV/0!"] * 9 + ["about 13"], [">10"], ["12-13"]])
def test_bad_cells_among_few_numbers_make_no_category(bad):
    with pytest.raises(ValueError, match=r"row 200, column 'n'.*not a number"):
        read(n=[*map(str, RNG.integers(10, size=200)), *bad])


def test_typed_numbers_are_not_read_by_another_column_s_decimal_mark():
    block = read(typed=[1.201, "n/a", 2.345], text=["1,5", "2,5", "3,25"])
    np.testing.assert_array_equal(block.rows[:, :2], [[1.201, 1.5], [np.nan, 2.5], [2.345, 3.25]])


def test_levels_that_look_like_gaps_or_months_are_levels_and_rare_names_are_not_kept():
    table = read(
        region=["NA", "EU", "APAC"] * 40,
        team=["Marketing 2023", "Junior 2024"] * 60,
        mail=[f"{n}@example.org" for n in [*range(30)] * 2 + [30, 31] * 30],
    ).schema.table
    assert [len(column.levels) for column in table[:3]] == [3, 2, 2]


@pytest.mark.parametrize(
    ("train", "new", "message"),
    [("1.100,5", "1.100", "decimals or thousands"), ("45%", "45", "learned percentages")],
)
def test_new_numbers_that_training_spelled_otherwise_are_not_guessed(train, new, message):
    Path("a.tsv").write_text("x\ty\n" + f"{train}\t1\n" * 3)
    Path("b.tsv").write_text(f"x\ty\n{new}\t1\n")
    with pytest.raises(ValueError, match=message):
        list(reading.stream("b.tsv", reading.Layout(schema=reading.read("a.tsv").schema)))
