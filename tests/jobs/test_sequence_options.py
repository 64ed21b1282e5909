"""Sequences at other rates, and the options and notes of the commands that read sequences."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

import cdl_lightning as cdl
from cdl_lightning import reading
from cdl_lightning.cli.main import main
from cdl_lightning.jobs.recordings.reading import read_recording
from cdl_lightning.jobs.sequences import sounds
from cdl_lightning.jobs.sequences.reading import read_dataset
from cdl_lightning.reading import Layout
from cdl_lightning.report.summary import describe_data

LONG = {"id": "id", "time": "time", "label": "label"}
X = np.random.default_rng(0).standard_normal((12, 30, 3))
Y = np.arange(12) % 2


def long_table(step=1.0, seed=0):
    """Two classes, of which one has twice the other's frequency."""
    rng = np.random.default_rng(seed)
    t = np.arange(0, 60, step)
    parts = []
    for number in range(16):
        wave = np.sin(0.3 * (1 + number % 2) * t + rng.uniform(0, 6))
        columns = {"id": number, "time": t / 50, "label": "ab"[number % 2], "age": 20 + 3 * number}
        parts.append(pd.DataFrame(columns | {"x": wave + 0.1 * rng.standard_normal(len(t))}))
    return pd.concat(parts, ignore_index=True)


def read(source, **options):
    return read_dataset(source, None, Layout(**options), seed=0)


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    path = tmp_path_factory.mktemp("timed") / "model.safetensors"
    classifier = cdl.SequenceClassifier(id="id", time="time", random_state=0)
    classifier.fit(long_table(), "label").save(path)
    return path


@pytest.fixture(scope="module")
def unnamed(tmp_path_factory):
    path = tmp_path_factory.mktemp("unnamed") / "model.safetensors"
    cdl.SequenceClassifier(random_state=0).fit(X, Y).save(path)
    return path


@pytest.mark.parametrize("step", [0.5, 2])
def test_another_rate_is_resampled(timed, step):
    with pytest.warns(UserWarning, match=r"16 sequence\(s\) with another time step"):
        assert cdl.load(timed).predict(long_table(step, seed=1)).tolist() == ["a", "b"] * 8


def test_times_in_another_unit_are_refused(timed):
    with pytest.raises(
        ValueError, match=r"id '0', has a time step of 20, and the model's is 0\.02"
    ):
        cdl.load(timed).predict(long_table().eval("time = 1000 * time"))


def test_times_that_only_count_the_steps_state_no_rate(timed):
    table = long_table().assign(time=np.tile(np.arange(60), 16))
    with pytest.warns(UserWarning, match="taken for a counter's"):
        assert cdl.load(timed).predict(table).tolist() == ["a", "b"] * 8


def test_training_resamples_a_few_odd_sequences_but_not_a_mixture():
    usual, fast = long_table(), long_table(step=0.5)
    schema = read(pd.concat([usual[usual.id > 0], fast[fast.id == 0]]), **LONG).schema
    assert (schema.shape, schema.time_step) == ((60, 1), pytest.approx(0.02))
    mixed = read(pd.concat([usual[usual.id > 7], fast[fast.id <= 7]]), **LONG)
    assert mixed.schema.time_step is None
    assert "None is usual" in mixed.notes[-1]


def test_a_model_without_names_reads_frames_of_its_width_by_position(unnamed):
    model = cdl.load(unnamed)
    frames = [pd.DataFrame(x, columns=["time", "a", "b"]) for x in X]
    np.testing.assert_array_equal(model.predict_proba(frames), model.predict_proba(X))


def test_the_columns_that_are_left_out_are_described():
    text = describe_data(read(long_table(), **LONG))
    assert "Left out     age (it never changes in a sequence). To keep" in text


def test_samples_with_no_group_get_a_note():
    table = long_table()
    table["patient"] = (table.id // 2).where(table.id > 2)
    assert "3 sample(s) have no group" in read(table, **LONG, group="patient").notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kinds": {"age": "category"}}, "'age' a category"), ({"sequences": False}, "leave out")],
)
def test_options_that_a_long_table_cannot_follow_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        read(long_table(), **LONG, **options)


