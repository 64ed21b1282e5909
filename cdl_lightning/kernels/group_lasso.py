"""The group lasso, ``argmin |x - z D|^2 / 2 + alpha * sum of |z[group]|``, on the CPU.

The solver is block coordinate descent. Each group's atoms have been made orthogonal by a rotation,
which changes no group's norm. So with L the atoms' squared lengths and c their products with the
residual that leaves the group out, the best values are ``z = c * t / (L * t + alpha)``. Their norm
t is zero if ``|c| <= alpha``, and otherwise solves ``sum((c / (L * t + alpha))^2) = 1``.

A sweep over all groups is followed by sweeps over those in use, whose results are extrapolated by
Anderson's method (Bertrand and Massias, 2021). Where the atoms are alike or alpha is tiny, sweeps
creep; so whenever they have cost as much as a step of Newton's method, one is taken.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import threads
from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.pursuit import back_substitute
from cdl_lightning.kernels.rowwise import copy_row, dot, energy

# An extrapolation combines so many sweeps.
_HISTORY = 5
# After at most so many extrapolations, all groups are looked at again.
_ROUNDS_BETWEEN_FULL_SWEEPS = 2
# The penalty starts at this share of the longest atom's length.
_FIRST_LEVEL = 0.1
# Each level is this share of the one before.
_LEVEL_FACTOR = 0.3
# Before the last level, the tolerance is this share of the level.
_ROUGH_TOLERANCE = 0.01
# The search for a group's norm ends after so many steps, or once a step is this share of the norm.
_MOST_NORM_STEPS = 30
_NORM_TOLERANCE = 0.01
# The diagonal of Anderson's equations grows by this share, since the steps may be nearly parallel.
_ANDERSON_RIDGE = 1e-10
# Newton's method is left out beyond this many atoms in use.
_MOST_NEWTON_ATOMS = 1024
# Its step is halved at most so often.
_HALVINGS = 20
# A pivot counts as at least this share of its diagonal entry.
_LEAST_PIVOT = 1e-7
# This stands in for a square of zero, by whose root nothing can be divided.
_TINY = 1e-60
_ROWS_PER_SPAN = 16
# About so many products with all atoms make up the cost of a row.
_PRODUCTS_PER_ROW = 30

# The rows of ``Work.values`` and of ``Work.residuals``, after the ``_HISTORY + 1`` of the history.
_PRESENT = _HISTORY + 1
_TRIAL = _HISTORY + 2


class Blocks(NamedTuple):
    """The atoms, sorted by group and orthogonal within each."""

    atoms: ndarray
    squared_lengths: ndarray
    starts: ndarray
    """Group g has the atoms from ``starts[g]`` to ``starts[g + 1]``."""
    longest: float
    """The largest length of an atom."""


class Settings(NamedTuple):
    alpha: float
    tolerance: float
    """A row is done once a full sweep moves ``z D`` by at most this share of the row's length."""
    max_sweeps: int


class Work(NamedTuple):
    """One thread's arrays."""

    values: ndarray
    """Versions of one row's code: those of the history, the present one and a trial."""
    residuals: ndarray
    """The residual of each of those."""
    targets: ndarray
    """The products c of one group."""
    used_groups: ndarray
    system: ndarray
    """Anderson's equations, with their right side as the last column."""
    used_atoms: ndarray
    hessian: ndarray
    """Newton's equations, with their right side as the row after the last."""


def solve(x: ndarray, blocks: Blocks, settings: Settings) -> tuple[ndarray, int]:
    """The dense codes on the blocks' atoms, and the number of rows that did not converge."""
    n_atoms, n_features = blocks.atoms.shape
    codes = np.empty((len(x), n_atoms), x.dtype)
    n_unknowns = min(n_atoms, _MOST_NEWTON_ATOMS)
    failures_by_span: list[int] = []

    def work(spans: threads.Spans) -> None:
        arrays = Work(
            values=np.zeros((_TRIAL + 1, n_atoms), x.dtype),
            residuals=np.zeros((_TRIAL + 1, n_features), x.dtype),
            targets=np.empty(n_atoms, x.dtype),
            used_groups=np.empty(len(blocks.starts), np.int64),
            system=np.empty((_HISTORY, _HISTORY + 1)),
            used_atoms=np.empty(n_atoms, np.int64),
            hessian=np.empty((n_unknowns + 1, n_unknowns)),
        )
        for start, stop in spans:
            n_failures = _solve_rows(x[start:stop], blocks, settings, arrays, codes[start:stop])
            failures_by_span.append(n_failures)

    cost = _PRODUCTS_PER_ROW * len(x) * blocks.atoms.size
    threads.share(work, len(x), _ROWS_PER_SPAN, cost)
    return codes, sum(failures_by_span)


