"""The job that docs/architecture.md adds works with nothing but its folder and its entry."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cdl_lightning as cdl
from cdl_lightning import catalog, jobs

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


@pytest.fixture
def documented_job(tmp_path, monkeypatch):
    head, job, entry = re.findall(r"```py\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    folder = tmp_path / "more_jobs" / "distance"
    folder.mkdir(parents=True)
    for name, source in {"__init__": "", "head": head, "job": job}.items():
        (folder / f"{name}.py").write_text(source)
    monkeypatch.setattr(jobs, "__path__", [*jobs.__path__, str(folder.parent)])
    monkeypatch.setattr(catalog, "JOBS", (*catalog.JOBS, eval(entry, vars(catalog))))
    yield
    for name in [name for name in sys.modules if name.startswith("cdl_lightning.jobs.distance")]:
        del sys.modules[name]


def test_it_is_fitted_saved_applied_and_scored(documented_job, command):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=list("abc"))
    rows.to_csv("train.csv", index=False)
    printed = command("fit", "--data.path=train.csv", "--task=distance", "--out=run")
    assert "the distance from the median row" in printed
    assert "Distances above" in Path("run/report.html").read_text("utf-8")
    assert (cdl.load("run").predict(rows) == -1).sum() == 10

    Path("new.csv").write_text("a,b,c,label\n0,0,0,0\n0,9,,1\n")
    command("predict", "run", "new.csv", "--out=answers.csv")
    assert pd.read_csv("answers.csv").label.tolist() == ["normal", "anomaly"]
    command("test", "run", "new.csv", "--out=scores.json")
    assert json.loads(Path("scores.json").read_text())["accuracy"] == 1

    model = cdl.load("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(catalog, "JOBS", catalog.JOBS[:-1])
        for use in (lambda: cdl.load("run"), lambda: cdl.save(model, "copy.safetensors")):
            with pytest.raises(ValueError, match="lists the head 'Distance'"):
                use()

    with pytest.raises(ValueError, match="'distance' does not use n_atoms"):
        cdl.Recipe("distance", n_atoms=4).assemble(cdl.VectorDataModule(rows))
