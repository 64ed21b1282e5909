"""Durations, sorted dates, dates that lack a part, and a recording's times."""

import datetime as dt
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import cdl_lightning as cdl
from cdl_lightning.data.schema import Column, Schema
from cdl_lightning.jobs.recordings import reading
from cdl_lightning.jobs.recordings.grid import place_on_grid
from cdl_lightning.jobs.recordings.times import read_times
from cdl_lightning.reading import Layout, from_memory, read
from cdl_lightning.reading.columns.guessing import SORTED_TIMESTAMP
from cdl_lightning.reading.columns.parsing import CellError

HOURS = pd.date_range("2024-03-01", periods=600, freq="h")
NOISE = np.random.default_rng(0).normal(size=600).round(3)


def read_recording(source, layout, windowing=None):
    return place_on_grid(reading.read_recording(source, layout, windowing), windowing)


@pytest.fixture(params=["csv", "xlsx", "parquet", "frame"])
def saved(request):
    def saved(frame):
        if request.param == "frame":
            return frame
        writer = {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}
        path = f"t.{request.param}"
        writer[request.param](path, index=False)
        return path

    return saved


def block(source, **layout):
    return (read if isinstance(source, str) else from_memory)(source, Layout(**layout))


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["00:25:11", "0:00:59", "", "27:00:01"], [1511, 59, np.nan, 97201]),
        (["0 days 00:25:11", "-1 days +23:59:59.5", "2 days"], [1511, -0.5, 172800]),
        (["1 day, 0:00:01", "-0:00:02", "0:00:01,25"], [86401, -2, 1.25]),
        (["25:11", "03:20", "1:02:03"], [1511, 200, 3723]),
        (["1:02.5", "0:59.1"], [62.5, 59.1]),
        (["00:11.0", "00:12.0"], [11, 12]),
        (["PT25M11S", "P1DT0H0M1.5S", "PT90M"], [1511, 86401.5, 5400]),
        (["18:30", "07:05"], [66600, 25500]),
        (["18.00.00", "07.05.09"], [64800, 25509]),
    ],
)
def test_durations_are_seconds(saved, cells, seconds):
    data = block(saved(pd.DataFrame({"d": cells, "x": 1.5})))
    np.testing.assert_array_equal(data.rows[:, 0], seconds)
    new = block(saved(pd.DataFrame({"d": cells[1:2], "x": 1.5})), schema=data.schema)
    assert new.rows[0, 0] == seconds[1]


def test_a_duration_is_the_same_typed_or_spelled_and_a_bad_one_is_named():
    schema = block(pd.DataFrame({"d": pd.to_timedelta([1, 2], "s")})).schema
    for cell in ("00:25:11", 1511, dt.time(0, 25, 11)):
        assert block(pd.DataFrame({"d": [cell]}), schema=schema).rows.tolist() == [[1511]]
    with pytest.raises(ValueError, match="row 2, column 'd': 'DNF' is not a duration"):
        block(pd.DataFrame({"d": ["0:25:11", "0:25:12", "DNF"]}))


def test_excel_s_minutes_and_seconds():
    book = openpyxl.Workbook()
    book.active.append(["lap", "x"])
    for row, seconds in enumerate([1511, 59, 0], 2):
        book.active.append([seconds / 86400, row])
        book.active.cell(row, 1).number_format = "mm:ss"
    book.save("t.xlsx")
    assert read("t.xlsx").rows[:, 0].tolist() == [1511, 59, 0]


@pytest.mark.parametrize(
    "when",
    [HOURS, HOURS[::-1], HOURS.strftime("%d.%m.%Y %H:%M"), HOURS.as_unit("s").astype(int)],
)
def test_a_sorted_date_loses_only_its_trend(saved, when):
    data = block(saved(pd.DataFrame({"when": when, "x": NOISE})))
    assert data.schema.columns == ("when (weekday)", "when (hour)", "x")
    assert data.schema.table[0].reason == SORTED_TIMESTAMP
    assert set(data.rows[:24, 1]) == set(range(24))


def test_a_sorted_date_keeps_the_cycles_that_repeat():
    def column(when):
        return block(pd.DataFrame({"when": when, "x": NOISE[: len(when)]})).schema.table[0]

    assert column(pd.date_range("2020", periods=600, freq="2D")).parts == (
        "month",
        "day",
        "weekday",
    )
    assert column(pd.date_range("2020", periods=600, freq="min")).kind == "left out"
    ambiguous = column(HOURS[:260].strftime("%m/%d/%Y %H:%M"))
    assert (ambiguous.order, ambiguous.parts) == ("mdy", ("weekday", "hour"))


@pytest.mark.parametrize("days", [HOURS[::24], HOURS[::24].date, HOURS[::24].strftime("%d.%m.%Y")])
def test_new_dates_without_times_have_no_hour(saved, days):
    schema = block(pd.DataFrame({"when": HOURS})).schema
    new = block(saved(pd.DataFrame({"when": days})), schema=schema)
    assert np.isnan(new.rows[:, 1]).all()
    assert new.rows[0, 0] == 4
    assert "'when' has dates with no hour in 100%" in new.notes[-1]
    assert block(pd.DataFrame({"when": HOURS[:1]}), schema=schema).rows.tolist() == [[4, 0]]


