"""OMP from the residuals: no Gram matrix, and each row may have its own mask.

A block of rows advances together, so that each step is one matrix product. This serves masks,
batches too small to pay for a Gram matrix, and dictionaries too large to hold one.
"""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import pursuit
from cdl_lightning.kernels.jit import Arrays, kernel, loop
from cdl_lightning.kernels.pursuit import Stopping, energy, strongest
from cdl_lightning.kernels.simd import lanes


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
