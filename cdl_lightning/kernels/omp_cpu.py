"""The driver of OMP on the CPU: it picks a form, and shares blocks of rows among the threads.

All forms give the same codes, up to rounding.
"""

import functools
import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.kernels import (
    omp_gram,
    omp_non_negative,
    omp_residual,
    omp_screened,
    omp_torch,
    products,
    threads,
)
from cdl_lightning.kernels.correlators import Block, Correlator, InPlace, Packed, Rounded
from cdl_lightning.kernels.jit import kernel
from cdl_lightning.kernels.masks import NO_MASKS, MaskReader
from cdl_lightning.kernels.omp_screened import Gram
from cdl_lightning.kernels.omp_torch import Rules, rounding_noise
from cdl_lightning.kernels.products import BLOCK_ROWS, STRIP_VECTORS, TILE_ROWS
from cdl_lightning.kernels.pursuit import Slots, Stopping
from cdl_lightning.kernels.simd import BYTES, HAS_INTEGER_PAIRS, aligned

MAX_GRAM_BYTES = 2**30
# The residual form keeps an orthonormal basis for each row of a block; this bounds their total.
_BASIS_BYTES = 2**23
# A Gram matrix of fewer multiply-adds costs next to nothing, and small jobs then compile one form.
_SMALL_GRAM = 4e6
# Atoms of more numbers than this do not stay in a core's cache.
_CACHED_NUMBERS = 2**21
# So many rows show whether the screened form suits a batch.
_TRIAL_ROWS = 12


def omp(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules) -> tuple[Tensor, Tensor]:
    """Indices and values of the codes on unit atoms, by whichever form needs less work.

    A row that is not finite gets NaN for its first value.
    """
    rows = x.numpy()
    stopping = _stopping(rules, atoms)
    codes = blank_codes(rows, rules.sparsity)
    if mask is None and _gram_pays(rows, len(atoms), rules):
        _by_gram(rows, atoms.numpy(), stopping, codes)
    else:
        _by_residual(rows, atoms.numpy(), mask, stopping, codes)
    return torch.from_numpy(codes.indices), torch.from_numpy(codes.values)


def from_weight(x: Tensor, weight: Tensor, rules: Rules) -> Codes | None:
    """Signed codes on the unit rows of ``weight``; None if a row is not finite."""
    rows = x.numpy()
    atoms = weight.numpy()
    stopping = _stopping(rules, weight)
    codes = blank_codes(rows, rules.sparsity)
    if _in_place_pays(len(rows), rules.sparsity):
        _in_place(rows, atoms, stopping, codes)
    elif _gram_pays(rows, len(atoms), rules):
        _by_gram(rows, unit_rows(weight).numpy(), stopping, codes)
    else:
        _by_residual(rows, atoms, None, stopping, codes)
    return finite_codes(codes, len(atoms))


def finite_codes(codes: Slots, n_atoms: int) -> Codes | None:
    """None if a kernel has marked some row as not finite."""
    if _has_marked_row(codes.values):
        return None
    return Codes(torch.from_numpy(codes.indices), torch.from_numpy(codes.values), n_atoms)


@kernel
def _has_marked_row(values: ndarray) -> bool:
    n_marked = 0
    for i in range(len(values)):
        n_marked += np.isnan(values[i, 0])
    return n_marked > 0


def blank_codes(x: ndarray, sparsity: int) -> Slots:
    return Slots(np.zeros((len(x), sparsity), np.int64), np.zeros((len(x), sparsity), x.dtype))


