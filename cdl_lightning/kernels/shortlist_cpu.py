"""Pursuit on a shortlist in compiled loops: the twin of ``shortlist_torch``, which describes it."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from cdl_lightning.kernels import correlators, rowwise, scoring, simd, threads
from cdl_lightning.kernels.correlators import Block, Correlator, InPlace
from cdl_lightning.kernels.jit import inlined, kernel, loop
from cdl_lightning.kernels.masks import MaskReader, Masks
from cdl_lightning.kernels.omp_torch import rounding_noise
from cdl_lightning.kernels.products import (
    BLOCK_ROWS,
    GROUP_ATOMS,
    TILE_ROWS,
    correlate_four,
    rows_per_block,
)
from cdl_lightning.kernels.pursuit import Slots, Stopping, back_substitute
from cdl_lightning.kernels.rowwise import dot
from cdl_lightning.kernels.scoring import score_of
from cdl_lightning.kernels.shortlist_torch import MIN_NOVELTY, Schedule
from cdl_lightning.kernels.simd import fma, lanes, load, splat, store
from cdl_lightning.kernels.strips import padded_width

# ``_threshold_for_nominees`` deals the atoms into at least so many groups for each nominee.
_GROUPS_PER_NOMINEE = 2


class Batch(NamedTuple):
    """A block of rows, scaled to unit length, and their codes so far."""

    x: ndarray
    masks: Masks
    residual: ndarray
    codes: Slots


class Shortlist(NamedTuple):
    """One thread's arrays for finding a row's strongest atoms."""

    group_bounds: ndarray
    candidates: ndarray
    """The atoms that could be among the strongest."""
    atoms: ndarray
    scores: ndarray
    """The scores of ``atoms``, in falling order."""

    @classmethod
    def of(cls, n_nominees: int, block: Block) -> "Shortlist":
        dtype = block.products.dtype
        n_groups = padded_width(_GROUPS_PER_NOMINEE * n_nominees, dtype)
        return cls(
            group_bounds=np.empty((1, n_groups), dtype),
            candidates=np.empty(block.products.shape[1], np.intp),
            atoms=np.empty(n_nominees, np.intp),
            scores=np.empty(n_nominees),
        )


class Pool(NamedTuple):
    """One thread's arrays for choosing among a row's support and nominees."""

    atoms: ndarray
    """Each member's index in the dictionary."""
    members: ndarray
    """The unit atoms, with zeros where the row is hidden."""
    places: ndarray
    """0, 1, 2, ...: the rows of ``members``, as ``correlate_four`` takes them."""
    gram: ndarray
    products: ndarray
    """Each member's product with the residual."""
    novelty: ndarray
    """Each member's squared length outside the chosen span."""
    min_novelty: ndarray
    min_products: ndarray
    """A member must exceed these two to be chosen."""
    gains: ndarray
    basis: ndarray
    """Row k has each member's product with the k-th orthonormalised choice."""
    factor: ndarray
    """The Cholesky factor of the choices' Gram matrix, with its diagonal inverted."""
    coordinates: ndarray
    """The row's products with the orthonormalised choices."""

    @classmethod
    def of(cls, schedule: Schedule, x: ndarray) -> "Pool":
        sparsity = schedule.sparsity
        size = schedule.pool_size
        width = padded_width(size, x.dtype)
        return cls(
            atoms=np.empty(size, np.intp),
            members=simd.aligned((size, x.shape[1]), x.dtype),
            places=np.arange(size),
            gram=np.zeros((size, width), x.dtype),
            products=np.zeros((1, width), x.dtype),
            novelty=np.zeros((1, width), x.dtype),
            min_novelty=np.zeros((1, width), x.dtype),
            min_products=np.zeros((1, width), x.dtype),
            gains=np.zeros((1, width), x.dtype),
            basis=np.zeros((sparsity, width), x.dtype),
            factor=np.zeros((sparsity, sparsity), x.dtype),
            coordinates=np.zeros((1, sparsity), x.dtype),
        )


