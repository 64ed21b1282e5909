import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

import cdl_lightning as cdl
from cdl_lightning.restoration import denoising, masks, tiles
from cdl_lightning.restoration.noise import estimate_noise


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def smooth(shape, seed=1):
    field = ndimage.gaussian_filter(normal(shape, seed), 3)
    return 120 + 30 * (field - field.mean()) / field.std()


def rms(a, b):
    return float(np.sqrt(np.mean((np.asarray(a, float) - b) ** 2)))


CLEAN = smooth((14, 21, 26))
NOISY = CLEAN + 20 * normal(CLEAN.shape)
MASK = normal(CLEAN.shape, seed=2) > 0


def test_denoising_beats_slice_by_slice_and_grouping_helps():
    error = rms(cdl.denoise(NOISY, volume=True), CLEAN)
    assert error < 0.8 * rms([cdl.denoise(image, 20) for image in NOISY], CLEAN)
    assert error < 0.95 * rms(cdl.denoise(NOISY, volume=True, grouped=False), CLEAN)


def test_inpainting_beats_slice_by_slice_and_keeps_known_values():
    holed = np.where(MASK, CLEAN, np.nan)
    result = cdl.inpaint(holed, MASK, volume=True)
    np.testing.assert_array_equal(result[MASK], CLEAN[MASK])
    assert rms(result, CLEAN) < 0.6 * rms(list(map(cdl.inpaint, holed, MASK)), CLEAN)


def test_a_missing_slice_and_a_hole_wider_than_a_patch_are_filled():
    holed = np.ma.array(CLEAN, copy=True)
    holed[2] = np.ma.masked
    holed[5:11, 6:12, 8:14] = np.ma.masked
    result = cdl.inpaint(holed, volume=True)
    assert rms(result[2], CLEAN[2]) < 5
    assert rms(result[holed.mask], CLEAN[holed.mask]) < 6


@pytest.mark.parametrize("shape", [(20, 20, 20), (2, 60, 60), (60, 60, 3), (9, 10, 11)])
def test_the_noise_is_estimated(shape):
    noisy = smooth(shape) + 20 * normal(shape)
    assert estimate_noise(noisy, volume=True) == pytest.approx(20, rel=0.12)


@pytest.mark.parametrize("n_channels", [1, 2, 3, 4])
def test_every_channel_is_restored_and_none_is_alpha(n_channels):
    clean = np.stack([smooth((10, 12, 14), seed) for seed in range(1, n_channels + 1)], axis=-1)
    denoised = cdl.denoise(clean + 20 * normal(clean.shape), volume=True)
    results = [denoised]
    for mask_shape in (clean.shape, clean.shape[:3]):
        mask = normal(mask_shape) > 0
        holed = clean.copy()
        holed[~mask] = np.nan
        results.append(cdl.inpaint(holed, mask, volume=True))
    for result in results:
        assert result.shape == clean.shape
        assert rms(result[..., -1], clean[..., -1]) < 10


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_blank_slice_and_a_wild_value_stay_and_do_not_mislead(axis):
    noisy = NOISY.copy()
    noisy.swapaxes(0, axis)[0] = 0
    noisy[7, 8, 9] = 2000
    result = cdl.denoise(noisy, volume=True, dictionary="dct")
    is_unchanged = noisy != NOISY
    np.testing.assert_array_equal(result[is_unchanged], noisy[is_unchanged])
    assert rms(result[~is_unchanged], CLEAN[~is_unchanged]) < 7


def test_a_bright_thread_through_the_slices_is_not_wild():
    values = normal((12, 30, 30, 1))
    values[:, 5, 5] = 100
    assert not masks.wild_values(values, None)[2:-2].any()


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 1, 30), (30, 1, 1), (2, 2, 6), (2, 20, 9), (9, 3, 20), (12, 12, 2)]
)
@pytest.mark.parametrize("dtype", ["u1", ">i2", "i8", "f2"])
def test_thin_volumes_keep_their_shape_and_type(shape, dtype):
    volume = np.random.default_rng(0).integers(100, 110, shape).astype(dtype)
    mask = np.arange(volume.size).reshape(shape) % 3 != 1
    for result in (cdl.denoise(volume, 2, volume=True), cdl.inpaint(volume, mask, volume=True)):
        assert result.shape == shape
        assert result.dtype == dtype
        assert rms(result, volume) < 6


