"""Pursuit on a shortlist in compiled loops: the twin of ``shortlist_torch``, which describes it."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from cdl_lightning.kernels import correlators, products, pursuit, simd, threads
from cdl_lightning.kernels.correlators import Block, Correlator, InPlace
from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.masks import MaskReader, Masks
from cdl_lightning.kernels.omp_cpu import blank_codes, correlator_for, rows_per_block
from cdl_lightning.kernels.omp_torch import rounding_noise
from cdl_lightning.kernels.pursuit import Slots, Stopping, dot, size_of
from cdl_lightning.kernels.shortlist_torch import LEAST_NOVELTY, Schedule
from cdl_lightning.kernels.simd import fma, lanes, load, splat, store


class Shortlist(NamedTuple):
    """Room for finding a row's strongest atoms."""

    group_tops: ndarray
    rivals: ndarray
    atoms: ndarray
    scores: ndarray
    """In falling order."""

    @classmethod
    def of(cls, n_nominees: int, scores: ndarray) -> "Shortlist":
        return cls(
            group_tops=np.empty((1, products.padded(2 * n_nominees, scores.dtype)), scores.dtype),
            rivals=np.empty(scores.shape[1], np.intp),
            atoms=np.empty(n_nominees, np.intp),
            scores=np.empty(n_nominees),
        )


class Pool(NamedTuple):
    """Room for choosing among a row's support and nominees. Vectors are matrices of one row."""

    atoms: ndarray
    members: ndarray
    """The unit atoms, where the row is visible."""
    numbers: ndarray
    """0, 1, 2, ...: the rows of ``members`` that a product takes."""
    gram: ndarray
    products: ndarray
    """Of each member with the residual."""
    novelty: ndarray
    """Each member's squared length outside the chosen span."""
    least_novelty: ndarray
    least_products: ndarray
    """A member must exceed these two to be chosen."""
    gains: ndarray
    basis: ndarray
    """Row k has each member's product with the k-th orthonormalised choice."""
    factor: ndarray
    coordinates: ndarray

    @classmethod
    def of(cls, schedule: Schedule, x: ndarray) -> "Pool":
        sparsity = schedule.sizes[-1]
        size = schedule.n_nominees + sparsity
        width = products.padded(size, x.dtype)
        return cls(
            atoms=np.empty(size, np.intp),
            members=simd.aligned((size, x.shape[1]), x.dtype),
            numbers=np.arange(size),
            gram=np.zeros((size, width), x.dtype),
            products=np.zeros((1, width), x.dtype),
            novelty=np.zeros((1, width), x.dtype),
            least_novelty=np.zeros((1, width), x.dtype),
            least_products=np.zeros((1, width), x.dtype),
            gains=np.zeros((1, width), x.dtype),
            basis=np.zeros((sparsity, width), x.dtype),
            factor=np.zeros((sparsity, sparsity), x.dtype),
            coordinates=np.zeros((1, sparsity), x.dtype),
        )


class Batch(NamedTuple):
    """A block of rows, scaled to unit length, and their codes so far."""

    x: ndarray
    masks: Masks
    residual: ndarray
    codes: Slots


def pursue(signals: Tensor, atoms: Tensor, mask: Tensor | None, schedule: Schedule) -> Slots:
    """The codes on the atoms at unit length. A row that is not finite gets NaN for its values."""
    x = signals.numpy()
    n_rounds = len(schedule.sizes)
    may_round = mask is None or x.dtype == np.float32  # A mask's weights multiply the scores.
    table = correlator_for(atoms.numpy(), len(x), n_rounds, may_round)
    masks = MaskReader(mask, table.atoms)
    rules = Stopping(schedule.signed, 0.0, rounding_noise(atoms))
    codes = blank_codes(x, schedule.sizes[-1])
    # A few rows are one block, and the threads share each of its products.
    is_few = isinstance(table, InPlace)
    grain = max(len(x), 1) if is_few else rows_per_block(len(x), products.BLOCK_ROWS)

    def work(spans: threads.Spans) -> None:
        block = Block.of(table, grain)
        shortlist = Shortlist.of(schedule.n_nominees, block.scores)
        pool = Pool.of(schedule, x)
        for start, stop in spans:
            rows = np.arange(stop - start)
            unit_rows = x[start:stop].copy()
            lengths = np.empty((len(rows), 1))
            _normalise(unit_rows, lengths)
            batch = Batch(
                x=unit_rows,
                masks=masks.block(start, stop, block.scores.dtype),
                residual=unit_rows.copy(),
                codes=codes.between(start, stop),
            )
            for n_passes, size in enumerate(schedule.sizes):
                if isinstance(table, InPlace):
                    correlators.correlate_together(table, batch.residual, rows, block, n_passes)
                else:
                    _correlate(table, batch.residual, rows, block, n_passes)
                _choose_afresh(batch, size, table, block.scores, rules, shortlist, pool)
            codes.values[start:stop] *= lengths

    cost = len(x) * n_rounds * (table.atoms.size + schedule.n_nominees**2 * x.shape[1])
    threads.share(work, len(x), grain, cost, products.TILE_ROWS)
    return codes


