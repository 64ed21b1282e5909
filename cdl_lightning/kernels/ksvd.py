"""One K-SVD sweep over the atoms, on compact codes.

For the atom d with the values z, let ``F = R + z d`` be the residual R of the rows that use d, with
d's own part added back. One round of

    d = normalise(z F),    z = F d

is AK-SVD. Rounds are power iterations, so repeating them until d settles gives F's first singular
pair, which is exact K-SVD. F is never formed. With a mask, each sum takes only visible entries.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import inlined, kernel, loop
from cdl_lightning.kernels.rowwise import dot

# The rows of ``State.vectors``.
_OLD = 0  # The atom before the sweep.
_NEW = 1  # The atom that is being fitted.
_PREVIOUS = 2  # The atom after the previous round.
_WEIGHT = 3  # For each feature, the sum of z ** 2 over the rows in which it is visible.

# A row gets the value zero if less of the atom's squared length than this is visible.
_MIN_VISIBLE_ENERGY = 1e-12


class State(NamedTuple):
    """The coded rows, which the sweep updates, and its work arrays."""

    residual: ndarray
    """(rows, features)."""
    values: ndarray
    """The codes' (rows, sparsity) values, flattened. A *slot* is an index into them."""
    new_values: ndarray
    """The values being fitted for one atom, in the order of its slots."""
    vectors: ndarray
    """(4, features)."""


class ByAtom(NamedTuple):
    """The atoms, which the sweep updates, and what belongs to each."""

    atoms: ndarray
    starts: ndarray
    slots: ndarray
    """Atom j is used in ``slots[starts[j] : starts[j + 1]]``."""
    inertia: ndarray
    """The energy with which earlier mini-batches hold each atom where it was."""
    energies: ndarray
    """This receives each atom's sum of squared values."""


class Settings(NamedTuple):
    dead_zone: tuple[float, float]
    """The lasso's soft threshold: a product loses its part within these bounds."""
    positive: bool
    """Whether an atom's negative entries are set to zero."""
    max_rounds: int
    tolerance: float
    """An atom has settled once a round moves it by at most this squared distance."""


@kernel
def sweep(
    state: State,
    by_atom: ByAtom,
    visible: ndarray | None,
    push: ndarray | None,
    settings: Settings,
) -> None:
    """Refit each used atom and its values in turn, and keep the residual up to date.

    Numba compiles no code for ``visible`` or ``push`` where that is None.

    Args:
        state: The residual and the values, which it changes.
        by_atom: The atoms, which it changes, and the slots that use each.
        visible: (rows, features): the mask as ones and zeros.
        push: (atoms, features): a penalty's gradient, taken from an atom before it is normalised.
        settings: How each atom is refitted.
    """
    vectors = state.vectors
    n_atoms, n_features = by_atom.atoms.shape
    for j in range(n_atoms):
        slots = by_atom.slots[by_atom.starts[j] : by_atom.starts[j + 1]]
        if len(slots) == 0:
            continue
        _start_from(by_atom.atoms, j, slots, state)

        for round_number in range(settings.max_rounds):
            by_atom.energies[j] = _fit_atom(state, visible, slots, by_atom.inertia[j])
            if push is not None:
                for f in range(n_features):
                    vectors[_NEW, f] -= push[j, f]
            if settings.positive:
                for f in range(n_features):
                    vectors[_NEW, f] = max(vectors[_NEW, f], 0)
            movement = _normalise(vectors)
            is_last = movement <= settings.tolerance or round_number == settings.max_rounds - 1
            _fit_values(state, visible, slots, settings.dead_zone, is_last)
            if is_last:
                break

        for f in range(n_features):
            by_atom.atoms[j, f] = vectors[_NEW, f]


@inlined
def _start_from(atoms: ndarray, j: int, slots: ndarray, state: State) -> None:
    """Copy atom j and its values into the work arrays."""
    for f in range(atoms.shape[1]):
        state.vectors[_OLD, f] = state.vectors[_NEW, f] = atoms[j, f]
    for k in range(len(slots)):
        state.new_values[k] = state.values[slots[k]]


