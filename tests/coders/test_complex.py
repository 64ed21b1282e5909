"""Complex rows and atoms in the coders, the layer and the bases, against plain NumPy."""

import numpy as np
import pytest
import torch
from scipy import sparse

import cdl_lightning as cdl
from cdl_lightning.base.codes import Codes

# Torch and NumPy only warn when they drop an imaginary part.
pytestmark = pytest.mark.filterwarnings("error:Casting complex values")

GREEDY = [cdl.OMP(3), cdl.ShortlistOMP(3), cdl.MatchingPursuit(3), cdl.SimultaneousOMP(3)]


def gaussian(seed, *shape):
    rng = np.random.default_rng(seed)
    return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


ATOMS = unit(gaussian(0, 14, 10))
X = gaussian(1, 6, 10)
ALL_OBSERVED = np.ones(X.shape, bool)
SOME_OBSERVED = np.random.default_rng(2).random(X.shape) < 0.8
with_and_without_mask = pytest.mark.parametrize("mask", [None, SOME_OBSERVED], ids=["all", "some"])


def least_squares(x, atoms, support):
    z = np.zeros(len(atoms), complex)
    z[support] = np.linalg.lstsq(atoms[support].T, x, rcond=None)[0]
    return z


def plain_omp(x, atoms, sparsity, tolerance=0.0):
    z = np.zeros(len(atoms), complex)
    support = []
    while len(support) < sparsity and np.linalg.norm(x - z @ atoms) > tolerance:
        support.append(np.abs(unit(atoms).conj() @ (x - z @ atoms)).argmax())
        z = least_squares(x, atoms, support)
    return z


def plain_matching_pursuit(x, atoms, n_iter):
    z = np.zeros(len(atoms), complex)
    for _ in range(n_iter):
        products = unit(atoms).conj() @ (x - z @ atoms)
        best = np.abs(products).argmax()
        z[best] += products[best] / np.linalg.norm(atoms[best])
    return z


@with_and_without_mask
@pytest.mark.parametrize(
    ("coder", "plain", "settings"),
    [
        (cdl.OMP(3), plain_omp, [3]),
        (cdl.OMP(tolerance=2.0), plain_omp, [10, 2.0]),
        (cdl.ShortlistOMP(3), plain_omp, [3]),
        (cdl.MatchingPursuit(8), plain_matching_pursuit, [8]),
    ],
)
def test_greedy_codes_equal_the_plain_formulas(coder, plain, settings, mask):
    atoms = ATOMS * np.arange(1, 15)[:, None]
    observed = ALL_OBSERVED if mask is None else mask
    expected = [plain(x[m], atoms[:, m], *settings) for x, m in zip(X, observed, strict=True)]
    codes = cdl.sparse_encode(np.where(observed, X, np.nan), atoms, coder, mask)
    np.testing.assert_allclose(codes, expected, atol=1e-10)


@with_and_without_mask
def test_simultaneous_omp_adds_the_atom_that_lowers_the_error_most(mask):
    observed = ALL_OBSERVED if mask is None else mask

    def fit(support):
        pairs = zip(X, observed, strict=True)
        return np.array([least_squares(x[m], ATOMS[:, m], support) for x, m in pairs])

    def error(support):
        return np.linalg.norm((X - fit(support) @ ATOMS) * observed)

    support = []
    for _ in range(4):
        support.append(np.argmin([error([*support, atom]) for atom in range(len(ATOMS))]))
    group_mask = None if mask is None else mask[None]
    codes = cdl.sparse_encode(X[None], ATOMS, cdl.SimultaneousOMP(4), group_mask)
    np.testing.assert_allclose(codes[0], fit(support), atol=1e-10)


def test_a_threshold_keeps_the_phase():
    products = X @ ATOMS.conj().T
    expected = np.exp(1j * np.angle(products)) * np.maximum(np.abs(products) - 1, 0)
    np.testing.assert_allclose(cdl.sparse_encode(X, ATOMS, cdl.Threshold(1.0)), expected)


@pytest.mark.parametrize(("x", "atoms"), [(X.real, ATOMS), (X, ATOMS.real)])
def test_one_complex_array_makes_the_codes_complex(x, atoms):
    expected = [plain_omp(row, atoms, 3) for row in x]
    for rows in (x, x.tolist(), sparse.csr_matrix(x), torch.from_numpy(x.conj()).conj()):
        np.testing.assert_allclose(cdl.sparse_encode(rows, atoms, cdl.OMP(3)), expected, atol=1e-10)


def test_single_precision_stays_single():
    assert cdl.sparse_encode(X.astype("c8"), ATOMS.real.astype("f4")).dtype == np.complex64
    assert cdl.sparse_encode(X.astype("c8"), ATOMS).dtype == np.complex128


@pytest.mark.parametrize("coder", GREEDY)
def test_zero_rows_and_no_rows(coder):
    assert not cdl.sparse_encode(0 * X, ATOMS, coder).any()
    layer = cdl.DictionaryLayer.from_atoms(ATOMS, coder)
    assert layer.decode(layer.encode(X[:0])).shape == (0, 10)


