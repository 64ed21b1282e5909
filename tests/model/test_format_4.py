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
