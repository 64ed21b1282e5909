"""Linear algebra on single rows of matrices, for use inside kernels."""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import loop
from cdl_lightning.kernels.simd import add, fma, lanes, load, load_tail, splat, summed

# Between these bounds, a sum of squares in float32 has neither underflowed nor overflowed.
_MIN_SAFE_ENERGY = 1e-25
_MAX_SAFE_ENERGY = 1e30


@loop
def dot(a: ndarray, i: int, b: ndarray, j: int) -> float:
    """``a[i] @ b[j]``. Reading the four quarters of a row at once hides the wait for memory."""
    n_lanes = lanes(a)
    width = a.shape[1]
    quarter = width // (4 * n_lanes) * n_lanes
    first = second = third = fourth = splat(0, a)
    for f in range(0, quarter, n_lanes):
        first = fma(load(a, i, f), load(b, j, f), first)
        second = fma(load(a, i, f + quarter), load(b, j, f + quarter), second)
        third = fma(load(a, i, f + 2 * quarter), load(b, j, f + 2 * quarter), third)
        fourth = fma(load(a, i, f + 3 * quarter), load(b, j, f + 3 * quarter), fourth)

    # Up to three whole vectors remain, and a part of one.
    f = 4 * quarter
    while f + n_lanes <= width:
        first = fma(load(a, i, f), load(b, j, f), first)
        f += n_lanes
    if f < width:
        second = fma(load_tail(a, i, f), load_tail(b, j, f), second)
    return summed(add(add(first, second), add(third, fourth)))


@loop
def energy(x: ndarray, i: int) -> float:
    """The squared norm of ``x[i]``. It is summed again in float64 if it is tiny or huge."""
    quick_sum = np.float64(dot(x, i, x, i))
    if _MIN_SAFE_ENERGY < quick_sum < _MAX_SAFE_ENERGY:
        return quick_sum

    total = 0.0
    for f in range(x.shape[1]):
        total += np.float64(x[i, f]) ** 2
    return total


@loop
def inverse_length(x: ndarray, i: int) -> float:
    """``1 / |x[i]|``, or zero for a row that is zero or not finite."""
    squared_length = energy(x, i)
    if 0 < squared_length < np.inf:
        return 1 / np.sqrt(squared_length)
    return 0.0


@loop
def copy_row(source: ndarray, i: int, out: ndarray, k: int) -> None:
    """``out[k] = source[i]``."""
    for f in range(source.shape[1]):
        out[k, f] = source[i, f]


@loop
def copy_masked(
    source: ndarray, j: int, scale: float, mask: ndarray, i: int, out: ndarray, k: int
) -> None:
    """``out[k] = scale * source[j] * mask[i]``. A mask with no rows hides nothing."""
    if len(mask):
        for f in range(source.shape[1]):
            out[k, f] = scale * source[j, f] * mask[i, f]
    else:
        for f in range(source.shape[1]):
            out[k, f] = scale * source[j, f]


@loop
def subtract_rows(out: ndarray, i: int, matrix: ndarray, indices: ndarray, values: ndarray) -> None:
    """``out[i] -= values @ matrix[indices]``."""
    for k in range(len(indices)):
        value = out.dtype.type(values[k])
        row = np.uintp(indices[k])
        for f in range(matrix.shape[1]):
            out[i, f] -= value * matrix[row, f]


@loop
def project_out(vectors: ndarray, i: int, basis: ndarray, k: int) -> float:
    """Project the unit row ``basis[k]`` out of ``vectors[i]``, and return their product."""
    coordinate = dot(vectors, i, basis, k)
    for f in range(vectors.shape[1]):
        vectors[i, f] -= coordinate * basis[k, f]
    return coordinate
