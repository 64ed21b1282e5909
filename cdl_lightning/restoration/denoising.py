"""Removing white Gaussian noise."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.coders import OMP
from cdl_lightning.restoration.dictionary import centred, given_atoms, learn_atoms
from cdl_lightning.restoration.grouping import REACH, SIGNAL_REACH, refine_in_groups
from cdl_lightning.restoration.noise import noise_covariance, noisy_part
from cdl_lightning.restoration.patches import Canvas, Patches
from cdl_lightning.restoration.picture import Picture
from cdl_lightning.restoration.smooth_fill import smooth_fill

# A patch is coded until its residual is this times the noise's expected norm (Elad and Aharon).
_GAIN = 1.15
# Noise under this share of the range is lost in float32.
_FAINTEST = 1e-6


@torch.no_grad()
def denoise(
    image: Any,
    sigma: float | None = None,
    *,
    dictionary: Any = None,
    patch: int | None = None,
    grouped: bool = True,
    signal: bool = False,
    progress: bool | None = None,
) -> Any:
    """The image or 1-D signal without its noise, in the input's units, shape and type.

    Every patch is coded with OMP down to the noise level, and the overlaps are averaged. That
    estimate then finds similar patches, which are coded together. Flat regions and lone wild
    values stay as they are.

    Args:
        image: (length,), (height, width), or (height, width, channels). Alpha is kept as it is.
        sigma: The noise's standard deviation, in the input's units; by default estimated.
        dictionary: Atoms, a layer, a model or its path, or a basis such as "dct". By default one
            is learned from the noisy input.
        patch: A patch's side (8), or its length in a signal (64).
        grouped: False stops after the first estimate, which is classic K-SVD denoising.
        signal: Read a 2-D array as (length, channels).
        progress: Whether to show a bar; by default only for input of several tiles.
    """
    picture = noisy_part(image, signal)
    given = None if sigma is None else checks.within("sigma", sigma)
    covariance = noise_covariance(picture, given)
    atoms, shape = given_atoms(dictionary, picture, patch)
    level = _equalise(picture, covariance)
    if not len(picture.mixing):
        return image.clone() if isinstance(image, Tensor) else picture.array.copy()
    size = math.prod(shape)
    coder = OMP(max(1, size // 2), tolerance=_GAIN * level * math.sqrt(size))
    found = learn_atoms(picture, shape, coder, n_iter=8) if atoms is None else atoms

    def restore(planes: Tensor, seen: Tensor | None) -> Tensor:
        if seen is not None:
            planes = torch.stack(
                [_bridged(*part, level) for part in zip(planes, seen, strict=True)]
            )
        grid = Patches(planes.shape[1:], shape)
        estimate = torch.stack([_code_patches(plane, grid, found, coder) for plane in planes])
        if not grouped:
            return estimate
        return refine_in_groups(
            planes, estimate, level, picture.patch_shape(48 if picture.signal else 7)
        )

    margin = max(shape) + (SIGNAL_REACH if picture.signal else REACH)
    keep = None if picture.seen is None else ~picture.seen
    return picture.map_tiles(restore, margin, "denoising", progress, keep=keep)


def _equalise(picture: Picture, covariance: Tensor) -> float:
    """Mix the planes so that their noise is independent and of one level, which is returned.

    Each plane loses the noise that it shares with those before it, so brightness stays the first.
    Planes that have none left, such as the colour of a grey picture, are dropped.
    """
    shared = picture.mixing @ covariance @ picture.mixing.T
    level = max(math.sqrt(shared.diagonal().max()), _FAINTEST)
    factor = torch.linalg.cholesky(shared / level**2 + 1e-14 * torch.eye(len(shared)).to(shared))
    noisy = factor.diagonal() * level > _FAINTEST
    picture.mixing = (factor.inverse() @ picture.mixing)[noisy]
    picture.unmixing = (picture.unmixing @ factor)[:, noisy]
    return level


def _bridged(plane: Tensor, seen: Tensor, level: float) -> Tensor:
    """Hidden parts filled smoothly and made as noisy as the rest, so that no edge is coded."""
    noise = level * torch.randn(plane.shape, generator=torch.Generator().manual_seed(0))
    return torch.where(seen, plane, smooth_fill(plane, seen.to(plane), plane.mean()) + noise)


def _code_patches(plane: Tensor, grid: Patches, atoms: Tensor, coder: OMP) -> Tensor:
    canvas = Canvas(grid)
    for corners in grid.batches(stride=1):
        patches, means = centred(grid.cut(plane, corners), None)
        canvas.add(coder(patches, atoms).trimmed().decode(atoms).add_(means), corners)
    return canvas.mean()
