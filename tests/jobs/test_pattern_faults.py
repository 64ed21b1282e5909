"""Bursts, another gain, inexact beats and periodic signals give one event for each pattern."""

import warnings

import numpy as np
import pytest
from scipy.signal import correlate, lfilter

from cdl_lightning import ConvDictionaryLearner

PATTERN = np.hanning(24) * np.sin(0.8 * np.arange(24))
STARTS = np.arange(100, 10000, 100)
BURST_STARTS = (2060, 5060, 8060)


def recording(noise=0.05, starts=STARTS, seed=0):
    impulses = np.zeros(10000)
    impulses[starts] = 1
    clean = np.convolve(impulses, PATTERN)[:10000]
    return clean + np.random.default_rng(seed).normal(0, noise, 10000)


def with_bursts(x, height, length, colour=0.0):
    rng = np.random.default_rng(1)
    x = x.copy()
    for start in BURST_STARTS:
        noise = lfilter([(1 - colour**2) ** 0.5], [1, -colour], rng.normal(size=length))
        x[start : start + length] += height / 2 * noise
    return x


@pytest.fixture(scope="module")
def learner():
    return ConvDictionaryLearner(1, 32, random_state=0).fit(recording())


@pytest.mark.parametrize(
    ("height", "length", "colour"), [(4, 10, 0), (12, 10, 0), (12, 100, 0), (8, 100, 0.8)]
)
def test_bursts_are_not_learned_and_hide_only_the_events_in_them(height, length, colour):
    x = with_bursts(recording(), height, length, colour)
    with pytest.warns(UserWarning, match="do not repeat"):
        learner = ConvDictionaryLearner(1, 32, random_state=0).fit(x)
    assert "do not repeat" in learner.summary_["notes"][0]
    correlations = correlate(learner.components_[0, :, 0], PATTERN / np.linalg.norm(PATTERN))
    assert abs(correlations).max() > 0.99

    with pytest.warns(UserWarning, match="3 loud stretch"):
        events = learner.events(x)
    is_clear = [not any(0 < start - b < length for b in BURST_STARTS) for start in STARTS]
    np.testing.assert_allclose(events["start"], STARTS[is_clear], atol=8)


@pytest.mark.parametrize("gain", [0.1, 0.5, 30])
def test_another_gain_gives_the_same_events_and_a_note(learner, gain):
    expected = learner.events(recording())
    with pytest.warns(UserWarning, match=f"about {gain} times the scale"):
        events = learner.events(gain * recording())
    np.testing.assert_array_equal(events["start"], expected["start"])
    np.testing.assert_allclose(events["amplitude"], gain * expected["amplitude"], rtol=1e-3)


@pytest.mark.parametrize(("noise", "n_events"), [(0.05, 0), (0.05, 3), (0.002, 99), (0.2, 99)])
def test_other_noise_or_fewer_events_are_no_other_gain(learner, noise, n_events):
    with warnings.catch_warnings(action="error"):
        assert len(learner.events(recording(noise, STARTS[:n_events], seed=1))) == n_events


def test_faint_noise_is_not_scaled_up_into_events():
    periodic = np.tile(np.r_[PATTERN, np.zeros(6)], 100)
    learner = ConvDictionaryLearner(1, 28, random_state=0).fit(periodic)
    with pytest.warns(UserWarning, match="times the scale"):
        assert len(learner.events(recording(0.001, starts=[]))) <= 1


def test_beats_that_fall_between_samples_give_one_event_each():
    steps = np.arange(80) - np.random.default_rng(0).uniform(20, 24, (100, 1))
    beats = np.exp(-(steps**2) / 1.5) + 0.2 * np.exp(-((steps - 30) ** 2) / 40)
    x = beats.ravel() + np.random.default_rng(1).normal(0, 0.003, beats.size)
    assert len(ConvDictionaryLearner(1, 64, random_state=0).fit(x).events(x)) == 100


@pytest.mark.parametrize("seed", range(4))
def test_a_nearly_noiseless_periodic_signal_is_fitted_exactly(seed):
    x = np.tile(np.exp(-((np.arange(50) - 25) ** 2) / 30), 80)
    x += np.random.default_rng(seed).normal(0, 0.001, len(x))
    learner = ConvDictionaryLearner(1, 40, random_state=seed).fit(x)
    assert len(learner.events(x)) == 80
    assert np.std(learner.reconstruct(x) - x) < 0.02 * x.std()


def test_a_huge_sample_in_a_new_recording_is_refused(learner):
    with pytest.raises(ValueError, match=r"row 10000, column 0 is 3e\+38"):
        learner.events(np.r_[recording(), 3e38])
