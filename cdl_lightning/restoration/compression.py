"""Keeping only the best few coefficients of each block."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import chunk_rows
from cdl_lightning.coders import OMP
from cdl_lightning.restoration.dictionary import DictionaryLike, learn_atoms, resolve_dictionary
from cdl_lightning.restoration.patches import Canvas, PatchGrid
from cdl_lightning.restoration.picture import Masked, Picture, PictureLike, Shape
from cdl_lightning.restoration.tiles import map_tiles

_LEARNING_PASSES = 6
_MOST_LEARNING_SPARSITY = 12


class Compressed(NamedTuple):
    """What ``compress`` gives back, as a named tuple."""

    image: ndarray | Tensor
    """The approximation, in the input's units, shape and type."""
    psnr: float
    """In dB. The peak is the range of 8- and 16-bit integers, or else of the input's values."""
    share: float
    """Non-zero coefficients for each value of the input. The dictionary is not counted."""


@torch.no_grad()
def compress(
    image: PictureLike,
    sparsity: int = 8,
    *,
    dictionary: DictionaryLike | None = None,
    patch: int | None = None,
    signal: bool = False,
    progress: bool | None = None,
) -> Compressed:
    """Approximate each block by ``sparsity`` atoms, its mean among them. This is no file format.

    >>> import numpy as np
    >>> import cdl_lightning as cdl
    >>> image = np.random.default_rng(0).random((32, 32))
    >>> result = cdl.compress(image, sparsity=4, dictionary="dct")
    >>> result.image.shape, result.share
    ((32, 32), 0.0625)

    Args:
        sparsity: The coefficients kept for each block of each channel.
        image, dictionary, patch, signal, progress: As for ``denoise``.

    Returns:
        A ``Compressed``, which has the approximation, its PSNR and its share of coefficients.
    """
    picture = Picture(image, signal)
    picture.low = 0.0  # A shift would change which coefficients are the largest.
    coder = OMP(sparsity)
    atoms, block_shape = _block_dictionary(image, signal, dictionary, patch, sparsity)
    block_coder = _BlockCoder(coder, atoms, block_shape)

    approximation = map_tiles(
        picture,
        block_coder.approximate,
        margin=0,
        title="compressing",
        progress=progress,
        alignment=max(block_shape),
    )
    return Compressed(
        image=approximation,
        psnr=psnr(image, approximation, signal),
        share=block_coder.n_coefficients / picture.values.size,
    )


def _block_dictionary(
    image: PictureLike,
    signal: bool,
    dictionary: DictionaryLike | None,
    block_side: int | None,
    sparsity: int,
) -> tuple[Tensor, Shape]:
    """The user's atoms or learned ones, after a constant atom; and the shape of a block."""
    # Wild values are coded like any others, but must not shape the dictionary.
    picture = Picture(image, signal)
    picture.hide_wild_values()

    atoms, block_shape = resolve_dictionary(dictionary, picture, block_side)
    n_values = math.prod(block_shape)
    if sparsity > n_values:
        raise ValueError(f"sparsity={sparsity} cannot exceed a block's {n_values} values")
    if atoms is None:
        # Learning sees centred patches, and one coefficient of a block goes to its mean.
        learning_sparsity = max(1, min(sparsity - 1, _MOST_LEARNING_SPARSITY))
        atoms = learn_atoms(picture, block_shape, OMP(learning_sparsity), _LEARNING_PASSES)

    # Patch dictionaries are usually learned without the mean, so a constant atom is always added.
    constant_atom = torch.full_like(atoms[:1], n_values**-0.5)
    return torch.cat([constant_atom, atoms]), block_shape


@dataclass
class _BlockCoder:
    """Approximates tiles block by block, and counts the non-zero coefficients that this takes."""

    coder: OMP
    atoms: Tensor
    block_shape: Shape
    n_coefficients: int = 0

    def approximate(self, planes: Masked) -> Tensor:
        """Each plane as decoded from its blocks' codes. Only the last blocks can overlap."""
        grid = PatchGrid(planes.values.shape[1:], self.block_shape)
        corners = grid.corners(stride=max(self.block_shape))

        approximations = []
        for plane in planes.values:
            codes = self.coder(grid.cut(plane, corners), self.atoms)
            self.n_coefficients += int(codes.values.count_nonzero())
            canvas = Canvas(grid)
            canvas.add(codes.decode(self.atoms), corners)
            approximations.append(canvas.mean())
        return torch.stack(approximations)


def psnr(image: PictureLike, approximation: PictureLike, signal: bool = False) -> float:
    """The peak signal-to-noise ratio in dB, ``10 log10(peak² / mean squared error)``.

    The peak is the range of 8- and 16-bit integers, or else of the image's values.

    Args:
        image: The original. Its alpha is not compared.
        approximation: An array of the same shape.
        signal: Whether to read 2-D arrays as (length, channels).
    """
    original = Picture(image, signal)
    error = _mean_squared_error(original.values, Picture(approximation, signal).values)
    if error == 0:
        return math.inf

    dtype = original.values.dtype
    peak = original.span
    if dtype.kind != "f" and dtype.itemsize <= 2:
        peak = 256**dtype.itemsize - 1
    return 10 * math.log10(peak**2 / error)


def _mean_squared_error(x: ndarray, y: ndarray) -> float:
    """The mean of ``(x - y)²``, summed over bands of columns so that no whole copy is made."""
    band_width = chunk_rows(len(x))
    band_errors = []
    for start in range(0, x.shape[1], band_width):
        band = slice(start, start + band_width)
        difference = x[:, band].astype(float) - y[:, band]
        band_errors.append(float(np.square(difference).sum()))
    return sum(band_errors) / x.size
