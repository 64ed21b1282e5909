import logging
import os
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.utils.estimator_checks import check_estimator

import cdl_lightning as cdl

ESTIMATORS = [
    cdl.DictionaryClusterer(3),
    cdl.DictionaryLearner(steps=3),
    cdl.DictionaryLearner(task="reconstruct"),
    cdl.DictionaryClassifier(),
    cdl.DictionaryDetector(n_atoms=32),
]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_scikit_learn_s_own_checks(estimator):
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_fits_repeat_and_leave_no_trace(estimator, wine, capfd, caplog):
    def state():
        random = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        level = logging.getLogger("lightning.pytorch").level
        return random, torch.get_num_threads(), level, list(warnings.filters), dict(os.environ)

    def fit(seed):
        return clone(estimator).set_params(random_state=seed).fit(x, y).components_

    caplog.set_level(logging.INFO, "lightning.pytorch")  # Whatever an earlier test's fit left.
    x, y = wine[0].copy(), wine[1].copy()
    before, first = state(), fit(0)
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(fit(0), first)
        if not isinstance(estimator, cdl.DictionaryClusterer):  # Every seed finds wine's clusters.
            assert not np.array_equal(fit(1), first)
    assert state() == before and capfd.readouterr() == ("", "") and not os.listdir()
    assert np.array_equal(x, wine[0]) and np.array_equal(y, wine[1])


def test_contrastive_codes_beat_k_svd_codes_with_few_labels(digits):
    x, y, new, truth = digits
    few = np.concatenate([np.flatnonzero(y == c)[:5] for c in range(10)])

    def accuracy(learner):
        z, z_new = (Normalizer().transform(learner.transform(rows)) for rows in (x[few], new))
        return LogisticRegression(C=30).fit(z, y[few]).score(z_new, truth)

    features = cdl.DictionaryLearner(random_state=0, steps=200).fit(x)
    plain = cdl.DictionaryLearner(128, 8, "reconstruct", 0).fit(x)
    assert accuracy(features) > max(0.8, accuracy(plain) + 0.05)
    z = plain.transform(new)
    np.testing.assert_allclose(plain.inverse_transform(z), z @ plain.components_, atol=1e-3)
    assert np.linalg.norm(z @ plain.components_ - new) < 0.2 * np.linalg.norm(new)


def test_a_grid_search_over_a_pipeline(wine):
    pipeline = make_pipeline(
        cdl.DictionaryLearner(16, random_state=0, steps=20), LogisticRegression()
    )
    search = GridSearchCV(
        pipeline, {"dictionarylearner__sparsity": [2, 4]}, cv=2, error_score="raise"
    )
    assert search.fit(*wine[:2]).score(*wine[2:]) > 0.85


def awkward(kind, rng, n=300):
    y = np.arange(n) % 2
    x = rng.standard_normal((n, 4))
    if kind == "sign":
        return (3 + x) * (2 * y - 1)[:, None], y
    if kind == "length":
        return (5 + x) * (1 + 2 * y)[:, None], y
    if kind == "one feature":
        return x[:, :1] + 6 * y[:, None], y
    if kind == "rings":
        return Normalizer().transform(x[:, :2]) * (1 + y)[:, None] + 0.1 * x[:, 2:], y
    if kind == "unequal":
        y = (np.arange(n) % 40 == 0).astype(int)
        return x + 5 * y[:, None], y
    return np.column_stack([1e-5 * (x[:, 0] + 6 * y), 1e5 * x[:, 1] + 1e9, np.full(n, 7.0)]), y


@pytest.mark.parametrize("kind", ["sign", "length", "one feature", "rings", "unequal", "units"])
def test_the_classifier_copes_with_awkward_tables(kind):
    rng = np.random.default_rng(0)
    (x, y), (new, truth) = awkward(kind, rng), awkward(kind, rng)
    predicted = cdl.DictionaryClassifier(0).fit(x, y).predict(new)
    assert min((predicted[truth == c] == c).mean() for c in (0, 1)) > 0.93


@pytest.mark.parametrize("in_training", [False, True])
def test_missing_cells(wine, in_training):
    rng = np.random.default_rng(0)
    x, new = (np.where(rng.random(rows.shape) < 0.15, np.nan, rows) for rows in wine[::2])
    assert (
        cdl.DictionaryClassifier(0).fit(x if in_training else wine[0], wine[1]).score(new, wine[3])
        > 0.88
    )


def test_probabilities_are_near_the_true_ones():
    rng = np.random.default_rng(0)
    y = (rng.random(4000) < 0.25).astype(int)
    x = rng.standard_normal((4000, 3)) + np.outer(y, [1.5, 0, 0])
    truth = 1 / (1 + 3 * np.exp(1.125 - 1.5 * x[2000:, 0]))
    predicted = cdl.DictionaryClassifier(0).fit(x[:2000], y[:2000]).predict_proba(x[2000:])[:, 1]
    assert np.abs(predicted - truth).mean() < 0.08 and predicted.mean() == pytest.approx(
        0.25, abs=0.04
    )


def test_unlabelled_rows_and_named_columns(wine):
    frame, new = (pd.DataFrame(rows).add_prefix("f") for rows in wine[::2])
    classifier = cdl.DictionaryClassifier(0).fit(
        frame, np.where(np.arange(len(frame)) % 3, -1, wine[1])
    )
    assert classifier.classes_.tolist() == [0, 1, 2] and classifier.score(new, wine[3]) > 0.88
    classifier.save("m.safetensors")
    np.testing.assert_array_equal(
        cdl.load("m.safetensors").predict(new.iloc[:, ::-1]), classifier.predict(new)
    )


@pytest.mark.parametrize("novelty", [False, True])
def test_the_detector_ranks_explains_and_flags_what_was_asked(novelty):
    rng, units = np.random.default_rng(0), np.array([1e-3, 1, 1, 1e4, 1])
    x, new = rng.standard_normal((2, 3000, 5)) * units
    detector = cdl.DictionaryDetector(0.05, novelty, 0).fit(x)
    assert novelty or (detector.predict(x) == -1).sum() == pytest.approx(150, abs=10)
    assert 0.035 < (detector.predict(new) == -1).mean() < 0.065
    odd = new[:50] + np.array([8e-3, 0, 0, 0, 0])
    assert (
        roc_auc_score([1] * 3000 + [0] * 50, detector.score_samples(np.vstack([new, odd]))) > 0.99
    )
    shares = detector.feature_shares(odd)
    np.testing.assert_allclose(shares.sum(1), 1)
    assert (shares.argmax(1) == 0).all()
    beside_outlier = detector.score_samples(np.vstack([new[:500], 1e12 * units]))
    assert detector.score_samples(new[:1])[0] == pytest.approx(beside_outlier[0], rel=1e-12)


def test_a_contaminated_detector_does_not_learn_a_cluster_of_outliers():
    x = np.random.default_rng(0).standard_normal((600, 6))
    x[:20] = 5 + 0.05 * x[:20]
    assert (cdl.DictionaryDetector(random_state=0).fit_predict(x)[:20] == -1).all()


def test_ctrl_c_reaches_the_caller(monkeypatch, wine):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(cdl.OMP, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cdl.DictionaryLearner().fit(wine[0])
