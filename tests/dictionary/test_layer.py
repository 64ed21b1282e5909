import numpy as np
import pytest
import torch

import cdl_lightning as cdl


@pytest.mark.parametrize(
    ("m", "n", "s", "message"),
    [(8, 4, 5, "sparsity=5.*n_atoms=4"), (4, 8, 5, "sparsity=5.*n_features=4")],
)
def test_impossible_sizes_are_named(m, n, s, message):
    with pytest.raises(ValueError, match=message):
        cdl.DictionaryLayer(m, n, cdl.OMP(s))


@pytest.mark.parametrize("sizes", [(1,), (2,), (2048, 10)])
def test_default_sizes_work(sizes):
    layer = cdl.DictionaryLayer(*sizes)
    x = 2 * layer.atoms[:3].detach()
    torch.testing.assert_close(layer.decode(layer.encode(x)), x)


def test_from_atoms_copies_normalises_and_keeps_the_type():
    atoms, state = (
        torch.tensor([[3.0, 4.0], [0.0, 2.0]], dtype=torch.float64),
        torch.get_rng_state(),
    )
    layer = cdl.DictionaryLayer.from_atoms(atoms)
    torch.testing.assert_close(layer.atoms, torch.tensor([[0.6, 0.8], [0, 1]], dtype=torch.float64))
    assert atoms[0, 0] == 3 and torch.equal(state, torch.get_rng_state())


def test_atoms_stay_unit_under_any_optimiser():
    layer = cdl.DictionaryLayer(8, 12)
    layer(torch.randn(5, 8)).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=3).step()
    torch.testing.assert_close(layer.atoms.norm(dim=1), torch.ones(12))


def test_awkward_inputs_work_and_are_left_alone(tmp_path):
    x = np.random.default_rng(0).integers(-9, 9, (10, 8))
    np.save(tmp_path / "x.npy", x.astype(np.float32))
    layer = cdl.DictionaryLayer(8, 12)
    expected = layer(torch.tensor(x).float())
    reversed_view, mapped = x[::-1].astype(float)[::-1], np.load(tmp_path / "x.npy", mmap_mode="r")
    for form in (
        x,
        x.tolist(),
        x.astype(">f8"),
        reversed_view,
        mapped,
        torch.tensor(x.T.copy()).float().T,
    ):
        torch.testing.assert_close(layer(form), expected)
        np.testing.assert_array_equal(form, x)
    torch.testing.assert_close(layer(x.reshape(2, 5, 8)), expected.view(2, 5, 12))
    torch.testing.assert_close(layer(x[3]), expected[3])


@pytest.mark.parametrize("coder", [cdl.OMP(3), cdl.OMP(tolerance=1.0)])
def test_chunks_change_nothing(monkeypatch, coder):
    layer = cdl.DictionaryLayer(8, 8, coder).double()
    x = torch.randn(100, 8) * torch.linspace(0.1, 3, 100)[:, None]
    whole = layer(x)
    monkeypatch.setattr("cdl_lightning.base.tensors._CHUNK_NUMBERS", 1)
    torch.testing.assert_close(layer(x), whole)
    x[70, 2] = torch.inf
    with pytest.raises(ValueError, match="row 70, column 2 is inf"):
        layer(x)


def test_bad_input_is_named():
    layer, x = cdl.DictionaryLayer(4, 6), torch.ones(3, 4)
    with pytest.raises(ValueError, match=r"4 features.*\(3, 5\)"):
        layer(torch.ones(3, 5))
    with pytest.raises(ValueError, match=r"mask has shape \(2, 4\)"):
        layer(x, torch.ones(2, 4))
    x[1, 3] = torch.nan
    with pytest.raises(ValueError, match=r"row 1, column 3 is nan.*mask"):
        layer(x)


def test_a_plain_function_is_a_coder():
    layer = cdl.DictionaryLayer(4, 6, lambda x, atoms, mask: (x @ atoms.T).relu())
    x = torch.randn(5, 4)
    torch.testing.assert_close(layer(x), (x @ layer.atoms.T).relu())
    torch.testing.assert_close(layer.decode(layer.encode(x)), layer.decode(layer(x)))


@pytest.mark.parametrize("n_rows", [1, 3000])
def test_encode_sees_every_change_of_the_atoms_and_every_bad_value(n_rows):
    layer, x = cdl.DictionaryLayer(32, 200), torch.randn(n_rows, 32)
    layer.encode(x)
    layer.weight.data[17] = -5 * x[0]
    codes = layer.encode(x)
    assert codes.indices[0, 0] == 17 and codes.values[0, 0].isclose(-x[0].norm())
    torch.testing.assert_close(codes.to_dense(), layer(x), atol=1e-4, rtol=1e-4)
    assert layer.encode(x[0].numpy()).values.shape == (8,)
    for bad in (torch.nan, -torch.inf):
        x[-1, 3] = bad
        with pytest.raises(ValueError, match=f"row {n_rows - 1}, column 3 is {bad}"):
            layer.encode(x)
