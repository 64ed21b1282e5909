"""Where `cdl fit` writes, and what it may replace."""

from pathlib import Path

import numpy as np
import pytest

import cdl_lightning as cdl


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
