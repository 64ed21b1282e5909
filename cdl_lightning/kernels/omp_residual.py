"""OMP from the residuals, with no Gram matrix.

A block of rows advances together, so that each step is one matrix product. That serves masks,
small batches and large dictionaries.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import correlators, pursuit, simd
from cdl_lightning.kernels.correlators import Block, Correlator, InPlace
from cdl_lightning.kernels.jit import allocating_kernel, kernel, loop, shared
from cdl_lightning.kernels.masks import Masks
from cdl_lightning.kernels.products import STRIP_VECTORS, load_strip
from cdl_lightning.kernels.pursuit import Slots, Stopping, dot, energy, size_of


class Progress(NamedTuple):
    """How far a block of rows has come. Row i has ``sparsity`` rows of ``basis`` and ``factor``."""

    residual: ndarray
    floors: ndarray
    """The size below which a row's products are rounding error."""
    basis: ndarray
    """The chosen atoms, orthonormalised."""
    factor: ndarray
    active: ndarray
    """The unfinished rows come first."""
    group_tops: ndarray
    rivals: ndarray


@shared
def blank_progress(atoms: ndarray, n_rows: int, sparsity: int) -> Progress:
    n_atoms, n_features = atoms.shape
    return Progress(
        residual=np.empty((n_rows, n_features), atoms.dtype),
        floors=np.empty(n_rows),
        basis=np.empty((n_rows * sparsity, n_features), atoms.dtype),
        factor=np.empty((n_rows * sparsity, sparsity), atoms.dtype),
        active=np.empty(n_rows, np.intp),
        group_tops=np.empty((1, STRIP_VECTORS * simd.BYTES // atoms.itemsize), atoms.dtype),
        rivals=np.empty(n_atoms + 1, np.intp),
    )


@allocating_kernel
def code_in_place(x: ndarray, atoms: ndarray, n_scores: int, rules: Stopping, codes: Slots) -> None:
    """``code_block`` for a few rows, where making its arguments in Python would take as long."""
    table = InPlace(atoms, np.zeros(n_scores, x.dtype), 0.0)
    block = Block(np.empty((len(x), n_scores), x.dtype), np.empty((0, 0), np.int32))
    progress = blank_progress(atoms, len(x), codes.values.shape[1])
    code_block(x, table, Masks(x[:0], x[:0]), rules, block, progress, codes)


@kernel
def code_block(
    x: ndarray,
    table: Correlator,
    masks: Masks,
    rules: Stopping,
    block: Block,
    progress: Progress,
    codes: Slots,
) -> None:
    begin(x, rules, progress)
    n_active = len(x)
    step = np.intp(0)
    while n_active:
        correlators.correlate(table, progress.residual, progress.active[:n_active], block, step)
        n_active = advance(step, n_active, table, masks, rules, block, progress, codes)
        step += 1


# The counters of ``code_together``.
_CLAIMED, _FINISHED, _STEP, _N_ACTIVE = range(4)
# Added when the rows are done, so that no thread goes on waiting for a later step.
_ALL_STEPS = 2**62


@kernel
def code_together(
    table: InPlace,
    masks: Masks,
    rules: Stopping,
    block: Block,
    progress: Progress,
    codes: Slots,
    n_spans: int,
    counters: ndarray,
) -> None:
    """``code_block`` for several threads at once, as a few rows wait for memory.

    Call ``begin`` first, and give four counters of zero. Each thread claims the next span of atoms
    of some step, and waits for that step. The one that finishes a step's last span advances the
    rows. So no thread waits for one that has not started.
    """
    n_atoms = len(table.atoms)
    grain = 4 * -(-n_atoms // (4 * n_spans))
    while True:
        step, span = divmod(simd.fetch_add(counters, _CLAIMED, 1), n_spans)
        while simd.fetch_add(counters, _STEP, 0) < step:
            pass
        n_active = counters[_N_ACTIVE] if step else len(progress.active)
        if not n_active:
            return
        start = min(span * grain, n_atoms)
        stop = min(start + grain, n_atoms)
        active = progress.active[:n_active]
        correlators.correlate_span(
            table, progress.residual, active, block.scores, start, stop, step
        )
        if simd.fetch_add(counters, _FINISHED, 1) % n_spans == n_spans - 1:
            n_active = advance(step, n_active, table, masks, rules, block, progress, codes)
            counters[_N_ACTIVE] = n_active
            simd.fetch_add(counters, _STEP, 1 if n_active else _ALL_STEPS)


@kernel
def begin(x: ndarray, rules: Stopping, progress: Progress) -> None:
    for i in range(len(x)):
        pursuit.copy_row(x, i, progress.residual, i)
        progress.floors[i] = rules.noise * np.sqrt(energy(x, i))
        progress.active[i] = i


@kernel
def advance(
    step: int,
    n_active: int,
    table: Correlator,
    masks: Masks,
    rules: Stopping,
    block: Block,
    progress: Progress,
    codes: Slots,
) -> int:
    """Gives each active row one more atom, by the block's scores. Counts those that go on."""
    sparsity = codes.values.shape[1]
    n_unfinished = 0
    for position in range(n_active):
        i = progress.active[position]
        first = i * sparsity
        floor = progress.floors[i]
        error = energy(progress.residual, i)
        size = step
        if max(rules.tolerance, floor**2) < error < np.inf:
            atom, score = _best_atom(table, masks, rules.signed, block, position, progress, i)
            if score > floor and _extend_basis(table, atom, masks, i, first, step, rules, progress):
                coordinate = pursuit.project_out(progress.residual, i, progress.basis, first + step)
                codes.indices[i, step] = atom
                codes.values[i, step] = coordinate
                size += 1
        if step < size < sparsity:
            progress.active[n_unfinished] = i
            n_unfinished += 1
        else:
            pursuit.back_substitute(progress.factor, first, size, codes.values, i)
            if not error < np.inf:
                codes.values[i, 0] = np.nan
    return n_unfinished


@loop
def _extend_basis(
    table: Correlator,
    atom: int,
    masks: Masks,
    i: int,
    first: int,
    step: int,
    rules: Stopping,
    progress: Progress,
) -> bool:
    """False if row ``i``'s basis, which begins at ``first``, already spans the atom."""
    basis = progress.basis
    pursuit.copy_atom(table.atoms, atom, table.scales[atom], masks.visible, i, basis, first + step)
    return pursuit.orthonormalise(basis, first, step, rules.noise, progress.factor)


@loop
def _best_atom(
    table: Correlator,
    masks: Masks,
    signed: bool,
    block: Block,
    position: int,
    progress: Progress,
    i: int,
) -> tuple[int, float]:
    """The atom that best matches the residual of row ``i``, and its exact score."""
    if not table.slack and not len(masks.weights):
        return pursuit.strongest(block.scores, position, signed)
    tops = progress.group_tops
    pursuit.bound_scores(block.scores, position, table.slack, masks.weights, i, signed, tops)
    a, b, c, d = load_strip(tops, 0, 0)
    bar = simd.largest(simd.maximum(simd.maximum(a, b), simd.maximum(c, d)))
    n_rivals = pursuit.columns_at_least(
        block.scores, position, bar, len(table.atoms), progress.rivals
    )
    best_atom = 0
    best_score = 0.0
    for atom in progress.rivals[:n_rivals]:
        score = size_of(dot(progress.residual, i, table.atoms, atom), signed) * table.scales[atom]
        if len(masks.weights):
            score *= masks.weights[i, atom]
        if score > best_score:
            best_atom = atom
            best_score = score
    return best_atom, best_score
