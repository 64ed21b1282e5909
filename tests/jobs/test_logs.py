"""Logs as operators have them, whole and watched piece by piece."""

import json
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.torch import load_file

import cdl_lightning as cdl
from cdl_lightning.jobs.recordings.statistics import trailing_medians

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def noise(length, seed=0):
    return np.random.default_rng(seed).standard_normal(length)


def log(values, freq="5min", start="2026-03-02"):
    return pd.DataFrame({"when": pd.date_range(start, periods=len(values), freq=freq), "x": values})


def fit(x, **settings):
    return cdl.SeriesDetector(random_state=0, **settings).fit(x)


def flags(x, **settings):
    return fit(x, **settings).predict(x) == -1


def test_trailing_medians_are_pandas():
    x = np.where(noise(300, 1) > 0.3, np.nan, noise(300))
    expected = pd.Series(x).rolling(8, min_periods=4).median()[7:]
    np.testing.assert_allclose(trailing_medians(x[None], 8)[0], expected)


def test_values_between_two_gaps_are_judged():
    frame = log(50 + noise(3000))
    frame.loc[1512:1521, "x"] = 500
    flagged = pd.Series(
        flags(frame := frame.drop([*range(1500, 1512), *range(1522, 1534)])), frame.index
    )
    assert flagged.loc[1512:1521].all() and flagged.mean() < 0.03


@pytest.mark.parametrize("form", ["absent rows", "empty cells", "a text index"])
def test_an_outage_is_an_interval(form):
    frame = log(50 + noise(4000))
    edges = frame.when[1999], frame.when[2288]
    frame.loc[2000:2287, "x"] = np.nan
    frame = frame if form == "empty cells" else frame.dropna()
    if form == "a text index":
        frame = frame.set_index(frame.when.astype(str)).drop(columns="when")
    (found,) = fit(frame).intervals(frame)
    assert abs(pd.Timestamp(found.start) - edges[0]) <= pd.Timedelta("10min")
    assert abs(pd.Timestamp(found.end) - edges[1]) <= pd.Timedelta("10min")


def test_a_trend_does_not_turn_off_the_level():
    detector = fit(20 + 0.3 * noise(3000) + np.linspace(0, 0.9, 3000), novelty=True)
    going_on = 20.9 + 0.3 * noise(3000, 1) + np.linspace(0, 0.9, 3000)
    assert (detector.predict(going_on) == 1).all() and (detector.predict(going_on + 80) == -1).all()


def test_a_sentinel_is_flagged_throughout():
    x = np.sin(np.arange(5000) / 8) + 0.05 * noise(5000)
    x[3000:3040] = -9999
    assert flags(x)[3000:3040].all()


def test_a_sensor_that_is_frozen_by_day_and_rests_at_night():
    sun = np.sin(2 * np.pi * np.arange(288 * 20) / 288).clip(0)
    x = sun * (800 + 20 * noise(len(sun))) * np.repeat(1 + 0.2 * noise(20, 1), 288)
    x[288 * 12 + 40 : 288 * 12 + 100] = x[288 * 12 + 40]
    flagged = flags(x)
    assert flagged[288 * 12 + 42 : 288 * 12 + 100].all() and flagged.mean() < 0.05