@kernel
def _solve_rows(x: ndarray, blocks: Blocks, settings: Settings, work: Work, codes: ndarray) -> int:
    """Each row is solved at length 1, so that no square leaves the float's range."""
    n_failures = 0
    for i in range(len(x)):
        length = np.sqrt(energy(x, i))
        for f in range(x.shape[1]):
            work.residuals[_PRESENT, f] = x[i, f] / length if length > 0 else 0
        for j in range(codes.shape[1]):
            work.values[_PRESENT, j] = 0
        if length > 0 and not _follow_levels(blocks, settings.alpha / length, settings, work):
            n_failures += 1
        for j in range(codes.shape[1]):
            codes[i, j] = length * work.values[_PRESENT, j]
    return n_failures


@loop
def _follow_levels(blocks: Blocks, alpha: float, settings: Settings, work: Work) -> bool:
    """Solve roughly for falling penalties, each from the last, and then for alpha.

    From zeros, a tiny alpha would take very many sweeps. Returns whether the last descent ended.
    """
    level = _FIRST_LEVEL * blocks.longest
    while True:
        is_last = level * _LEVEL_FACTOR <= alpha
        tolerance = settings.tolerance
        if not is_last:
            tolerance = max(tolerance, _ROUGH_TOLERANCE * level / blocks.longest)
        penalty = alpha if is_last else level
        has_ended = _descend(blocks, penalty, tolerance**2, settings.max_sweeps, work)
        if is_last:
            return has_ended
        level *= _LEVEL_FACTOR


@loop
def _descend(
    blocks: Blocks, alpha: float, least_change: float, max_sweeps: int, work: Work
) -> bool:
    """Sweep until a full sweep changes next to nothing, and say whether one did."""
    sweeps_per_turn = 1 + _ROUNDS_BETWEEN_FULL_SWEEPS * _HISTORY
    sweeps_since_newton = 0
    for _ in range(0, max_sweeps, sweeps_per_turn):
        change = 0.0
        n_used = 0
        for group in range(len(blocks.starts) - 1):
            group_change, norm = _update_group(blocks, group, alpha, work)
            change += group_change
            if norm > 0:
                work.used_groups[n_used] = group
                n_used += 1
        if change <= least_change:
            return True

        used_groups = work.used_groups[:n_used]
        for _ in range(_ROUNDS_BETWEEN_FULL_SWEEPS):
            if _sweep_used_groups(blocks, used_groups, alpha, least_change, work):
                break
            _extrapolate(blocks, used_groups, alpha, work)

        sweeps_since_newton += sweeps_per_turn
        size = _list_atoms(blocks, used_groups, work.used_atoms)
        # So many sweeps over the used atoms cost as much as a step of Newton's method.
        newton_sweeps = size * (1 + size / blocks.atoms.shape[1]) / 2
        if newton_sweeps <= sweeps_since_newton and size <= _MOST_NEWTON_ATOMS:
            _newton_step(blocks, used_groups, size, alpha, work)
            sweeps_since_newton = 0
    return False


@loop
def _sweep_used_groups(
    blocks: Blocks, used_groups: ndarray, alpha: float, least_change: float, work: Work
) -> bool:
    """Fill the history, unless the values settle first. Says whether they did."""
    for sweep in range(_HISTORY + 1):
        if sweep:
            change = 0.0
            for group in used_groups:
                change += _update_group(blocks, group, alpha, work)[0]
            if change <= least_change:
                return True
        copy_row(work.values, _PRESENT, work.values, sweep)
        copy_row(work.residuals, _PRESENT, work.residuals, sweep)
    return False


