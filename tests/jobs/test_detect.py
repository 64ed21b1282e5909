"""The default detector on the kinds of data that people have."""

import re

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import cdl_lightning as cdl
from cdl_lightning.jobs.detection.relations import fit_relations

CLEAN_OR_NOT = pytest.mark.parametrize("novelty", [False, True])


def fit(x, novelty, contamination=0.05):
    return cdl.DictionaryDetector(contamination, novelty, random_state=0).fit(x)


def flagged_share(detector, x):
    return (detector.predict(x) == -1).mean()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@CLEAN_OR_NOT
@pytest.mark.parametrize(("n_copies", "offset"), [(2, 0), (1, 1e9)], ids=["twice", "offset"])
def test_the_share_of_alarms_holds_for_repeated_and_far_off_rows(n_copies, offset, novelty):
    x, new = normal(2, 1500, 6) + offset
    detector = fit(np.tile(x, (n_copies, 1)), novelty)
    assert 0.03 < flagged_share(detector, new) < 0.07


@CLEAN_OR_NOT
def test_wild_training_rows_hide_neither_themselves_nor_others(novelty):
    x, new = normal(2, 1000, 8)
    x[:3] = 50 * np.eye(8)[0]
    x[3, 5] = 1000
    new[:, 5] = 20
    detector = fit(x, novelty)
    assert flagged_share(detector, x[:4]) == 1
    assert flagged_share(detector, new) == 1


@CLEAN_OR_NOT
def test_the_usual_value_is_expected_of_a_cell_however_wild_it_is(novelty):
    usual = np.array([37.0, 52_000.0, 3e-4])
    detector = fit(usual * (1 + 0.02 * normal(500, 3)), novelty)
    one_wild_cell_each = usual + 1e12 * np.eye(3)
    expected = [fault.expected for (fault,) in detector.explain(one_wild_cell_each)]
    assert expected == pytest.approx(usual, rel=0.1)


@CLEAN_OR_NOT
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_any_change_of_a_constant_column_is_caught(unit, novelty):
    constant_column = np.full((2, 400, 1), 7 * unit)
    x, new = np.concatenate([normal(2, 400, 30), constant_column], axis=2)
    detector = fit(x, novelty)
    assert flagged_share(detector, new) < 0.1

    new[:, -1] *= 1.01
    assert flagged_share(detector, new) == 1
    assert [fault.column for fault in detector.explain(new[:1])[0]] == ["column 30"]


@CLEAN_OR_NOT
def test_a_category_counts_as_one_column_and_a_negative_amount_stands_out(novelty):
    rng = np.random.default_rng(0)
    level = rng.choice(3, 4000, p=[0.6, 0.3, 0.1])
    x = np.column_stack([rng.lognormal(7.5, 0.5, 4000), normal(4000, 3), np.eye(3)[level]])
    x[-1, 0] = -5000
    detector = fit(x[:-1] if novelty else x, novelty)

    flagged_levels = level[detector.predict(x) == -1]
    assert (flagged_levels == 2).mean() < 0.4
    scores = detector.score_samples(x)
    assert (scores < scores[-1]).sum() < 5
    fault = detector.explain(x[-1:])[0][0]
    assert fault.value == -5000
    assert 1200 < fault.expected < 2800


def test_a_few_tied_rows_are_flagged_together():
    x = np.append(np.arange(5000) % 3, [9] * 20)[:, None]
    detector = fit(x, novelty=False, contamination=0.001)
    assert np.array_equal(detector.predict(x) == -1, x[:, 0] == 9)


@CLEAN_OR_NOT
def test_many_tied_rows_are_not_flagged(novelty):
    x = np.arange(5000)[:, None] % 3
    assert flagged_share(fit(x, novelty), x) == 0


def test_a_row_with_no_values_is_not_normal():
    detector = fit(normal(100, 4), novelty=False)
    empty = np.full((1, 4), np.nan)
    assert flagged_share(detector, empty) == 1
    assert str(detector.explain(empty)[0]) == "it has no values"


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
    x, y, _, _ = wine
    model = estimator.set_params(random_state=0).fit(x, y).model_
    preprocessed, _ = model.preprocessor(torch.tensor(x))
    rows = torch.nn.functional.normalize(preprocessed)
    to_nearest_row = torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1)
    to_nearest_atom = torch.cdist(rows, torch.cat([model.atoms, -model.atoms])).amin(1)
    assert (to_nearest_atom > 0.1 * to_nearest_row).all()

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


