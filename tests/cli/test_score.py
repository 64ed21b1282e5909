"""``cdl test``, against scikit-learn's metrics."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import cdl_lightning as cdl


@pytest.fixture
def scores(command):
    def run(*arguments):
        printed = command("test", *arguments, "--out", "scores.json", "--overwrite")
        measures = json.loads(Path("scores.json").read_text())
        assert all(name in printed for name in measures)
        return measures

    return run


def frame(x, **columns):
    return pd.DataFrame(x).add_prefix("x").assign(**columns)


def test_a_classifier(command, scores, wine):
    x, y, new, truth = wine
    frame(x[:, :2], kind=y).to_csv("train.csv", index=False)
    command("fit", "--data.path=train.csv", "--data.label=kind", "--out=run")
    frame(new[:, :2], kind=truth * 1.0).iloc[:, ::-1].to_csv("new.csv", index=False)
    np.savez("new.npz", X=new[:, :2], y=truth)
    chances = cdl.load("run").predict_proba(new[:, :2])
    for measures in (scores("run", "new.csv"), scores("run", "new.npz")):
        assert measures["accuracy"] == metrics.accuracy_score(truth, chances.argmax(1)) < 1
        assert measures["log_loss"] == pytest.approx(metrics.log_loss(truth, chances))
        area = metrics.roc_auc_score(truth, chances, multi_class="ovr")
        assert measures["roc_auc"] == pytest.approx(area)
    frame(new[:, :2], kind=np.where(truth == 2, 7, truth)).to_csv("new.csv", index=False)
    assert scores("run", "new.csv")["rows_of_unknown_classes"] == (truth == 2).sum()
    frame(new[:, :2]).to_csv("new.csv", index=False)
    with pytest.raises(SystemExit, match=r"needs labels.*--data\.label"):
        scores("run", "new.csv")


@pytest.mark.parametrize("names", [(0, 1), (1, -1), ("Normal", "fraud"), (False, True)])
def test_a_detector(scores, wine, names):
    x, y, new, truth = wine
    detector = cdl.DictionaryDetector(random_state=0, n_atoms=20).fit(frame(x[y == 0]))
    detector.save("model.safetensors")
    frame(new, odd=np.where(truth == 0, *names)).to_csv("new.csv", index=False)
    measures = scores("model.safetensors", "new.csv", "--data.label=odd")
    area = metrics.roc_auc_score(truth > 0, -detector.score_samples(frame(new)))
    assert measures["roc_auc"] == pytest.approx(area) and area > 0.9
    assert measures["accuracy"] == ((detector.predict(frame(new)) < 0) == (truth > 0)).mean()


def test_a_recording_s_detector(scores):
    signal = np.sin(np.arange(1500) / 5) + 0.05 * np.random.default_rng(0).standard_normal(1500)
    log = pd.DataFrame({"t": np.arange(1500), "level": signal})
    cdl.SeriesDetector(time="t", random_state=0).fit(log).save("model.safetensors")
    odd = (log.t >= 700) & (log.t < 800)
    log.assign(level=signal + 3 * odd, label=odd * 1).to_csv("new.csv", index=False)
    assert scores("model.safetensors", "new.csv")["roc_auc"] > 0.95


def test_codes(scores, wine):
    x, _, new, truth = wine
    learner = cdl.DictionaryLearner(12, 4, "reconstruct", 0).fit(frame(x))
    learner.save("model.safetensors")
    frame(new, label=truth).to_csv("new.csv", index=False)
    measures = scores("model.safetensors", "new.csv")
    z = learner.transform(frame(new))
    error = np.linalg.norm(new - z @ learner.components_) / np.linalg.norm(new)
    assert measures["reconstruction_error"] == pytest.approx(error, rel=1e-4)
    nearest = cross_val_score(KNeighborsClassifier(1, metric="cosine"), z, truth, cv=LeaveOneOut())
    assert measures["accuracy"] == pytest.approx(nearest.mean(), abs=0.04)


@pytest.mark.parametrize("task", ["classify", "cluster", "detect", "reconstruct"])
def test_rows_without_labels_are_counted(command, scores, task):
    y = np.arange(60) % 2
    x = np.random.default_rng(0).standard_normal((60, 4)) + 4 * y[:, None]
    frame(x, label=y).to_csv("train.csv", index=False)
    role = "--data.label=label" if task == "classify" else "--data.ignore=label"
    command("fit", "--data.path=train.csv", role, f"--task={task}", "--out=run")
    model = cdl.load("run")
    assert "rows_without_labels" not in model.evaluate(x, y)
    labels = [None] * 7 + y[7:].tolist()
    assert model.evaluate(x, labels)["rows_without_labels"] == 7
    frame(x, label=labels).to_csv("new.csv", index=False)
    assert scores("run", "new.csv")["rows_without_labels"] == 7
