"""Measuring the noise: how much of it the channels share, and its power spectrum.

A spectrum has the shape of a window's 2-D FFT, and its mean is the noise's variance. White noise
has a spectrum of one value.
"""

import math
import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import chunk_rows
from cdl_lightning.restoration.dictionary import Canvas, Patches
from cdl_lightning.restoration.picture import Picture, Shape, flat

# These trade smoothing against detail in images with coloured noise. Larger values smooth more.
# The factor on the measured power, and the most that brightness may raise that power.
_STRENGTH, _MOST_LOCAL_POWER = 1.6, 2.5
# Slow noise looks like content, so a spectrum is capped at this times its value at 3 cycles a
# window in brightness, and at 2 cycles in colour.
_BRIGHTNESS_CAP, _COLOUR_CAP = 1.4, 3.0

_PATCHES, _FEWEST_VALUES = 60_000, 256
# Noise under this share of the range is lost in float32.
_FAINTEST = 1e-6
NOTHING_FOUND = (
    "Next to nothing is removed: the noise that can be told from the content is under 1% of the "
    "input's standard deviation. Give sigma to remove white noise of a known level."
)


def estimate_noise(image: Any, signal: bool = False) -> float:
    """The noise's standard deviation in an image or signal, in its own units.

    Where the channels differ, it is their root mean square.
    """
    picture = noisy_part(image, signal)
    return _deviation(picture, measure_noise(picture)) * picture.span


def _deviation(picture: Picture, spectra: Tensor) -> float:
    return math.sqrt((picture.unmixing.square() * spectra.mean((1, 2))).sum(1).mean())


def noisy_part(image: Any, signal: bool) -> Picture:
    """The picture, with its flat regions and wild values hidden: they hold no noise to remove."""
    picture = Picture(image, signal)
    where = flat(picture.values)
    picture.hide(where if picture.signal else where.min(2, keepdims=True))
    picture.hide_wild()
    return picture


def measure_noise(picture: Picture, sigma: float | None = None) -> Tensor:
    """Remix the planes so that their noise is independent and equally strong; return its spectra.

    Each plane loses the noise that it shares with those before it, so brightness stays the first.
    Planes that have none left, such as the colour of a grey picture, are dropped.
    """
    shared = picture.mixing @ _covariance(picture, sigma) @ picture.mixing.T
    ridge = 1e-14 * shared.diagonal().max().clamp_min(_FAINTEST**2)
    factor = torch.linalg.cholesky(shared + ridge * torch.eye(len(shared)))
    levels = factor.diagonal()
    noisy, factor = levels > _FAINTEST, factor / levels
    picture.mixing = (factor.inverse() @ picture.mixing)[noisy]
    picture.unmixing = (picture.unmixing @ factor)[:, noisy]
    spectra = levels[noisy, None, None].square().float()
    if sigma is None:
        spectra = _spectra(picture, spectra) if noisy.any() else spectra
        channels, seen = picture.cut((1, 1), _PATCHES)
        known = channels if seen is None else channels[seen]
        if known.numel() < 2 or _deviation(picture, spectra) <= 0.01 * known.std():
            warnings.warn(NOTHING_FOUND, stacklevel=4)
    variances = spectra.mean((1, 2))
    gains = (variances.sort().values[-1:] / variances).sqrt()
    picture.mixing, picture.unmixing = picture.mixing * gains[:, None], picture.unmixing / gains
    return spectra * gains[:, None, None].square()


def _covariance(picture: Picture, sigma: float | None) -> Tensor:
    """The covariance of white noise between the channels, in the planes' units.

    A given ``sigma`` sets the level. As much of it as can be measured is shared among the
    channels as measured, and the rest is taken to be independent.
    """
    n_places, n_channels = picture.values[..., 0].size, picture.values.shape[2]
    if sigma is None and n_places < _FEWEST_VALUES:
        raise ValueError(f"{n_places} values are too few to estimate the noise from: give sigma")
    if sigma is None:
        return _measured(picture)
    variance = (sigma / picture.span) ** 2
    if not picture.colour or n_places < _FEWEST_VALUES:
        return variance * torch.eye(n_channels, dtype=torch.float64)
    found, directions = torch.linalg.eigh(_measured(picture))
    # Content can only add to a measure, so any excess is taken off the largest ones.
    cap = max((3 * variance - float(found[:n].sum())) / (3 - n) for n in range(3))
    found = found.clamp(0, cap)
    return directions * (found + variance - found.mean()) @ directions.T


