import io
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import soundfile

import cdl_lightning as cdl
from cdl_lightning.cli.main import main


def log():
    steps, rng = np.arange(3000), np.random.default_rng(0)
    flow, heat = (np.sin(steps / k) + 0.05 * rng.standard_normal(3000) for k in (5, 8))
    heat[2000:2060] *= 2.5
    times = pd.date_range("2026-01-02 23:50", periods=3000, freq="500ms")
    return pd.DataFrame({"when": times, "flow": flow, "=<b>heat": heat, "mode": "on"})


def table(text):
    return pd.read_csv(io.StringIO(text), keep_default_na=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    log().to_csv(folder / "log.csv", index=False)
    path, out = str(folder / "log.csv"), str(folder / "run")
    main(["fit", "--task", "detect", "--data.path", path, "--data.time", "When", "--out", out])
    return folder / "run"


def test_intervals_and_steps_are_in_the_file_s_own_time(run, command):
    found = table(command("predict", run, run.parent / "log.csv"))
    steps = table(command("predict", run, run.parent / "log.csv", "--details"))
    assert list(found) == ["start", "end", "score", "channel", "change", "peak"]
    assert found.channel.tolist() == ["'=<b>heat"]
    assert "2026-01-03 00:06:15" < found.start[0] < found.end[0] < "2026-01-03 00:07:35"
    assert steps.when.tolist() == pd.read_csv(run.parent / "log.csv").when.tolist()
    assert steps.score.max() == found.score[0] and steps.label[2030] == "anomaly"
    page = (run / "report.html").read_text()
    assert found.start[0] in page and "<b>heat" not in page
    assert all(f'alt="The {s}' in page for s in ("recording", "worst stretches"))
    assert "<th>Training windows<" in page and "training steps;" in page and "Held out" not in page


@pytest.mark.parametrize("form", ["parquet", "german", "american", "newest first", "summer time"])
def test_other_ways_to_save_it_give_the_same_scores(run, command, form):
    frame, path = log(), "new.parquet" if form == "parquet" else "new.csv"
    if form == "parquet":
        frame.to_parquet(path)
    elif form == "german":
        frame.to_csv(path, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S,%f", index=False)
    elif form == "american":
        frame.to_csv(path, date_format="%m/%d/%Y %I:%M:%S.%f %p", index=False)
    elif form == "newest first":
        frame[::-1].to_csv(path, index=False)
    else:
        moved = frame.when - frame.when[1000] + pd.Timestamp("2026-10-25 01:00", tz="UTC")
        frame.assign(when=moved.dt.tz_convert("Europe/Berlin")).to_csv(path, index=False)
    scores = table(command("predict", run, path, "--details")).score.to_numpy()
    plain = table(command("predict", run, run.parent / "log.csv", "--details")).score
    np.testing.assert_allclose(scores[::-1] if form == "newest first" else scores, plain)


def test_sound_and_plain_arrays_need_no_option(command):
    x = log()["=<b>heat"].to_numpy() / 4
    soundfile.write("hum.wav", x, 1000)
    np.save("hum.npy", x)
    assert "windows of 50 steps" in command("fit", "--data.path", "hum.wav", "--out", "run")
    seconds, steps = (table(command("predict", "run", f"hum.{kind}")) for kind in ("wav", "npy"))
    assert len(steps) == 1 and 1950 < steps.start[0] < 2020
    assert seconds.start[0] == pytest.approx(steps.start[0] / 1000, abs=0.003)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--task", "features"], "the task must be 'detect'"),
        (["--model.n_atoms", "9"], "does not use n_atoms"),
        (["--data.label", "mode"], "takes no labels"),
    ],
)
def test_options_that_a_recording_does_not_use_are_refused(run, command, options, message):
    with pytest.raises(SystemExit, match=message):
        command("fit", "--data.path", run.parent / "log.csv", "--data.time", "when", *options)
    assert not Path("runs").exists()


def test_a_state_continues_the_recording_and_a_killed_run_loses_no_alarm(run, command, monkeypatch):
    later = log().assign(when=lambda frame: frame.when + pd.Timedelta("1500s"))
    later[:1900].to_csv("a.csv", index=False)
    later[1800:].to_csv("b.csv", index=False)
    first = table(command("predict", run, "a.csv", "--state=w.safetensors"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="full"):
        patch.setattr("safetensors.torch.save_file", Mock(side_effect=OSError("full")))
        command("predict", run, "b.csv", "--state=w.safetensors")
    second = table(command("predict", run, "b.csv", "--state=w.safetensors"))
    assert list(second) == ["start", "end", "score", "channel", "change"]
    assert second.channel.tolist() == ["'=<b>heat"]
    assert (first.start <= str(later.when[5])).all()  # Both channels jump at the seam.
    assert str(later.when[1980]) < second.start[0] <= second.end[0] < str(later.when[2030])
    assert table(command("predict", run, "b.csv", "--state=w.safetensors")).empty
    with pytest.raises(SystemExit, match="not the state of a watcher"):
        command("predict", run, "b.csv", "--state", run / "model.safetensors")


def test_the_command_and_python_agree(run):
    by_python = cdl.SeriesDetector(random_state=0).fit(log()).score_samples(log())
    np.testing.assert_allclose(cdl.load(run).anomaly_score(log()), -by_python, atol=1e-3)


def test_accepting_a_lasting_change(run, command):
    later = log().assign(when=lambda frame: frame.when + pd.Timedelta("1500s"))
    later["flow"] += 20
    later[:100].to_csv("a.csv", index=False)
    later[100:200].to_csv("b.csv", index=False)
    with pytest.raises(SystemExit, match="no such state"):
        command("accept", run, "--state=w")
    assert "flow" in table(command("predict", run, "a.csv", "--state=w")).channel.tolist()
    assert "'flow' did from 2026-01-03 00:15" in command(
        "accept", run, "--state=w", "--channel=flow"
    )
    command("predict", run, "b.csv", "--state=w")
    assert "flow" not in [alarm.channel for alarm in cdl.load(run).watch("w").ongoing]
