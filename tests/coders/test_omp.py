"""One suite for every back end: see the `omp` fixture."""

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from sklearn.linear_model import orthogonal_mp
from torch.func import functional_call

import cdl_lightning as cdl


def problem(m=20, n=45, rows=7, seed=0):
    rng = np.random.default_rng(seed)
    atoms = rng.standard_normal((n, m))
    return atoms / np.linalg.norm(atoms, axis=1, keepdims=True), rng.standard_normal((rows, m))


def dense(layer, x, mask=None):
    return layer.encode(x, mask).to_dense().cpu().numpy()


@pytest.mark.parametrize(
    ("m", "n", "s"), [(20, 45, 6), (2, 3, 1), (33, 7, 7), (9, 130, 4), (530, 20, 3)]
)
def test_equals_scikit_learn(omp, m, n, s):
    atoms, x = problem(m, n)
    expected = orthogonal_mp(atoms.T, x.T, n_nonzero_coefs=s).T
    np.testing.assert_allclose(dense(omp(atoms, s), x), expected, atol=1e-10)
    np.testing.assert_allclose(dense(omp(atoms.astype("f"), s), x), expected, atol=1e-4)


def test_tolerance_is_a_norm_and_the_first_limit_wins(omp):
    atoms, x = problem()
    expected = orthogonal_mp(atoms.T, x.T, tol=2.0**2).T
    np.testing.assert_allclose(dense(omp(atoms, tolerance=2.0), x), expected, atol=1e-10)
    used = (expected != 0).sum(1)
    assert used.min() < 5 < used.max()
    assert (dense(omp(atoms, 5, 2.0), x) != 0).sum(1).tolist() == np.minimum(used, 5).tolist()
    assert not dense(omp(atoms, 5, 100.0), x).any()


def test_a_mask_equals_coding_on_the_visible_entries_whatever_fills_the_rest(omp):
    atoms, x = problem(rows=4)
    mask = np.random.default_rng(1).random(x.shape) > 0.3
    mask[0] = False
    expected = np.zeros((len(x), len(atoms)))
    for i in range(1, len(x)):
        norms = np.linalg.norm(atoms[:, mask[i]], axis=1)
        expected[i] = (
            orthogonal_mp(atoms[:, mask[i]].T / norms, x[i, mask[i]], n_nonzero_coefs=4) / norms
        )
    for filler in (0, 1e6, np.nan):
        np.testing.assert_allclose(
            dense(omp(atoms, 4), np.where(mask, x, filler), mask), expected, atol=1e-10
        )


@pytest.mark.filterwarnings("error::RuntimeWarning:cdl_lightning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_degenerate_atoms_and_rows_give_finite_codes_and_gradients(omp, dtype):
    atoms = torch.tensor(problem(n=8)[0], dtype=dtype)
    atoms[1], atoms[2] = atoms[0], 0
    x = torch.stack([0 * atoms[0], 2 * atoms[0], atoms[5], atoms[3] - atoms[4]]).requires_grad_()
    layer = omp(atoms, 3)
    z = layer(x)
    assert (z != 0).sum(1).tolist() == [0, 1, 1, 2]
    torch.testing.assert_close(layer.decode(z).cpu(), x)
    z.square().sum().backward()
    assert x.grad.isfinite().all() and layer.weight.grad.isfinite().all()


@pytest.mark.parametrize("scale", [1e-25, 1e-6, 1e6, 1e25])
def test_codes_scale_with_the_rows(omp, scale):
    atoms, x = problem(rows=3)
    layer = omp(atoms.astype("f"), 5)
    np.testing.assert_allclose(dense(layer, x * scale) / scale, dense(layer, x), atol=1e-4)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("alike", [0, 0.3])
def test_non_negative_values_are_scipy_s_on_their_support(omp, masked, alike):
    """Atoms that are alike make refits turn negative."""
    atoms, x = (part + alike for part in problem(12, 40, rows=12))
    layer = omp(atoms, 7, non_negative=True)
    atoms, mask = layer.atoms.detach().cpu().numpy(), np.random.default_rng(1).random(x.shape) > 0.1
    for row, seen, z in zip(
        x, mask | (not masked), dense(layer, x, mask if masked else None), strict=True
    ):
        used, visible = z != 0, atoms[:, seen]
        np.testing.assert_allclose(z[used], nnls(visible[used].T, row[seen])[0], atol=1e-8)
        assert used.sum() == 7 or (visible @ (row[seen] - z @ visible)).max() < 1e-8


def test_non_negative_codes_take_the_best_positive_match_and_end_at_the_optimum(omp):
    atoms, x = problem(20, 9)
    first = dense(omp(atoms, 1, non_negative=True), x)
    assert (first.argmax(1) == (x @ atoms.T).argmax(1)).all()
    assert not dense(omp(np.abs(atoms), 3, non_negative=True), -np.abs(x)).any()
    layer = omp(np.abs(atoms), 9, non_negative=True)
    expected = [nnls(np.abs(atoms).T, row)[0] for row in np.abs(x)]
    np.testing.assert_allclose(dense(layer, np.abs(x)), expected, atol=1e-8)


@pytest.mark.parametrize("non_negative", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_gradcheck(omp, masked, non_negative):
    atoms, x = (torch.tensor(a, requires_grad=True) for a in problem(6, 8, rows=2))
    layer, mask = (
        omp(atoms, 3, non_negative=non_negative),
        torch.rand(2, 6) > 0.2 if masked else None,
    )

    def code(weight, rows):
        return functional_call(layer, {"weight": weight.to(layer.weight.device)}, (rows, mask))

    assert torch.autograd.gradcheck(code, (atoms, x), fast_mode=layer.coder.backend == "triton")


def test_autocast_changes_nothing(omp):
    atoms, x = problem(rows=3)
    layer, results = omp(atoms.astype("f"), 5), []
    for enabled in (False, True):
        with torch.autocast(layer.weight.device.type, torch.bfloat16, enabled):
            z = layer(x)
            results.append((z, *torch.autograd.grad(z.square().sum(), layer.weight)))
    torch.testing.assert_close(*results)


def test_no_rows(omp):
    assert dense(omp(problem()[0], 3), np.zeros((0, 20))).shape == (0, 45)


def test_what_is_kept_for_gradients_does_not_grow_with_atoms_times_sparsity():
    layer, saved = cdl.DictionaryLayer(16, 500, cdl.OMP(8)), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        layer.sparse(torch.randn(1000, 16))
    assert sum(saved) < 1000 * (16 + 2 * 8) + 4 * 500 * 16


def test_a_tiny_tolerance_is_met_in_float32():
    atoms, x = problem(rows=300)
    layer = cdl.DictionaryLayer.from_atoms(atoms.astype("f"), cdl.OMP(tolerance=1e-4))
    assert np.linalg.norm(dense(layer, x) @ atoms - x, axis=1).max() < 1.2e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "sparsity, a tolerance"),
        ({"sparsity": 0}, "sparsity.*0"),
        ({"tolerance": -1}, "tolerance.*-1"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        cdl.OMP(**settings)


def test_no_positive_match_reads_no_atom_beyond_the_last():
    """The rows are so wide that such a read would leave the process's memory."""
    atoms = torch.nn.functional.normalize(torch.rand(3, 50_000))
    assert not cdl.OMP(2, non_negative=True)(-torch.rand(1, 50_000), atoms).values.any()