@kernel
def _correlate(table: Correlator, x: ndarray, rows: ndarray, block: Block, n_passes: int) -> None:
    correlators.correlate(table, x, rows, block, n_passes)


@kernel
def _normalise(x: ndarray, lengths: ndarray) -> None:
    """A row that is not finite becomes zero, with a length of NaN."""
    for i in range(len(x)):
        length = np.sqrt(pursuit.energy(x, i))
        lengths[i, 0] = length if length < np.inf else np.nan
        if 0 < length < np.inf:
            for f in range(x.shape[1]):
                x[i, f] *= 1 / length
        else:
            x[i] = 0


@kernel
def _choose_afresh(
    batch: Batch,
    size: int,
    table: Correlator,
    scores: ndarray,
    rules: Stopping,
    shortlist: Shortlist,
    pool: Pool,
) -> None:
    """One round: each row gets a new code of up to ``size`` atoms, and its residual."""
    indices, values = batch.codes
    for i in range(len(batch.x)):
        n_members = 0
        for k in range(size):
            if size_of(values[i, k], rules.signed) > 0:
                pool.atoms[n_members] = indices[i, k]
                n_members += 1
        is_fitted = pursuit.energy(batch.residual, i) <= rules.noise**2
        for k in range(0 if is_fitted else _nominate(batch, i, table, scores, rules, shortlist)):
            pool.atoms[n_members] = shortlist.atoms[k]
            n_members += 1
        _fill_pool(batch, i, table, rules.noise, pool, n_members)
        indices[i] = 0
        values[i] = 0
        n_chosen = _select(pool, n_members, size, rules.signed, batch.codes, i)
        pursuit.copy_row(batch.x, i, batch.residual, i)
        pursuit.subtract_rows(batch.residual, i, pool.members, indices[i, :n_chosen], values[i])
        for k in range(n_chosen):
            indices[i, k] = pool.atoms[indices[i, k]]


@loop
def _nominate(
    batch: Batch, i: int, table: Correlator, scores: ndarray, rules: Stopping, shortlist: Shortlist
) -> int:
    """Lists the atoms that best match the residual, by their exact scores, and counts them."""
    weights = batch.masks.weights
    bar = _bar_for_nominees(scores, i, table.slack, weights, rules.signed, shortlist)
    n_rivals = pursuit.columns_at_least(scores, i, bar, len(table.atoms), shortlist.rivals)
    n_listed = 0
    for atom in shortlist.rivals[:n_rivals]:
        product = dot(batch.residual, i, table.atoms, atom) * table.scales[atom]
        score = size_of(product, rules.signed)
        if len(weights):
            score *= weights[i, atom]
        if score > rules.noise:
            n_listed = _insert(shortlist, n_listed, atom, score)
    return n_listed


@loop
def _bar_for_nominees(
    scores: ndarray, i: int, slack: float, weights: ndarray, signed: bool, shortlist: Shortlist
) -> float:
    """Turns products into upper bounds on the scores, and returns one that every nominee reaches.

    The atoms are dealt into groups. If c groups each have an atom above some score, so do the c
    strongest atoms.
    """
    tops = shortlist.group_tops
    pursuit.bound_scores(scores, i, slack, weights, i, signed, tops)
    n_listed = 0
    for group in range(tops.shape[1]):
        n_listed = _insert(shortlist, n_listed, group, tops[0, group])
    return shortlist.scores[n_listed - 1]


@loop
def _insert(shortlist: Shortlist, n_listed: int, atom: int, score: float) -> int:
    """Ranks the atom among those listed; the weakest falls off a full list."""
    place = n_listed
    if n_listed == len(shortlist.atoms):
        place -= 1
        if score <= shortlist.scores[place]:
            return n_listed
    while place > 0 and shortlist.scores[place - 1] < score:
        shortlist.atoms[place] = shortlist.atoms[place - 1]
        shortlist.scores[place] = shortlist.scores[place - 1]
        place -= 1
    shortlist.atoms[place] = atom
    shortlist.scores[place] = score
    return min(n_listed + 1, len(shortlist.atoms))


