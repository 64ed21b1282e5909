"""The lasso's codes for many rows: which atoms each path must watch, and whether it ended right.

A turn of ``lasso_path`` takes time in proportion to its candidates, but in a wide dictionary few
atoms ever come near the level. So the path is walked in stretches. On the way from the level a to
b, an atom's correlation seldom rises by more than a - b, so those under ``b - (a - b)`` are left
out. This is the strong rule of Tibshirani et al. (2012). After each stretch all correlations are
computed afresh. If the rule has missed an atom, the path starts again with every atom, so the codes
are exact either way.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes, in_chunks
from cdl_lightning.kernels import lasso_path, omp_costs, products, scoring, simd, threads
from cdl_lightning.kernels.jit import inlined, kernel, loop
from cdl_lightning.kernels.lasso_path import (
    CORRELATION,
    MAY_JOIN,
    SIGN,
    SLOPE,
    VALUE,
    Margins,
    Path,
    Problem,
    Settings,
    Stretch,
)
from cdl_lightning.kernels.omp_torch import rounding_noise
from cdl_lightning.kernels.pursuit import Slots
from cdl_lightning.kernels.rowwise import copy_masked, copy_row, dot, subtract_rows
from cdl_lightning.kernels.simd import lanes, load, store
from cdl_lightning.kernels.strips import STRIP_VECTORS, combine_strips

# About how many products with all atoms a path is worth. A few rows do not repay a Gram matrix.
_PRODUCTS_PER_PATH = 200
# The elastic net may use every atom, but a path takes memory for its slots times all atoms. So it
# begins with this many, and gets more if they run out.
_FIRST_ELASTIC_SLOTS = 512
_BLOCKS_PER_THREAD = 4
# A code is optimal if no correlation exceeds this multiple of alpha, plus a margin for rounding.
_MAX_RELATIVE_CORRELATION = 1.001
# With fewer atoms, choosing the candidates costs as much as it saves. It saves more where their
# entries of G must be computed.
_FEWEST_SCREENED_WITH_GRAM = 512
_FEWEST_SCREENED_WITHOUT_GRAM = 128
# A stretch ends at this share of its first level. A longer one has more candidates.
_STRETCH = 0.85

_USUAL_MARGINS = Margins(end=0.0, optimality=10.0, value=0.0)
_MARGINS_AT_ALPHA_ZERO = Margins(end=100.0, optimality=1000.0, value=1000.0)


class Screen(NamedTuple):
    """One thread's arrays for watching all atoms, and not only the candidates."""

    correlations: ndarray
    """Those of the residual at the end of the last stretch, as one padded row."""
    nan_if_candidate: ndarray
    """A like row, with NaN for a candidate and 0 for any other atom."""
    outside_scores: ndarray
    """The correlations' scores plus that row, so that no candidate reaches any bar."""
    support_atoms: ndarray

    @classmethod
    def of(cls, atoms: ndarray, n_slots: int) -> "Screen":
        rows = products.scratch(3, len(atoms), atoms.dtype)
        return cls(
            correlations=rows[0:1],
            nan_if_candidate=rows[1:2],
            outside_scores=rows[2:3],
            support_atoms=np.empty(n_slots, np.int64),
        )


class _Prepared(NamedTuple):
    """What all rows share. ``Problem`` describes the ridges and the Gram matrix."""

    atoms: ndarray
    panels: ndarray
    ridges: ndarray
    gram: ndarray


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
    gram = atoms[:0]
    if mask is None and _gram_pays(len(signals), atoms):
        gram = products.gram(atoms, panels)
        gram[np.diag_indices(len(atoms))] += ridges

    margins = _MARGINS_AT_ALPHA_ZERO if alpha == 0 else _USUAL_MARGINS
    fewest_screened = _FEWEST_SCREENED_WITH_GRAM if len(gram) else _FEWEST_SCREENED_WITHOUT_GRAM
    screens = alpha > 0 and len(atoms) >= fewest_screened
    noise = rounding_noise(dictionary)
    settings = Settings(alpha, bool(non_negative), max_iter, noise, margins, screens)
    prepared = _Prepared(atoms, panels, ridges, gram)
    if not ridges.any():
        return _code_rows(signals, mask, prepared, settings, n_slots=min(atoms.shape))

    n_slots = min(len(atoms), max(atoms.shape[1], _FIRST_ELASTIC_SLOTS))
    while True:
        codes, n_failed = _code_rows(signals, mask, prepared, settings, n_slots)
        # If no code comes near the number of slots, something else has stopped the paths.
        may_lack_slots = n_slots < len(atoms) and codes.values.shape[1] >= n_slots / 2
        if not (n_failed and may_lack_slots):
            return codes, n_failed
        n_slots = min(len(atoms), 2 * n_slots)


