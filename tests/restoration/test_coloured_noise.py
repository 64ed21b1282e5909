"""Noise that is not white is measured for each frequency and removed, and content is not."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage, signal
from sklearn.datasets import load_sample_image

import cdl_lightning as cdl
from cdl_lightning.restoration import noise

COLOUR = 30 + 0.7 * load_sample_image("flower.jpg")[60:156, 150:246]
GREY = COLOUR.mean(2)
TIME = np.arange(12_000) / 8000
PITCH = 2 * np.pi * (170 * TIME + 6 * np.sin(5 * TIME))
SPEECH = sum(np.sin(k * PITCH) / k for k in range(1, 9)) * np.sin(12 * TIME).clip(0)


def white(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def blurred(shape, width=0.8, seed=0):
    grain = ndimage.gaussian_filter(white(shape, seed), width, axes=(0, 1))
    return grain / grain.std()


def gain(noisy, clean, where=..., dictionary="dct", **settings):
    """By how many dB denoising lowers the error in the region ``where``."""
    result = cdl.denoise(noisy, dictionary=dictionary, **settings)
    error_before = (noisy - clean)[where].std()
    error_after = (result - clean)[where].std()
    return 20 * np.log10(error_before / error_after)


def is_white(values):
    spectra = noise.measure_noise(noise.noisy_part(values, signal=False))
    return spectra.shape[1:] == (1, 1)


@pytest.mark.parametrize("seed", range(3))
def test_blurred_noise(seed):
    noisy = GREY + 8 * blurred(GREY.shape, seed=seed)
    assert noise.estimate_noise(noisy) == pytest.approx(8, rel=0.3)
    assert gain(noisy, GREY, dictionary=None if seed else "dct") > 4


@pytest.mark.parametrize("fine", [blurred, white])
def test_blotches_of_colour(fine):
    blotches = blurred(COLOUR.shape, 1.6, seed=1)
    grain = 4 * fine(GREY.shape)[..., None] + 8 * (blotches - blotches.mean(2, keepdims=True))
    assert gain(COLOUR + grain, COLOUR) > 3


def test_noise_that_grows_with_brightness():
    ramp = np.tile(np.linspace(20, 220, 128), (96, 1))
    noisy = ramp + (3 + ramp / 40) * blurred(ramp.shape)
    assert gain(noisy, ramp, np.s_[:, 96:]) > 7


def test_bars_a_wild_pixel_and_grey_as_rgb():
    def with_bars_as_rgb(grey):
        return np.dstack([np.pad(grey, ((30, 30), (0, 0)))] * 3)

    noisy = GREY + 8 * blurred(GREY.shape)
    awkward = with_bars_as_rgb(noisy)
    clean = with_bars_as_rgb(GREY)
    awkward[70, 40] = clean[70, 40] = 1e9
    assert gain(awkward, clean) > gain(noisy, GREY) - 0.5


@pytest.mark.parametrize("shape", [(16, 16), (15, 200), (200, 15), (16, 100), (40, 40, 3)])
@pytest.mark.parametrize("patch", [None, 20])
def test_small_pictures_and_large_patches(shape, patch):
    assert gain(blurred(shape), 0, patch=patch) > 0


@pytest.mark.parametrize("sigma", [2, 20])
@pytest.mark.parametrize("slope", [1, 1.5])
def test_texture_with_white_noise_is_not_coloured_noise(slope, sigma):
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(96)] * 2)).clip(0.01)
    texture = np.fft.ifft2(np.fft.fft2(white((96, 96), 1)) / frequency**slope).real
    assert is_white(40 * texture / texture.std() + sigma * white((96, 96)))


@pytest.mark.parametrize("size", [10, 12])
@pytest.mark.parametrize("sigma", [0, 5])
@pytest.mark.filterwarnings("ignore:Next to nothing")
def test_a_page_full_of_small_text(size, sigma):
    page = Image.new("L", (160, 160), 220)
    rng = np.random.default_rng(0)
    for top in range(0, 160, size + 1):
        line = "".join(rng.choice(list("etaoinshrdlucmfwypTA   "), 60))
        ImageDraw.Draw(page).text((0, top), line, 30, ImageFont.load_default(size))
    assert noise.estimate_noise(np.asarray(page) + sigma * white((160, 160))) <= 2 * sigma


def test_sparse_line_art_is_returned_unchanged():
    drawing = Image.new("L", (200, 200), 255)
    for ends in np.random.default_rng(0).integers(0, 200, (14, 4)).tolist():
        ImageDraw.Draw(drawing).line(ends, 0, 2)
    with pytest.warns(UserWarning, match="Next to nothing"):
        np.testing.assert_array_equal(cdl.denoise(np.asarray(drawing)), drawing)


@pytest.mark.parametrize(
    ("disturbance", "least_gain"),
    [
        (0.5 * np.sin(100 * np.pi * TIME), 15),
        (sum(0.3 * np.sin(100 * np.pi * k * TIME) / k for k in (1, 3, 5)), 6),
        (0.1 * signal.lfilter([1], [1, -0.9], white(len(TIME))), 4),
    ],
    ids=["hum", "buzz", "rumble"],
)
def test_steady_noise_under_speech(disturbance, least_gain):
    assert gain(SPEECH + disturbance, SPEECH, grouped=False) > least_gain


@pytest.mark.parametrize(
    "content",
    [
        SPEECH,
        np.sin(100 * np.pi * TIME),
        np.sin(np.repeat([0.1, 0.3, 0.2, 0.4], 3000).cumsum()),
        np.repeat(white(24), 500),
    ],
    ids=["speech", "tone", "melody", "steps"],
)
def test_content_is_not_steady_noise(content):
    assert is_white(content + 0.05 * white(len(TIME)))


def test_a_blank_picture_gives_one_warning():
    with pytest.warns(UserWarning, match="Next to nothing") as caught:
        assert (cdl.denoise(np.ones((40, 40))) == 1).all()
    assert len(caught) == 1


def test_a_warning_says_that_nothing_was_removed():
    with pytest.warns(UserWarning, match="Next to nothing is removed"):
        cdl.denoise(np.sin(100 * np.pi * TIME[:2000]).round(4), dictionary="dct", grouped=False)
