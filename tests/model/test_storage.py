import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.datasets import load_digits

import cdl_lightning as cdl
from cdl_lightning.model.storage import describe

FIXTURES = Path(__file__).parents[1] / "fixtures"


def model(coder=None):
    return cdl.SimCDL(cdl.DictionaryLayer(4, 6, coder)).model


@pytest.mark.parametrize("name", ["classifier", "detector", "edges"])
def test_files_of_format_1_still_give_their_answers(name):
    """These files were saved by the first release. Never regenerate them."""
    saved, answers = (
        cdl.load(FIXTURES / f"v1-{name}.safetensors"),
        # A detector no longer knows its training rows, which are those of v1-answers.
        np.load(FIXTURES / ("v1-new-rows.npz" if name == "detector" else "v1-answers.npz")),
    )
    rows = answers[f"{name}_rows"]
    values = saved.anomaly_score(rows) if name == "detector" else saved.predict_proba(rows)
    np.testing.assert_allclose(values, answers[f"{name}_values"], atol=1e-6)
    np.testing.assert_array_equal(saved.predict(rows), answers[f"{name}_labels"])


@pytest.mark.parametrize(
    "coder", [cdl.OMP(2, 0.1), cdl.MatchingPursuit(3), cdl.Lasso(0.2, True), cdl.BasisPursuit()]
)
def test_coders_survive_the_file(coder):
    original, x = model(coder), torch.randn(5, 4)
    cdl.save(original, "m.safetensors")
    assert cdl.load("m.safetensors").layer.coder == coder
    assert torch.equal(cdl.load("m.safetensors").encode(x).values, original.encode(x).values)


def test_a_coder_of_one_s_own_is_never_imported():
    def project(x, atoms, mask):
        return x @ atoms.T

    cdl.save(model(project), "m.safetensors")
    with pytest.raises(ValueError, match=r"coder project.*coder=\.\.\."):
        cdl.load("m.safetensors")
    assert cdl.load("m.safetensors", coder=project).encode(torch.randn(1, 4)).values.shape == (1, 6)


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    cdl.save(model(), "m.safetensors")
    old = Path("m.safetensors").read_bytes()
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cdl.save(model(), "m.safetensors")
    assert [path.read_bytes() for path in Path().iterdir()] == [old]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("cut", "cut off"),
        ("pickle", "not a model file"),
        ("foreign", "not a cdl_lightning model"),
        ("newer", "version 8.*upgrade"),
        ("no atoms", "damaged"),
        ("wrong atoms", "checksum"),
    ],
)
def test_bad_files_are_named(damage, message):
    path, fields = Path("m.safetensors"), json.loads(describe(model())[0])
    fields["format_version"] += damage == "newer"
    tensors = {
        "other" if damage == "no atoms" else "atoms": torch.ones(
            6, 5 if damage == "wrong atoms" else 4
        )
    }
    safetensors.torch.save_file(
        tensors, path, None if damage == "foreign" else {"cdl_lightning": json.dumps(fields)}
    )
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:-9])
    if damage == "pickle":
        torch.save(tensors, path)
    with pytest.raises(ValueError, match=f"m.safetensors.*{message}"):
        cdl.load(path)


@pytest.mark.parametrize("name", ["table", "detector", "signals"])
def test_files_of_format_2_still_give_their_answers(name):
    """Never regenerate these either."""
    saved = cdl.load(FIXTURES / f"v2-{name}.safetensors")
    answers = np.load(FIXTURES / "v2-answers.npz")
    rows = answers["rows"]
    values = saved.anomaly_score(rows) if name == "detector" else saved.predict_proba(rows)
    np.testing.assert_allclose(values, answers[name], atol=1e-6)
    assert [column.kind for column in saved.schema.table] == ["number", "category", "date"]


def test_a_recording_s_detector_and_non_negative_atoms_of_format_2_still_give_their_answers():
    """Nor these."""
    answers = np.load(FIXTURES / "v2-more-answers.npz")
    scores = cdl.load(FIXTURES / "v2-series.safetensors").anomaly_score(answers["recording"])
    np.testing.assert_allclose(scores, answers["scores"], rtol=1e-3, atol=1e-3)
    codes = cdl.load(FIXTURES / "v2-non-negative.safetensors").encode(answers["rows"])
    np.testing.assert_allclose(codes.to_dense(), answers["codes"], atol=1e-5)


def test_a_checkpoint_of_format_1_holds_the_model_that_was_saved_beside_it():
    x, path = np.random.default_rng(0).standard_normal((9, 5)), FIXTURES / "v1-final.ckpt"
    expected = cdl.load(FIXTURES / "v1-final.safetensors").predict_proba(x)
    for opened in (cdl.load(path), cdl.SimCDL.load_from_checkpoint(path).model):
        np.testing.assert_array_equal(opened.predict_proba(x), expected)


@pytest.mark.parametrize("name", ["classifier", "detector", "edges"])
def test_a_migrated_model_is_saved_whole(name):
    old = cdl.load(FIXTURES / f"v1-{name}.safetensors")
    cdl.save(old, "m.safetensors")
    new, rows = cdl.load("m.safetensors"), np.load(FIXTURES / "v1-answers.npz")[f"{name}_rows"]
    np.testing.assert_array_equal(new.predict(rows), old.predict(rows))
    assert new.summary == old.summary and new.summary["held_out"] and new.schema == old.schema


def test_damage_anywhere_in_a_file_is_refused():
    cdl.save(cdl.load(FIXTURES / "v1-classifier.safetensors"), "m.safetensors")
    whole, rng = Path("m.safetensors").read_bytes(), np.random.default_rng(0)
    for place in rng.choice([i for i, byte in enumerate(whole) if byte != ord(" ")], 150):
        Path("m.safetensors").write_bytes(
            whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        )
        with pytest.raises(ValueError, match=r"m\.safetensors"):
            cdl.load("m.safetensors")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("spread", 0, "NaN"), ("offsets", np.nan, "NaN"), ("atoms", np.nan, "finite")],
)
def test_an_old_file_that_would_answer_nan_is_refused(name, value, message):
    with safetensors.safe_open(path := FIXTURES / "v1-classifier.safetensors", "pt") as file:
        tensors, header = safetensors.torch.load(path.read_bytes()), file.metadata()
    safetensors.torch.save_file(tensors | {name: tensors[name] * value}, "m.safetensors", header)
    with pytest.raises(ValueError, match=message):
        cdl.load("m.safetensors")


def test_a_pickle_holds_nothing_that_answers_have_cached():
    x, y = load_digits(n_class=3, return_X_y=True)
    fitted = cdl.DictionaryClassifier(random_state=0).fit(x, y).model_
    cdl.save(fitted, "model.safetensors")
    opened = cdl.load("model.safetensors")
    size = len(pickle.dumps(opened))

    probabilities = opened.predict_proba(x)
    opened.encode(x)
    assert len(pickle.dumps(opened)) == pytest.approx(size, rel=0.01)
    assert len(pickle.dumps(fitted)) == pytest.approx(size, rel=0.01)
    unpickled = pickle.loads(pickle.dumps(opened))
    np.testing.assert_array_equal(unpickled.predict_proba(x), probabilities)
