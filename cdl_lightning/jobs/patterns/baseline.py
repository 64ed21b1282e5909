"""The slow baseline: a cubic on each tile of a signal.

A recording's tiles are its pieces. An image's piece is a band of rows, which holds several tiles.
"""

import math
from functools import reduce

import numpy as np
from numpy import ndarray

from cdl_lightning.dictionary.convolution import Shape

_DEGREE = 3
# A tile's side in atom sides, by the number of axes.
_ATOMS_PER_TILE_SIDE = {1: 8, 2: 4}
# A combination of terms is left out if the observed steps show less than this share of its energy.
_MIN_OBSERVED_SHARE = 1e-10


def tile_shape_of(atom_shape: Shape) -> Shape:
    return tuple(_ATOMS_PER_TILE_SIDE[len(atom_shape)] * side for side in atom_shape)


def as_tiles(pieces: ndarray, tile_shape: Shape) -> ndarray:
    """(channels, tiles, steps of a tile), for a shape that divides that of a piece."""
    *tile_height, tile_width = tile_shape
    tiles_per_row = pieces.shape[-1] // tile_width
    grid = pieces.reshape(len(pieces), -1, math.prod(tile_height), tiles_per_row, tile_width)
    return grid.swapaxes(2, 3).reshape(len(pieces), -1, math.prod(tile_shape))


def _as_pieces(tiles: ndarray, tile_shape: Shape, shape: Shape) -> ndarray:
    """The inverse of ``as_tiles``, for pieces of this shape."""
    *tile_height, tile_width = tile_shape
    tiles_per_row = shape[-1] // tile_width
    grid = tiles.reshape(len(tiles), -1, tiles_per_row, math.prod(tile_height), tile_width)
    return grid.swapaxes(2, 3).reshape(shape)


class BaselineFitter:
    """Fits a cubic to the observed steps of each tile, by least squares.

    Each term of the polynomial needs another atom's size of observed steps, but a slope only an
    atom's side. So a tile that is mostly missing gets a lower degree, or no baseline at all.
    """

    def __init__(self, mask: ndarray, atom_shape: Shape) -> None:
        self._tile_shape = tile_shape_of(atom_shape)
        self._basis = _polynomials(self._tile_shape)
        n_terms = self._basis.shape[1]
        mask = as_tiles(mask, self._tile_shape)
        n_observed = mask.sum(2)

        # The complete tiles, which are most, share one matrix.
        self._inverse_grams = np.empty((*n_observed.shape, n_terms, n_terms))
        self._inverse_grams[:] = np.linalg.inv(self._basis.T @ self._basis)
        has_gaps = n_observed < mask.shape[2]
        term_products = self._basis[:, :, None] * self._basis[:, None]
        grams = np.tensordot(mask[has_gaps], term_products, 1)  # (tiles, terms, terms)
        needed_steps = math.prod(atom_shape) * np.arange(n_terms)
        needed_steps[1 : 1 + len(atom_shape)] = max(atom_shape)
        has_term = n_observed[has_gaps, None] > needed_steps
        has_both_terms = has_term[:, :, None] & has_term[:, None]
        self._inverse_grams[has_gaps] = np.linalg.pinv(
            grams * has_both_terms, _MIN_OBSERVED_SHARE, hermitian=True
        )

    def __call__(self, pieces: ndarray) -> ndarray:
        """The baseline at every step of ``pieces``, which must be 0 where they are missing."""
        tiles = as_tiles(pieces, self._tile_shape)
        coefficients = self._inverse_grams @ (tiles @ self._basis)[..., None]
        return _as_pieces(coefficients[..., 0] @ self._basis.T, self._tile_shape, pieces.shape)


def _polynomials(tile_shape: Shape) -> ndarray:
    """(steps, terms): products of a Legendre polynomial along each axis, by rising total degree."""
    factors = [
        np.polynomial.legendre.legvander(np.linspace(-1, 1, side), _DEGREE) for side in tile_shape
    ]
    degrees = np.indices((_DEGREE + 1,) * len(tile_shape)).sum(0).ravel()
    terms = np.argsort(degrees, kind="stable")[: (degrees <= _DEGREE).sum()]
    return np.ascontiguousarray(reduce(np.kron, factors)[:, terms])