@pytest.mark.parametrize(("n_weeks", "quiet_height"), [(12, 10), (16, 10), (16, 0)])
def test_a_quiet_wednesday_among_quiet_weekends(n_weeks, quiet_height):
    hours = np.arange(24 * 7 * n_weeks)
    busy = (hours // 24 % 7 < 5) & (hours // 24 != 7 * 7 + 2)
    daily_bump = np.sin(np.pi * (hours % 24) / 24) ** 2
    x = 20 + np.where(busy, 60, quiet_height) * daily_bump + 2 * noise(len(hours))
    (found,) = fit(x).intervals(x)
    assert 24 * 51 - 12 <= found.start < found.end <= 24 * 52 + 12


def test_a_meter_and_a_counter_that_wraps_are_watched_by_their_increments():
    used = np.random.default_rng(0).integers(1, 5, 3000)
    used[2000] = 60
    meter = log(used.cumsum())
    assert [f.start <= meter.when[2000] <= f.end for f in fit(meter).intervals(meter)] == [True]
    sent = 100 + 10 * noise(5000)
    sent[3000:3060] = 0
    (found,) = fit(counter := sent.cumsum().round() % 65536).intervals(counter)
    assert 2950 < found.start < found.end < 3120


def test_a_channel_that_parts_from_the_others_within_its_range():
    common = np.convolve(noise(6100), np.hanning(101) / 6, "valid")[:, None]
    x = common * [1, 2, -1] + 0.1 * noise((6000, 3), 1)
    x[4000:4200, 1] += 1.5 * np.hanning(200) * -np.sign(common[4100])
    (found,) = fit(x).intervals(x)
    assert 4000 < found.start < found.end < 4210 and found.channel == 1


def test_a_repeated_hour_and_uneven_times_are_taken_as_they_stand():
    frame = log(np.sin(np.arange(3000) / 8) + 0.05 * noise(3000))
    frame.loc[1500:, "when"] -= pd.Timedelta("1h")
    with pytest.warns(UserWarning, match="repeats 12 time"):
        assert fit(frame).intervals(frame) == []
    frame["when"] = frame.when[0] + pd.to_timedelta(np.exp(noise(3000) / 1.3).cumsum(), "min")
    frame.loc[2000, "x"] = 9
    with pytest.warns(UserWarning, match="no usual time step"):
        assert flags(frame)[2000]


@pytest.fixture(scope="module")
def daily():
    """A detector of 14 days, and 10 more days with a spike, a gap and a lasting failure."""
    days = np.arange(288 * 24)
    frame = log(50 + 20 * np.sin(2 * np.pi * days / 288) + noise(len(days)))
    history, later = frame[: 288 * 14], frame[288 * 14 :].reset_index(drop=True)
    later.loc[400, "x"] = 200
    later.loc[2000:, "x"] = 10 + noise(880)
    return fit(history), later.drop(range(1400, 1500))


def test_one_day_continues_the_recording(daily):
    detector, later = daily
    assert (detector.predict(later[:288]) == 1).all()
    assert (
        detector.predict(later[:288].assign(x=later.x[:288].to_numpy()[::-1])) == -1
    ).mean() > 0.5
    assert detector.predict(later[400:401]).tolist() == [-1]


def test_each_alarm_comes_once_as_soon_as_it_is_known(daily):
    detector, later = daily
    watcher = detector.watch()
    alarms = watcher.update(later)
    assert [alarm.end for alarm in alarms] == list(later.when[[400, 1500, 2000]])
    assert [(a.start, a.end) for a in watcher.ongoing] == [(alarms[2].start, later.when[2879])]
    assert watcher.update(later) == [] and watcher.n_repeated == len(later)


@pytest.mark.parametrize("seed", range(2))
def test_alarms_depend_on_neither_cuts_nor_restarts_nor_repeats(daily, seed):
    detector, later = daily
    rng, watcher, alarms = np.random.default_rng(seed), detector.watch(), []
    cuts = np.unique([0, *rng.integers(len(later), size=25), *range(395, 405), len(later)])
    for start, stop in pairwise(cuts):
        alarms += watcher.update(later[max(start - rng.integers(50), 0) : stop])
        watcher.save("state.safetensors")
        watcher = detector.watch("state.safetensors")
    whole = detector.watch()
    assert alarms == whole.update(later) and watcher.ongoing == whole.ongoing


def test_single_values_and_a_state_of_bounded_size():
    detector, sizes = fit(noise((600, 2))), []
    watcher = detector.watch()
    assert watcher.update([0.0, 0.0]) == watcher.update([]) == []
    assert [tuple(alarm)[::3] for alarm in watcher.update([0, 50])] == [(1, 1)]
    for seed in range(2):
        watcher.update(noise((40_000, 2), seed))
        watcher.save("state.safetensors")
        sizes.append(sum(t.numel() for t in load_file("state.safetensors").values()))
    assert sizes[0] == sizes[1]
    with safe_open("state.safetensors", "pt") as file:
        assert json.loads(file.metadata()[KEY])["format_version"] == 2
    with pytest.raises(ValueError, match="another model"):
        fit(noise((600, 2), 1)).watch("state.safetensors")


KEY = "cdl_lightning_watcher"


def test_a_lasting_fault_soon_after_another_channel_s_alarm_is_raised():
    later = noise((600, 2), 1)
    later[100, 0], later[110:, 1] = 50, 900
    alarms = fit(noise((2000, 2))).watch().update(later)
    assert [alarm.channel for alarm in alarms] == [0, 1] and alarms[1].start <= 110


def test_a_watcher_refuses_another_rate(daily):
    detector, later = daily
    with pytest.raises(ValueError, match="resample"):
        detector.watch().update(later[:400:4])


def test_a_row_with_no_values_is_not_called_normal():
    x = noise((2000, 2))
    detector = fit(x)
    x[500:503] = np.nan
    assert detector.predict(x)[498:505].tolist() == [1, 1, 0, 0, 0, 1, 1]


def test_a_failed_sensor_raises_no_alarm_on_its_healthy_partner():
    common = np.convolve(noise(3100), np.hanning(101) / 6, "valid")[:, None]
    x = common * [1, 2] + 0.1 * noise((3000, 2), 1)
    x[2700:, 1] = 60 + noise(300)
    alarms = fit(x[:2400]).watch().update(x[2400:])
    assert [alarm.channel for alarm in alarms if alarm.end >= 300] == [1]
