"""The lasso, ``argmin |x - z D|^2 / 2 + alpha |z|_1``, by following its path as the penalty falls.

At the penalty *level*, the residual's correlation with each atom of the support S is ``+-level``,
and no other is larger. As the level falls by t, the solution moves in a straight line:

    z[S]         += t * direction,    where G[S, S] @ direction = signs
    correlations -= t * slopes,       where slopes = direction @ G[S]

Each turn walks until an atom's correlation meets the level and it joins, a value reaches zero and
its atom leaves, or the level is alpha. The Cholesky factor L of G[S, S] is updated as S changes.

The elastic net is the same problem, with its l2 added to the diagonal of G. The path sees only a
list of *candidates*, which ``lasso_cpu`` chooses among the atoms, and numbers them by that list.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import products, scoring, simd
from cdl_lightning.kernels.jit import inlined, loop
from cdl_lightning.kernels.rowwise import copy_masked, dot
from cdl_lightning.kernels.simd import fma, if_greater, lanes, load, splat, store
from cdl_lightning.kernels.strips import STRIP_VECTORS, combine_strips

# An atom that nears the level more slowly than so many rounding errors is tied with the support.
_MIN_SPEED = 10
# Gaps count as at least this share of a rounding error, which keeps a division finite.
_MIN_GAP = 1e-3

# The rows of ``Path.by_candidate``.
CORRELATION = 0
SLOPE = 1
MAY_JOIN = 2  # This is 1 or 0.
_N_CANDIDATE_ROWS = 3
# The rows of ``Path.by_slot``.
SIGN = 0
_HALF_SOLVED = 1  # This is inv(L) @ signs, the first half of solving for the direction.
_DIRECTION = 2
VALUE = 3
_INVERSE_DIAGONAL = 4  # That of L. Each step of a substitution would wait for a division.
_N_SLOT_ROWS = 5


class Margins(NamedTuple):
    """Allowances for rounding, in rounding errors of the row's largest correlation."""

    end: float
    """The path ends when it comes so close to alpha."""
    optimality: float
    """A correlation of the result may exceed alpha by so much."""
    value: float
    """A smaller value counts as zero."""


class Settings(NamedTuple):
    alpha: float
    non_negative: bool
    max_iter: int
    noise: float
    """The relative size of rounding errors."""
    margins: Margins
    screens: bool
    """If False, every atom is a candidate from the start, under its own number."""


class Problem(NamedTuple):
    """A block of rows, and the atoms."""

    products: ndarray
    """The products of the rows with the atoms."""
    atoms: ndarray
    visible: ndarray
    """The rows' mask as ones and zeros. It has no rows if nothing is hidden."""
    ridges: ndarray
    """What is added to each atom's entry on the diagonal of G."""
    gram: ndarray
    """G, padded as the products are. It has no rows if it is not stored."""


class Path(NamedTuple):
    """One thread's arrays for following a row's path."""

    candidates: ndarray
    """The atom that each candidate is. It has one spare entry."""
    by_candidate: ndarray
    by_slot: ndarray
    factor: ndarray
    """L, in float64."""
    gram_rows: ndarray
    """The candidates' columns of G: the stored matrix, or rows that are filled as atoms join."""
    row_of_slot: ndarray
    """Where in ``gram_rows`` each atom of the support has its row of G."""
    signal: ndarray
    """Room for one vector of features."""

    @classmethod
    def of(cls, atoms: ndarray, gram: ndarray, n_slots: int, screens: bool) -> "Path":
        n_atoms, n_features = atoms.shape
        reads_gram = len(gram) and not screens
        return cls(
            candidates=np.empty(n_atoms + 1, np.int64),
            by_candidate=products.scratch(_N_CANDIDATE_ROWS, n_atoms, atoms.dtype),
            by_slot=np.empty((_N_SLOT_ROWS, n_slots)),
            factor=np.empty((n_slots, n_slots)),
            gram_rows=gram if reads_gram else products.scratch(n_slots, n_atoms, atoms.dtype),
            row_of_slot=np.empty(n_slots, np.int64),
            signal=np.empty((1, n_features), atoms.dtype),
        )


class Stretch(NamedTuple):
    """A part of one row's path, along which the candidates stay the same."""

    row: int
    n_candidates: int
    first_level: float
    last_level: float
    rounding_error: float
    """That of the row's largest correlation."""