def pursue(signals: Tensor, atoms: Tensor, mask: Tensor | None, schedule: Schedule) -> Slots:
    """The codes on the atoms at unit length. A row that is not finite gets NaN for its values.

    In each round, a block of rows has its residuals correlated with all atoms. Each row then
    chooses a new support among the strongest atoms and its old support. The correlations only
    nominate, so they may be of atoms and residuals that are rounded to small integers.
    """
    x = signals.numpy()
    n_rounds = len(schedule.sizes)
    # Rounded products are float32, and a mask's weights, which multiply them, must be so too.
    may_round = mask is None or x.dtype == np.float32
    correlator = correlators.fastest(atoms.numpy(), len(x), n_rounds, may_round)
    mask_reader = MaskReader(mask, correlator.atoms)
    stopping = Stopping(schedule.signed, squared_tolerance=0.0, noise=rounding_noise(atoms))
    codes = Slots.zeros(x, schedule.sparsity)
    # For a few rows the atoms are read in place, as packing them would cost more than it saves.
    # Those rows are one block, and the threads share each of its products.
    is_one_block = isinstance(correlator, InPlace)
    block_rows = max(len(x), 1) if is_one_block else rows_per_block(len(x), BLOCK_ROWS)

    def work(spans: threads.Spans) -> None:
        block = Block.of(correlator, block_rows)
        shortlist = Shortlist.of(schedule.n_nominees, block)
        pool = Pool.of(schedule, x)
        for start, stop in spans:
            rows = np.arange(stop - start)
            unit_rows = x[start:stop].copy()
            lengths = np.empty((len(rows), 1))
            _normalise(unit_rows, lengths)
            masks = mask_reader.block(start, stop, block.products.dtype)
            batch = Batch(unit_rows, masks, unit_rows.copy(), codes.between(start, stop))
            for round_number, size in enumerate(schedule.sizes):
                _correlate(correlator, batch.residual, rows, block, round_number)
                _run_round(batch, size, correlator, block.products, stopping, shortlist, pool)
            codes.values[start:stop] *= lengths

    round_cost = correlator.atoms.size + schedule.n_nominees**2 * x.shape[1]
    threads.share(work, len(x), block_rows, cost=len(x) * n_rounds * round_cost, unit=TILE_ROWS)
    return codes


def _correlate(
    correlator: Correlator, x: ndarray, rows: ndarray, block: Block, pass_number: int
) -> None:
    if isinstance(correlator, InPlace):
        correlators.correlate_together(correlator, x, rows, block, pass_number)
    else:
        _correlate_in_this_thread(correlator, x, rows, block, pass_number)


@kernel
def _correlate_in_this_thread(
    correlator: Correlator, x: ndarray, rows: ndarray, block: Block, pass_number: int
) -> None:
    """``correlators.correlate``, compiled so that Python can call it."""
    correlators.correlate(correlator, x, rows, block, pass_number)


@kernel
def _normalise(x: ndarray, lengths: ndarray) -> None:
    """Scale the rows to unit length. One that is not finite becomes zero, with the length NaN."""
    for i in range(len(x)):
        length = np.sqrt(rowwise.energy(x, i))
        lengths[i, 0] = length if length < np.inf else np.nan
        if 0 < length < np.inf:
            for f in range(x.shape[1]):
                x[i, f] *= 1 / length
        else:
            x[i] = 0


@kernel
def _run_round(
    batch: Batch,
    size: int,
    correlator: Correlator,
    products: ndarray,
    stopping: Stopping,
    shortlist: Shortlist,
    pool: Pool,
) -> None:
    """Give each row a new code of up to ``size`` atoms, and its residual."""
    indices, values = batch.codes
    for i in range(len(batch.x)):
        # The pool takes the support, less any negative values that are barred, and the nominees.
        n_members = 0
        for k in range(size):
            if score_of(values[i, k], stopping.signed) > 0:
                pool.atoms[n_members] = indices[i, k]
                n_members += 1
        if rowwise.energy(batch.residual, i) > stopping.noise**2:
            n_nominees = _nominate(batch, i, correlator, products, stopping, shortlist)
            for k in range(n_nominees):
                pool.atoms[n_members] = shortlist.atoms[k]
                n_members += 1
        _fill_pool(batch, i, correlator, stopping.noise, pool, n_members)

        indices[i] = 0
        values[i] = 0
        n_chosen = _select(pool, n_members, size, stopping.signed, batch.codes, i)
        rowwise.copy_row(batch.x, i, batch.residual, i)
        rowwise.subtract_rows(batch.residual, i, pool.members, indices[i, :n_chosen], values[i])
        for k in range(n_chosen):  # Places in the pool become indices in the dictionary.
            indices[i, k] = pool.atoms[indices[i, k]]


@loop
def _nominate(
    batch: Batch,
    i: int,
    correlator: Correlator,
    products: ndarray,
    stopping: Stopping,
    shortlist: Shortlist,
) -> int:
    """List the atoms with the highest exact scores for row i's residual, and count them."""
    atoms = correlator.atoms
    weights = batch.masks.weights
    scoring.bound_scores(
        products, i, correlator.slack, weights, i, stopping.signed, shortlist.group_bounds
    )
    threshold = _threshold_for_nominees(shortlist)
    n_candidates = scoring.atoms_at_least(products, i, threshold, len(atoms), shortlist.candidates)

    n_listed = 0
    for atom in shortlist.candidates[:n_candidates]:
        product = dot(batch.residual, i, atoms, atom) * correlator.scales[atom]
        score = score_of(product, stopping.signed)
        if len(weights):
            score *= weights[i, atom]
        if score > stopping.noise:
            n_listed = _insert(shortlist, n_listed, atom, score)
    return n_listed


@inlined
def _threshold_for_nominees(shortlist: Shortlist) -> float:
    """A score that all n nominees reach: the n-th highest of the groups' lower bounds.

    If n groups each have an atom above some score, so do the n strongest atoms. The shortlist's own
    arrays serve to rank the groups.
    """
    n_listed = 0
    for group in range(shortlist.group_bounds.shape[1]):
        n_listed = _insert(shortlist, n_listed, group, shortlist.group_bounds[0, group])
    return shortlist.scores[n_listed - 1]


