import numpy as np
import pandas as pd
import polars as pl
import pytest

import cdl_lightning as cdl

CHANGES = {
    "shape": lambda x: x[::-1],
    "amplitude": lambda x: 2 * x,
    "flat": lambda x: 0 * x,
    "level": lambda x: x + 1,
    "spike": lambda x: x + 2 * (np.arange(len(x)) == 50),
    "noise": lambda x: x + 0.3 * np.random.default_rng(9).standard_normal(len(x)),
}


def wave(length, seed=0, period=50):
    phase = 2 * np.pi * np.arange(length) / period
    noise = np.random.default_rng(seed).standard_normal(length)
    return np.sin(phase) + 0.5 * np.sin(2 * phase + 1) + 0.05 * noise


def changed(x, start, change, length=100):
    x = x.copy()
    x[start : start + length] = CHANGES[change](x[start : start + length])
    return x


def lies_at(interval, start, length=100):
    return start - 60 <= interval.start <= interval.end <= start + length + 60


@pytest.fixture(scope="module")
def detector():
    return cdl.SeriesDetector(novelty=True, random_state=0).fit(wave(6000))


def test_the_window_is_the_period_and_a_normal_recording_has_no_intervals(detector):
    assert detector.window_ == 50
    assert detector.intervals(wave(6000, 1)) == []
    assert detector.score_samples(wave(777, 1)).shape == (777,)


@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_change_is_one_interval(detector, change):
    x = changed(wave(3000, 1), 1500, change)
    (found,) = detector.intervals(x)
    assert lies_at(found, 1500) and found.channel == 0
    assert found.score == -detector.score_samples(x).min()


def test_a_long_change_of_level_is_flagged_throughout(detector):
    verdicts = detector.predict(changed(wave(3000, 1), 1000, "level", 1000))
    assert (verdicts[1000:2000] == -1).all() and (verdicts[:850] == 1).all()


@pytest.mark.parametrize("seed", range(2))
def test_a_recording_that_holds_its_own_anomalies_and_a_wild_sample(seed):
    x, starts = wave(12000, seed), range(1000, 12000, 1500)
    for start, change in zip(starts, CHANGES, strict=False):
        x = changed(x, start, change)
    x[starts[6]] = 1e12
    found = cdl.SeriesDetector(random_state=seed).fit(x).intervals(x)
    assert [f.score for f in found] == sorted((f.score for f in found), reverse=True)
    assert len(found) == 7 and all(map(lies_at, sorted(found), starts))


def test_useless_channels_hide_nothing_and_the_right_one_is_blamed():
    rng, steps = np.random.default_rng(0), np.arange(5000)
    x = np.stack([rng.standard_normal(5000), 0 * steps + 7, 1e6 + wave(5000) / 1e3, steps], 1)
    x = np.column_stack([x, np.full(5000, np.nan)])
    detector = cdl.SeriesDetector(novelty=True, random_state=0).fit(x[:3000])
    x[3000:, 2] = 1e6 + changed(wave(2000, 1), 1000, "shape") / 1e3
    (found,) = detector.intervals(x[3000:])
    assert lies_at(found, 1000) and found.channel == 2


def test_the_share_that_is_asked_for_holds_on_new_recordings():
    detector = cdl.SeriesDetector(contamination=0.05, novelty=True, random_state=0).fit(wave(20000))
    assert 0.025 < (detector.predict(wave(40000, 1)) == -1).mean() < 0.075


def test_a_short_recording_s_threshold_comes_from_windows_that_were_not_learned():
    detector = cdl.SeriesDetector(contamination=0.1, novelty=True, random_state=0)
    shares = [(detector.fit(wave(1500, s)).predict(wave(8000, 9)) == -1).mean() for s in range(4)]
    assert 0.04 < np.mean(shares) < 0.16


def test_missing_samples_raise_no_alarm_and_hide_none(detector):
    x = changed(wave(5000, 1), 3000, "shape")
    x[np.random.default_rng(0).random(5000) < 0.05] = np.nan
    (found,) = detector.intervals(np.ma.masked_equal(np.nan_to_num(x, nan=-999), -999))
    assert lies_at(found, 3000)
    x[1000:1012] = np.nan
    with pytest.warns(UserWarning, match="of the 5,000 rows could not be judged"):
        assert (detector.predict(x)[1000:1012] == 0).all()


@pytest.mark.parametrize("length", [1002, 1003])
def test_the_last_sample_is_judged_and_a_long_interval_keeps_its_ends(detector, length):
    x = wave(length, 1)
    x[-1] += 50
    assert detector.intervals(x)[0].end == length - 1
    x = changed(wave(2000, 1), 500, "level", 1500)
    x[length] = 1e4
    (found,) = detector.intervals(x)
    assert 400 < found.start <= 505 and found.end >= 1995


def discrete(kind):
    rng = np.random.default_rng(0)
    on = np.repeat(np.arange(100) % 2, rng.integers(30, 120, 100))[:4000]
    return {
        "steady and rounded": np.round(20 + rng.normal(0, 0.02, 4000), 1),
        "slow and rounded": np.round(20 + np.sin(np.arange(4000) / 100), 1),
        "on and off": on,
        "hours run": on.cumsum(),
        "rare counts": rng.poisson(0.05, 4000),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["steady and rounded", "slow and rounded", "on and off", "hours run", "rare counts"]
)
def test_a_channel_of_few_values_buries_nothing(kind):
    x = np.stack([discrete(kind), changed(wave(4000), 2000, "shape")], 1)
    detector = cdl.SeriesDetector(random_state=0).fit(x)
    assert lies_at(detector.intervals(x)[0], 2000) and (detector.predict(x) < 0).mean() < 0.07


