"""The convolutional layer and its pursuit, against written-out formulas."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule

from cdl_lightning.dictionary import convolution
from cdl_lightning.dictionary.convolution import ConvDictionaryLayer
from cdl_lightning.kernels.convolution import revise, torch_rounds


@pytest.fixture(params=["compiled", "torch"])
def backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(convolution, "compiled_rounds", torch_rounds)


def matching_pursuit(x, atoms, threshold, local):
    """Correlates afresh at each step, and takes the best shift of all, or the locally best."""
    residual, length = x.clone(), atoms.shape[2]
    z = x.new_zeros(len(atoms), x.shape[1] - length + 1)
    while (
        products := torch.einsum("kcl,ctl->kt", atoms, residual.unfold(1, length, 1))
    ).abs().max() > threshold:
        peaks = [float(block.abs().max()) for block in products.split(length, 1)]
        for b, peak in enumerate(peaks):
            if peak > threshold and peak == max(peaks[max(b - 1, 0) : b + 2] if local else peaks):
                k, t = (products.abs() == peak).nonzero()[0]
                z[k, t] += products[k, t]
                residual[:, t : t + length] -= products[k, t] * atoms[k]
    return z


@pytest.mark.parametrize("shape", [(2, 4, 7, 90), (1, 1, 5, 64), (3, 5, 1, 20), (2, 3, 9, 9)])
def test_the_pursuit_is_locally_greedy(backend, shape):
    n_channels, n_atoms, length, n_steps = shape
    layer = ConvDictionaryLayer(n_channels, n_atoms, length, threshold=0.7).double()
    x = torch.randn(3, n_channels, n_steps, dtype=torch.float64)
    expected = torch.stack([matching_pursuit(s, layer.atoms.detach(), 0.7, True) for s in x])
    assert expected.any()
    torch.testing.assert_close(layer(x), expected)


def image_pursuit(x, atoms, threshold):
    """Correlates afresh in each round, and takes the best shift of each locally best block."""
    residual, (height, width) = x.clone(), atoms.shape[2:]
    z = torch.zeros_like(F.conv2d(x, atoms))
    while (products := F.conv2d(residual, atoms)).abs().max() > threshold:
        peaks = F.max_pool2d(products.abs().amax(0, keepdim=True), (height, width), ceil_mode=True)
        reach = min(height - 1, 1)
        best_around = F.max_pool2d(peaks, (2 * reach + 1, 3), 1, (reach, 1))
        winners = peaks[(peaks == best_around) & (peaks > threshold)]
        z += products * torch.isin(products.abs(), winners)
        residual = x - F.conv_transpose2d(z, atoms)
    return z


@pytest.mark.parametrize(
    ("n_atoms", "atom_shape", "extent"),
    [(7, (4, 5), (19, 23)), (1, (3, 2), (9, 30)), (3, (1, 4), (5, 20)), (2, (5, 1), (5, 7))],
)
def test_the_pursuit_in_images_is_locally_greedy(backend, n_atoms, atom_shape, extent):
    layer = ConvDictionaryLayer(2, n_atoms, atom_shape, threshold=0.9).double()
    x = torch.randn(3, 2, *extent, dtype=torch.float64)
    expected = torch.stack([image_pursuit(image, layer.atoms.detach(), 0.9) for image in x])
    assert expected.any()
    torch.testing.assert_close(layer(x), expected)
    assert layer.decode(expected).shape == x.shape


def test_equal_peaks_in_an_image_take_four_rounds(backend):
    atoms = torch.tensor([[[[1.0, -1], [1, 1]]]]) / 2
    _, rounds, _ = convolution.pursue(atoms.repeat(3, 1, 11, 9), atoms, 0.6)
    assert len(rounds) == 4 and sum(len(places) for places, _ in rounds) == 3 * 11 * 9


def test_gradients_in_images():
    layer = ConvDictionaryLayer(2, 2, (2, 3), threshold=0.8).double()
    x = torch.randn(2, 2, 5, 6, dtype=torch.float64, requires_grad=True)
    assert layer(x).count_nonzero() > 6
    assert torch.autograd.gradcheck(
        lambda x, weight: torch.func.functional_call(layer, {"weight": weight}, x),
        (x, layer.weight.detach().mul(3).requires_grad_()),
    )


def test_the_default_threshold_follows_each_image(backend):
    layer, x = ConvDictionaryLayer(1, 3, (4, 4)).double(), torch.randn(1, 1, 20, 17).double()
    z = layer(torch.cat([x, 1e6 * x, 0 * x]))
    torch.testing.assert_close(z[1], 1e6 * z[0])
    assert z[0].any() and not z[2].any()
    assert layer(x[:0]).shape == (0, 3, 17, 14)


@pytest.mark.parametrize("shape", [(1, 2, 50), (1, 20, 20, 2), (1, 2, 20, 8)])
def test_bad_images(shape):
    with pytest.raises(ValueError, match=r"height, width\) with 2 channels and at least 5 x 9"):
        ConvDictionaryLayer(2, 4, (5, 9))(torch.ones(shape))


@pytest.mark.parametrize("atom_shape", [(3, 3, 3), (), (3, 0), (3, 2.5)])
def test_bad_shapes_of_atoms(atom_shape):
    with pytest.raises(ValueError, match="atom_length must be"):
        ConvDictionaryLayer(2, 4, atom_shape)


def test_separate_clusters_of_events_get_classical_matching_pursuit(backend):
    layer = ConvDictionaryLayer(2, 3, 8, threshold=0.2).double().requires_grad_(False)
    z = torch.zeros(1, 3, 300, dtype=torch.float64)
    z[0, [0, 1, 2, 0, 1, 2], [0, 3, 100, 105, 295, 299]] = z.new_tensor([3, -2, 1, 2.5, 1.5, -4])
    x = layer.decode(z)
    torch.testing.assert_close(layer(x)[0], matching_pursuit(x[0], layer.atoms, 0.2, False))


def test_equal_peaks_take_few_rounds_at_any_length(backend):
    atoms = F.normalize(torch.tensor([[[1.0, -2, 3, 1]]]), dim=2)
    _, rounds, _ = convolution.pursue(atoms.repeat(1, 1, 5000), atoms, 0.5)
    assert len(rounds) == 2 and sum(len(places) for places, _ in rounds) == 5000


def test_revision_gives_least_squares_amplitudes():
    layer = ConvDictionaryLayer(3, 2, 16).double().requires_grad_(False)
    z = torch.zeros(1, 2, 40, dtype=torch.float64)
    z[0, 0, 10], z[0, 1, 13] = 3, 2
    scores, rounds, table = convolution.pursue(layer.decode(z), layer.atoms, 1.0)
    places, values = (torch.cat(part).numpy() for part in zip(*rounds, strict=True))
    assert not np.allclose(values, [3, 2])
    matrix = convolution.as_matrix(scores)
    for _ in range(10):
        revise(matrix.numpy(), table.numpy(), places, values)
    np.testing.assert_allclose(values, [3, 2])


def test_gradients():
    layer = ConvDictionaryLayer(2, 3, 4, threshold=0.8).double()
    x = torch.randn(2, 2, 14, dtype=torch.float64, requires_grad=True)
    assert layer(x).count_nonzero() > 6
    assert torch.autograd.gradcheck(
        lambda x, weight: torch.func.functional_call(layer, {"weight": weight}, x),
        (x, layer.weight.detach().mul(3).requires_grad_()),
    )


def test_the_default_threshold_follows_each_signal(backend):
    layer, x = ConvDictionaryLayer(2, 4, 8).double(), torch.randn(1, 2, 100, dtype=torch.float64)
    z = layer(torch.cat([x, 1e6 * x, 0 * x]))
    torch.testing.assert_close(z[1], 1e6 * z[0])
    left = F.conv1d(x - layer.decode(z[:1]), layer.atoms).abs().max()
    assert 0.2 < left / F.conv1d(x, layer.atoms).abs().max() <= 0.25 and not z[2].any()
    assert layer(x[:0]).shape == (0, 4, 93)
    layer(0 * x).sum().backward()
    assert not layer.weight.grad.any()


def test_autocast_and_half_precision():
    layer, x = ConvDictionaryLayer(2, 4, 8), torch.randn(2, 2, 50).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        z = layer(x)
    assert torch.equal(z, layer(x.float()))
    assert layer.bfloat16().decode(layer(x)).dtype == torch.bfloat16


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_gpu_agrees():
    layer, x = ConvDictionaryLayer(2, 4, 8).double(), torch.randn(3, 2, 200, dtype=torch.float64)
    expected = layer(x)
    torch.testing.assert_close(layer.cuda()(x.cuda()).cpu(), expected)


def test_it_learns_in_a_lightning_module(trainer):
    class Autoencoder(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = ConvDictionaryLayer(1, 2, 12)

        def training_step(self, x, _):
            return F.mse_loss(self.layer.decode(self.layer(x)), x)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    z = (torch.rand(16, 1, 200) < 0.02).float()
    x, module = F.conv_transpose1d(z, torch.randn(1, 1, 12)), Autoencoder()
    before = module.training_step(x, 0).item()
    loader = torch.utils.data.DataLoader(x, 4)
    trainer(max_epochs=10, logger=False, precision="bf16-mixed").fit(module, loader)
    assert module.training_step(x, 0).item() < before / 3
    torch.testing.assert_close(module.layer.atoms.norm(dim=(1, 2)), torch.ones(2))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1, 50, 2), r"\(batch, channels, time\) with 2 channels"),
        (torch.ones(1, 2, 7), "at least 8 steps"),
        (torch.full((1, 2, 50), torch.nan), "NaN"),
    ],
)
def test_bad_input(x, message):
    with pytest.raises(ValueError, match=message):
        ConvDictionaryLayer(2, 4, 8)(x)


def test_a_long_row_of_rising_events_is_coded_to_its_end():
    torch.manual_seed(0)
    layer = ConvDictionaryLayer(1, 1, 16, threshold=0.5).requires_grad_(False)
    amplitudes = torch.linspace(1, 2, 5000)
    activations = layer((amplitudes[:, None] * layer.atoms[0]).view(1, 1, -1))
    assert activations.count_nonzero() == 5000
    torch.testing.assert_close(activations[0, 0, ::16], amplitudes)


def test_a_pursuit_that_cannot_reach_its_threshold_says_so():
    torch.manual_seed(0)
    layer = ConvDictionaryLayer(1, 1, 32, threshold=1e-9).requires_grad_(False)
    layer.weight.copy_(torch.hann_window(32))
    with pytest.warns(UserWarning, match="stopped before it reached its threshold"):
        layer(torch.randn(1, 1, 200))


def test_complex_signals_are_refused():
    with pytest.raises(ValueError, match="ConvDictionaryLayer takes only real"):
        ConvDictionaryLayer(1, 2, 4)(torch.randn(1, 1, 20, dtype=torch.complex64))
