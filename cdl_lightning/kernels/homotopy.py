"""The lasso's path: as alpha falls, the code moves in straight lines between changes of support.

On the support every correlation with the residual is +-level. Each turn finds the direction
that keeps them so, and walks until an atom joins, a coefficient reaches zero, or alpha is met.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes, in_chunks
from cdl_lightning.kernels import products, simd, threads
from cdl_lightning.kernels.jit import Arrays, kernel, loop
from cdl_lightning.kernels.omp_cpu import MAX_GRAM_BYTES
from cdl_lightning.kernels.omp_torch import rounding_noise
from cdl_lightning.kernels.pursuit import dot, keep_best, strongest, winner
from cdl_lightning.kernels.simd import fma, if_greater, lanes, load, splat, store

# Rows of the array with a value for each atom, and of the one with a value for each slot.
_CORRELATION, _SLOPE, _FREE = range(3)
_SIGN, _HALF, _DIRECTION, _VALUE = range(4)


def lasso(
    signals: Tensor,
    dictionary: Tensor,
    mask: Tensor | None,
    alpha: float,
    non_negative: bool,
    max_iter: int,
) -> tuple[Codes, int]:
    """The codes, and the number of rows that did not converge."""
    atoms, (n_atoms, n_features) = dictionary.numpy(), dictionary.shape
    width, dtype, panels = min(n_atoms, n_features), atoms.dtype, products.pack(atoms)
    # A path takes some tens of atoms, so a few rows need fewer products than a Gram matrix has.
    fits = mask is None and n_atoms**2 * dtype.itemsize <= MAX_GRAM_BYTES
    gram = products.gram(atoms, panels) if fits and 200 * len(signals) > n_atoms else None
    rules = gram is not None, alpha, bool(non_negative), max_iter, rounding_noise(dictionary)
    failures: list[int] = []

    def code(rows: Tensor, seen: Tensor | None) -> Codes:
        x = rows.numpy()
        visible = x[:0] if seen is None else seen.to(rows).contiguous().numpy()
        indices, values = np.zeros((len(x), width), np.int64), np.zeros((len(x), width), dtype)
        grain = max(1, min(products.BLOCK_ROWS, len(x) // (4 * threads.count())))

        def work(spans: threads.Spans) -> None:
            block = products.scratch(grain, n_atoms, dtype)
            wide = products.scratch(3, n_atoms, dtype)
            table = products.scratch(width, n_atoms, dtype) if gram is None else gram
            places, masked = np.empty(width, np.int64), np.empty((1, n_features), dtype)
            room = wide, np.empty((4, width)), np.empty((width, width)), places, masked
            for start, stop in spans:
                products.correlate(x, np.arange(start, stop), panels, 0, block)
                given = table, atoms, visible[start:stop]
                codes = indices[start:stop], values[start:stop]
                failures.append(code_block(block, given, rules, room, codes))

        threads.share(work, len(x), grain, cost=len(x) * (atoms.size + 200 * n_atoms))
        return Codes(torch.from_numpy(indices), torch.from_numpy(values), n_atoms)

    return in_chunks(code, signals, mask, width), sum(failures)


@kernel
def code_block(products: ndarray, given: Arrays, rules: tuple, room: Arrays, out: Arrays) -> int:
    """Code each row of ``products``; return how many did not reach the optimum.

    Row ``places[k]`` of ``table`` holds the k-th active atom's products with all atoms. It is the
    Gram matrix, or without one (``has_gram`` False) scratch that is filled as atoms join.
    """
    (table, atoms, visible), (has_gram, alpha, non_negative, max_iter, noise) = given, rules
    (wide, slim, factor, places, masked), (indices, values) = room, out
    failed = 0
    for i in range(len(values)):
        support, size = indices[i], np.intp(0)  # With a literal, numba compiles each part twice.
        top = strongest(products, i, np.bool_(True))[1]
        for j in range(wide.shape[1]):
            wide[_CORRELATION, j], wide[_SLOPE, j] = products[i, j], 0
            wide[_FREE, j] = j < len(atoms)
        for k in range(0 if has_gram else len(places)):
            places[k] = k
        level, walked, done = np.float64(top), 0.0, top <= alpha
        for _ in range(0 if done else max_iter + 1):
            _direction(size, factor, slim)
            _combine(table, places, slim[_DIRECTION, :size], wide, walked)
            joiner, to_join = _next_to_join(wide, level, noise, top, non_negative)
            leaver, to_leave = _next_to_leave(slim, size)
            walked = min(to_join if size < len(places) else np.inf, to_leave)
            done = walked >= level - alpha - 100 * noise * top * (alpha == 0)
            walked = level - alpha if done else walked
            level -= walked
            for k in range(size):
                slim[_VALUE, k] += walked * slim[_DIRECTION, k]
            if done:
                break
            if walked == to_leave:
                size = _leave(leaver, support, places, size, factor, slim)
                for j in range(len(atoms)):  # Atoms that the old support spanned may join again.
                    wide[_FREE, j] = 1
                for k in range(size):
                    wide[_FREE, support[k]] = 0
                continue
            if has_gram:
                places[size] = joiner
            else:
                _masked_products(atoms, joiner, visible, i, masked, table, places[size])
            sign = 1.0 if wide[_CORRELATION, joiner] > walked * wide[_SLOPE, joiner] else -1.0
            wide[_FREE, joiner] = 0
            size = _join(joiner, sign, table, support, size, room, noise)
        limit = alpha * 1.001 + 1000 * noise * top * (1 if alpha == 0 else 0.01)
        _combine(table, places, slim[_VALUE, :size], wide, 0.0)
        failed += not done or not _optimal(products, i, wide, limit, non_negative)
        least = 1000 * noise * top if alpha == 0 else 0
        for k in range(len(support)):
            kept = k < size and slim[_VALUE, k] * slim[_SIGN, k] > least
            support[k], values[i, k] = (support[k], slim[_VALUE, k]) if kept else (0, 0.0)
    return failed


@loop
def _combine(table: ndarray, places: ndarray, parts: ndarray, wide: ndarray, walked: float) -> None:
    """Move the correlations by the last walk, then set the slopes to a sum of the active rows."""
    v, back = lanes(wide), splat(-walked, wide)
    for j in range(0, wide.shape[1] - v, 4 * v):
        a = b = c = d = splat(0.0, wide)
        for k in range(len(parts)):
            w, p = splat(parts[k], wide), places[k]
            a, b = fma(w, load(table, p, j), a), fma(w, load(table, p, j + v), b)
            c, d = fma(w, load(table, p, j + 2 * v), c), fma(w, load(table, p, j + 3 * v), d)
        column = j
        for slope in (a, b, c, d):
            moved = fma(back, load(wide, _SLOPE, column), load(wide, _CORRELATION, column))
            store(wide, _CORRELATION, column, moved)
            store(wide, _SLOPE, column, slope)
            column += v


@loop
def _direction(size: int, factor: ndarray, slim: ndarray) -> None:
    """Solve ``G u = signs`` on the support. The forward half is kept up as atoms come and go."""
    for k in range(size):
        slim[_DIRECTION, k] = slim[_HALF, k]
    for k in range(size - 1, -1, -1):
        u = slim[_DIRECTION, k] / factor[k, k]
        slim[_DIRECTION, k] = u
        for j in range(k):
            slim[_DIRECTION, j] -= u * factor[k, j]


@loop
def _next_to_join(
    wide: ndarray, level: float, noise: float, top: float, non_negative: bool
) -> tuple[int, float]:
    """The free atom whose correlation first meets the falling level, and how far away that is."""
    one, zero, high = splat(1.0, wide), splat(0.0, wide), splat(level, wide)
    # An atom that closes in only by rounding error is tied with the support, and stays out.
    slow, tiny = splat(10 * noise, wide), splat(noise * top * 1e-3, wide)
    both = splat(not non_negative, wide)
    best = at = zero
    for j in range(0, wide.shape[1] - lanes(wide), lanes(wide)):
        c, slope, free = load(wide, _CORRELATION, j), load(wide, _SLOPE, j), load(wide, _FREE, j)
        above = (simd.subtract(one, slope), simd.subtract(high, c), free)
        below = (simd.add(one, slope), simd.add(high, c), simd.multiply(free, both))
        for speed, gap, allowed in (above, below):
            speed = if_greater(speed, slow, simd.multiply(speed, allowed), zero)
            best, at = keep_best(best, at, simd.divide(speed, if_greater(gap, tiny, gap, tiny)), j)
    atom, rate = winner(best, at)
    return atom, 1 / np.float64(rate) if rate > 0 else np.inf


@loop
def _next_to_leave(slim: ndarray, size: int) -> tuple[int, float]:
    slot, distance = 0, np.inf
    for k in range(size):
        if slim[_DIRECTION, k] * slim[_SIGN, k] < 0:
            to_zero = max(-slim[_VALUE, k] / slim[_DIRECTION, k], 0.0)
            if to_zero < distance:
                slot, distance = k, to_zero
    return slot, distance


@loop
def _join(
    atom: int, sign: float, table: ndarray, support: ndarray, size: int, room: Arrays, noise: float
) -> int:
    """Add a row to the Cholesky factor, unless the support already spans the atom."""
    _, slim, factor, places, _ = room
    square = np.float64(table[places[size], atom])
    pivot, half = square, sign
    for k in range(size):
        entry = np.float64(table[places[size], support[k]])
        for j in range(k):
            entry -= factor[k, j] * factor[size, j]
        entry /= factor[k, k]
        factor[size, k] = entry
        pivot, half = pivot - entry * entry, half - entry * slim[_HALF, k]
    if pivot <= noise * square:
        return size
    factor[size, size] = np.sqrt(pivot)
    support[size], slim[_SIGN, size], slim[_VALUE, size] = atom, sign, 0
    slim[_HALF, size] = half / factor[size, size]
    return size + 1


@loop
def _leave(
    slot: int, support: ndarray, places: ndarray, size: int, factor: ndarray, slim: ndarray
) -> int:
    """Delete a row of the Cholesky factor; Givens rotations make it triangular again."""
    freed, size = places[slot], size - 1
    for k in range(slot, size):
        support[k], places[k] = support[k + 1], places[k + 1]
        slim[_SIGN, k], slim[_VALUE, k] = slim[_SIGN, k + 1], slim[_VALUE, k + 1]
        for j in range(k + 2):
            factor[k, j] = factor[k + 1, j]
    places[size] = freed
    for k in range(slot, size):
        length = np.sqrt(factor[k, k] ** 2 + factor[k, k + 1] ** 2)
        cos, sin = factor[k, k] / length, factor[k, k + 1] / length
        for row in range(k, size):
            a, b = factor[row, k], factor[row, k + 1]
            factor[row, k], factor[row, k + 1] = cos * a + sin * b, cos * b - sin * a
        a, b = slim[_HALF, k], slim[_HALF, k + 1]
        slim[_HALF, k], slim[_HALF, k + 1] = cos * a + sin * b, cos * b - sin * a
    return size


@loop
def _masked_products(
    atoms: ndarray, atom: int, visible: ndarray, i: int, masked: ndarray, table: ndarray, place: int
) -> None:
    for f in range(atoms.shape[1]):
        masked[0, f] = atoms[atom, f] * visible[i, f] if len(visible) else atoms[atom, f]
    for j in range(len(atoms)):
        table[place, j] = dot(masked, 0, atoms, j)
    for j in range(len(atoms), table.shape[1]):
        table[place, j] = 0


@loop
def _optimal(products: ndarray, i: int, wide: ndarray, limit: float, non_negative: bool) -> bool:
    """Whether no correlation, computed afresh, is above ``limit``: rounding may have led astray."""
    excess = 0
    for j in range(wide.shape[1] - lanes(wide)):
        c = products[i, j] - wide[_SLOPE, j]
        excess += not (c if non_negative else abs(c)) <= limit
    return excess == 0
