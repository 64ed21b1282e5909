"""Held-out scores and their baselines, probabilities, and anomaly scores."""

import numpy as np
import pytest
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from sklearn.decomposition import TruncatedSVD
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestCentroid

import cdl_lightning as cdl


def fit(x, y=None, *, val_fraction=None, preprocessing=None, **settings):
    data = cdl.VectorDataModule(
        x, y, val_fraction=val_fraction, preprocessing=preprocessing, seed=0
    )
    return cdl.Recipe(**settings).fit_quietly(data.dataset, data.options)


@pytest.fixture(scope="module")
def overlapping():
    """A classifier of two Gaussians that overlap, one of them rare; and new rows with labels."""
    y = (np.arange(6000) % 8 == 0).astype(int)
    x = np.random.default_rng(0).standard_normal((6000, 3)) + np.outer(y, [1.2, 0, 0])
    return fit(x[:2000], y[:2000], val_fraction=0.4), x[2000:], y[2000:]


def test_a_classifier_s_score_and_baseline_hold_on_new_rows(overlapping):
    model, new, truth = overlapping
    score = model.summary["held_out"]
    assert score["rows"] == 800
    assert score["value"] == pytest.approx((model.predict(new) == truth).mean(), abs=0.04)
    plain = NearestCentroid().fit(new, truth).score(new, truth)
    assert plain < 7 / 8 == score["baseline_value"] and score["baseline"] == "commonest class"


def test_equal_classes_have_the_nearest_mean_as_their_baseline():
    y = np.arange(3000) % 2
    x = np.random.default_rng(0).standard_normal((3000, 2)) + np.outer(y, [1.2, 0])
    score = cdl.DictionaryClassifier(0, n_atoms=8).fit(x, y).summary_["held_out"]
    plain = NearestCentroid().fit(x, y).score(x, y)
    assert score["baseline_value"] == pytest.approx(plain, abs=0.05) and "recall" not in score


def test_the_confusion_matrix_has_a_row_for_each_true_class(overlapping):
    score = overlapping[0].summary["held_out"]
    assert np.sum(score["confusion"], 1).tolist() == [700, 100]
    assert np.trace(score["confusion"]) / 800 == pytest.approx(score["value"])


def test_probabilities_know_that_a_class_is_rare(overlapping):
    model, new, _ = overlapping
    bayes = 1 / (1 + 7 * np.exp(0.72 - 1.2 * new[:, 0]))
    predicted = model.predict_proba(new)[:, 1]
    assert predicted.mean() == pytest.approx(1 / 8, abs=0.03)
    assert np.abs(predicted - bayes).mean() < 0.06


@pytest.mark.parametrize("n_classes", [2, 4])
def test_labels_that_mean_nothing_get_the_prior_as_their_probability(n_classes):
    x, new = np.random.default_rng(0).standard_normal((2, 500, 4))
    y = np.minimum(np.arange(500) % 4, n_classes - 1)
    predicted = fit(x, y, val_fraction=0.5).predict_proba(new)
    assert np.abs(predicted - np.bincount(y) / 500).mean() < 0.04


def test_a_classifier_is_scored_on_unseen_rows_and_then_learns_them():
    """Labels of noise can only be known by heart."""
    x, y = np.random.default_rng(0).standard_normal((80, 100)), np.arange(80) % 4
    model = fit(x, y, val_fraction=0.5, n_atoms=80)
    assert model.summary["held_out"]["value"] < 0.5
    assert (model.predict(x) == y).mean() > 0.8  # Without the held-out half it would be 0.6.


def test_a_reconstruction_is_scored_on_unseen_rows_and_then_learns_them():
    x = np.random.default_rng(0).standard_normal((40, 100))
    model = fit(x, task="reconstruct", val_fraction=0.25, n_atoms=40, sparsity=1)
    assert model.summary["held_out"]["rows"] == 10 and model.summary["held_out"]["value"] > 0.9
    errors = np.linalg.norm(model.decode(model.encode(x)) - x, axis=1) / np.linalg.norm(x, axis=1)
    assert errors.max() < 0.6  # An atom is half its row, and half two others.


