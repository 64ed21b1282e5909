"""The small loops that the pursuit kernels have in common."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import loop
from cdl_lightning.kernels.products import STRIP_VECTORS
from cdl_lightning.kernels.simd import (
    Vector,
    absolute,
    add,
    if_greater,
    lanes,
    largest,
    load,
    ramp,
    smallest,
    splat,
)


@loop
def keep_best(best: Vector, at: Vector, score: Vector, column: int) -> tuple[Vector, Vector]:
    """One step of an argmax in which each lane remembers its best score and its column."""
    return if_greater(score, best, score, best), if_greater(score, best, splat(column, at), at)


@loop
def winner(best: Vector, at: Vector) -> tuple[int, float]:
    """The end of that argmax: the first column with the top score, and the score."""
    top = largest(best)
    columns = if_greater(splat(top, best), best, splat(2.0**30, best), add(at, ramp(best)))
    return int(smallest(columns)), top


@loop
def winner_in_strip(products: ndarray, i: int, best: Vector, at: Vector) -> tuple[int, float]:
    """The same, if only each strip's first column was kept, which is a quarter of the work."""
    column, top = winner(best, at)
    v, found = lanes(products), column
    for later in range(STRIP_VECTORS - 1, -1, -1):
        found = (
            column + later * v if abs(products[i, np.uintp(column + later * v)]) == top else found
        )
    return found, top


@loop
def strongest(products: ndarray, i: int) -> tuple[int, float]:
    """The column of the largest magnitude in row ``i``, and that magnitude."""
    v = lanes(products)
    best = at = splat(0.0, products)
    for column in range(0, products.shape[1] - v, STRIP_VECTORS * v):
        top = absolute(load(products, i, column))
        for later in range(1, STRIP_VECTORS):
            score = absolute(load(products, i, column + later * v))
            top = if_greater(score, top, score, top)
        best, at = keep_best(best, at, top, column)
    return winner_in_strip(products, i, best, at)


@loop
def dot(a: ndarray, i: int, b: ndarray, j: int) -> float:
    total = a.dtype.type(0)
    for f in range(a.shape[1]):
        total += a[i, f] * b[j, f]
    return total


@loop
def energy(x: ndarray, i: int) -> float:
    """A row's squared norm; summed in float64 if the squares of float32 are out of range."""
    quick = np.float64(dot(x, i, x, i))
    if 1e-25 < quick < 1e30:
        return quick
    total = 0.0
    for f in range(x.shape[1]):
        total += np.float64(x[i, f]) ** 2
    return total


@loop
def back_substitute(factor: ndarray, first: int, size: int, values: ndarray, row: int) -> None:
    """Turn coordinates in the orthonormalised support into coefficients of its atoms.

    Rows ``first`` on of ``factor`` hold the support's Cholesky factor, its diagonal inverted.
    """
    for k in range(size - 1, -1, -1):
        value = values[row, k] * factor[first + k, k]
        values[row, k] = value
        for j in range(k):
            values[row, j] -= value * factor[first + k, j]
