import numpy as np
import pytest
import pywt
import torch
from scipy import fft
from sklearn.decomposition import PCA

import cdl_lightning as cdl
from cdl_lightning.dictionary import bases


@pytest.mark.parametrize("basis", [bases.dct, bases.fourier, bases.haar])
@pytest.mark.parametrize("size", [1, 2, 7, 12, (8, 8), (3, 6)])
def test_bases_are_orthonormal(basis, size):
    atoms = basis(size)
    torch.testing.assert_close(atoms @ atoms.T, torch.eye(int(np.prod(size))))


def test_coefficients_equal_scipy_and_pywavelets():
    x, double = np.random.default_rng(0).standard_normal((4, 16)), torch.float64
    np.testing.assert_allclose(
        bases.dct((4, 16), dtype=double).numpy() @ x.ravel(), fft.dctn(x, norm="ortho").ravel()
    )
    np.testing.assert_allclose(
        bases.haar(16, double).numpy() @ x[0], np.concatenate(pywt.wavedec(x[0], "haar"))
    )
    wave = np.sin(2 * np.pi * 3 * np.arange(16) / 16) / 8**0.5
    np.testing.assert_allclose(bases.fourier(16, double)[6], wave, atol=1e-12)


@pytest.mark.parametrize(
    "atoms", [bases.dct((8, 8), 256), bases.dct(9, 20), bases.gabor(30), bases.gabor((8, 6))]
)
def test_frames_are_overcomplete_unit_and_span_the_space(atoms):
    torch.testing.assert_close(atoms.norm(dim=1), torch.ones(len(atoms)))
    assert (
        len(atoms) > atoms.shape[1] == torch.linalg.matrix_rank(atoms)
        and cdl.coherence(atoms) < 0.9999
    )


def test_a_gabor_atom_is_a_windowed_cosine():
    t = np.arange(16) - 6
    atom = np.exp(-(t**2) / (2 * 2.0**2)) * np.cos(np.pi * t / 2)
    assert (bases.gabor(16, hop=4).numpy() @ atom / np.linalg.norm(atom)).max() == pytest.approx(1)


def test_pca_equals_scikit_learn(digits):
    overlap = (
        bases.pca(digits[0].reshape(-1, 8, 8), 6).numpy()
        @ PCA(6).fit(digits[0].astype(float)).components_.T
    )
    np.testing.assert_allclose(np.abs(overlap), np.eye(6), atol=1e-4)


def test_names_and_their_errors():
    assert torch.equal(
        bases.by_name("DCT + haar", 8, None), bases.union(bases.dct(8), bases.haar(8))
    )
    with pytest.raises(ValueError, match=r"one of.*'wave'"):
        bases.by_name("wave", 8, None)
    with pytest.raises(ValueError, match="one length"):
        bases.union(bases.dct(8), bases.dct(9))
    with pytest.raises(ValueError, match="try 196"):
        bases.dct((8, 8), 200)


def test_coherence_and_its_bounds(monkeypatch):
    mercedes = [[np.cos(a), np.sin(a)] for a in np.arange(3) * 2 * np.pi / 3]
    assert cdl.coherence(mercedes) == pytest.approx(cdl.welch_bound(3, 2)) == pytest.approx(0.5)
    assert cdl.guaranteed_sparsity(mercedes) == 1 and cdl.guaranteed_sparsity(np.eye(5)) == 5
    monkeypatch.setattr("cdl_lightning.base.tensors._CHUNK_NUMBERS", 100)
    atoms = torch.nn.functional.normalize(torch.randn(140, 9))
    expected = float((atoms @ atoms.T - torch.eye(140)).abs().max())
    assert cdl.welch_bound(140, 9) < cdl.coherence(5 * atoms) == pytest.approx(expected)