def test_a_month_has_no_day_and_older_models_keep_midnight():
    new = pd.DataFrame({"d": ["2024-03", "2024-03-05"]})
    column = Column("d", "date", parts=("month", "day", "hour"))
    assert block(new, schema=Schema.of_table((column,))).rows.tolist() == [[3, 1, 0], [3, 5, 0]]
    rows = block(new, schema=Schema.of_table((replace(column, stated=column.parts),))).rows
    np.testing.assert_array_equal(rows, [[3, np.nan, np.nan], [3, 5, np.nan]])


@pytest.mark.parametrize("frequency", ["Y", "Q", "M", "W", "D", "h", "min"])
def test_periods_are_the_dates_at_which_they_start(frequency):
    periods = pd.period_range("2020-02-03", periods=900, freq=frequency)[[50, 3, 77, 14]]
    pd.DataFrame({"p": periods}).to_parquet("t.parquet")
    data = read("t.parquet")
    expected = block(pd.DataFrame({"p": periods.to_timestamp()}))
    assert data.schema.table[0].kind == "date"
    assert data.rows.tolist() == expected.rows.tolist()
    assert block(pd.DataFrame({"p": periods})).rows.tolist() == expected.rows.tolist()
    as_numbers = block("t.parquet", schema=Schema.of_table((Column("p"),)))
    assert as_numbers.rows[:, 0].tolist() == periods.asi8.tolist()


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_a_recording_s_durations_are_seconds(unit):
    frame = pd.DataFrame({"t": pd.to_timedelta(np.arange(600) * 250, "ms").as_unit(unit)})
    frame.assign(x=NOISE).to_parquet("t.parquet")
    frame.assign(x=NOISE).to_csv("t.csv", index=False)
    book = openpyxl.Workbook()
    for row in [("t", "x"), *zip((t.to_pytimedelta() for t in frame.t), NOISE, strict=True)]:
        book.active.append(row)
    book.save("t.xlsx")
    for path in ("t.parquet", "t.csv", "t.xlsx"):
        assert read_recording(path, Layout(id="t")).time_step == pytest.approx(0.25)


def test_an_older_model_that_counted_durations_in_nanoseconds_reads_its_file():
    frame = pd.DataFrame({"t": pd.to_timedelta(np.arange(600), "s"), "x": NOISE})
    frame.to_parquet("t.parquet")
    windowing = cdl.SeriesDetector(time="t", window=20).fit(frame).model_.head.windowing
    older = replace(windowing.channels, durations_in_seconds=False)
    assert (
        read_recording(
            "t.parquet", Layout(), replace(windowing, time_step=1e9, channels=older)
        ).time_step
        == 1
    )
    with pytest.raises(ValueError, match="resample"):
        read_recording("t.parquet", Layout(), replace(windowing, time_step=1e9))


@pytest.mark.parametrize(
    ("days", "times"),
    [
        (HOURS.strftime("%d/%m/%Y"), HOURS.strftime("%H.%M.%S")),
        (HOURS.strftime("%m/%d/%y"), HOURS.strftime("%I:%M %p")),
        (HOURS.normalize(), HOURS.time),
        (HOURS.date, HOURS.strftime("%H:%M")),
    ],
)
def test_a_date_and_a_time_in_two_columns(saved, days, times):
    source = saved(pd.DataFrame({"Date": days, "Time": times, "x": NOISE}))
    recording = read_recording(source, Layout(id="date, time"))
    assert recording.time_step == 3600
    assert (np.diff(recording.row_steps) == 1).all()
    assert (recording.channels.id_column, recording.channels.columns) == ("Date,Time", ("x",))


def test_an_empty_name_for_the_times_means_that_a_file_has_none():
    pd.DataFrame({"x": NOISE}).to_csv("t.csv", index=False)
    recording = read_recording("t.csv", Layout(id=""))
    assert recording.times is None
    assert recording.n_rows == len(NOISE)


def test_a_bad_time_is_named_by_its_row_where_spellings_alternate():
    parts = [["13.01.2024 10:00"], ["2024-01-13 11:00", "2024-01-13 12:00"], ["soon"]]
    with pytest.raises(CellError) as caught:
        read_times([pa.chunked_array([part]) for part in parts], decimal=None, nearby_time=None)
    assert caught.value.row == 3


def test_the_air_quality_file(command):
    rows = (
        f"{t:%d/%m/%Y;%H.%M.%S};{x};;".replace(f"{x};", f"{x};".replace(".", ","))
        for t, x in zip(HOURS, NOISE, strict=True)
    )
    Path("t.csv").write_text("\n".join(["Date;Time;CO(GT);;", *rows, ";;;;", ";;;;"]))
    command("fit", "--data.path", "t.csv", "--data.time", "Date,Time", "--out", "run")
    assert "01/03/2024 01.00.00" in command("predict", "run", "t.csv", "--details")
    frame = pl.DataFrame({"Date": list(HOURS.date), "Time": list(HOURS.time), "x": NOISE})
    assert read_recording(frame, Layout(id="Date,Time")).time_step == 3600
