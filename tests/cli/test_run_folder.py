"""Where `cdl fit` writes, and what it may replace."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import cdl_lightning as cdl
from cdl_lightning.cli.run_folder import RunFolder


@pytest.fixture
def fit(command):
    np.save("rows.npy", np.random.default_rng(0).standard_normal((40, 5)))
    usual = ["--data.path=rows.npy", "--task=reconstruct", "--trainer.logger=false"]
    return lambda n_atoms, *options: command("fit", *usual, f"--model.n_atoms={n_atoms}", *options)


def test_overwrite_replaces_a_run_but_is_not_saved_in_its_config(command, fit, capsys):
    fit(6, "--out=run")
    fit(7, "--out=run", "--overwrite")
    assert len(cdl.load("run").atoms) == 7
    assert "n_atoms: 7" in Path("run/config.yaml").read_text(encoding="utf-8")
    with pytest.raises(SystemExit) as refusal:
        command("fit", "--config=run/config.yaml", "--out=run", "--model.n_atoms=8")
    assert "--overwrite" in f"{refusal.value} {capsys.readouterr().err}"
    assert len(cdl.load("run").atoms) == 7


def test_without_out_each_run_gets_a_new_folder(fit):
    fit(6)
    fit(7)
    models = [cdl.load(folder) for folder in Path("runs").iterdir()]
    assert sorted(len(model.atoms) for model in models) == [6, 7]
    assert {model.task for model in models} == {"reconstruct"}


def test_after_any_rename_the_folder_holds_the_old_run_or_the_new_one(monkeypatch):
    """A copy of the folder after each rename is what a SIGKILL would leave."""
    runs = {
        "run": dict.fromkeys(["config.yaml", "last.ckpt", "model.safetensors"], "old"),
        "run/unfinished-run": dict.fromkeys(
            ["config.yaml", "report.html", "model.safetensors"], "new"
        ),
    }
    for folder, files in runs.items():
        Path(folder).mkdir()
        for name, text in files.items():
            Path(folder, name).write_text(text)
    Path("run/model.safetensors").chmod(0o600)
    states = []
    replace = Path.replace

    def replace_and_copy(*paths):
        replace(*paths)
        states.append(shutil.copytree("run", Path(f"state{len(states)}"), symlinks=True))

    def visible_files(folder):
        return {path.name: path.read_text() for path in folder.glob("[!.]*") if path.is_file()}

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_copy)
        RunFolder(Path("run"), Path("run/unfinished-run")).publish()
    assert visible_files(Path("run")) == runs["run/unfinished-run"] and len(os.listdir("run")) == 3
    assert Path("run/model.safetensors").lstat().st_mode & 0o777 == 0o600
    for state in states:
        before = visible_files(state)
        assert before in runs.values()
        RunFolder.open(state, None, overwrite=True)
        assert visible_files(state) == before and not any(
            p.is_symlink() for p in state.glob("[!.]*")
        )