@loop
def _fit_atom(state: State, visible: ndarray | None, slots: ndarray, inertia: float) -> float:
    """Fit the new atom to the new values z by least squares, and return their energy ``z . z``.

    d = d_old + z (F - z d_old) / (z . z + inertia),    where F = R + z_old d_old
    """
    residual, values, new_values, vectors = state
    sparsity = len(values) // len(residual)
    n_features = vectors.shape[1]
    for f in range(n_features):
        vectors[_PREVIOUS, f] = vectors[_NEW, f]
        vectors[_NEW, f] = 0
        vectors[_WEIGHT, f] = 0

    # The new atom's row first collects the numerator.
    energy = 0.0
    overlap = 0.0  # This is z . z_old.
    for k in range(len(slots)):
        i = slots[k] // sparsity
        z = new_values[k]
        z_old = values[slots[k]]
        energy += z * z
        overlap += z * z_old
        if visible is not None:
            for f in range(n_features):
                correction = (z_old - z) * vectors[_OLD, f] * visible[i, f]
                vectors[_NEW, f] += z * (residual[i, f] + correction)
                vectors[_WEIGHT, f] += z * z * visible[i, f]
        else:
            for f in range(n_features):
                vectors[_NEW, f] += z * residual[i, f]

    for f in range(n_features):
        if visible is not None:
            denominator = vectors[_WEIGHT, f] + inertia
            numerator = vectors[_NEW, f]
        else:  # Without a mask, the corrections of all rows sum to one term.
            denominator = energy + inertia
            numerator = vectors[_NEW, f] + (overlap - energy) * vectors[_OLD, f]
        change = numerator / denominator if denominator > 0 else 0
        vectors[_NEW, f] = vectors[_OLD, f] + change
    return energy


@loop
def _normalise(vectors: ndarray) -> float:
    """Scale the new atom to unit length, and return its squared distance from the previous one.

    An atom that has become zero is replaced by the previous one.
    """
    length = np.sqrt(dot(vectors, _NEW, vectors, _NEW))
    movement = 0.0
    for f in range(vectors.shape[1]):
        vectors[_NEW, f] = vectors[_NEW, f] / length if length > 0 else vectors[_PREVIOUS, f]
        movement += (vectors[_NEW, f] - vectors[_PREVIOUS, f]) ** 2
    return movement


@loop
def _fit_values(
    state: State,
    visible: ndarray | None,
    slots: ndarray,
    dead_zone: tuple[float, float],
    commits: bool,
) -> None:
    """Fit the new values to the new atom d: ``z = soft_threshold(F d) / (d . d)``.

    If ``commits``, they also replace the codes' values, and the residual is updated.
    """
    residual, values, new_values, vectors = state
    sparsity = len(values) // len(residual)
    as_float = vectors.dtype.type
    overlap = dot(vectors, _OLD, vectors, _NEW)
    squared_length = as_float(1)
    for k in range(len(slots)):
        i = slots[k] // sparsity
        z_old = values[slots[k]]
        if visible is not None:
            overlap = as_float(0)
            squared_length = as_float(0)
            for f in range(vectors.shape[1]):
                overlap += vectors[_NEW, f] * vectors[_OLD, f] * visible[i, f]
                squared_length += vectors[_NEW, f] * vectors[_NEW, f] * visible[i, f]

        product = dot(residual, i, vectors, _NEW) + z_old * overlap
        product -= as_float(min(max(product, dead_zone[0]), dead_zone[1]))
        z = product / squared_length if squared_length > _MIN_VISIBLE_ENERGY else as_float(0)
        new_values[k] = z

        if commits:
            values[slots[k]] = z
            for f in range(vectors.shape[1]):
                change = z_old * vectors[_OLD, f] - z * vectors[_NEW, f]
                if visible is not None:
                    change *= visible[i, f]
                residual[i, f] += change