@loop
def _fill_pool(
    batch: Batch, i: int, table: Correlator, noise: float, pool: Pool, n_members: int
) -> None:
    """Gathers the members, and forms their products with each other and with row ``i``."""
    members = pool.members[:n_members]
    for j in range(n_members):
        atom = pool.atoms[j]
        pursuit.copy_atom(table.atoms, atom, table.scales[atom], batch.masks.visible, i, members, j)
    for first in range(0, n_members, 4):
        later = pool.numbers[first:n_members]
        products.correlate_four(members, later, members, first, pool.gram[first:])
    pool.novelty[0] = 0
    eps = np.finfo(members.dtype).eps
    for j in range(n_members):
        for other in range(j + 1, n_members):
            pool.gram[j, np.uintp(other)] = pool.gram[np.uintp(other), j]
        square = pool.gram[j, j]
        pool.products[0, j] = dot(batch.x, i, members, j)
        pool.novelty[0, j] = square
        pool.least_novelty[0, j] = max(LEAST_NOVELTY * square, eps)
        pool.least_products[0, j] = noise * np.sqrt(square)


@loop
def _select(pool: Pool, n_members: int, size: int, signed: bool, codes: Slots, i: int) -> int:
    """Orthogonal least squares. Row ``i`` of ``codes`` gets places in the pool, and values."""
    keeps_positive = not signed and size == codes.values.shape[1]
    for k in range(size):
        _find_gains(pool, signed)
        while True:
            place, gain = pursuit.strongest(pool.gains, np.intp(0), np.bool_(False))
            if not gain > 0:
                _solve(pool, k, codes.values, i)
                return k
            for earlier in range(k):
                pool.factor[k, earlier] = pool.basis[earlier, place]
            pool.factor[k, k] = 1 / np.sqrt(pool.novelty[0, place])
            pool.coordinates[0, k] = pool.products[0, place] * pool.factor[k, k]
            if not keeps_positive or _solve(pool, k + 1, codes.values, i):
                break
            codes.values[i, k] = 0
            pool.gains[0, place] = 0  # It would turn an earlier value negative.
        codes.indices[i, k] = place
        _project_out(pool, n_members, k, place)
    _solve(pool, size, codes.values, i)
    return size


@loop
def _find_gains(pool: Pool, signed: bool) -> None:
    """How much each member would lower the squared error; zero if it may not be chosen."""
    zero = splat(0, pool.gains)
    for j in range(0, pool.gains.shape[1], lanes(pool.gains)):
        product = simd.sizes(load(pool.products, 0, j), signed)
        novelty = load(pool.novelty, 0, j)
        gain = simd.divide(simd.multiply(product, product), novelty)
        gain = simd.if_greater(novelty, load(pool.least_novelty, 0, j), gain, zero)
        store(
            pool.gains, 0, j, simd.if_greater(product, load(pool.least_products, 0, j), gain, zero)
        )


@loop
def _project_out(pool: Pool, n_members: int, k: int, place: int) -> None:
    """Adds row ``k`` to the basis, and takes it out of the members' products and novelty."""
    basis = pool.basis
    for j in range(0, n_members, lanes(basis)):
        part = load(pool.gram, place, j)
        for earlier in range(k):
            part = fma(splat(-pool.factor[k, earlier], basis), load(basis, earlier, j), part)
        part = simd.multiply(part, splat(pool.factor[k, k], basis))
        store(basis, k, j, part)
        remaining = fma(splat(-pool.coordinates[0, k], basis), part, load(pool.products, 0, j))
        store(pool.products, 0, j, remaining)
        store(
            pool.novelty, 0, j, simd.subtract(load(pool.novelty, 0, j), simd.multiply(part, part))
        )


@loop
def _solve(pool: Pool, size: int, values: ndarray, i: int) -> bool:
    """Puts the values of the first ``size`` choices in row ``i``; True if all are positive."""
    for k in range(size):
        values[i, k] = pool.coordinates[0, k]
    pursuit.back_substitute(pool.factor, np.intp(0), size, values, i)
    n_positive = 0
    for k in range(size):
        n_positive += values[i, k] > 0
    return n_positive == size
