"""Non-negative OMP: Lawson and Hanson's method, ended when the slots are full.

Each turn adds the atom with the largest positive product with the residual, and refits by least
squares. An atom whose value reaches zero on the way to that fit leaves its slot to another.
``omp_torch`` has the twin.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import least_squares, rowwise
from cdl_lightning.kernels.jit import inlined, kernel, loop
from cdl_lightning.kernels.least_squares import Fit
from cdl_lightning.kernels.masks import Masks
from cdl_lightning.kernels.omp_torch import TURNS_PER_SLOT
from cdl_lightning.kernels.products import GROUP_ATOMS, correlate_four
from cdl_lightning.kernels.pursuit import Slots, Stopping
from cdl_lightning.kernels.scoring import strongest
from cdl_lightning.kernels.strips import padded_width


class Problem(NamedTuple):
    """A block of rows and the unit atoms."""

    x: ndarray
    atoms: ndarray
    masks: Masks
    gram: ndarray
    """The atoms' Gram matrix, or an array with no rows where that does not pay."""
    products: ndarray
    """The products of the rows with the atoms."""


class Scratch(NamedTuple):
    """One thread's arrays for coding a row."""

    fit: Fit
    feasible: ndarray
    """The latest values of which none was negative."""
    scores: ndarray
    vector: ndarray
    """A residual or an atom, with zeros where the row is hidden."""
    vector_rows: ndarray
    """[0]: the rows of ``vector``, as ``correlate_four`` takes them."""

    @classmethod
    def of(cls, atoms: ndarray, sparsity: int) -> "Scratch":
        return cls(
            fit=Fit.of(sparsity),
            feasible=np.zeros(sparsity),
            scores=np.zeros((1, padded_width(len(atoms), atoms.dtype)), atoms.dtype),
            vector=np.zeros((1, atoms.shape[1]), atoms.dtype),
            vector_rows=np.zeros(1, np.intp),
        )


@kernel
def code_block(problem: Problem, stopping: Stopping, scratch: Scratch, codes: Slots) -> None:
    """Code the problem's rows."""
    fit = scratch.fit
    sparsity = len(fit.support)
    for i in range(len(problem.x)):
        min_score = stopping.noise * np.sqrt(rowwise.energy(problem.x, i))
        size = np.intp(0)
        for _ in range(TURNS_PER_SLOT * sparsity):
            squared_error = _score_atoms(problem, i, size, scratch)
            atom, score = strongest(scratch.scores, np.intp(0), np.bool_(False))
            is_finished = size == sparsity or squared_error <= stopping.squared_tolerance
            if is_finished or not score > min_score:
                break

            _append_atom(problem, i, atom, size, scratch)
            for k in range(size):
                scratch.feasible[k] = fit.values[0, k]
            scratch.feasible[size] = 0
            if not least_squares.extend(fit, size, stopping.noise):
                break
            size = _drop_negative(fit, scratch.feasible, size + 1)

        for k in range(size):  # The other slots stay at zero.
            codes.indices[i, k] = fit.support[k]
            codes.values[i, k] = fit.values[0, k]


@loop
def _score_atoms(problem: Problem, i: int, size: int, scratch: Scratch) -> float:
    """Fill ``scratch.scores`` for the residual of row i, and return the residual's squared norm."""
    fit = scratch.fit
    scores = scratch.scores
    if len(problem.gram):
        rowwise.copy_row(problem.products, i, scores, 0)
        rowwise.subtract_rows(scores, 0, problem.gram, fit.support[:size], fit.values[0])
        squared_error = rowwise.energy(problem.x, i)
        for k in range(size):
            squared_error -= fit.coordinates[0, k] ** 2
        return squared_error

    residual = scratch.vector
    rowwise.copy_row(problem.x, i, residual, 0)
    rowwise.subtract_rows(residual, 0, problem.atoms, fit.support[:size], fit.values[0])
    rowwise.copy_masked(residual, 0, 1, problem.masks.visible, i, residual, 0)

    n_atoms = len(problem.atoms)
    for first in range(0, n_atoms, GROUP_ATOMS):
        correlate_four(residual, scratch.vector_rows, problem.atoms, first, scores)
    scores[0, n_atoms:] = 0
    if len(problem.masks.weights):
        for j in range(n_atoms):
            scores[0, j] *= problem.masks.weights[i, j]
    return rowwise.energy(residual, 0)


@loop
def _append_atom(problem: Problem, i: int, atom: int, size: int, scratch: Scratch) -> None:
    """Put the atom, and its products with row i and the support, in slot ``size`` of the fit."""
    fit = scratch.fit
    fit.support[size] = atom
    fit.products[size] = problem.products[i, atom]
    if len(problem.gram):
        for k in range(size + 1):
            fit.gram[size, k] = problem.gram[atom, fit.support[k]]
    else:
        rowwise.copy_masked(problem.atoms, atom, 1, problem.masks.visible, i, scratch.vector, 0)
        for k in range(size + 1):
            fit.gram[size, k] = rowwise.dot(scratch.vector, 0, problem.atoms, fit.support[k])


@loop
def _drop_negative(fit: Fit, feasible: ndarray, size: int) -> int:
    """Move from the ``feasible`` values toward the fit's, and drop each atom that reaches zero.

    Returns the size of the support that remains, whose least-squares values are not negative.
    """
    while True:
        blocking_slot, fraction = _first_to_reach_zero(feasible, fit.values, size)
        if blocking_slot < 0:
            return size
        for k in range(size):
            feasible[k] = max(0.0, feasible[k] + fraction * (fit.values[0, k] - feasible[k]))
        size -= 1
        _remove_slot(fit, feasible, blocking_slot, size)


@inlined
def _first_to_reach_zero(feasible: ndarray, targets: ndarray, size: int) -> tuple[int, float]:
    """The slot that first turns negative on the way to the targets, or -1; and how far that is."""
    first_slot = -1
    least_fraction = np.inf
    for k in range(size):
        if targets[0, k] < 0:
            fraction = feasible[k] / (feasible[k] - targets[0, k])
            if fraction < least_fraction:
                first_slot = k
                least_fraction = fraction
    return first_slot, least_fraction


@inlined
def _remove_slot(fit: Fit, feasible: ndarray, slot: int, new_size: int) -> None:
    """Refit without the atom in ``slot``: the later atoms move up, and are taken in again."""
    least_squares.truncate(fit, slot)
    for k in range(slot, new_size):
        feasible[k] = feasible[k + 1]
        fit.support[k] = fit.support[k + 1]
        fit.products[k] = fit.products[k + 1]
        for column in range(k + 1):
            old_column = column if column < slot else column + 1
            fit.gram[k, column] = fit.gram[k + 1, old_column]
        least_squares.extend(fit, k, 0.0)
