"""Sequences with wild values, gaps or nothing to go by, and the sizes of what a fit computes."""

import warnings
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

import cdl_lightning as cdl
from cdl_lightning.data.ragged import RaggedRows
from cdl_lightning.jobs.sequences import ridge, stages
from cdl_lightning.jobs.sequences.features import SequenceFeatures
from cdl_lightning.jobs.sequences.wild_values import believed_ranges, find_wild_values

pytestmark = pytest.mark.filterwarnings("ignore:.* sequences ha")

LENGTH = 100
STEPS = np.arange(LENGTH)


def waves(n, seed, length=LENGTH):
    """Two noisy channels of one wave, whose frequency is the class and whose phase is random."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 3
    phases = np.arange(length) * (0.4 + 0.15 * y[:, None]) + rng.uniform(0, 6, (n, 1))
    return np.sin(phases)[..., None] + 0.3 * rng.standard_normal((n, length, 2)), y


def bumps(n, seed):
    """A fixed curve, with a bump at a time that is the class."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 3
    bump = np.exp(-np.square((STEPS - 44 - 6 * y[:, None]) / 4))
    return 3 * np.sin(STEPS / 9) + bump + 0.1 * rng.standard_normal((n, LENGTH)), y


def changed(x, where, value):
    x = x.copy()
    x[where] = value
    return x


def one_in_each(x, value):
    steps = np.random.default_rng(2).integers(LENGTH, size=len(x))
    return changed(x, (np.arange(len(x)), steps, 0), value)


def fit(x, y):
    return cdl.SequenceClassifier(0, n_atoms=8).fit(x, y)


@pytest.fixture(scope="module")
def classifier():
    return fit(*waves(60, 0))


