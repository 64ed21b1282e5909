"""Labelled signals as long tables, frames, folders and manifests, with their groups."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import soundfile
from PIL import Image

import cdl_lightning as cdl
from cdl_lightning.jobs.sequences.reading import from_memory
from cdl_lightning.reading import Layout

LONG = {"id": "id", "time": "time", "label": "label"}


def samples(n, seed=0):
    """Frames of unequal lengths. The label is the channel in which there is a wave."""
    rng = np.random.default_rng(seed)
    frames = []
    for number in range(n):
        values = 0.1 * rng.standard_normal((30 + number % 5, 2))
        values[:, number % 2] += np.sin(np.arange(len(values)) + rng.uniform(0, 6))
        frames.append(pd.DataFrame(values.round(4), columns=["a", "b"]))
    return frames, ["ab"[number % 2] for number in range(n)]


def long_frame(n=24, seed=0, shuffle=True):
    parts = [
        frame.assign(id=f"s{number}", time=frame.index / 10, label=label, person=number // 4)
        for number, (frame, label) in enumerate(zip(*samples(n, seed), strict=True))
    ]
    table = pd.concat(parts, ignore_index=True)
    return table.sample(frac=1, random_state=seed) if shuffle else table


def sequences_of(dataset):
    return dict(zip(dataset.ids, dataset.rows.source.sequences, strict=True))


def read(*arguments, **options):
    return cdl.VectorDataModule(*arguments, **options).dataset


def n_groups(dataset):
    return len(np.unique(dataset.rows.all_groups))


pytestmark = pytest.mark.filterwarnings("ignore:These columns are left out")


@pytest.fixture(scope="module")
def classifier():
    return cdl.SequenceClassifier(0, id="id", time="time").fit(long_frame(), "label", "person")


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl", "pandas", "polars", "index", "dates"])
def test_a_long_table_gives_each_id_its_rows_in_the_order_of_time(form):
    table = long_frame()
    table.to_csv("t.csv", index=False, sep=";", decimal=",")
    table.to_parquet("t.parquet")
    table.to_json("t.jsonl", orient="records", lines=True)
    in_memory = {
        "pandas": table,
        "polars": pl.from_pandas(table),
        "index": table.set_index(["id", "time"]),
        "dates": table.assign(time=pd.Timestamp("2024-01-01") + pd.to_timedelta(table.time, "s")),
    }
    dataset = read(in_memory.get(form, f"t.{form}"), group="person", **LONG)
    assert list(dataset.ids) == list(table.id.unique()) and n_groups(dataset) == 6
    labels = dict(zip(dataset.ids, dataset.labels(dataset.rows), strict=True))
    for number, (frame, label) in enumerate(zip(*samples(24), strict=True)):
        np.testing.assert_allclose(sequences_of(dataset)[f"s{number}"], frame, atol=1e-6)
        assert labels[f"s{number}"] == label


def test_the_commands_need_no_options_after_training_on_a_long_table(command):
    long_frame().to_csv("train.csv", index=False)
    new = long_frame(6, seed=1)
    new[["label", "b", "time", "person", "a", "id"]].to_csv("new.csv", index=False)
    options = [f"--data.{name}={name}" for name in LONG]
    printed = command("fit", "--data.path=train.csv", *options, "--data.group=person", "--out=run")
    assert "24 sequences" in printed and "groups" in json.dumps(cdl.load("run").summary)

    command("predict", "run", "new.csv", "--keep=person", "--out=answers.csv")
    answers = pd.read_csv("answers.csv")[["id", "person", "label"]]
    assert answers.values.tolist() == new[list(answers)].drop_duplicates().values.tolist()
    command("test", "run", "new.csv", "--out=scores.json")
    assert json.loads(Path("scores.json").read_text())["accuracy"] == 1

    new.rename(columns={"id": "trial", "time": "tick"}).to_csv("renamed.csv", index=False)
    renamed = command("predict", "run", "renamed.csv", "--id=trial", "--time=tick")
    assert renamed.splitlines()[1:] == command("predict", "run", "new.csv").splitlines()[1:]


def test_channels_are_matched_by_name_also_after_saving(classifier):
    frames, labels = samples(6, seed=1)
    swapped = [frame[["b", "a"]] for frame in frames]
    classifier.save("model.safetensors")
    for model in (classifier, cdl.load("model.safetensors")):
        assert model.predict(swapped).tolist() == labels
        assert model.predict([frame.to_numpy() for frame in frames]).tolist() == labels
        with pytest.raises(ValueError, match=r"x\[0\] has no column 'b'"):
            model.predict([frames[0].rename(columns={"b": "c"})])
    of_frames = cdl.SequenceClassifier(0).fit(*samples(12))
    assert of_frames.predict(swapped).tolist() == labels


def test_the_trainer_matches_channels_by_name(trainer):
    data = cdl.VectorDataModule(*samples(12), sequences=True)
    run = cdl.Recipe(n_atoms=4).assemble(data)
    trainer(*run.stages, **{"max_epochs": None} | run.trainer_settings()).fit(run.module, data)
    frames, labels = samples(6, seed=1)
    new = cdl.VectorDataModule([frame[["b", "a"]] for frame in frames], labels, sequences=True)
    assert trainer().test(run.module, new, verbose=False)[0]["test_accuracy"] == 1


def test_labels_come_for_each_row_or_by_id_and_answers_have_ids(classifier):
    new = long_frame(6, seed=1)
    by_id = new.groupby("id").label.first()
    for y in ("label", new.label, new.label.tolist(), by_id, by_id.to_dict()):
        assert classifier.score(new, y) == 1
    assert classifier.model_.evaluate(new, by_id)["accuracy"] == 1
    assert classifier.score(new.sort_values("id"), by_id.tolist()) == 1
    with pytest.raises(ValueError, match="unclear which id"):
        classifier.score(new, by_id.tolist())
    for frame in (new, new.set_index(["id", "time"]).rename_axis([None, None])):
        answers = classifier.answers(frame)
        assert dict(zip(answers["id"], answers["label"], strict=True)) == by_id.to_dict()


def test_the_clusterer_takes_a_long_frame():
    table = long_frame(12)
    clusterer = cdl.DictionaryClusterer(2, 0, id="id", time="time").fit(table)
    assert clusterer.ids_ == list(table.id.unique())
    assert clusterer.predict(table[["time", "b", "a", "id"]]).tolist() == list(clusterer.labels_)


def test_labels_and_counters_are_no_channels_and_absent_steps_are_gaps():
    table = long_frame(4, shuffle=False).drop(index=[3, 4])
    table.loc[6, ["a", "b"]] = np.nan
    table = table.assign(copy=table.label.eq("a") * 1, line=range(len(table)))
    table.drop(columns="person").to_csv("t.csv", index=False)
    with pytest.warns(UserWarning, match="'copy' .it never changes.*'line' .a row counter"):
        first = sequences_of(read("t.csv", **LONG))["s0"]
    assert first.shape == (30, 2) and np.flatnonzero(np.isnan(first[:, 0])).tolist() == [3, 4, 6]


def test_a_long_table_is_never_misread():
    table = long_frame()
    numbered = table.assign(id=table.id.str[1:].astype(int))
    varying = table.assign(label=table.label.mask((table.id == "s3") & (table.time > 1), "c"))
    renamed = numbered.rename(columns={"id": "trial", "time": "tick"})
    for frame, options, message in (
        (table, {"sequences": True}, "a row for each time step"),
        (renamed, {"sequences": True}, "a row for each time step"),
        (renamed, {"sequences": True, "id": "trial"}, "not together"),
        (varying, LONG, "'s3' has more than one label"),
        (varying.replace({"label": {"c": "None"}}), LONG, "'s3' has more than one label"),
        (pd.concat([table, table[:1]]), LONG, "several rows with one 'time'"),
        (table.assign(id=table.id.mask(table.index == 5)), LONG, "has no id"),
        (table, {**LONG, "group": "a"}, "more than one group"),
        (table, {**LONG, "window": 5}, "window.*does not apply"),
        (table, {"time": "time"}, "both --data.id and --data.time"),
    ):
        frame.to_csv("t.csv", index=False)
        with pytest.raises(ValueError, match=message):
            read("t.csv", **{"label": "label"} | options)
    with pytest.raises(ValueError, match="a row for each time step"):
        cdl.SequenceClassifier().fit(renamed[["a", "b", "tick", "trial"]], table.label)
    table.to_csv("t.csv", index=False)
    with pytest.warns(UserWarning, match="Each row is judged alone"):
        assert read("t.csv", label="label").kind == "rows"


def write_sounds(pattern):
    """Two classes of three speakers, each class in other formats. Returns their manifest."""
    rng = np.random.default_rng(0)
    lines = []
    for label, suffixes in (("no", ["wav", "aiff"]), ("yes", ["flac", "ogg"])):
        for speaker in ("ann", "bob", "cy"):
            for suffix in suffixes:
                file = pattern.format(label=label, speaker=speaker) + f".{suffix}"
                Path("sounds", file).parent.mkdir(parents=True, exist_ok=True)
                soundfile.write(Path("sounds", file), rng.uniform(-0.5, 0.5, 1600), 8000)
                lines.append((file, label, speaker))
    return pd.DataFrame(lines, columns=["file", "word", "speaker"])


@pytest.mark.parametrize(
    ("pattern", "path", "options"),
    [
        ("{label}/{speaker}/1", "sounds", {"group": "subfolder"}),
        ("{speaker}/{label}/1", "sounds", {"group": "folder"}),
        ("{label}/{speaker}", "sounds", {"group": "speaker"}),
        ("{label}_{speaker}", "sounds", {"group": "speaker", "label": "word"}),
        ("{label}/{speaker}", "sounds", {"group": "elsewhere.csv"}),
        ("{label}_{speaker}", "sounds/list.csv", {"group": "speaker", "label": "word"}),
    ],
)
@pytest.mark.filterwarnings("ignore:1 file")
def test_sounds_of_any_format_have_groups_from_folders_or_a_manifest(pattern, path, options):
    manifest = write_sounds(pattern)
    manifest.to_csv("sounds/list.csv", index=False)
    manifest.rename(columns={"speaker": "group"}).to_csv("elsewhere.csv", index=False)
    dataset = read(path, **options)
    expected = manifest.set_index("file").loc[list(dataset.ids)]
    assert len(expected) == 12 and dataset.labels(dataset.rows).tolist() == expected.word.tolist()
    pairs = set(zip(dataset.rows.all_groups, expected.speaker, strict=True))
    assert len(pairs) == n_groups(dataset) == 3


def test_nothing_in_a_folder_is_dropped_or_ignored_silently():
    manifest = write_sounds("{label}/{speaker}")
    Path("sounds/maybe").mkdir()
    Path("sounds/maybe/1.m4a").touch()
    Path("sounds/yes").rename("elsewhere")
    Path("sounds/yes").symlink_to(Path("elsewhere").resolve())
    with pytest.warns(UserWarning, match="maybe"):
        dataset = read("sounds")
    assert len(dataset.rows) == 12
    assert "'maybe/1.m4a'" in dataset.notes[0] and "'maybe'" in dataset.notes[1]

    manifest[1:].to_csv("sounds/short.csv", index=False)
    manifest.replace("no/ann.wav", "gone.wav").to_csv("sounds/wrong.csv", index=False)
    for path, options, message in (
        ("sounds", {"group": "patient"}, "'patient' gives no groups"),
        ("sounds", {"group": "subfolder"}, "is in no subfolder"),
        ("sounds", {"label": "kind"}, "label.*does not apply"),
        ("sounds", {"group": "speaker"}, "does not list no.ann.wav"),
        ("sounds/wrong.csv", {"label": "word", "group": "speaker"}, "not in sounds: 'gone.wav'"),
        ("sounds/no/ann.wav", {"group": "speaker"}, "group.*does not apply"),
    ):
        with pytest.raises(ValueError, match=message):
            read(path, **options)


def test_a_folder_with_a_table_for_each_sample(command):
    for number, (frame, label) in enumerate(zip(*samples(12), strict=True)):
        Path("tables", label).mkdir(parents=True, exist_ok=True)
        table = frame.assign(time=frame.index, person=f"p{number // 4}")
        table = table.iloc[::-1, ::-1] if number > 5 else table
        table.to_csv(f"tables/{label}/{number}.csv", index=False)
    printed = command("fit", "--data.path=tables", "--data.group=person", "--out=run")
    assert "12 sequences" in printed and "'time' is taken as the times" in printed
    command("test", "run", "tables", "--out=scores.json")
    assert json.loads(Path("scores.json").read_text())["accuracy"] == 1
    assert "7.csv,b" in command("predict", "run", "tables/b/7.csv")

    long_frame(4).to_csv("long.csv", index=False)
    assert "s3,b" in command("predict", "run", "long.csv", "--id=id")
    with pytest.raises((ValueError, SystemExit), match="several sequences"):
        command("predict", "run", "long.csv")


@pytest.mark.parametrize("suffix", ["parquet", "npy", "txt"])
def test_a_sample_may_be_a_file_of_another_format(suffix):
    frames, labels = samples(4)
    for number, (frame, label) in enumerate(zip(frames, labels, strict=True)):
        file = Path("d", label, f"{number}.{suffix}")
        file.parent.mkdir(parents=True, exist_ok=True)
        if suffix == "parquet":
            frame.to_parquet(file)
        else:
            {"npy": np.save, "txt": np.savetxt}[suffix](file, frame.to_numpy())
    if suffix == "parquet":
        with pytest.warns(UserWarning, match="read as one table"):
            read("d")
    dataset = read("d", sequences=suffix == "parquet" or None)
    np.testing.assert_allclose(sequences_of(dataset)[f"b/3.{suffix}"], frames[3], atol=1e-6)
    assert dataset.labels(dataset.rows).tolist() == ["a", "a", "b", "b"]


def test_groups_of_arrays_and_of_images():
    x = np.random.default_rng(0).normal(size=(12, 20, 2))
    np.savez("d.npz", X=x, y=np.arange(12) % 2, patient=np.arange(12) // 4, short=[1, 2])
    for sequences in (None, True):
        assert n_groups(read("d.npz", group="patient", sequences=sequences)) == 3
        for key, message in (("short", "not a group for each"), ("site", "no array 'site'")):
            with pytest.raises(ValueError, match=message):
                read("d.npz", group=key, sequences=sequences)
    for number, sample in enumerate(x):
        file = Path("images", "ab"[number % 2], f"p{number // 4}", f"{number}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((sample > 0).astype(np.uint8)).save(file)
    assert n_groups(read("images", group="subfolder")) == 3


def test_the_format_or_the_user_states_the_axes():
    x = np.random.default_rng(0).normal(size=(8, 3, 13))
    lines = [":".join(",".join(map(str, channel)) for channel in sample.T) for sample in x]
    Path("d.ts").write_text("@classLabel false\n@data\n" + "\n".join(lines))
    assert read("d.ts").schema.shape == (3, 13)
    with pytest.raises(ValueError, match=r"seem swapped.*channels_first"):
        read(x, sequences=True)
    assert read(x, channels_first=False).schema.shape == (3, 13)
    schema = read(x, channels_first=True).schema
    new = from_memory(x[:, :, :9], Layout(schema=schema))
    np.testing.assert_array_equal(new.rows.sequences[0], x[0, :, :9].T)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_sequences_of_one_step_are_read_without_a_warning():
    x = np.random.default_rng(0).normal(size=(8, 1, 3))
    assert read(x, sequences=True).schema.shape == (1, 3)


@pytest.mark.parametrize("suffix", ["flac", "ogg"])
def test_one_sound_of_any_format_is_a_recording(suffix):
    noise = np.random.default_rng(0).normal(0, 0.01, 2000)
    soundfile.write(f"hum.{suffix}", 0.5 * np.sin(np.arange(2000) / 4) + noise, 8000)
    assert read(f"hum.{suffix}").kind == "recording"
