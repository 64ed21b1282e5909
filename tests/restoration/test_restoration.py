import numpy as np
import pytest
import torch
from PIL import Image
from scipy import fft
from sklearn.datasets import load_sample_image

import cdl_lightning as cdl
from cdl_lightning.restoration import picture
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


def between_neighbours(clean, seen):
    """Linear interpolation along the flattened rows."""
    known = np.flatnonzero(seen)
    planes = [np.interp(range(seen.size), known, p[known]) for p in clean.reshape(seen.size, -1).T]
    return np.stack(planes, axis=1).reshape(clean.shape)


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
    assert rms(result, clean) < rms(cdl.denoise(noisy(clean), 20, grouped=False), clean)
    assert rms((cdl.denoise(noisy(clean) * 1e-6 + 5, 20e-6) - 5) * 1e6, result) < 0.5


def test_tiles_leave_no_seams(monkeypatch):
    image = noisy(CLEAN["grey"])
    whole = (
        cdl.denoise(image, 20, dictionary="dct", grouped=False),
        cdl.compress(image, 4, dictionary="dct").image,
    )
    monkeypatch.setattr(picture, "_TILE_SIDE", 30)
    np.testing.assert_allclose(
        cdl.denoise(image, 20, dictionary="dct", grouped=False), whole[0], atol=0.05
    )
    np.testing.assert_allclose(cdl.compress(image, 4, dictionary="dct").image, whole[1], atol=0.05)


@pytest.mark.parametrize("kind", CLEAN)
def test_inpainting_keeps_what_is_known_and_ignores_the_filler(kind):
    clean = CLEAN[kind]
    seen = np.random.default_rng(0).random(clean.shape[:2]) < 0.5
    results = [
        cdl.inpaint(np.where(seen.T, clean.T, filler).T, seen, dictionary="dct")
        for filler in (0, np.nan)
    ]
    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(results[0][seen], clean[seen])
    assert rms(cdl.inpaint(np.where(seen.T, clean.T, 1e6).T, seen), clean) < rms(
        between_neighbours(clean, seen), clean
    )


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("kind", ["grey", "colour"])
def test_a_mask_may_have_been_through_jpeg(kind, mode):
    seen = np.ones(PHOTO.shape[:2], bool)
    seen[21:30, 13:50] = False
    Image.fromarray(seen).convert(mode).save("mask.jpg")
    marks, holed = np.asarray(Image.open("mask.jpg")), (CLEAN[kind].T * seen.T).T
    assert marks[~seen].any()
    np.testing.assert_array_equal(*(cdl.inpaint(holed, m, dictionary="dct") for m in (marks, seen)))


def test_a_wild_pixel_spoils_neither_inpainting_nor_compression():
    clean, wild = CLEAN["grey"], CLEAN["grey"].copy()
    seen = np.random.default_rng(0).random(clean.shape) < 0.5
    wild[3, 4], seen[3, 4] = 1e9, True
    plain, result = (cdl.inpaint(image, seen, dictionary="dct") for image in (clean, wild))
    assert result[3, 4] == 1e9
    assert rms(result[~seen], clean[~seen]) < 1.03 * rms(plain[~seen], clean[~seen])
    plain, result = (cdl.compress(image, 4).image for image in (clean, wild))
    assert rms(result[8:], clean[8:]) < 1.05 * rms(plain[8:], clean[8:])


def test_a_hole_wider_than_a_patch_is_filled():
    ramp, seen = np.add.outer(np.arange(60.0), np.arange(60.0)), np.ones((60, 60), bool)
    seen[15:45, 15:45] = False
    assert np.abs(cdl.inpaint(ramp * seen, seen) - ramp).max() < 12


def test_compression_with_the_dct_keeps_the_largest_coefficients():
    image = CLEAN["grey"][:64, :64]
    blocks = fft.dctn(image.reshape(8, 8, 8, 8).swapaxes(1, 2), axes=(2, 3), norm="ortho").reshape(
        64, 64
    )
    error = np.sort(blocks**2)[:, :-5].sum() / image.size
    result = cdl.compress(image, 5, dictionary="dct")
    assert result.share == 5 / 64 and result.psnr == pytest.approx(
        10 * np.log10(np.ptp(image) ** 2 / error), abs=1e-3
    )
    assert cdl.compress(image, 5).psnr > result.psnr + 1


@pytest.mark.parametrize("shape", [(1,), (5,), (1, 9), (3, 4), (9, 1, 3), (8, 20, 2)])
def test_tiny_and_odd_sizes(shape):
    image = np.random.default_rng(0).integers(100, 110, shape, dtype=np.uint8)
    seen = np.arange(np.prod(shape[:2])).reshape(shape[:2]) % 3 != 1
    for result in (cdl.denoise(image, 2), cdl.inpaint(image, seen), cdl.compress(image, 1).image):
        assert result.shape == shape and result.dtype == np.uint8 and rms(result, image) < 6


def test_saved_dictionaries_and_tensors():
    patches = np.lib.stride_tricks.sliding_window_view(CLEAN["grey"], (6, 6)).reshape(-1, 36)
    cdl.DictionaryLearner(72, 3, "reconstruct", 0).fit(
        patches - patches.mean(1, keepdims=True)
    ).save("d.safetensors")
    result = cdl.denoise(
        torch.tensor(noisy(CLEAN["grey"])), 20, dictionary="d.safetensors", grouped=False
    )
    assert isinstance(result, torch.Tensor) and rms(result.numpy(), CLEAN["grey"]) < 9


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
