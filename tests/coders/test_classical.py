import warnings

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from sklearn import linear_model
from torch.func import functional_call

import cdl_lightning as cdl

pytestmark = pytest.mark.filterwarnings("error::cdl_lightning.ConvergenceWarning")


def problem(seed, masked=False, m=12, n=30):
    rng = np.random.default_rng(seed)
    atoms = rng.standard_normal((n, m)) + rng.standard_normal(m) * (
        seed % 2
    )  # Odd seeds: coherent.
    x = rng.standard_normal((6, m))
    mask = rng.random(x.shape) > 0.25 if masked else np.ones(x.shape, bool)
    return atoms / np.linalg.norm(atoms, axis=1, keepdims=True), x, mask


def code(coder, atoms, x, mask=None):
    mask = None if mask is None or mask.all() else mask
    return cdl.DictionaryLayer.from_atoms(atoms, coder).encode(x, mask).to_dense().numpy()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("non_negative", [False, True])
@pytest.mark.parametrize(("seed", "alpha"), [(0, 0.5), (1, 0.2), (2, 0.02), (3, 0.02), (4, 50.0)])
def test_lasso_equals_scikit_learn(seed, alpha, non_negative, masked):
    atoms, x, mask = problem(seed, masked)
    settings = {"fit_intercept": False, "positive": non_negative, "tol": 1e-13, "max_iter": 10**6}
    expected = [
        linear_model.Lasso(alpha / seen.sum(), **settings).fit(atoms[:, seen].T, row[seen]).coef_
        for row, seen in zip(x, mask, strict=True)
    ]
    coder = cdl.Lasso(alpha, non_negative)
    np.testing.assert_allclose(code(coder, atoms, x, mask), expected, atol=1e-7)
    np.testing.assert_allclose(code(coder, atoms.astype("f"), x, mask), expected, atol=5e-3)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("non_negative", [False, True])
@pytest.mark.parametrize(("seed", "l2"), [(0, 0.0), (1, 0.0), (2, 0.05)])
def test_a_wide_lasso_is_optimal_though_its_path_watches_few_atoms(seed, l2, non_negative, masked):
    """The long atoms' correlations rise faster than the strong rule allows, so it misses some."""
    atoms, x, mask = problem(seed, masked, m=40, n=600)
    atoms[::50] *= 6
    x, mask = np.tile(x, (4, 1)), np.tile(mask, (4, 1))
    x += np.random.default_rng(seed).standard_normal(x.shape)
    alpha = 1.0

    coder = cdl.Lasso(alpha, non_negative, l2=l2)
    codes = cdl.sparse_encode(x, atoms, coder, mask if masked else None)

    correlations = ((x - codes @ atoms) * mask) @ atoms.T - l2 * codes
    scores = correlations if non_negative else abs(correlations)
    assert scores.max() < alpha + 1e-9
    is_used = codes != 0
    assert is_used.sum(1).mean() > 2
    np.testing.assert_allclose(correlations[is_used], alpha * np.sign(codes[is_used]), atol=1e-9)


@pytest.mark.parametrize(("size", "atom_length"), [(3e38, 1.0), (1e30, 1e10)])
def test_a_lasso_whose_products_overflow_float32_takes_float64(size, atom_length):
    atoms = abs(problem(0)[0]) * atom_length
    x = np.full((3, 12), size)
    with warnings.catch_warnings(action="ignore"):
        codes = cdl.sparse_encode(x.astype("f"), atoms.astype("f"), cdl.Lasso(0.1))
    assert not np.isnan(codes).any() and codes.any()


def least_l1(atoms, row):
    return linprog(np.ones(2 * len(atoms)), A_eq=np.hstack([atoms.T, -atoms.T]), b_eq=row).fun


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_basis_pursuit_equals_the_linear_programme(seed, masked):
    atoms, x, mask = problem(seed, masked)
    for z, row, seen in zip(code(cdl.BasisPursuit(), atoms, x, mask), x, mask, strict=True):
        np.testing.assert_allclose(z @ atoms[:, seen], row[seen], atol=1e-8)
        assert np.abs(z).sum() == pytest.approx(least_l1(atoms[:, seen], row[seen]), rel=1e-7)


