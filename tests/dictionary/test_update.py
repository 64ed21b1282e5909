"""The update of all atoms at once, and the moves of the least useful ones."""

import pytest
import torch
from scipy.sparse.linalg import cg

import cdl_lightning as cdl
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.ksvd import objective
from cdl_lightning.dictionary.minibatch import MiniBatchLearner, Refinement, learning_coder
from cdl_lightning.dictionary.moves import Moves, Splitting, helpful_moves, move_atoms
from cdl_lightning.dictionary.passes import Search, refine
from cdl_lightning.dictionary.update import CodedRows, update_atoms


def problem(masked=False):
    mask = torch.rand(80, 10) > 0.2 if masked else None
    x = torch.randn(80, 10).double()
    return x * mask if masked else x, mask, unit_rows(torch.randn(14, 10).double())


@pytest.mark.parametrize("masked", [False, True])
def test_an_update_is_two_steps_of_scipy_s_conjugate_gradients(masked):
    x, mask, atoms = problem(masked)
    weights = torch.rand(80).double()
    inertia = 3 * torch.rand(14).double()
    rows = CodedRows.of(x, mask, atoms, cdl.OMP(3))
    z = rows.codes.to_dense()
    counts = weights[:, None] * (mask if masked else torch.ones_like(x))
    system = torch.block_diag(*(z.T @ (z * c[:, None]) + inertia.diag() for c in counts.T))
    slope = (z.T @ (counts * (x - z @ atoms))).T.flatten()
    jacobi = system.diag().reciprocal().diag()
    change, _ = cg(system.numpy(), slope.numpy(), maxiter=2, M=jacobi.numpy())
    expected = unit_rows(atoms + torch.tensor(change).view(10, 14).T)
    torch.testing.assert_close(update_atoms(atoms, rows.weighted(weights), inertia), expected)


def test_the_lasso_s_update_adds_the_multipliers_of_the_unit_lengths():
    x, _, atoms = problem()
    rows = CodedRows.of(x, None, atoms, cdl.Lasso(0.5))
    z = rows.codes.to_dense()
    # The lasso's optimality makes each multiplier alpha times the atom's sum of absolute values.
    multipliers = 0.5 * z.abs().sum(0)
    system = torch.block_diag(*10 * [z.T @ z + multipliers.diag()])
    slope = (z.T @ (x - z @ atoms) - multipliers[:, None] * atoms).T.flatten()
    jacobi = system.diag().reciprocal().diag()
    change, _ = cg(system.numpy(), slope.numpy(), maxiter=2, M=jacobi.numpy())
    expected = unit_rows(atoms + torch.tensor(change).view(10, 14).T)
    torch.testing.assert_close(update_atoms(atoms, rows, torch.zeros(14)), expected)


def test_a_lone_atom_for_the_lasso_becomes_the_best_unit_vector():
    x, _, atoms = problem()
    rows = CodedRows.of(x, None, atoms[:1], cdl.Lasso(0.5))
    best = unit_rows(rows.codes.to_dense().T @ x)
    torch.testing.assert_close(update_atoms(atoms[:1], rows, torch.zeros(1)), best)


@pytest.mark.parametrize("coder", [cdl.Lasso(0.3), cdl.Lasso(0.3, non_negative=True)], ids=repr)
@pytest.mark.parametrize("positive", [False, True])
def test_updates_lower_the_objective(coder, positive):
    x, mask, atoms = problem(masked=True)
    atoms = atoms.abs()
    losses = []
    for _ in range(8):
        losses.append(objective(x, mask, atoms, coder))
        rows = CodedRows.of(x, mask, atoms, coder)
        atoms = update_atoms(atoms, rows, torch.zeros(14), positive=positive)
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.97 * losses[0]
    assert bool(atoms.min() >= 0) == positive


def test_a_row_s_weight_counts_as_its_repeats_do():
    x, _, atoms = problem()
    repeats = torch.randint(1, 4, (80,))
    weighted = Rows(x.numpy()).changed(all_weights=repeats.double().numpy())
    repeated = Rows(x.repeat_interleave(repeats, 0).numpy())
    settings = Refinement(3, all_at_once=True)
    results = [
        list(refine(atoms, cdl.Lasso(0.3), [(torch.arange(14), rows)], settings))[-1][0]
        for rows in (weighted, repeated)
    ]
    torch.testing.assert_close(*results)


def test_earlier_batches_hold_the_atoms():
    x, _, atoms = problem()
    learner = MiniBatchLearner(cdl.OMP(3), Refinement(all_at_once=True))
    first = learner.update(atoms, x[:60], None).atoms
    learner.rows_seen = 10**9  # So nothing is forgotten.
    energies = CodedRows.of(x[:60], None, atoms, cdl.OMP(3)).codes.to_dense().square().sum(0)
    expected = update_atoms(first, CodedRows.of(x[60:], None, first, cdl.OMP(3)), energies)
    torch.testing.assert_close(
        learner.update(first, x[60:], None).atoms, expected, atol=1e-6, rtol=0
    )