def rows_per_block(n_rows: int, most: int) -> int:
    """Whole tiles, about ``most``, and equally many blocks for each thread."""
    n_blocks = threads.count() * -(-n_rows // (max(most, 1) * threads.count()))
    return TILE_ROWS * max(1, -(-n_rows // (TILE_ROWS * max(n_blocks, 1))))


def correlator_for(atoms: ndarray, n_rows: int, n_passes: int, may_round: bool) -> Correlator:
    """The one with which ``n_passes`` over the atoms take the least time."""
    if _in_place_pays(n_rows, n_passes):
        return InPlace.of(atoms)
    if may_round and _rounding_pays(*atoms.shape):
        return Rounded.of(atoms)
    return Packed.of(atoms)


def _stopping(rules: Rules, atoms: Tensor) -> Stopping:
    tolerance = float(rules.tolerance) ** 2 if rules.tolerance else -math.inf
    return Stopping(rules.signed, tolerance, rounding_noise(atoms))


def _in_place_pays(n_rows: int, n_passes: int) -> bool:
    """Packing takes as long as some tens of products, and its tiles are six rows high."""
    return n_rows <= TILE_ROWS or n_rows * n_passes <= 100


def _rounding_pays(n_atoms: int, n_features: int) -> bool:
    """Whether halving a row's products outweighs rounding it, and checking the choice."""
    return HAS_INTEGER_PAIRS and n_atoms * n_features > 40 * (n_atoms + n_features)


def _gram_pays(x: ndarray, n_atoms: int, rules: Rules) -> bool:
    n_rows, n_features = x.shape
    if not n_rows or n_atoms**2 * x.itemsize > MAX_GRAM_BYTES:
        return False
    if rules.tolerance:
        # The Gram form finds the residual's energy by subtraction, which hides a tiny residual.
        largest = float(torch.linalg.vector_norm(torch.from_numpy(x), dim=1).max())
        if rules.tolerance**2 < 300 * np.finfo(x.dtype).eps * largest**2:
            return False
    if n_atoms**2 * n_features < _SMALL_GRAM:
        return True
    if _in_place_pays(n_rows, rules.sparsity):
        return False
    # Cycles per atom, fitted to timings; a poor choice costs only time.
    # A step of the Gram form waits for memory, and the others for arithmetic.
    per_product = n_features * x.itemsize / (2 * BYTES)
    later_steps = n_rows * (rules.sparsity - 1)
    per_step = (rules.sparsity + 30 * min(1, n_atoms / 3000)) * x.itemsize / 120
    with_gram = n_atoms * (per_product / 2 + 1) + later_steps * per_step
    if x.dtype == np.float32 and _rounding_pays(n_atoms, n_features):
        per_product /= 2
    orthogonalising = (rules.sparsity * n_features / 6 + 400) / n_atoms
    return with_gram < later_steps * (per_product + 0.3 + orthogonalising)


def _screening_pays(x: ndarray, n_atoms: int, sparsity: int) -> bool:
    """It halves the products and shortens the passes, but must check each choice. In cycles."""
    n_features = x.shape[1]
    saved = n_atoms * (n_features / BYTES + sparsity * (sparsity - 4) / 150)
    added = sparsity * (0.6 * n_features + 3 * sparsity + 150)
    return HAS_INTEGER_PAIRS and len(x) >= 100 and saved > added


def _rounded_gram_pays(n_rows: int, n_atoms: int, sparsity: int) -> bool:
    """It saves half of the matrix's time, but the rows must compute their own exact entries."""
    return n_atoms**2 / BYTES > 0.2 * n_rows * sparsity**2


def _by_gram(x: ndarray, atoms: ndarray, stopping: Stopping, codes: Slots) -> None:
    sparsity = codes.values.shape[1]

    @functools.cache
    def exact() -> tuple[ndarray, ndarray]:
        panels = products.pack(atoms)
        return panels, products.gram(atoms, panels)

    if x.dtype != np.float32 or not _screening_pays(x, len(atoms), sparsity):
        return _plain(x, *exact(), stopping, codes)
    table = Rounded.of(atoms)
    is_rounded = _rounded_gram_pays(len(x), len(atoms), sparsity)
    gram = Gram.rounded(table) if is_rounded else Gram.exact(exact()[1])
    is_coded = np.zeros(len(x), bool)
    _screened(x[:_TRIAL_ROWS], table, gram, stopping, codes, is_coded)
    if is_coded[:_TRIAL_ROWS].mean() >= 0.5:
        _screened(x, table, gram, stopping, codes, is_coded)
    del gram
    given_up = x[~is_coded]
    if not len(given_up):
        return
    rest = blank_codes(given_up, sparsity)
    if is_rounded and not _gram_pays(given_up, len(atoms), Rules(sparsity)):
        _by_residual(given_up, atoms, None, stopping, rest)
    else:
        _plain(given_up, *exact(), stopping, rest)
    codes.indices[~is_coded] = rest.indices
    codes.values[~is_coded] = rest.values


def _plain(x: ndarray, panels: ndarray, gram: ndarray, stopping: Stopping, codes: Slots) -> None:
    sparsity = codes.values.shape[1]
    strip = STRIP_VECTORS * BYTES // x.itemsize
    n_strips = gram.shape[1] // strip
    # Small dictionaries take many blocks at once, or the calls from Python would dominate.
    row_bytes = x.itemsize * (gram.shape[1] + x.shape[1])
    grain = rows_per_block(len(x), max(BLOCK_ROWS, 2**18 // row_bytes))

    def work(spans: threads.Spans) -> None:
        block = products.scratch(grain, n_strips * strip, x.dtype)
        rows = np.arange(grain)
        basis = aligned((n_strips, sparsity * strip), x.dtype)
        factor = np.empty((sparsity + 1, sparsity), x.dtype)
        for start, stop in spans:
            part = x[start:stop]
            state = (basis, factor, codes.indices[start:stop], codes.values[start:stop])
            omp_gram.code_block(part, rows[: len(part)], panels, block, gram, stopping, state)

    cost = len(x) * (panels.size + sparsity * (sparsity * gram.shape[1] + 2000))
    threads.share(work, len(x), grain, cost, TILE_ROWS)


def _screened(
    x: ndarray, table: Rounded, gram: Gram, stopping: Stopping, codes: Slots, is_coded: ndarray
) -> None:
    sparsity = codes.values.shape[1]
    grain = rows_per_block(len(x), BLOCK_ROWS)

    def work(spans: threads.Spans) -> None:
        block = Block.of(table, grain)
        scratch = omp_screened.Scratch.of(gram.entries, sparsity)
        for start, stop in spans:
            omp_screened.code_block(
                x[start:stop],
                np.arange(stop - start),
                table,
                gram,
                stopping,
                block,
                scratch,
                codes.between(start, stop),
                is_coded[start:stop],
            )

    cost = len(x) * (table.atoms.size + sparsity**2 * len(table.atoms))
    threads.share(work, len(x), grain, cost, TILE_ROWS)


def _by_residual(
    x: ndarray, atoms: ndarray, mask: Tensor | None, stopping: Stopping, codes: Slots
) -> None:
    sparsity = codes.values.shape[1]
    if mask is None and _in_place_pays(len(x), sparsity):
        return _in_place(x, atoms, stopping, codes)
    table = correlator_for(atoms, len(x), sparsity, may_round=x.dtype == np.float32)
    wanted = max(BLOCK_ROWS, 2**18 // (x.itemsize * (len(atoms) + sparsity * x.shape[1])))
    grain = rows_per_block(len(x), min(wanted, _BASIS_BYTES // (sparsity * atoms[0].nbytes)))
    masks = MaskReader(mask, atoms)

    def work(spans: threads.Spans) -> None:
        block = Block.of(table, grain)
        progress = omp_residual.blank_progress(atoms, grain, sparsity)
        progress = progress._replace(basis=aligned(progress.basis.shape, x.dtype))
        for start, stop in spans:
            omp_residual.code_block(
                x[start:stop],
                table,
                masks.block(start, stop, x.dtype),
                stopping,
                block,
                progress,
                codes.between(start, stop),
            )

    threads.share(work, len(x), grain, len(x) * sparsity * (atoms.size + 2000), TILE_ROWS)


def _in_place(x: ndarray, atoms: ndarray, stopping: Stopping, codes: Slots) -> None:
    sparsity = codes.values.shape[1]
    # Reading an atom takes as long as multiplying it with a few rows.
    n_threads = threads.n_threads(max(len(x), 2) * sparsity * atoms.size)
    if n_threads == 1 or not len(x):
        n_scores = products.padded(len(atoms), x.dtype)
        return omp_residual.code_in_place(x, atoms, n_scores, stopping, codes)
    table = InPlace.of(atoms)
    block = Block.of(table, len(x))
    progress = omp_residual.blank_progress(atoms, len(x), sparsity)
    counters = np.zeros(4, np.int64)
    omp_residual.begin(x, stopping, progress)

    def work(_: threads.Spans) -> None:
        masks = NO_MASKS[x.dtype]
        omp_residual.code_together(
            table, masks, stopping, block, progress, codes, n_threads, counters
        )

    threads.share(work, n_threads, 1, cost=math.inf)


def non_negative(
    x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules
) -> tuple[Tensor, Tensor]:
    """Indices and values by Lawson and Hanson's method."""
    rows = x.numpy()
    dictionary = atoms.numpy()
    has_gram = mask is None and _gram_pays(rows, len(atoms), rules)
    if not has_gram and dictionary.size > _CACHED_NUMBERS:
        # The kernel would read all atoms for each step of each row, and torch once for all rows.
        return omp_torch.non_negative(x, atoms, mask, rules)
    panels = products.pack(dictionary)
    gram = products.gram(dictionary, panels) if has_gram else dictionary[:0]
    masks = MaskReader(mask, dictionary)
    stopping = _stopping(rules, atoms)
    codes = blank_codes(rows, rules.sparsity)
    grain = rows_per_block(len(rows), BLOCK_ROWS)

    def work(spans: threads.Spans) -> None:
        block = products.scratch(grain, len(atoms), rows.dtype)
        scratch = omp_non_negative.Scratch.of(dictionary, rules.sparsity)
        for start, stop in spans:
            products.correlate(rows, np.arange(start, stop), panels, 0, block)
            problem = omp_non_negative.Problem(
                rows[start:stop], dictionary, masks.block(start, stop, rows.dtype), gram, block
            )
            omp_non_negative.code_block(problem, stopping, scratch, codes.between(start, stop))

    threads.share(
        work, len(rows), grain, cost=len(rows) * rules.sparsity * (dictionary.size + 2000)
    )
    return torch.from_numpy(codes.indices), torch.from_numpy(codes.values)