def test_basis_pursuit_with_ties_and_repeated_atoms():
    parts = (
        basis(16, dtype=torch.float64)
        for basis in (cdl.bases.haar, cdl.bases.identity, cdl.bases.dct)
    )
    atoms = cdl.bases.union(*parts).numpy()
    x = np.random.default_rng(0).integers(-1, 2, (60, 16)).astype(float)
    z = code(cdl.BasisPursuit(), atoms, x)
    np.testing.assert_allclose(z @ atoms, x, atol=1e-8)
    np.testing.assert_allclose(np.abs(z).sum(1), [least_l1(atoms, row) for row in x], rtol=1e-7)


@pytest.mark.parametrize("coder", [cdl.OMP(8), cdl.BasisPursuit()])
@pytest.mark.parametrize("seed", range(5))
def test_planted_codes_below_the_coherence_bound_are_recovered(coder, seed):
    rng = np.random.default_rng(seed)
    atoms = cdl.bases.union(
        *(b(128, dtype=torch.float64) for b in (cdl.bases.identity, cdl.bases.dct))
    )
    most = cdl.guaranteed_sparsity(atoms)
    assert most == 4
    z = np.zeros((20, 256))
    for row in z:
        size = rng.integers(1, most + 1)
        row[rng.choice(256, size, replace=False)] = rng.choice([-1, 1], size) * 10 ** rng.uniform(
            -2, 1, size
        )
    np.testing.assert_allclose(code(coder, atoms, z @ atoms.numpy()), z, atol=1e-8)


@pytest.mark.parametrize("masked", [False, True])
def test_matching_pursuit_follows_its_definition(masked):
    atoms, x, mask = problem(1, masked)
    expected = np.zeros((len(x), len(atoms)))
    for z, row, seen in zip(expected, x, mask, strict=True):
        visible, left = atoms[:, seen], row[seen]
        norms = np.linalg.norm(visible, axis=1)
        for _ in range(40):
            best = np.abs(visible @ left / norms).argmax()
            z[best] += visible[best] @ left / norms[best] ** 2
            left = row[seen] - z @ visible
    np.testing.assert_allclose(code(cdl.MatchingPursuit(40), atoms, x, mask), expected, atol=1e-9)


def test_matching_pursuit_residual_falls_to_zero():
    atoms, x, _ = problem(0)
    errors = [
        np.linalg.norm(x - code(cdl.MatchingPursuit(k), atoms, x) @ atoms)
        for k in (1, 3, 9, 27, 200)
    ]
    assert errors == sorted(errors, reverse=True) and errors[-1] < 1e-6


@pytest.mark.parametrize(
    "coder", [cdl.MatchingPursuit(5), cdl.Lasso(0.3), cdl.Lasso(0.3, True), cdl.BasisPursuit()]
)
def test_gradcheck(coder):
    atoms, x, mask = map(torch.tensor, problem(0, masked=True, m=6, n=9))
    layer = cdl.DictionaryLayer.from_atoms(atoms, coder)
    inputs = atoms.requires_grad_(), x[:2].requires_grad_()
    assert torch.autograd.gradcheck(
        lambda w, r: functional_call(layer, {"weight": w}, (r, mask[:2])), inputs
    )


def test_solvers_say_when_they_do_not_converge():
    atoms, x, _ = problem(0)
    with pytest.warns(cdl.ConvergenceWarning, match="6 of 6 rows.*max_iter=2"):
        code(cdl.Lasso(0.01, max_iter=2), atoms, x)
    with pytest.warns(cdl.ConvergenceWarning, match="do not span"):
        code(cdl.BasisPursuit(), atoms[:4], x)
