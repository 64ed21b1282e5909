"""The lasso, ``argmin |x - z D|^2 / 2 + alpha |z|_1``, by following its path as the penalty falls.

At the penalty *level*, the residual's correlation with each atom of the support S is ``+-level``,
and no other is larger. As the level falls by t, the solution moves in a straight line:

    z[S]         += t * direction,    where G[S, S] @ direction = signs
    correlations -= t * slopes,       where slopes = direction @ G[S]

Each turn walks until an atom's correlation meets the level and it joins, a value reaches zero and
its atom leaves, or the level is alpha. The Cholesky factor L of G[S, S] is updated as S changes.

The elastic net is the same problem, with its l2 added to the diagonal of G.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes, in_chunks
from cdl_lightning.kernels import omp_costs, products, scoring, simd, threads
from cdl_lightning.kernels.jit import inlined, kernel, loop
from cdl_lightning.kernels.omp_torch import rounding_noise
from cdl_lightning.kernels.pursuit import Slots
from cdl_lightning.kernels.rowwise import dot
from cdl_lightning.kernels.simd import fma, if_greater, lanes, load, splat, store
from cdl_lightning.kernels.strips import STRIP_VECTORS, fma_four, four_zeros, load_strip

# About how many products with all atoms a path is worth. A few rows do not repay a Gram matrix.
_PRODUCTS_PER_PATH = 200
# The elastic net may use every atom, but a path takes memory for its slots times all atoms. So it
# begins with this many, and gets more if they run out.
_FIRST_ELASTIC_SLOTS = 512
_BLOCKS_PER_THREAD = 4
# A code is optimal if no correlation exceeds this multiple of alpha, plus a margin for rounding.
_MAX_RELATIVE_CORRELATION = 1.001
# An atom that nears the level more slowly than so many rounding errors is tied with the support.
_MIN_SPEED = 10
# Gaps count as at least this share of a rounding error, which keeps a division finite.
_MIN_GAP = 1e-3

# The rows of ``Path.by_atom``.
_CORRELATION = 0
_SLOPE = 1
_MAY_JOIN = 2  # This is 1 or 0.
_N_ATOM_ROWS = 3
# The rows of ``Path.by_slot``.
_SIGN = 0
_HALF_SOLVED = 1  # This is inv(L) @ signs, the first half of solving for the direction.
_DIRECTION = 2
_VALUE = 3
_N_SLOT_ROWS = 4


class Margins(NamedTuple):
    """Allowances for rounding, in rounding errors of the row's largest correlation."""

    end: float
    """The path ends when it comes so close to alpha."""
    optimality: float
    """A correlation of the result may exceed alpha by so much."""
    value: float
    """A smaller value counts as zero."""


_USUAL_MARGINS = Margins(end=0.0, optimality=10.0, value=0.0)
_MARGINS_AT_ALPHA_ZERO = Margins(end=100.0, optimality=1000.0, value=1000.0)


class Settings(NamedTuple):
    alpha: float
    non_negative: bool
    max_iter: int
    noise: float
    """The relative size of rounding errors."""
    margins: Margins


class Problem(NamedTuple):
    """A block of rows, and the atoms."""

    products: ndarray
    """The products of the rows with the atoms."""
    atoms: ndarray
    visible: ndarray
    """The rows' mask as ones and zeros. It has no rows if nothing is hidden."""
    ridges: ndarray
    """What is added to each atom's entry on the diagonal of G."""
    has_gram: bool


