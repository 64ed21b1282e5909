"""The default detector on the kinds of data that people have."""

import re

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import cdl_lightning as cdl
from cdl_lightning.jobs.detection.relations import fit_relations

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


def test_a_cell_s_error_is_its_distance_from_the_conditional_mean():
    covariance = np.array([[1, 0.8, 0.3], [0.8, 1, 0.5], [0.3, 0.5, 1]])
    x = torch.tensor(np.random.default_rng(0).multivariate_normal([1, 2, 3], covariance, 4000))
    relations, _ = fit_relations(x, torch.arange(3), np.random.default_rng(0), n_components=1)
    errors = relations.errors(torch.tensor([[2.0, 1.0, 3.5], [2.0, np.nan, np.nan]]))
    expected = 1 + covariance[0, 1:] @ np.linalg.solve(covariance[1:, 1:], [-1, 0.5])
    assert errors[0, 0] == pytest.approx(2 - expected, abs=0.06)
    np.testing.assert_allclose(-errors[1, 1:], [2.8, 3.3], atol=0.08)


@BOTH
def test_a_cell_that_contradicts_its_row_is_named_with_its_expected_value(novelty):
    rng = np.random.default_rng(0)
    height, city = rng.normal(170, 10, 2000), rng.integers(4, size=2000)
    frame = pd.DataFrame(normal(2000, 6), columns=list("abcdef")).assign(
        height=height,
        span=1.02 * height + rng.normal(0, 1, 2000),
        city=np.array(["Lyon", "Paris", "Bonn", "Ulm"])[city],
        country=np.array(["FR", "DE"])[city // 2],
    )
    detector, new = fit(frame, novelty), frame[:2].assign(height=160.0, span=163.0, city="Ulm")
    new.loc[0, ["span", "country"]], new.loc[1, "country"] = (181.23456789, "DE"), "FR"
    (first,), (second,) = detector.explain(new)
    assert flagged(detector, new) == 1
    assert re.fullmatch(r"span is 181.2, expected about 16\d|height is 160, .* 17\d", str(first))
    assert str(second) in (
        "country is FR, expected DE",
        *(f"city is Ulm, expected {c}" for c in ("Lyon", "Paris")),
    )


@BOTH
@pytest.mark.parametrize("share", [0.06, 0.1])
def test_a_large_consistent_group_takes_at_most_a_third_of_the_alarms(novelty, share):
    rng = np.random.default_rng(0)
    has_none = rng.random(4000) < share
    frame = pd.DataFrame(normal(4000, 3), columns=list("abc")).assign(
        phone=np.where(has_none, "No", "Yes"),
        lines=np.where(has_none, "No phone", rng.choice(["One", "Two"], 4000)),
        senior=(rng.random(4000) < 0.16).astype(int),
    )
    detector = fit(frame, novelty)
    is_flagged = detector.predict(frame) == -1
    assert has_none[is_flagged].mean() <= 1 / 3
    faults = [fault for reason in detector.explain(frame[is_flagged]) for fault in reason]
    assert {fault.expected for fault in faults if fault.column == "senior"} <= {0, 1}


def test_a_customer_s_name_is_no_reason():
    rng = np.random.default_rng(0)
    names = [f"c{number}" for number in rng.zipf(1.2, 8000) % 800]
    frame = pd.DataFrame({"name": names, "amount": rng.lognormal(5, 1, 8000)})
    detector = fit(frame := frame.assign(items=rng.poisson(3, 8000)), False)
    worst = frame.iloc[np.argsort(detector.score_samples(frame))[:50]]
    assert sum(reason[0].column == "name" for reason in detector.explain(worst)) <= 2


def test_a_far_group_as_wide_as_the_bulk_takes_few_alarms_and_keeps_its_rank():
    x = normal(6000, 4)
    x[::14, 3] += 30
    detector, in_group = fit(x, False), np.arange(6000) % 14 == 0
    scores, is_flagged = -detector.score_samples(x), detector.predict(x) == -1
    assert in_group[is_flagged].mean() < 0.4 and 0.03 < is_flagged.mean() < 0.07
    assert scores[in_group].min() > 0.99 * -detector.offset_
    assert "large group, by column 3" in detector.summary_["chosen"]
