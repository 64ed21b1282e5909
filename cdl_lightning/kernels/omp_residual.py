"""OMP from the residuals, with no Gram matrix.

A block of rows advances together, so that each step is one matrix product. That serves masks,
small batches and large dictionaries. Each row orthonormalises its chosen atoms by Gram-Schmidt,
and projects each new direction out of its residual. Its values are solved for at the end.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import correlators, rowwise, scoring, simd
from cdl_lightning.kernels.correlators import Block, Correlator, InPlace
from cdl_lightning.kernels.jit import allocating_kernel, jitable, kernel, loop
from cdl_lightning.kernels.masks import Masks
from cdl_lightning.kernels.pursuit import Slots, Stopping, back_substitute
from cdl_lightning.kernels.rowwise import dot, energy, project_out
from cdl_lightning.kernels.strips import STRIP_BYTES, load_strip

# The entries of ``Team.counters``.
_N_CLAIMED_SPANS = 0
_N_FINISHED_SPANS = 1
_CURRENT_STEP = 2
_N_ACTIVE_ROWS = 3
_N_COUNTERS = 4
# This is added to the step when the rows are done, so that no thread waits for a later one.
_ALL_STEPS = 2**62


class Progress(NamedTuple):
    """How far a block of rows has come. Each has ``sparsity`` rows of ``basis`` and ``factor``."""

    residual: ndarray
    min_scores: ndarray
    """For each row, the score below which a product is rounding error."""
    basis: ndarray
    """The chosen atoms, orthonormalised."""
    factor: ndarray
    """The Cholesky factor of their Gram matrix, with its diagonal inverted."""
    active: ndarray
    """The indices of the unfinished rows come first."""
    group_bounds: ndarray
    """One strip for ``scoring.bound_scores``."""
    candidates: ndarray
    """The atoms that could be one row's best."""


