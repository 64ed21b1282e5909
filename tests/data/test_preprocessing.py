import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power
from scipy.ndimage import gaussian_filter

from cdl_lightning.data.edges import edge_features, guess_image_shape
from cdl_lightning.data.preprocessing import Preprocessing


@pytest.mark.parametrize("n_rows", [60, 9])
def test_whitening_equals_its_formula(n_rows):
    x, targets = (torch.randn(n_rows, 12) @ torch.randn(12, 12)).double(), torch.arange(n_rows) % 3
    within = (x - torch.stack([x[targets == c].mean(0) for c in range(3)])[targets]).numpy()
    covariance = within.T @ within / n_rows
    matrix = fractional_matrix_power(
        np.eye(12) + covariance / (0.3 * np.trace(covariance) / 12), -0.5
    )
    np.testing.assert_allclose(
        Preprocessing(whiten=0.3).fit(x, targets)(x)[0], x.numpy() @ matrix, atol=1e-6
    )


def test_steps_can_be_undone_and_missing_cells_become_the_mask():
    x = torch.randn(30, 4).double() * torch.tensor([1e-6, 1, 1e6, 0]) + 0.1
    steps = {"centre": True, "scale": "columns", "compress": True, "constant": 2.0}
    fitted = Preprocessing(whiten=1.0, **steps).fit(x)
    torch.testing.assert_close(fitted.invert(fitted(x)[0]), x)
    x[3, 1] = torch.nan
    rows, mask = Preprocessing(**steps).fit(x)(x)
    assert (~mask).nonzero().tolist() == [[3, 1]] and rows[3, 1] == 0
    assert rows[:, 3].abs().max() < 1e-9 and (rows[:, 4] == 4).all()


@pytest.mark.parametrize("shape", [(12, 20), (20, 12), (16, 16)])
def test_the_shape_of_images_is_found_and_signals_have_none(shape):
    noise = np.random.default_rng(0).standard_normal((100, *shape))
    assert guess_image_shape(torch.tensor(gaussian_filter(noise, (0, 1, 1))).flatten(1)) == shape
    flat = noise.reshape(100, -1)
    for rows in (flat, gaussian_filter(flat, (0, 4)), flat.cumsum(1)):
        assert guess_image_shape(torch.tensor(rows)) is None


def test_edges_point_the_right_way_whatever_the_contrast():
    ramp = torch.arange(8.0).repeat(8, 1)
    rows = torch.stack([ramp, 5 * ramp + 3, ramp.T, -ramp]).flatten(1)
    features = edge_features(rows, (8, 8))
    torch.testing.assert_close(features[0], features[1], atol=1e-3, rtol=0)
    assert features.view(4, 8, -1).sum(2).argmax(1).tolist() == [4, 4, 6, 0]
