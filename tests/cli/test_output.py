"""The names and formats of what the commands write and print, and settings that conflict."""

import gc
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cdl_lightning as cdl
from cdl_lightning.base import shell
from cdl_lightning.cli.tables import write_answers

TABLE = pd.DataFrame(np.random.default_rng(0).standard_normal((60, 3)), columns=list("abc"))
LABELS = np.where(TABLE.a > 0, "up", "down")


def read_sheet(path):
    return pd.read_excel(path, engine="openpyxl")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("output") / "model.safetensors"
    cdl.DictionaryClassifier(0, contrast_steps=0).fit(TABLE, LABELS).save(path)
    return path


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_kept_columns_get_names_of_their_own_and_lose_nothing(command, model, suffix):
    kept = {"row": " seat 1 ", "label": "mine", "input_label": "too", "probability_up": "high"}
    TABLE.assign(**kept).to_csv("new.csv", index=False)
    command("predict", model, "new.csv", "--details", "--keep", ",".join(kept), f"--out=a.{suffix}")
    read = {"csv": pd.read_csv, "parquet": pd.read_parquet, "xlsx": read_sheet}[suffix]
    first = read(f"a.{suffix}").iloc[0]
    names = ["row", "input_row", "input_input_label", "input_label", "input_probability_up"]
    assert first.index[:6].tolist() == [*names, "label"]
    assert first[names].tolist() == [1, *kept.values()]


def test_scores_are_written_in_the_format_that_is_named(command, model):
    TABLE.assign(label=LABELS).to_csv("new.csv", index=False)
    command("test", model, "new.csv", "--out=s.xlsx")
    scores = read_sheet("s.xlsx").set_index("measure")
    assert scores.value["accuracy"] > 0.9
    assert scores.loc["recall", "class"].tolist() == ["down", "up"]
    with pytest.raises(SystemExit, match=r"s\.pdf: name the scores' file"):
        command("test", model, "new.csv", "--out=s.pdf")


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize(("n_rows", "limit"), [(3, 2000), (100, 9000), (3000, 20_000)])
def test_a_workbook_on_a_full_disk_leaves_nothing(monkeypatch, tmp_path, n_rows, limit):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    lines = [("a", "b"), *np.random.default_rng(0).random((n_rows, 2)).tolist()]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(OSError, match=r"a\.xlsx"):
            write_answers(Path("a.xlsx"), lines)
        gc.collect()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir()


def test_a_sheet_drops_no_columns():
    with pytest.raises(ValueError, match="16,384 columns"):
        write_answers(Path("a.xlsx"), [["a"] * 16_385])


@pytest.mark.parametrize(
    ("argument", "quoted"),
    [
        (r"C:\runs\wine", r"C:\runs\wine"),
        ("my runs\\", '"my runs\\\\"'),
        ("R&D", '"R&D"'),
        ('{"a": 1}', '"{""a"": 1}"'),
        ("a %PATH%", '"a "^%PATH^%'),
        ("", '""'),
    ],
)
def test_commands_for_windows_are_quoted_for_cmd(monkeypatch, argument, quoted):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert shell.join(["cdl", argument]) == f"cdl {quoted}"


@pytest.mark.parametrize("name", ["steps", "refine_iter", "contrast_steps", "temperature"])
def test_a_fixed_start_refuses_what_would_train_it(name):
    with pytest.raises(ValueError, match=f"fixed .* does not use {name}"):
        cdl.Recipe(fixed=True, **{name: 5})
    cdl.Recipe(fixed=True, steps=0)


def test_the_trainers_length_is_never_passed_over_in_silence(command, capsys):
    TABLE.assign(label=LABELS).to_csv("t.csv", index=False)
    arguments = ["fit", "--data.path=t.csv", "--data.label=label", "--trainer.max_epochs=1"]
    with pytest.raises(SystemExit, match=r"does not use --trainer\.max_epochs"):
        command(*arguments, "--model.fixed=true")
    with pytest.raises(SystemExit, match="with --out"):
        command(*arguments, "--trainer.default_root_dir=logs")
    assert "takes the place of steps=9" in command(*arguments, "--model.steps=9", "--out=run")
    (note,) = cdl.load("run").summary["notes"]
    assert "kernel ridge" in note and "max_epochs" in note


def test_n_atoms_must_agree_with_a_start():
    with pytest.raises(ValueError, match="n_atoms=5, but the start has 3"):
        cdl.Recipe(n_atoms=5, start=np.eye(3)).assemble(cdl.VectorDataModule(TABLE))


def test_pretraining_a_table_gives_a_warning():
    with pytest.warns(UserWarning, match="has no pretraining"):
        cdl.Recipe(steps=1).assemble(cdl.VectorDataModule(TABLE, LABELS))
