"""The default classifier on the kinds of data that people have."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cdl_lightning as cdl

# The classifier of a table, and the one by residuals.
BOTH = pytest.mark.parametrize("settings", [{}, {"sparsity": 2}], ids=["table", "residuals"])


def fit(x, y, seed=0, **settings):
    return cdl.DictionaryClassifier(seed, **settings).fit(x, y)


@BOTH
@pytest.mark.parametrize("row", [0, 50, 117])
def test_a_wild_row_changes_neither_the_model_nor_its_score(wine, row, settings):
    x = wine[0].copy()
    x[row] = 9999
    model = fit(x, wine[1], **settings)
    assert model.score(*wine[2:]) > 0.94 and model.summary_["held_out"]["value"] > 0.85


@pytest.mark.parametrize("seed", [0, 1])
def test_customers_who_leave_are_ranked_as_by_logistic_regression(seed):
    rng = np.random.default_rng(0)
    months, fee = rng.integers(1, 72, 5000), rng.uniform(20, 120, 5000)
    x = np.column_stack([months, fee, months * fee])
    y = rng.random(5000) < 1 / (1 + np.exp(1.3 + 0.05 * months - 0.025 * fee))
    peer = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[:2000], y[:2000])
    x[5, seed] = np.nan
    model = fit(x[:2000], y[:2000], seed)
    ours, theirs = (roc_auc_score(y[2000:], m.predict_proba(x[2000:])[:, 1]) for m in (model, peer))
    score = model.summary_["held_out"]
    assert ours > theirs - 0.01 and score["roc_auc"] == pytest.approx(ours, abs=0.06)
    assert score["baseline"] == "commonest class"
    assert score["baseline_value"] == pytest.approx(1 - y[:2000].mean(), abs=0.005)
    recall = recall_score(y[2000:], model.predict(x[2000:]), average=None)
    np.testing.assert_allclose(list(score["recall"].values()), recall, atol=0.12)


def test_contrast_learns_which_columns_matter():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1400, 12)) * 10.0 ** rng.integers(-3, 6, 12)
    y = (x[:, 0] > 0) ^ (x[:, 1] > 0)
    ours, plain = (fit(x[:400], y[:400], contrast_steps=steps) for steps in (None, 0))
    assert ours.score(x[400:], y[400:]) > max(0.9, plain.score(x[400:], y[400:]) + 0.1)
    ours.save("m.safetensors")
    assert np.array_equal(cdl.load("m.safetensors").predict_proba(x), ours.predict_proba(x))


def test_seeds_agree_on_a_small_table():
    x, y = load_breast_cancer(return_X_y=True)
    train = np.isin(np.arange(len(y)), [np.flatnonzero(y == c)[::-1][:120] for c in (0, 1)])
    assert min(fit(x[train], y[train], s).score(x[~train], y[~train]) for s in range(3)) > 0.94


def test_rows_that_differ_only_in_direction_get_the_classifier_by_residuals():
    rng, y = np.random.default_rng(0), np.arange(900) % 6
    x = np.einsum("nk,nkm->nm", rng.standard_normal((900, 3)), rng.standard_normal((6, 3, 20))[y])
    assert fit(x[:150], y[:150]).score(x[150:], y[150:]) > 0.98


@BOTH
@pytest.mark.parametrize("n_rare", [4, 24, 25])
def test_a_rare_class_gets_its_share_of_the_probability(n_rare, settings):
    x, y = np.random.default_rng(0).standard_normal((3200, 5)), np.arange(1200) < n_rare
    probability = fit(x[:1200], y, **settings).predict_proba(x[1200:])[:, 1].mean()
    assert 0.5 < probability / y.mean() < (3 if n_rare < 5 else 2)


@BOTH
def test_copies_stay_on_one_side_of_the_split(settings):
    x, y = np.random.default_rng(0).standard_normal((200, 8)), np.arange(200) % 2
    model = fit(np.tile(x, (3, 1)), np.tile(y, 3), **settings)
    assert model.summary_["held_out"]["value"] < 0.7 and model.summary_["held_out"]["rows"] == 40


def test_rows_that_repeat_by_chance_are_no_copies():
    x = np.random.default_rng(0).integers(2, size=(400, 3))
    assert fit(x, x.sum(1) % 2).summary_["held_out"]["value"] == 1


@BOTH
def test_confidence_falls_with_what_is_missing(wine, settings):
    model, rng = fit(*wine[:2], **settings), np.random.default_rng(0)
    np.testing.assert_allclose(
        model.predict_proba(np.full((1, 13), np.nan))[0], np.bincount(wine[1]) / 118, atol=0.01
    )
    new, truth = np.tile(wine[2], (10, 1)), np.tile(wine[3], 10)
    for n_known in (1, 4):
        p = model.predict_proba(np.where(rng.random(new.shape).argsort(1) < n_known, new, np.nan))
        assert p.max(1).mean() == pytest.approx((p.argmax(1) == truth).mean(), abs=0.1)


@BOTH
def test_weights_set_what_is_learned_and_how_likely_a_class_is(settings):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((900, 4)), np.arange(900) % 2
    classifier = cdl.DictionaryClassifier(0, **settings)
    classifier.fit(x, y, sample_weight=np.where(y, 0.9, 0.3))
    assert classifier.predict_proba(-x)[:, 1].mean() == pytest.approx(0.75, abs=0.05)
    wrong = np.arange(900) >= 300
    classifier.fit(x, (x[:, 0] > 0) ^ wrong, sample_weight=np.where(wrong, 1e-6, 1))
    assert classifier.score(-x, x[:, 0] < 0) > 0.9
    with pytest.raises(ValueError, match="at least zero"):
        classifier.fit(x, y, sample_weight=-y)


def test_unlabelled_rows_help(digits):
    x, y, new, truth = digits
    gains = []
    for first in (0, 5, 10):  # One draw of labels is too noisy, and differs between processors.
        few = np.isin(np.arange(900), [np.flatnonzero(y == c)[first:][:5] for c in range(10)])
        model = fit(x, np.where(few, y, -1))
        gains.append(model.score(new, truth) - fit(x[few], y[few]).score(new, truth))
    assert np.mean(gains) > 0.02
    assert model.summary_["held_out"]["rows"] == 10


def test_guesses_that_are_worse_than_the_classifier_are_not_used():
    x = np.random.default_rng(0).standard_normal((1500, 6))
    y = np.where(np.arange(1500) < 500, (x[:, 0] > 0) ^ (x[:, 1] > 0), None)
    assert "pseudo_labels" not in fit(x, y).summary_["chosen"]


def test_labels_that_may_not_be_classes_are_refused():
    x = np.random.default_rng(0).standard_normal((600, 3))
    for y, message in (
        (np.resize([-1, 1, 2], 600), "-1, 1 and 2.*unlabelled=None"),
        (x[:, 0].round(4).astype(str), "different numbers.*not classes"),
        (np.arange(600), "600 different numbers"),
    ):
        with pytest.raises(ValueError, match=message):
            cdl.Recipe().assemble(cdl.VectorDataModule(x, y))


def test_a_weighted_row_stays_on_one_side_of_the_split():
    rng = np.random.default_rng(0)
    x, y = rng.integers(2, size=(400, 10)), rng.integers(2, size=400)
    model = cdl.DictionaryClassifier(0).fit(x, y, sample_weight=np.full(400, 3))
    assert model.summary_["held_out"]["value"] < 0.65


def test_pseudo_labels_serve_only_the_rows_that_they_were_made_for(trainer, digits):
    x, y = digits[0][:300], np.where(np.arange(300) < 100, digits[1][:300], -1)
    run = cdl.Recipe().assemble(cdl.VectorDataModule(x, y))
    with pytest.raises(ValueError, match="assembled for other rows"):
        trainer(*run.stages).fit(run.module, cdl.VectorDataModule(x[::-1], y))


@pytest.mark.parametrize("heavy", ["class", "row"])
def test_a_great_weight_does_not_cost_the_other_classes(wine, heavy):
    weights = np.where(wine[1] == 0, 1000, 1) if heavy == "class" else np.append(1e4, np.ones(117))
    model = cdl.DictionaryClassifier(0).fit(*wine[:2], sample_weight=weights)
    assert model.score(*wine[2:]) > 0.8


def test_many_small_classes_all_count_in_the_score():
    rng = np.random.default_rng(0)
    centres, y = rng.standard_normal((200, 20)), rng.integers(200, size=2800)
    x = centres[y] + 0.9 * rng.standard_normal((2800, 20))
    model = fit(x[:800], np.char.add("c", y[:800].astype(str)))
    truth = np.char.add("c", y[800:].astype(str))
    assert model.summary_["held_out"]["value"] < model.score(x[800:], truth) + 0.08
