"""OMP from the Gram matrix G, with 16-bit products that screen the atoms.

The residual's products with the atoms are ``x D' - z G[S]``, for the support S and its values z.
Both terms are formed from int16, which halves the multiplications and the memory that a step
reads. Their error is bounded, and every atom that could be the best within that bound, a
*candidate*, is scored in full precision. So the choices and the values are those of plain OMP.

A screened score is the exact one times ``ROUNDED_LENGTH ** 2 / |x|``, give or take a *slack*.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import correlators, least_squares, scoring, simd
from cdl_lightning.kernels.correlators import Block, Rounded
from cdl_lightning.kernels.jit import inlined, kernel, loop
from cdl_lightning.kernels.least_squares import Fit
from cdl_lightning.kernels.panels import ROUNDED_LENGTH, n_pairs
from cdl_lightning.kernels.pursuit import Slots, Stopping
from cdl_lightning.kernels.rowwise import dot, energy
from cdl_lightning.kernels.simd import fma, lanes, load, splat, store
from cdl_lightning.kernels.strips import (
    STRIP_BYTES,
    STRIP_VECTORS,
    FourVectors,
    fma_four,
    four_zeros,
    load_strip,
)

# A row is given up once it has checked one in so many atoms, beyond a few for each slot. Its
# residual is then too small for 16 bits, and exact products with all atoms cost less.
_ATOMS_PER_CHECK = 16
_CHECKS_PER_SLOT = 3
# A row is also given up unless its length is within these bounds, well inside float32's range.
_MIN_LENGTH = 1e-30
_MAX_LENGTH = 1e30
_GIVEN_UP = -1

# So many entries of G are asked for ahead of their use.
_PREFETCHED_ENTRIES = 512
_ENTRY_BYTES = np.dtype(np.float32).itemsize
_ENTRIES_PER_CACHE_LINE = simd.CACHE_LINE_BYTES // _ENTRY_BYTES


class Gram(NamedTuple):
    """G, exact or from the rounded atoms. The latter takes half the time, and suits short codes."""

    entries: ndarray
    scale: float
    """An entry times this is the cosine of its two atoms times ``ROUNDED_LENGTH``."""
    slack: float
    """A bound on the error of such a scaled entry, before it is rounded. It is 0 if G is exact."""

    @classmethod
    def exact(cls, entries: ndarray) -> "Gram":
        return cls(entries, scale=ROUNDED_LENGTH, slack=0.0)

    @classmethod
    def rounded(cls, correlator: Rounded) -> "Gram":
        slack = correlator.slack / ROUNDED_LENGTH
        return cls(correlator.gram(), scale=1 / ROUNDED_LENGTH, slack=slack)


class Scratch(NamedTuple):
    """One thread's arrays for coding a row."""

    fit: Fit
    gram_pairs: ndarray
    """G[S] in int16, as (strips, pairs of chosen atoms * atoms in a strip). A lane holds a pair."""
    value_pairs: ndarray
    """-z in int16, in the same pairs."""
    scores: ndarray
    """The screened scores of all atoms."""
    candidates: ndarray
    overlaps: ndarray
    """A candidate's exact products with the support, and then with itself."""

    @classmethod
    def of(cls, gram: Gram, sparsity: int) -> "Scratch":
        padded_atoms = gram.entries.shape[1]
        strip_width = STRIP_BYTES // _ENTRY_BYTES
        pairs_shape = (padded_atoms // strip_width, n_pairs(sparsity) * strip_width)
        return cls(
            fit=Fit.of(sparsity),
            gram_pairs=simd.aligned(pairs_shape, np.dtype(np.int32)),
            value_pairs=np.zeros(n_pairs(sparsity), np.int32),
            scores=simd.aligned((1, padded_atoms), gram.entries.dtype),
            candidates=np.empty(padded_atoms, np.intp),
            overlaps=np.empty(sparsity, np.float32),
        )


@kernel
def code_block(
    x: ndarray,
    rows: ndarray,
    correlator: Rounded,
    gram: Gram,
    stopping: Stopping,
    block: Block,
    scratch: Scratch,
    codes: Slots,
    is_coded: ndarray,
) -> None:
    """Code ``x``, whose ``rows`` are 0, 1, 2, ..., and mark those that were not given up."""
    correlators.correlate(correlator, x, rows, block, np.intp(0))
    for i in rows:
        size = _code_row(x, i, correlator, gram, stopping, block.products, scratch)
        is_coded[i] = size != _GIVEN_UP
        for k in range(size):
            codes.indices[i, k] = scratch.fit.support[k]
            codes.values[i, k] = scratch.fit.values[0, k]


@loop
def _code_row(
    x: ndarray,
    i: int,
    correlator: Rounded,
    gram: Gram,
    stopping: Stopping,
    products: ndarray,
    scratch: Scratch,
) -> int:
    """Leave the code of ``x[i]`` in ``scratch.fit``. Returns its size, or ``_GIVEN_UP``."""
    fit = scratch.fit
    atoms = correlator.atoms
    sparsity = len(fit.support)
    squared_error = energy(x, i)
    length = np.sqrt(squared_error)
    if not _MIN_LENGTH < length < _MAX_LENGTH:
        return _GIVEN_UP

    check_budget = len(atoms) // _ATOMS_PER_CHECK + _CHECKS_PER_SLOT * sparsity
    coherence = 0.0  # The sum of the squares of G[S, S] off its diagonal.
    for size in range(sparsity):
        if squared_error <= stopping.squared_tolerance:
            return size
        unit, slack = _round_values(fit, size, length, coherence, gram.slack, scratch.value_pairs)
        top_score = _screen(products, i, gram, size, unit, stopping.signed, scratch)
        slack += correlator.slack
        n_candidates = _list_candidates(gram, len(atoms), size, top_score, slack, scratch)

        score = 0.0
        for atom in scratch.candidates[:n_candidates]:
            if (scratch.scores[0, atom] + slack) * length >= score * ROUNDED_LENGTH**2:
                score = _check(x, i, atoms, gram, atom, score, stopping.signed, scratch, size)
                check_budget -= 1
                if check_budget < 0:
                    return _GIVEN_UP
        if score <= stopping.noise * length or not least_squares.extend(fit, size, stopping.noise):
            return size

        squared_error -= fit.coordinates[0, size] ** 2
        for k in range(size):
            coherence += 2 * fit.gram[size, k] ** 2
    return sparsity


@loop
def _round_values(
    fit: Fit, size: int, length: float, coherence: float, gram_slack: float, pairs: ndarray
) -> tuple[float, float]:
    """Round -z to int16 in the units of a rounded row, or in larger ones if it would overflow.

    Returns the ratio of those units, and a bound on the error of ``z G[S]``, which has two parts.
    Each entry of G is off by its slack and a half. And rounding z by e moves the fit by
    ``|e D[S]|``, which is at most ``|e|`` times the root of G[S, S]'s largest eigenvalue. That
    eigenvalue is at most ``1 + sqrt(coherence)``.
    """
    largest = length
    for k in range(size):
        largest = max(largest, abs(fit.values[0, k]))

    entries = pairs.view(np.int16)
    scale = -ROUNDED_LENGTH / largest
    l1_norm = 0.0
    rounding_energy = 0.0
    for k in range(size):
        value = fit.values[0, k] * scale
        entries[k] = np.int32(np.rint(value))
        l1_norm += abs(value) + 0.5
        rounding_energy += (np.rint(value) - value) ** 2
    entries[size] = 0  # This completes the last pair.

    # The hundredths allow for the rounding of the floats themselves.
    gram_error = (0.51 + gram_slack) * l1_norm
    value_error = 1.01 * ROUNDED_LENGTH * np.sqrt(rounding_energy * (1 + np.sqrt(coherence)))
    unit = largest / length
    return unit, unit * (gram_error + value_error)


@loop
def _screen(
    products: ndarray, i: int, gram: Gram, size: int, unit: float, signed: bool, scratch: Scratch
) -> float:
    """Fill ``scratch.scores`` from ``x D' - z G[S]`` for row i, and return the highest score."""
    n_strips = len(scratch.gram_pairs)
    n_lanes = lanes(products)
    width = STRIP_VECTORS * n_lanes
    newest_atom = scratch.fit.support[max(size - 1, 0)]
    # Each pass starts where the last one ended, which is still in cache.
    backwards = size % 2 == 0
    lookahead = -_PREFETCHED_ENTRIES if backwards else _PREFETCHED_ENTRIES

    best_scores = splat(0, products)
    for turn in range(n_strips):
        strip = n_strips - 1 - turn if backwards else turn
        first = strip * width
        sums = four_zeros(scratch.gram_pairs)
        if size:
            if 0 <= first + lookahead < gram.entries.shape[1]:
                _prefetch(gram, newest_atom, first + lookahead, width)
            sums = _sum_support(gram, newest_atom, size, strip, scratch)

        strip_best = splat(0, products)
        for vector in range(STRIP_VECTORS):
            column = first + vector * n_lanes
            minus_fit = simd.as_float(sums[vector])
            residual_products = fma(minus_fit, splat(unit, products), load(products, i, column))
            scores = simd.abs_if(residual_products, signed)
            store(scratch.scores, 0, column, scores)
            strip_best = simd.maximum(scores, strip_best)
        best_scores = simd.maximum(strip_best, best_scores)
    return simd.largest(best_scores)


@inlined
def _sum_support(
    gram: Gram, newest_atom: int, size: int, strip: int, scratch: Scratch
) -> FourVectors:
    """One strip of ``-z G[S]``. It also rounds the newest atom's row of G into ``gram_pairs``.

    The earlier pairs are summed first, which hides the wait for that row. The sums may wrap around
    on the way, but end within int32, since ``z G[S]`` is the product of two rounded vectors.
    """
    pairs = scratch.gram_pairs
    width = STRIP_VECTORS * lanes(pairs)
    last_pair = (size - 1) // 2
    sums = four_zeros(pairs)
    for k in range(last_pair):
        values = splat(scratch.value_pairs[k], pairs)
        sums = fma_four(values, load_strip(pairs, strip, k * width), sums)

    last_column = last_pair * width
    for offset in range(0, width, lanes(pairs)):
        entries = load(gram.entries, newest_atom, strip * width + offset)
        rounded = simd.round_to_int16(simd.multiply(entries, splat(gram.scale, entries)))
        if size % 2 == 0:  # The newest atom is the second of its pair.
            rounded = simd.pair_up(load(pairs, strip, last_column + offset), rounded)
        store(pairs, strip, last_column + offset, rounded)
    last_values = splat(scratch.value_pairs[last_pair], pairs)
    return fma_four(last_values, load_strip(pairs, strip, last_column), sums)


@inlined
def _list_candidates(
    gram: Gram, n_atoms: int, size: int, top_score: float, slack: float, scratch: Scratch
) -> int:
    """List the atoms whose screened scores are within two slacks of the top, and count them."""
    candidates = scratch.candidates
    count = scoring.atoms_at_least(scratch.scores, 0, top_score - 2 * slack, n_atoms, candidates)

    # The leader goes first, because its exact score rules out most of the others.
    for k in range(count):
        atom = candidates[k]
        if scratch.scores[0, atom] == top_score:
            candidates[k] = candidates[0]
            candidates[0] = atom

    # The next pass most likely reads the leader's row of G, from the end if it goes backwards.
    first_entry = max(0, n_atoms - _PREFETCHED_ENTRIES) if size % 2 else 0
    _prefetch(gram, candidates[0], first_entry, _PREFETCHED_ENTRIES)
    return count


@loop
def _prefetch(gram: Gram, atom: int, first: int, count: int) -> None:
    """Ask the cache for ``G[atom, first : first + count]``."""
    for offset in range(0, count, _ENTRIES_PER_CACHE_LINE):
        simd.prefetch(gram.entries, atom, first + offset)


@loop
def _check(
    x: ndarray,
    i: int,
    atoms: ndarray,
    gram: Gram,
    atom: int,
    best_score: float,
    signed: bool,
    scratch: Scratch,
    size: int,
) -> float:
    """Score a candidate exactly, and return the better of that and ``best_score``.

    If the candidate is better, it takes position ``size`` of the fit.
    """
    overlaps = scratch.overlaps
    fit = scratch.fit
    if gram.slack:  # G is not exact.
        for k in range(size):
            overlaps[k] = dot(atoms, atom, atoms, fit.support[k])
        overlaps[size] = dot(atoms, atom, atoms, atom)
    else:
        for k in range(size):
            overlaps[k] = gram.entries[np.uintp(atom), np.uintp(fit.support[k])]
        overlaps[size] = gram.entries[atom, atom]

    product = np.float64(dot(x, i, atoms, atom))
    residual_product = product
    for k in range(size):
        residual_product -= fit.values[0, k] * overlaps[k]
    score = scoring.score_of(residual_product, signed)
    if score <= best_score:
        return best_score

    fit.support[size] = atom
    fit.products[size] = product
    for k in range(size + 1):
        fit.gram[size, k] = overlaps[k]
    return score