@loop
def _update_group(blocks: Blocks, group: int, alpha: float, work: Work) -> tuple[float, float]:
    """Give the group its best values. Returns the squared change of ``z D``, and their norm."""
    members = range(blocks.starts[group], blocks.starts[group + 1])
    values = work.values
    target_energy = 0.0
    old_energy = 0.0
    for j in members:
        own_part = blocks.squared_lengths[j] * values[_PRESENT, j]
        work.targets[j] = dot(work.residuals, _PRESENT, blocks.atoms, j) + own_part
        target_energy += work.targets[j] ** 2
        old_energy += np.float64(values[_PRESENT, j]) ** 2

    norm = 0.0
    if target_energy > alpha**2:
        norm = _best_norm(blocks, group, alpha, np.sqrt(old_energy), work.targets)
    if norm == 0 and old_energy == 0:
        return 0.0, 0.0

    change = 0.0
    for j in members:
        value = values.dtype.type(
            work.targets[j] * norm / (blocks.squared_lengths[j] * norm + alpha)
        )
        step = value - values[_PRESENT, j]
        values[_PRESENT, j] = value
        change += blocks.squared_lengths[j] * step * step
        for f in range(work.residuals.shape[1]):
            work.residuals[_PRESENT, f] -= step * blocks.atoms[j, f]
    return change, norm


@loop
def _best_norm(blocks: Blocks, group: int, alpha: float, guess: float, targets: ndarray) -> float:
    """The root t, by Newton's method on ``sum((c / (L t + alpha))^2) ^ -1/2``, a near line."""
    norm = guess
    for _ in range(_MOST_NORM_STEPS):
        total = 0.0
        slope = 0.0
        for j in range(blocks.starts[group], blocks.starts[group + 1]):
            inverse = 1 / (blocks.squared_lengths[j] * norm + alpha)
            term = (targets[j] * inverse) ** 2
            total += term
            slope += term * inverse * blocks.squared_lengths[j]
        step = total * (np.sqrt(total) - 1) / slope
        norm = max(norm + step, 0.0)
        # The next step would be about the square of this one, and later sweeps take it.
        if abs(step) <= _NORM_TOLERANCE * norm:
            break
    return norm


@loop
def _extrapolate(blocks: Blocks, used_groups: ndarray, alpha: float, work: Work) -> None:
    """Take the mix of the history whose steps cancel best, if it has a lower objective."""
    if not _solve_for_mix(work):
        return
    for history in (work.values, work.residuals):
        for j in range(history.shape[1]):
            history[_TRIAL, j] = history[_PRESENT, j]
        for sweep in range(1, _HISTORY):
            share = history.dtype.type(work.system[sweep - 1, _HISTORY])
            for j in range(history.shape[1]):
                history[_TRIAL, j] += share * (history[sweep, j] - history[_PRESENT, j])
    _take_trial_if_better(blocks, used_groups, alpha, work)


@loop
def _solve_for_mix(work: Work) -> bool:
    """Leave in the system's last column the shares, of sum 1, whose mix of the steps is shortest.

    They are in proportion to ``inv(S S') @ ones``, for the residual's steps S. Returns False if
    that matrix is singular.
    """
    system = work.system
    residuals = work.residuals
    for a in range(_HISTORY):
        for b in range(a + 1):
            product = 0.0
            for f in range(residuals.shape[1]):
                step = np.float64(residuals[a + 1, f] - residuals[a, f])
                product += step * (residuals[b + 1, f] - residuals[b, f])
            system[a, b] = system[b, a] = product
        system[a, a] *= 1 + _ANDERSON_RIDGE
        system[a, _HISTORY] = 1

    for a in range(_HISTORY):  # This is Gauss-Jordan elimination.
        if not system[a, a] > 0:
            return False
        for b in range(_HISTORY):
            factor = system[b, a] / system[a, a] if b != a else 0.0
            for column in range(a, _HISTORY + 1):
                system[b, column] -= factor * system[a, column]
    total = 0.0
    for a in range(_HISTORY):
        system[a, _HISTORY] /= system[a, a]
        total += system[a, _HISTORY]
    for a in range(_HISTORY):
        system[a, _HISTORY] /= total
    return True


@loop
def _list_atoms(blocks: Blocks, groups: ndarray, out: ndarray) -> int:
    """List the groups' atoms in ``out``, and count them."""
    size = 0
    for group in groups:
        for j in range(blocks.starts[group], blocks.starts[group + 1]):
            out[size] = j
            size += 1
    return size


