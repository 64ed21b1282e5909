import math

import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.training import losses


def written_out(z1, z2, temperature):
    views = [*z1, *z2]
    total = 0.0
    for i, view in enumerate(views):
        terms = [math.exp(torch.cosine_similarity(view, other, 0) / temperature) for other in views]
        total -= math.log(terms[(i + len(z1)) % len(views)] / (sum(terms) - terms[i]))
    return total / len(views)


@pytest.mark.parametrize("temperature", [0.1, 0.5, 2.0])
def test_nt_xent_equals_its_formula(temperature):
    z1, z2 = torch.randn(2, 5, 7, dtype=torch.float64, requires_grad=True)
    with torch.no_grad():
        assert cdl.nt_xent(z1, z2, temperature) == pytest.approx(written_out(z1, z2, temperature))
    assert torch.autograd.gradcheck(lambda a, b: cdl.nt_xent(a, b, temperature), (z1, z2))


def test_a_zero_code_at_a_tiny_temperature_under_autocast():
    z1, z2 = torch.randn(2, 4, 6)
    z1[2] = 0
    with torch.autocast("cpu", torch.bfloat16):
        loss = cdl.nt_xent(z1.requires_grad_(), z2, 0.001)
    loss.backward()
    assert loss == cdl.nt_xent(z1, z2, 0.001) and loss.isfinite()
    assert z1.grad.isfinite().all() and not z1.grad[2].any()


@pytest.mark.parametrize(
    ("rows", "temperature", "message"), [(1, 0.5, "2 rows"), (3, 0, "temperature")]
)
def test_bad_input(rows, temperature, message):
    with pytest.raises(ValueError, match=message):
        cdl.nt_xent(torch.ones(rows, 2), torch.ones(rows, 2), temperature)


@pytest.mark.parametrize("n_atoms", [20, 400])
def test_the_training_losses_have_the_gradients_of_their_plain_forms(n_atoms):
    layer = cdl.DictionaryLayer(10, n_atoms, cdl.OMP(3)).double()
    x = torch.randn(12, 10).double()
    mask = torch.rand(12, 10) > 0.2
    codes = layer.sparse(x, mask)
    z = layer(x, mask)
    errors = ((x - layer.decode(z)) * mask).square().sum(1) / (x * mask).square().sum(1)
    for pair in (
        (
            cdl.nt_xent(layer.sparse(x[:6], mask[:6]), layer.sparse(x[6:], mask[6:])),
            cdl.nt_xent(z[:6], z[6:]),
        ),
        (losses.reconstruction_loss(x, mask, codes, layer.atoms), errors.mean()),
    ):
        torch.testing.assert_close(*pair)
        torch.testing.assert_close(
            *(torch.autograd.grad(v, layer.weight, retain_graph=True) for v in pair)
        )
