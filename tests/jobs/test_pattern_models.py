"""Patterns are saved, and are fitted and applied from the command line."""

import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile

import cdl_lightning as cdl
from cdl_lightning.cli.main import main

PATTERN = np.hanning(21) * np.cos(0.7 * np.arange(-10, 11))
PEAKS = np.arange(50, 3000, 75)
TIMES = pd.date_range("2024-03-01", periods=3000, freq="s")
FIT = ("fit", "--task", "patterns", "--model.n_atoms", "1")


@pytest.fixture(scope="module")
def x():
    impulses = np.zeros(3000)
    impulses[PEAKS] = np.linspace(1, 2, len(PEAKS))
    return np.convolve(impulses, PATTERN, "same") + np.random.default_rng(0).normal(0, 0.02, 3000)


@pytest.fixture(scope="module")
def frame(x):
    """It has a gap in time, which holds two of the events."""
    return pd.DataFrame({"when": TIMES, "<b>": x, "flow": -100 * x}).drop(range(1000, 1150))


@pytest.fixture(scope="module")
def run(frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("patterns")
    frame.to_csv(folder / "log.csv", index=False)
    data = ["--data.path", str(folder / "log.csv"), "--data.time", "when", "--data.window", "32"]
    main([*FIT, *data, "--out", str(folder)])
    return folder


def table(text):
    return pd.read_csv(io.StringIO(text))


def test_a_saved_learner_gives_the_same_answers(x, command):
    learner = cdl.ConvDictionaryLearner(2, 32, random_state=0).fit([x[:2000], x[2000:]])
    learner.save("a.safetensors")
    cdl.save(learner, "b.safetensors")
    for model in map(cdl.load, ["a.safetensors", "b.safetensors"]):
        np.testing.assert_array_equal(model.atoms, learner.components_)
        np.testing.assert_array_equal(model.events(x), learner.events(x))
        np.testing.assert_array_equal(model.reconstruct(x), learner.reconstruct(x))
    assert model.evaluate(x)["explained_share"] > 0.98
    with pytest.raises(ValueError, match="use events or reconstruct"):
        model.encode(x)
    np.save("x.npy", x)
    events = table(command("predict", "a.safetensors", "x.npy"))
    np.testing.assert_array_equal(events["start"], learner.events(x)["start"])


def test_coding_adds_no_copy_of_the_atoms_to_a_pickle(x):
    learner = cdl.ConvDictionaryLearner(1, 32, random_state=0).fit(x)
    size = len(pickle.dumps(learner))
    learner.events(x)
    assert len(pickle.dumps(learner)) < size + learner.components_.nbytes


def test_events_have_the_times_of_the_file(run, frame, command):
    events = table(command("predict", run, run / "log.csv"))
    assert list(events) == ["start", "peak", "end", "atom", "amplitude"]
    assert events["peak"].tolist() == [str(TIMES[peak]) for peak in PEAKS if peak in frame.index]
    spans = pd.to_datetime(events["end"]) - pd.to_datetime(events["start"])
    assert (spans == pd.Timedelta(seconds=31)).sum() >= len(events) - 1

    largest = table(command("predict", run, run / "log.csv", "--top", 3))
    assert largest["amplitude"].tolist() == sorted(events["amplitude"], key=abs)[:-4:-1]


def test_the_command_and_the_estimator_learn_the_same(run, frame):
    learner = cdl.ConvDictionaryLearner(1, 32, random_state=0).fit(frame)
    model = cdl.load(run)
    np.testing.assert_allclose(model.atoms, learner.components_, atol=1e-6)
    starts = learner.events(frame)["start"]
    np.testing.assert_array_equal(model.events(frame[["flow", "when", "<b>"]])["start"], starts)
    # A start is a row's position, whether or not the rows have times.
    np.testing.assert_array_equal(learner.events(frame.drop(columns="when"))["start"], starts)


def test_no_event_jumps_a_gap_in_time(run, frame):
    row_steps = cdl.load(run).head.read_recording(frame).row_steps
    assert np.flatnonzero(np.diff(row_steps) > 32).tolist() == [999]


def test_the_report_has_the_atoms_and_their_counts(run):
    page = (run / "report.html").read_text("utf-8")
    assert page.count("<img") == 3 and "<tr><td>0<td>38<td>" in page
    assert "&lt;b&gt;" in page and "<th>Training steps<" in page
    assert cdl.load(run).summary["chosen"]["atom_length"] == 32


def test_a_sound_has_events_in_seconds(x, command):
    wavfile.write("taps.wav", 1000, (1e4 * x).astype(np.int16))
    command(*FIT, "--data.path", "taps.wav", "--out", "taps")
    np.testing.assert_allclose(table(command("predict", "taps", "taps.wav"))["peak"], PEAKS / 1000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data.time", "when", "--model.sparsity", 2], "does not use sparsity"),
        (["--data.time", "when", "--data.batch_size", 8], "does not use batch_size"),
        ([], "needs a recording"),
    ],
)
def test_unused_settings_are_refused(run, command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command(*FIT, "--data.path", run / "log.csv", "--out", "refused", *arguments)
    assert not Path("refused").exists()


@pytest.mark.parametrize(
    "arguments",
    ["predict --details", "predict --reasons", "predict --keep flow", "encode", "atoms", "test"],
)
def test_unused_options_and_commands_are_refused(run, command, arguments):
    name, *options = arguments.split()
    with pytest.raises(SystemExit, match="patterns"):
        command(name, run, run / "log.csv", *options)
