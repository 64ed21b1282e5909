"""The least-squares values of a support that grows, from inner products alone.

Row k of ``inverse`` holds the weights that make the k-th orthonormalised atom out of the chosen
ones: it is the inverse of their Cholesky factor. So a new atom takes two small matrix-vector
products, and no substitution, whose steps would wait for each other. All of it is in float64.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import simd
from cdl_lightning.kernels.jit import loop
from cdl_lightning.kernels.products import STRIP_VECTORS, fma_four, four_zeros, load_strip
from cdl_lightning.kernels.simd import lanes, splat, store


class Fit(NamedTuple):
    """One row's support. Vectors are matrices of one row, padded to whole strips."""

    atoms: ndarray
    products: ndarray
    """Of the row with each chosen atom."""
    gram: ndarray
    """Row k has the products of the k-th atom with the earlier ones, and with itself."""
    inverse: ndarray
    transposed: ndarray
    coordinates: ndarray
    """Of the row in the orthonormalised atoms."""
    overlaps: ndarray
    """Of the newest atom with the orthonormalised ones before it."""
    values: ndarray

    @classmethod
    def of(cls, sparsity: int) -> "Fit":
        width = sparsity + -sparsity % (STRIP_VECTORS * simd.BYTES // 8)
        return cls(
            atoms=np.zeros(sparsity, np.intp),
            products=np.zeros(sparsity),
            gram=np.zeros((sparsity, sparsity)),
            inverse=np.zeros((sparsity, width)),
            transposed=np.zeros((sparsity, width)),
            coordinates=np.zeros((1, width)),
            overlaps=np.zeros((1, width)),
            values=np.zeros((1, width)),
        )


@loop
def extend(fit: Fit, size: int, noise: float) -> bool:
    """Takes in the atom at position ``size``, whose ``products`` and ``gram`` are filled in.

    Returns False, and leaves the values alone, if the earlier atoms already span it.
    """
    _combine(fit.gram, size, fit.transposed, size, fit.overlaps, 0)
    pivot = fit.gram[size, size]
    product = fit.products[size]
    for k in range(size):
        pivot -= fit.overlaps[0, k] ** 2
        product -= fit.overlaps[0, k] * fit.coordinates[0, k]
    if pivot <= noise * fit.gram[size, size]:
        return False
    scale = 1 / np.sqrt(pivot)
    coordinate = product * scale
    fit.coordinates[0, size] = coordinate
    _combine(fit.overlaps, 0, fit.inverse, size, fit.inverse, size)
    fit.inverse[size, size] = -1
    fit.values[0, size] = 0
    for k in range(size + 1):
        weight = -scale * fit.inverse[size, k]
        fit.inverse[size, k] = weight
        fit.transposed[k, size] = weight
        fit.values[0, k] += coordinate * weight
    return True


@loop
def truncate(fit: Fit, size: int) -> None:
    """The values become those of the first ``size`` atoms alone."""
    _combine(fit.coordinates, 0, fit.inverse, size, fit.values, 0)


@loop
def _combine(weights: ndarray, i: int, matrix: ndarray, size: int, out: ndarray, k: int) -> None:
    """``out[k, :size] = weights[i, :size] @ matrix[:size, :size]``, in whole strips."""
    v = lanes(matrix)
    for column in range(0, size, STRIP_VECTORS * v):
        totals = four_zeros(matrix)
        for row in range(size):
            totals = fma_four(
                splat(weights[i, row], matrix), load_strip(matrix, row, column), totals
            )
        for place in range(STRIP_VECTORS):
            store(out, k, column + place * v, totals[place])
