"""Atoms that start as rows, and the blending that keeps a row out of a model."""

import numpy as np
import pytest
import torch

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import as_one_group, blend_copies, data_start
from cdl_lightning.dictionary.passes import rows_if_few


def at_angles(*angles):
    angles = torch.tensor(angles)
    return torch.stack([angles.cos(), angles.sin()], 1)


def test_a_copy_becomes_half_its_row_and_a_quarter_of_the_next_two():
    x = at_angles(0.0, 0.2, 0.5, 1.2)
    rows = Rows((x * torch.tensor([[1.0], [-3], [2], [1]])).numpy())
    # The first atom is over four times as close to row 0 as to row 2, and the second is not.
    atoms = at_angles(-0.15, -0.18)
    expected = torch.stack([unit_rows(x[0] / 2 + x[1] / 4 + x[2] / 4), atoms[1]])
    torch.testing.assert_close(blend_copies(atoms, as_one_group(atoms, rows)), expected)


@pytest.mark.parametrize("blends", [False, True])
def test_a_start_is_made_of_rows_unless_it_blends_them(blends):
    x = torch.randn(30, 10)
    atoms = torch.zeros(8, 10)
    start = data_start(
        atoms, as_one_group(atoms, Rows(x.numpy())), np.random.default_rng(0), blends
    )
    is_a_row = (start @ unit_rows(x).T).amax(1) > 0.999
    assert is_a_row.tolist() == [not blends] * 8


def test_few_different_rows_become_the_atoms():
    x = torch.randn(3, 10)
    rows = Rows(x.repeat(5, 1).numpy())
    torch.testing.assert_close(rows_if_few(torch.zeros(4, 10), rows), unit_rows(x[[0, 1, 2, 0]]))
    assert rows_if_few(torch.zeros(2, 10), rows) is None