@CLEAN_OR_NOT
def test_a_cell_that_contradicts_its_row_is_named_with_its_expected_value(novelty):
    rng = np.random.default_rng(0)
    height = rng.normal(170, 10, 2000)
    city = rng.integers(4, size=2000)
    frame = pd.DataFrame(normal(2000, 6), columns=list("abcdef")).assign(
        height=height,
        span=1.02 * height + rng.normal(0, 1, 2000),
        city=np.array(["Lyon", "Paris", "Bonn", "Ulm"])[city],
        country=np.array(["FR", "DE"])[city // 2],
    )
    detector = fit(frame, novelty)
    new = frame[:2].assign(
        height=160.0, span=[181.23456789, 163.0], city="Ulm", country=["DE", "FR"]
    )
    assert flagged_share(detector, new) == 1

    (wrong_span,), (wrong_country,) = detector.explain(new)
    either_length = r"span is 181.2, expected about 16\d|height is 160, .* 17\d"
    assert re.fullmatch(either_length, str(wrong_span))
    assert str(wrong_country) in (
        "country is FR, expected DE",
        "city is Ulm, expected Lyon",
        "city is Ulm, expected Paris",
    )


@CLEAN_OR_NOT
@pytest.mark.parametrize("share", [0.06, 0.1])
def test_a_large_consistent_minority_takes_at_most_a_third_of_the_alarms(novelty, share):
    rng = np.random.default_rng(0)
    has_no_phone = rng.random(4000) < share
    frame = pd.DataFrame(normal(4000, 3), columns=list("abc")).assign(
        phone=np.where(has_no_phone, "No", "Yes"),
        lines=np.where(has_no_phone, "No phone", rng.choice(["One", "Two"], 4000)),
        senior=(rng.random(4000) < 0.16).astype(int),
    )
    detector = fit(frame, novelty)
    is_flagged = detector.predict(frame) == -1
    assert has_no_phone[is_flagged].mean() <= 1 / 3
    if not novelty:  # A clean detector's members learn the minority, which needs no discount.
        scores = -detector.score_samples(frame)
        assert np.median(scores[has_no_phone]) > 0.99 * -detector.offset_  # It keeps its rank.
        assert any(key.startswith("large group, by ") for key in detector.summary_["chosen"])

    faults = [fault for reason in detector.explain(frame[is_flagged]) for fault in reason]
    assert {fault.expected for fault in faults if fault.column == "senior"} <= {0, 1}


def test_a_customer_s_name_is_no_reason():
    rng = np.random.default_rng(0)
    names = [f"c{number}" for number in rng.zipf(1.2, 8000) % 800]
    frame = pd.DataFrame(
        {"name": names, "amount": rng.lognormal(5, 1, 8000), "items": rng.poisson(3, 8000)}
    )
    detector = fit(frame, novelty=False)
    worst = frame.iloc[np.argsort(detector.score_samples(frame))[:50]]
    assert sum(reason[0].column == "name" for reason in detector.explain(worst)) <= 2


def test_a_far_mode_of_numbers_gets_no_discount():
    x = normal(6000, 4)
    is_in_mode = np.arange(6000) % 14 == 0
    x[is_in_mode, 3] += 30
    detector = fit(x, novelty=False)
    assert is_in_mode[detector.predict(x) == -1].mean() > 0.8


@pytest.mark.parametrize(
    ("code", "n_broken", "novelty"),
    [(-999, 240, False), (-999, 240, True), (-999, 1000, False), (850.25, 240, False)],
)
def test_a_fault_s_code_is_never_normal_and_hides_nothing(code, n_broken, novelty):
    frame = pd.DataFrame(20 + 2 * normal(3000, 4), columns=list("abcd"))
    frame.loc[: n_broken - 1, "b"] = code
    with pytest.warns(UserWarning, match=f"codes of faults: {code} in 'b'"):
        detector = fit(frame, novelty)
    is_flagged = detector.predict(frame) == -1
    assert is_flagged[:n_broken].all()
    assert is_flagged[n_broken:].mean() < 0.035

    cdl.save(detector.model_, "model.safetensors")
    model = cdl.load("model.safetensors")
    new = pd.DataFrame({"a": 20.0, "b": [code, 35, 20], "c": 20.0, "d": 20.0})
    assert model.predict(new).tolist() == [-1, -1, 1]
    (fault,) = model.explain(new[:1])[0]
    assert (fault.column, fault.value) == ("b", code)
    assert 18 < fault.expected < 22


@pytest.mark.parametrize("n_customers", [40, 600])
@CLEAN_OR_NOT
def test_ids_and_names_do_not_lead(novelty, n_customers):
    rng = np.random.default_rng(0)
    customers = rng.zipf(1.3, 4000) % n_customers
    frame = pd.DataFrame(
        {
            "customer_id": [f"C{number}" for number in customers],
            "customer": [f"Name {7 * number % (n_customers - 1)}" for number in customers],
            "account_no": 1000 + customers,
            "items": rng.poisson(3, 4000),
            "price": rng.lognormal(3, 0.6, 4000),
        }
    )
    with pytest.warns(UserWarning, match="ids or names.*'customer_id', 'customer', 'account_no'"):
        detector = fit(frame, novelty)
    worst = frame.iloc[np.argsort(detector.score_samples(frame))[:50]]
    assert {reason[0].column for reason in detector.explain(worst)} <= {"items", "price"}
    assert "baseline_value" not in detector.summary_["held_out"]


def test_a_whole_price_that_an_id_determines_is_still_judged():
    rng = np.random.default_rng(0)
    products = rng.integers(30, size=2000)
    frame = pd.DataFrame(
        {"product_id": products, "price": 10 + 3 * products, "x": rng.random(2000)}
    )
    with pytest.warns(UserWarning, match="counts in them: 'product_id'.$"):
        detector = fit(frame, novelty=False)
    assert (detector.predict(frame[:20].assign(price=50_000)) == -1).all()
    assert (detector.predict(frame[:20].assign(product_id=50_000)) == -1).mean() < 0.3