@jitable
def empty_progress(atoms: ndarray, n_rows: int, sparsity: int) -> Progress:
    """The arrays for a block of up to ``n_rows``, which ``begin`` fills."""
    n_atoms, n_features = atoms.shape
    return Progress(
        residual=np.empty((n_rows, n_features), atoms.dtype),
        min_scores=np.empty(n_rows),
        basis=np.empty((n_rows * sparsity, n_features), atoms.dtype),
        factor=np.empty((n_rows * sparsity, sparsity), atoms.dtype),
        active=np.empty(n_rows, np.intp),
        group_bounds=np.empty((1, STRIP_BYTES // atoms.itemsize), atoms.dtype),
        candidates=np.empty(n_atoms + 1, np.intp),
    )


class Team(NamedTuple):
    """What the threads of ``code_together`` share to divide each step's atoms."""

    n_spans: int
    atoms_per_span: int
    counters: ndarray

    @classmethod
    def of(cls, n_atoms: int, n_threads: int) -> "Team":
        atoms_per_span = correlators.atoms_per_span(n_atoms, n_threads)
        return cls(n_threads, atoms_per_span, np.zeros(_N_COUNTERS, np.int64))


@kernel
def code_block(
    x: ndarray,
    correlator: Correlator,
    masks: Masks,
    stopping: Stopping,
    block: Block,
    progress: Progress,
    codes: Slots,
) -> None:
    """Code the rows of ``x``. One that is not finite gets NaN for its first value."""
    begin(x, stopping, progress)
    n_active = len(x)
    step = np.intp(0)
    while n_active:
        active = progress.active[:n_active]
        correlators.correlate(correlator, progress.residual, active, block, step)
        n_active = _advance(step, n_active, correlator, masks, stopping, block, progress, codes)
        step += 1


@allocating_kernel
def code_in_place(
    x: ndarray, atoms: ndarray, padded_atoms: int, stopping: Stopping, codes: Slots
) -> None:
    """``code_block`` for a few rows, where making its arguments in Python would take as long."""
    correlator = InPlace(atoms=atoms, scales=np.zeros(padded_atoms, x.dtype), slack=0.0)
    no_masks = Masks(visible=x[:0], weights=x[:0])
    block = Block(
        products=np.empty((len(x), padded_atoms), x.dtype), rounded_rows=np.empty((0, 0), np.int32)
    )
    progress = empty_progress(atoms, len(x), codes.values.shape[1])
    code_block(x, correlator, no_masks, stopping, block, progress, codes)


@kernel
def code_together(
    correlator: InPlace,
    masks: Masks,
    stopping: Stopping,
    block: Block,
    progress: Progress,
    codes: Slots,
    team: Team,
) -> None:
    """``code_block`` for several threads at once, since a few rows wait for memory.

    Call ``begin`` first. Each thread claims the next span of atoms of some step, and waits for that
    step. The one that finishes a step's last span advances the rows. So no thread waits for one
    that has not started. Unlike ``correlate_together``, this does not return to Python each step.
    """
    n_atoms = len(correlator.atoms)
    counters = team.counters
    while True:
        step, span = divmod(simd.fetch_add(counters, _N_CLAIMED_SPANS, 1), team.n_spans)
        while simd.fetch_add(counters, _CURRENT_STEP, 0) < step:
            pass
        n_active = counters[_N_ACTIVE_ROWS] if step else len(progress.active)
        if n_active == 0:
            return

        start = min(span * team.atoms_per_span, n_atoms)
        stop = min(start + team.atoms_per_span, n_atoms)
        active = progress.active[:n_active]
        correlators.correlate_span(
            correlator, progress.residual, active, block.products, start, stop, step
        )

        n_finished = simd.fetch_add(counters, _N_FINISHED_SPANS, 1) + 1
        if n_finished % team.n_spans == 0:
            n_active = _advance(step, n_active, correlator, masks, stopping, block, progress, codes)
            counters[_N_ACTIVE_ROWS] = n_active
            simd.fetch_add(counters, _CURRENT_STEP, 1 if n_active else _ALL_STEPS)


@kernel
def begin(x: ndarray, stopping: Stopping, progress: Progress) -> None:
    """Make every row of ``x`` active, with itself as its residual."""
    for i in range(len(x)):
        rowwise.copy_row(x, i, progress.residual, i)
        progress.min_scores[i] = stopping.noise * np.sqrt(energy(x, i))
        progress.active[i] = i


@kernel
def _advance(
    step: int,
    n_active: int,
    correlator: Correlator,
    masks: Masks,
    stopping: Stopping,
    block: Block,
    progress: Progress,
    codes: Slots,
) -> int:
    """Give each active row one more atom, or finish it. Returns how many rows stay active."""
    sparsity = codes.values.shape[1]
    n_still_active = 0
    for position in range(n_active):
        i = progress.active[position]
        first = i * sparsity  # Where this row's basis and factor begin.
        min_score = progress.min_scores[i]
        squared_error = energy(progress.residual, i)

        size = step
        if max(stopping.squared_tolerance, min_score**2) < squared_error < np.inf:
            atom, score = _best_atom(correlator, masks, stopping.signed, block, position, progress)
            if score > min_score and _extend_basis(
                correlator, atom, masks, i, step, stopping.noise, progress
            ):
                coordinate = project_out(progress.residual, i, progress.basis, first + step)
                codes.indices[i, step] = atom
                codes.values[i, step] = coordinate
                size += 1

        if step < size < sparsity:
            progress.active[n_still_active] = i
            n_still_active += 1
        else:
            back_substitute(progress.factor, first, size, codes.values, i)
            if not squared_error < np.inf:
                codes.values[i, 0] = np.nan
    return n_still_active


@loop
def _best_atom(
    correlator: Correlator,
    masks: Masks,
    signed: bool,
    block: Block,
    position: int,
    progress: Progress,
) -> tuple[int, float]:
    """The best atom for the active row at ``position``, and its exact score."""
    if correlator.slack == 0 and len(masks.weights) == 0:
        return scoring.strongest(block.products, position, signed)

    # An atom can be the best only if its upper bound reaches the highest lower bound.
    i = progress.active[position]
    scoring.bound_scores(
        block.products, position, correlator.slack, masks.weights, i, signed, progress.group_bounds
    )
    a, b, c, d = load_strip(progress.group_bounds, 0, 0)
    highest_lower_bound = simd.largest(simd.maximum(simd.maximum(a, b), simd.maximum(c, d)))
    n_candidates = scoring.atoms_at_least(
        block.products, position, highest_lower_bound, len(correlator.atoms), progress.candidates
    )

    best_atom = 0
    best_score = 0.0
    for atom in progress.candidates[:n_candidates]:
        product = dot(progress.residual, i, correlator.atoms, atom)
        score = scoring.score_of(product, signed) * correlator.scales[atom]
        if len(masks.weights):
            score *= masks.weights[i, atom]
        if score > best_score:
            best_atom = atom
            best_score = score
    return best_atom, best_score


@loop
def _extend_basis(
    correlator: Correlator,
    atom: int,
    masks: Masks,
    i: int,
    step: int,
    noise: float,
    progress: Progress,
) -> bool:
    """Add the atom to row i's basis and factor, by modified Gram-Schmidt.

    Returns False if the row's earlier atoms already span it.
    """
    basis = progress.basis
    factor = progress.factor
    sparsity = factor.shape[1]
    first = i * sparsity
    new = first + step
    unit_scale = correlator.scales[atom]
    rowwise.copy_masked(correlator.atoms, atom, unit_scale, masks.visible, i, basis, new)

    squared_length = dot(basis, new, basis, new)
    for k in range(step):
        factor[new, k] = project_out(basis, new, basis, first + k)
    pivot = dot(basis, new, basis, new)
    if pivot <= noise * squared_length:
        return False

    factor[new, step] = 1 / np.sqrt(pivot)
    scale = factor[new, step]
    for f in range(basis.shape[1]):
        basis[new, f] *= scale
    return True
