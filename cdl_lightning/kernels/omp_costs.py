"""Which form of OMP should be the fastest on a CPU for a problem of some size.

The numbers of cycles are fitted to timings. A poor choice costs only time, because all forms give
the same codes.
"""

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.kernels.omp_torch import Rules
from cdl_lightning.kernels.products import TILE_ROWS
from cdl_lightning.kernels.simd import BYTES, HAS_INTEGER_PAIRS

MAX_GRAM_BYTES = 2**30

# Packing the atoms takes as long as some tens of passes of one row over them.
_MAX_PASSES_IN_PLACE = 100
# Rounding a row and checking its choice cost so many multiply-adds per feature and per atom.
_ROUNDING_COST = 40

# A Gram matrix of fewer multiply-adds costs next to nothing, and small jobs then compile one form.
_SMALL_GRAM_COST = 4e6
# The Gram form needs a squared tolerance of so many rounding errors of a row's energy.
_MIN_TOLERANCE_IN_ROUNDING_ERRORS = 300

_FMAS_PER_CYCLE = 2
_CYCLES_TO_STORE_A_GRAM_ENTRY = 1
# A step of the Gram form reads the basis at this rate, and one row of the Gram matrix.
_BASIS_BYTES_PER_CYCLE = 120
# That row takes longer as the matrix grows: from so many atoms on, as long as so many of the basis.
_UNCACHED_GRAM_ATOMS = 3000
_BASIS_ROWS_PER_UNCACHED_GRAM_ROW = 30

# What a step of the residual form takes besides its products.
_CYCLES_TO_SCORE_AN_ATOM = 0.3
_ORTHOGONALISED_NUMBERS_PER_CYCLE = 6
_CYCLES_PER_RESIDUAL_STEP = 400

_MIN_SCREENED_ROWS = 100
# For each atom, screening saves sparsity * (sparsity - the first) / the second cycles of passes.
_SCREENING_BREAK_EVEN_SPARSITY = 4
_SCREENED_ENTRIES_PER_SAVED_CYCLE = 150
# What it takes to check one screened choice in full precision.
_CHECKING_CYCLES_PER_FEATURE = 0.6
_CHECKING_CYCLES_PER_SLOT = 3
_CHECKING_CYCLES_PER_STEP = 150
# With a rounded Gram matrix, a row's exact entries take so many cycles per feature and sparsity^2.
_EXACT_ENTRY_CYCLES = 0.2


def gram_fits(n_atoms: int, dtype: np.dtype) -> bool:
    """Whether a Gram matrix stays within ``MAX_GRAM_BYTES``."""
    return n_atoms**2 * dtype.itemsize <= MAX_GRAM_BYTES


def in_place_pays(n_rows: int, n_passes: int) -> bool:
    """Whether the rows are too few to repay packing the atoms, or fill at most one tile."""
    return n_rows <= TILE_ROWS or n_rows * n_passes <= _MAX_PASSES_IN_PLACE


def rounding_pays(n_atoms: int, n_features: int) -> bool:
    """Whether halving a row's products outweighs rounding it and checking the choice."""
    return HAS_INTEGER_PAIRS and n_atoms * n_features > _ROUNDING_COST * (n_atoms + n_features)


def gram_pays(x: ndarray, n_atoms: int, rules: Rules) -> bool:
    """Whether the Gram form can code the rows ``x``, and in less time than the residual form."""
    n_rows, n_features = x.shape
    if n_rows == 0 or not gram_fits(n_atoms, x.dtype):
        return False
    if rules.tolerance and _is_lost_in_rounding(rules.tolerance, x):
        return False
    if n_atoms**2 * n_features < _SMALL_GRAM_COST:
        return True
    if in_place_pays(n_rows, rules.sparsity):
        return False
    gram_cycles = _gram_form_cycles(x, n_atoms, rules.sparsity)
    return gram_cycles < _residual_form_cycles(x, n_atoms, rules.sparsity)


def _is_lost_in_rounding(tolerance: float, x: ndarray) -> bool:
    """Whether the Gram form, which gets the squared error by subtraction, would miss it."""
    largest_norm = float(torch.linalg.vector_norm(torch.from_numpy(x), dim=1).max())
    least_share = _MIN_TOLERANCE_IN_ROUNDING_ERRORS * np.finfo(x.dtype).eps
    return tolerance**2 < least_share * largest_norm**2


def _gram_form_cycles(x: ndarray, n_atoms: int, sparsity: int) -> float:
    """Cycles per atom for half the Gram matrix, and for the later steps, which wait for memory."""
    matrix_cycles = n_atoms * (_cycles_per_product(x) / 2 + _CYCLES_TO_STORE_A_GRAM_ENTRY)
    uncached_share = min(1, n_atoms / _UNCACHED_GRAM_ATOMS)
    rows_read = sparsity + _BASIS_ROWS_PER_UNCACHED_GRAM_ROW * uncached_share
    step_cycles = rows_read * x.itemsize / _BASIS_BYTES_PER_CYCLE
    return matrix_cycles + len(x) * (sparsity - 1) * step_cycles


def _residual_form_cycles(x: ndarray, n_atoms: int, sparsity: int) -> float:
    """Cycles per atom for the steps after each row's first, which wait for arithmetic."""
    n_rows, n_features = x.shape
    product_cycles = _cycles_per_product(x)
    if x.dtype == np.float32 and rounding_pays(n_atoms, n_features):
        product_cycles /= 2
    orthogonalising_cycles = sparsity * n_features / _ORTHOGONALISED_NUMBERS_PER_CYCLE
    overhead_cycles = (orthogonalising_cycles + _CYCLES_PER_RESIDUAL_STEP) / n_atoms
    return n_rows * (sparsity - 1) * (product_cycles + _CYCLES_TO_SCORE_AN_ATOM + overhead_cycles)


def _cycles_per_product(x: ndarray) -> float:
    return x.shape[1] * x.itemsize / (_FMAS_PER_CYCLE * BYTES)


def screening_pays(x: ndarray, n_atoms: int, sparsity: int) -> bool:
    """Whether the Gram form saves more by 16-bit products and passes than it spends on checks."""
    n_rows, n_features = x.shape
    if not HAS_INTEGER_PAIRS or n_rows < _MIN_SCREENED_ROWS:
        return False
    saved_in_products = n_features / BYTES
    screened_entries = sparsity * (sparsity - _SCREENING_BREAK_EVEN_SPARSITY)
    saved_in_passes = screened_entries / _SCREENED_ENTRIES_PER_SAVED_CYCLE
    cycles_per_check = (
        _CHECKING_CYCLES_PER_FEATURE * n_features
        + _CHECKING_CYCLES_PER_SLOT * sparsity
        + _CHECKING_CYCLES_PER_STEP
    )
    return n_atoms * (saved_in_products + saved_in_passes) > sparsity * cycles_per_check


def rounded_gram_pays(n_rows: int, n_atoms: int, sparsity: int) -> bool:
    """Whether halving the Gram matrix's time outweighs the exact entries that rows then compute."""
    return n_atoms**2 / BYTES > _EXACT_ENTRY_CYCLES * n_rows * sparsity**2
