"""The costs and gains by which atoms are dropped and split."""

import math

import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.dictionary import moves
from cdl_lightning.dictionary.moves import Splitting, helpful_moves, move_atoms
from cdl_lightning.dictionary.update import CodedRows


def rows_with_gains(atoms, gains):
    """A row for each atom, whose residual lies along the last axis and has this squared length."""
    codes = cdl.Codes(torch.arange(len(atoms))[:, None], torch.ones(len(atoms), 1), len(atoms))
    residual = torch.zeros_like(atoms)
    residual[:, -1] = torch.tensor(gains).sqrt()
    return CodedRows(atoms + residual, None, codes, residual)


def split(atoms, rows, energies):
    splitting = Splitting(torch.tensor(energies), torch.Generator().manual_seed(0))
    return move_atoms(atoms, rows, torch.zeros(len(atoms), dtype=torch.bool), splitting)


def changed(result):
    return result.is_changed.nonzero()[:, 0].tolist()


def with_twins(n_atoms, cosine):
    """Orthogonal atoms, but for the first two. None has a part along the last axis."""
    atoms = torch.eye(n_atoms, n_atoms + 1)
    atoms[1, :2] = torch.tensor([cosine, math.sqrt(1 - cosine**2)])
    return atoms


@pytest.mark.parametrize(("gain", "expected"), [(0.95, []), (1.05, [0, 2])])
def test_a_split_is_made_while_the_cost_is_under_nine_times_the_gain(gain, expected):
    atoms = with_twins(3, cosine=0.8)
    energies = [9 / (1 - 0.8**2), 1000, 1000]
    assert changed(split(atoms, rows_with_gains(atoms, [0, 0, gain]), energies)) == expected


def test_the_halves_lie_to_either_side_along_the_top_eigenvector_of_the_weighted_residuals():
    atoms = torch.eye(3, 5)
    # Atom 1 has most of the first row's code, and little of the second's, whose residual is longer.
    values = torch.tensor([[3.0, 1.0], [1.0, 3.0]])
    codes = cdl.Codes(torch.tensor([[1, 2], [1, 2]]), values, 3)
    residual = torch.tensor([[0, 0, 0, 1.0, 0], [0, 0, 0, 0, 1.2]])
    rows = CodedRows(codes.decode(atoms) + residual, None, codes, residual)

    gains, directions = moves._split_gains(atoms, rows, torch.Generator().manual_seed(0))
    assert gains.tolist() == pytest.approx([0, 0.9, 0.9 * 1.2**2], rel=0.02)
    torch.testing.assert_close(directions[1:].abs(), torch.eye(5)[3:], atol=0.02, rtol=0)

    halves = split(atoms, rows, [0.0, 10, 10]).atoms[[0, 2]]
    offset = 0.4 * directions[2]
    torch.testing.assert_close(halves, unit_rows(atoms[2] + torch.stack([-offset, offset])))


def test_at_most_a_sixth_of_the_atoms_is_dropped():
    atoms = torch.eye(12, 13)
    rows = rows_with_gains(atoms, [float(gain) for gain in range(12)])
    assert changed(split(atoms, rows, [1.0] * 12)) == [0, 1, 10, 11]


def test_of_two_twins_only_one_is_touched():
    """The second is the next cheapest atom, and would also gain most from a split."""
    atoms = with_twins(12, cosine=0.99)
    rows = rows_with_gains(atoms, [0.0, 9, *[0] * 8, 5, 5])
    assert changed(split(atoms, rows, [1.0, 2, 3, *[50] * 9])) == [0, 2, 10, 11]


@pytest.mark.parametrize(("n_rows", "is_judged"), [(166, False), (167, True)])
def test_three_quarters_of_enough_rows_propose_the_moves(planted, monkeypatch, n_rows, is_judged):
    """Enough rows use the average atom ten times."""
    atoms, x = planted(n_rows)
    shares = []

    def record(atoms, rows, *arguments):
        shares.append(len(rows.x) / n_rows)
        return move_atoms(atoms, rows, *arguments)

    monkeypatch.setattr(moves, "move_atoms", record)
    helpful_moves(atoms, CodedRows.of(x, None, atoms, cdl.OMP(3)), cdl.OMP(3), torch.Generator())
    assert shares == ([pytest.approx(0.75, abs=0.1)] if is_judged else [])
