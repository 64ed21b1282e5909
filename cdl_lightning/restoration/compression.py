"""Keeping only the best few coefficients of each block."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.tensors import chunk_rows
from cdl_lightning.coders import OMP
from cdl_lightning.restoration.dictionary import Canvas, Patches, given_atoms, learn_atoms
from cdl_lightning.restoration.picture import Picture


class Compressed(NamedTuple):
    image: Any
    """The approximation, in the input's units, shape and type."""
    psnr: float
    """In dB. The peak is the range of 8- and 16-bit integers, or else of the input's values."""
    share: float
    """Non-zero coefficients for each value of the input. The dictionary is not counted."""


@torch.no_grad()
def compress(
    image: Any,
    sparsity: int = 8,
    *,
    dictionary: Any = None,
    patch: int | None = None,
    signal: bool = False,
    progress: bool | None = None,
) -> Compressed:
    """Approximate each block by ``sparsity`` atoms, its mean among them. This is no file format.

    Args:
        sparsity: The coefficients kept for each block of each channel.
        image, dictionary, patch, signal, progress: As for ``denoise``.
    """
    picture, coder = Picture(image, signal), OMP(sparsity)
    picture.low = 0.0  # A shift would change which coefficients are the largest.
    tame = Picture(image, signal)
    tame.hide_wild()
    atoms, shape = given_atoms(dictionary, tame, patch)
    if sparsity > math.prod(shape):
        raise ValueError(f"sparsity={sparsity} cannot exceed a block's {math.prod(shape)} values")
    if atoms is None:
        atoms = learn_atoms(tame, shape, OMP(max(1, min(sparsity - 1, 12))), n_iter=6)
    # Patch dictionaries are usually learned without the mean, so a flat atom is always on offer.
    found, kept = torch.cat([torch.full_like(atoms[:1], atoms.shape[1] ** -0.5), atoms]), []

    def restore(planes: Tensor, _: object) -> Tensor:
        grid = Patches(planes.shape[1:], shape)
        canvases, corners = [Canvas(grid) for _ in planes], grid.corners(stride=max(shape))
        for plane, canvas in zip(planes, canvases, strict=True):
            codes = coder(grid.cut(plane, corners), found)
            kept.append(int(codes.values.count_nonzero()))
            canvas.add(codes.decode(found), corners)
        return torch.stack([canvas.mean() for canvas in canvases])

    result = picture.map_tiles(restore, 0, "compressing", progress, multiple=max(shape))
    return Compressed(result, psnr(image, result, signal), sum(kept) / picture.values.size)


def psnr(image: Any, approximation: Any, signal: bool = False) -> float:
    """In dB, as in ``Compressed``."""
    original = Picture(image, signal)
    a, b = original.values, Picture(approximation, signal).values
    parts = [slice(i, i + chunk_rows(len(a))) for i in range(0, a.shape[1], chunk_rows(len(a)))]
    error = sum(float(np.square(a[:, p].astype(float) - b[:, p]).sum()) for p in parts) / a.size
    peak = 256**a.itemsize - 1 if a.dtype.kind != "f" and a.itemsize <= 2 else original.span
    return 10 * math.log10(peak**2 / error) if error else math.inf
