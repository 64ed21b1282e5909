"""The reported score holds on new rows, and weights and labels mean what they say."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_sample_weight

import cdl_lightning as cdl
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split, folds, kind_of_split


def fit(x, y, **given):
    return cdl.DictionaryClassifier(0).fit(x, y, **given)


def patients(seed=0):
    """Ten similar rows for each, and a label that has nothing to do with them."""
    rng, who = np.random.default_rng(seed), np.arange(60).repeat(10)
    x = rng.standard_normal((60, 6))[who] + 0.1 * rng.standard_normal((600, 6))
    order = rng.permutation(600)
    return x[order], rng.integers(2, size=60)[who][order], who[order]


def test_a_group_stays_on_one_side_of_every_split():
    x, y, who = patients()
    score = fit(x, y, groups=who).summary_["held_out"]
    assert score["split"] == "groups" and score["interval"][0] < 0.55 and score["value"] < 0.85
    data = cdl.VectorDataModule(x, y, group=who)
    split = data.options.split(data.dataset)
    assert not set(who[split.train.index]) & set(who[split.held_out.index])
    fold = folds(data.dataset.rows, 3, np.random.default_rng(0))
    assert len(set(zip(who, fold, strict=True))) == 60 and np.ptp(np.bincount(fold)) <= 20


@pytest.mark.parametrize("option", ["--data.id=patient", "--data.group=patient"])
def test_the_command_keeps_repeated_ids_together(command, option):
    x, y, who = patients()
    pd.DataFrame(x).add_prefix("x").assign(y=y, patient=who).to_csv("rows.csv", index=False)
    printed = command("fit", "--data.path=rows.csv", "--data.label=y", option, "--out=run")
    assert "in whole groups" in printed and "95% interval" in printed
    assert cdl.load("run").summary["held_out"]["value"] < 0.85


def test_a_detector_s_threshold_holds_for_new_groups():
    x, _, who = patients()
    detector = cdl.DictionaryDetector(0.1, novelty=True, random_state=0).fit(x, groups=who)
    assert (detector.predict(patients(1)[0]) < 0).mean() < 0.25


def test_rows_in_time_order_are_held_out_in_blocks():
    scores = []
    for seed in range(3):
        noise = np.random.default_rng(seed).standard_normal((2000, 6))
        slow = lfilter([1], [1, -0.99], noise, axis=0)
        scores.append(fit(slow[:, 1:], slow[:, 0] > 0).summary_["held_out"])
    assert {score["split"] for score in scores} == {"time blocks"}
    assert np.mean([score["value"] for score in scores]) < 0.68


def test_rows_that_are_only_sorted_are_not_in_time_order(digits):
    x, y = digits[:2]
    for order in (
        np.arange(900),
        np.argsort(y, kind="stable"),
        np.argsort(x[:, 20], kind="stable"),
    ):
        assert kind_of_split(cdl.VectorDataModule(x[order], y[order]).dataset.rows) == "random rows"


def test_the_interval_of_independent_rows_is_wilson_s(wine):
    score = fit(wine[0][:, :2], wine[1]).summary_["held_out"]
    exact = binomtest(round(score["value"] * score["rows"]), score["rows"])
    assert score["interval"] == pytest.approx(exact.proportion_ci(method="wilson"), abs=0.01)


def gaussians(n_rows, share, seed, apart=2.0, width=5):
    rng = np.random.default_rng(seed)
    y = (np.arange(n_rows) % round(1 / share) == 0).astype(int)
    return rng.standard_normal((n_rows, width)) + np.outer(y, np.full(width, apart / width**0.5)), y


def test_a_class_s_weight_sets_its_probability_as_in_logistic_regression():
    x, y = gaussians(1500, 0.5, 0, apart=1.0)
    for weight in (20, 100):
        weights = np.where(y, 1, weight)
        peer = LogisticRegression().fit(x, y, sample_weight=weights).predict_proba(x)[:, 1].mean()
        ours = fit(x, y, sample_weight=weights).predict_proba(x)[:, 1].mean()
        assert ours == pytest.approx(peer, rel=0.3)


def test_balanced_weights_find_a_rare_class():
    (new, truth), gaps = gaussians(4000, 0.5, 9), []
    for seed in range(3):
        x, y = gaussians(2000, 0.01, seed)
        weights = compute_sample_weight("balanced", y)
        ours, peer = fit(x, y, sample_weight=weights), LogisticRegression().fit(x, y, weights)
        assert np.sum(ours.summary_["held_out"]["confusion"], 1).all()
        gaps.append(peer.predict(new)[truth == 1].mean() - ours.predict(new)[truth == 1].mean())
        assert ours.score(new, truth) > peer.score(new, truth) - 0.1
    assert np.mean(gaps) < 0.1


def test_pseudo_labels_do_not_assume_the_labelled_rows_class_shares():
    (new, truth), gains = gaussians(2000, 0.05, 9, apart=3.5, width=10), []
    for seed in range(3):
        x, y = gaussians(1500, 0.05, seed, apart=3.5, width=10)
        few = np.isin(np.arange(1500), [np.flatnonzero(y == c)[:10] for c in (0, 1)])
        ours, alone = fit(x, np.where(few, y, np.nan)), fit(x[few], y[few])
        gains.append(ours.score(new, truth) - alone.score(new, truth))
        assert ours.summary_["held_out"]["interval"][0] < 0.55
    assert min(gains) > -0.03


def test_words_for_no_label_and_spellings_of_one_number():
    x, y = np.random.default_rng(0).random((8, 2)), ["1", "1.0", "2", "NA", "?", "2.0", "1", "2"]
    data = cdl.VectorDataModule(x, y).dataset
    assert data.classes.tolist() == ["1", "2"]
    assert data.rows.targets.tolist() == [0, 0, 1, -1, -1, 1, 0, 1]
    assert "NA" in cdl.VectorDataModule(x, y, unlabelled=None).dataset.classes


@pytest.mark.parametrize("decides", [True, False])
def test_a_category_of_a_thousand_levels(decides):
    rng = np.random.default_rng(0)
    level, x = rng.integers(1000, size=9000), rng.standard_normal(9000)
    y = rng.integers(2, size=1000)[level] if decides else x > 0
    frame = pd.DataFrame({"shop": pd.Categorical(np.char.add("s", level.astype(str))), "x": x})
    assert fit(frame[:8000], y[:8000]).score(frame[8000:], y[8000:]) > 0.98


def test_no_row_can_be_solved_for_from_a_table_s_prototypes():
    x, y = gaussians(300, 0.5, 0)
    y[0] = 2  # A class of one row.
    model = fit(x, y).model_
    rows = model.preprocess(torch.tensor(x))[0]
    prototypes = model.head.prototypes.double()
    assert len(prototypes) <= 100
    near = torch.cdist(prototypes, prototypes).argsort()[:, :7]
    for b, c in combinations(range(1, 7), 2):
        solved = 3 * prototypes - prototypes[near[:, b]] - prototypes[near[:, c]]
        assert torch.cdist(torch.cat([prototypes, solved]), rows).min() > 0.01


def test_notes_reach_a_program_as_warnings_and_in_the_summary():
    x, y = gaussians(200, 0.5, 0)
    frame = pd.DataFrame({"id": range(200), "x": x[:, 0], "sex": np.where(y, "Male", "Female")})
    with pytest.warns(UserWarning, match="left out: 'id'"):
        classifier = fit(frame, y)
    assert "'id'" in classifier.summary_["notes"][0]
    with pytest.warns(UserWarning, match="sex"):
        classifier.predict(frame.assign(sex=np.where(y, "M", "F")))


@pytest.mark.parametrize("n_groups", [4, 5, 20])
def test_groups_that_hold_every_class_are_held_out_in_the_share_asked_for(n_groups):
    rng = np.random.default_rng(0)
    groups = rng.integers(n_groups, size=1000)
    rows = Rows(np.zeros((1000, 1)), rng.integers(10, size=1000)).changed(all_groups=groups)
    for seed in range(10):
        held = Split.draw(rows, 0.1, seed).held_out
        assert len(set(held.groups)) == max(1, n_groups // 10)
        assert len(set(folds(rows, 3, np.random.default_rng(seed)))) == 3


@pytest.mark.parametrize("column", ["id", "patient_id"])
def test_a_frame_s_repeated_ids_are_groups(column):
    rng = np.random.default_rng(0)
    patient = rng.permutation(np.arange(400) // 10)
    x = rng.standard_normal((40, 5))[patient] + 0.05 * rng.standard_normal((400, 5))
    frame = pd.DataFrame(x, columns=list("abcde")).assign(**{column: [f"P{p}" for p in patient]})
    with pytest.warns(UserWarning, match=column):
        classifier = cdl.DictionaryClassifier(0).fit(frame, rng.integers(2, size=40)[patient])
    assert classifier.summary_["held_out"]["split"] == "groups"
