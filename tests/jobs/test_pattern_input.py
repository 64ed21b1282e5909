"""Recorders' faults, and columns of times, in what patterns are learned from and found in."""

import numpy as np
import pandas as pd
import pytest

import cdl_lightning as cdl
from cdl_lightning.jobs.patterns.faults import without_codes, without_wild_runs
from cdl_lightning.jobs.patterns.inputs import TrainingSignals
from cdl_lightning.jobs.recordings.time_column import read_training_recording
from cdl_lightning.reading import Layout

N_STEPS = 3000
STARTS = range(30, N_STEPS - 80, 100)
NOISE = 0.05 * np.random.default_rng(0).standard_normal(N_STEPS)
SIGNAL = NOISE + sum(np.exp(-((np.arange(N_STEPS) - start - 20) ** 2) / 18) for start in STARTS)
FRAME = pd.DataFrame({"time": np.arange(N_STEPS) / 100, "ecg": SIGNAL})


def learner(**options):
    return cdl.ConvDictionaryLearner(n_atoms=1, atom_length=32, random_state=0, **options)


@pytest.fixture(scope="module")
def fitted():
    with pytest.warns(UserWarning, match="'time' is taken as the times"):
        return learner().fit(FRAME)


def with_runs(value):
    x = SIGNAL.copy()
    for start, length in zip(range(380, N_STEPS, 500), (4, 9, 15, 6, 22, 11), strict=True):
        x[start : start + length] = value
    return x


@pytest.mark.parametrize("value", [-9999, -20])
def test_runs_of_a_fault_are_missing_in_training_and_in_new_data(fitted, value):
    with pytest.warns(UserWarning, match=r"67 step\(s\), from 380 on, with fault codes"):
        assert len(fitted.events(with_runs(value))) == len(STARTS)
    with pytest.warns(UserWarning, match=r"67 step\(s\) hold fault codes"):
        damaged = learner().fit(with_runs(value))
    assert len(damaged.events(SIGNAL)) == len(STARTS)


def test_measurements_that_resemble_faults_are_kept():
    pressure = (1000 + 20 * SIGNAL).round()
    clipped = SIGNAL.clip(max=0.6)
    switch = 5.0 * (SIGNAL > 0.5)
    x = np.column_stack([pressure, clipped, switch])
    assert 999 in pressure
    np.testing.assert_array_equal(without_wild_runs(without_codes(x)), x)


def test_flat_pulses_on_noise_are_a_pattern():
    x = NOISE.copy()
    for start in STARTS:
        x[start : start + 10] = 5
    assert len(learner().fit(x).events(x)) == len(STARTS)


def test_a_column_named_as_times_orders_the_rows(fitted):
    assert fitted.feature_names_in_.tolist() == ["ecg"]
    shuffled = FRAME.sample(frac=1, random_state=0)
    np.testing.assert_array_equal(fitted.events(shuffled).amplitude, fitted.events(FRAME).amplitude)
    np.testing.assert_array_equal(TrainingSignals.read(shuffled, 32).signals[0][:, 0], SIGNAL)


def test_time_names_any_column(fitted):
    newest_first = FRAME[::-1].rename(columns={"time": "clock"})
    np.testing.assert_allclose(
        learner(time="clock").fit(newest_first).components_, fitted.components_
    )


def test_a_measurement_named_t_stays_a_channel():
    training = TrainingSignals.read(pd.DataFrame({"t": NOISE, "ecg": SIGNAL}), 32)
    np.testing.assert_array_equal(training.signals[0][:, 0], NOISE)
    assert "does not seem to hold times" in training.as_dataset().notes[0]


@pytest.mark.parametrize("task", ["patterns", "detect"])
def test_the_commands_recognise_a_column_of_times(command, task):
    FRAME.to_csv("ecg.csv", index=False)
    printed = command("fit", "--data.path=ecg.csv", f"--task={task}", "--data.window=32", "--out=r")
    assert "'time' is taken as the times" in printed
    assert cdl.load("r").head.windowing.channels.columns == ("ecg",)
    command("predict", "r", "ecg.csv")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_detector_recognises_a_column_of_times():
    assert cdl.SeriesDetector(random_state=0).fit(FRAME).n_features_in_ == 1


@pytest.mark.parametrize(
    ("times", "options", "channels"),
    [
        (FRAME.time, {"ignore": ["time"]}, ("ecg",)),
        (FRAME.time, {"kinds": {"time": "number"}}, ("time", "ecg")),
        (FRAME.time.round(), {}, ("time", "ecg")),
    ],
)
def test_a_column_that_has_another_use_or_mostly_repeats_gives_no_times(times, options, channels):
    FRAME.assign(time=times).to_csv("ecg.csv", index=False)
    recording = read_training_recording("ecg.csv", Layout(**options))
    assert recording.times is None
    assert recording.channels.columns == channels