NEW, TRUTH = waves(45, 1)
DAMAGED = {
    "a fault code": one_in_each(NEW, -9999),
    "a spike": one_in_each(NEW, 60),
    "a huge value": one_in_each(NEW, 1e15),
    "many wild values": changed(NEW, np.s_[:, ::11], 1e5 * NEW[:, ::11]),
    "a run of one wild value": changed(NEW, np.s_[:, 20:80, 0], -1e4),
    "an inner gap": changed(NEW, np.s_[:, 25:70], np.nan),
    "a leading gap": changed(NEW, np.s_[:, :45], np.nan),
    "a trailing gap": changed(NEW, np.s_[:, 55:], np.nan),
    "a missing channel": changed(NEW, np.s_[..., 1], np.nan),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_damaged_sequences_score_near_clean_ones(classifier, damage):
    probabilities = classifier.predict_proba(DAMAGED[damage])
    assert probabilities[np.arange(len(TRUTH)), TRUTH].mean() > 0.85


def test_padding_in_front_changes_nothing(classifier):
    padded = np.pad(NEW, ((0, 0), (240, 0), (0, 0)), constant_values=np.nan)
    expected = classifier.predict_proba(NEW)
    np.testing.assert_allclose(classifier.predict_proba(padded), expected, atol=1e-4)


def test_events_at_fixed_times_keep_them_when_an_end_is_lost():
    model = fit(*bumps(60, 0))
    new, truth = bumps(45, 1)
    for lost in (np.s_[:, :25], np.s_[:, 75:], np.s_[:, 5:35]):
        assert model.score(changed(new, lost, np.nan), truth) > 0.95


def test_wild_values_are_named_and_a_saved_model_finds_them(classifier):
    classifier.save("model.safetensors")
    with pytest.warns(UserWarning, match="45 of 45 sequences have wild values"):
        probabilities = cdl.load("model.safetensors").predict_proba(DAMAGED["a spike"])
    np.testing.assert_array_equal(probabilities, classifier.predict_proba(DAMAGED["a spike"]))


def test_clean_sequences_get_no_note_at_any_gain_or_offset(classifier):
    with warnings.catch_warnings(action="error"):
        for x in (NEW, 30 * NEW, NEW + 50, NEW / 30):
            classifier.predict(x)
    assert classifier.summary_["notes"] == []


@pytest.mark.parametrize("value", [-9999, 1e7, 150])
def test_wild_values_in_training_are_left_out_with_a_note(classifier, value):
    x, y = waves(60, 0)
    with pytest.warns(UserWarning, match="60 of 60 sequences have wild values"):
        model = fit(one_in_each(x, value), y)
    assert "wild values" in model.summary_["notes"][0]
    spread = classifier.model_.head.spread
    torch.testing.assert_close(model.model_.head.spread, spread, rtol=0.02, atol=0)
    assert model.score(NEW, TRUTH) == 1


@pytest.mark.parametrize("height", [20, 5000])
@pytest.mark.parametrize("meaning", ["presence", "time", "sign", "spacing"])
def test_spikes_that_tell_the_class_are_believed_beside_fault_codes(height, meaning):
    x = np.random.default_rng(0).standard_normal((40, LENGTH, 1))
    y = np.arange(40) % 2
    steps = 20 + np.arange(40) // 2 + (40 * y if meaning == "time" else 0)
    factors = {"presence": y, "time": 1, "sign": 2 * y - 1, "spacing": 1}[meaning]
    if meaning == "spacing":
        x[np.arange(40), steps + 25 + 10 * y, 0] += height
        steps -= 10 * y
    x[np.arange(40), steps, 0] += height * factors
    x[::3, 5] = -9999
    raw = torch.from_numpy(x)
    is_wild = find_wild_values(raw, ~raw.isnan(), believed_ranges(raw, y))
    assert torch.equal(is_wild, raw == -9999)


def test_a_peak_that_most_sequences_have_is_believed_and_a_stray_one_is_not():
    x = torch.randn(100, LENGTH, 2, generator=torch.Generator().manual_seed(0))
    x[:, 30, 0] += 100
    x[0, 30, 1] += 100
    highest = believed_ranges(x, None)[1]
    assert highest[0] > 100 and highest[1] < 10


def test_the_clusterer_leaves_out_wild_values_and_gives_a_constant_the_prior():
    x, y = waves(60, 0)
    clusterer = cdl.DictionaryClusterer(n_clusters=3, n_atoms=8, random_state=0)
    clusterer.fit(one_in_each(x, -9999))
    assert len(set(zip(clusterer.labels_, y, strict=True))) == 3
    assert "wild values" in clusterer.summary_["notes"][0]
    np.testing.assert_allclose(clusterer.predict_proba([np.ones((LENGTH, 2))]), 1 / 3)


@pytest.mark.parametrize(
    ("sequence", "note"),
    [
        (np.zeros((LENGTH, 2)), "silence or a constant"),
        (5 + 1e-7 * NEW[0], "silence or a constant"),
        (changed(np.zeros((LENGTH, 2)), 7, 1e6), "silence or a constant"),
        (np.full((LENGTH, 2), np.nan), "no values"),
        (np.full((LENGTH, 2), -9999), "no values"),
        (NEW[0, :4], "far fewer observed steps"),
        (changed(NEW[0], np.s_[3:-3], np.nan), "far fewer observed steps"),
    ],
)
def test_a_sequence_with_nothing_to_go_by_gets_the_prior(classifier, sequence, note):
    with pytest.warns(UserWarning, match=f"1 of 2 sequences has .*{note}"):
        probabilities = classifier.predict_proba([sequence, NEW[1]])
    np.testing.assert_allclose(probabilities[0], 1 / 3)
    assert probabilities[1].max() > 0.9


def test_a_gap_is_filled_after_training_on_too_few_sequences_for_any_axis():
    model = fit(*waves(3, 0))
    assert np.isfinite(model.predict_proba(DAMAGED["an inner gap"])).all()


def test_a_class_may_be_constant_or_short():
    x, y = waves(45, 0)
    kinds = [lambda wave: wave, lambda wave: 0 * wave + wave[0], lambda wave: wave[:6]]
    sequences = [kinds[kind](wave) for wave, kind in zip(x, y, strict=True)]
    assert fit(sequences, y).predict_proba(sequences)[np.arange(45), y].min() > 0.6


def test_silence_and_a_click_of_sound_get_the_prior(command):
    rng = np.random.default_rng(0)
    times = np.arange(4000) / 8000
    for name, pitch in (("low", 400), ("high", 1500)):
        Path("train", name).mkdir(parents=True)
        for number in range(10):
            tone = 0.5 * np.sin(2 * np.pi * pitch * times) + 0.02 * rng.standard_normal(4000)
            soundfile.write(Path("train", name, f"{number}.wav"), tone, 8000)
    Path("new").mkdir()
    for name, sound in (("silent", 0 * tone), ("offset", 0 * tone + 0.1), ("click", tone[:160])):
        soundfile.write(f"new/{name}.wav", sound, 8000, subtype="FLOAT")
    data = cdl.VectorDataModule(path="train")
    model = cdl.Recipe(n_atoms=8).fit_quietly(data.dataset, data.options)
    cdl.save(model, "model.safetensors")
    command("predict", "model.safetensors", "new", "--out=answers.csv")
    np.testing.assert_allclose(pd.read_csv("answers.csv").probability, 0.5)


def test_a_channel_that_was_constant_in_training_may_move_but_not_to_a_fault_code():
    ranges = believed_ranges(torch.zeros(5, 10, 1), None)
    x = torch.tensor([0, 0, 1, 1, -9999.0]).view(1, -1, 1)
    assert torch.equal(find_wild_values(x, ~x.isnan(), ranges), x == -9999)


@pytest.mark.parametrize("task", ["classify", "cluster"])
def test_one_long_sequence_does_not_pad_the_others(monkeypatch, task):
    x, y = waves(120, 0, length=40)
    sequences = [*x[:50], waves(3, 1, length=5000)[0][2], *x[51:]]
    sizes = []
    read = RaggedRows.__getitem__

    def counted(source, index):
        sizes.append(len(index) * source.shape[1])
        return read(source, index)

    monkeypatch.setattr(RaggedRows, "__getitem__", counted)
    if task == "classify":
        labels = fit(sequences, y).predict(sequences)
    else:
        labels = cdl.DictionaryClusterer(3, n_atoms=8, random_state=0).fit(sequences).labels_
    assert max(sizes) <= 4 * sum(sequence.size for sequence in sequences)
    assert pd.crosstab(labels, y).max(axis=1).sum() >= 115


def test_many_sequences_take_only_small_eigendecompositions_and_few_features_at_once(monkeypatch):
    monkeypatch.setattr(stages, "_MAX_COMPARED_SAMPLES", 60)
    kernel_sizes = []
    feature_rows = []
    solve = ridge._solve_for_each_penalty
    features = SequenceFeatures.features

    def counted_solve(kernel, targets):
        kernel_sizes.append(len(kernel))
        return solve(kernel, targets)

    def counted_features(extractor, x, mask):
        feature_rows.append(len(x))
        return features(extractor, x, mask)

    monkeypatch.setattr(ridge, "_solve_for_each_penalty", counted_solve)
    model = fit(*waves(400, 0, length=40))
    monkeypatch.setattr(SequenceFeatures, "features", counted_features)
    assert model.score(*waves(600, 1, length=40)) > 0.98
    assert max(kernel_sizes) <= 60 and max(feature_rows) <= 256


def test_the_gram_matrix_from_strips():
    blocks = [torch.randn(600, 5), torch.randn(600, 3)]
    expected = 2 * blocks[0] @ blocks[0].T + 0.5 * blocks[1] @ blocks[1].T
    torch.testing.assert_close(ridge._weighted_gram(blocks, torch.tensor([2, 0.5])), expected)


def test_both_fits_of_many_sequences_share_one_comparison_and_each_part_s_gram_matrix(monkeypatch):
    monkeypatch.setattr(stages, "_MAX_SAMPLES_AT_ONCE", 100)
    monkeypatch.setattr(stages, "_MAX_COMPARED_SAMPLES", 30)
    comparisons = Mock(wraps=ridge._candidates)
    grams = Mock(wraps=ridge._weighted_gram)
    monkeypatch.setattr(ridge, "_candidates", comparisons)
    monkeypatch.setattr(ridge, "_weighted_gram", grams)
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=180)
    x = np.sin(np.arange(40) * (0.3 + 0.4 * y[:, None])) + 0.3 * rng.standard_normal((180, 40))
    classifier = cdl.SequenceClassifier(n_atoms=8, random_state=0).fit(x[:120], y[:120])
    assert (comparisons.call_count, grams.call_count) == (1, 2)
    assert classifier.score(x[120:], y[120:]) == 1


def test_held_out_labels_reach_only_the_refit_of_many_sequences(monkeypatch):
    monkeypatch.setattr(stages, "_MAX_SAMPLES_AT_ONCE", 100)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((240, 40))
    y = rng.integers(2, size=len(x))
    fits = Mock(wraps=stages._Regressions)
    monkeypatch.setattr(stages, "_Regressions", fits)
    classifier = cdl.SequenceClassifier(n_atoms=8, random_state=0).fit(x, y)
    assert classifier.model_.summary["held_out"]["value"] < 0.7
    of_training, of_everything = fits.call_args.args
    assert classifier.model_.head.coefficients.equal(of_everything.coefficients)
    assert not of_training.coefficients.equal(of_everything.coefficients)
