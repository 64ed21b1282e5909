"""Measuring a picture's noise, and mixing its channels into planes whose noise is independent.

``white_noise`` finds the level that the channels have and share, and ``coloured_noise`` the power
at each frequency. ``fourier`` describes the form of a spectrum.
"""

import math
import warnings

import torch
from torch import Tensor

from cdl_lightning.restoration import coloured_noise, white_noise
from cdl_lightning.restoration.picture import Picture, PictureLike

# Noise under this share of the range is lost in float32.
_FAINTEST_SIGMA = 1e-6
# This share of the largest variance is added to each, so that a singular covariance factors too.
_JITTER = 1e-14
# The input's standard deviation is measured on this many of its values.
_SAMPLE_VALUES = 60_000
# Noise of at most this share of that standard deviation gets the warning below.
_NEGLIGIBLE_SHARE = 0.01
NOTHING_FOUND = (
    "Next to nothing is removed: the noise that can be told from the content is under 1% of the "
    "input's standard deviation. Give sigma to remove white noise of a known level."
)


def estimate_noise(image: PictureLike, signal: bool = False, volume: bool = False) -> float:
    """The noise's standard deviation in an image, signal or volume, in its own units.

    Where the channels differ, it is their root mean square.

    Args:
        image, signal, volume: As for ``denoise``.
    """
    picture = noisy_part(image, signal, volume)
    spectra = measure_noise(picture)
    return _channel_sigma(picture, spectra) * picture.span


def noisy_part(image: PictureLike, signal: bool, volume: bool = False) -> Picture:
    """The picture, with its flat regions and wild values hidden: they hold no noise to remove."""
    picture = Picture(image, signal, volume=volume)
    picture.hide_flat_regions()
    picture.hide_wild_values()
    return picture


def measure_noise(picture: Picture, sigma: float | None = None) -> Tensor:
    """The noise's spectrum in each plane, after the picture's planes have been mixed anew.

    This changes ``picture.mixing`` and ``picture.unmixing``, so that the planes' noise is
    independent and equally strong. Planes without noise are dropped, so there may be none.

    Args:
        picture: From ``noisy_part``.
        sigma: The level of white noise in the input's units, or None to measure the noise. That
            of a volume is taken to be white.
    """
    variances = _decorrelate_planes(picture, white_noise.channel_covariance(picture, sigma))
    spectra = variances[:, None, None].float()
    if sigma is None:
        if len(spectra) and not picture.is_volume:
            spectra = coloured_noise.measure_spectra(picture, white_spectra=spectra)
        if _is_negligible(picture, spectra):
            warnings.warn(NOTHING_FOUND, stacklevel=4)
    return _equalise_planes(picture, spectra)


def _decorrelate_planes(picture: Picture, channel_covariance: Tensor) -> Tensor:
    """Remix the planes so that their white noise is independent, and return its variances.

    The planes' covariance is factored as L D L', with ones on L's diagonal, and they are mixed by
    L^-1. Each plane thus loses the noise that it shares with those before it, and brightness stays
    the first. Planes with no noise left, such as the colour of a grey picture, are dropped.
    """
    covariance = picture.mixing @ channel_covariance @ picture.mixing.T
    jitter = _JITTER * covariance.diagonal().max().clamp_min(_FAINTEST_SIGMA**2)
    cholesky = torch.linalg.cholesky(covariance + jitter * torch.eye(len(covariance)))
    sigmas = cholesky.diagonal()
    unit_lower = cholesky / sigmas

    is_noisy = sigmas > _FAINTEST_SIGMA
    picture.mixing = (unit_lower.inverse() @ picture.mixing)[is_noisy]
    picture.unmixing = (picture.unmixing @ unit_lower)[:, is_noisy]
    return sigmas[is_noisy].square()


def _equalise_planes(picture: Picture, spectra: Tensor) -> Tensor:
    """Scale each plane until its noise is as strong as the strongest; return the new spectra."""
    if len(spectra) == 0:
        return spectra
    variances = spectra.mean((1, 2))
    gains = (variances.max() / variances).sqrt()
    picture.mixing = picture.mixing * gains[:, None]
    picture.unmixing = picture.unmixing / gains
    return spectra * gains[:, None, None].square()


def _is_negligible(picture: Picture, spectra: Tensor) -> bool:
    """Whether the noise is next to nothing beside the standard deviation of the observed values."""
    values, mask = picture.sample_channels((1,) * len(picture.sides), _SAMPLE_VALUES)
    if mask is not None:
        values = values[mask]
    if values.numel() < 2:
        return True
    return bool(_channel_sigma(picture, spectra) <= _NEGLIGIBLE_SHARE * values.std())


def _channel_sigma(picture: Picture, spectra: Tensor) -> float:
    """The noise's root mean square over the scaled channels, given independent planes."""
    plane_variances = spectra.mean((1, 2))
    channel_variances = (picture.unmixing.square() * plane_variances).sum(1)
    return math.sqrt(channel_variances.mean())
