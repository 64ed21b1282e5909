"""An index that is fitted on pairs, or made from a model."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import normalize

import cdl_lightning as cdl


def found(index, queries):
    return (index.search(queries)[1] == np.arange(len(queries))[:, None]).any(1).mean()


def test_an_index_of_pairs_finds_partners_also_when_saved(pairs):
    x, partners = pairs(1500)
    queries, stored = pairs(150, seed=1)
    index = cdl.SparseIndex(8, random_state=0).fit(x, paired=partners).add(stored)
    plain = cdl.SparseIndex(8, random_state=0).fit(x).add(stored)
    fitted = cdl.SparseIndex(8, random_state=0).fit(x, paired=partners)
    assert fitted.codec is fitted.add(pairs(2000, seed=2)[0]).codec
    assert found(index, queries) > 0.9 > 0.4 > found(plain, queries)
    held_out = index.summary_["held_out"]
    assert held_out["value"] == pytest.approx(found(index, queries), abs=0.06)
    assert held_out["baseline_value"] < 0.4

    index.save("index.safetensors")
    opened = cdl.load("index.safetensors")
    assert opened.summary_ == index.summary_
    np.testing.assert_array_equal(opened.search(queries), index.search(queries))
    assert opened.codec.cosine_exponent == 0
    np.testing.assert_array_equal(opened.search(50 * queries)[1], index.search(queries)[1])
    scores, rows = opened.search(stored, k=1, rerank=stored)
    assert (rows[:, 0] == np.arange(150)).all() and scores.min() > 0.9999


def test_rows_of_kinds_that_no_pair_shows_are_stored_and_found(digits):
    x, y, new, truth = digits
    members = [np.flatnonzero(y == label) for label in range(5)]
    first, second = (
        np.concatenate([rows[: len(rows) // 2 * 2] for rows in members]).reshape(-1, 2).T
    )
    with pytest.warns(UserWarning, match="Only .* partner"):
        index = cdl.SparseIndex(8, random_state=0).fit(x[first], paired=x[second])
    in_two_steps = copy.copy(index).add(x[:1])
    with pytest.warns(UserWarning, match="rows are unlike"):
        in_two_steps.add(x[1:])
    old_atoms, new_atoms = (
        (y[filled.search(new[truth >= 5], k=1)[1][:, 0]] == truth[truth >= 5]).mean()
        for filled in (in_two_steps, index.add(x))
    )
    assert 0.82 < old_atoms < new_atoms - 0.03


def test_partners_that_do_not_match_are_refused(pairs):
    x, partners = pairs(50)
    for wrong, message in [
        (partners[1:], "50 rows but paired has 49"),
        (partners[:, 1:], "32 features but paired has 31"),
        (partners * (np.arange(50) != 7)[:, None], "paired row 7 is all zeros"),
    ]:
        with pytest.raises(ValueError, match=message):
            cdl.SparseIndex().fit(x, paired=wrong)


@pytest.fixture(scope="module")
def model(digits):
    """Its 100 atoms are no power of two, and it centres the rows."""
    return cdl.DictionaryLearner(100, steps=0, random_state=0).fit(digits[0]).model_


@pytest.mark.parametrize("n_first_rows", [1, 900])
def test_an_index_of_a_model_finds_the_neighbours_of_preprocessed_rows(digits, model, n_first_rows):
    x, _, queries, _ = digits
    cdl.SparseIndex.from_model(model).save("empty.safetensors")
    index = cdl.load("empty.safetensors").add(x[:n_first_rows]).add(x[n_first_rows:])
    with pytest.raises(ValueError, match="fit would replace"):
        cdl.SparseIndex.from_model(model).fit(x)
    torch.testing.assert_close(index.codec.atoms[:100], model.atoms.float())

    stored, asked = (normalize(model.preprocessor(torch.tensor(z))[0]) for z in (x, queries))
    scores, rows = index.search(queries, k=3)
    cosines = asked @ stored.T
    assert np.abs(scores - np.take_along_axis(cosines, rows, 1)).mean() < 0.015
    assert (rows == cosines.argmax(1)[:, None]).any(1).mean() > 0.97


def test_the_first_rows_tune_the_levels_once(digits, model):
    x = torch.tensor(digits[0])
    index = cdl.SparseIndex.from_model(model, bytes_per_row=16)
    made_up = index.codec
    tuned = index.add(x).codec
    assert index.add(x).codec is tuned
    rows = torch.nn.functional.normalize(model.preprocessor(x)[0])
    before, after = (codec.encode(rows).errors.mean() for codec in (made_up, tuned))
    assert after < 0.95 * before


def test_an_index_of_a_model_with_a_network_opens_with_one_like_it(digits, trainer):
    def network():
        return torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.Tanh())

    x = digits[0] / 16
    module = cdl.SimCDL(cdl.DictionaryLayer(16, 32), encoder=network())
    trainer(max_epochs=1).fit(module, cdl.VectorDataModule(x))
    index = cdl.SparseIndex.from_model(module.model).add(x)
    index.save("index.safetensors")
    with pytest.raises(ValueError, match="encoder="):
        cdl.load("index.safetensors")
    opened = cdl.load("index.safetensors", encoder=network())
    np.testing.assert_array_equal(opened.search(x[:9]), index.search(x[:9]))


def test_a_model_that_cannot_serve_is_refused(wine):
    with pytest.raises(ValueError, match="no dictionary"):
        cdl.SparseIndex.from_model(cdl.DictionaryClassifier().fit(wine[0], wine[1]))
    frame = pd.DataFrame({"a": wine[0][:, 0], "b": np.array(["x", "y", "z"])[wine[1]]})
    with pytest.raises(ValueError, match="categories"):
        cdl.SparseIndex.from_model(cdl.DictionaryLearner(steps=0).fit(frame))
    with pytest.raises(TypeError, match="not a str"):
        cdl.SparseIndex.from_model("run")


def test_the_command_takes_pairs_or_a_model(command, pairs, digits, model, monkeypatch):
    monkeypatch.setattr("cdl_lightning.search.index._MOST_SAMPLE_ROWS", 1000)
    x, partners = pairs(700)
    pd.DataFrame(x).add_prefix("document").to_csv("x.csv", index=False)
    pd.DataFrame(partners).add_prefix("query").to_csv("partners.csv", index=False)
    command("index", "x.csv", "--paired", "partners.csv", "--out", "pairs.safetensors")
    assert found(cdl.load("pairs.safetensors"), partners) > 0.75
    np.save("short.npy", partners[1:])
    with pytest.raises(SystemExit, match=r"x\.csv has 700 rows but short\.npy has 699"):
        command("index", "x.csv", "--paired", "short.npy", "--out", "other.safetensors")

    cdl.save(model, "model.safetensors")
    np.save("digits.npy", digits[0])
    command("index", "digits.npy", "--model", "model.safetensors", "--out", "digits.safetensors")
    lines = command("search", "digits.safetensors", "digits.npy", "-k", 1).splitlines()[1:]
    expected = cdl.SparseIndex.from_model(model).add(digits[0]).search(digits[0], k=1)[0]
    np.testing.assert_allclose(
        [float(line.split(",")[3]) for line in lines], expected[:, 0], atol=1e-4
    )