@inlined
def follow(
    problem: Problem,
    stretch: Stretch,
    settings: Settings,
    path: Path,
    support: ndarray,
    size: int,
    changes_left: int,
) -> tuple[int, int]:
    """Walk the stretch, from a support of ``size`` candidates.

    Returns the new size, and the changes of the support that are left: -1 if they did not suffice.
    """
    by_slot = path.by_slot
    width = whole_strips(stretch.n_candidates, path)
    level = stretch.first_level
    near_end = stretch.last_level + settings.margins.end * stretch.rounding_error
    distance = 0.0
    while changes_left >= 0:
        _solve_direction(size, path.factor, by_slot)
        _move_and_set_slopes(path, width, distance, by_slot[_DIRECTION, :size])
        joiner, join_distance = _next_to_join(
            path.by_candidate, width, level, stretch.rounding_error, settings
        )
        leaving_slot, leave_distance = _next_to_leave(by_slot, size)
        if size == len(support):
            join_distance = np.inf

        distance = min(join_distance, leave_distance)
        arrives = distance >= level - near_end
        if arrives:
            distance = level - stretch.last_level
        level -= distance
        for k in range(size):
            by_slot[VALUE, k] += distance * by_slot[_DIRECTION, k]

        if arrives:
            break
        if not distance < np.inf:  # An overflow has spoilt the path.
            return size, -1
        if distance == leave_distance:
            size = _leave(leaving_slot, support, size, stretch.n_candidates, path)
        else:
            if len(problem.gram) and not settings.screens:
                path.row_of_slot[size] = joiner
            else:
                fill_gram_row(problem, stretch, joiner, size, np.intp(0), path)
            size = _join(joiner, distance, support, size, settings.noise, path)
        changes_left -= 1
    return size, changes_left


@loop
def whole_strips(n_columns: int, path: Path) -> int:
    """``n_columns``, rounded up to the unit in which the loops pass over the candidates."""
    return n_columns + -n_columns % (STRIP_VECTORS * lanes(path.by_candidate))


@loop
def _solve_direction(size: int, factor: ndarray, by_slot: ndarray) -> None:
    """Solve ``L' direction = inv(L) @ signs`` by back substitution."""
    for k in range(size):
        by_slot[_DIRECTION, k] = by_slot[_HALF_SOLVED, k]
    for k in range(size - 1, -1, -1):
        entry = by_slot[_DIRECTION, k] * by_slot[_INVERSE_DIAGONAL, k]
        by_slot[_DIRECTION, k] = entry
        for j in range(k):
            by_slot[_DIRECTION, j] -= entry * factor[k, j]


@loop
def _move_and_set_slopes(path: Path, width: int, distance: float, weights: ndarray) -> None:
    """``correlations -= distance * slopes``, and then ``slopes = weights @ G[S]``, in one pass.

    The correlations thus catch up with each walk at the start of the next turn.
    """
    by_candidate = path.by_candidate
    n_lanes = lanes(by_candidate)
    minus_distance = splat(-distance, by_candidate)
    for first in range(0, width, STRIP_VECTORS * n_lanes):
        new_slopes = combine_strips(weights, path.gram_rows, path.row_of_slot, first)
        column = first
        for new_slope in new_slopes:
            old_slope = load(by_candidate, SLOPE, column)
            moved = fma(minus_distance, old_slope, load(by_candidate, CORRELATION, column))
            store(by_candidate, CORRELATION, column, moved)
            store(by_candidate, SLOPE, column, new_slope)
            column += n_lanes


@loop
def _next_to_join(
    by_candidate: ndarray, width: int, level: float, rounding_error: float, settings: Settings
) -> tuple[int, float]:
    """The candidate whose correlation c first meets the falling level, and the distance to that.

    The gap ``level - c`` closes at the speed ``1 - slope``, and the gap ``level + c`` at
    ``1 + slope``. The first to close has the highest rate, which is its speed over its gap.
    """
    ones = splat(1.0, by_candidate)
    zeros = splat(0.0, by_candidate)
    levels = splat(level, by_candidate)
    min_speed = splat(_MIN_SPEED * settings.noise, by_candidate)
    min_gap = splat(_MIN_GAP * rounding_error, by_candidate)
    allows_negative = splat(not settings.non_negative, by_candidate)

    best_rates = zeros
    best_columns = zeros
    for column in range(0, width, lanes(by_candidate)):
        correlation = load(by_candidate, CORRELATION, column)
        slope = load(by_candidate, SLOPE, column)
        may_join = load(by_candidate, MAY_JOIN, column)
        may_join_negative = simd.multiply(may_join, allows_negative)
        as_positive = (simd.subtract(ones, slope), simd.subtract(levels, correlation), may_join)
        as_negative = (simd.add(ones, slope), simd.add(levels, correlation), may_join_negative)
        for speed, gap, is_allowed in (as_positive, as_negative):
            allowed_speed = if_greater(speed, min_speed, simd.multiply(speed, is_allowed), zeros)
            rates = simd.divide(allowed_speed, simd.maximum(gap, min_gap))
            best_rates, best_columns = scoring.update_argmax(
                best_rates, best_columns, rates, column
            )

    candidate, rate = scoring.finish_argmax(best_rates, best_columns)
    distance = 1 / np.float64(rate) if rate > 0 else np.inf
    return candidate, distance


