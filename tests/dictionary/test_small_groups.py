"""Groups of atoms that share one call give what a call for each group gives."""

import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.linear_model import Ridge, orthogonal_mp

import cdl_lightning as cdl
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.dictionary.groups import Group, atoms_by_group, blend_copies
from cdl_lightning.dictionary.ksvd import ksvd_by_group, sweep
from cdl_lightning.dictionary.minibatch import Refinement
from cdl_lightning.dictionary.passes import refine
from cdl_lightning.dictionary.residuals import GroupedAtoms
from cdl_lightning.dictionary.update import CodedRows
from cdl_lightning.jobs.classification.cross_validation import CrossValidation

N_FEATURES = 19
SIZES = [1, 40, 7, 3]
ROW_COUNTS = [30, 90, 12, 50]


@pytest.fixture
def grouped():
    groups = torch.repeat_interleave(torch.tensor(SIZES))[torch.randperm(sum(SIZES))]
    return GroupedAtoms(unit_rows(torch.randn(len(groups), N_FEATURES).double()), groups)


@pytest.fixture
def x():
    return torch.randn(sum(ROW_COUNTS), N_FEATURES).double()


def groups_of(grouped, x):
    rows = Rows(x.numpy()).cached()
    parts = np.split(np.arange(len(x)), np.cumsum(ROW_COUNTS)[:-1])
    return list(map(Group, atoms_by_group(grouped.groups), [rows[part] for part in parts]))


def test_each_group_s_codes_and_errors_are_scikit_learn_s(grouped, x):
    sparsities = [1, 2, 5]
    all_errors = grouped.errors_by_sparsity(x, None, sparsities)
    for sparsity, errors in zip(sparsities, all_errors, strict=True):
        codes = grouped.separate_codes(x, None, cdl.OMP(sparsity))
        torch.testing.assert_close(grouped.separate_errors(x, None, cdl.OMP(sparsity)), errors)
        for group, indices in enumerate(grouped.by_group):
            atoms = grouped.atoms[indices].numpy()
            n_chosen = min(sparsity, len(atoms))
            expected = orthogonal_mp(atoms.T, x.numpy().T, n_nonzero_coefs=n_chosen)
            expected = expected.reshape(len(atoms), -1).T
            np.testing.assert_allclose(codes[:, indices], expected, atol=1e-9)
            residuals = x.numpy() - expected @ atoms
            np.testing.assert_allclose(errors[:, group], (residuals**2).sum(1), atol=1e-9)


def test_an_exact_fit_and_a_zero_row_have_no_error(grouped):
    x = torch.cat([3 * grouped.atoms, torch.zeros(1, N_FEATURES)])
    errors = grouped.separate_errors(x, None, cdl.OMP(3))
    assert not errors[torch.arange(len(grouped.atoms)), grouped.groups].any()
    assert not errors[-1].any()


def test_joint_errors_are_those_of_each_group_s_part_of_a_ridge_code(grouped, x):
    ridge = Ridge(0.1, fit_intercept=False).fit(grouped.atoms.T, x.T)
    codes = torch.from_numpy(ridge.coef_)
    parts = [codes[:, indices] @ grouped.atoms[indices] for indices in grouped.by_group]
    expected = torch.stack([(x - part).square().sum(1) for part in parts], 1)
    torch.testing.assert_close(grouped.joint_errors(x), expected)


@pytest.mark.parametrize("masked", [False, True])
def test_shared_sweeps_equal_plain_ksvd_of_each_group(grouped, x, masked):
    mask = torch.rand(x.shape) > (0.2 if masked else -1)
    x = x * mask
    learned = ksvd_by_group(x, ROW_COUNTS, grouped, cdl.OMP(2), 3, mask if masked else None)
    parts = zip(grouped.by_group, x.split(ROW_COUNTS), mask.split(ROW_COUNTS), strict=True)
    for indices, rows, rows_mask in parts:
        expected = grouped.atoms[indices]
        for _ in range(3):
            coded = CodedRows.of(rows, rows_mask, expected, cdl.OMP(2))
            expected = sweep(expected, coded, cdl.OMP(2)).atoms
        torch.testing.assert_close(learned.atoms[indices], expected)


@pytest.mark.parametrize("trim", [0.0, 0.25])
@pytest.mark.parametrize("masked", [False, True])
def test_groups_learn_together_as_they_do_alone(monkeypatch, grouped, x, trim, masked):
    """The second group has so many atoms that some are unused, and move."""
    if masked:
        x[torch.rand(x.shape) < 0.1] = torch.nan
    arguments = (grouped.atoms, cdl.OMP(1), groups_of(grouped, x), Refinement(2, trim=trim))
    together = list(refine(*arguments))
    monkeypatch.setattr("cdl_lightning.dictionary.small_groups._MOST_PRODUCTS_PER_GROUP", 0)
    torch.testing.assert_close(together, list(refine(*arguments)))


def test_small_groups_are_blended_as_each_is_alone(monkeypatch, grouped, x):
    groups = groups_of(grouped, x)
    atoms = grouped.atoms.clone()
    for indices, rows in groups:
        atoms[indices] = unit_rows(rows[: len(indices)].raw())
    blended = blend_copies(atoms, groups)
    assert (blended @ unit_rows(x).T).abs().max() < 0.99
    monkeypatch.setattr("cdl_lightning.dictionary.groups.chunk_rows", lambda size, least: least)
    torch.testing.assert_close(blended, blend_copies(atoms, groups))


def test_cross_validation_tells_classes_apart_despite_a_large_offset():
    x, y = make_blobs(
        150, n_features=20, centers=3, center_box=(-1, 1), cluster_std=0.3, random_state=0
    )
    rows = Rows((x + 1000).astype("f"), y)
    validation = CrossValidation.on_sample(rows, Schema((20,)), seed=0, sparsity=1)
    results = validation.score_residuals([cdl.Preprocessing(unit=True)], sizes=[128])
    assert results[0].accuracy > 0.95
