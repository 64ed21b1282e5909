"""The default detector on the kinds of data that people have."""

import numpy as np
import pytest
import safetensors.torch
import torch

import cdl_lightning as cdl

BOTH = pytest.mark.parametrize("novelty", [False, True])


def fit(x, novelty, contamination=0.05):
    return cdl.DictionaryDetector(contamination, novelty, 0).fit(x)


def flagged(detector, x):
    return (detector.predict(x) == -1).mean()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@BOTH
@pytest.mark.parametrize("change", ["twice", "offset"])
def test_the_share_of_alarms_holds_for_repeated_and_far_off_rows(change, novelty):
    x, new = normal(2, 1500, 6) + 1e9 * (change == "offset")
    assert 0.03 < flagged(fit(np.tile(x, (1 + (change == "twice"), 1)), novelty), new) < 0.07


@BOTH
def test_wild_training_rows_hide_neither_themselves_nor_others(novelty):
    x, new = normal(2, 1000, 8)
    x[:3], x[3, 5], new[:, 5] = 50 * np.eye(8)[0], 1000, 20
    detector = fit(x, novelty)
    assert flagged(detector, x[:4]) == flagged(detector, new) == 1


@BOTH
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_any_change_of_a_constant_column_is_caught(unit, novelty):
    x, new = np.pad(normal(2, 400, 30), ((0, 0), (0, 0), (0, 1)), constant_values=7 * unit)
    detector = fit(x, novelty)
    assert flagged(detector, new) < 0.1
    new[:, -1] *= 1.01
    assert flagged(detector, new) == 1
    assert [fault.column for fault in detector.explain(new[:1])[0]] == ["column 30"]


@BOTH
def test_a_category_counts_as_one_column_and_a_negative_amount_stands_out(novelty):
    rng = np.random.default_rng(0)
    level = rng.choice(3, 4000, p=[0.6, 0.3, 0.1])
    x = np.column_stack([rng.lognormal(7.5, 0.5, 4000), normal(4000, 3), np.eye(3)[level]])
    x[-1, 0] = -5000
    detector = fit(x[:-1] if novelty else x, novelty)
    scores = detector.score_samples(x)
    assert (level[detector.predict(x) == -1] == 2).mean() < 0.4 and (scores < scores[-1]).sum() < 5
    fault = detector.explain(x[-1:])[0][0]
    assert fault.value == -5000 and 1200 < fault.expected < 2800


@BOTH
def test_a_few_tied_rows_are_flagged_together_and_many_are_not(novelty):
    x = np.append(np.arange(5000) % 3, [9] * 20)[:, None]
    assert np.array_equal(fit(x, False, 0.001).predict(x) == -1, x[:, 0] == 9)
    assert flagged(fit(x[:5000], novelty), x[:5000]) == 0


def test_a_row_with_no_values_is_not_normal():
    detector, empty = fit(normal(100, 4), False), np.full((1, 4), np.nan)
    assert flagged(detector, empty) == 1 and str(detector.explain(empty)[0]) == "it has no values"


@pytest.mark.parametrize(
    "estimator",
    [
        cdl.DictionaryDetector(novelty=True),
        cdl.DictionaryDetector(),
        cdl.DictionaryClassifier(),
        cdl.DictionaryClassifier(sparsity=3, n_atoms=118),
        cdl.DictionaryLearner(118, 2, "reconstruct"),
        cdl.DictionaryLearner(steps=0),
    ],
    ids=repr,
)
def test_no_atom_is_a_training_row_and_the_file_holds_no_hashes(estimator, wine):
    model = estimator.set_params(random_state=0).fit(*wine[:2]).model_
    rows = torch.nn.functional.normalize(model.preprocessor(torch.tensor(wine[0]))[0])
    apart = torch.cdist(rows, rows).fill_diagonal_(9).amin(1)
    assert (torch.cdist(rows, torch.cat([model.atoms, -model.atoms])).amin(1) > 0.1 * apart).all()
    estimator.save("m.safetensors")
    tensors = safetensors.torch.load_file("m.safetensors").values()
    assert all(tensor.is_floating_point() or tensor.max() < 200 for tensor in tensors)
