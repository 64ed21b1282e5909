"""The driver of OMP on the CPU: it picks a form, and shares blocks of rows among the threads."""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.kernels import omp_gram, omp_residual, products, threads
from cdl_lightning.kernels.omp_torch import Rules, rounding_noise
from cdl_lightning.kernels.products import BLOCK_ROWS, STRIP_VECTORS, TILE_ROWS
from cdl_lightning.kernels.simd import BYTES, aligned

MAX_GRAM_BYTES = 2**30
# The residual form keeps an orthonormal basis for each row of a block; this bounds their total.
_BASIS_BYTES = 2**23
# Fewer multiply-adds than this take less time than packing the atoms.
_DIRECT_WORK = 5e6
# A Gram matrix of fewer costs next to nothing, and small jobs then compile only this one form.
_SMALL_GRAM = 4e6


def omp(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules) -> tuple[Tensor, Tensor]:
    """Indices and values of the codes, by whichever form needs less work.

    A row that is not finite gets NaN for its first value.
    """
    form = by_gram if mask is None and _gram_pays(x, atoms, rules) else by_residual
    return form(x, atoms, mask, rules)


def from_weight(x: Tensor, weight: Tensor, sparsity: int, tolerance: float | None) -> Codes | None:
    """Signed codes on the unit rows of ``weight``; None if a row is not finite."""
    (n_atoms, n_features), rows = weight.shape, x.numpy()
    sparsity = min(sparsity, n_atoms, n_features)
    cost = len(rows) * sparsity * n_atoms * (n_features + 32)
    if _direct_pays(len(rows), cost):
        indices, values = _blank_codes(rows, sparsity)
        n_scores = products.padded(n_atoms, rows.dtype)
        shapes = (sparsity + 1, n_features), (sparsity, sparsity), (2, n_scores)
        given = weight.numpy(), _squared(tolerance), rounding_noise(weight)

        def work(spans: threads.Spans) -> None:
            room = [np.zeros(shape, rows.dtype) for shape in shapes]
            for a, b in spans:
                omp_residual.code_rows(rows[a:b], *given, (*room, indices[a:b], values[a:b]))

        threads.share(work, len(rows), 1 if cost > _DIRECT_WORK else len(rows) + 1, cost)
        codes = Codes(torch.from_numpy(indices), torch.from_numpy(values), n_atoms)
    else:
        codes = Codes(*omp(x, unit_rows(weight), None, Rules(sparsity, tolerance)), n_atoms)
        values = codes.values.numpy()
    return None if math.isnan(values[:, 0].max(initial=0)) else codes


def _direct_pays(n_rows: int, cost: int) -> bool:
    return cost < _DIRECT_WORK or n_rows <= threads.count()


def _gram_pays(x: Tensor, atoms: Tensor, rules: Rules) -> bool:
    sparsity, tolerance, _ = rules
    (n_atoms, n_features), n_rows = atoms.shape, x.shape[0]
    if n_atoms**2 * atoms.element_size() > MAX_GRAM_BYTES or not n_rows:
        return False
    if tolerance:
        # The Gram form finds the residual's energy by subtraction, which hides a tiny residual.
        largest = float(torch.linalg.vector_norm(x, dim=1).max())
        if tolerance**2 < 300 * torch.finfo(x.dtype).eps * largest**2:
            return False
    if n_atoms**2 * n_features < _SMALL_GRAM:
        return True
    # Multiply-adds per atom. Filling the matrix, and reading the basis, are bound by memory.
    with_gram = n_atoms * (n_features / 2 + 24) + n_rows * (sparsity - 1) * sparsity
    without = max(n_rows, TILE_ROWS) * (sparsity - 1) * (n_features + 16)
    return with_gram < without


