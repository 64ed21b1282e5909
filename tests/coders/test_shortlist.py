import numpy as np
import pytest
import torch
from torch.func import functional_call

import cdl_lightning as cdl
from cdl_lightning.kernels import shortlist_torch
from cdl_lightning.kernels.pursuit import Slots


@pytest.fixture(params=["in place", "packed", "rounded", "torch"])
def shortlist(request, monkeypatch, force_form):
    """Builds a layer on each way to correlate, and on the torch twin."""
    if request.param == "torch":

        def twin(coder, x, weight, mask):
            atoms = torch.nn.functional.normalize(weight, eps=1e-30)
            indices, values = shortlist_torch.pursue(x, atoms, mask, coder.schedule(atoms))
            return Slots(indices.numpy(), values.numpy())

        monkeypatch.setattr(cdl.ShortlistOMP, "_on_cpu", twin)
    elif request.param != "in place":
        force_form("residual" if request.param == "packed" else "screened residual")

    def build(atoms, *arguments, **settings):
        return cdl.DictionaryLayer.from_atoms(atoms, cdl.ShortlistOMP(*arguments, **settings))

    return build


def written_out(x, atoms, sizes, non_negative):
    """Each choice tries every member of the pool by least squares."""
    lengths = np.linalg.norm(atoms, axis=1)
    support, values, residual = [], [], x
    for size in sizes:
        scores = atoms @ residual / lengths
        nominees = np.argsort(-(scores if non_negative else np.abs(scores)))[: len(atoms) // 8]
        kept = [
            j for j, value in zip(support, values, strict=True) if not non_negative or value > 0
        ]
        pool = {*kept, *(j for j in nominees if not non_negative or scores[j] > 1e-9)}
        support, values, residual = [], [], x
        for _ in range(size):
            tries = []
            for atom in pool - set(support):
                z = np.linalg.lstsq(atoms[[*support, atom]].T, x)[0]
                if not non_negative or (z.min() if size == sizes[-1] else z[-1]) > 0:
                    tries.append((np.linalg.norm(x - z @ atoms[[*support, atom]]), atom, z))
            if tries:
                _, atom, values = min(tries)
                support.append(atom)
                residual = x - values @ atoms[support]
    code = np.zeros(len(atoms))
    code[support] = values
    return code


def problem(n_features=21, n_atoms=150, n_rows=7, offset=0.0):
    rng = np.random.default_rng(0)
    atoms = rng.standard_normal((n_atoms, n_features)) + offset
    x = rng.standard_normal((n_rows, n_features)) + offset
    return atoms / np.linalg.norm(atoms, axis=1, keepdims=True), x


@pytest.mark.parametrize(("rounds", "sizes"), [(1, [7]), (4, [2, 4, 6, 7])])
@pytest.mark.parametrize("non_negative", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_equals_the_method_written_out(shortlist, masked, non_negative, rounds, sizes):
    atoms, x = problem(offset=0.8)  # Atoms that are alike turn each other's values negative.
    mask = np.random.default_rng(1).random(x.shape) > 0.2 * masked
    expected = [
        written_out(row[visible], atoms[:, visible], sizes, non_negative)
        for row, visible in zip(x, mask, strict=True)
    ]
    for dtype, tolerance in (("f8", 1e-9), ("f4", 1e-3)):
        layer = shortlist(atoms.astype(dtype), 7, rounds, non_negative)
        codes = layer.encode(np.where(mask, x, np.nan).astype(dtype), mask if masked else None)
        np.testing.assert_allclose(codes.to_dense(), expected, atol=tolerance)


@pytest.mark.parametrize("non_negative", [False, True])
def test_reaches_omp_s_error_on_real_rows(digits, non_negative):
    def error(coder):
        layer = cdl.DictionaryLayer.from_atoms(digits[0] - digits[0].mean(0), coder)
        x = torch.tensor(digits[2] - digits[0].mean(0))
        return (x - layer.decode(layer.encode(x))).square().sum()

    exact = error(cdl.OMP(8, non_negative=non_negative))
    assert error(cdl.ShortlistOMP(8, non_negative=non_negative)) < 1.01 * exact
    assert error(cdl.ShortlistOMP(8, 1, non_negative)) > 1.1 * exact


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_degenerate_atoms_and_rows_give_finite_codes_and_gradients(shortlist, dtype):
    atoms = torch.tensor(problem(n_atoms=8)[0], dtype=dtype)
    atoms[1] = atoms[0]
    atoms[2] = 0
    x = torch.stack([0 * atoms[0], 2 * atoms[0], atoms[5], atoms[3] - atoms[4]]).requires_grad_()
    layer = shortlist(atoms, 3)
    z = layer(x)
    assert (z != 0).sum(1).tolist() == [0, 1, 1, 2]
    torch.testing.assert_close(layer.decode(z), x)
    z.square().sum().backward()
    assert x.grad.isfinite().all() and layer.weight.grad.isfinite().all()
    assert not layer(x, torch.zeros(x.shape, dtype=torch.bool)).any()
    assert layer(x[:0]).shape == (0, 8)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_codes_scale_with_the_rows_and_not_with_the_weight(shortlist, scale):
    atoms, x = (part.astype("f") for part in problem())
    layer = shortlist(atoms, 5)
    expected = layer.encode(x).to_dense()
    layer.weight.data *= 0.1 + 9 * torch.rand(len(atoms), 1)
    torch.testing.assert_close(layer.encode(x * scale).to_dense() / scale, expected)


@pytest.mark.parametrize("masked", [False, True])
def test_gradcheck(masked):
    atoms, x = (torch.tensor(part, requires_grad=True) for part in problem(6, 8, 2))
    layer = cdl.DictionaryLayer.from_atoms(atoms, cdl.ShortlistOMP(3))
    mask = torch.rand(2, 6) > 0.2 if masked else None

    def code(weight, rows):
        return functional_call(layer, {"weight": weight}, (rows, mask))

    assert torch.autograd.gradcheck(code, (atoms, x))


def test_bad_settings_and_rows_are_named():
    with pytest.raises(ValueError, match=r"rounds.*0"):
        cdl.ShortlistOMP(4, 0)
    with pytest.raises(ValueError, match="sparsity=9 cannot exceed n_features=8"):
        cdl.DictionaryLayer(8, 20, cdl.ShortlistOMP(9))
    x = torch.ones(3, 8)
    x[1, 2] = torch.inf
    with pytest.raises(ValueError, match="row 1, column 2 is inf"):
        cdl.DictionaryLayer(8, 20, cdl.ShortlistOMP(2)).encode(x)


def test_many_atoms_among_few_features_get_a_longer_list():
    atoms, x = (torch.tensor(part) for part in problem(48, 4096, 200))

    def error(coder):
        return coder(x, atoms).residual(x, None, atoms).square().sum()

    assert error(cdl.ShortlistOMP(8)) < 1.01 * error(cdl.OMP(8))
    assert cdl.ShortlistOMP(32).schedule(torch.empty(4096, 768)).n_nominees == 64