def test_a_missed_beat():
    rng, beats = np.random.default_rng(0), np.zeros(10000)
    places = rng.integers(90, 111, 95).cumsum()
    beats[np.delete(places, 50)] = 1
    x = np.convolve(beats, np.hanning(7), "same")[:9000] + rng.normal(0, 0.02, 9000)
    (found,) = cdl.SeriesDetector(random_state=0).fit(x).intervals(x)
    assert found.start < places[50] < found.end


def test_scores_do_not_depend_on_where_the_chunks_fall(detector, monkeypatch):
    x = wave(5000, 1)
    x[::97] = np.nan
    whole = detector.score_samples(x)
    monkeypatch.setattr("cdl_lightning.jobs.recordings.reading._CELLS_PER_BATCH", 333)
    assert (detector.score_samples(x) == whole).all()
    monkeypatch.setattr("cdl_lightning.jobs.recordings.scan.steps_per_chunk", lambda _: 701)
    np.testing.assert_allclose(detector.score_samples(x), whole, atol=1e-6)


def test_frames_answer_in_their_own_time_and_no_window_spans_a_gap(detector):
    x = changed(wave(4000, 1), 3000, "amplitude")
    x[2000:2500] = x[2020:2520]  # A jump in phase, which the gaps on either side excuse.
    times = pd.date_range("2026-03-01", periods=4000, freq="250ms", tz="Europe/Paris")
    times = times + pd.to_timedelta(3 * np.digitize(np.arange(4000), [2000, 2500]), "s")
    assert len(detector.intervals(x)) == 3
    frame = pd.DataFrame({"at": times, "flow": x})
    scores = detector.score_samples(frame)
    for given in (frame, frame.set_index("at"), frame.set_index("at").flow, pl.from_pandas(frame)):
        (found,) = detector.intervals(given)
        assert times[2940] <= found.start < found.end <= times[3160]
    order = np.random.default_rng(0).permutation(np.r_[np.arange(4000), 5, 77])
    assert (detector.score_samples(frame.iloc[order]) == scores[order]).all()


def test_a_saved_detector_answers_alike(detector):
    x = changed(wave(2000, 1), 1000, "shape")
    detector.save("series.safetensors")
    assert cdl.load("series.safetensors").intervals(x) == detector.intervals(x)


def test_no_member_learns_from_a_sample_of_the_windows_that_it_judges():
    x = wave(3000)
    run = cdl.Recipe().assemble(cdl.VectorDataModule(x, window=50))
    windows = run.data.dataset.rows.source
    bags = iter(run.module.plan.stages[0].keywords["bags"])
    assert np.shares_memory(windows.grid, x)
    for sample, first_row in zip(windows.samples, windows.first_rows, strict=False):
        span = sample.descriptor.span
        all_starts = np.arange(3000 - span + 1)
        for fold in range(3):
            judged_starts = all_starts[windows.folds.of_windows(all_starts, span) == fold]
            learned_starts = sample.starts[next(bags) - first_row]
            assert np.abs(learned_starts[:, None] - judged_starts).min() >= span


def times(*passed):
    return pd.DataFrame({"t": np.cumsum(np.resize(passed, 500)), "x": wave(500)})


@pytest.mark.parametrize(
    ("x", "settings", "message"),
    [
        (wave(100), {}, "too short.*128 steps"),
        (wave(1000), {"window": 200}, "too short.*8 windows"),
        (np.ones((3, 400)), {}, "time must run down the rows"),
        (np.full(500, np.nan), {}, "most of its samples are missing"),
        (np.r_[wave(500), np.inf], {}, "row 500.*finite"),
        (np.ones((200, 2, 2)), {}, r"\(time, channels\)"),
        (times(1, 1, 0), {"time": "t"}, "different values for one time, such as 2"),
        (times(1, 1, np.nan), {"time": "t"}, "row 2: it has no time"),
        (times(1).iloc[np.arange(500) % 60], {"time": "t"}, "60 steps.*too short"),
        (wave(500), {"time": "t"}, "no named columns"),
        (times(1), {"time": "when"}, "no column 'when'"),
    ],
)
def test_what_cannot_be_learned_is_refused_by_its_cause(x, settings, message):
    with pytest.raises(ValueError, match=message):
        cdl.SeriesDetector(**settings).fit(x)


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y-%m-%d", "period"])
def test_days_in_other_forms(form):
    days = pd.date_range("2020-01-01", periods=500)
    frame = pd.DataFrame({"x": wave(500, period=7)}, days.to_period())
    if form != "period":
        frame = frame.reset_index(drop=True).assign(day=days.strftime(form))
    detector = cdl.SeriesDetector(time="day" if form == "%Y%m%d" else None).fit(frame)
    assert detector.model_.head.windowing.time_step == 86400


def test_new_recordings_must_be_like_the_old(detector):
    with pytest.raises(ValueError, match=r"2 channel.*the model has 1"):
        detector.intervals(np.ones((500, 2)))
    with pytest.raises(ValueError, match=r"a sample every 2, but.*every 1"):
        cdl.SeriesDetector(time="t").fit(times(1)).intervals(times(2))
