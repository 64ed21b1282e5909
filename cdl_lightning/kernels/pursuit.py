"""The small loops that the pursuit kernels have in common."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import simd
from cdl_lightning.kernels.jit import loop
from cdl_lightning.kernels.products import STRIP_VECTORS
from cdl_lightning.kernels.simd import (
    Vector,
    add,
    fma,
    if_greater,
    lanes,
    load,
    sizes,
    splat,
    store,
)


class Stopping(NamedTuple):
    """When a row's pursuit ends before it has filled its slots."""

    signed: bool
    """If not, it ends when no atom has a positive match."""
    tolerance: float
    """The squared norm of a residual that is small enough."""
    noise: float
    """The relative size of rounding errors."""


class Slots(NamedTuple):
    """The codes of some rows."""

    indices: ndarray
    values: ndarray

    def between(self, start: int, stop: int) -> "Slots":
        return Slots(self.indices[start:stop], self.values[start:stop])


@loop
def size_of(product: float, signed: bool) -> float:
    """How well an atom matches. Unless codes are ``signed``, its opposite is no match."""
    return abs(product) if signed else product


@loop
def keep_best(best: Vector, at: Vector, score: Vector, column: int) -> tuple[Vector, Vector]:
    """One step of an argmax in which each lane remembers its best score and its column."""
    return simd.maximum(score, best), if_greater(score, best, splat(column, at), at)


@loop
def winner(best: Vector, at: Vector) -> tuple[int, float]:
    """The end of that argmax: the first column with the top score, and the score."""
    top = simd.largest(best)
    columns = if_greater(splat(top, best), best, splat(2.0**30, best), add(at, simd.ramp(best)))
    return int(simd.smallest(columns)), top


@loop
def winner_in_strip(
    products: ndarray, i: int, best: Vector, at: Vector, signed: bool
) -> tuple[int, float]:
    """The same, if only each strip's first column was kept, which is a quarter of the work."""
    column, top = winner(best, at)
    v, found = lanes(products), column
    for later in range(STRIP_VECTORS - 1, -1, -1):
        matches = size_of(products[i, np.uintp(column + later * v)], signed) == top
        found = column + later * v if matches else found
    return found, top


@loop
def strongest(products: ndarray, i: int, signed: bool) -> tuple[int, float]:
    """The column of the largest size in row ``i``, and that size.

    If the size is 0, the column may lie in the padding.
    """
    v = lanes(products)
    best = at = splat(0.0, products)
    for column in range(0, products.shape[1] - v, STRIP_VECTORS * v):
        top = sizes(load(products, i, column), signed)
        for later in range(1, STRIP_VECTORS):
            score = sizes(load(products, i, column + later * v), signed)
            top = simd.maximum(score, top)
        best, at = keep_best(best, at, top, column)
    return winner_in_strip(products, i, best, at, signed)


@loop
def dot(a: ndarray, i: int, b: ndarray, j: int) -> float:
    """It reads the four quarters of each row at once, which hides the wait for memory."""
    v = lanes(a)
    width = a.shape[1]
    quarter = width // (4 * v) * v
    first = second = third = fourth = splat(0, a)
    for f in range(0, quarter, v):
        first = fma(load(a, i, f), load(b, j, f), first)
        second = fma(load(a, i, f + quarter), load(b, j, f + quarter), second)
        third = fma(load(a, i, f + 2 * quarter), load(b, j, f + 2 * quarter), third)
        fourth = fma(load(a, i, f + 3 * quarter), load(b, j, f + 3 * quarter), fourth)
    f = 4 * quarter
    while f + v <= width:
        first = fma(load(a, i, f), load(b, j, f), first)
        f += v
    if f < width:
        second = fma(simd.load_rest(a, i, f), simd.load_rest(b, j, f), second)
    return simd.summed(add(add(first, second), add(third, fourth)))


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


