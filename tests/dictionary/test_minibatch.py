"""What the atoms remember of earlier batches, which update they get, and when one is unused."""

import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.dictionary import minibatch
from cdl_lightning.dictionary.ksvd import sweep
from cdl_lightning.dictionary.minibatch import MiniBatchLearner, Refinement, StreamLearner
from cdl_lightning.dictionary.update import CodedRows, taming_weights, update_atoms

CODER = cdl.OMP(3)


@pytest.fixture
def x():
    return torch.randn(200, 10).double()


@pytest.fixture
def atoms():
    return unit_rows(torch.randn(14, 10).double())


def coded(x, atoms):
    return CodedRows.of(x, None, atoms, CODER)


@pytest.mark.parametrize("all_at_once", [False, True])
def test_a_batch_is_weighed_against_the_faded_energy_of_earlier_ones(x, atoms, all_at_once):
    learner = MiniBatchLearner(CODER, Refinement(all_at_once=all_at_once), n_rows=1000)
    first = learner.update(atoms, x[:190], None).atoms
    second = learner.update(first, x[190:], None).atoms

    inertia = coded(x[:190], atoms).energies * (190 / 200) ** 20
    rows = coded(x[190:], first)
    if all_at_once:
        expected = update_atoms(first, rows, inertia)
    else:
        expected = sweep(first, rows, CODER, inertia=inertia).atoms
    torch.testing.assert_close(second, expected)


def test_inertia_in_a_sweep_counts_as_earlier_rows_along_the_atom(x, atoms):
    rows = CodedRows.of(x, None, atoms[:1], cdl.OMP(1))
    expected = unit_rows(rows.codes.values.T @ x + 50 * atoms[:1])
    result = sweep(atoms[:1], rows, cdl.OMP(1), inertia=torch.tensor([50.0]))
    torch.testing.assert_close(result.atoms, expected)


def test_a_stream_remembers_about_its_last_fifth(x, atoms):
    learner = StreamLearner(CODER, batch_size=40)
    first = learner.update(atoms, x[:160], None).atoms
    learner.update(first, x[160:], None)
    faded = coded(x[:160], atoms).energies * (160 / 200) ** 5
    torch.testing.assert_close(learner.inertia, faded + coded(x[160:], first).energies)


@pytest.mark.parametrize("all_at_once", [False, True])
def test_the_exact_method_is_always_k_svd(x, atoms, all_at_once):
    learner = MiniBatchLearner(CODER, Refinement(method="exact", all_at_once=all_at_once))
    expected = sweep(atoms, coded(x, atoms), CODER, exact=True).atoms
    torch.testing.assert_close(learner.update(atoms, x, None).atoms, expected)


def test_a_wild_row_counts_as_fifty_usual_ones():
    x = torch.ones(10_000, 1).double()
    x[0] = 1e8
    # In the mean, the wild row is clipped at about a thousand usual ones.
    usual_energy = (9999 + 1000) / 10_000
    weights = taming_weights(x)
    assert float(weights[0] * 1e16) == pytest.approx(50 * usual_energy, rel=0.01)
    assert (weights[1:] == 1).all()


@pytest.mark.parametrize(("rows_in_pass", "patience"), [(40, 40), (1000, 32 * 2)])
def test_an_atom_is_unused_after_a_pass_or_32_rows_for_each_atom(rows_in_pass, patience):
    atoms = torch.eye(2, 3)
    batch = torch.tensor([[1.0, 0, 0.1], [1.0, 0, -0.1]]).repeat(4, 1)
    learner = MiniBatchLearner(cdl.OMP(1), Refinement(), n_rows=rows_in_pass)
    while atoms[1, 1] == 1 and learner.rows_seen < 100:
        atoms = learner.update(atoms, batch, None).atoms
    assert learner.rows_seen == patience


def test_a_stream_tries_moves_every_16_rows_for_each_atom(atoms, monkeypatch):
    learner = StreamLearner(CODER, batch_size=56)
    tried_at = []
    helpful_moves = minibatch.helpful_moves

    def record(*arguments):
        tried_at.append(learner.rows_seen)
        return helpful_moves(*arguments)

    monkeypatch.setattr(minibatch, "helpful_moves", record)
    learner.learn(atoms, torch.randn(560, 10))
    assert tried_at == [16 * 14, 2 * 16 * 14]


def test_under_4096_atoms_learn_with_exact_omp():
    assert minibatch.learning_coder(cdl.OMP(32), torch.empty(4095, 768)) == cdl.OMP(32)
    assert minibatch.learning_coder(cdl.OMP(32), torch.empty(4096, 768)) == cdl.ShortlistOMP(32, 2)


def test_the_update_tames_a_wild_row_and_is_damped_by_the_average_energy(x, atoms):
    x[0] *= 1e6
    learner = MiniBatchLearner(CODER, Refinement(all_at_once=True, damping=0.5))
    rows = coded(x, atoms).weighted(taming_weights(x))
    expected = update_atoms(atoms, rows, 0.5 * rows.energies.mean().expand(14))
    torch.testing.assert_close(learner.update(atoms, x, None).atoms, expected)
