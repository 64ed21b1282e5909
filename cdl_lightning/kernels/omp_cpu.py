"""The driver of OMP on the CPU: it picks a form, and shares blocks of rows among the threads.

| form | each step | its kernel is in |
|---|---|---|
| Gram | updates the products from one row of the Gram matrix | ``omp_gram`` |
| screened Gram | does so in 16 bits, and checks the best atoms exactly | ``omp_screened`` |
| residual | multiplies a block of residuals with the packed atoms | ``omp_residual`` |
| in place | does so for a few rows, without packing the atoms | ``omp_residual`` |

All forms give the same codes, up to rounding. ``omp_costs`` estimates which is the fastest.
"""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.kernels import (
    correlators,
    omp_costs,
    omp_gram,
    omp_non_negative,
    omp_residual,
    omp_screened,
    omp_torch,
    products,
    threads,
)
from cdl_lightning.kernels.correlators import Block, InPlace, Rounded
from cdl_lightning.kernels.jit import kernel
from cdl_lightning.kernels.masks import NO_MASKS, MaskReader
from cdl_lightning.kernels.omp_gram import Dictionary
from cdl_lightning.kernels.omp_screened import Gram
from cdl_lightning.kernels.omp_torch import Rules, rounding_noise
from cdl_lightning.kernels.products import BLOCK_ROWS, TILE_ROWS, rows_per_block
from cdl_lightning.kernels.pursuit import Slots, Stopping
from cdl_lightning.kernels.simd import aligned
from cdl_lightning.kernels.strips import padded_width

# With a small dictionary a block grows to this size, or the calls from Python would dominate.
_MIN_BLOCK_BYTES = 2**18
# The residual form keeps an orthonormal basis for each row of a block. This bounds their total.
_MAX_BASIS_BYTES = 2**23
# Atoms of more numbers than this do not stay in a core's cache.
_MAX_CACHED_NUMBERS = 2**21
# The screened form takes a batch if it can code this share of so many of its first rows.
_MIN_TRIAL_SHARE = 0.5
_TRIAL_ROWS = 12
# The fixed time of one step of one row, in multiply-adds. It only decides the number of threads.
_STEP_COST = 2000
# Reading an atom in place takes as long as multiplying it with so many rows.
_ROWS_PER_READING = 2


def omp(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules) -> tuple[Tensor, Tensor]:
    """The indices and values of the codes of ``x`` on unit atoms.

    A row that is not finite gets NaN for its first value.
    """
    rows = x.numpy()
    stopping = _stopping(rules, atoms)
    codes = Slots.zeros(rows, rules.sparsity)
    if mask is None and omp_costs.gram_pays(rows, len(atoms), rules):
        _code_by_gram(rows, atoms.numpy(), stopping, codes)
    else:
        _code_by_residual(rows, atoms.numpy(), mask, stopping, codes)
    return torch.from_numpy(codes.indices), torch.from_numpy(codes.values)


def from_weight(x: Tensor, weight: Tensor, rules: Rules) -> Codes | None:
    """Signed codes on the rows of ``weight`` at unit length, or None if a signal is not finite.

    Only the Gram form needs a normalised copy of the weight.
    """
    rows = x.numpy()
    atoms = weight.numpy()
    stopping = _stopping(rules, weight)
    codes = Slots.zeros(rows, rules.sparsity)
    if omp_costs.in_place_pays(len(rows), rules.sparsity):
        _code_in_place(rows, atoms, stopping, codes)
    elif omp_costs.gram_pays(rows, len(atoms), rules):
        _code_by_gram(rows, unit_rows(weight).numpy(), stopping, codes)
    else:
        _code_by_residual(rows, atoms, None, stopping, codes)
    return finite_codes(codes, len(atoms))


def non_negative(
    x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules
) -> tuple[Tensor, Tensor]:
    """The indices and values of non-negative codes on unit atoms, by Lawson and Hanson's method."""
    rows = x.numpy()
    has_gram = mask is None and omp_costs.gram_pays(rows, len(atoms), rules)
    if not has_gram and atoms.numel() > _MAX_CACHED_NUMBERS:
        # The kernel would read all atoms for each step of each row, and torch once for all rows.
        return omp_torch.non_negative(x, atoms, mask, rules)

    codes = Slots.zeros(rows, rules.sparsity)
    _code_non_negative(rows, atoms.numpy(), mask, has_gram, _stopping(rules, atoms), codes)
    return torch.from_numpy(codes.indices), torch.from_numpy(codes.values)