@loop
def _insert(shortlist: Shortlist, n_listed: int, atom: int, score: float) -> int:
    """Rank the atom among those listed, and return their new number. A full list drops its last."""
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
    batch: Batch, i: int, correlator: Correlator, noise: float, pool: Pool, n_members: int
) -> None:
    """Gather the members, and form their products with each other and with row i."""
    members = pool.members[:n_members]
    for j in range(n_members):
        atom = pool.atoms[j]
        scale = correlator.scales[atom]
        rowwise.copy_masked(correlator.atoms, atom, scale, batch.masks.visible, i, members, j)

    # The lower triangle of the Gram matrix is computed here, and mirrored in the next loop.
    for first in range(0, n_members, GROUP_ATOMS):
        correlate_four(members, pool.places[first:n_members], members, first, pool.gram[first:])

    pool.novelty[0] = 0  # This bars the places beyond the members.
    eps = np.finfo(members.dtype).eps
    for j in range(n_members):
        for other in range(j + 1, n_members):
            pool.gram[j, np.uintp(other)] = pool.gram[np.uintp(other), j]
        squared_length = pool.gram[j, j]
        pool.products[0, j] = dot(batch.x, i, members, j)
        pool.novelty[0, j] = squared_length
        pool.min_novelty[0, j] = max(MIN_NOVELTY * squared_length, eps)
        pool.min_products[0, j] = noise * np.sqrt(squared_length)


@loop
def _select(pool: Pool, n_members: int, size: int, signed: bool, codes: Slots, i: int) -> int:
    """Choose up to ``size`` members by orthogonal least squares, and return their number.

    Row i of ``codes`` receives their places in the pool, and their values.
    """
    keeps_positive = not signed and size == codes.values.shape[1]
    for k in range(size):
        _find_gains(pool, signed)
        while True:
            place, gain = scoring.strongest(pool.gains, np.intp(0), np.bool_(False))
            if not gain > 0:
                _solve(pool, k, codes.values, i)
                return k

            for earlier in range(k):
                pool.factor[k, earlier] = pool.basis[earlier, place]
            pool.factor[k, k] = 1 / np.sqrt(pool.novelty[0, place])
            pool.coordinates[0, k] = pool.products[0, place] * pool.factor[k, k]
            if not keeps_positive:
                break
            all_are_positive = _solve(pool, k + 1, codes.values, i)
            if all_are_positive:
                break
            # This member would turn an earlier value negative, so the next best is tried.
            codes.values[i, k] = 0
            pool.gains[0, place] = 0

        codes.indices[i, k] = place
        _project_out(pool, n_members, k, place)
    _solve(pool, size, codes.values, i)
    return size


@loop
def _find_gains(pool: Pool, signed: bool) -> None:
    """Set ``gains = products ** 2 / novelty``, and 0 for a member that may not be chosen."""
    zero = splat(0, pool.gains)
    for j in range(0, pool.gains.shape[1], lanes(pool.gains)):
        score = simd.abs_if(load(pool.products, 0, j), signed)
        novelty = load(pool.novelty, 0, j)
        gain = simd.divide(simd.multiply(score, score), novelty)
        gain = simd.if_greater(novelty, load(pool.min_novelty, 0, j), gain, zero)
        gain = simd.if_greater(score, load(pool.min_products, 0, j), gain, zero)
        store(pool.gains, 0, j, gain)


@loop
def _project_out(pool: Pool, n_members: int, k: int, place: int) -> None:
    """Add row k to the basis, for the member at ``place``, and update the other members.

    basis[k]  = (gram[place] - L[k, :k] @ basis[:k]) / L[k, k]
    products -= coordinates[k] * basis[k]
    novelty  -= basis[k] ** 2
    """
    basis = pool.basis
    for j in range(0, n_members, lanes(basis)):
        row = load(pool.gram, place, j)
        for earlier in range(k):
            row = fma(splat(-pool.factor[k, earlier], basis), load(basis, earlier, j), row)
        row = simd.multiply(row, splat(pool.factor[k, k], basis))
        store(basis, k, j, row)

        products = fma(splat(-pool.coordinates[0, k], basis), row, load(pool.products, 0, j))
        store(pool.products, 0, j, products)
        novelty = simd.subtract(load(pool.novelty, 0, j), simd.multiply(row, row))
        store(pool.novelty, 0, j, novelty)


@loop
def _solve(pool: Pool, size: int, values: ndarray, i: int) -> bool:
    """Fit ``values[i]`` for the first ``size`` choices, and return whether all are positive."""
    for k in range(size):
        values[i, k] = pool.coordinates[0, k]
    back_substitute(pool.factor, np.intp(0), size, values, i)

    n_positive = 0
    for k in range(size):
        if values[i, k] > 0:
            n_positive += 1
    return n_positive == size
