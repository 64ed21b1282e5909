"""OMP from the residuals, with no Gram matrix.

In ``step_block`` rows advance together, so that each step is one matrix product. That serves masks,
small batches and large dictionaries. ``code_rows`` reads a layer's weights in place, for few rows.
"""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import pursuit
from cdl_lightning.kernels.jit import Arrays, kernel, loop
from cdl_lightning.kernels.pursuit import Stopping, dot, energy, project_out, strongest
from cdl_lightning.kernels.simd import fma, lanes, load, load_rest, splat, summed


@kernel
def invert_norms(squares: ndarray, eps: float) -> None:
    """Squared norms to ``1 / norm``; 0 for an atom that is all but hidden."""
    one, zero = squares.dtype.type(1), squares.dtype.type(0)
    for i in range(len(squares)):
        for j in range(squares.shape[1]):
            squares[i, j] = one / np.sqrt(squares[i, j]) if squares[i, j] > eps else zero


@kernel
def step_block(
    step: int, active: ndarray, products: ndarray, given: Arrays, rules: Stopping, state: Arrays
) -> int:
    """Give each ``active`` row one more atom; move the unfinished to the front and count them.

    ``visible`` (the mask) and ``weights`` (inverse visible norms) have no rows without a mask.
    """
    (atoms, visible, weights), (signed, tolerance, noise) = given, rules
    floors, residual, basis, factor, indices, values = state
    sparsity, n_left = values.shape[1], 0
    for position in range(len(active)):
        i = active[position]
        first, size = i * sparsity, step
        left = energy(residual, i)
        if step == 0:
            floors[i] = noise * np.sqrt(left)
        if len(weights):
            for j in range(products.shape[1] - lanes(products)):
                products[position, j] *= weights[i, j]
        atom, score = strongest(products, position, signed) if left < np.inf else (0, 0.0)
        if score > floors[i] and left > max(tolerance, floors[i] ** 2):
            _copy_visible(atoms, atom, visible, i, basis, first + step)
            if pursuit.orthonormalise(basis, first, step, noise, factor):
                indices[i, step] = atom
                values[i, step] = pursuit.project_out(residual, i, basis, first + step)
                size += 1
        if step < size < sparsity:
            active[n_left] = i
            n_left += 1
        else:
            pursuit.back_substitute(factor, first, size, values, i)
            if not left < np.inf:
                values[i, 0] = np.nan
    return n_left


@loop
def _copy_visible(atoms: ndarray, j: int, visible: ndarray, i: int, out: ndarray, k: int) -> None:
    if len(visible):
        for f in range(atoms.shape[1]):
            out[k, f] = atoms[j, f] * visible[i, f]
    else:
        for f in range(atoms.shape[1]):
            out[k, f] = atoms[j, f]


@kernel
def code_rows(x: ndarray, weight: ndarray, tolerance: float, noise: float, state: Arrays) -> None:
    """The atoms are ``weight``'s rows over their lengths.

    ``work`` is room for a basis and a residual; ``scores``, of zeros, for products and scales.
    """
    work, factor, scores, indices, values = state
    sparsity, last, quarter, passes = values.shape[1], len(weight) - 1, (len(weight) + 3) // 4, 0
    for i in range(len(x)):
        for f in range(x.shape[1]):
            work[sparsity, f] = x[i, f]
        left, size = energy(x, i), np.intp(0)
        floor = noise * np.sqrt(left)
        while size < sparsity and left > max(tolerance, floor**2):
            for turn in range(quarter):
                # Each pass starts where the last one ended, which is still in cache.
                j = quarter - 1 - turn if passes % 2 else turn
                half = min(j + 2 * quarter, last)
                four = j, min(j + quarter, last), half, min(half + quarter, last)
                found = _dots(work, sparsity, weight, four)
                for k in range(4):
                    scores[0, np.uintp(four[k])] = found[k]
                if not passes:
                    for j in four:
                        scores[1, j] = dot(weight, j, weight, j)
            for j in range(0 if passes else len(weight)):
                scores[1, j] = x.dtype.type(1) / np.sqrt(scores[1, j]) if scores[1, j] > 0 else 0
            passes += 1
            for j in range(len(weight)):
                scores[0, j] *= scores[1, j]
            atom, top = strongest(scores, np.intp(0), np.bool_(True))
            for f in range(x.shape[1]):
                work[size, f] = weight[atom, f] * scores[1, atom]
            if not (top > floor and pursuit.orthonormalise(work, np.intp(0), size, noise, factor)):
                break
            indices[i, size], values[i, size] = atom, project_out(work, sparsity, work, size)
            left, size = energy(work, sparsity), size + 1
        pursuit.back_substitute(factor, np.intp(0), size, values, i)
        if not left < np.inf:
            values[i, 0] = np.nan


@loop
def _dots(x: ndarray, i: int, rows: ndarray, four: tuple[int, ...]) -> tuple[float, ...]:
    """Four streams of memory at once."""
    a = b = c = d = splat(0, x)
    whole = x.shape[1] - x.shape[1] % lanes(x)
    for f in range(0, whole, lanes(x)):
        part = load(x, i, f)
        a, b = fma(part, load(rows, four[0], f), a), fma(part, load(rows, four[1], f), b)
        c, d = fma(part, load(rows, four[2], f), c), fma(part, load(rows, four[3], f), d)
    if (f := whole) < x.shape[1]:
        part = load_rest(x, i, f)
        a, b = fma(part, load_rest(rows, four[0], f), a), fma(part, load_rest(rows, four[1], f), b)
        c, d = fma(part, load_rest(rows, four[2], f), c), fma(part, load_rest(rows, four[3], f), d)
    return summed(a), summed(b), summed(c), summed(d)
