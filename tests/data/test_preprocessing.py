import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power
from scipy.ndimage import gaussian_filter, sobel

from cdl_lightning.data.images import edge_features, guess_image_shape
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


def test_edges_are_sobel_s_gradients_shared_between_directions_and_summed_in_windows():
    image = np.random.default_rng(0).random((9, 14))
    dx = -sobel(image, axis=1, mode="nearest")
    dy = -sobel(image, axis=0, mode="nearest")
    turns = np.arctan2(dy, dx) / (2 * np.pi) - np.arange(8)[:, None, None] / 8
    strengths = np.hypot(dx, dy) * (1 - 8 * abs(turns - turns.round())).clip(0)

    def windows(side, n_cells):
        centres = (np.arange(n_cells)[:, None] + 0.5) * side / n_cells - 0.5
        return np.exp(-0.5 * ((np.arange(side) - centres) / (0.45 * side / n_cells)) ** 2)

    expected = np.sqrt(windows(9, 4) @ strengths @ windows(14, 6).T).ravel()
    features = edge_features(torch.tensor(image).view(1, -1), image.shape)[0]
    np.testing.assert_allclose(features, expected / np.linalg.norm(expected), atol=1e-6)


def test_a_warp_keeps_order_tames_a_wild_cell_and_can_be_undone():
    x = torch.stack([torch.randn(300).exp(), (torch.rand(300) < 0.02).float(), torch.ones(300)], 1)
    x = x.double()
    x[0, 0], x[1, 0] = 1e9, torch.nan
    fitted = Preprocessing(warp=True).fit(x)
    rows, mask = fitted(x)
    assert torch.equal(rows[2:, 0].argsort(), x[2:, 0].argsort()) and (~mask).sum() == 1
    assert rows[2:, 0].std() > 0.9 and rows.abs().max() < 8 and not rows[:, 2].any()
    assert rows[:, 1].max() - rows[:, 1].min() == pytest.approx(1.4)
    torch.testing.assert_close(fitted.invert(rows)[2:], x[2:])


def test_a_gap_is_filled_with_the_gaussian_s_conditional_mean():
    x = (torch.randn(800, 2) @ torch.randn(2, 5) + 0.3 * torch.randn(800, 5) + 3).double()
    holed, covariance = x[:4].clone(), x.T.cov(correction=0)
    covariance += 0.05 * covariance.diagonal().mean() * torch.eye(5)
    holed[:, :2] = torch.nan
    expected = (
        x.mean(0)[:2]
        + (x[:4] - x.mean(0))[:, 2:] @ covariance[2:, 2:].inverse() @ covariance[2:, :2]
    )
    rows, mask = Preprocessing(impute=True).fit(x)(holed)
    torch.testing.assert_close(rows[:, :2], expected)
    assert mask is None and torch.equal(rows[:, 2:], x[:4, 2:])
