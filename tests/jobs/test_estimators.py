"""The estimators as scikit-learn's users meet them."""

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


def global_state():
    return {
        "torch's generator": torch.get_rng_state().tolist(),
        "NumPy's generator": np.random.get_state()[1].tolist(),
        "threads": torch.get_num_threads(),
        "Lightning's log level": logging.getLogger("lightning.pytorch").level,
        "warning filters": list(warnings.filters),
        "environment": dict(os.environ),
    }


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_fits_repeat_and_leave_no_trace(estimator, wine, capfd, caplog):
    def fit(seed):
        return clone(estimator).set_params(random_state=seed).fit(x, y).components_

    caplog.set_level(logging.INFO, "lightning.pytorch")  # Whatever an earlier test's fit left.
    x = wine[0].copy()
    y = wine[1].copy()
    state_before = global_state()
    first_atoms = fit(0)
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(fit(0), first_atoms)
        if not isinstance(estimator, cdl.DictionaryClusterer):  # Every seed finds wine's clusters.
            assert not np.array_equal(fit(1), first_atoms)

    assert global_state() == state_before
    assert capfd.readouterr() == ("", "")
    assert not os.listdir()
    assert np.array_equal(x, wine[0])
    assert np.array_equal(y, wine[1])


def test_contrastive_codes_beat_k_svd_codes_with_few_labels(digits):
    x, y, new, truth = digits
    labelled = np.concatenate([np.flatnonzero(y == digit)[:5] for digit in range(10)])

    def accuracy(learner):
        classifier = make_pipeline(Normalizer(), LogisticRegression(C=30))
        classifier.fit(learner.transform(x[labelled]), y[labelled])
        return classifier.score(learner.transform(new), truth)

    contrastive = cdl.DictionaryLearner(random_state=0, steps=200).fit(x)
    k_svd = cdl.DictionaryLearner(128, 8, task="reconstruct", random_state=0).fit(x)
    assert accuracy(contrastive) > max(0.8, accuracy(k_svd) + 0.05)

    codes = k_svd.transform(new)
    reconstruction = codes @ k_svd.components_
    np.testing.assert_allclose(k_svd.inverse_transform(codes), reconstruction, atol=1e-3)
    assert np.linalg.norm(reconstruction - new) < 0.2 * np.linalg.norm(new)


def test_a_grid_search_over_a_pipeline(wine):
    pipeline = make_pipeline(
        cdl.DictionaryLearner(16, random_state=0, steps=20), LogisticRegression()
    )
    search = GridSearchCV(
        pipeline, {"dictionarylearner__sparsity": [2, 4]}, cv=2, error_score="raise"
    )
    assert search.fit(*wine[:2]).score(*wine[2:]) > 0.85


def awkward_table(kind, rng, n=300):
    """Rows and labels of two classes that are easy to tell apart, but not by a cosine."""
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
    tiny_but_telling = 1e-5 * (x[:, 0] + 6 * y)
    huge_noise = 1e5 * x[:, 1] + 1e9
    return np.column_stack([tiny_but_telling, huge_noise, np.full(n, 7.0)]), y


@pytest.mark.parametrize("kind", ["sign", "length", "one feature", "rings", "unequal", "units"])
def test_the_classifier_copes_with_awkward_tables(kind):
    rng = np.random.default_rng(0)
    x, y = awkward_table(kind, rng)
    new, truth = awkward_table(kind, rng)
    predicted = cdl.DictionaryClassifier(random_state=0).fit(x, y).predict(new)
    for label in (0, 1):
        assert (predicted[truth == label] == label).mean() > 0.93


@pytest.mark.parametrize("in_training", [False, True])
def test_missing_cells(wine, in_training):
    x, y, new, truth = wine
    rng = np.random.default_rng(0)
    x_with_gaps = np.where(rng.random(x.shape) < 0.15, np.nan, x)
    new_with_gaps = np.where(rng.random(new.shape) < 0.15, np.nan, new)
    classifier = cdl.DictionaryClassifier(random_state=0)
    classifier.fit(x_with_gaps if in_training else x, y)
    assert classifier.score(new_with_gaps, truth) > 0.88


def test_probabilities_are_near_the_true_ones():
    rng = np.random.default_rng(0)
    y = (rng.random(4000) < 0.25).astype(int)
    x = rng.standard_normal((4000, 3)) + np.outer(y, [1.5, 0, 0])
    classifier = cdl.DictionaryClassifier(random_state=0).fit(x[:2000], y[:2000])
    predicted = classifier.predict_proba(x[2000:])[:, 1]

    # Bayes' rule, for prior odds of 1 to 3 and unit Gaussians at 0 and 1.5.
    truth = 1 / (1 + 3 * np.exp(1.5**2 / 2 - 1.5 * x[2000:, 0]))
    assert np.abs(predicted - truth).mean() < 0.08
    assert predicted.mean() == pytest.approx(0.25, abs=0.04)


def test_unlabelled_rows_and_named_columns(wine):
    x, y, new, truth = wine
    frame = pd.DataFrame(x).add_prefix("f")
    new_frame = pd.DataFrame(new).add_prefix("f")
    every_third_label = np.where(np.arange(len(x)) % 3 == 0, y, -1)
    classifier = cdl.DictionaryClassifier(random_state=0).fit(frame, every_third_label)
    assert classifier.classes_.tolist() == [0, 1, 2]
    assert classifier.score(new_frame, truth) > 0.88

    classifier.save("m.safetensors")
    from_reversed_columns = cdl.load("m.safetensors").predict(new_frame.iloc[:, ::-1])
    np.testing.assert_array_equal(from_reversed_columns, classifier.predict(new_frame))


@pytest.mark.parametrize("novelty", [False, True])
def test_the_detector_ranks_explains_and_flags_what_was_asked(novelty):
    units = np.array([1e-3, 1, 1, 1e4, 1])
    x, new = np.random.default_rng(0).standard_normal((2, 3000, 5)) * units
    detector = cdl.DictionaryDetector(0.05, novelty, random_state=0).fit(x)
    if not novelty:
        assert (detector.predict(x) == -1).sum() == pytest.approx(150, abs=10)
    assert 0.035 < (detector.predict(new) == -1).mean() < 0.065

    anomalies = new[:50] + np.array([8e-3, 0, 0, 0, 0])
    is_normal = [1] * 3000 + [0] * 50
    assert roc_auc_score(is_normal, detector.score_samples(np.vstack([new, anomalies]))) > 0.99

    shares = detector.feature_shares(anomalies)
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
