"""The least-squares values of a support that grows, from inner products alone.

Let L be the Cholesky factor of the support's Gram matrix. The row's coordinates in the
orthonormalised atoms are ``c = inv(L) @ products``, and its values are ``z = c @ inv(L)``. Keeping
``inv(L)`` in place of L lets a new atom take two small matrix-vector products, and no substitution,
whose steps would wait for each other. All of it is in float64.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import loop
from cdl_lightning.kernels.simd import lanes, splat, store
from cdl_lightning.kernels.strips import (
    STRIP_BYTES,
    STRIP_VECTORS,
    fma_four,
    four_zeros,
    load_strip,
)

_STRIP_WIDTH = STRIP_BYTES // np.dtype(np.float64).itemsize


class Fit(NamedTuple):
    """One row's support and values. Vectors are matrices of one row, padded to whole strips."""

    support: ndarray
    """The indices of the chosen atoms."""
    products: ndarray
    """The row's product with each chosen atom."""
    gram: ndarray
    """The lower triangle of the support's Gram matrix."""
    inverse: ndarray
    """``inv(L)``. Row k has the weights that make the k-th orthonormalised atom of the support."""
    inverse_transposed: ndarray
    coordinates: ndarray
    overlaps: ndarray
    """The newest atom's products with the orthonormalised atoms before it."""
    values: ndarray

    @classmethod
    def of(cls, sparsity: int) -> "Fit":
        width = sparsity + -sparsity % _STRIP_WIDTH
        return cls(
            support=np.zeros(sparsity, np.intp),
            products=np.zeros(sparsity),
            gram=np.zeros((sparsity, sparsity)),
            inverse=np.zeros((sparsity, width)),
            inverse_transposed=np.zeros((sparsity, width)),
            coordinates=np.zeros((1, width)),
            overlaps=np.zeros((1, width)),
            values=np.zeros((1, width)),
        )


@loop
def extend(fit: Fit, size: int, noise: float) -> bool:
    """Refit with the atom at position ``size``, whose ``products`` and ``gram`` are filled in.

    Returns False, and leaves the values alone, if the earlier atoms span it to within ``noise``.
    """
    # The part of the atom outside their span has the squared length ``pivot``.
    _row_times_matrix(fit.gram, size, fit.inverse_transposed, size, fit.overlaps, 0)
    pivot = fit.gram[size, size]
    residual_product = fit.products[size]
    for k in range(size):
        pivot -= fit.overlaps[0, k] ** 2
        residual_product -= fit.overlaps[0, k] * fit.coordinates[0, k]
    if pivot <= noise * fit.gram[size, size]:
        return False

    scale = 1 / np.sqrt(pivot)
    coordinate = residual_product * scale
    fit.coordinates[0, size] = coordinate

    # The new row of inv(L) is -scale * [overlaps @ inv(L), -1].
    _row_times_matrix(fit.overlaps, 0, fit.inverse, size, fit.inverse, size)
    fit.inverse[size, size] = -1
    fit.values[0, size] = 0
    for k in range(size + 1):
        weight = -scale * fit.inverse[size, k]
        fit.inverse[size, k] = weight
        fit.inverse_transposed[k, size] = weight
        fit.values[0, k] += coordinate * weight
    return True


@loop
def truncate(fit: Fit, size: int) -> None:
    """Refit with the first ``size`` atoms alone."""
    _row_times_matrix(fit.coordinates, 0, fit.inverse, size, fit.values, 0)


@loop
def _row_times_matrix(
    weights: ndarray, i: int, matrix: ndarray, size: int, out: ndarray, k: int
) -> None:
    """``out[k, :size] = weights[i, :size] @ matrix[:size, :size]``, in whole strips."""
    n_lanes = lanes(matrix)
    for column in range(0, size, STRIP_VECTORS * n_lanes):
        sums = four_zeros(matrix)
        for row in range(size):
            sums = fma_four(splat(weights[i, row], matrix), load_strip(matrix, row, column), sums)
        for vector in range(STRIP_VECTORS):
            store(out, k, column + vector * n_lanes, sums[vector])
