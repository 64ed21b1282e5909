"""OMP from the Gram matrix G: one product with the atoms serves all of a signal's steps.

Let p hold the residual's products with all atoms, and row k of the basis B the products of all
atoms with the k-th orthonormalised chosen atom. The column of B for an atom is that atom's row of
the Cholesky factor L, so no step solves a system. Step k chooses the atom a = argmax |p|, and sets

    L[k, :k] = B[:k, a]
    L[k, k]  = sqrt(G[a, a] - |L[k, :k]|^2)
    B[k]     = (G[a] - L[k, :k] @ B[:k]) / L[k, k]
    c[k]     = p[a] / L[k, k]
    p       -= c[k] * B[k]

At the end the values z solve ``L' z = c``. One pass over the atoms forms B[k], updates p and finds
the next atom. A long pass waits for memory, so it also *prepares* the runner-up r: it forms
``B[:k, r] @ B[:k]``. If r is the next to be chosen, as it often is, its pass reads one row of B.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import products, scoring, simd
from cdl_lightning.kernels.jit import inlined, kernel, loop
from cdl_lightning.kernels.pursuit import Slots, Stopping, back_substitute
from cdl_lightning.kernels.rowwise import energy
from cdl_lightning.kernels.simd import Vector, fma, lanes, load, splat, store
from cdl_lightning.kernels.strips import (
    STRIP_BYTES,
    STRIP_VECTORS,
    FourVectors,
    fma_four,
    four_zeros,
    load_strip,
)

# A pass names a runner-up only if it reads at least so many strips of the basis.
_MIN_STRIPS_TO_PREPARE = 128
# The row of G is asked for so many strips before it is used.
_PREFETCHED_STRIPS = 8
_NO_ATOM = np.intp(-1)


class Dictionary(NamedTuple):
    """The unit atoms in the two forms that this kernel reads."""

    panels: ndarray
    gram: ndarray

    @classmethod
    def of(cls, atoms: ndarray) -> "Dictionary":
        panels = products.pack(atoms)
        return cls(panels, products.gram(atoms, panels))


class Scratch(NamedTuple):
    """One thread's arrays for coding a block of rows."""

    rows: ndarray
    """0, 1, 2, ...: the rows of the block."""
    products: ndarray
    """p, for each row of the block."""
    basis: ndarray
    """B, as (strips, steps * atoms in a strip), so that a pass reads consecutive memory."""
    factor: ndarray
    """L with its diagonal inverted. One more row holds the prepared atom's column of B."""

    @classmethod
    def of(cls, gram: ndarray, n_rows: int, sparsity: int) -> "Scratch":
        dtype = gram.dtype
        strip_width = STRIP_BYTES // dtype.itemsize
        n_strips = gram.shape[1] // strip_width
        return cls(
            rows=np.arange(n_rows),
            products=products.scratch(n_rows, n_strips * strip_width, dtype),
            basis=simd.aligned((n_strips, sparsity * strip_width), dtype),
            factor=np.empty((sparsity + 1, sparsity), dtype),
        )


class _Choice(NamedTuple):
    """The atom that one step has chosen."""

    step: np.intp
    atom: int
    coordinate: float
    is_prepared: bool
    """Whether the last pass left this atom's sums in row ``step`` of the basis."""


@kernel
def code_block(
    x: ndarray, dictionary: Dictionary, stopping: Stopping, scratch: Scratch, codes: Slots
) -> None:
    """Code the rows of ``x``. One that is not finite gets NaN for its first value."""
    products.correlate(x, scratch.rows[: len(x)], dictionary.panels, np.intp(0), scratch.products)
    for i in range(len(x)):
        row_energy = energy(x, i)
        size = choose_atoms(i, row_energy, dictionary.gram, stopping, scratch, codes)
        back_substitute(scratch.factor, np.intp(0), size, codes.values, i)
        if not row_energy < np.inf:
            codes.values[i, 0] = np.nan


@inlined
def choose_atoms(
    i: int, row_energy: float, gram: ndarray, stopping: Stopping, scratch: Scratch, codes: Slots
) -> np.intp:
    """Write row i's atoms and its coordinates c in ``codes``, and return their number."""
    min_score = stopping.noise * np.sqrt(row_energy)
    squared_error = row_energy
    size = np.intp(0)
    atom, _ = scoring.strongest(scratch.products, i, stopping.signed)
    runner_up = _NO_ATOM
    prepared = _NO_ATOM
    while stopping.squared_tolerance < squared_error < np.inf:
        if not scoring.score_of(scratch.products[i, atom], stopping.signed) > min_score:
            break
        if not _extend_factor(gram, atom, size, stopping.noise, scratch):
            break

        # The factor holds the reciprocals of its diagonal, so this divides by L[size, size].
        coordinate = scratch.products[i, atom] * scratch.factor[size, size]
        choice = _Choice(size, atom, coordinate, atom == prepared)
        codes.indices[i, size] = atom
        codes.values[i, size] = coordinate
        squared_error -= np.float64(coordinate) ** 2
        size += 1
        if size == codes.values.shape[1] or squared_error <= stopping.squared_tolerance:
            break

        # The pass of a prepared atom reads too little of the basis to prepare another.
        prepared = _NO_ATOM if choice.is_prepared else runner_up
        atom, runner_up = _pass_over_atoms(i, gram, choice, prepared, stopping.signed, scratch)
    return size