def by_gram(signals: Tensor, dictionary: Tensor, _: object, rules: Rules) -> tuple[Tensor, Tensor]:
    sparsity, tolerance, signed = rules
    x, atoms = signals.numpy(), dictionary.numpy()
    indices, values = _blank_codes(x, sparsity)
    panels = products.pack(atoms)
    gram = products.gram(atoms, panels)
    settings = signed, _squared(tolerance), rounding_noise(dictionary)
    strip = STRIP_VECTORS * BYTES // x.itemsize
    # Small dictionaries take many blocks at once, or the calls from Python would dominate.
    grain = _grain(len(x), max(BLOCK_ROWS, 2**18 // (gram[0].nbytes + atoms[0].nbytes)))

    def work(spans: threads.Spans) -> None:
        block, rows = products.scratch(grain, len(atoms), x.dtype), np.arange(grain)
        basis = aligned((gram.shape[1] // strip, sparsity * strip), x.dtype)
        factor = np.empty((sparsity + 1, sparsity), x.dtype)
        for start, stop in spans:
            part, codes = x[start:stop], (indices[start:stop], values[start:stop])
            products.correlate(part, rows[: len(part)], panels, 0, block)
            omp_gram.code_block(part, block, gram, settings, (basis, factor, *codes))

    cost = len(x) * (atoms.size + sparsity * (sparsity * gram.shape[1] + 2000))
    threads.share(work, len(x), grain, cost)
    return torch.from_numpy(indices), torch.from_numpy(values)


def by_residual(
    signals: Tensor, dictionary: Tensor, mask: Tensor | None, rules: Rules
) -> tuple[Tensor, Tensor]:
    sparsity, tolerance, signed = rules
    x, atoms = signals.numpy(), dictionary.numpy()
    indices, values = _blank_codes(x, sparsity)
    panels = products.pack(atoms)
    settings = signed, _squared(tolerance), rounding_noise(dictionary)
    squares = None if mask is None else products.pack(dictionary.square().numpy())
    seen = np.empty((0, x.shape[1]), bool) if mask is None else mask.numpy()
    wanted = max(BLOCK_ROWS // 2, 2**18 // (x.itemsize * (len(atoms) + sparsity * x.shape[1])))
    grain = _grain(len(x), min(wanted, _BASIS_BYTES // (sparsity * atoms[0].nbytes)))

    def work(spans: threads.Spans) -> None:
        block, floors = products.scratch(grain, len(atoms), x.dtype), np.empty(grain)
        weights = products.scratch(0 if mask is None else grain, len(atoms), x.dtype)
        basis = aligned((grain * sparsity, x.shape[1]), x.dtype)
        factor = np.empty((grain * sparsity, sparsity), x.dtype)
        for start, stop in spans:
            residual, active = x[start:stop].copy(), np.arange(stop - start)
            visible = seen[start:stop].astype(x.dtype)
            if squares is not None:
                products.correlate(visible, active, squares, 0, weights)
                omp_residual.invert_norms(weights[: len(active)], float(np.finfo(x.dtype).eps))
            state = floors, residual, basis, factor, indices[start:stop], values[start:stop]
            given = (atoms, visible, weights), settings, state
            for step in range(sparsity):
                products.correlate(residual, active, panels, 0, block)
                active = active[: omp_residual.step_block(step, active, block, *given)]
                if not len(active):
                    break

    threads.share(work, len(x), grain, cost=len(x) * sparsity * (atoms.size + 2000))
    return torch.from_numpy(indices), torch.from_numpy(values)


def _blank_codes(x: ndarray, sparsity: int) -> tuple[ndarray, ndarray]:
    return np.zeros((len(x), sparsity), np.int64), np.zeros((len(x), sparsity), x.dtype)


def _squared(tolerance: float | None) -> float:
    return float(tolerance) ** 2 if tolerance else -np.inf


def _grain(n_rows: int, most: int) -> int:
    """Rows in a block: whole tiles, about ``most``, and equally many blocks for each thread."""
    n_blocks = threads.count() * -(-n_rows // (max(most, 1) * threads.count()))
    return TILE_ROWS * max(1, -(-n_rows // (TILE_ROWS * max(n_blocks, 1))))
