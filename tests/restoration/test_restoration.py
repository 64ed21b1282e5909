import numpy as np
import pytest
import torch
from PIL import Image
from scipy import fft
from sklearn.datasets import load_sample_image

import cdl_lightning as cdl
from cdl_lightning.restoration import tiles
from cdl_lightning.restoration.noise import estimate_noise

PHOTO = load_sample_image("flower.jpg")[150:219, 200:283].astype(float)
TIME = np.arange(5003)
CLEAN = {
    "grey": PHOTO.mean(2),
    "colour": PHOTO,
    "signal": 80 * np.sin(TIME / 9) * np.cos(TIME / 200),
}


def rms(a, b):
    return float(np.sqrt(np.mean((np.asarray(a, float) - b) ** 2)))


def between_neighbours(clean, mask):
    """Linear interpolation along the flattened rows."""
    observed = np.flatnonzero(mask)
    channels = clean.reshape(mask.size, -1).T
    filled = [np.interp(range(mask.size), observed, channel[observed]) for channel in channels]
    return np.stack(filled, axis=1).reshape(clean.shape)


def with_holes(clean, mask, filler):
    holed = clean.copy()
    holed[~mask] = filler
    return holed


def noisy(clean):
    return clean + 20 * np.random.default_rng(0).standard_normal(clean.shape)


@pytest.mark.parametrize("kind", CLEAN)
def test_denoising_with_an_estimated_level(kind):
    clean = CLEAN[kind]
    assert estimate_noise(noisy(clean)) == pytest.approx(20, rel=0.1)
    assert rms(cdl.denoise(noisy(clean)), clean) < 9


def test_grouping_helps_and_units_do_not_matter():
    clean = CLEAN["grey"]
    result = cdl.denoise(noisy(clean), 20)
    ungrouped = cdl.denoise(noisy(clean), 20, grouped=False)
    assert rms(result, clean) < rms(ungrouped, clean)

    in_other_units = cdl.denoise(noisy(clean) * 1e-6 + 5, 20e-6)
    assert rms((in_other_units - 5) * 1e6, result) < 0.5


def test_tiles_leave_no_seams(monkeypatch):
    image = noisy(CLEAN["grey"])
    denoised_whole = cdl.denoise(image, 20, dictionary="dct", grouped=False)
    compressed_whole = cdl.compress(image, 4, dictionary="dct").image

    monkeypatch.setattr(tiles, "_TILE_SIDE", 30)
    denoised_in_tiles = cdl.denoise(image, 20, dictionary="dct", grouped=False)
    compressed_in_tiles = cdl.compress(image, 4, dictionary="dct").image
    np.testing.assert_allclose(denoised_in_tiles, denoised_whole, atol=0.05)
    np.testing.assert_allclose(compressed_in_tiles, compressed_whole, atol=0.05)


@pytest.mark.parametrize("kind", CLEAN)
def test_inpainting_keeps_what_is_known_and_ignores_the_filler(kind):
    clean = CLEAN[kind]
    mask = np.random.default_rng(0).random(clean.shape[:2]) < 0.5
    from_zeros = cdl.inpaint(with_holes(clean, mask, 0), mask, dictionary="dct")
    from_nans = cdl.inpaint(with_holes(clean, mask, np.nan), mask, dictionary="dct")
    np.testing.assert_array_equal(from_zeros, from_nans)
    np.testing.assert_array_equal(from_zeros[mask], clean[mask])

    with_learned_atoms = cdl.inpaint(with_holes(clean, mask, 1e6), mask)
    assert rms(with_learned_atoms, clean) < rms(between_neighbours(clean, mask), clean)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("kind", ["grey", "colour"])
def test_a_mask_may_have_been_through_jpeg(kind, mode):
    mask = np.ones(PHOTO.shape[:2], bool)
    mask[21:30, 13:50] = False
    Image.fromarray(mask).convert(mode).save("mask.jpg")
    jpeg_mask = np.asarray(Image.open("mask.jpg"))
    assert jpeg_mask[~mask].any()

    holed = with_holes(CLEAN[kind], mask, 0)
    expected = cdl.inpaint(holed, mask, dictionary="dct")
    np.testing.assert_array_equal(cdl.inpaint(holed, jpeg_mask, dictionary="dct"), expected)


