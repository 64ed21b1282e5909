"""Planted atoms and events come back, also from untidy recordings."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import linear_sum_assignment
from scipy.signal import correlate, lfilter
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from cdl_lightning.jobs.patterns.estimator import ConvDictionaryLearner

TIME = np.arange(3000)[:, None]


def planted(n_atoms=3, length=32, channels=2, gap=80, noise=0.1, smooth=1.5, seed=0):
    """Six recordings, their atoms, and their events as (recording, start, atom, amplitude)."""
    rng = np.random.default_rng(seed)
    atoms = gaussian_filter1d(rng.standard_normal((n_atoms, length, channels)), smooth, axis=1)
    atoms *= np.hanning(length)[:, None]
    atoms /= np.linalg.norm(atoms, axis=(1, 2), keepdims=True)
    x, events = noise * rng.standard_normal((6, len(TIME), channels)), []
    for _ in range(6 * len(TIME) // gap):
        events.append((*rng.integers([6, len(TIME) - length, n_atoms]), rng.uniform(1, 3)))
        i, start, k, amplitude = events[-1]
        x[i, start : start + length] += amplitude * atoms[k]
    return x, atoms, events


def lagged(found, atom):
    return correlate(found, atom)[:, atom.shape[1] - 1]


def match(found, atoms):
    found = found / np.linalg.norm(found, axis=(1, 2), keepdims=True)
    table = np.array([[lagged(f, atom).max() for f in found] for atom in atoms])
    return table[linear_sum_assignment(-table)].mean()


def fit(x, atoms):
    return ConvDictionaryLearner(*atoms.shape[:2], random_state=0).fit(x)


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"n_atoms": 1},
        {"n_atoms": 8, "gap": 40},
        {"length": 80, "smooth": 6, "gap": 120},
        {"gap": 20},
        {"noise": 0},
        {"noise": 0.22},
        *({"channels": 1, "n_atoms": 4, "seed": seed} for seed in range(4)),
    ],
    ids=str,
)
def test_planted_atoms_come_back(sizes):
    x, atoms, _ = planted(**sizes)
    found = fit(x, atoms).components_
    assert found.shape == atoms.shape and match(found, atoms) > 0.99
    np.testing.assert_allclose(np.linalg.norm(found, axis=(1, 2)), 1)


def test_events_have_the_planted_times_and_amplitudes():
    x, atoms, truth = planted()
    learner = fit(1000 * x[:4], atoms)
    events = pd.DataFrame(learner.events(1000 * x))
    assert events.equals(events.sort_values(["recording", "start"]))
    amplitudes = events.set_index(["recording", "start", "atom"]).amplitude / 1000
    tables = [np.array([lagged(f, atom) for f in learner.components_]) for atom in atoms]
    best = [np.unravel_index(table.argmax(), table.shape) for table in tables]
    errors = [
        amplitudes.get((i, start + 31 - best[k][1], best[k][0]), 0) - amplitude
        for i, start, k, amplitude in truth
    ]
    assert np.mean(np.abs(errors) < 0.3) > 0.9 and len(events) < 1.05 * len(truth)


def untidy(fault, x):
    rng = np.random.default_rng(1)
    return {
        "offset": x + 1e7,
        "drift": x + 3 * np.sin(TIME / 200) + TIME / 100,
        "missing": np.where(rng.random(x.shape) < 0.2, np.nan, x + 5),
        "gaps": np.where(TIME % 700 < 150, np.nan, x + 5),
        "wild": np.where(rng.random(x.shape) < 0.002, 1e9, x),
        "coloured": x + lfilter([0.07], [1, -0.7], rng.standard_normal(x.shape), axis=1),
        "unequal": [recording[: 3000 - 411 * i] + 10 * i for i, recording in enumerate(x)],
    }[fault]


@pytest.mark.parametrize(
    "fault", ["offset", "drift", "missing", "gaps", "wild", "coloured", "unequal"]
)
def test_untidy_recordings(fault):
    x, atoms, truth = planted()
    learner = fit(x := untidy(fault, x), atoms)
    assert match(learner.components_, atoms) > 0.99
    assert 0.6 < len(learner.events(x)) / len(truth) < 1.1


def test_a_rare_strong_pattern_does_not_hide_a_frequent_weak_one():
    weak = np.hanning(32) * np.sin(np.arange(32) * 1.5)
    atoms = np.stack([weak, np.hanning(32) * np.linspace(-1, 1, 32)])[..., None]
    atoms /= np.linalg.norm(atoms, axis=(1, 2), keepdims=True)
    x = np.random.default_rng(0).normal(0, 0.02, (300, 40, 1))
    for beat in range(300):
        x[beat, beat % 7 :][:32] += atoms[0] if beat % 10 else 5 * atoms[1]
    learner = fit(x := x.ravel(), atoms)
    assert np.bincount(learner.events(x)["atom"]).tolist() == [30, 270]


def test_a_burst_is_not_learned():
    x, atoms, _ = planted()
    x[2, 1000:1020] = -999
    assert match(fit(x, atoms).components_, atoms) > 0.99


def test_units_and_useless_channels():
    x, atoms, _ = planted()
    units, noise = np.array([1e-6, 1e3]), np.random.default_rng(1).normal(0, 1e4, x[..., :1].shape)
    found = fit(np.dstack([x * units, noise, 0 * noise + 7, np.nan * noise]), atoms).components_
    assert match(found[..., :2] / units, atoms) > 0.99 and not found[..., 2:].any()


def test_reconstruct_removes_noise_and_fills_holes():
    x, atoms, _ = planted()
    x, clean = x + TIME / 500, x - planted(gap=10**6)[0] + TIME / 500
    x[:, ::10] = np.nan
    learner = fit(x, atoms)
    error = learner.reconstruct(x) - clean
    assert error.std() < 0.04 and error[:, ::10].std() < 0.04
    assert [r.shape for r in learner.reconstruct([x[0, :40], x[1]])] == [(40, 2), (3000, 2)]


def test_one_recording_in_any_form_repeats_exactly():
    x, atoms, _ = planted(channels=1)
    learner = fit(x[0], atoms)
    for form in (x[0, :, 0], x[0, :, 0].tolist(), pd.DataFrame(x[0], columns=["a"]), x[:1], [x[0]]):
        other = pickle.loads(pickle.dumps(clone(learner).fit(form)))
        np.testing.assert_array_equal(other.components_, learner.components_)
        assert np.shape(other.reconstruct(form)) == np.shape(form)
    assert len(learner.events(np.zeros(100))) == len(learner.events(np.full(100, np.nan))) == 0


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((3, 500)), "axes swapped"),
        (np.ones((2, 40, 500)), "axes swapped"),
        ([np.arange(50), np.arange(5)], "recording 1 .* atom_length=10"),
        (np.ones((0, 50, 2)), r"\(0, 50, 2\)"),
        ([np.ones((50, 2)), np.ones((50, 3))], "recording 1: .* 3 channel"),
        (np.r_[np.ones(50), np.inf], "must be finite"),
        (np.r_[np.arange(50) % 7, [3e38] * 3], r"row 50, column 0 is 3e\+38"),
        (np.full(100, np.nan), "no patterns"),
        (np.arange(500), "no patterns"),
    ],
)
def test_bad_recordings(x, message):
    with pytest.raises(ValueError, match=message):
        ConvDictionaryLearner(2, 10).fit(x)


def test_bad_use():
    with pytest.raises(ValueError, match="atom_length must be a whole number"):
        ConvDictionaryLearner(2, 0.5).fit(TIME)
    with pytest.raises(NotFittedError):
        ConvDictionaryLearner(2, 10).events(TIME)


@pytest.mark.parametrize(
    ("pattern", "count"), [(np.hanning(12), 4), (np.array([0.3, 1, -0.6]), 99)]
)
def test_few_or_sharp_events_in_plain_noise_are_no_artefacts(pattern, count):
    rng, x = np.random.default_rng(0), np.zeros(10000)
    x[np.linspace(50, 9900, count).astype(int)] = 1
    x = np.convolve(x, pattern, "same") + rng.normal(0, 0.01, len(x))
    assert len(ConvDictionaryLearner(1, 16, 0).fit(x).events(x)) == count