def test_an_infinite_value_is_named_by_its_step_and_channel():
    x = X.copy()
    x[3, 7, 1] = np.inf
    with pytest.raises(ValueError, match="sequence 3, step 7, channel 1 is inf"):
        read(x, sequences=True)


def test_an_array_has_no_ids(unnamed, capsys):
    np.savez("new.npz", X=X)
    with pytest.raises(SystemExit) as stop:
        main(["predict", str(unnamed), "new.npz", "--id", "foo"])
    assert "the option id" in f"{stop.value} {capsys.readouterr().err}"


def test_a_score_is_of_the_test_array_and_says_what_it_leaves_out(unnamed, capsys):
    np.savez("both.npz", X_train=X, y_train=Y, X_test=X[:5], y_test=[0, 1, 0, np.nan, np.nan])
    main(["test", str(unnamed), "both.npz"])
    printed = capsys.readouterr()
    assert printed.out.split()[:2] == ["rows", "3"]
    assert "Read 'X_test'" in printed.err
    assert printed.out.split()[-2:] == ["rows_without_labels", "2"]
    assert "no label" not in printed.err


def test_keep_copies_from_a_manifest_and_from_each_sample_s_table(timed, command):
    Path("tables").mkdir()
    for number in (0, 1):
        long_table().query(f"id == {number}").to_csv(f"tables/{number}.csv", index=False)
    Path("list.csv").write_text("file,speaker\ntables/0.csv,ann\ntables/1.csv,bo\n")
    assert "tables/1.csv,bo,b," in command("predict", timed, "list.csv", "--keep", "speaker")
    assert "1.csv,23,b," in command("predict", timed, "tables", "--keep", "age")
    with pytest.raises(ValueError, match=r"the tables in list\.csv"):
        read("list.csv", sequences=True, key="x")


def test_a_sound_model_stores_its_form(monkeypatch, command):
    for number, x in enumerate(np.random.default_rng(0).uniform(-0.5, 0.5, (8, 1600))):
        Path("sounds", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        soundfile.write(f"sounds/{'ab'[number % 2]}/{number}.wav", x, 8000)
    form = sounds.SoundForm(n_bands=16, frame_seconds=0.03, emphasis=1.0, trims=False)
    with monkeypatch.context() as patch:
        patch.setattr(sounds, "_FORM", form)
        command("fit", "--data.path", "sounds", "--out", "run")
    assert cdl.load("run").head.hearing == (4000, form)


def test_channels_in_opposite_phases_are_heard():
    tone = 0.5 * np.sin(np.arange(1600) / 3)
    soundfile.write("mono.wav", tone, 8000, "FLOAT")
    soundfile.write("stereo.wav", np.column_stack([tone, -tone]), 8000, "FLOAT")
    mono, stereo = sounds.read_sounds([Path("mono.wav"), Path("stereo.wav")]).spectrograms
    np.testing.assert_allclose(stereo, mono, atol=1e-2)


def test_the_advice_on_a_bad_cell_names_only_options_that_apply():
    table = long_table().drop(columns="label").assign(z=lambda rows: np.sqrt(range(len(rows))))
    table.to_csv("good.csv", index=False)
    table.astype({"z": object}).replace({"z": {2.0: "oops"}}).to_csv("bad.csv", index=False)
    with pytest.raises(ValueError, match=r"--data\.ignore, or as a category in --data\.kinds$"):
        reading.read("bad.csv")
    for layout in (Layout(id="id", time="time"), Layout(sequences=True)):
        with pytest.raises(ValueError, match=r"'oops' is not a number.*--data\.ignore$"):
            read_dataset("bad.csv", None, layout, seed=0)
    with pytest.raises(ValueError, match=r"'oops' is not a number.*--data\.ignore$"):
        read_recording("bad.csv", Layout())
    with pytest.raises(ValueError, match=r"'oops' is not a number; correct or empty the cell$"):
        reading.read("bad.csv", Layout(schema=reading.read("good.csv").schema))
