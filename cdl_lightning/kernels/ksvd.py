"""One K-SVD sweep over the atoms, on compact codes."""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import Arrays, kernel, loop
from cdl_lightning.kernels.pursuit import dot

# Rows of the work array.
_OLD, _NEW, _PREVIOUS, _WEIGHT = range(4)


@kernel
def sweep(
    state: Arrays, by_atom: Arrays, visible: ndarray | None, push: ndarray | None, rules: tuple
) -> None:
    """Refit each atom and its coefficients in turn, keeping the residual up to date.

    Atom j's slots in the flat codes ``values`` are ``slots[starts[j]:starts[j + 1]]``.
    F is the residual of the rows that use atom d, with d's part added back. One round of
    ``d = normalise(x F), x = F d`` is AK-SVD. Rounds are power iterations, so repeating them
    until d has ``settled`` gives F's first singular pair: exact K-SVD. F is never formed.
    What serves ``visible`` or ``push`` is not compiled where that is None.

    For the lasso, ``x`` is soft-thresholded: it loses its part within ``dead_zone``.
    """
    (_, values, fitted, work), (atoms, starts, slots, inertia, energies) = state, by_atom
    dead_zone, positive, rounds, settled = rules
    for j in range(len(atoms)):
        users = slots[starts[j] : starts[j + 1]]
        if len(users) == 0:
            continue
        for f in range(atoms.shape[1]):
            work[_OLD, f] = work[_NEW, f] = atoms[j, f]
        for k in range(len(users)):
            fitted[k] = values[users[k]]
        for turn in range(rounds):
            energies[j] = _fit_atom(state, visible, users, inertia[j])
            if push is not None:
                for f in range(atoms.shape[1]):
                    work[_NEW, f] -= push[j, f]
            if positive:
                for f in range(atoms.shape[1]):
                    work[_NEW, f] = max(work[_NEW, f], 0)
            last = _normalise(work) <= settled or turn == rounds - 1
            _fit_values(state, visible, users, dead_zone, last)
            if last:
                break
        for f in range(atoms.shape[1]):
            atoms[j, f] = work[_NEW, f]


@loop
def _fit_atom(state: Arrays, visible: ndarray | None, users: ndarray, inertia: float) -> float:
    """The least-squares atom for the coefficients ``fitted``, entry by entry; returns their energy.

    ``inertia`` is the weight of earlier mini-batches, which vote for the atom as it was.
    """
    residual, values, fitted, work = state
    width = len(values) // len(residual)
    n_features, energy, overlap = work.shape[1], 0.0, 0.0
    for f in range(n_features):
        work[_PREVIOUS, f], work[_NEW, f], work[_WEIGHT, f] = work[_NEW, f], 0, 0
    for k in range(len(users)):
        i, x, old = users[k] // width, fitted[k], values[users[k]]
        energy, overlap = energy + x * x, overlap + x * old
        if visible is not None:
            for f in range(n_features):
                work[_NEW, f] += x * (residual[i, f] + (old - x) * work[_OLD, f] * visible[i, f])
                work[_WEIGHT, f] += x * x * visible[i, f]
        else:
            for f in range(n_features):
                work[_NEW, f] += x * residual[i, f]
    for f in range(n_features):
        if visible is not None:
            weight, change = work[_WEIGHT, f] + inertia, work[_NEW, f]
        else:
            weight, change = energy + inertia, work[_NEW, f] + (overlap - energy) * work[_OLD, f]
        work[_NEW, f] = work[_OLD, f] + (change / weight if weight > 0 else 0)
    return energy


@loop
def _normalise(work: ndarray) -> float:
    """Scale the new atom to unit length; return its squared distance from the previous round's."""
    length, moved = np.sqrt(dot(work, _NEW, work, _NEW)), 0.0
    for f in range(work.shape[1]):
        work[_NEW, f] = work[_NEW, f] / length if length > 0 else work[_PREVIOUS, f]
        moved += (work[_NEW, f] - work[_PREVIOUS, f]) ** 2
    return moved


@loop
def _fit_values(
    state: Arrays, visible: ndarray | None, users: ndarray, dead_zone: tuple, commit: bool
) -> None:
    """The best coefficients for the new atom. ``commit`` also updates the residual."""
    residual, values, fitted, work = state
    width = len(values) // len(residual)
    zero, one = work.dtype.type(0), work.dtype.type(1)
    overlap, square = dot(work, _OLD, work, _NEW), one
    for k in range(len(users)):
        i, old = users[k] // width, values[users[k]]
        if visible is not None:
            overlap = square = zero
            for f in range(work.shape[1]):
                overlap += work[_NEW, f] * work[_OLD, f] * visible[i, f]
                square += work[_NEW, f] * work[_NEW, f] * visible[i, f]
        product = dot(residual, i, work, _NEW) + old * overlap
        product -= work.dtype.type(min(max(product, dead_zone[0]), dead_zone[1]))
        new = product / square if square > 1e-12 else zero
        fitted[k] = new
        if commit:
            values[users[k]] = new
            for f in range(work.shape[1]):
                change = old * work[_OLD, f] - new * work[_NEW, f]
                if visible is not None:
                    change *= visible[i, f]
                residual[i, f] += change