@inlined
def _extend_factor(gram: ndarray, atom: int, size: int, noise: float, scratch: Scratch) -> bool:
    """Fill row ``size`` of L for the atom. Returns False if the chosen atoms already span it."""
    width = STRIP_VECTORS * lanes(gram)
    pivot = gram[atom, atom]
    for k in range(size):
        scratch.factor[size, k] = scratch.basis[atom // width, k * width + atom % width]
        pivot -= scratch.factor[size, k] ** 2
    if pivot <= noise:
        return False
    scratch.factor[size, size] = 1 / np.sqrt(pivot)
    return True


@loop
def _pass_over_atoms(
    i: int, gram: ndarray, choice: _Choice, to_prepare: int, signed: bool, scratch: Scratch
) -> tuple[np.intp, np.intp]:
    """Add the choice's row to B and update p. Returns the next atom, and a runner-up or none."""
    n_strips = len(scratch.basis)
    width = STRIP_VECTORS * lanes(gram)
    if to_prepare >= 0:
        for k in range(choice.step):
            entry = scratch.basis[to_prepare // width, k * width + to_prepare % width]
            scratch.factor[len(scratch.factor) - 1, k] = entry

    scale = splat(scratch.factor[choice.step, choice.step], gram)
    best_scores = splat(0.0, gram)
    best_columns = splat(0.0, gram)
    # Each pass starts where the last one ended, which is still in cache.
    backwards = choice.step % 2 == 1
    lookahead = -_PREFETCHED_STRIPS if backwards else _PREFETCHED_STRIPS
    for turn in range(n_strips):
        strip = n_strips - 1 - turn if backwards else turn
        # The row of G comes from far away, so it is asked for early and used last.
        for line in range(0, width, simd.CACHE_LINE_BYTES * lanes(gram) // simd.BYTES):
            simd.prefetch(gram, choice.atom, (strip + lookahead) * width + line)
        if to_prepare >= 0:
            sums = _sum_basis_and_prepare(scratch.basis, scratch.factor, strip, choice.step)
        else:
            sums = _sum_basis(scratch.basis, scratch.factor, strip, choice)
        scores = _update_strip(i, gram, strip, choice, sums, scale, signed, scratch)
        best_scores, best_columns = scoring.update_argmax(
            best_scores, best_columns, scores, strip * width
        )

    atom, score = scoring.finish_strip_argmax(
        scratch.products, i, best_scores, best_columns, signed
    )
    if choice.step * n_strips < _MIN_STRIPS_TO_PREPARE:
        return atom, _NO_ATOM
    # The runner-up is the best atom of the other lanes.
    others = simd.if_greater(splat(score, gram), best_scores, best_scores, splat(0.0, gram))
    runner_up, _ = scoring.finish_strip_argmax(scratch.products, i, others, best_columns, signed)
    return atom, runner_up


@inlined
def _sum_basis(basis: ndarray, factor: ndarray, strip: int, choice: _Choice) -> FourVectors:
    """One strip of ``L[step, :step] @ B[:step]``. A prepared atom lacks only the last term."""
    width = STRIP_VECTORS * lanes(basis)
    sums = four_zeros(basis)
    first_term = np.intp(0)
    if choice.is_prepared:
        sums = load_strip(basis, strip, choice.step * width)
        first_term = choice.step - 1
    for k in range(first_term, choice.step):
        weight = splat(factor[choice.step, k], basis)
        sums = fma_four(weight, load_strip(basis, strip, k * width), sums)
    return sums


@inlined
def _sum_basis_and_prepare(basis: ndarray, factor: ndarray, strip: int, step: int) -> FourVectors:
    """``_sum_basis``, which also leaves the runner-up's sums where ``B[step + 1]`` will lie."""
    width = STRIP_VECTORS * lanes(basis)
    sums = four_zeros(basis)
    prepared_sums = four_zeros(basis)
    for k in range(step):
        row = load_strip(basis, strip, k * width)
        sums = fma_four(splat(factor[step, k], basis), row, sums)
        prepared_sums = fma_four(splat(factor[len(factor) - 1, k], basis), row, prepared_sums)
    for vector in range(STRIP_VECTORS):
        store(basis, strip, (step + 1) * width + vector * lanes(basis), prepared_sums[vector])
    return sums


@inlined
def _update_strip(
    i: int,
    gram: ndarray,
    strip: int,
    choice: _Choice,
    sums: FourVectors,
    scale: Vector,
    signed: bool,
    scratch: Scratch,
) -> Vector:
    """For one strip, set ``B[step] = (G[atom] - sums) * scale`` and ``p -= coordinate * B[step]``.

    Returns the highest new score in each lane.
    """
    width = STRIP_VECTORS * lanes(gram)
    column = strip * width
    basis_column = choice.step * width
    minus_coordinate = splat(-choice.coordinate, gram)
    best_scores = splat(0.0, gram)
    for spanned_part in sums:
        new_part = simd.subtract(load(gram, choice.atom, column), spanned_part)
        basis_row = simd.multiply(new_part, scale)
        store(scratch.basis, strip, basis_column, basis_row)
        updated = fma(minus_coordinate, basis_row, load(scratch.products, i, column))
        store(scratch.products, i, column, updated)
        best_scores = simd.maximum(simd.abs_if(updated, signed), best_scores)
        column += lanes(gram)
        basis_column += lanes(gram)
    return best_scores
