"""Saved models of format 7, and an index of format 2. Never regenerate them."""

from pathlib import Path

import numpy as np
import pytest

import cdl_lightning as cdl

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def answers():
    return dict(np.load(FIXTURES / "v7-answers.npz"))


@pytest.mark.parametrize(
    "name", ["pairs", "elastic-net", "group-lasso", "threshold", "simultaneous", "complex"]
)
def test_models_give_their_codes(answers, name):
    rows = answers["complex_rows" if name == "complex" else "rows"]
    if name == "simultaneous":
        rows = rows.reshape(3, 4, -1)
    codes = cdl.load(FIXTURES / f"v7-{name}.safetensors").encode(rows)
    np.testing.assert_allclose(codes.to_dense(), answers[name], atol=1e-5)


def test_patterns_of_images_give_their_reconstruction(answers):
    model = cdl.load(FIXTURES / "v7-image-patterns.safetensors")
    np.testing.assert_allclose(
        model.reconstruct(answers["image"]), answers["image-patterns"], atol=1e-3
    )


def test_an_index_of_pairs_gives_its_matches(answers):
    index = cdl.load(FIXTURES / "index-v2.safetensors")
    scores, rows = index.search(answers["rows"], k=3)
    np.testing.assert_allclose(scores, answers["scores"], atol=1e-5)
    np.testing.assert_array_equal(rows, answers["matches"])
    assert index.ids([7]).tolist() == ["r7"]
