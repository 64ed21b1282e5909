"""Noise is measured, and removed, for what the picture holds."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_image

import cdl_lightning as cdl
from cdl_lightning.restoration import masks
from cdl_lightning.restoration.noise import estimate_noise

COLOUR = load_sample_image("flower.jpg")[140:236, 190:286].astype(float)
CLEAN = 40 + 0.7 * COLOUR.mean(2)
NOISE = np.random.default_rng(0).standard_normal(COLOUR.shape)
NOISY = CLEAN + 20 * NOISE[..., 0]


def psnr(estimate, truth=CLEAN):
    return 10 * np.log10(255**2 / np.mean((estimate - truth) ** 2))


def denoise(image, sigma=None, **settings):
    return cdl.denoise(image, sigma, dictionary="dct", **settings)


@pytest.fixture(scope="module")
def plain_psnr():
    """The PSNR of the denoised grey picture, with nothing awkward added."""
    return psnr(denoise(NOISY))


@pytest.mark.parametrize("sigma", [None, 20])
@pytest.mark.parametrize("tint", [(1, 1, 1), (1.2, 1, 0.75)])
def test_channels_that_share_their_noise(plain_psnr, tint, sigma):
    result = denoise(NOISY[..., None] * tint, sigma) / tint
    assert psnr(result, CLEAN[..., None]) > plain_psnr - 0.3
    assert np.ptp(result, 2).max() < 1e-3


def test_each_channel_of_a_signal_has_its_own_level():
    clean = np.sin(np.arange(3000)[:, None] / [7, 11, 13]) * [1, 1, 0]
    noisy = clean + NOISE.reshape(-1, 3)[:3000] * [0.3, 0.01, 0]
    assert ((denoise(noisy, signal=True) - clean).std(0) <= [0.1, 0.004, 0]).all()


@pytest.mark.parametrize("filler", [0, 128, -1e30])
def test_bars_stay_and_change_nothing(plain_psnr, filler):
    framed = np.pad(NOISY, ((48, 48), (10, 0)), constant_values=filler)
    assert estimate_noise(framed) == pytest.approx(20, rel=0.05)
    result = cdl.denoise(framed)
    assert psnr(result[48:-48, 10:]) > plain_psnr - 0.3
    assert (result[framed == filler] == filler).all()


def test_noise_that_is_cut_off_is_not_measured():
    dark = (np.vstack([CLEAN, 0 * CLEAN]) + 20 * np.vstack(NOISE.T[:2])).clip(0, 255)
    assert estimate_noise(dark) == pytest.approx(20, rel=0.05)


@pytest.mark.parametrize("value", [1e3, 1e9, -3e38])
def test_wild_pixels_stay_and_change_nothing(plain_psnr, value):
    image = NOISY.astype("f4")
    places = ([0, 40, 41, 70], [0, 50, 50, 9])
    image[places] = value
    result = denoise(image)
    np.testing.assert_array_equal(result[places], image[places])
    result[places] = CLEAN[places]
    assert psnr(result) > plain_psnr - 0.3


def test_a_small_bright_object_is_not_wild():
    image = NOISY.copy()
    image[30:34, 30:34] += 5000
    assert not masks.wild_values(image[..., None], None).any()


def test_flat_regions_are_found_across_bands(monkeypatch):
    monkeypatch.setattr(masks, "chunk_rows", lambda _, least: least)
    signal = NOISE.reshape(1, -1, 1)[:, :1000].copy()
    signal[:, 250:340] = signal[:, 500:600] = 0
    np.testing.assert_array_equal(masks.flat_regions(signal), signal == 0)


@pytest.mark.parametrize("quality", [30, 50])
def test_noise_that_went_through_jpeg(quality):
    noisy = (CLEAN + 10 * NOISE[..., 0]).round().astype("u1")
    Image.fromarray(noisy).save("a.jpg", quality=quality)
    image = np.asarray(Image.open("a.jpg"))
    assert estimate_noise(image[3:, 5:]) == pytest.approx(10, rel=0.2)
    assert psnr(denoise(image)) > psnr(denoise(image, 5)) + 0.5


def test_fine_detail_is_not_taken_for_noise():
    detailed = load_sample_image("china.jpg")[:400:2, :600:3].astype(float)
    noisy = detailed + np.random.default_rng(0).normal(0, 10, detailed.shape)
    assert estimate_noise(noisy) == pytest.approx(10, rel=0.15)


@pytest.mark.filterwarnings("ignore:Next to nothing")
def test_text_is_not_taken_for_noise():
    page = Image.new("L", (200, 128), 255)
    for top in range(0, 120, 14):
        ImageDraw.Draw(page).text((2, top), f"The quick {top * 37} brown fox jumps over", 0)
    np.testing.assert_array_equal(cdl.denoise(np.asarray(page)), page)
    scan = np.random.default_rng(0).normal(np.asarray(page), 10).clip(0, 255)
    assert estimate_noise(scan) == pytest.approx(10, rel=0.25)


@pytest.mark.parametrize("sigma", [5, 15])
def test_fine_texture_beside_a_little_sky_is_not_noise(sigma):
    branches = load_sample_image("china.jpg")[250:347, 500:583].astype(float)
    noisy = branches + sigma * np.random.default_rng(0).standard_normal(branches.shape)
    assert estimate_noise(noisy) == pytest.approx(sigma, rel=0.2)
    assert psnr(denoise(noisy), branches) > psnr(noisy, branches)
