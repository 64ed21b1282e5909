"""Measuring coloured noise: its power spectrum, and how its power depends on brightness.

Frequencies are in cycles a window. ``fourier`` describes the form of a spectrum.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.complex_numbers import squared_magnitudes
from cdl_lightning.base.tensors import chunk_rows
from cdl_lightning.restoration import fourier
from cdl_lightning.restoration.picture import Picture, Shape
from cdl_lightning.restoration.white_noise import has_jpeg_blocks

# Welch's method.
_IMAGE_WINDOW = (16, 16)
_SIGNAL_WINDOW = (1, 1024)
_LONG_SIGNAL_WINDOW = (1, 2048)
_LONG_SIGNAL_SAMPLES = 2**17
# The noise counts as white in an input that is smaller than this many windows, or from which
# fewer than _FEWEST_WINDOWS wholly observed ones, which may overlap, are drawn.
_LEAST_SIZE_IN_WINDOWS = 6
_FEWEST_WINDOWS = 100
# This is added to all power, which is later divided by.
_POWER_FLOOR = 1e-16
# A window's loudness is measured below this frequency, in cycles a pixel or sample.
_LOUDNESS_BANDWIDTH = 0.35
# A quiet window is in the quietest quarter, and at most this many times as loud as the 2% quantile.
_MOST_RELATIVE_LOUDNESS = 2.5
_SELECTION_ROUNDS = 2

# Images. Slow noise looks like content, so a spectrum is capped at a multiple of its value at 3
# cycles in brightness, and at 2 cycles in colour. Larger caps smooth more.
_BRIGHTNESS_CAP = 1.4
_COLOUR_CAP = 3.0
# A spectrum is at least this share of its cap.
_FLOOR_SHARE = 0.01
# Coloured noise falls by more than this factor from 4 to 8 cycles.
_LEAST_FALL = 2
# Its bend must exceed 1.1 + 8 * (the noise's share of the variance), or else 2.
_LEAST_BEND = 1.1
_BEND_PER_NOISE_SHARE = 8
_SUFFICIENT_BEND = 2
# From this share of the variance on, noise must be symmetric: the mean must be within _MOST_SKEW
# standard deviations of the median.
_LARGE_NOISE_SHARE = 0.25
_MOST_SKEW = 0.25
# In a picture with JPEG's blocks, a smaller fall than this is that of white noise.
_MOST_JPEG_FALL = 14

# Signals. A note is absent from many windows, but noise is not: the 20% quantile of its power is
# 0.22 times the mean. So the spectrum is capped at this many times that quantile.
_QUANTILE_CAP = 8
# Coloured noise has a spectral flatness (geometric mean / mean) below this.
_MOST_FLATNESS = 0.7
# What has more than this share of the variance is a steady tone on its own, and so the content.
_STEADY_TONE_SHARE = 0.85
# If the windows' means have more than this share of the variance, the content is a slow drift.
_DRIFT_SHARE = 0.2
# Content has pauses if its loudest tenth of windows has more than this times the noise's power.
_LOUDNESS_OF_CONTENT = 3

# Local power. It is measured in windows this far apart, for this many ranges of brightness.
_LOCAL_WINDOW_STRIDE = 4
_BRIGHTNESS_RANGES = 6
# The noise's power in a range is this factor times this quantile of its windows' power.
_QUIET_POWER_FACTOR = 1.2
_QUIET_POWER_QUANTILE = 0.08
# The limits of that power, relative to the spectrum, and a last factor on it. They trade smoothing
# against detail, and larger values smooth more.
_LEAST_LOCAL_POWER = 0.6
_MOST_LOCAL_POWER = 2.5
_STRENGTH = 1.6


class _Welch(NamedTuple):
    """What Welch's method measured."""

    spectra: Tensor
    """(planes, window height, window width): the mean power in the quiet windows."""
    power: Tensor
    """(planes, windows, window height, window width): each window's power."""
    loudness: Tensor
    """(windows,): each window's mean power, relative to that of quiet windows."""


class _Verdict(NamedTuple):
    spectra: Tensor
    """The noise's spectrum in each plane, if it is coloured there."""
    is_coloured: Tensor
    """A boolean for each plane, or one for all."""


def measure_spectra(picture: Picture, white_spectra: Tensor) -> Tensor:
    """Each plane's noise spectrum: measured where it is coloured, and else ``white_spectra``."""
    window = _window_shape(picture)
    windows = _sample_windows(picture, window)
    if windows is None:
        return white_spectra

    welch = _welch_in_quiet_windows(windows, window)
    if picture.is_signal:
        verdict = _judge_signal(welch, windows)
    else:
        verdict = _judge_image(welch.spectra, windows[0], has_jpeg_blocks(picture))
    if not verdict.is_coloured.any():
        return white_spectra
    return torch.where(verdict.is_coloured[:, None, None], verdict.spectra, white_spectra)


