"""Filling in missing pixels or samples."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.coders import OMP
from cdl_lightning.restoration.dictionary import Canvas, Patches, centred, given_atoms, learn_atoms
from cdl_lightning.restoration.picture import Picture, smooth_fill

# Known values for each coefficient: with fewer, a code fits them and misses the hidden ones.
_KNOWN_PER_ATOM = 6


@torch.no_grad()
def inpaint(
    image: Any,
    mask: Any,
    *,
    dictionary: Any = None,
    patch: int | None = None,
    signal: bool = False,
    progress: bool | None = None,
) -> Any:
    """The image or 1-D signal with its hidden values filled in, and the known ones unchanged.

    Each patch is coded on its known values, and the code gives the rest. The inside of a hole
    wider than a patch is filled smoothly from its rim.

    Args:
        image: As for ``denoise``. Hidden values may be anything, NaN too.
        mask: True, or over half of its largest value, where a value is known; of the input's
            shape, with or without channels.
        dictionary, patch, signal, progress: As for ``denoise``.
    """
    if mask is None:
        raise ValueError("inpaint needs a mask that is True where values are known")
    picture = Picture(image, signal, seen=mask)
    given = picture.seen
    picture.hide_wild()
    atoms, shape = given_atoms(dictionary, picture, patch)
    sample, seen = picture.sample(shape, 3000)
    assert seen is not None
    n_known = math.prod(shape) * min(float(seen.float().mean()), 0.6)
    sparsity = max(1, round(n_known / _KNOWN_PER_ATOM))
    coder = OMP(sparsity, tolerance=0.002 * math.sqrt(math.prod(shape)))
    found = learn_atoms(picture, shape, coder, n_iter=5) if atoms is None else atoms
    levels = torch.where(seen, sample, 0).sum((1, 2)) / seen.sum((1, 2)).clamp_min(1)

    def restore(planes: Tensor, known: Tensor | None) -> Tensor:
        assert known is not None
        grid = Patches(planes.shape[1:], shape)
        parts = zip(planes, known, levels, strict=True)
        return torch.stack([_fill(*part, grid, found, coder) for part in parts])

    return picture.map_tiles(restore, 4 * max(shape), "inpainting", progress, keep=given, clip=True)


def _fill(
    plane: Tensor, known: Tensor, level: Tensor, grid: Patches, atoms: Tensor, coder: OMP
) -> Tensor:
    smooth, canvas = smooth_fill(plane, known.to(plane), level), Canvas(grid)
    for corners in grid.batches(stride=1):
        seen = grid.cut(known, corners)
        n_seen = seen.sum(1)
        # A patch needs something to fill, and twice as many known values as coefficients.
        useful = (n_seen < seen.shape[1]) & (n_seen >= 2 * (coder.sparsity or 1))
        corners, seen = corners[useful], seen[useful]
        patches, means = centred(grid.cut(plane, corners), seen)
        estimates = coder(patches, atoms, seen).decode(atoms).add_(means)
        # With few known values a code can run wild, and then strays far from the smooth fill.
        stray = (estimates - grid.cut(smooth, corners)).square().mean(1)
        canvas.add(estimates, corners, (1 + stray / 1e-4).rsqrt())
    # A code only extrapolates to pixels that have no known one within two steps.
    near = F.max_pool2d(known[None].to(plane), 5, 1, 2)[0]
    return canvas.mean(smooth, weight=1e-3 + 10 * (1 - near))