def test_a_wild_pixel_spoils_neither_inpainting_nor_compression():
    clean = CLEAN["grey"]
    wild = clean.copy()
    wild[3, 4] = 1e9
    mask = np.random.default_rng(0).random(clean.shape) < 0.5
    mask[3, 4] = True

    plain = cdl.inpaint(clean, mask, dictionary="dct")
    result = cdl.inpaint(wild, mask, dictionary="dct")
    assert result[3, 4] == 1e9
    assert rms(result[~mask], clean[~mask]) < 1.03 * rms(plain[~mask], clean[~mask])

    plain = cdl.compress(clean, 4).image
    result = cdl.compress(wild, 4).image
    assert rms(result[8:], clean[8:]) < 1.05 * rms(plain[8:], clean[8:])


def test_a_hole_wider_than_a_patch_is_filled():
    ramp = np.add.outer(np.arange(60.0), np.arange(60.0))
    mask = np.ones((60, 60), bool)
    mask[15:45, 15:45] = False
    assert np.abs(cdl.inpaint(ramp * mask, mask) - ramp).max() < 12


def test_compression_with_the_dct_keeps_the_largest_coefficients():
    image = CLEAN["grey"][:64, :64]
    blocks = image.reshape(8, 8, 8, 8).swapaxes(1, 2)
    coefficients = fft.dctn(blocks, axes=(2, 3), norm="ortho").reshape(64, 64)
    error = np.sort(coefficients**2)[:, :-5].sum() / image.size
    expected_psnr = 10 * np.log10(np.ptp(image) ** 2 / error)

    result = cdl.compress(image, 5, dictionary="dct")
    assert result.share == 5 / 64
    assert result.psnr == pytest.approx(expected_psnr, abs=1e-3)
    assert cdl.compress(image, 5).psnr > result.psnr + 1


@pytest.mark.parametrize("shape", [(1,), (5,), (1, 9), (3, 4), (9, 1, 3), (8, 20, 2)])
def test_tiny_and_odd_sizes(shape):
    image = np.random.default_rng(0).integers(100, 110, shape, dtype=np.uint8)
    mask = np.arange(np.prod(shape[:2])).reshape(shape[:2]) % 3 != 1
    for result in (cdl.denoise(image, 2), cdl.inpaint(image, mask), cdl.compress(image, 1).image):
        assert result.shape == shape
        assert result.dtype == np.uint8
        assert rms(result, image) < 6


def test_saved_dictionaries_and_tensors():
    patches = np.lib.stride_tricks.sliding_window_view(CLEAN["grey"], (6, 6)).reshape(-1, 36)
    centred = patches - patches.mean(1, keepdims=True)
    cdl.DictionaryLearner(72, 3, "reconstruct", 0).fit(centred).save("d.safetensors")

    image = torch.tensor(noisy(CLEAN["grey"]))
    result = cdl.denoise(image, 20, dictionary="d.safetensors", grouped=False)
    assert isinstance(result, torch.Tensor)
    assert rms(result.numpy(), CLEAN["grey"]) < 9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cdl.inpaint(PHOTO, np.ones((5, 5))), r"mask has shape \(5, 5\).*\(69, 83\)"),
        (lambda: cdl.inpaint(PHOTO, np.zeros((69, 83))), "hides everything"),
        (lambda: cdl.denoise(np.array([[1, np.nan]]), 1), r"\[0, 1\] is not finite"),
        (lambda: cdl.denoise(PHOTO.transpose(2, 0, 1), 1), "channels"),
        (lambda: cdl.denoise(np.ones((2, 2000)), signal=True), r"\(2, 2000\).*transpose"),
        (lambda: cdl.denoise(PHOTO, -1), "sigma"),
        (lambda: cdl.denoise(PHOTO, 1, dictionary="wave"), "neither a model file nor a basis"),
        (lambda: cdl.compress(PHOTO, 65), "sparsity=65"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_complex_atoms_are_refused():
    with pytest.raises(ValueError, match="takes only real"):
        cdl.denoise(np.eye(20), sigma=0.1, dictionary=cdl.bases.fourier((8, 8), complex=True))
