"""Measuring the noise: its level, and how much of it the channels share."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from cdl_lightning.dictionary import bases
from cdl_lightning.restoration import masks
from cdl_lightning.restoration.picture import OPPONENT, Picture

_PATCHES, _FEWEST_VALUES = 60_000, 256


def estimate_noise(image: Any, signal: bool = False) -> float:
    """The noise's standard deviation in an image or signal, in its own units.

    Where the channels differ, it is their root mean square.
    """
    picture = noisy_part(image, signal)
    return math.sqrt(noise_covariance(picture).diagonal().mean()) * picture.span


def noisy_part(image: Any, signal: bool) -> Picture:
    """The picture, with its flat regions and wild values hidden: they hold no noise to remove."""
    picture = Picture(image, signal)
    flat = masks.flat(picture.values)
    picture.hide(flat if picture.signal else flat.min(2, keepdims=True))
    picture.hide_wild()
    return picture


def noise_covariance(picture: Picture, sigma: float | None = None) -> Tensor:
    """Between the channels, in the planes' units.

    A given ``sigma`` sets the level. As much of it as can be measured is shared among the
    channels as measured, and the rest is taken to be independent.
    """
    n_places, n_channels = picture.values[..., 0].size, picture.values.shape[2]
    independent = torch.eye(n_channels, dtype=torch.float64)
    if sigma is None:
        if n_places < _FEWEST_VALUES:
            raise ValueError(
                f"{n_places} values are too few to estimate the noise from: give sigma"
            )
        return _measured(picture)
    variance = (sigma / picture.span) ** 2
    if not picture.colour or n_places < _FEWEST_VALUES:
        return variance * independent
    found, directions = torch.linalg.eigh(_measured(picture))
    # Content can only add to a measure, so any excess is taken off the largest ones.
    cap = max((3 * variance - float(found[:n].sum())) / (3 - n) for n in range(3))
    found = found.clamp(0, cap)
    return directions * (found + variance - found.mean()) @ directions.T


def _measured(picture: Picture) -> Tensor:
    n_places = picture.values[..., 0].size
    if picture.seen is not None:
        n_places = int(picture.seen.any(2).sum())
    side = 8 if n_places >= 4096 else 4
    shape = picture.patch_shape(side**2 if picture.signal else side)
    rows, columns = picture.corners(shape, _PATCHES)
    patches, seen = picture.cut(shape, (rows, columns))
    whole = torch.ones(patches.shape[:2], dtype=torch.bool) if seen is None else seen.all(2)
    # Each patch's place on a JPEG's grid of blocks.
    phases = torch.from_numpy(rows % 8 * 8 + columns % 8) if shape == (8, 8) else None
    together = 3 if picture.colour else 1
    groups = zip(patches.split(together), whole.split(together), strict=True)
    return torch.block_diag(*(_of_channels(part, usable.all(0), phases) for part, usable in groups))


def _of_channels(channels: Tensor, usable: Tensor, phases: Tensor | None) -> Tensor:
    """From the ``usable`` patches of one channel, or of three colours."""
    basis = OPPONENT if len(channels) == 3 else torch.eye(1, dtype=torch.float64)
    if usable.sum() < 2 * channels.shape[2]:
        return torch.zeros_like(basis)
    channels, measure = channels[:, usable], _at_flat_end
    planes, unclipped = torch.tensordot(basis, channels, 1), _unclipped(channels)
    if phases is not None:
        if _block_coded(planes[0], phases[usable]):
            measure = _at_low_frequencies
        elif _drawn(planes[0, unclipped]):
            return torch.zeros_like(basis)
    found, overall = measure(planes[:, unclipped]), measure(planes)
    # Noise that is cut off at its middle keeps a third of its variance. More than that is content,
    # as on a page where only the paper is clipped.
    if found.trace() > 3 * overall.trace() > 0:
        found = 3 * overall
    return basis.T @ found @ basis


def _unclipped(patches: Tensor) -> Tensor:
    """The patches with the fewest values at an end of the range, where noise is cut off."""
    low, high = patches.amin((1, 2), keepdim=True), patches.amax((1, 2), keepdim=True)
    clipped = ((patches == low) | (patches == high)).float().mean(2).sum(0)
    least = clipped.kthvalue(min(len(clipped), 16 * patches.shape[2])).values
    return clipped <= least + 0.05 * len(patches)


def _drawn(patches: Tensor) -> bool:
    """Text and line art fill the spectrum as noise does, but noise leaves no line constant."""
    squares = patches.view(-1, 8, 8)
    level = [(squares.amax(axis) == squares.amin(axis)).any(1) for axis in (1, 2)]
    return bool((level[0] | level[1]).float().mean() > 0.25)


def _at_flat_end(planes: Tensor) -> Tensor:
    """From the patches' spectrum: content fills its top, and white noise is the flat rest.

    As in Chen, Zhu and Heng's estimator, the rest begins where its mean falls to its median.
    """
    centred = planes - planes.mean(1, keepdim=True)
    spectrum, directions = torch.linalg.eigh(torch.cov(planes[0].T))
    spectrum, sizes = spectrum.clamp_min(0), range(len(spectrum), 0, -1)
    n_flat = next(n for n in sizes if spectrum[:n].mean() <= spectrum[n // 2])
    content = (centred[0] - centred[0].mean(1, keepdim=True)) @ directions[:, n_flat:]
    return _where_smooth(centred @ directions[:, :n_flat], content.square().sum(1), 0.5)


def _where_smooth(noise: Tensor, content: Tensor, share: float) -> Tensor:
    """The covariance of ``noise``, in the ``share`` of the patches that have least ``content``.

    The two are measured in other directions, so that the choice does not favour weak noise.
    """
    # Where there is detail nearly everywhere, only what is close to the smoothest will do.
    limit = torch.minimum(content.quantile(share), 20 * content.quantile(0.05))
    rows = noise[:, content <= limit].flatten(1)
    return rows @ rows.T / rows.shape[1]


def _block_coded(patches: Tensor, phases: Tensor) -> bool:
    """JPEG rounds small DCT coefficients to zero, which shows only on its own grid."""
    sizes = (patches @ _dct().T)[:, 1:].abs().sqrt().mean(1)
    counts = phases.bincount(minlength=64)
    if counts.min() < 16:
        return False
    means = phases.bincount(sizes, minlength=64) / counts
    return bool(means.min() < 0.9 * means.median())


def _at_low_frequencies(planes: Tensor) -> Tensor:
    """From the low frequencies, which are all that compression leaves of the noise."""
    coefficients = planes @ _dct().T
    frequency = (torch.arange(8)[:, None] + torch.arange(8)).flatten()
    band = (frequency >= 3) & (frequency <= 5)
    others = coefficients[:, :, ~band & (frequency > 0)].square().sum((0, 2))
    return _where_smooth(coefficients[:, :, band], others, 0.3)


def _dct() -> Tensor:
    return bases.dct((8, 8), 64).double()