def _window_shape(picture: Picture) -> Shape:
    if not picture.is_signal:
        return _IMAGE_WINDOW
    if picture.n_pixels > _LONG_SIGNAL_SAMPLES:
        return _LONG_SIGNAL_WINDOW
    return _SIGNAL_WINDOW


def _sample_windows(picture: Picture, window: Shape) -> Tensor | None:
    """Random, wholly observed windows as (planes, windows, values); None if there are too few."""
    height, width = picture.values.shape[:2]
    n_values = math.prod(window)
    window_fits = height >= window[0] and width >= window[1]
    if not window_fits or picture.n_pixels < _LEAST_SIZE_IN_WINDOWS * n_values:
        return None

    windows, mask = picture.sample_planes(window, chunk_rows(n_values))
    if mask is not None:
        windows = windows[:, mask.all(2).all(0)]
    if windows.shape[1] < _FEWEST_WINDOWS:
        return None
    return windows


def _welch_in_quiet_windows(windows: Tensor, window: Shape) -> _Welch:
    """Estimate the spectra from the quietest windows, which hold the least content.

    Loudness is relative to the spectra so far, so that every frequency counts alike. The first
    spectra are the mean of all windows, and each round chooses the quiet windows again.
    """
    power = squared_magnitudes(fourier.windowed_fft(windows, window)) + _POWER_FLOOR
    frequencies = fourier.radial_frequencies(window)
    in_band = (frequencies > 0) & (frequencies < _LOUDNESS_BANDWIDTH * window[1])

    spectra = power.mean(1)
    for _ in range(_SELECTION_ROUNDS):
        loudness = (power[:, :, in_band] / spectra[:, None, in_band]).mean((0, 2))
        limit = loudness.quantile(0.25).minimum(_MOST_RELATIVE_LOUDNESS * loudness.quantile(0.02))
        # The power of Gaussian noise is exponential, so its median is ln 2 times its mean.
        spectra = power[:, loudness <= limit].median(1).values / math.log(2)
    return _Welch(spectra, power, loudness)


def _judge_image(spectra: Tensor, brightness_windows: Tensor, is_jpeg: bool) -> _Verdict:
    """Limit the quiet windows' spectra to what can be noise, and say where that is coloured.

    It is coloured in every plane if the spectrum of brightness bends down. Otherwise it is
    coloured in a colour plane that has blotches: much slow noise, and more than brightness has.
    """
    frequencies = fourier.radial_frequencies(spectra.shape[1:])
    # For each of these frequencies, each plane's mean power.
    power_at = {cycles: spectra[:, frequencies == cycles].mean(1) for cycles in (1, 2, 3, 4, 8)}
    brightness_at = {cycles: power[0] for cycles, power in power_at.items()}

    spectra[:, 0, 0] = power_at[1]  # The windows were centred, so frequency 0 was not measured.
    caps = torch.cat([_BRIGHTNESS_CAP * power_at[3][:1], _COLOUR_CAP * power_at[2][1:]])
    caps = caps[:, None, None]
    spectra = spectra.clamp(_FLOOR_SHARE * caps, caps)

    fall = brightness_at[4] / brightness_at[8]
    bend = fall * brightness_at[4] / brightness_at[2]
    bends_down = _bends_like_noise(fall, bend, spectra[0].mean(), brightness_windows)
    if bends_down and is_jpeg and fall < _MOST_JPEG_FALL:
        # This is white noise that went through coarse JPEG, whose blocks lessen the fall. JPEG
        # keeps a few coefficients at their full power, so the level is read at 3 and 4 cycles.
        variances = (power_at[3] * power_at[4]).sqrt()
        return _Verdict(variances[:, None, None], is_coloured=torch.tensor([True]))

    has_blotches = (power_at[2] > 2 * brightness_at[2]) & (power_at[2] > 4 * power_at[8])
    return _Verdict(spectra, is_coloured=has_blotches | bends_down)