def test_a_reconstruction_s_score_and_baseline_hold_on_new_rows():
    x, new = np.random.default_rng(0).standard_normal((2, 2000, 8)) * np.linspace(3, 1, 8)
    model = fit(x, task="reconstruct", n_atoms=16, sparsity=2, refine_iter=5)
    score, axes = model.summary["held_out"], TruncatedSVD(2, random_state=0).fit(x).components_
    ours, plain = (
        np.linalg.norm(new - rows) / np.linalg.norm(new)
        for rows in (model.decode(model.encode(new)), new @ axes.T @ axes)
    )
    assert score["rows"] == 200
    assert score["value"] == pytest.approx(ours, rel=0.08)
    assert score["baseline_value"] == pytest.approx(plain, rel=0.08)


def test_the_score_and_baseline_of_features_are_nt_xent_of_neighbours():
    """In four tight clusters, a view has cosine 1 with its own cluster and 0.8 with the others.

    Codes on the clusters' centres have cosine 0 with the others.
    """
    centres = np.hstack([np.eye(4), np.full((4, 1), 2)])
    x = centres.repeat(200, 0) + 1e-3 * np.random.default_rng(0).standard_normal((800, 5))
    given = {"start": centres, "fixed": True, "sparsity": 1}
    score = fit(x, val_fraction=0.25, preprocessing=cdl.Preprocessing(), **given).summary[
        "held_out"
    ]
    ours, plain = (np.log(99 + 300 * np.exp((cosine - 1) / 0.2)) for cosine in (0, 0.8))
    assert score["value"] == pytest.approx(ours, abs=0.1)
    assert score["baseline_value"] == pytest.approx(plain, abs=0.1)


@pytest.fixture(scope="module")
def clean():
    """A detector of clean rows, a tenth of which lie apart; those rows; and new ones."""
    x, new = np.random.default_rng(0).standard_normal((2, 500, 6))
    x[:50], new[:50] = 5 + 0.2 * x[:50], 5 + 0.2 * new[:50]
    return cdl.DictionaryDetector(0.2, novelty=True, random_state=0).fit(x), x, new


def test_the_share_flagged_is_the_contamination(clean):
    detector, _, new = clean
    assert (detector.predict(new) == -1).mean() == pytest.approx(0.2, abs=0.07)


def test_a_small_cluster_of_clean_rows_is_normal(clean):
    detector, _, new = clean
    assert (detector.predict(new[:50]) == 1).mean() > 0.8


def test_a_detector_s_score_is_its_median(clean):
    detector, _, new = clean
    score = detector.summary_["held_out"]
    assert score["value"] == pytest.approx(np.median(-detector.score_samples(new)), rel=0.08)
    assert 0 < score["interval"][0] < score["value"] < score["interval"][1]


def test_a_seventh_of_the_rows_in_one_far_cluster_are_still_anomalies():
    """So many that nearly every sample of the rows holds some, and a plain fit learns them."""
    x, odd = np.random.default_rng(0).standard_normal((420, 6)), np.arange(420) < 60
    x[odd] = 5 + 0.3 * x[odd]
    assert roc_auc_score(odd, fit(x, task="detect").anomaly_score(x)) > 0.95


@pytest.mark.parametrize("bar", [RichProgressBar, TQDMProgressBar])
def test_the_finished_model_s_score_is_shown_last(trainer, digits, capsys, bar):
    if bar is RichProgressBar:
        pytest.importorskip("rich")
    module = cdl.SimCDL(cdl.DictionaryLayer(64, 40))
    run = trainer(bar(), cdl.AtomAssignment(), cdl.KSVDRefinement(2), enable_progress_bar=True)
    run.fit(module, cdl.VectorDataModule(*digits[:2]))
    score = module.model.summary["held_out"]["value"]
    assert capsys.readouterr().out.strip().endswith(f"val_accuracy: {score:.3f}")
