"""OMP from the Gram matrix, with 16-bit products that screen the atoms.

The residual's products with the atoms are ``x D' - z G[S]``, for the support S and its values z.
Both terms are formed from int16, which halves the multiplications and the memory that a step
reads. Their error is bounded, and every atom that could be the best within that bound is scored in
full precision. So the choices and the values are those of plain OMP.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels import correlators, least_squares, pursuit, simd
from cdl_lightning.kernels.correlators import LENGTH, Block, Rounded
from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.least_squares import Fit
from cdl_lightning.kernels.products import STRIP_VECTORS, fma_four, four_zeros, load_strip
from cdl_lightning.kernels.pursuit import Slots, Stopping, dot, size_of
from cdl_lightning.kernels.simd import fma, lanes, load, splat, store

# A row is given up once it has scored one in so many atoms, beyond a few for each slot. Its
# residual is then too small for 16 bits, and exact products with all atoms cost less.
_ATOMS_PER_RIVAL = 16
_RIVALS_PER_SLOT = 3
# So many entries of G are asked for ahead of their use.
_PREFETCHED = 512


class Gram(NamedTuple):
    """G, exact or from the rounded atoms. The latter takes half the time, and suits short codes."""

    entries: ndarray
    scale: float
    """Times this, an entry is in the units of a rounded atom."""
    slack: float
    """In those units, a bound on an entry's error before it is rounded."""

    @classmethod
    def exact(cls, entries: ndarray) -> "Gram":
        return cls(entries, LENGTH, 0.0)

    @classmethod
    def rounded(cls, table: Rounded) -> "Gram":
        return cls(table.gram(), 1 / LENGTH, table.slack / LENGTH)