def test_a_single_slice_is_restored_as_well_as_an_image():
    clean = smooth((1, 48, 48))
    noisy = clean + 20 * normal(clean.shape)
    image_error = rms(cdl.denoise(noisy[0], 20), clean)
    assert rms(cdl.denoise(noisy, 20, volume=True), clean) < 1.05 * image_error


@pytest.mark.parametrize("name", ["dct", "fourier", "gabor", "pca", "dct+haar"])
def test_bases_by_name(name):
    assert rms(cdl.denoise(NOISY, 20, volume=True, dictionary=name, grouped=False), CLEAN) < 10
    assert rms(cdl.inpaint(CLEAN * MASK, MASK, volume=True, dictionary=name), CLEAN) < 5


def test_a_model_of_cubes_is_taken_and_one_of_squares_is_refused():
    cubes = sliding_window_view(CLEAN, (4, 4, 4)).reshape(-1, 64)[::4]
    centred = cubes - cubes.mean(1, keepdims=True)
    learner = cdl.DictionaryLearner(32, 3, "reconstruct", 0).fit(centred)
    result = cdl.denoise(torch.tensor(NOISY), 20, volume=True, dictionary=learner)
    assert isinstance(result, torch.Tensor)
    assert rms(result.numpy(), CLEAN) < 7

    learner.fit(centred.reshape(-1, 8, 8))
    with pytest.raises(ValueError, match=r"shape \(8, 8\).*needs cubes"):
        cdl.denoise(NOISY, 20, volume=True, dictionary=learner)


def test_tiles_divide_every_side_and_leave_no_seams(monkeypatch):
    clean = smooth((30, 30, 30))
    noisy = clean + 20 * normal(clean.shape)
    whole = cdl.denoise(noisy, 20, volume=True, dictionary="dct", grouped=False)

    tile_shapes = []
    denoise_tile = denoising._Denoiser.denoise_tile

    def record(denoiser, tile):
        tile_shapes.append(tile.values.shape)
        return denoise_tile(denoiser, tile)

    monkeypatch.setattr(denoising._Denoiser, "denoise_tile", record)
    monkeypatch.setattr(tiles, "_VOLUME_TILE_VALUES", 15**3)
    tiled = cdl.denoise(noisy, 20, volume=True, dictionary="dct", grouped=False)
    assert tile_shapes == [(1, 25, 25, 25)] * 8
    assert rms(tiled, whole) < 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cdl.denoise(NOISY), r"\(14, 21, 26\).*volume=True"),
        (lambda: cdl.inpaint(NOISY, MASK), "volume=True"),
        (lambda: cdl.denoise(NOISY[0], volume=True), r"a volume is.*\(21, 26\)"),
        (lambda: cdl.denoise(NOISY[None], volume=True), "1 to 4 channels"),
        (lambda: cdl.denoise(NOISY, volume=True, signal=True), "a signal or a volume"),
        (lambda: cdl.denoise(NOISY, volume=True, patch=11), "patch=11 is too large"),
        (lambda: cdl.denoise(NOISY, volume=True, dictionary=np.eye(36)), "not cubic"),
        (lambda: cdl.denoise(NOISY[:3], volume=True, dictionary=np.eye(64)), "smaller.*4x4x4"),
        (lambda: cdl.denoise(np.array([[[1, np.nan]]]), 1, volume=True), r"\[0, 0, 1\] is not"),
        (lambda: cdl.inpaint(NOISY, MASK[0], volume=True), r"\(21, 26\).*\(14, 21, 26\)"),
        (lambda: cdl.inpaint(NOISY, MASK & False, volume=True), "hides everything"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