class Path(NamedTuple):
    """One thread's arrays for following a row's path."""

    by_atom: ndarray
    by_slot: ndarray
    factor: ndarray
    """L, in float64."""
    gram_rows: ndarray
    """The whole Gram matrix G if there is one, and otherwise rows that are filled as atoms join."""
    row_of_slot: ndarray
    """Where in ``gram_rows`` each atom of the support has its row of G."""
    masked_atom: ndarray

    @classmethod
    def of(cls, atoms: ndarray, gram: ndarray | None, n_slots: int) -> "Path":
        n_atoms, n_features = atoms.shape
        return cls(
            by_atom=products.scratch(_N_ATOM_ROWS, n_atoms, atoms.dtype),
            by_slot=np.empty((_N_SLOT_ROWS, n_slots)),
            factor=np.empty((n_slots, n_slots)),
            gram_rows=products.scratch(n_slots, n_atoms, atoms.dtype) if gram is None else gram,
            row_of_slot=np.empty(n_slots, np.int64),
            masked_atom=np.empty((1, n_features), atoms.dtype),
        )


def lasso(
    signals: Tensor,
    dictionary: Tensor,
    mask: Tensor | None,
    l2: Tensor,
    alpha: float,
    non_negative: bool,
    max_iter: int,
) -> tuple[Codes, int]:
    """The lasso's codes, and the number of rows that did not reach the optimum.

    Args:
        signals: (rows, features), on the CPU, and zero where hidden.
        dictionary: (atoms, features), of the same type.
        mask: True where an entry is observed, or None.
        l2: Each atom's weight in the penalty ``l2 * z^2 / 2``, of the same type.
        alpha: The weight of the l1 penalty.
        non_negative: Whether to allow only positive values.
        max_iter: The most changes of a row's support.
    """
    atoms = dictionary.numpy()
    panels = products.pack(atoms)
    ridges = l2.numpy()
    gram = None
    has_enough_rows = _PRODUCTS_PER_PATH * len(signals) > len(atoms)
    if mask is None and has_enough_rows and omp_costs.gram_fits(len(atoms), atoms.dtype):
        gram = products.gram(atoms, panels)
        gram[np.diag_indices(len(atoms))] += ridges

    margins = _MARGINS_AT_ALPHA_ZERO if alpha == 0 else _USUAL_MARGINS
    settings = Settings(alpha, bool(non_negative), max_iter, rounding_noise(dictionary), margins)
    n_slots = min(atoms.shape)
    if ridges.any():
        n_slots = min(len(atoms), max(n_slots, _FIRST_ELASTIC_SLOTS))
    failures_by_block: list[int] = []

    def code_chunk(chunk: Tensor, chunk_mask: Tensor | None) -> Codes:
        x = chunk.numpy()
        visible = x[:0] if chunk_mask is None else chunk_mask.to(chunk).contiguous().numpy()
        codes = Slots.zeros(x, n_slots)
        n_blocks = _BLOCKS_PER_THREAD * threads.count()
        block_rows = max(1, min(products.BLOCK_ROWS, len(x) // n_blocks))

        def work(spans: threads.Spans) -> None:
            block_products = products.scratch(block_rows, len(atoms), atoms.dtype)
            path = Path.of(atoms, gram, n_slots)
            for start, stop in spans:
                products.correlate(x, np.arange(start, stop), panels, 0, block_products)
                problem = Problem(
                    block_products, atoms, visible[start:stop], ridges, gram is not None
                )
                n_failures = _code_block(problem, settings, path, codes.between(start, stop))
                failures_by_block.append(n_failures)

        row_cost = atoms.size + _PRODUCTS_PER_PATH * len(atoms)
        threads.share(work, len(x), block_rows, cost=len(x) * row_cost)
        return Codes(torch.from_numpy(codes.indices), torch.from_numpy(codes.values), len(atoms))

    while True:
        all_codes = in_chunks(code_chunk, signals, mask, n_slots)
        may_need_more_slots = ridges.any() and n_slots < len(atoms)
        if not (may_need_more_slots and any(failures_by_block)):
            return all_codes, sum(failures_by_block)
        if all_codes.values.shape[1] < n_slots / 2:  # Something else has stopped the paths.
            return all_codes, sum(failures_by_block)
        n_slots = min(len(atoms), 2 * n_slots)
        failures_by_block.clear()


@kernel
def _code_block(problem: Problem, settings: Settings, path: Path, codes: Slots) -> int:
    """Code the problem's rows, and return how many did not reach the optimum."""
    n_failures = 0
    for i in range(len(codes.values)):
        support = codes.indices[i]
        _, top_level = scoring.strongest(problem.products, i, np.bool_(True))
        rounding_error = settings.noise * top_level
        _start_path(problem, i, path)

        size = np.intp(0)
        is_finished = top_level <= settings.alpha
        if not is_finished:
            size, is_finished = _follow_path(problem, i, top_level, settings, path, support)
        if not is_finished or not _is_optimal(problem, i, size, rounding_error, settings, path):
            n_failures += 1

        min_value = settings.margins.value * rounding_error
        for k in range(len(support)):
            if k < size and path.by_slot[_VALUE, k] * path.by_slot[_SIGN, k] > min_value:
                codes.values[i, k] = path.by_slot[_VALUE, k]
            else:
                support[k] = 0
    return n_failures


@inlined
def _start_path(problem: Problem, i: int, path: Path) -> None:
    """Begin with an empty support, so that the correlations are row i's products."""
    for j in range(path.by_atom.shape[1]):
        path.by_atom[_CORRELATION, j] = problem.products[i, j]
        path.by_atom[_SLOPE, j] = 0
        path.by_atom[_MAY_JOIN, j] = j < len(problem.atoms)
    if not problem.has_gram:
        for k in range(len(path.row_of_slot)):
            path.row_of_slot[k] = k


@inlined
def _follow_path(
    problem: Problem, i: int, top_level: float, settings: Settings, path: Path, support: ndarray
) -> tuple[np.intp, bool]:
    """Walk from ``top_level`` down to alpha. Returns the support's size, and whether it arrived."""
    by_slot = path.by_slot
    rounding_error = settings.noise * top_level
    size = np.intp(0)
    level = np.float64(top_level)
    distance = 0.0
    for _ in range(settings.max_iter + 1):
        _solve_direction(size, path.factor, by_slot)
        _move_and_set_slopes(path, distance, by_slot[_DIRECTION, :size])
        joining_atom, join_distance = _next_to_join(path.by_atom, level, rounding_error, settings)
        leaving_slot, leave_distance = _next_to_leave(by_slot, size)
        if size == len(support):
            join_distance = np.inf

        distance = min(join_distance, leave_distance)
        arrives = distance >= level - settings.alpha - settings.margins.end * rounding_error
        if arrives:
            distance = level - settings.alpha
        level -= distance
        for k in range(size):
            by_slot[_VALUE, k] += distance * by_slot[_DIRECTION, k]

        if arrives:
            return size, True
        if distance == leave_distance:
            size = _leave(leaving_slot, support, size, len(problem.atoms), path)
        else:
            _fetch_gram_row(problem, i, joining_atom, size, path)
            size = _join(joining_atom, distance, support, size, settings.noise, path)
    return size, False


@loop
def _solve_direction(size: int, factor: ndarray, by_slot: ndarray) -> None:
    """Solve ``L' direction = inv(L) @ signs`` by back substitution."""
    for k in range(size):
        by_slot[_DIRECTION, k] = by_slot[_HALF_SOLVED, k]
    for k in range(size - 1, -1, -1):
        entry = by_slot[_DIRECTION, k] / factor[k, k]
        by_slot[_DIRECTION, k] = entry
        for j in range(k):
            by_slot[_DIRECTION, j] -= entry * factor[k, j]


@loop
def _move_and_set_slopes(path: Path, distance: float, weights: ndarray) -> None:
    """``correlations -= distance * slopes``, and then ``slopes = weights @ G[S]``, in one pass.

    The correlations thus catch up with each walk at the start of the next turn.
    """
    by_atom = path.by_atom
    n_lanes = lanes(by_atom)
    minus_distance = splat(-distance, by_atom)
    for first in range(0, by_atom.shape[1] - n_lanes, STRIP_VECTORS * n_lanes):
        new_slopes = four_zeros(by_atom)
        for k in range(len(weights)):
            gram_strip = load_strip(path.gram_rows, path.row_of_slot[k], first)
            new_slopes = fma_four(splat(weights[k], by_atom), gram_strip, new_slopes)

        column = first
        for new_slope in new_slopes:
            old_slope = load(by_atom, _SLOPE, column)
            moved = fma(minus_distance, old_slope, load(by_atom, _CORRELATION, column))
            store(by_atom, _CORRELATION, column, moved)
            store(by_atom, _SLOPE, column, new_slope)
            column += n_lanes


@loop
def _next_to_join(
    by_atom: ndarray, level: float, rounding_error: float, settings: Settings
) -> tuple[int, float]:
    """The atom whose correlation c first meets the falling level, and the distance until then.

    The gap ``level - c`` closes at the speed ``1 - slope``, and the gap ``level + c`` at
    ``1 + slope``. The first to close has the highest rate, which is its speed over its gap.
    """
    ones = splat(1.0, by_atom)
    zeros = splat(0.0, by_atom)
    levels = splat(level, by_atom)
    min_speed = splat(_MIN_SPEED * settings.noise, by_atom)
    min_gap = splat(_MIN_GAP * rounding_error, by_atom)
    allows_negative = splat(not settings.non_negative, by_atom)

    best_rates = zeros
    best_columns = zeros
    for column in range(0, by_atom.shape[1] - lanes(by_atom), lanes(by_atom)):
        correlation = load(by_atom, _CORRELATION, column)
        slope = load(by_atom, _SLOPE, column)
        may_join = load(by_atom, _MAY_JOIN, column)
        may_join_negative = simd.multiply(may_join, allows_negative)
        as_positive = (simd.subtract(ones, slope), simd.subtract(levels, correlation), may_join)
        as_negative = (simd.add(ones, slope), simd.add(levels, correlation), may_join_negative)
        for speed, gap, is_allowed in (as_positive, as_negative):
            allowed_speed = if_greater(speed, min_speed, simd.multiply(speed, is_allowed), zeros)
            rates = simd.divide(allowed_speed, simd.maximum(gap, min_gap))
            best_rates, best_columns = scoring.update_argmax(
                best_rates, best_columns, rates, column
            )

    atom, rate = scoring.finish_argmax(best_rates, best_columns)
    distance = 1 / np.float64(rate) if rate > 0 else np.inf
    return atom, distance


@loop
def _next_to_leave(by_slot: ndarray, size: int) -> tuple[int, float]:
    """The slot whose value first reaches zero, and the distance until then, or infinity."""
    first_slot = 0
    least_distance = np.inf
    for k in range(size):
        if by_slot[_DIRECTION, k] * by_slot[_SIGN, k] < 0:
            distance = max(-by_slot[_VALUE, k] / by_slot[_DIRECTION, k], 0.0)
            if distance < least_distance:
                first_slot = k
                least_distance = distance
    return first_slot, least_distance


@loop
def _fetch_gram_row(problem: Problem, i: int, atom: int, slot: int, path: Path) -> None:
    """Give the slot the atom's row of G, computed on row i's visible entries if G is not stored."""
    if problem.has_gram:
        path.row_of_slot[slot] = atom
        return

    atoms = problem.atoms
    for f in range(atoms.shape[1]):
        visibility = problem.visible[i, f] if len(problem.visible) else atoms.dtype.type(1)
        path.masked_atom[0, f] = atoms[atom, f] * visibility
    row = path.row_of_slot[slot]
    for j in range(len(atoms)):
        path.gram_rows[row, j] = dot(path.masked_atom, 0, atoms, j)
    for j in range(len(atoms), path.gram_rows.shape[1]):
        path.gram_rows[row, j] = 0
    path.gram_rows[row, atom] += problem.ridges[atom]


@loop
def _join(atom: int, distance: float, support: ndarray, size: int, noise: float, path: Path) -> int:
    """Add the atom to the support and a row to L, unless the support spans it. Returns the size.

    ``distance`` is that of the last walk, which the stored correlations do not yet include.
    """
    by_slot = path.by_slot
    factor = path.factor
    is_positive = path.by_atom[_CORRELATION, atom] > distance * path.by_atom[_SLOPE, atom]
    sign = 1.0 if is_positive else -1.0
    path.by_atom[_MAY_JOIN, atom] = 0

    # The new row of L solves L @ row = G[S, atom], by forward substitution.
    gram_row = path.row_of_slot[size]
    squared_length = np.float64(path.gram_rows[gram_row, atom])
    pivot = squared_length
    half_solved = sign
    for k in range(size):
        entry = np.float64(path.gram_rows[gram_row, support[k]])
        for j in range(k):
            entry -= factor[k, j] * factor[size, j]
        entry /= factor[k, k]
        factor[size, k] = entry
        pivot -= entry * entry
        half_solved -= entry * by_slot[_HALF_SOLVED, k]
    if pivot <= noise * squared_length:
        return size

    factor[size, size] = np.sqrt(pivot)
    support[size] = atom
    by_slot[_SIGN, size] = sign
    by_slot[_VALUE, size] = 0
    by_slot[_HALF_SOLVED, size] = half_solved / factor[size, size]
    return size + 1


@loop
def _leave(slot: int, support: ndarray, size: int, n_atoms: int, path: Path) -> int:
    """Remove a slot's atom from the support and its row from L, and return the new size."""
    new_size = size - 1
    freed_row = path.row_of_slot[slot]
    for k in range(slot, new_size):
        support[k] = support[k + 1]
        path.row_of_slot[k] = path.row_of_slot[k + 1]
        path.by_slot[_SIGN, k] = path.by_slot[_SIGN, k + 1]
        path.by_slot[_VALUE, k] = path.by_slot[_VALUE, k + 1]
        for j in range(k + 2):
            path.factor[k, j] = path.factor[k + 1, j]
    path.row_of_slot[new_size] = freed_row

    # Each row that moved up has one entry above the diagonal, which a Givens rotation removes.
    for k in range(slot, new_size):
        length = np.sqrt(path.factor[k, k] ** 2 + path.factor[k, k + 1] ** 2)
        cos = path.factor[k, k] / length
        sin = path.factor[k, k + 1] / length
        for row in range(k, new_size):
            _rotate(path.factor, row, k, cos, sin)
        _rotate(path.by_slot, _HALF_SOLVED, k, cos, sin)

    # Atoms that the old support spanned may join again.
    for j in range(n_atoms):
        path.by_atom[_MAY_JOIN, j] = 1
    for k in range(new_size):
        path.by_atom[_MAY_JOIN, support[k]] = 0
    return new_size


@inlined
def _rotate(matrix: ndarray, row: int, k: int, cos: float, sin: float) -> None:
    """Apply a Givens rotation to the entries k and k + 1 of a row."""
    a = matrix[row, k]
    b = matrix[row, k + 1]
    matrix[row, k] = cos * a + sin * b
    matrix[row, k + 1] = cos * b - sin * a


@inlined
def _is_optimal(
    problem: Problem, i: int, size: int, rounding_error: float, settings: Settings, path: Path
) -> bool:
    """Whether no correlation exceeds alpha, when they are computed afresh as ``x D' - z G[S]``.

    Rounding errors may have led the path astray. ``z G[S]`` overwrites the slopes.
    """
    _move_and_set_slopes(path, 0.0, path.by_slot[_VALUE, :size])
    limit = (
        _MAX_RELATIVE_CORRELATION * settings.alpha + settings.margins.optimality * rounding_error
    )
    n_violations = 0
    for j in range(path.by_atom.shape[1] - lanes(path.by_atom)):
        correlation = problem.products[i, j] - path.by_atom[_SLOPE, j]
        score = correlation if settings.non_negative else abs(correlation)
        if not score <= limit:
            n_violations += 1
    return n_violations == 0
