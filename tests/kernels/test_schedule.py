import pytest
import torch

from cdl_lightning.kernels.shortlist_torch import Schedule


@pytest.mark.parametrize(
    ("n_atoms", "n_features", "n_nominees"),
    [
        pytest.param(8192, 256, 16, id="twice the sparsity"),
        pytest.param(8192, 128, 64, id="times (256 / features) squared"),
        pytest.param(8192, 32, 256, id="up to 256"),
        pytest.param(800, 32, 100, id="up to an eighth of the atoms"),
        pytest.param(64, 32, 16, id="never under twice the sparsity"),
    ],
)
def test_the_shortlist_has_its_documented_length(n_atoms, n_features, n_nominees):
    atoms = torch.empty(n_atoms, n_features, device="meta")
    schedule = Schedule.of(sparsity=8, rounds=4, atoms=atoms, signed=True)
    assert schedule.n_nominees == n_nominees
    assert schedule.sizes == (2, 4, 6, 8)
