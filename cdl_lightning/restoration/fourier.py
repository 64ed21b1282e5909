"""Windowed Fourier transforms, and what follows from the noise's power spectrum.

A spectrum has the shape of a window's 2-D FFT, and its mean is the noise's variance. That of a
signal has one row, and that of white noise has one value. ``spectra`` holds one for each plane.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.complex_numbers import squared_magnitudes
from cdl_lightning.restoration.patches import Canvas, PatchGrid
from cdl_lightning.restoration.picture import Shape

# The Wiener filter takes as content only the power above this many times the noise's.
_OVERSUBTRACTION = 2
# This keeps the filter from dividing zero by zero.
_LEAST_CONTENT_POWER = 1e-20
# The filter's windows lie a quarter of their width apart.
_STEPS_PER_WINDOW = 4


def windowed_fft(patches: Tensor, window: Shape) -> Tensor:
    """The 2-D FFT of each flattened patch, after taking off its mean and tapering it.

    The mean is weighted by the squared taper. The result is (..., window height, window width).
    """
    taper = _sine_taper(window)
    means = patches @ taper.square()
    centred = patches - means[..., None]
    return torch.fft.fft2((centred * taper).unflatten(-1, window))


def _sine_taper(window: Shape) -> Tensor:
    """A sine window of unit energy, flattened."""
    factors = []
    for length in window:
        sine = torch.sin(math.pi * (torch.arange(length) + 0.5) / length)
        factors.append(sine / sine.norm())
    return torch.outer(*factors).flatten()


def radial_frequencies(window: tuple[int, ...]) -> Tensor:
    """The frequency of each bin of a spectrum, rounded to whole cycles a window."""
    height, width = window
    vertical = torch.fft.fftfreq(height, 1 / height)
    horizontal = torch.fft.fftfreq(width, 1 / width)
    return torch.hypot(vertical[:, None], horizontal).round()


def is_two_dimensional(spectra: Tensor) -> bool:
    """Whether the spectra, or one spectrum, are those of coloured noise in an image."""
    return spectra.shape[-2] > 1


class NoiseByScale(NamedTuple):
    coarse: Tensor
    """The spectra of what patches are too small to resolve, which the Wiener filter removes."""
    fine: Tensor
    """The spectra of the noise that is left to the patches."""


def split_by_scale(spectra: Tensor) -> NoiseByScale:
    """Divide the noise between the Wiener filter and the patches.

    In a signal the filter gets all the power above the spectrum's median, such as hum and rumble.
    In an image it gets that power only up to one cycle a window, and the patches still expect the
    whole spectrum. With white noise the filter gets nothing.
    """
    medians = spectra.flatten(1).median(1).values
    excess = (spectra - medians[:, None, None]).clamp_min(0)
    if not is_two_dimensional(spectra):
        return NoiseByScale(coarse=excess, fine=spectra - excess)
    is_slow = radial_frequencies(spectra.shape[1:]) <= 1
    return NoiseByScale(coarse=excess * is_slow, fine=spectra)


def patch_covariances(spectra: Tensor, patch_shape: Shape) -> Tensor:
    """The noise's covariance between the values of a patch, as (planes, values, values).

    By the Wiener-Khinchin theorem, the covariance at each lag is the spectrum's inverse FFT. Values
    that lie a whole window apart or more are taken to be independent.
    """
    is_white = spectra.shape[1:] == (1, 1)
    if is_white:
        return spectra * torch.eye(math.prod(patch_shape))

    pixels = torch.cartesian_prod(torch.arange(patch_shape[0]), torch.arange(patch_shape[1]))
    lags = pixels[:, None] - pixels
    window = torch.tensor(spectra.shape[1:])
    row_lags, column_lags = (lags % window).unbind(2)
    is_within_window = (lags.abs() < window).all(2)

    autocovariances = torch.fft.ifft2(spectra).real
    return autocovariances[:, row_lags, column_lags] * is_within_window


def wiener_filter(plane: Tensor, spectrum: Tensor) -> Tensor:
    """The plane less the noise of this spectrum, as estimated in overlapping windows.

    In each window and at each frequency, the share ``noise / (content + noise)`` of the transform
    is noise. Those estimates are put together by weighted overlap-add.
    """
    if not spectrum.any():
        return plane
    height, width = spectrum.shape
    window = (height, width)
    row_padding = height // 2
    column_padding = width // 2
    padding = [column_padding, column_padding, row_padding, row_padding]
    padded = F.pad(plane[None], padding, "reflect")[0]
    grid = PatchGrid(padded.shape, window)
    corners = grid.corners(stride=width // _STEPS_PER_WINDOW)

    transforms = windowed_fft(grid.cut(padded, corners), window)
    power = squared_magnitudes(transforms)
    content_power = (power - _OVERSUBTRACTION * spectrum).clamp_min(_LEAST_CONTENT_POWER)
    noise_transforms = transforms * (spectrum / (content_power + spectrum))
    noise_patches = torch.fft.ifft2(noise_transforms).real.flatten(1)

    noise = _overlap_add(noise_patches, _sine_taper(window), grid, corners)
    rows = slice(row_padding, row_padding + plane.shape[0])
    columns = slice(column_padding, column_padding + plane.shape[1])
    return plane - noise[rows, columns]


def _overlap_add(patches: Tensor, taper: Tensor, grid: PatchGrid, corners: Tensor) -> Tensor:
    """The plane that these tapered patches stand for: ``Σ taper · patch / Σ taper²``."""
    numerator = Canvas(grid)
    numerator.add(patches * taper, corners)
    denominator = Canvas(grid)
    denominator.add(taper.square().expand_as(patches), corners)
    return numerator.weighted_sum / denominator.weighted_sum