def _bends_like_noise(fall: Tensor, bend: Tensor, noise_variance: Tensor, windows: Tensor) -> bool:
    """Whether a spectrum falls faster than a power law, in the way that coloured noise does.

    Texture follows a power law, a straight line on log-log axes. Added white noise bends that line
    up, whereas noise that was demosaicked, blurred or compressed bends it down.

    Args:
        fall: The power at 4 cycles over that at 8.
        bend: That fall over the fall from 2 to 4 cycles. It is 1 for a power law.
        noise_variance: The spectrum's mean.
        windows: All the sampled windows of the plane.
    """
    # The more of the picture would count as noise, the clearer the bend must be.
    noise_share = noise_variance / windows.var()
    least_bend = (_LEAST_BEND + _BEND_PER_NOISE_SHARE * noise_share).clamp_max(_SUFFICIENT_BEND)
    if not (fall > _LEAST_FALL and bend > least_bend):
        return False
    if noise_share < _LARGE_NOISE_SHARE:
        return True
    # Smooth print bends the line too, but its values are skewed: the median is that of the paper.
    return bool((windows.mean() - windows.median()).abs() < _MOST_SKEW * windows.std())


def _judge_signal(welch: _Welch, windows: Tensor) -> _Verdict:
    """Limit the quiet windows' spectra to what is steady, and say where that is coloured noise.

    It is coloured noise if it is not flat, and goes on in the pauses of other content. Without
    pauses, noise and content look alike.
    """
    n_windows = windows.shape[1]
    power_at_20_percent = welch.power.kthvalue(n_windows // 5, dim=1).values
    spectra = welch.spectra.minimum(_QUANTILE_CAP * power_at_20_percent)

    variances = windows.var((1, 2))
    noise_variances = spectra.mean((1, 2))
    flatness = spectra.log().mean((1, 2)).exp() / noise_variances
    is_steady_tone = noise_variances > _STEADY_TONE_SHARE * variances
    is_drift = windows.mean(2).var(1) > _DRIFT_SHARE * variances
    has_pauses = welch.loudness.quantile(0.9) > _LOUDNESS_OF_CONTENT
    is_coloured = (flatness < _MOST_FLATNESS) & ~is_steady_tone & ~is_drift & has_pauses
    return _Verdict(spectra, is_coloured)


def local_power(plane: Tensor, spectrum: Tensor) -> Tensor:
    """The factor on the noise's power at each pixel, as a function of the brightness there.

    A camera's noise depends on brightness. The windows are sorted into ranges of brightness, the
    quiet ones of each range give its power, and a pixel's power is interpolated between ranges.
    With white noise, and in a signal, the factor is 1.

    Args:
        plane: The brightness of a tile.
        spectrum: The noise's spectrum in that plane, over the whole picture.
    """
    if not fourier.is_two_dimensional(spectrum):
        return torch.ones_like(plane)
    height, width = _IMAGE_WINDOW
    windows = plane.unfold(0, height, _LOCAL_WINDOW_STRIDE).unfold(1, width, _LOCAL_WINDOW_STRIDE)
    windows = windows.flatten(2)
    window_power = _relative_power(windows, spectrum).flatten()

    brightness, order = windows.mean(2).flatten().sort()
    range_brightness = [float(part.median()) for part in brightness.chunk(_BRIGHTNESS_RANGES)]
    range_power = [
        _QUIET_POWER_FACTOR * float(part.quantile(_QUIET_POWER_QUANTILE))
        for part in window_power[order].chunk(_BRIGHTNESS_RANGES)
    ]

    pixel_brightness = _box_blur(plane[None], side=5)[0]
    factors = np.interp(pixel_brightness.numpy(), range_brightness, range_power)
    return _STRENGTH * torch.from_numpy(factors).float().clamp(
        _LEAST_LOCAL_POWER, _MOST_LOCAL_POWER
    )


def _relative_power(windows: Tensor, spectrum: Tensor) -> Tensor:
    """The power of each window in a (rows, columns, values) grid, relative to the spectrum.

    Stronger noise raises every band of frequencies, and content often only some. So this is the
    least among the bands of 2-3, 4-5 and 6-7 cycles, each averaged over the neighbouring windows.
    """
    ratios = squared_magnitudes(fourier.windowed_fft(windows, _IMAGE_WINDOW)) / spectrum
    band_numbers = fourier.radial_frequencies(_IMAGE_WINDOW) // 2
    band_ratios = torch.stack([ratios[:, :, band_numbers == band].mean(2) for band in (1, 2, 3)])
    return _box_blur(band_ratios, side=3).amin(0)


def _box_blur(planes: Tensor, side: int) -> Tensor:
    """The mean over the square of this odd side around each pixel, as far as it is in the plane."""
    return F.avg_pool2d(planes, side, stride=1, padding=side // 2, count_include_pad=False)