def test_unused_atoms_take_the_worst_rows_one_each():
    x = torch.cat([torch.diag(torch.tensor([1.0, 9, 2, 5])), torch.zeros(1, 4)])
    atoms = torch.full((3, 4), 0.5)
    rows = CodedRows.of(x, None, atoms, cdl.OMP(1))
    moved = move_atoms(atoms, rows, torch.tensor([True, False, True]))
    assert moved.atoms.tolist() == [[0, 1, 0, 0], [0.5] * 4, [0, 0, 0, 1]]
    assert moved.is_changed.tolist() == [True, False, True]


def moves_from(atoms, x):
    rows = CodedRows.of(x, None, atoms, cdl.OMP(1))
    splitting = Splitting(rows.energies, torch.Generator().manual_seed(0))
    return move_atoms(atoms, rows, torch.zeros(len(atoms), dtype=torch.bool), splitting)


def test_one_of_two_twins_splits_the_atom_that_lies_between_two(planted):
    truth, x = planted(2000, n_atoms=24, n_features=40, sparsity=1, noise=0.01)
    assert not moves_from(truth, x).is_changed.any()
    atoms = truth.clone()
    atoms[0] = unit_rows(truth[2] + 0.01 * torch.randn(40))
    atoms[1] = unit_rows(truth[0] + truth[1] * (truth[0] @ truth[1]).sign())
    moved = moves_from(atoms, x)
    assert moved.is_changed.nonzero()[:, 0].tolist() in ([0, 1], [1, 2])
    before, after = ((truth[:3] @ each.T).abs().amax(1) for each in (atoms, moved.atoms))
    assert (after[:2] > before[:2] + 0.1).all() and after[2] > 0.99


@pytest.mark.parametrize(
    ("coder", "n_atoms", "expected"),
    [
        (cdl.OMP(16, non_negative=True), 8192, cdl.ShortlistOMP(16, 2, non_negative=True)),
        (cdl.MatchingPursuit(16), 8192, cdl.ShortlistOMP(16, 2)),
        (cdl.ShortlistOMP(16), 8192, cdl.ShortlistOMP(16, 2)),
        (cdl.ShortlistOMP(16), 512, cdl.OMP(16)),
        (cdl.OMP(16), 512, cdl.OMP(16)),
        (cdl.OMP(32), 32768, cdl.ShortlistOMP(32, 4)),
        (cdl.OMP(2), 8192, cdl.OMP(2)),
        (cdl.OMP(16, tolerance=0.1), 8192, cdl.OMP(16, tolerance=0.1)),
        (cdl.Lasso(0.1), 8192, cdl.Lasso(0.1)),
    ],
)
def test_learners_take_the_greedy_coder_that_pays(coder, n_atoms, expected):
    assert learning_coder(coder, torch.empty(n_atoms, 200)) == expected


def test_a_wide_dictionary_learns_without_exact_omp(monkeypatch):
    monkeypatch.setattr(cdl.OMP, "__call__", None)
    atoms = unit_rows(torch.randn(4096, 400))
    step = MiniBatchLearner(cdl.OMP(8), Refinement()).update(atoms, torch.randn(50, 400), None)
    assert not torch.equal(step.atoms, atoms)


def test_moves_that_do_not_help_other_rows_are_not_made(digits):
    x = torch.tensor(digits[0])
    atoms = torch.tensor(cdl.DictionaryLearner(40, 5, "reconstruct", 0).fit(digits[0]).components_)
    rows = CodedRows.of(x, None, atoms, cdl.OMP(5))
    generator = torch.Generator().manual_seed(0)
    nothing = torch.zeros(40, dtype=torch.bool)
    assert move_atoms(atoms, rows, nothing, Splitting(rows.energies, generator)).is_changed.any()
    assert torch.equal(helpful_moves(atoms, rows, cdl.OMP(5), generator).atoms, atoms)


def test_moved_atoms_forget_the_earlier_batches():
    learner = MiniBatchLearner(cdl.OMP(1), Refinement())
    learner.inertia = torch.tensor([4.0, 5.0])
    learner.accept(Moves(torch.eye(2), torch.tensor([True, False])))
    assert learner.inertia.tolist() == [0, 5]


def test_entries_that_press_against_zero_do_not_steer_the_others():
    """So the update is the one that the rows would give without that column."""
    x, _, atoms = problem()
    atoms = unit_rows(atoms.abs() + 1)
    x = torch.rand(80, 14).double() @ atoms + 0.01 * x
    coder = cdl.OMP(3, non_negative=True)
    expected = update_atoms(atoms, CodedRows.of(x, None, atoms, coder), torch.ones(14), None, True)
    wider = torch.nn.functional.pad(atoms, (0, 1))
    rows = CodedRows.of(torch.nn.functional.pad(x, (0, 1), value=-9), None, wider, coder)
    torch.testing.assert_close(
        update_atoms(wider, rows, torch.ones(14), None, True)[:, :-1], expected
    )


def test_a_single_pass_averages_over_many_batches(planted, monkeypatch):
    truth, x = planted(20_000, noise=0.1)
    rows = Rows(x.numpy())

    def distance():
        settings = Refinement(1, batch_size=200, all_at_once=True)
        ((atoms, _),) = Search(cdl.OMP(3), rows, rows[:0], settings, grows=False).passes(truth)
        return (atoms - truth).norm()

    steady = distance()
    monkeypatch.setattr("cdl_lightning.dictionary.passes.SLOW_FORGETTING", 20)
    assert steady < 0.8 * distance()