def _gram_pays(n_rows: int, atoms: ndarray) -> bool:
    has_enough_rows = _PRODUCTS_PER_PATH * n_rows > len(atoms)
    return has_enough_rows and omp_costs.gram_fits(len(atoms), atoms.dtype)


def _code_rows(
    signals: Tensor, mask: Tensor | None, prepared: _Prepared, settings: Settings, n_slots: int
) -> tuple[Codes, int]:
    """``lasso`` with at most ``n_slots`` atoms in a support, in blocks that the threads share."""
    atoms, panels, ridges, gram = prepared
    failures_by_block: list[int] = []

    def code_chunk(chunk: Tensor, chunk_mask: Tensor | None) -> Codes:
        x = chunk.numpy()
        visible = x[:0] if chunk_mask is None else chunk_mask.to(chunk).contiguous().numpy()
        codes = Slots.zeros(x, n_slots)
        n_blocks = _BLOCKS_PER_THREAD * threads.count()
        block_rows = max(1, min(products.BLOCK_ROWS, len(x) // n_blocks))

        def work(spans: threads.Spans) -> None:
            block_products = products.scratch(block_rows, len(atoms), atoms.dtype)
            path = Path.of(atoms, gram, n_slots, settings.screens)
            screen = Screen.of(atoms, n_slots)
            for start, stop in spans:
                products.correlate(x, np.arange(start, stop), panels, 0, block_products)
                problem = Problem(block_products, atoms, visible[start:stop], ridges, gram)
                block_codes = codes.between(start, stop)
                failures_by_block.append(_code_block(problem, settings, path, screen, block_codes))

        row_cost = atoms.size + _PRODUCTS_PER_PATH * len(atoms)
        threads.share(work, len(x), block_rows, cost=len(x) * row_cost)
        return Codes(torch.from_numpy(codes.indices), torch.from_numpy(codes.values), len(atoms))

    all_codes = in_chunks(code_chunk, signals, mask, n_slots)
    return all_codes, sum(failures_by_block)


@kernel
def _code_block(
    problem: Problem, settings: Settings, path: Path, screen: Screen, codes: Slots
) -> int:
    """Code the problem's rows, and return how many did not reach the optimum."""
    n_failures = 0
    for i in range(len(codes.values)):
        support = codes.indices[i]
        _, top_level = scoring.strongest(problem.products, i, np.bool_(True))
        if not top_level < np.inf:  # The products have overflowed.
            n_failures += 1
            continue
        rounding_error = settings.noise * top_level
        size, has_arrived = _walk(problem, i, top_level, settings, path, screen, support)
        if not (has_arrived and _is_optimal(screen, rounding_error, settings)):
            n_failures += 1

        min_value = settings.margins.value * rounding_error
        for k in range(len(support)):
            if k < size and path.by_slot[VALUE, k] * path.by_slot[SIGN, k] > min_value:
                codes.values[i, k] = path.by_slot[VALUE, k]
                support[k] = path.candidates[support[k]]
            else:
                support[k] = 0
    return n_failures


@inlined
def _walk(
    problem: Problem,
    i: int,
    top_level: float,
    settings: Settings,
    path: Path,
    screen: Screen,
    support: ndarray,
) -> tuple[int, bool]:
    """Walk from ``top_level`` down to alpha. Returns the support's size, and whether it arrived."""
    n_atoms = len(problem.atoms)
    trusts_rule = settings.screens
    while True:
        _start(problem, i, path, screen)
        size = 0
        n_candidates = 0
        changes_left = settings.max_iter
        level: float = np.float64(top_level)
        has_missed = False
        while level > settings.alpha and not has_missed:
            last_level = settings.alpha
            bar = -np.inf
            if trusts_rule and 2 * n_candidates < n_atoms:
                last_level = max(_STRETCH * level, settings.alpha)
                bar = 2 * last_level - level

            n_earlier = n_candidates
            n_candidates = _admit(bar, n_earlier, settings, path, screen)
            stretch = Stretch(i, n_candidates, level, last_level, settings.noise * top_level)
            for k in range(size):
                lasso_path.fill_gram_row(problem, stretch, support[k], k, n_earlier, path)
            size, changes_left = lasso_path.follow(
                problem, stretch, settings, path, support, size, changes_left
            )
            if changes_left < 0:
                return size, False

            level = last_level
            _correlate_residual(problem, i, support[:size], path, screen)
            has_missed = _list_outsiders(level, n_candidates, settings, path, screen) > 0
        if not has_missed:
            return size, True
        trusts_rule = False


@inlined
def _start(problem: Problem, i: int, path: Path, screen: Screen) -> None:
    """Begin with no support and no candidates, so that the correlations are row i's products."""
    copy_row(problem.products, i, screen.correlations, 0)
    for atom in range(screen.nan_if_candidate.shape[1]):
        screen.nan_if_candidate[0, atom] = 0
    for k in range(len(path.row_of_slot)):
        path.row_of_slot[k] = k


@loop
def _admit(bar: float, n_earlier: int, settings: Settings, path: Path, screen: Screen) -> int:
    """Add the atoms whose scores reach ``bar`` to the candidates, and return their new number.

    Every candidate gets its fresh correlation.
    """
    n_candidates = n_earlier + _list_outsiders(bar, n_earlier, settings, path, screen)
    for j in range(n_earlier, n_candidates):
        screen.nan_if_candidate[0, np.uintp(path.candidates[j])] = np.nan

    width = lasso_path.whole_strips(n_candidates, path)
    for j in range(n_candidates):
        path.by_candidate[CORRELATION, j] = screen.correlations[0, np.uintp(path.candidates[j])]
    for j in range(n_candidates, width):
        path.by_candidate[CORRELATION, j] = 0
    for j in range(n_earlier, width):
        path.by_candidate[SLOPE, j] = 0
        path.by_candidate[MAY_JOIN, j] = j < n_candidates
    return n_candidates


@loop
def _correlate_residual(
    problem: Problem, i: int, support: ndarray, path: Path, screen: Screen
) -> None:
    """Compute all correlations afresh, as ``x D' - z G[S]``."""
    values = path.by_slot[VALUE, : len(support)]
    support_atoms = screen.support_atoms[: len(support)]
    for k in range(len(support)):
        support_atoms[k] = path.candidates[support[k]]

    out = screen.correlations
    n_lanes = lanes(out)
    if len(problem.gram):
        for first in range(0, out.shape[1] - n_lanes, STRIP_VECTORS * n_lanes):
            column = first
            for explained in combine_strips(values, problem.gram, support_atoms, first):
                store(out, 0, column, simd.subtract(load(problem.products, i, column), explained))
                column += n_lanes
        return

    minus_fit = path.signal
    for f in range(minus_fit.shape[1]):
        minus_fit[0, f] = 0
    subtract_rows(minus_fit, 0, problem.atoms, support_atoms, values)
    copy_masked(minus_fit, 0, out.dtype.type(1), problem.visible, i, minus_fit, 0)
    for atom in range(len(problem.atoms)):
        out[0, atom] = problem.products[i, atom] + dot(minus_fit, 0, problem.atoms, atom)
    for k in range(len(support)):
        out[0, support_atoms[k]] -= problem.ridges[support_atoms[k]] * values[k]


@loop
def _list_outsiders(
    bar: float, n_candidates: int, settings: Settings, path: Path, screen: Screen
) -> int:
    """List after the candidates the other atoms whose scores reach ``bar``, and count them."""
    scores = screen.outside_scores
    for column in range(0, scores.shape[1], lanes(scores)):
        score = simd.abs_if(load(screen.correlations, 0, column), not settings.non_negative)
        store(scores, 0, column, simd.add(score, load(screen.nan_if_candidate, 0, column)))
    n_atoms = len(path.candidates) - 1
    return scoring.atoms_at_least(scores, np.intp(0), bar, n_atoms, path.candidates[n_candidates:])


@loop
def _is_optimal(screen: Screen, rounding_error: float, settings: Settings) -> bool:
    """Whether no correlation exceeds alpha. Rounding errors may have led the path astray."""
    limit = (
        _MAX_RELATIVE_CORRELATION * settings.alpha + settings.margins.optimality * rounding_error
    )
    n_violations = 0
    for atom in range(screen.correlations.shape[1]):
        score = scoring.score_of(screen.correlations[0, atom], not settings.non_negative)
        n_violations += not score <= limit
    return n_violations == 0
