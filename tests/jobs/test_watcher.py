"""A watcher in daily use: what it learns, and rows that come late, again or misdated."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cdl_lightning as cdl
from cdl_lightning.kernels import growing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DAY = 96
TRAINING_DAYS = 21


def log(n_days=90, seed=0):
    """A daily sine from 15 to 25, with a row each quarter of an hour."""
    steps = np.arange(n_days * DAY)
    noise = np.random.default_rng(seed).standard_normal(len(steps))
    when = pd.date_range("2026-03-02", periods=len(steps), freq="15min")
    return pd.DataFrame({"when": when, "x": 20 + 5 * np.sin(2 * np.pi * steps / DAY) + 0.2 * noise})


def day(frame, number):
    return frame[number * DAY : (number + 1) * DAY]


def fit(x, **settings):
    return cdl.SeriesDetector(random_state=0, **settings).fit(x)


@pytest.fixture(scope="module")
def detector():
    return fit(log()[: TRAINING_DAYS * DAY])


@pytest.fixture(scope="module")
def clean_detector():
    return fit(log()[: TRAINING_DAYS * DAY], novelty=True)


def watch_days(watcher, frame, days):
    return [alarm for number in days for alarm in watcher.update(day(frame, number))]


def rows_of(alarms, frame):
    return [int(np.flatnonzero(frame.when == alarm.end)[0]) for alarm in alarms]


# What is learned.


def test_a_healthy_log_raises_nothing_and_says_nothing(detector):
    with warnings.catch_warnings(action="error"):
        assert watch_days(detector.watch(), log(), range(21, 90)) == []


@pytest.mark.parametrize("rise", [6, 60])
def test_a_lasting_level_becomes_usual_and_later_failures_still_alarm(detector, rise):
    frame = log()
    frame.loc[25 * DAY :, "x"] += rise
    frame.loc[60 * DAY : 60 * DAY + 19, "x"] = 200
    frame.loc[60 * DAY + 20 : 60 * DAY + 51, "x"] = 0
    watcher = detector.watch()

    at_the_rise = watch_days(watcher, frame, range(21, 59))
    assert 1 <= len(at_the_rise) <= 2
    assert watcher.ongoing == []
    assert rows_of(watch_days(watcher, frame, range(59, 90)), frame) == [60 * DAY, 60 * DAY + 20]


def test_a_note_says_when_a_failure_has_become_usual(detector):
    frame = log()
    frame["x"] += 60
    watcher = detector.watch()
    watcher.update(frame[21 * DAY : 24 * DAY])
    assert len(watcher.ongoing) == 1
    with pytest.warns(UserWarning, match="counts as usual"):
        watcher.update(frame[24 * DAY : 28 * DAY])


@pytest.mark.parametrize("height", [32, 100, -9999])
def test_each_spike_alarms_and_its_alarm_ends_with_it(detector, height):
    frame = log()
    spikes = np.arange(22, 82, 2) * DAY + 30
    frame.loc[spikes, "x"] = height
    watcher = detector.watch()
    alarms = []
    for number in range(21, 83):
        alarms += watcher.update(day(frame, number))
        if number % 2:
            assert watcher.ongoing == []
    assert rows_of(alarms, frame) == spikes.tolist()


def test_a_wild_value_in_training_or_later_does_not_deafen_it():
    frame = log(30)
    frame.loc[[500, 22 * DAY], "x"] = -9999
    frame.loc[25 * DAY, "x"] = 32
    alarms = watch_days(fit(frame[: 21 * DAY]).watch(), frame, range(21, 30))
    assert rows_of(alarms, frame) == [22 * DAY, 25 * DAY]


def test_an_event_that_gets_worse_raises_another_alarm_but_a_fast_ramp_only_one(detector):
    frame = log(25)
    frame.loc[2100:2129, "x"] += 20
    frame.loc[2130:2159, "x"] += 90
    frame.loc[2300:2319, "x"] += np.linspace(10, 200, 20)
    assert rows_of(watch_days(detector.watch(), frame, range(21, 25)), frame) == [2100, 2130, 2300]


def test_a_slow_ramp_is_a_failure_each_time(detector):
    frame = log(40)
    for start in (22 * DAY, 30 * DAY):
        frame.loc[start : start + 199, "x"] = np.linspace(20, 80, 200)
    watcher = detector.watch()
    watch_days(watcher, frame, range(21, 30))
    watcher.update(frame[30 * DAY : 30 * DAY + 200])
    (alarm,) = watcher.ongoing
    assert alarm.end == frame.when[30 * DAY + 199]
    assert alarm.score > 8


def test_in_a_channel_that_bursts_only_a_new_height_alarms_until_it_is_forgotten():
    x = np.random.default_rng(0).lognormal(0, 1, 12_000).clip(max=15)
    x[[2500, 2800, 3100, 11_500]] = 200, 200, 900, 200
    watcher = fit(x[:2000]).watch()
    rows = [2000 + alarm.end for alarm in watcher.update(x[2000:])]
    assert [row for row in rows if x[row] >= 200] == [2500, 3100, 11_500]
    assert len(rows) <= 4


@pytest.mark.parametrize("change", ["shape", "frozen"])
def test_changes_within_the_usual_values_alarm_each_time(detector, change):
    frame = log(40)
    for start in (24 * DAY, 34 * DAY):
        ripple = 20 + 4 * np.sin(np.arange(DAY) / 3)
        frame.loc[start : start + DAY - 1, "x"] = ripple if change == "shape" else 20.0
    rows = rows_of(watch_days(detector.watch(), frame, range(21, 40)), frame)
    assert [row // DAY for row in rows] == [24, 34]


def test_with_novelty_only_accepting_makes_a_level_usual(clean_detector):
    frame = log()
    frame.loc[22 * DAY :, "x"] += 30
    frame.loc[70 * DAY, "x"] = 100
    watcher = clean_detector.watch()
    assert len(watch_days(watcher, frame, range(21, 50))) == 1
    ongoing = watcher.ongoing
    assert len(ongoing) == 1
    assert watcher.accept("x") == ongoing
    assert watcher.ongoing == []
    watcher.save("state")
    alarms = watch_days(clean_detector.watch("state"), frame, range(50, 90))
    assert rows_of(alarms, frame) == [70 * DAY]


def test_accepting_an_alarm_that_has_ended_and_an_unknown_channel(detector):
    frame = log(30)
    frame.loc[[22 * DAY, 24 * DAY], "x"] = 60
    watcher = detector.watch()
    assert watcher.accept() == []
    alarms = watch_days(watcher, frame, range(21, 24))
    with pytest.raises(ValueError, match="no channel 'y'; they are x"):
        watcher.accept("y")
    assert [alarm.start for alarm in watcher.accept()] == [alarms[0].start]
    assert watch_days(watcher, frame, range(24, 30)) == []


def test_the_kernel_s_novelty_is_the_distance_from_all_that_is_usual_in_radii():
    rules = np.array([(0, 10, 10, 1, 0.1, np.inf, np.inf, np.inf, 0)], growing.RULE)
    streams = np.array([(0, 10, 0, -np.inf)], growing.STREAM)
    prototypes = np.zeros((1, 4), growing.PROTOTYPE)
    prototypes["last_step"] = -np.inf
    values = np.array([[11.9, 14, 15, np.nan, -6]])
    out = growing.Verdicts(*np.zeros((3, 1, 5)))
    growing.judge(values, 0, rules, streams, prototypes, True, out)
    # The prototype at 14 stretches the range by 4, and so the radius by 0.4.
    np.testing.assert_allclose(out.novelty, [[0, 4 / 2, 0, 0, 6 / 2.4]])


def test_a_higher_threshold_from_contamination_is_kept(detector):
    head = replace(detector.model_.head, threshold=6.0)
    frame = log(23)
    frame.loc[[2050, 2150], "x"] = 29, 100
    assert rows_of(head.watch(detector.model_).update(frame[21 * DAY :]), frame) == [2150]


# Rows in disorder.


def test_a_stray_time_in_training_is_named_and_is_no_cut_off():
    frame = log(25)
    frame.loc[700, "when"] += pd.Timedelta(days=3653)
    frame.loc[2200, "x"] = 100
    with pytest.warns(UserWarning, match="1 row.*far from all others, such as 2036-03-09"):
        detector = fit(frame[: 21 * DAY])
    assert rows_of(detector.watch().update(frame[21 * DAY :]), frame) == [2200]
    assert detector.intervals(frame[: 21 * DAY]) == []


@pytest.mark.parametrize("years", [-1, 1, 10])
@pytest.mark.parametrize("rows", [range(30, 60), range(90, 96), range(96), range(3 * 96)])
def test_rows_with_a_wrong_year_are_named_and_later_rows_are_judged(detector, rows, years):
    frame = log(30)
    frame.loc[22 * DAY + np.array(rows), "when"] += pd.DateOffset(years=years)
    frame.loc[27 * DAY + 5, "x"] = 100
    with pytest.warns(UserWarning, match=str(2026 + years)):
        alarms = watch_days(detector.watch(), frame, range(21, 30))
    assert rows_of(alarms, frame)[-1] == 27 * DAY + 5
    assert len(alarms) == 1 or len(rows) > DAY  # Days that agree on a later year are an outage.


def test_one_misdated_row_of_a_stream_is_judged_and_a_long_outage_alarms(detector):
    frame = log(30)
    frame.loc[2020, ["when", "x"]] = pd.Timestamp("2030-01-01"), 100
    watcher = detector.watch()
    rows = [*range(2016, 2024), 2600, 2601, 2602]
    alarms = [alarm for row in rows for alarm in watcher.update(frame[row : row + 1])]
    assert rows_of(alarms, frame) == [2020, 2601]


def test_days_out_of_order_raise_no_gap_and_a_late_failure_is_judged_once(detector):
    frame = log(60)
    frame.loc[25 * DAY + 40 : 25 * DAY + 50, "x"] = 100
    watcher = detector.watch()
    assert watcher.update(day(frame, 21)) == []
    with pytest.warns(UserWarning, match="About 96 rows before 2026-03-25 00:00:00 have not"):
        assert watcher.update(day(frame, 23)) == []
    assert watch_days(watcher, frame, [22, 24, *range(26, 59)]) == []

    watcher.save("state")
    watcher = detector.watch("state")
    with pytest.warns(UserWarning, match="96 row.*came late"):
        assert rows_of(watcher.update(day(frame, 25)), frame) == [25 * DAY + 40]
    assert watcher.ongoing == []
    assert watcher.update(frame[: 59 * DAY]) == []
    assert watcher.n_repeated == 59 * DAY


@pytest.mark.parametrize("order", ["newest first", "halves swapped", "shuffled"])
def test_an_update_is_sorted_by_time(detector, order):
    frame = log(45)[21 * DAY :]
    frame.loc[3000:3010, "x"] = 100
    disordered = {
        "newest first": pd.concat([frame[:10], frame[9:]])[::-1],
        "halves swapped": pd.concat([frame[1200:], frame[:1200]]),
        "shuffled": frame.sample(frac=1, random_state=0),
    }
    alarms = detector.watch().update(frame)
    assert len(alarms) == 1
    assert detector.watch().update(disordered[order]) == alarms


@pytest.mark.parametrize("is_same_update", [False, True])
def test_corrections_raise_nothing_unless_they_hold_a_new_failure(detector, is_same_update):
    frame = log(24)[21 * DAY :]
    frame.loc[2200, "x"] = 100
    again = frame.loc[2190:2213].assign(x=lambda rows: rows.x + 0.01)
    watcher = detector.watch()
    updates = [pd.concat([frame, again])] if is_same_update else [frame, again]
    with pytest.warns(UserWarning, match="24 row.*repeat a time with other values"):
        assert len([alarm for rows in updates for alarm in watcher.update(rows)]) == 1
    (alarm,) = watcher.update(frame.loc[2050:2050].assign(x=-50.0))
    assert alarm.start == alarm.end == frame.when[2050]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_half_written_line_is_left_for_the_next_call(detector, encoding):
    text = day(log(), 21).to_csv(index=False)
    watcher = detector.watch()
    Path("log.csv").write_text(text[: text.rindex(",") + 2], encoding)
    with pytest.warns(UserWarning, match="last line of log.csv has no line end"):
        assert watcher.update("log.csv") == []
    Path("log.csv").write_text(text, encoding)
    assert watcher.update("log.csv") == []
    assert watcher.n_repeated == DAY - 1
    with pytest.warns(UserWarning, match="Nothing in log.csv is new"):
        watcher.update("log.csv")


@pytest.mark.parametrize("text", ["when,x\n", "when,x", ""])
def test_a_file_with_no_rows_yet(detector, text):
    Path("log.csv").write_text(text)
    assert detector.watch().update("log.csv") == []


def test_dicts_and_arrays_continue_the_times_of_training(detector):
    cdl.save(detector.model_, "model.safetensors")
    watcher = cdl.load("model.safetensors").watch()
    when = log().when[21 * DAY :].tolist()
    assert watcher.update({"x": 20.0}) == []
    assert watcher.update([{"x": 20.3}]) == []
    assert watcher.update([{"x": 20.6, "when": when[2]}]) == []
    (alarm,) = watcher.update(np.array([21.0, 100.0]))
    assert alarm.start == alarm.end == when[4]


def test_a_wild_value_in_many_training_blocks_does_not_deafen_it():
    frame = log(30)
    frame.loc[[100, 500, 900, 1300], "x"] = -9999
    frame.loc[25 * DAY, "x"] = 50
    alarms = watch_days(fit(frame[: 21 * DAY]).watch(), frame, range(21, 30))
    assert rows_of(alarms, frame) == [25 * DAY]


def test_after_accepting_another_failure_alarms_at_once_but_the_same_freeze_does_not(detector):
    frame = log(40)
    frame.loc[2100:, "x"] += 60
    frame.loc[2230:, "x"] += 60
    frame.loc[2500:, "x"] = 140.0
    watcher = detector.watch()
    watcher.update(frame[21 * DAY : 2220])
    watcher.accept(np.int64(0))
    assert rows_of(watcher.update(frame[2220:2400]), frame) == [2230]
    watcher.accept()
    assert len(watcher.update(frame[2400:2600])) == 1
    watcher.accept()
    assert watcher.update(frame[2600:]) == watcher.ongoing == []


def test_a_glitch_hides_no_later_failure_in_its_own_channel_or_another():
    frame = log(24).assign(y=log(24, seed=1).x)
    frame.loc[2100, "x"] = 9999
    frame.loc[2110, "y"] = 90
    frame.loc[2120:2130, "x"] = 60
    alarms = fit(frame[: 21 * DAY]).watch().update(frame[21 * DAY :])
    assert rows_of(alarms, frame) == [2100, 2110, 2120]


def test_a_dead_sensor_is_one_alarm_that_goes_on(detector):
    frame = log(40)
    frame.loc[2100:, "x"] = np.nan
    watcher = detector.watch()
    alarms = []
    for start in range(21 * DAY, 2700, 24):
        alarms += watcher.update(frame[start : start + 24])
        assert start < 2120 or watcher.ongoing[0].end == frame.when[start + 23]
    assert len(alarms) == 1


def test_an_outage_of_three_daily_files_alarms_and_one_straggler_moves_no_clock(detector):
    frame = log()
    watcher = detector.watch()
    assert rows_of(watch_days(watcher, frame, [21, 25]), frame) == [25 * DAY]
    watcher.update(frame[60 * DAY : 60 * DAY + 2])
    watcher.update(frame[60 * DAY + 2 : 60 * DAY + 4])
    with pytest.warns(UserWarning, match="came late"):
        watcher.update(frame[26 * DAY : 26 * DAY + 1])
    with warnings.catch_warnings(action="error"):
        assert watcher.update(frame[60 * DAY + 4 : 60 * DAY + 6]) == []


def test_corrections_do_not_keep_a_lasting_level_from_becoming_usual(detector):
    frame = log(32)
    frame.loc[22 * DAY :, "x"] += 60
    watcher = detector.watch()
    for number in range(21, 32):
        corrected = frame.loc[[number * DAY - 80, number * DAY - 50, number * DAY - 20]]
        watcher.update(pd.concat([corrected.assign(x=corrected.x + 0.01), day(frame, number)]))
    assert watcher.ongoing == []


def test_four_weeks_show_that_weekends_are_usual():
    steps = np.arange(35 * 24)
    is_busy = (steps // 24 % 7 < 5) & (steps // 24 != 30)
    x = 20 + np.where(is_busy, 60, 0) * np.sin(np.pi * (steps % 24) / 24) ** 2
    x += np.random.default_rng(0).standard_normal(len(x))
    weekly = fit(x[: 28 * 24])
    assert weekly.intervals(x[: 28 * 24]) == []
    assert [alarm.end // 24 for alarm in weekly.watch().update(x[28 * 24 :])] == [2]


def test_corrections_within_a_lasting_failure_raise_nothing(detector):
    frame = log(24)[21 * DAY :]
    frame.loc[2100:, "x"] += 60
    watcher = detector.watch()
    assert len(watcher.update(frame.loc[:2200])) == 1
    assert watcher.update(frame.loc[2130:2153].assign(x=lambda rows: rows.x + 0.01)) == []
    assert watcher.update(frame.loc[2201:]) == []


def test_a_single_burst_of_training_is_remembered():
    x = np.random.default_rng(0).lognormal(0, 1, 2400).clip(max=15)
    x[[700, 2200]] = 200
    assert 200 not in [alarm.end for alarm in fit(x[:2000]).watch().update(x[2000:])]


def test_the_return_from_an_accepted_level_is_one_alarm_that_ends(detector):
    frame = log(45)
    frame.loc[22 * DAY : 35 * DAY - 1, "x"] += 60
    watcher = detector.watch()
    watch_days(watcher, frame, range(21, 35))
    assert len(watch_days(watcher, frame, [35, 36])) == 1
    assert watcher.ongoing == []


def test_the_clock_comes_back_from_a_wrong_year(detector):
    frame = log(30)
    frame.loc[22 * DAY : 24 * DAY - 1, "when"] += pd.DateOffset(years=1)
    frame.loc[27 * DAY - 5 :, "x"] = 100
    watcher = detector.watch()
    with pytest.warns(UserWarning, match="The times go back to 2026-03-27"):
        watch_days(watcher, frame, range(21, 27))
    assert [alarm.end for alarm in watcher.ongoing] == [frame.when[27 * DAY - 1]]


@pytest.fixture(scope="module")
def meter():
    """A detector of a meter, and four more days in local time, in which the clocks go back."""
    frame = log(25)
    times = pd.date_range(end="2024-10-29", periods=len(frame), freq="15min", tz="Europe/Berlin")
    frame = pd.DataFrame({"when": times.tz_localize(None), "kwh": frame.x.cumsum()})
    return fit(frame[: 21 * DAY]), frame[21 * DAY :].reset_index(drop=True)


@pytest.mark.parametrize(("size", "order"), [(1, 1), (7, 1), (4 * DAY, 1), (4 * DAY, -1)])
def test_a_meter_counts_on_through_the_hour_that_repeats(meter, size, order):
    detector, frame = meter
    frame = frame[: 2 * DAY + 40].copy()
    after_the_hour = frame.index[frame.when.duplicated()][-1] + 1
    watcher = detector.watch()
    for start in range(0, len(frame), size):
        assert watcher.update(frame[start : start + size][::order]) == []
        watcher.save("state.safetensors")
        watcher = detector.watch("state.safetensors") if start > 2 * DAY else watcher
    frame.loc[after_the_hour:, "kwh"] += 80
    (alarm,) = detector.watch().update(frame)
    assert alarm.end == frame.when[after_the_hour]


@pytest.mark.parametrize("size", [1, DAY])
@pytest.mark.parametrize(("surplus", "n_alarms"), [(0, 1), (1000, 2)])
def test_a_stuck_meter_that_catches_up_is_one_event(meter, size, surplus, n_alarms):
    detector, frame = meter
    frame = frame[:DAY].copy()
    frame.loc[20:39, "kwh"] = frame.kwh[19]
    frame.loc[40:, "kwh"] += surplus
    watcher = detector.watch()
    updates = [frame[start : start + size] for start in range(0, DAY, size)]
    assert sum(len(watcher.update(rows)) for rows in updates) == n_alarms
