"""OMP from the Gram matrix: one product with the atoms serves all of a signal's steps.

``basis`` row k holds every atom's inner product with the k-th orthonormalised chosen atom. Its
column for the next atom is that atom's row of the Cholesky factor, so no step solves a system.
It is stored strip by strip (four vectors of atoms), so that the loops read consecutive memory.

A long pass waits for that memory, so it also forms the sums of the runner-up. If that atom is the
next to be chosen, as it often is, its own pass reads only one row.
"""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import pursuit, simd
from cdl_lightning.kernels.jit import Arrays, kernel, loop
from cdl_lightning.kernels.products import (
    STRIP_VECTORS,
    correlate,
    fma_four,
    four_zeros,
    load_strip,
)
from cdl_lightning.kernels.pursuit import Stopping, size_of, winner_in_strip
from cdl_lightning.kernels.simd import fma, if_greater, lanes, load, sizes, splat, store

# Strips times steps.
_PREPARING_FROM = 128


@kernel
def code_block(
    x: ndarray,
    rows: ndarray,
    panels: ndarray,
    products: ndarray,
    gram: ndarray,
    rules: Stopping,
    state: Arrays,
) -> None:
    """Codes the ``rows`` of ``x``, which are all. ``products`` is room for those with the atoms."""
    correlate(x, rows, panels, np.intp(0), products)
    (signed, tolerance, noise), (basis, factor, indices, values) = rules, state
    sparsity, strip = values.shape[1], STRIP_VECTORS * lanes(x)
    for i in range(len(x)):
        left = pursuit.energy(x, i)
        length = np.sqrt(left)
        atom, size = pursuit.strongest(products, i, signed)[0], np.intp(0)
        second = prepared = np.intp(-1)
        while tolerance < left < np.inf:
            if not size_of(products[i, atom], signed) > noise * length:
                break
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
            ready, step = atom == prepared, size - 1
            prepared = np.intp(-1) if ready else second
            atom, second = _advance(
                products, i, gram, atom, coordinate, basis, factor, step, signed, ready, prepared
            )
        pursuit.back_substitute(factor, np.intp(0), size, values, i)
        if not length < np.inf:
            values[i, 0] = np.nan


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
    signed: bool,
    ready: bool,
    prepared: int,
) -> tuple[int, int]:
    """Add a row to ``basis``, take it out of the products, and find the next atom and a runner-up.

    The sums of the ``prepared`` atom, or those that are ``ready``, lie where the next row will.
    """
    v, width = lanes(gram), STRIP_VECTORS * lanes(gram)
    for k in range(step if prepared >= 0 else 0):
        factor[len(factor) - 1, k] = basis[prepared // width, k * width + prepared % width]
    scale, minus = splat(factor[step, step], gram), splat(-coordinate, gram)
    best = at = zero = splat(0.0, gram)
    backwards = step % 2 == 1  # Each pass starts where the last one ended, which is still in cache.
    for turn in range(len(basis)):
        strip = len(basis) - 1 - turn if backwards else turn
        j, o = strip * width, step * width
        # The Gram matrix's row comes from far away: ask for it early, and use it last.
        for line in range(0, width, 64 * v // simd.BYTES):
            simd.prefetch(gram, atom, j + (-8 if backwards else 8) * width + line)
        sums = others = four_zeros(gram)
        if prepared >= 0:
            for k in range(step):
                row = load_strip(basis, strip, k * width)
                sums = fma_four(splat(factor[step, k], gram), row, sums)
                others = fma_four(splat(factor[len(factor) - 1, k], gram), row, others)
            for place in range(STRIP_VECTORS):
                store(basis, strip, o + width + place * v, others[place])
        else:
            sums = load_strip(basis, strip, o) if ready else sums
            for k in range(step - 1 if ready else 0, step):
                row = load_strip(basis, strip, k * width)
                sums = fma_four(splat(factor[step, k], gram), row, sums)
        top = zero
        for known in sums:
            part = simd.multiply(simd.subtract(load(gram, atom, j), known), scale)
            store(basis, strip, o, part)
            remaining = fma(minus, part, load(products, i, j))
            store(products, i, j, remaining)
            top = simd.maximum(sizes(remaining, signed), top)
            o, j = o + v, j + v
        best, at = pursuit.keep_best(best, at, top, strip * width)
    atom, highest = winner_in_strip(products, i, best, at, signed)
    if step * len(basis) < _PREPARING_FROM:
        return atom, -1
    lesser = if_greater(splat(highest, gram), best, best, zero)
    return atom, winner_in_strip(products, i, lesser, at, signed)[0]
