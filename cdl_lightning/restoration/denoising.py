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
from cdl_lightning.restoration.patches import Canvas, Patches
from cdl_lightning.restoration.picture import Picture

# A patch is coded until its residual is this times the noise's expected norm (Elad and Aharon).
_GAIN = 1.15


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
    estimate then finds similar patches, which are coded together.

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
    picture = Picture(image, signal)
    level = (
        _noise_level(picture) if sigma is None else checks.within("sigma", sigma)
    ) / picture.span
    atoms, shape = given_atoms(dictionary, picture, patch)
    if level < 1e-6:
        return image.clone() if isinstance(image, Tensor) else picture.array.copy()
    size = math.prod(shape)
    coder = OMP(max(1, size // 2), tolerance=_GAIN * level * math.sqrt(size))
    found = learn_atoms(picture, shape, coder, n_iter=8) if atoms is None else atoms

    def restore(planes: Tensor, _: object) -> Tensor:
        grid = Patches(planes.shape[1:], shape)
        estimate = torch.stack([_code_patches(plane, grid, found, coder) for plane in planes])
        if not grouped:
            return estimate
        return refine_in_groups(
            planes, estimate, level, picture.patch_shape(48 if picture.signal else 7)
        )

    margin = max(shape) + (SIGNAL_REACH if picture.signal else REACH)
    return picture.map_tiles(restore, margin, "denoising", progress)


def _code_patches(plane: Tensor, grid: Patches, atoms: Tensor, coder: OMP) -> Tensor:
    canvas = Canvas(grid)
    for corners in grid.batches(stride=1):
        patches, means = centred(grid.cut(plane, corners), None)
        canvas.add(coder(patches, atoms).trimmed().decode(atoms).add_(means), corners)
    return canvas.mean()


def estimate_noise(image: Any, signal: bool = False) -> float:
    """The standard deviation of the white noise in an image or signal, in its own units."""
    return _noise_level(Picture(image, signal))


def _noise_level(picture: Picture) -> float:
    """From the patches' spectrum: content fills its top, and noise is the flat rest.

    As in Chen, Zhu and Heng's estimator, the rest begins where its mean falls to its median.
    """
    n_places = picture.values.shape[0] * picture.values.shape[1]
    if n_places < 256:
        raise ValueError(f"{n_places} values are too few to estimate the noise from: give sigma")
    side = 8 if n_places >= 4096 else 4
    patches = picture.sample(picture.patch_shape(side**2 if picture.signal else side), 60_000)[0]
    spectrum = torch.linalg.eigvalsh(torch.cov(patches.flatten(0, 1).double().T)).clamp_min(0)
    n_kept = next(n for n in range(len(spectrum), 0, -1) if spectrum[:n].mean() <= spectrum[n // 2])
    return math.sqrt(spectrum[:n_kept].mean()) * picture.span
