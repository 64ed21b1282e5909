"""Calibration, the interval of an accuracy, and what the weights and sizes of classes do."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax
from scipy.stats import binomtest

import cdl_lightning as cdl
from cdl_lightning.data.rows import Rows
from cdl_lightning.model.calibration import _LogLoss, calibrate, is_clearly_lower
from cdl_lightning.training.evaluation import accuracy_interval


@pytest.mark.parametrize("missing_multiple", [0, 1])
def test_calibration_finds_a_planted_temperature_and_the_missing_prior(missing_multiple):
    """The labels are drawn from known probabilities, whose logits are then distorted."""
    rng = np.random.default_rng(0)
    true_logits = 2 * rng.standard_normal((4000, 3)) + [0, -1.5, -3]
    targets = (true_logits + rng.gumbel(size=(4000, 3))).argmax(1)
    class_sizes = np.bincount(targets)
    logits = 5 * (true_logits - missing_multiple * np.log(class_sizes))

    temperature, offsets = calibrate(logits, targets, class_sizes, np.ones(4000))
    assert temperature == pytest.approx(5, rel=0.06)
    calibrated = softmax(logits / temperature + offsets, axis=1)
    np.testing.assert_allclose(calibrated, softmax(true_logits, axis=1), atol=0.04)


@pytest.mark.parametrize(("lead", "is_clear"), [(0.19, False), (0.21, True)])
def test_a_loss_is_clearly_lower_from_two_standard_errors_on(lead, is_clear):
    noise = np.resize([-1, 1], 100)  # Its mean has a standard error of 0.1.
    assert is_clearly_lower(np.zeros(100), lead + noise) == is_clear


def test_rows_that_are_alike_within_their_groups_count_as_one_in_the_interval():
    groups = np.arange(200).repeat(10)
    rows = Rows(np.zeros((2000, 1))).changed(all_groups=groups)
    interval = accuracy_interval(groups < 160, rows, weights=np.ones(2000))
    assert interval == pytest.approx(binomtest(160, 200).proportion_ci(method="wilson"), abs=0.002)


def test_rows_of_no_weight_count_neither_in_calibration_nor_in_the_score():
    """Half the rows have the wrong label, and next to no weight."""
    x = np.random.default_rng(0).standard_normal((400, 2))
    is_wrong = np.arange(400) >= 200
    classifier = cdl.DictionaryClassifier(0, contrast_steps=0)
    classifier.fit(x, (x[:, 0] > 0) ^ is_wrong, sample_weight=np.where(is_wrong, 1e-6, 1))
    assert classifier.summary_["held_out"]["value"] > 0.9
    assert classifier.predict_proba(x).max(1).mean() > 0.85


def test_no_row_counts_for_more_than_ten_typical_ones():
    dataset = cdl.VectorDataModule(np.arange(100.0)[:, None], np.arange(100) % 2).dataset
    weights = dataset.weighted(np.append(1e4, np.ones(99))).rows.weights
    assert weights.tolist() == pytest.approx([10] + [1] * 99)


def test_atoms_are_assigned_by_the_share_of_a_class_s_rows_that_use_them():
    """The large class uses the first atom in 55 of 100 rows, and the small one in 5 of 5.

    By counts the large class would take that atom, as 55 + 0 is more than 45 + 5.
    """
    x = np.eye(2).repeat([60, 45], axis=0)
    y = (np.arange(105) < 5).astype(int)
    data = cdl.VectorDataModule(x, y, val_fraction=0, preprocessing=cdl.Preprocessing(), seed=0)
    recipe = cdl.Recipe(start=np.eye(2), fixed=True, sparsity=1)
    assert recipe.fit_quietly(data.dataset, data.options).head.groups.tolist() == [1, 0]


@pytest.mark.parametrize("seed", range(12))
def test_newton_s_steps_reach_the_minimum_that_scipy_finds(seed):
    rng = np.random.default_rng(seed)
    targets = rng.integers(4, size=[5, 60][seed % 2])
    signal = [-1, 0, 2, 30][seed // 3] * np.eye(4)[targets]
    logits = (rng.standard_normal(signal.shape) + signal) * [0.01, 1, 20][seed % 3]
    loss = _LogLoss(logits, targets, rng.uniform(1, 99, 4), np.ones(len(targets)), smoothing=0.02)

    def value(parameters):
        return loss.at(np.array([np.exp(parameters[0]), parameters[1]])).value

    expected = minimize(value, (0, 0.5), method="Powell", bounds=((-5, 9), (0, 2)))
    assert loss.minimise(0, 2).loss < expected.fun + 1e-6
