"""Each step of learning without labels that docs/method.md describes, by itself."""

import numpy as np
import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.jobs.features import stages
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.partners import NearPartners
from cdl_lightning.training.views import ViewSampler

FLOAT64 = torch.zeros(0, dtype=torch.float64)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def record_calls(monkeypatch, owner, name):
    """Lets the function run as usual, and gives a list that fills with its calls' arguments."""
    calls = []
    function = getattr(owner, name)

    def recording(*arguments, **keywords):
        calls.append(arguments)
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, recording)
    return calls


# Contrastive features.


@pytest.mark.parametrize(
    ("units", "expected"), [([1, 1, 1], "centred"), ([1e-3, 1, 1e3], "centred, columns scaled")]
)
def test_rows_are_centred_and_standardised_only_if_their_units_are_mixed(units, expected):
    learner = cdl.DictionaryLearner(steps=0, random_state=0).fit(normal(100, 3) * units)
    assert learner.summary_["chosen"]["preprocessing"] == expected


def test_features_train_on_neighbours_with_pair_noise_by_default(monkeypatch):
    calls = record_calls(monkeypatch, ViewSampler, "for_training")
    cdl.DictionaryLearner(steps=1, random_state=0).fit(normal(100, 3))
    sampler = calls[0][0]
    assert (sampler.positives, sampler.pair_noise) == ("neighbours", 1)


def test_a_neighbour_s_view_is_of_another_row_of_the_same_cluster():
    clusters = np.arange(300) % 3
    rows = Rows(20 * np.eye(3)[clusters] + normal(300, 3))
    sampler = ViewSampler(DataOptions(augment=[]), Schema((3,)), "neighbours", train=rows)
    anchors, positives = sampler.for_training(rows, FLOAT64, rank=0, step=0).views.chunk(2)
    assert (anchors != positives).any(1).double().mean() > 0.85
    assert positives.argmax(1).tolist() == clusters.tolist()


@pytest.mark.parametrize(("n_rows", "n_steps"), [(1999, 2), (2000, 4)])
def test_a_walk_takes_two_steps_or_four_from_2000_rows_on(n_rows, n_steps):
    rng = np.random.default_rng(0)
    rows = Rows(normal(n_rows, 3))
    partners = NearPartners(rows, image_shape=None, rng=rng)
    # On a one-way ring, the end of a walk shows its length.
    partners.graph.neighbours[:] = (np.arange(n_rows)[:, None] + 1) % n_rows
    distances = (partners(rows, rng).index - rows.index) % n_rows
    assert set(distances) == {n_steps}


def test_pair_noise_is_a_uniform_share_of_the_difference_within_another_pair():
    rows = Rows(normal(400, 50))

    def views(pair_noise):
        sampler = ViewSampler(
            DataOptions(augment=[]), Schema((50,)), "neighbours", pair_noise, rows
        )
        return sampler.for_training(rows, FLOAT64, rank=0, step=0).views

    plain = views(pair_noise=0)
    differences = plain[:400] - plain[400:]
    noise = (views(pair_noise=1) - plain)[:400]
    has_noise = noise.any(1)
    normalize = torch.nn.functional.normalize
    cosines, lenders = (normalize(noise[has_noise]) @ normalize(differences).T).max(1)
    assert cosines.min() > 0.999
    assert (lenders != torch.arange(400)[has_noise]).all()

    shares = noise[has_noise].norm(dim=1) / differences[lenders].norm(dim=1)
    np.testing.assert_allclose(np.quantile(shares, [0, 0.5, 1]), [0, 0.5, 1], atol=0.08)


# Readable atoms.


def fit_readable(x, n_atoms):
    coder = cdl.OMP(2, non_negative=True)
    return cdl.DictionaryLearner(n_atoms, coder=coder, random_state=0).fit(x)


def test_readable_atoms_learn_from_rows_averaged_with_their_neighbours_mean(monkeypatch):
    graphs = record_calls(monkeypatch, stages.Graph, "__init__")
    updates = record_calls(monkeypatch, stages, "update_atoms")
    x = normal(300, 5)
    fit_readable(x, n_atoms=6)

    centred = x - x.mean(0)
    graph = graphs[-1][0]
    _, coded_rows = updates[0]
    assert len(updates) == 8
    expected = (centred + centred[graph.neighbours].mean(1)) / 2
    np.testing.assert_allclose(coded_rows.x, expected, atol=1e-5)


def test_weak_atoms_move_in_all_passes_but_the_last_two(monkeypatch, digits):
    monkeypatch.setattr("cdl_lightning.jobs.features.job.use_every_atom", lambda state: None)
    moves = record_calls(monkeypatch, stages, "move_atoms")
    fit_readable(digits[0][:400], n_atoms=40)

    assert len(moves) == 6
    atoms, rows, is_weak, _ = moves[0]
    n_best_matches = (rows.x @ atoms.T).argmax(1).bincount(minlength=40)
    assert is_weak.any()
    assert torch.equal(is_weak, n_best_matches < 400 / 40 / 2)


# Unused atoms, and the refit.


def test_an_unused_atom_first_becomes_a_residual_and_not_a_row(monkeypatch, digits):
    moves = record_calls(monkeypatch, stages, "move_atoms")
    cdl.DictionaryLearner(250, sparsity=2, steps=100, random_state=0).fit(digits[0][:400])
    _, destinations, _ = moves[0]
    assert torch.equal(destinations.x, destinations.residual)


def test_an_atom_that_only_rows_outside_the_sample_use_stays(monkeypatch):
    monkeypatch.setattr(stages, "_SMALLEST_SAMPLE", 16)
    directions = np.repeat(np.eye(4), [300, 300, 300, 1], axis=0)
    x = directions + 0.001 * normal(901, 4)
    moves = record_calls(monkeypatch, stages, "move_atoms")
    learner = cdl.DictionaryLearner(4, 1, "reconstruct", 0, dict_init=np.eye(4), max_iter=1).fit(x)
    assert not moves
    np.testing.assert_allclose(np.abs(learner.components_), np.eye(4), atol=0.01)


def test_the_atoms_settle_on_the_held_out_rows_too(monkeypatch, planted):
    refits = record_calls(monkeypatch, stages, "refine")
    _, x = planted(n_rows=400)
    learner = cdl.DictionaryLearner(50, 3, "reconstruct", random_state=0).fit(x.numpy())

    searched_atoms, coder, groups, settings, *_ = refits[0]
    _, rows = groups[0]
    assert len(rows) == 400
    assert settings.batch_size >= 8 * 1024

    def error(atoms):
        layer = cdl.DictionaryLayer.from_atoms(atoms, coder)
        return (layer(x) @ layer.atoms - x).norm()

    assert error(learner.components_) < 0.98 * error(searched_atoms)