def test_sparse_coder_takes_complex_atoms_and_gaps():
    coder = cdl.SparseCoder(ATOMS, cdl.OMP(3))
    codes = coder.fit_transform(np.where(SOME_OBSERVED, X, np.nan))
    np.testing.assert_allclose(codes, cdl.sparse_encode(X, ATOMS, cdl.OMP(3), SOME_OBSERVED))
    np.testing.assert_allclose(coder.inverse_transform(codes), codes @ ATOMS)
    np.testing.assert_allclose(coder.transform(X.real), coder.transform(X.real + 0j))


@with_and_without_mask
@pytest.mark.parametrize("coder", [*GREEDY, cdl.Threshold(1.0)])
def test_gradients_of_the_codes(coder, mask):
    layer = cdl.DictionaryLayer.from_atoms(ATOMS, coder)

    def codes(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, (x, mask))

    inputs = [torch.tensor(array, requires_grad=True) for array in (X, ATOMS)]
    assert torch.autograd.gradcheck(codes, inputs, fast_mode=True)


def test_compact_codes_decode_with_no_conjugate():
    codes = cdl.DictionaryLayer.from_atoms(ATOMS, cdl.OMP(3)).encode(X)
    dense = codes.to_dense().numpy()
    np.testing.assert_array_equal(codes.to_csr().toarray(), dense)
    for atoms in (ATOMS, ATOMS.real):
        np.testing.assert_allclose(codes.decode(torch.from_numpy(atoms)), dense @ atoms)

    def decode(values, atoms):
        return Codes(codes.indices, values, codes.n_atoms).decode(atoms)

    inputs = [codes.values.clone().requires_grad_(), torch.tensor(ATOMS, requires_grad=True)]
    assert torch.autograd.gradcheck(decode, inputs, fast_mode=True)


def test_a_random_complex_layer_learns_by_gradient_descent():
    generator = torch.Generator().manual_seed(0)
    layer = cdl.DictionaryLayer(10, 6, cdl.OMP(1), generator, complex=True)
    assert layer.is_random
    x = torch.from_numpy(X.astype("c8"))
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.05)
    errors = []
    for _ in range(40):
        error = (layer.decode(layer(x)) - x).abs().square().sum()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        errors.append(error.item())
    assert errors[-1] < errors[0] / 2
    assert not layer.is_random


@pytest.mark.parametrize(
    ("coder", "name"),
    [
        (cdl.Lasso(0.1), "Lasso"),
        (cdl.GroupLasso(0.1, 2), "GroupLasso"),
        (cdl.BasisPursuit(), "BasisPursuit"),
        (cdl.OMP(2, non_negative=True), "non-negative OMP"),
        (cdl.ShortlistOMP(2, non_negative=True), "non-negative OMP"),
        (cdl.Threshold(0.1, non_negative=True), "non-negative Threshold"),
        (cdl.OMP(2, backend="numba"), "backend 'numba'"),
    ],
)
def test_other_coders_refuse_by_name(coder, name):
    with pytest.raises(ValueError, match=f"{name} takes only real numbers"):
        cdl.sparse_encode(X, ATOMS, coder)


def test_export_refuses_by_name():
    with pytest.raises(ValueError, match="exported OMP takes only real numbers"):
        torch.export.export(cdl.DictionaryLayer.from_atoms(ATOMS), (torch.from_numpy(X),))


def test_a_real_layer_drops_no_imaginary_part():
    layer = cdl.DictionaryLayer.from_atoms(ATOMS.real)
    codes = cdl.DictionaryLayer.from_atoms(ATOMS).encode(X).to_dense()
    calls = [(layer, X), (layer.encode, X), (layer.decode, codes)]
    for method, argument in [*calls, (layer.set_atoms, torch.from_numpy(ATOMS))]:
        with pytest.raises(ValueError, match="real numbers"):
            method(argument)


def test_an_infinite_imaginary_part_is_named():
    x = X.copy()
    x[2, 3] = complex(1, np.inf)
    with pytest.raises(ValueError, match="row 2, column 3"):
        cdl.sparse_encode(x, ATOMS)


def test_the_complex_fourier_basis_gives_the_fft():
    patch = gaussian(3, 4, 6)
    atoms = cdl.bases.fourier((4, 6), torch.float64, complex=True)
    codes = cdl.sparse_encode(patch.ravel(), atoms, cdl.OMP(24))
    np.testing.assert_allclose(codes, np.fft.fft2(patch, norm="ortho").ravel())
    assert cdl.coherence(atoms) < 1e-12


def test_complex_gabor_atoms_are_waves_under_windows():
    atoms = cdl.bases.gabor(16, hop=4, complex=True)
    assert atoms.dtype == torch.complex64
    assert np.linalg.matrix_rank(atoms) == 16
    offsets = np.arange(16) - 6
    wave = np.exp(-(offsets**2) / 8 + 2j * np.pi * 7 / 8 * offsets)
    np.testing.assert_allclose(atoms[15], unit(wave), atol=1e-6)
    spikes_and_waves = cdl.bases.union(cdl.bases.identity(16), cdl.bases.fourier(16, complex=True))
    assert cdl.coherence(spikes_and_waves) == pytest.approx(1 / 4)