def _measured(picture: Picture) -> Tensor:
    n_places = picture.values[..., 0].size if picture.seen is None else picture.seen.any(2).sum()
    side = 8 if n_places >= 4096 else 4
    shape = picture.patch_shape(side**2 if picture.signal else side)
    patches, seen = picture.cut(shape, _PATCHES)
    whole = torch.ones(patches.shape[:2], dtype=torch.bool) if seen is None else seen.all(2)
    may_be_text = shape == (side, side) and not _blocky(picture)
    together = 3 if picture.colour else 1
    groups = zip(patches.split(together), whole.split(together), strict=True)
    return torch.block_diag(*(_of_channels(x[:, ok.all(0)], may_be_text) for x, ok in groups))


def _of_channels(channels: Tensor, may_be_text: bool) -> Tensor:
    """The covariance of white noise, from the patches of one channel or of three colours."""
    if channels.shape[1] < 2 * channels.shape[2]:
        return channels.new_zeros(len(channels), len(channels))
    unclipped = channels[:, _unclipped(channels)]
    found, overall = _at_flat_end(unclipped), _at_flat_end(channels)
    # Noise that is cut off at its middle keeps a third of its variance. More than that is content,
    # as on a page where only the paper is clipped.
    found = 3 * overall if found.trace() > 3 * overall.trace() > 0 else found
    if not may_be_text or found.mean() < 0.002 * unclipped.var():
        return found
    # Text fills the spectrum as noise does, but leaves some rows or columns of a patch blank. In
    # a tenth of the patches of pure noise, the calmest line has under 0.15 of its variance.
    # Lines of four pixels are less sure, so they get a wide margin.
    side = math.isqrt(channels.shape[2])
    squares, usual = unclipped.mean(0).view(-1, side, side), 0.15 if side == 8 else 0.015
    calmest = squares.var(1).minimum(squares.var(2)).amin(1)
    blank = calmest.where(squares.var((1, 2)) > found.mean() / 2, torch.nan).nanquantile(0.1)
    blank *= (3 if (squares == squares.max()).float().mean() > 0.1 else 1) / usual
    return found * blank / found.mean() if found.mean() > 2 * blank else found


def _unclipped(patches: Tensor) -> Tensor:
    """The patches with the fewest values at an end of the range, where noise is cut off."""
    low, high = patches.amin((1, 2), keepdim=True), patches.amax((1, 2), keepdim=True)
    clipped = ((patches == low) | (patches == high)).float().mean(2).sum(0)
    least = clipped.kthvalue(min(len(clipped), 16 * patches.shape[2])).values
    return clipped <= least + 0.05 * len(patches)