class Scratch(NamedTuple):
    """One thread's room for coding a row."""

    fit: Fit
    gram_pairs: ndarray
    """G[S], rounded. Each lane holds two chosen atoms, and each row is one strip of all atoms."""
    value_pairs: ndarray
    """-z, rounded."""
    scores: ndarray
    rivals: ndarray
    overlaps: ndarray
    """A rival's exact products with the support, and with itself."""

    @classmethod
    def of(cls, gram: ndarray, sparsity: int) -> "Scratch":
        strip = STRIP_VECTORS * simd.BYTES // 4
        n_pairs = (sparsity + 1) // 2
        return cls(
            fit=Fit.of(sparsity),
            gram_pairs=simd.aligned((gram.shape[1] // strip, n_pairs * strip), np.dtype(np.int32)),
            value_pairs=np.zeros(n_pairs, np.int32),
            scores=simd.aligned((1, gram.shape[1]), gram.dtype),
            rivals=np.empty(gram.shape[1], np.intp),
            overlaps=np.empty(sparsity, np.float32),
        )


@kernel
def code_block(
    x: ndarray,
    rows: ndarray,
    table: Rounded,
    gram: Gram,
    rules: Stopping,
    block: Block,
    scratch: Scratch,
    codes: Slots,
    is_coded: ndarray,
) -> None:
    """Codes the ``rows`` of ``x`` on unit atoms, and marks those that it did not give up."""
    correlators.correlate(table, x, rows, block, np.intp(0))
    for i in rows:
        size = _code_row(x, i, table, gram, rules, block.scores, scratch)
        is_coded[i] = size >= 0
        for k in range(size):
            codes.indices[i, k] = scratch.fit.atoms[k]
            codes.values[i, k] = scratch.fit.values[0, k]


@loop
def _code_row(
    x: ndarray,
    i: int,
    table: Rounded,
    gram: Gram,
    rules: Stopping,
    products: ndarray,
    scratch: Scratch,
) -> int:
    """The size of the support that it leaves in ``scratch.fit``; -1 if it gave up."""
    fit = scratch.fit
    rivals = scratch.rivals
    n_atoms = len(table.atoms)
    sparsity = len(fit.atoms)
    error = pursuit.energy(x, i)
    length = np.sqrt(error)
    if not 1e-30 < length < 1e30:
        return -1
    allowance = n_atoms // _ATOMS_PER_RIVAL + _RIVALS_PER_SLOT * sparsity
    overlap = 0.0  # The sum of the support's squared cosines with each other.
    for size in range(sparsity):
        if error <= rules.tolerance:
            return size
        unit, slack = _round_values(fit, size, length, overlap, gram.slack, scratch.value_pairs)
        top = _screen(products, i, gram, size, unit, rules.signed, scratch)
        slack += table.slack
        n_rivals = pursuit.columns_at_least(scratch.scores, 0, top - 2 * slack, n_atoms, rivals)
        # The leader's exact score, if it comes first, rules out most of its rivals.
        for k in range(n_rivals):
            if scratch.scores[0, rivals[k]] == top:
                rivals[0], rivals[k] = rivals[k], rivals[0]
        # The leader's row of G comes from far away, and the next pass most likely begins with it.
        _prefetch(gram, rivals[0], max(0, n_atoms - _PREFETCHED) if size % 2 else 0, _PREFETCHED)
        score = 0.0
        for atom in rivals[:n_rivals]:
            if (scratch.scores[0, atom] + slack) * length >= score * LENGTH**2:
                score = _challenge(
                    x, i, table.atoms, gram, atom, score, rules.signed, scratch, size
                )
                allowance -= 1
                if allowance < 0:
                    return -1
        if score <= rules.noise * length or not least_squares.extend(fit, size, rules.noise):
            return size
        error -= fit.coordinates[0, size] ** 2
        for k in range(size):
            overlap += 2 * fit.gram[size, k] ** 2
    return sparsity


@loop
def _round_values(
    fit: Fit, size: int, length: float, overlap: float, gram_slack: float, pairs: ndarray
) -> tuple[float, float]:
    """Rounds -z in the units of a rounded row, or in larger ones if int16 needs them.

    Returns that unit, and a bound on the error of ``z G[S]``. Each entry of G is off by its slack
    and a half. Rounding z by e moves the fit by ``|e D[S]|``, which is at most ``|e|`` times the
    root of G[S, S]'s largest eigenvalue, and that eigenvalue is at most ``1 + sqrt(overlap)``.
    """
    largest = length
    for k in range(size):
        largest = max(largest, abs(fit.values[0, k]))
    entries = pairs.view(np.int16)
    scale = -LENGTH / largest
    total = 0.0
    moved = 0.0
    for k in range(size):
        value = fit.values[0, k] * scale
        entries[k] = np.int32(np.rint(value))
        total += abs(value) + 0.5
        moved += (np.rint(value) - value) ** 2
    entries[size] = 0
    unit = largest / length
    return unit, unit * (
        (0.51 + gram_slack) * total + 1.01 * LENGTH * np.sqrt(moved * (1 + np.sqrt(overlap)))
    )


@loop
def _screen(
    products: ndarray, i: int, gram: Gram, size: int, unit: float, signed: bool, scratch: Scratch
) -> float:
    """Fills ``scratch.scores`` with the sizes of ``x D' - z G[S]``, and returns the largest.

    The same pass rounds the newest atom's row of G, so that the sums hide the wait for it. They
    may wrap around on the way, but end within int32, as ``z G[S]`` is the product of two vectors.
    """
    pairs = scratch.gram_pairs
    scale = splat(gram.scale, products)
    v = lanes(pairs)
    width = STRIP_VECTORS * v
    newest = scratch.fit.atoms[max(size - 1, 0)]
    n_earlier = (size - 1) // 2
    backwards = size % 2 == 0  # Each pass starts where the last one ended, which is still in cache.
    top = splat(0, products)
    for turn in range(len(pairs)):
        strip = len(pairs) - 1 - turn if backwards else turn
        first = strip * width
        sums = four_zeros(pairs)
        if size:
            ahead = first - _PREFETCHED if backwards else first + _PREFETCHED
            if 0 <= ahead < gram.entries.shape[1]:
                _prefetch(gram, newest, ahead, width)
            for k in range(n_earlier):
                values = splat(scratch.value_pairs[k], pairs)
                sums = fma_four(values, load_strip(pairs, strip, k * width), sums)
            slot = n_earlier * width
            for place in range(0, width, v):
                entries = simd.multiply(load(gram.entries, newest, first + place), scale)
                rounded = simd.round_to_int16(entries)
                if backwards:
                    rounded = simd.pair_up(load(pairs, strip, slot + place), rounded)
                store(pairs, strip, slot + place, rounded)
            values = splat(scratch.value_pairs[n_earlier], pairs)
            sums = fma_four(values, load_strip(pairs, strip, slot), sums)
        strip_top = splat(0, products)
        for place in range(STRIP_VECTORS):
            column = first + place * v
            product = fma(
                simd.as_float(sums[place]), splat(unit, products), load(products, i, column)
            )
            score = simd.sizes(product, signed)
            store(scratch.scores, 0, column, score)
            strip_top = simd.maximum(score, strip_top)
        top = simd.maximum(strip_top, top)
    return simd.largest(top)


@loop
def _prefetch(gram: Gram, atom: int, first: int, count: int) -> None:
    for line in range(0, count, 16):
        simd.prefetch(gram.entries, atom, first + line)


@loop
def _challenge(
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
    """Puts the atom at position ``size`` if its exact score is better; returns the best score."""
    overlaps = scratch.overlaps
    fit = scratch.fit
    if gram.slack:
        for k in range(size):
            overlaps[k] = dot(atoms, atom, atoms, fit.atoms[k])
        overlaps[size] = dot(atoms, atom, atoms, atom)
    else:
        for k in range(size):
            overlaps[k] = gram.entries[np.uintp(atom), np.uintp(fit.atoms[k])]
        overlaps[size] = gram.entries[atom, atom]
    product = np.float64(dot(x, i, atoms, atom))
    remaining = product
    for k in range(size):
        remaining -= fit.values[0, k] * overlaps[k]
    if size_of(remaining, signed) <= best_score:
        return best_score
    fit.atoms[size] = atom
    fit.products[size] = product
    for k in range(size + 1):
        fit.gram[size, k] = overlaps[k]
    return size_of(remaining, signed)
