"""OMP from the Gram matrix: one product with the atoms serves all of a signal's steps.

``basis`` row k holds every atom's inner product with the k-th orthonormalised chosen atom. Its
column for the next atom is that atom's row of the Cholesky factor, so no step solves a system.
It is stored strip by strip (four vectors of atoms), so that the loops read consecutive memory.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.products import STRIP_VECTORS
from cdl_lightning.kernels.pursuit import (
    back_substitute,
    dot,
    energy,
    keep_best,
    strongest,
    winner_in_strip,
)
from cdl_lightning.kernels.screening import LENGTH, next_rival
from cdl_lightning.kernels.simd import (
    absolute,
    fma,
    if_greater,
    lanes,
    load,
    multiply,
    prefetch,
    splat,
    store,
    subtract,
)


@kernel
def code_block(
    x: ndarray,
    products: ndarray,
    atoms: ndarray,
    gram: ndarray,
    tolerance: float,
    noise: float,
    slack: float,
    basis: ndarray,
    factor: ndarray,
    indices: ndarray,
    values: ndarray,
) -> None:
    """Code the rows of ``x``, given their ``products`` with the atoms (which are overwritten).

    ``slack`` is 0 if the products are exact, or else their error after screening.
    """
    sparsity, strip = values.shape[1], STRIP_VECTORS * lanes(x)
    for i in range(len(x)):
        left = energy(x, i)
        length = np.sqrt(left)
        if slack:
            unit = x.dtype.type(length / LENGTH**2)
            for j in range(products.shape[1] - lanes(x)):
                products[i, j] *= unit
        atom, size = strongest(products, i)[0], np.intp(0)
        while left > tolerance:
            if slack:
                atom = _verify(x, products, i, atoms, atom, slack * length, basis, values, size)
            if not abs(products[i, atom]) > noise * length:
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
            atom = _advance(products, i, gram, atom, coordinate, basis, factor, size - 1)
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
) -> int:
    """Add a row to ``basis``, take it out of the products and find the next atom, in one pass."""
    v = lanes(gram)
    scale, minus = splat(factor[step, step], gram), splat(-coordinate, gram)
    best = at = zero = splat(0.0, gram)
    backwards = step % 2 == 1  # Each pass starts where the last one ended, which is still in cache.
    for turn in range(len(basis)):
        strip = len(basis) - 1 - turn if backwards else turn
        ahead = (strip - 4 if backwards else strip + 4) * STRIP_VECTORS * v
        j, o = strip * STRIP_VECTORS * v, 0
        # The Gram matrix's row comes from far away: ask for it early, and use it last.
        prefetch(gram, atom, ahead)
        prefetch(gram, atom, ahead + 2 * v)
        a = b = c = d = zero  # Four independent sums hide the latency of a multiply-add.
        for k in range(step):
            w = splat(factor[step, k], gram)
            a, b = fma(w, load(basis, strip, o), a), fma(w, load(basis, strip, o + v), b)
            c, d = (
                fma(w, load(basis, strip, o + 2 * v), c),
                fma(w, load(basis, strip, o + 3 * v), d),
            )
            o += STRIP_VECTORS * v
        top = zero
        for known in (a, b, c, d):
            part = multiply(subtract(load(gram, atom, j), known), scale)
            store(basis, strip, o, part)
            remaining = fma(minus, part, load(products, i, j))
            store(products, i, j, remaining)
            top = if_greater(absolute(remaining), top, absolute(remaining), top)
            o, j = o + v, j + v
        best, at = keep_best(best, at, top, strip * STRIP_VECTORS * v)
    return winner_in_strip(products, i, best, at)[0]


@loop
def _verify(
    x: ndarray,
    products: ndarray,
    i: int,
    atoms: ndarray,
    atom: int,
    error: float,
    basis: ndarray,
    coordinates: ndarray,
    size: int,
) -> int:
    """The truly best atom, given the best by screened products. Those it checks become exact."""
    strip, rival, start, top = STRIP_VECTORS * lanes(x), atom, np.intp(0), -1.0
    while 0 <= rival < len(atoms):
        if rival != atom or top < 0:
            exact = dot(x, i, atoms, rival)
            for k in range(size):
                exact -= coordinates[i, k] * basis[rival // strip, k * strip + rival % strip]
            products[i, rival] = exact
            if abs(exact) > top:
                atom, top = rival, abs(exact)
        rival = next_rival(products, i, start, top, error, products[:0], i)
        start = rival + 1
    return atom