def _at_flat_end(channels: Tensor) -> Tensor:
    """The covariance of white noise, from the smallest eigenvalues of the patches' covariance.

    As in Chen, Zhu and Heng's estimator, these are the most whose mean is at most their median.
    """
    centred = channels - channels.mean(1, keepdim=True)
    grey = centred.mean(0)
    spectrum, directions = torch.linalg.eigh(torch.cov(grey.T))
    spectrum, sizes = spectrum.clamp_min(0), range(len(spectrum), 0, -1)
    n_flat = next(n for n in sizes if spectrum[:n].mean() <= spectrum[n // 2])
    detail = ((grey - grey.mean(1, keepdim=True)) @ directions[:, n_flat:]).square().sum(1)
    # Smooth patches are chosen by the other directions, so the choice does not favour weak noise.
    # Where there is detail nearly everywhere, only what is close to the smoothest will do.
    smooth = detail <= min(detail.quantile(0.5), 20 * detail.quantile(0.05))
    rows = (centred[:, smooth] @ directions[:, :n_flat]).flatten(1)
    return rows @ rows.T / rows.shape[1]


def _spectra(picture: Picture, white: Tensor) -> Tensor:
    """Each plane's spectrum, by Welch's method over the quietest windows, or else ``white``."""
    height, width = picture.values.shape[:2]
    window = (1, 2048 if width > 2**17 else 1024) if picture.signal else (16, 16)
    if height * width < 6 * math.prod(window) or height < window[0] or width < window[1]:
        return white
    patches, seen = picture.sample(window, chunk_rows(math.prod(window)))
    patches = patches if seen is None else patches[:, seen.all(2).all(0)]
    if patches.shape[1] < 100:
        return white
    power, cycles = _transform(patches, window).abs().square() + 1e-16, _cycles(window)
    band, spectra = (cycles > 0) & (cycles < 0.35 * window[1]), power.mean(1)
    for _ in range(2):  # Loudness is relative to the spectrum so far, so every frequency counts.
        loudness = (power[:, :, band] / spectra[:, None, band]).mean((0, 2))
        quiet = loudness <= loudness.quantile(0.25).minimum(2.5 * loudness.quantile(0.02))
        spectra = power[:, quiet].median(1).values / math.log(2)
    if picture.signal:
        spectra, coloured = _of_sound(spectra, patches, power)
        coloured &= loudness.quantile(0.9) > 3  # Without pauses, noise and content look alike.
    else:
        spectra, coloured = _of_image(spectra, patches[0], _blocky(picture))
    return torch.where(coloured[:, None, None], spectra, white) if coloured.any() else white


def _of_image(spectra: Tensor, patches: Tensor, blocky: bool) -> tuple[Tensor, Tensor]:
    """The noise in the quiet windows' spectra, and the planes in which it is coloured.

    Texture follows a power law, a straight line on log-log axes. Added white noise bends that line
    up, whereas noise that was demosaicked, blurred or compressed bends it down.
    """
    at = {n: spectra[:, _cycles(spectra.shape[1:]) == n].mean(1) for n in (1, 2, 3, 4, 8)}
    caps = torch.cat([_BRIGHTNESS_CAP * at[3][:1], _COLOUR_CAP * at[2][1:]])[:, None, None]
    spectra[:, 0, 0] = at[1]
    spectra = spectra.clamp(0.01 * caps, caps)
    fall, share = at[4][0] / at[8][0], spectra[0].mean() / patches.var()
    # The more of the picture would count as noise, the clearer the bend must be.
    bent = (fall > 2) & (fall * at[4][0] / at[2][0] > (1.1 + 8 * share).clamp_max(2))
    # Smooth print bends it too, but its values are skewed: the median is that of the paper.
    bent &= share < 0.25 or (patches.mean() - patches.median()).abs() < 0.25 * patches.std()
    # Coarse JPEG keeps few coefficients, at their full power, and its blocks lessen the fall.
    if bent and blocky and fall < 14:
        return (at[3] * at[4]).sqrt()[:, None, None], bent[None]
    return spectra, bent | ((at[2] > 2 * at[2][0]) & (at[2] > 4 * at[8]))


def _blocky(picture: Picture) -> bool:
    """Whether the steps between pixels are larger in every eighth column."""
    steps = np.abs(np.diff(picture.values[:1024, :1024].mean(2, dtype=float)))
    if steps.shape[1] < 16:
        return False
    rises = (steps[:, 1:] > steps[:, :-1]).mean(0)
    by_column = [rises[start::8].mean() for start in range(8)]
    return bool(max(by_column) > np.median(by_column) + 0.07)


def _of_sound(spectra: Tensor, patches: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
    # A note is absent from many windows. Noise is not: its 20% quantile is 0.22 times its mean.
    spectra = spectra.minimum(8 * power.kthvalue(power.shape[1] // 5, 1).values)
    variance, noise = patches.var((1, 2)), spectra.mean((1, 2))
    flatness = spectra.log().mean((1, 2)).exp() / noise
    # A steady tone on its own, or the slow drift of a sensor, is the content.
    content = (noise > 0.85 * variance) | (patches.mean(2).var(1) > 0.2 * variance)
    return spectra, (flatness < 0.7) & ~content


def local_power(plane: Tensor, spectrum: Tensor) -> Tensor:
    """The factor on the noise's power at each pixel, as a function of the brightness there."""
    if len(spectrum) == 1:
        return torch.ones_like(plane)
    patches, cycles = plane.unfold(0, 16, 4).unfold(1, 16, 4).flatten(2), _cycles((16, 16))
    ratios = _transform(patches, (16, 16)).abs().square() / spectrum
    # Stronger noise raises every band, and content often only some.
    bands = torch.stack([ratios[:, :, cycles // 2 == n].mean(2) for n in (1, 2, 3)])
    least = F.avg_pool2d(bands, 3, 1, 1, count_include_pad=False).amin(0).flatten()
    brightness, order = patches.mean(2).flatten().sort()
    levels = [float(part.median()) for part in brightness.chunk(6)]
    powers = [1.2 * float(part.quantile(0.08)) for part in least[order].chunk(6)]
    smooth = F.avg_pool2d(plane[None], 5, 1, 2, count_include_pad=False)[0]
    factors = torch.from_numpy(np.interp(smooth.numpy(), levels, powers)).float()
    return _STRENGTH * factors.clamp(0.6, _MOST_LOCAL_POWER)


def split(spectra: Tensor) -> tuple[Tensor, Tensor]:
    """The noise that patches are too small to resolve, and the noise that is left to them."""
    excess = (spectra - spectra.flatten(1).median(1).values[:, None, None]).clamp_min(0)
    if spectra.shape[1] == 1:
        return excess, spectra - excess
    return excess * (_cycles(spectra.shape[1:]) <= 1), spectra


def patch_covariances(spectra: Tensor, patch: Shape) -> Tensor:
    """The noise's covariance between a patch's values in each plane (Wiener-Khinchin theorem)."""
    places = torch.cartesian_prod(*map(torch.arange, patch))
    lags, window = places[:, None] - places, torch.tensor(spectra.shape[1:])
    down, across = (lags % window).unbind(2)
    return torch.fft.ifft2(spectra).real[:, down, across] * (lags.abs() < window).all(2)


def wiener_filter(plane: Tensor, spectrum: Tensor) -> Tensor:
    """The plane less noise of this spectrum, by a Wiener filter in overlapping windows."""
    if not spectrum.any():
        return plane
    height, width = window = (spectrum.shape[0], spectrum.shape[1])
    padded = F.pad(plane[None], [width // 2] * 2 + [height // 2] * 2, "reflect")[0]
    grid, taper = Patches(padded.shape, window), _taper(window)
    noise, weight, corners = Canvas(grid), Canvas(grid), grid.corners(stride=width // 4)
    transforms = _transform(grid.cut(padded, corners), window)
    content = (transforms.abs().square() - 2 * spectrum).clamp_min(1e-20)
    removed = torch.fft.ifft2(transforms * spectrum / (content + spectrum)).real.flatten(1)
    noise.add(removed * taper, corners)
    weight.add(taper.square().expand_as(removed), corners)
    inner = (noise.total / weight.total)[height // 2 :, width // 2 :]
    return plane - inner[: plane.shape[0], : plane.shape[1]]


def _transform(patches: Tensor, window: Shape) -> Tensor:
    taper = _taper(window)
    centred = patches - (patches @ taper.square())[..., None]
    return torch.fft.fft2((centred * taper).unflatten(-1, window))


def _taper(window: Shape) -> Tensor:
    """A sine window of unit energy, flattened."""
    down, across = (torch.sin(math.pi * (torch.arange(n) + 0.5) / n) for n in window)
    return torch.outer(down / down.norm(), across / across.norm()).flatten()


def _cycles(window: tuple[int, ...]) -> Tensor:
    """The frequency of each bin of a spectrum, in whole cycles a window."""
    down, across = (torch.fft.fftfreq(n, 1 / n) for n in window)
    return torch.hypot(down[:, None], across).round()