@loop
def _next_to_leave(by_slot: ndarray, size: int) -> tuple[int, float]:
    """The slot whose value first reaches zero, and the distance until then, or infinity."""
    first_slot = 0
    least_distance = np.inf
    for k in range(size):
        if by_slot[_DIRECTION, k] * by_slot[SIGN, k] < 0:
            distance = max(-by_slot[VALUE, k] / by_slot[_DIRECTION, k], 0.0)
            if distance < least_distance:
                first_slot = k
                least_distance = distance
    return first_slot, least_distance


@loop
def fill_gram_row(
    problem: Problem, stretch: Stretch, candidate: int, slot: int, first: int, path: Path
) -> None:
    """Give the slot the candidate's row of G, from the column of the candidate ``first`` on.

    If G is not stored, it is computed on the row's visible entries.
    """
    atom = path.candidates[candidate]
    row = np.uintp(path.row_of_slot[slot])
    if len(problem.gram):
        for j in range(first, stretch.n_candidates):
            other = np.uintp(path.candidates[np.uintp(j)])
            path.gram_rows[row, np.uintp(j)] = problem.gram[np.uintp(atom), other]
    else:
        one = problem.atoms.dtype.type(1)
        copy_masked(problem.atoms, atom, one, problem.visible, stretch.row, path.signal, 0)
        for j in range(first, stretch.n_candidates):
            path.gram_rows[row, j] = dot(path.signal, 0, problem.atoms, path.candidates[j])
        if candidate >= first:
            path.gram_rows[row, candidate] += problem.ridges[atom]
    for j in range(stretch.n_candidates, whole_strips(stretch.n_candidates, path)):
        path.gram_rows[row, j] = 0


@loop
def _join(
    candidate: int, distance: float, support: ndarray, size: int, noise: float, path: Path
) -> int:
    """Add the candidate to the support and a row to L, unless it is spanned. Returns the size.

    ``distance`` is that of the last walk, which the stored correlations do not yet include.
    """
    by_slot = path.by_slot
    factor = path.factor
    is_positive = (
        path.by_candidate[CORRELATION, candidate] > distance * path.by_candidate[SLOPE, candidate]
    )
    sign = 1.0 if is_positive else -1.0
    path.by_candidate[MAY_JOIN, candidate] = 0

    # The new row of L solves L @ row = G[S, candidate], by forward substitution.
    gram_row = path.row_of_slot[size]
    squared_length = np.float64(path.gram_rows[gram_row, candidate])
    pivot = squared_length
    half_solved = sign
    for k in range(size):
        entry = np.float64(path.gram_rows[gram_row, support[k]])
        for j in range(k):
            entry -= factor[k, j] * factor[size, j]
        entry *= by_slot[_INVERSE_DIAGONAL, k]
        factor[size, k] = entry
        pivot -= entry * entry
        half_solved -= entry * by_slot[_HALF_SOLVED, k]
    if pivot <= noise * squared_length:
        return size

    factor[size, size] = np.sqrt(pivot)
    by_slot[_INVERSE_DIAGONAL, size] = 1 / factor[size, size]
    support[size] = candidate
    by_slot[SIGN, size] = sign
    by_slot[VALUE, size] = 0
    by_slot[_HALF_SOLVED, size] = half_solved / factor[size, size]
    return size + 1


@loop
def _leave(slot: int, support: ndarray, size: int, n_candidates: int, path: Path) -> int:
    """Remove a slot's atom from the support and its row from L, and return the new size."""
    new_size = size - 1
    freed_row = path.row_of_slot[slot]
    for k in range(slot, new_size):
        support[k] = support[k + 1]
        path.row_of_slot[k] = path.row_of_slot[k + 1]
        path.by_slot[SIGN, k] = path.by_slot[SIGN, k + 1]
        path.by_slot[VALUE, k] = path.by_slot[VALUE, k + 1]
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
        path.by_slot[_INVERSE_DIAGONAL, k] = 1 / path.factor[k, k]

    # Atoms that the old support spanned may join again.
    for j in range(n_candidates):
        path.by_candidate[MAY_JOIN, j] = 1
    for k in range(new_size):
        path.by_candidate[MAY_JOIN, support[k]] = 0
    return new_size


@inlined
def _rotate(matrix: ndarray, row: int, k: int, cos: float, sin: float) -> None:
    """Apply a Givens rotation to the entries k and k + 1 of a row."""
    a = matrix[row, k]
    b = matrix[row, k + 1]
    matrix[row, k] = cos * a + sin * b
    matrix[row, k + 1] = cos * b - sin * a
