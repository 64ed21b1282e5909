"""Each step of the learner of patterns, against a formula or a planted case."""

import numpy as np
import pytest
import torch

from cdl_lightning.dictionary.convolution import pursue
from cdl_lightning.jobs.patterns import learning, update
from cdl_lightning.jobs.patterns.decomposition import Decomposition
from cdl_lightning.jobs.patterns.estimator import ConvDictionaryLearner
from cdl_lightning.jobs.patterns.pieces import join

LENGTH = 16
ATOM = update.unit_atoms((np.hanning(LENGTH) * np.sin(np.arange(LENGTH)))[None, None])


def recording(starts, amplitudes=1.0, n_steps=4000, noise=0.02):
    impulses = np.zeros(n_steps)
    impulses[starts] = amplitudes
    clean = np.convolve(impulses, ATOM[0, 0])[:n_steps]
    return clean + np.random.default_rng(0).normal(0, noise, n_steps)


def decomposition(x):
    return Decomposition(join([x[:, None]], LENGTH).pieces, (LENGTH,))


def overlapping_events():
    starts = np.random.default_rng(0).choice(3980, 400, replace=False)
    return decomposition(recording(starts))


def test_coordinate_descent_improves_on_the_pursuit():
    parts = overlapping_events()
    signal = torch.from_numpy(parts.signal).float()[None]
    pursuit = pursue(signal, torch.from_numpy(ATOM).float(), 0.2)
    values = torch.cat([events.values for events in pursuit.rounds])
    # An event removes its squared amplitude from the energy, and costs the squared threshold.
    greedy_objective = float(signal.square().sum() + 0.2**2 * (1 - values.square()).sum())
    assert parts.code(ATOM, 0.2) < 0.85 * greedy_objective


def test_a_step_of_the_atoms_has_the_best_length():
    parts = overlapping_events()
    parts.code(update.unit_atoms(ATOM + 0.1), 0.2)
    before = parts.residual
    change = parts.sum_of_events(update._descent_step(parts))
    assert np.square(parts.residual).sum() < np.square(before).sum()
    assert abs(np.vdot(change, parts.residual)) < 1e-6 * np.vdot(change, before)
    fitted = (parts.baseline + parts.patterns + parts.residual).reshape(parts.x.shape)
    np.testing.assert_allclose(fitted * parts.mask, parts.x, atol=1e-9)


def test_the_wiener_filter_brings_a_noisy_smooth_atom_closer():
    atom = update.unit_atoms(np.hanning(128)[None, None])
    noisy = update.unit_atoms(atom + np.random.default_rng(0).normal(0, 0.03, atom.shape))
    denoised = update._denoised(noisy, np.array([1 / 0.03**2]), noise_variances=np.ones(1))
    assert np.linalg.norm(denoised - atom) < 0.6 * np.linalg.norm(noisy - atom)


def test_spare_atoms_are_drawn_where_the_residual_is():
    parts = decomposition(recording([2000], amplitudes=5.0))
    spares = learning._unexplained_windows(parts, 10, np.random.default_rng(0))
    assert learning._peak_correlations(np.concatenate([ATOM, spares]))[0, 1:].min() > 0.7


def test_the_search_stops_when_nothing_changes_twice_and_its_sample_grows(monkeypatch):
    sample_sizes = []
    try_spare_atoms = learning._try_spare_atoms

    def record(parts, *arguments):
        sample_sizes.append(parts.x.size)
        return try_spare_atoms(parts, *arguments)

    monkeypatch.setattr(learning, "_try_spare_atoms", record)
    x = recording(np.arange(10, 19900, 50), n_steps=20000)
    ConvDictionaryLearner(1, LENGTH, random_state=0).fit(x)
    assert 2 <= len(sample_sizes) <= 5
    assert sample_sizes[-1] > sample_sizes[0]


@pytest.mark.parametrize(("noise", "expected"), [(0.1, 4.5 * 0.1), (0.01, 0.15)])
def test_the_threshold_follows_the_noise_down_to_a_share_of_the_amplitude(noise, expected):
    x = recording(np.arange(10, 3900, 50), noise=noise)
    learner = ConvDictionaryLearner(1, LENGTH, random_state=0).fit(x)
    assert learner.threshold_ * learner.scale_[0] == pytest.approx(expected, rel=0.15)


def test_the_baseline_is_a_cubic_through_the_observed_steps_of_each_piece():
    x = np.polyval([3, -2, 1, 5], np.linspace(-1, 1, 500))
    x[100:110] = np.nan
    parts = decomposition(x)
    assert parts.x.shape[2] == 8 * LENGTH
    assert abs(parts.residual[:, : 4 * 8 * LENGTH]).max() < 1e-9
