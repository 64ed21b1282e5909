"""Saved files of format 4 keep their answers. Never regenerate them after their release."""

from pathlib import Path

import numpy as np
import pytest

import cdl_lightning as cdl

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["signed", "non-negative"])
def test_a_saved_shortlist_still_gives_its_codes(name):
    model = cdl.load(FIXTURES / f"v4-shortlist-{name}.safetensors")
    answers = np.load(FIXTURES / "v4-answers.npz")
    assert model.layer.coder == cdl.ShortlistOMP(5, 3, non_negative=name != "signed")
    np.testing.assert_allclose(model.encode(answers["rows"]).to_dense(), answers[name], atol=1e-6)


@pytest.mark.parametrize("name", ["table", "table-clusters", "sequence-clusters"])
def test_heads_of_format_4_give_their_answers_also_when_saved_again(name):
    answers = np.load(FIXTURES / "v4-head-answers.npz")
    rows = answers[f"{name}_rows"]
    migrated = cdl.load(FIXTURES / f"v4-{name}.safetensors")
    cdl.save(migrated, "again.safetensors")
    for model in (migrated, cdl.load("again.safetensors")):
        np.testing.assert_allclose(model.predict_proba(rows), answers[f"{name}_values"], atol=1e-4)
        if f"{name}_codes" in answers:
            codes = model.encode(rows).to_dense()
            np.testing.assert_allclose(codes, answers[f"{name}_codes"], atol=1e-6)
        scores = model.evaluate(rows, model.predict(rows))
        assert ("adjusted_mutual_information" in scores) == name.endswith("clusters")
