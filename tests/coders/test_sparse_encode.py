"""Codes on a user's own atoms, whatever their length."""

import numpy as np
import pytest
import scipy.sparse
import sklearn.decomposition
from sklearn.linear_model import orthogonal_mp
from sklearn.utils.estimator_checks import parametrize_with_checks

import cdl_lightning as cdl


@pytest.fixture(scope="module")
def sensing():
    """Codes with four non-zeros, and atoms whose lengths differ a hundredfold."""
    rng = np.random.default_rng(0)
    atoms = rng.standard_normal((100, 50)) * np.geomspace(0.3, 30, 100)[:, None]
    codes = rng.standard_normal((20, 100)) * (rng.random((20, 100)).argsort(1) < 4)
    return codes, atoms


def strongest(signals, atoms, mask):
    assert np.allclose(atoms.norm(dim=1), 1)
    return cdl.OMP(4)(signals, atoms, mask).to_dense()


@pytest.mark.parametrize(
    "coder",
    [cdl.OMP(4), cdl.OMP(tolerance=1e-6), cdl.ShortlistOMP(6), cdl.MatchingPursuit(200), strongest],
)
def test_greedy_codes_are_recovered_on_the_atoms_as_given(sensing, coder):
    codes, atoms = sensing
    np.testing.assert_allclose(cdl.sparse_encode(codes @ atoms, atoms, coder), codes, atol=1e-6)


def test_omp_chooses_among_unit_atoms(sensing):
    _, atoms = sensing
    x = np.random.default_rng(1).standard_normal((9, 50))
    lengths = np.linalg.norm(atoms, axis=1)
    expected = orthogonal_mp(atoms.T / lengths, x.T, n_nonzero_coefs=5).T / lengths
    np.testing.assert_allclose(cdl.sparse_encode(x, atoms, cdl.OMP(5)), expected, atol=1e-10)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_penalty_applies_to_the_atoms_as_given(sensing, dtype):
    codes, atoms = sensing
    x = codes @ atoms
    expected = sklearn.decomposition.sparse_encode(x, atoms, algorithm="lasso_lars", alpha=3)
    found = cdl.sparse_encode(x.astype(dtype), atoms.astype(dtype), cdl.Lasso(3))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("scale", [1e-6, 5, 1e7])
def test_basis_pursuit_senses_compressively(sensing, scale):
    codes, _ = sensing
    atoms = scale * np.random.default_rng(2).standard_normal((100, 40))
    found = cdl.sparse_encode(codes @ atoms, atoms, cdl.BasisPursuit())
    np.testing.assert_allclose(found, codes, atol=1e-8)


@pytest.mark.parametrize("shape", [(5,), (4, 1)])
def test_a_mask_of_the_wrong_shape_is_refused_beside_a_masked_array(shape):
    x = np.ma.masked_equal(np.eye(4), 1)
    with pytest.raises(ValueError, match="mask has shape"):
        cdl.sparse_encode(x, np.eye(4), mask=np.ones(shape, bool))


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_basis_pursuit_takes_atoms_whose_squares_leave_float32(sensing, scale):
    codes, _ = sensing
    atoms = np.random.default_rng(2).standard_normal((100, 40))
    x = (codes @ atoms).astype("f4")
    found = cdl.sparse_encode(x, (scale * atoms).astype("f4"), cdl.BasisPursuit())
    np.testing.assert_allclose(scale * found, codes, atol=1e-4)


def test_inputs_of_any_form_give_the_same_codes_and_are_not_changed(sensing):
    codes, atoms = sensing
    x = codes @ atoms
    x.flags.writeable = False
    original = atoms.copy()
    coder = cdl.OMP(4)
    for rows in (x.tolist(), np.asfortranarray(x), scipy.sparse.coo_matrix(x)):
        np.testing.assert_allclose(cdl.sparse_encode(rows, atoms, coder), codes, atol=1e-9)
    np.testing.assert_allclose(cdl.sparse_encode(x[3], atoms, coder), codes[3], atol=1e-9)
    assert cdl.sparse_encode(x.reshape(4, 5, 50), atoms, coder).shape == (4, 5, 100)
    assert cdl.sparse_encode(x.astype("f4"), (99 * atoms).astype(int), coder).dtype == "f8"
    np.testing.assert_array_equal(atoms, original)

    mask = np.random.default_rng(3).random(x.shape) > 0.1
    holed = np.where(mask, x, np.nan)
    np.testing.assert_allclose(cdl.sparse_encode(holed, atoms, coder, mask), codes, atol=1e-9)
    transformer = cdl.SparseCoder(atoms, coder)
    np.testing.assert_allclose(transformer.inverse_transform(transformer.transform(holed)), x)


def test_bad_input_is_named(sensing):
    codes, atoms = sensing
    x = codes @ atoms
    with pytest.raises(ValueError, match="atom 7 is zero"):
        cdl.sparse_encode(x, atoms * (np.arange(100) != 7)[:, None], cdl.Lasso())
    with pytest.raises(ValueError, match="rows of 100 features"):
        cdl.sparse_encode(x, atoms.T)
    with pytest.raises(ValueError, match="hide missing entries with a mask"):
        cdl.sparse_encode(x * np.nan, atoms)
    with pytest.raises(TypeError, match="coder must be an object"):
        cdl.sparse_encode(x, atoms, "omp")
    with pytest.raises(ValueError, match="n_features=49, but the atoms have 50"):
        cdl.SparseCoder(atoms).fit(x[:, 1:])


def test_the_transformer_takes_groups(sensing):
    codes, atoms = sensing
    x = (codes @ atoms).reshape(4, 5, 50)
    coder = cdl.SimultaneousOMP(3)
    expected = cdl.sparse_encode(x, atoms, coder)
    np.testing.assert_array_equal(cdl.SparseCoder(atoms, coder).fit_transform(x), expected)


@parametrize_with_checks([cdl.SparseCoder(), cdl.SparseCoder("dct+identity", cdl.Lasso(l2=0.1))])
def test_scikit_learns_checks(estimator, check):
    check(estimator)