def finite_codes(codes: Slots, n_atoms: int) -> Codes | None:
    """The slots as ``Codes``, or None if a kernel has marked some row as not finite."""
    if _any_row_starts_with_nan(codes.values):
        return None
    return Codes(torch.from_numpy(codes.indices), torch.from_numpy(codes.values), n_atoms)


@kernel
def _any_row_starts_with_nan(values: ndarray) -> bool:
    n_marked = 0
    for i in range(len(values)):
        if np.isnan(values[i, 0]):
            n_marked += 1
    return n_marked > 0


def _stopping(rules: Rules, atoms: Tensor) -> Stopping:
    squared_tolerance = float(rules.tolerance) ** 2 if rules.tolerance else -math.inf
    return Stopping(rules.signed, squared_tolerance, rounding_noise(atoms))


def _code_by_gram(x: ndarray, atoms: ndarray, stopping: Stopping, codes: Slots) -> None:
    if x.dtype == np.float32 and omp_costs.screening_pays(x, len(atoms), codes.sparsity):
        _code_by_screened_gram(x, atoms, stopping, codes)
    else:
        _code_by_exact_gram(x, Dictionary.of(atoms), stopping, codes)


def _code_by_exact_gram(
    x: ndarray, dictionary: Dictionary, stopping: Stopping, codes: Slots
) -> None:
    sparsity = codes.sparsity
    padded_atoms = dictionary.gram.shape[1]
    row_bytes = x.itemsize * (padded_atoms + x.shape[1])
    block_rows = rows_per_block(len(x), max(BLOCK_ROWS, _MIN_BLOCK_BYTES // row_bytes))

    def work(spans: threads.Spans) -> None:
        scratch = omp_gram.Scratch.of(dictionary.gram, block_rows, sparsity)
        for start, stop in spans:
            block_codes = codes.between(start, stop)
            omp_gram.code_block(x[start:stop], dictionary, stopping, scratch, block_codes)

    row_cost = dictionary.panels.size + sparsity * (sparsity * padded_atoms + _STEP_COST)
    threads.share(work, len(x), block_rows, cost=len(x) * row_cost, unit=TILE_ROWS)


def _code_by_screened_gram(x: ndarray, atoms: ndarray, stopping: Stopping, codes: Slots) -> None:
    """Code the rows that screening suits, and then the others by an exact form."""
    correlator = Rounded.of(atoms)
    if omp_costs.rounded_gram_pays(len(x), len(atoms), codes.sparsity):
        dictionary = None
        gram = Gram.rounded(correlator)
    else:
        dictionary = Dictionary.of(atoms)
        gram = Gram.exact(dictionary.gram)

    is_coded = np.zeros(len(x), bool)
    _screen_rows(x[:_TRIAL_ROWS], correlator, gram, stopping, codes, is_coded)
    if is_coded[:_TRIAL_ROWS].mean() >= _MIN_TRIAL_SHARE:
        _screen_rows(x, correlator, gram, stopping, codes, is_coded)
    del gram  # A rounded matrix is freed before an exact one is made.

    uncoded_rows = x[~is_coded]
    if len(uncoded_rows) == 0:
        return
    exact_codes = Slots.zeros(uncoded_rows, codes.sparsity)
    if dictionary is not None:
        _code_by_exact_gram(uncoded_rows, dictionary, stopping, exact_codes)
    elif omp_costs.gram_pays(uncoded_rows, len(atoms), Rules(codes.sparsity)):
        _code_by_exact_gram(uncoded_rows, Dictionary.of(atoms), stopping, exact_codes)
    else:
        _code_by_residual(uncoded_rows, atoms, None, stopping, exact_codes)
    codes.indices[~is_coded] = exact_codes.indices
    codes.values[~is_coded] = exact_codes.values


def _screen_rows(
    x: ndarray, correlator: Rounded, gram: Gram, stopping: Stopping, codes: Slots, is_coded: ndarray
) -> None:
    """Run the screened form, and mark in ``is_coded`` the rows that it did not give up."""
    sparsity = codes.sparsity
    block_rows = rows_per_block(len(x), BLOCK_ROWS)

    def work(spans: threads.Spans) -> None:
        block = Block.of(correlator, block_rows)
        scratch = omp_screened.Scratch.of(gram, sparsity)
        for start, stop in spans:
            omp_screened.code_block(
                x[start:stop],
                np.arange(stop - start),
                correlator,
                gram,
                stopping,
                block,
                scratch,
                codes.between(start, stop),
                is_coded[start:stop],
            )

    row_cost = correlator.atoms.size + sparsity**2 * len(correlator.atoms)
    threads.share(work, len(x), block_rows, cost=len(x) * row_cost, unit=TILE_ROWS)


def _code_by_residual(
    x: ndarray, atoms: ndarray, mask: Tensor | None, stopping: Stopping, codes: Slots
) -> None:
    sparsity = codes.sparsity
    if mask is None and omp_costs.in_place_pays(len(x), sparsity):
        _code_in_place(x, atoms, stopping, codes)
        return

    correlator = correlators.fastest(atoms, len(x), sparsity, may_round=x.dtype == np.float32)
    mask_reader = MaskReader(mask, atoms)
    block_rows = _residual_block_rows(x, len(atoms), sparsity)

    def work(spans: threads.Spans) -> None:
        block = Block.of(correlator, block_rows)
        progress = omp_residual.empty_progress(atoms, block_rows, sparsity)
        progress = progress._replace(basis=aligned(progress.basis.shape, x.dtype))
        for start, stop in spans:
            masks = mask_reader.block(start, stop, x.dtype)
            block_codes = codes.between(start, stop)
            omp_residual.code_block(
                x[start:stop], correlator, masks, stopping, block, progress, block_codes
            )

    row_cost = sparsity * (atoms.size + _STEP_COST)
    threads.share(work, len(x), block_rows, cost=len(x) * row_cost, unit=TILE_ROWS)


def _residual_block_rows(x: ndarray, n_atoms: int, sparsity: int) -> int:
    """The rows in a block of the residual form, where each has its products and a basis."""
    basis_bytes = sparsity * x.shape[1] * x.itemsize
    row_bytes = n_atoms * x.itemsize + basis_bytes
    preferred_rows = max(BLOCK_ROWS, _MIN_BLOCK_BYTES // row_bytes)
    return rows_per_block(len(x), min(preferred_rows, _MAX_BASIS_BYTES // basis_bytes))


def _code_in_place(x: ndarray, atoms: ndarray, stopping: Stopping, codes: Slots) -> None:
    """Code a few rows as one block. If that is worth several threads, they divide the atoms."""
    n_threads = threads.n_threads(max(len(x), _ROWS_PER_READING) * codes.sparsity * atoms.size)
    if n_threads == 1 or len(x) == 0:
        omp_residual.code_in_place(x, atoms, padded_width(len(atoms), x.dtype), stopping, codes)
        return

    correlator = InPlace.of(atoms)
    masks = NO_MASKS[x.dtype]
    block = Block.of(correlator, len(x))
    progress = omp_residual.empty_progress(atoms, len(x), codes.sparsity)
    team = omp_residual.Team.of(len(atoms), n_threads)
    omp_residual.begin(x, stopping, progress)

    def work(_: threads.Spans) -> None:
        omp_residual.code_together(correlator, masks, stopping, block, progress, codes, team)

    threads.share(work, n_items=n_threads, grain=1, cost=math.inf)


def _code_non_negative(
    x: ndarray,
    atoms: ndarray,
    mask: Tensor | None,
    has_gram: bool,
    stopping: Stopping,
    codes: Slots,
) -> None:
    panels = products.pack(atoms)
    gram = products.gram(atoms, panels) if has_gram else atoms[:0]
    mask_reader = MaskReader(mask, atoms)
    block_rows = rows_per_block(len(x), BLOCK_ROWS)

    def work(spans: threads.Spans) -> None:
        block_products = products.scratch(block_rows, len(atoms), x.dtype)
        scratch = omp_non_negative.Scratch.of(atoms, codes.sparsity)
        for start, stop in spans:
            products.correlate(x, np.arange(start, stop), panels, 0, block_products)
            problem = omp_non_negative.Problem(
                x=x[start:stop],
                atoms=atoms,
                masks=mask_reader.block(start, stop, x.dtype),
                gram=gram,
                products=block_products,
            )
            omp_non_negative.code_block(problem, stopping, scratch, codes.between(start, stop))

    row_cost = codes.sparsity * (atoms.size + _STEP_COST)
    threads.share(work, len(x), block_rows, cost=len(x) * row_cost)
