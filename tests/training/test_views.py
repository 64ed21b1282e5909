import numpy as np
import pytest
import torch

import cdl_lightning as cdl

X = torch.linspace(1, 3, 20, dtype=torch.float64).square().repeat(400, 1)


@pytest.mark.parametrize(
    "augment", [cdl.Rotation(), cdl.Cutout(masked=False), cdl.Noise(), cdl.Blur(2.0)]
)
def test_each_row_gets_its_own_draw_and_the_seed_repeats_it(augment):
    x = X.clone()
    first, second = (augment(x, None, torch.Generator().manual_seed(1))[0] for _ in range(2))
    assert torch.equal(first, second) and torch.equal(x, X)
    assert len(first.unique(dim=0)) > 350


def test_rotation_keeps_lengths_and_in_a_plane_turns_uniformly():
    torch.testing.assert_close(cdl.Rotation(30)(X)[0].norm(dim=1), X.norm(dim=1))
    angles = torch.cosine_similarity(cdl.Rotation(30)(X[:, :2])[0], X[:, :2]).acos().rad2deg()
    assert 29 < angles.max() <= 30 and angles.mean() == pytest.approx(15, abs=1.5)


def test_cutout_hides_its_share_and_composes():
    x, mask = cdl.Cutout(0.25)(X)
    assert torch.equal(x, X) and (mask.sum(1) == 15).all()
    assert (cdl.Compose([cdl.Noise(), cdl.Cutout(0.25)])(X, mask)[1] <= mask).all()
    assert cdl.Cutout(0.99)(X)[1].any(1).all()


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_noise_follows_the_scale_of_the_rows(scale):
    added = cdl.Noise(0.3)(X * scale)[0] / scale - X
    assert added.std() / X.square().mean().sqrt() == pytest.approx(0.3 / 3**0.5, rel=0.1)


def test_blur_is_a_three_tap_gaussian_that_skips_hidden_entries():
    sigma = 2 * float(
        torch.rand(1, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
    )
    taps = np.exp(-np.array([1, 0, 1]) / (2 * sigma**2))
    blurred = cdl.Blur(2.0)(X[:1], None, torch.Generator().manual_seed(3))[0]
    np.testing.assert_allclose(blurred[0, 1:-1], np.convolve(X[0], taps / taps.sum(), "valid"))
    mask = torch.rand(5, 20) > 0.4
    torch.testing.assert_close(
        cdl.Blur(2.0)(torch.where(mask, 1.0, 99.0), mask)[0][mask], torch.ones(int(mask.sum()))
    )