@loop
def _newton_step(blocks: Blocks, used_groups: ndarray, size: int, alpha: float, work: Work) -> None:
    """Move the used atoms' values along Newton's direction, as far as lowers the objective."""
    _set_newton_equations(blocks, used_groups, size, alpha, work)
    _solve_by_cholesky(work.hessian, size)
    share = 1.0
    for _ in range(_HALVINGS):
        copy_row(work.values, _PRESENT, work.values, _TRIAL)
        copy_row(work.residuals, _PRESENT, work.residuals, _TRIAL)
        for a in range(size):
            step = work.values.dtype.type(share * work.hessian[size, a])
            work.values[_TRIAL, work.used_atoms[a]] += step
            for f in range(work.residuals.shape[1]):
                work.residuals[_TRIAL, f] -= step * blocks.atoms[work.used_atoms[a], f]
        if _take_trial_if_better(blocks, used_groups, alpha, work):
            return
        share /= 2


@loop
def _set_newton_equations(
    blocks: Blocks, used_groups: ndarray, size: int, alpha: float, work: Work
) -> None:
    """For values z = t u in a group, the penalty adds ``alpha (I - u' u) / t`` to the Gram matrix.

    The right side is ``r D' - alpha u``. Only the lower triangle is set.
    """
    hessian = work.hessian
    for a in range(size):
        hessian[size, a] = dot(work.residuals, _PRESENT, blocks.atoms, work.used_atoms[a])
        for b in range(a + 1):
            hessian[a, b] = dot(blocks.atoms, work.used_atoms[a], blocks.atoms, work.used_atoms[b])

    first = 0
    for group in used_groups:
        values = work.values[_PRESENT, blocks.starts[group] : blocks.starts[group + 1]]
        squared_norm = _TINY  # A group that has just become zero is then held there.
        for value in values:
            squared_norm += np.float64(value) ** 2
        stiffness = alpha / np.sqrt(squared_norm)
        for a in range(len(values)):
            hessian[size, first + a] -= stiffness * values[a]
            for b in range(a + 1):
                along = np.float64(values[a]) * values[b] / squared_norm
                hessian[first + a, first + b] += stiffness * ((a == b) - along)
        first += len(values)


@loop
def _solve_by_cholesky(matrix: ndarray, size: int) -> None:
    """Replace the right side in row ``size`` by the solution, and the triangle by its factor.

    Treating the right side as one more row of the factor is the forward substitution.
    """
    for a in range(size + 1):
        for b in range(min(a + 1, size)):
            entry = matrix[a, b]
            for k in range(b):
                entry -= matrix[a, k] * matrix[b, k]
            if a == b:
                matrix[a, a] = 1 / np.sqrt(max(entry, _LEAST_PIVOT * matrix[a, a], _TINY))
            else:
                matrix[a, b] = entry * matrix[b, b]
    back_substitute(matrix, np.intp(0), size, matrix, size)


@loop
def _take_trial_if_better(blocks: Blocks, used_groups: ndarray, alpha: float, work: Work) -> bool:
    is_better = _objective_change(blocks, used_groups, alpha, work) < 0
    if is_better:
        copy_row(work.values, _TRIAL, work.values, _PRESENT)
        copy_row(work.residuals, _TRIAL, work.residuals, _PRESENT)
    return is_better


@loop
def _objective_change(blocks: Blocks, used_groups: ndarray, alpha: float, work: Work) -> float:
    """The trial's objective less the present one, in float64."""
    change = 0.0
    for f in range(work.residuals.shape[1]):
        trial = np.float64(work.residuals[_TRIAL, f])
        change += (trial**2 - np.float64(work.residuals[_PRESENT, f]) ** 2) / 2
    for group in used_groups:
        trial_energy = 0.0
        present_energy = 0.0
        for j in range(blocks.starts[group], blocks.starts[group + 1]):
            trial_energy += np.float64(work.values[_TRIAL, j]) ** 2
            present_energy += np.float64(work.values[_PRESENT, j]) ** 2
        change += alpha * (np.sqrt(trial_energy) - np.sqrt(present_energy))
    return change
