"""OMP from the Gram matrix: after one product, a signal's features are never read again.

``basis`` row k holds every atom's inner product with the k-th orthonormalised chosen atom. Its
column for the next atom is that atom's row of the Cholesky factor, so no step solves a system.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.products import STRIP_VECTORS
from cdl_lightning.kernels.pursuit import back_substitute, energy, keep_best, strongest, winner
from cdl_lightning.kernels.simd import Vector, absolute, fma, lanes, load, multiply, splat, store


@kernel
def code_block(
    x: ndarray,
    products: ndarray,
    gram: ndarray,
    tolerance: float,
    noise: float,
    basis: ndarray,
    factor: ndarray,
    indices: ndarray,
    values: ndarray,
) -> None:
    """Code the rows of ``x``, given their ``products`` with the atoms (which are overwritten)."""
    sparsity, strip = values.shape[1], STRIP_VECTORS * lanes(x)
    for i in range(len(x)):
        left = energy(x, i)
        floor = noise * np.sqrt(left)
        atom, score = strongest(products, i)
        size = 0
        while score > floor and left > tolerance:
            pivot = gram[atom, atom]
            for k in range(size):
                factor[size, k] = basis[atom // strip, k * strip + atom % strip]
                pivot -= factor[size, k] ** 2
            if pivot <= noise:  # The atom lies in the span of those already chosen.
                break
            factor[size, size] = 1 / np.sqrt(pivot)
            coordinate = products[i, atom] * factor[size, size]
            indices[i, size], values[i, size] = atom, coordinate
            left -= np.float64(coordinate) ** 2
            size += 1
            if size == sparsity or left <= tolerance:
                break
            atom, score = _advance(products, i, gram, atom, coordinate, basis, factor, size - 1)
        back_substitute(factor, 0, size, values, i)


@loop
def _advance(
    products: ndarray,
    i: int,
    gram: ndarray,
    atom: int,
    coordinate: float,
    basis: ndarray,
    factor: ndarray,
    step: int,
) -> tuple[int, float]:
    """Add a row to ``basis``, take it out of the products and find the next atom, in one pass.

    ``basis`` is stored strip by strip, so the inner loop reads consecutive memory, and its four
    independent sums hide the latency of a multiply-add.
    """
    v = lanes(gram)
    scale, minus = splat(factor[step, step], gram), splat(-coordinate, gram)
    best = at = splat(0.0, gram)
    for strip in range(len(basis)):
        j = strip * STRIP_VECTORS * v
        a, b = load(gram, atom, j), load(gram, atom, j + v)
        c, d = load(gram, atom, j + 2 * v), load(gram, atom, j + 3 * v)
        for k in range(step):
            w, o = splat(-factor[step, k], gram), k * STRIP_VECTORS * v
            a, b = fma(w, load(basis, strip, o), a), fma(w, load(basis, strip, o + v), b)
            c = fma(w, load(basis, strip, o + 2 * v), c)
            d = fma(w, load(basis, strip, o + 3 * v), d)
        o = step * STRIP_VECTORS * v
        for row in (a, b, c, d):
            row = multiply(row, scale)
            store(basis, strip, o, row)
            best, at = keep_best(best, at, _deflate(products, i, j, minus, row), j)
            o, j = o + v, j + v
    return winner(best, at)


@loop
def _deflate(products: ndarray, i: int, column: int, minus: Vector, row: Vector) -> Vector:
    remaining = fma(minus, row, load(products, i, column))
    store(products, i, column, remaining)
    return absolute(remaining)
