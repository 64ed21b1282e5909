"""The masked entries of an np.ma array are missing values, or else are refused by name."""

import numpy as np
import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.data.labels import encode_labels
from cdl_lightning.jobs.sequences.reading import from_memory
from cdl_lightning.reading import Layout

RNG = np.random.default_rng(0)
CLEAN = RNG.normal(size=(40, 12))
IS_HIDDEN = RNG.random(CLEAN.shape) < 0.05
MASKED = np.ma.masked_equal(np.where(IS_HIDDEN, -9999, CLEAN), -9999)
WITH_NAN = np.where(IS_HIDDEN, np.nan, CLEAN)


def test_an_estimator_and_its_model_take_masks_as_nan():
    learner = cdl.DictionaryLearner(n_atoms=6, sparsity=2, random_state=0).fit(MASKED)
    twin = cdl.DictionaryLearner(n_atoms=6, sparsity=2, random_state=0).fit(WITH_NAN)
    np.testing.assert_array_equal(learner.components_, twin.components_)
    expected = learner.model_.anomaly_score(WITH_NAN)
    for x in (MASKED, list(MASKED)):
        np.testing.assert_array_equal(learner.model_.anomaly_score(x), expected)


def test_sequences_take_masks_as_nan():
    for x in (MASKED, list(MASKED)):
        np.testing.assert_array_equal(from_memory(x, Layout()).rows[np.arange(40)], WITH_NAN)


def test_masked_labels_are_absent():
    for labels in ([3, 9, 5], ["a", "x", "b"]):
        y = np.ma.array(labels, mask=[False, True, False])
        assert encode_labels(y).targets.tolist() == [0, -1, 1]


def test_the_layer_hides_masked_entries():
    layer = cdl.DictionaryLayer.from_atoms(CLEAN[:20], cdl.OMP(2))
    assert torch.equal(layer(MASKED), layer(CLEAN, ~IS_HIDDEN))
    assert torch.equal(layer.encode(MASKED).to_dense(), layer(CLEAN, ~IS_HIDDEN))


def test_inpainting_fills_masked_entries():
    expected = cdl.inpaint(CLEAN, ~IS_HIDDEN, dictionary="dct", patch=4)
    for mask in (None, np.ones(CLEAN.shape, bool)):
        np.testing.assert_allclose(cdl.inpaint(MASKED, mask, dictionary="dct", patch=4), expected)


def test_masks_are_refused_where_nothing_may_be_missing():
    layer = cdl.DictionaryLayer.from_atoms(CLEAN[:12])
    for call in (
        lambda: cdl.denoise(MASKED),
        lambda: layer.decode(MASKED),
        lambda: cdl.DictionaryLayer.from_atoms(MASKED),
        lambda: cdl.SparseIndex().fit(MASKED),
        lambda: cdl.DictionaryClassifier().fit(CLEAN, np.arange(40) % 2, MASKED.ravel()[:40] ** 2),
    ):
        with pytest.raises(ValueError, match="masked"):
            call()
