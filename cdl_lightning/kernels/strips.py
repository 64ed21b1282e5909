"""A strip is four consecutive vectors, the unit in which loops pass over all atoms.

Four independent sums hide the latency of a multiply-add. Rows with an entry for each atom are
padded with zeros to whole strips.
"""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import loop
from cdl_lightning.kernels.simd import BYTES, Vector, fma, lanes, load, splat

FourVectors = tuple[Vector, Vector, Vector, Vector]

STRIP_VECTORS = 4
STRIP_BYTES = STRIP_VECTORS * BYTES


def padded_width(n_atoms: int, dtype: np.dtype) -> int:
    """The length of a row with an entry for each atom: whole strips, and one spare vector.

    The spare vector keeps consecutive rows in different cache sets.
    """
    padding = -n_atoms % (STRIP_BYTES // dtype.itemsize)
    return n_atoms + padding + BYTES // dtype.itemsize


@loop
def four_zeros(like: ndarray) -> FourVectors:
    zero = splat(0, like)
    return zero, zero, zero, zero


@loop
def load_strip(array: ndarray, row: int, column: int) -> FourVectors:
    """The four vectors from ``array[row, column]`` on."""
    n_lanes = lanes(array)
    return (
        load(array, row, column),
        load(array, row, column + n_lanes),
        load(array, row, column + 2 * n_lanes),
        load(array, row, column + 3 * n_lanes),
    )


@loop
def fma_four(weight: Vector, vectors: FourVectors, sums: FourVectors) -> FourVectors:
    """``weight * vectors + sums``."""
    return (
        fma(weight, vectors[0], sums[0]),
        fma(weight, vectors[1], sums[1]),
        fma(weight, vectors[2], sums[2]),
        fma(weight, vectors[3], sums[3]),
    )


@loop
def combine_strips(weights: ndarray, array: ndarray, rows: ndarray, column: int) -> FourVectors:
    """The strip of ``weights @ array[rows]`` from ``column`` on. Any further rows are not read."""
    sums = four_zeros(array)
    for k in range(len(weights)):
        sums = fma_four(splat(weights[k], array), load_strip(array, rows[k], column), sums)
    return sums
