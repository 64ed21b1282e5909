"""Non-negative OMP: Lawson and Hanson's method, ended when the slots are full.

An atom whose value reaches zero leaves its slot to another. ``omp_torch`` has the twin.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import least_squares, products, pursuit
from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.least_squares import Fit
from cdl_lightning.kernels.masks import Masks
from cdl_lightning.kernels.omp_torch import TURNS_PER_SLOT
from cdl_lightning.kernels.pursuit import Slots, Stopping, dot


class Scratch(NamedTuple):
    """One thread's room for coding a row."""

    fit: Fit
    feasible: ndarray
    """The last values that had none below zero."""
    scores: ndarray
    vector: ndarray
    """A residual or an atom, where the row is visible."""
    only_row: ndarray
    """[0]: the rows of ``vector`` that a product takes."""

    @classmethod
    def of(cls, atoms: ndarray, sparsity: int) -> "Scratch":
        return cls(
            fit=Fit.of(sparsity),
            feasible=np.zeros(sparsity),
            scores=np.zeros((1, products.padded(len(atoms), atoms.dtype)), atoms.dtype),
            vector=np.zeros((1, atoms.shape[1]), atoms.dtype),
            only_row=np.zeros(1, np.intp),
        )


class Problem(NamedTuple):
    """A block of rows and the unit atoms. ``gram`` has no rows where it does not pay."""

    x: ndarray
    atoms: ndarray
    masks: Masks
    gram: ndarray
    products: ndarray
    """Of the rows with the atoms."""


@kernel
def code_block(problem: Problem, rules: Stopping, scratch: Scratch, codes: Slots) -> None:
    fit = scratch.fit
    sparsity = len(fit.atoms)
    for i in range(len(problem.x)):
        floor = rules.noise * np.sqrt(pursuit.energy(problem.x, i))
        size = np.intp(0)
        for _ in range(TURNS_PER_SLOT * sparsity):
            error = _score_atoms(problem, i, size, scratch)
            atom, score = pursuit.strongest(scratch.scores, np.intp(0), np.bool_(False))
            if size == sparsity or error <= rules.tolerance or not score > floor:
                break
            _describe_atom(problem, i, atom, size, scratch)
            for k in range(size):
                scratch.feasible[k] = fit.values[0, k]
            scratch.feasible[size] = 0
            if not least_squares.extend(fit, size, rules.noise):
                break
            size = _drop_negative(fit, scratch.feasible, size + 1)
        for k in range(sparsity):
            codes.indices[i, k] = fit.atoms[k] if k < size else 0
            codes.values[i, k] = fit.values[0, k] if k < size else 0


@loop
def _score_atoms(problem: Problem, i: int, size: int, scratch: Scratch) -> float:
    """Fills ``scratch.scores`` with the residual's matches, and returns its squared norm."""
    fit = scratch.fit
    scores = scratch.scores
    n_atoms = len(problem.atoms)
    if len(problem.gram):
        pursuit.copy_row(problem.products, i, scores, 0)
        pursuit.subtract_rows(scores, 0, problem.gram, fit.atoms[:size], fit.values[0])
        error = pursuit.energy(problem.x, i)
        for k in range(size):
            error -= fit.coordinates[0, k] ** 2
        return error
    residual = scratch.vector
    pursuit.copy_row(problem.x, i, residual, 0)
    pursuit.subtract_rows(residual, 0, problem.atoms, fit.atoms[:size], fit.values[0])
    pursuit.copy_atom(residual, 0, 1, problem.masks.visible, i, residual, 0)
    for first in range(0, n_atoms, 4):
        products.correlate_four(residual, scratch.only_row, problem.atoms, first, scores)
    scores[0, n_atoms:] = 0
    if len(problem.masks.weights):
        for j in range(n_atoms):
            scores[0, j] *= problem.masks.weights[i, j]
    return pursuit.energy(residual, 0)


@loop
def _describe_atom(problem: Problem, i: int, atom: int, size: int, scratch: Scratch) -> None:
    """Puts the atom and its inner products at position ``size`` of the fit."""
    fit = scratch.fit
    fit.atoms[size] = atom
    fit.products[size] = problem.products[i, atom]
    if len(problem.gram):
        for k in range(size + 1):
            fit.gram[size, k] = problem.gram[atom, fit.atoms[k]]
    else:
        pursuit.copy_atom(problem.atoms, atom, 1, problem.masks.visible, i, scratch.vector, 0)
        for k in range(size + 1):
            fit.gram[size, k] = dot(scratch.vector, 0, problem.atoms, fit.atoms[k])


@loop
def _drop_negative(fit: Fit, feasible: ndarray, size: int) -> int:
    """Moves from the ``feasible`` values toward the fit's, dropping each atom that reaches zero."""
    while True:
        shortest = np.inf
        blocking = -1
        for k in range(size):
            goal = fit.values[0, k]
            if goal < 0 and feasible[k] / (feasible[k] - goal) < shortest:
                shortest = feasible[k] / (feasible[k] - goal)
                blocking = k
        if blocking < 0:
            return size
        for k in range(size):
            feasible[k] = max(0.0, feasible[k] + shortest * (fit.values[0, k] - feasible[k]))
        size -= 1
        least_squares.truncate(fit, blocking)
        for k in range(blocking, size):
            feasible[k] = feasible[k + 1]
            fit.atoms[k] = fit.atoms[k + 1]
            fit.products[k] = fit.products[k + 1]
            for earlier in range(k + 1):
                fit.gram[k, earlier] = fit.gram[k + 1, earlier + (earlier >= blocking)]
            least_squares.extend(fit, k, 0.0)