@loop
def orthonormalise(basis: ndarray, first: int, step: int, noise: float, factor: ndarray) -> bool:
    """Modified Gram-Schmidt on the newest row; False if the earlier rows already span it."""
    new = first + step
    before = dot(basis, new, basis, new)
    for k in range(step):
        factor[new, k] = project_out(basis, new, basis, first + k)
    pivot = dot(basis, new, basis, new)
    if pivot <= noise * before:
        return False
    factor[new, step] = 1 / np.sqrt(pivot)
    scale = factor[new, step]
    for f in range(basis.shape[1]):
        basis[new, f] *= scale
    return True


@loop
def project_out(vectors: ndarray, i: int, basis: ndarray, k: int) -> float:
    coordinate = dot(vectors, i, basis, k)
    for f in range(vectors.shape[1]):
        vectors[i, f] -= coordinate * basis[k, f]
    return coordinate


@loop
def columns_at_least(scores: ndarray, i: int, bar: float, n_atoms: int, out: ndarray) -> int:
    """Lists in ``out`` the atoms whose score in row ``i`` reaches ``bar``, and counts them."""
    v = lanes(scores)
    bars = splat(bar, scores)
    count = 0
    for column in range(0, n_atoms, STRIP_VECTORS * v):
        bits = 0
        for place in range(STRIP_VECTORS):
            bits |= simd.lanes_at_least(load(scores, i, column + place * v), bars) << place * v
        while bits:
            out[count] = column + simd.lowest_bit(bits)
            count += out[count] < n_atoms
            bits &= bits - 1
    return count


@loop
def copy_atom(
    atoms: ndarray, j: int, scale: float, visible: ndarray, i: int, out: ndarray, k: int
) -> None:
    """``out[k]`` becomes ``scale * atoms[j]`` where row ``i`` is visible, and zero elsewhere.

    Without a mask, ``visible`` has no rows.
    """
    if len(visible):
        for f in range(atoms.shape[1]):
            out[k, f] = scale * atoms[j, f] * visible[i, f]
    else:
        for f in range(atoms.shape[1]):
            out[k, f] = scale * atoms[j, f]


@loop
def copy_row(source: ndarray, i: int, out: ndarray, k: int) -> None:
    for f in range(source.shape[1]):
        out[k, f] = source[i, f]


@loop
def subtract_rows(out: ndarray, i: int, rows: ndarray, chosen: ndarray, values: ndarray) -> None:
    """``out[i] -= values @ rows[chosen]``."""
    for k in range(len(chosen)):
        value = out.dtype.type(values[k])
        row = np.uintp(chosen[k])
        for f in range(rows.shape[1]):
            out[i, f] -= value * rows[row, f]


@loop
def bound_scores(
    scores: ndarray,
    position: int,
    slack: float,
    weights: ndarray,
    i: int,
    signed: bool,
    tops: ndarray,
) -> None:
    """Turns a row of products, which are off by up to ``slack``, into upper bounds on the scores.

    A score is a product's size, times its weight in row ``i`` if there are weights. The atoms are
    dealt into the columns of ``tops``, which get their highest lower bounds.
    """
    if len(weights):  # Two loops, since the compiler would keep this test inside one.
        _bound_scores(scores, position, slack, weights, i, signed, tops, True)
    else:
        _bound_scores(scores, position, slack, weights, i, signed, tops, False)


@loop
def _bound_scores(
    scores: ndarray,
    position: int,
    slack: float,
    weights: ndarray,
    i: int,
    signed: bool,
    tops: ndarray,
    is_weighted: bool,
) -> None:
    v = lanes(scores)
    doubt = splat(slack, scores)
    for group in range(0, tops.shape[1], v):
        top = splat(0, tops)
        column = group
        while column < scores.shape[1] - v:
            size = sizes(load(scores, position, column), signed)
            weight = load(weights, i, column) if is_weighted else splat(1, scores)
            store(scores, position, column, simd.multiply(add(size, doubt), weight))
            top = simd.maximum(simd.multiply(simd.subtract(size, doubt), weight), top)
            column += tops.shape[1]
        store(tops, 0, group, top)
