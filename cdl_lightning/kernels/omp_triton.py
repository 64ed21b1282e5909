"""OMP in Triton: one program runs all of a row's steps, by the formulas in ``omp_gram``.

A mask, or too many atoms for a Gram matrix, is left to ``omp_torch``. Set ``TRITON_INTERPRET=1``
before importing this to run it on a CPU.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from cdl_lightning.base.precision import full_float32
from cdl_lightning.kernels import omp_torch
from cdl_lightning.kernels.omp_torch import Rules, rounding_noise

# Their Gram matrix takes 1 GB in float32.
_MAX_GRAM_ATOMS = 16_384
# The bases of a chunk of rows hold at most so many numbers.
_MAX_BASIS_ELEMENTS = 2**27
# A program passes over the atoms in blocks of at most so many.
_MAX_BLOCK_ATOMS = 1024


def omp(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules) -> tuple[Tensor, Tensor]:
    """The indices and values of the codes of ``x`` on unit atoms. Nothing waits for the device."""
    if mask is not None or len(atoms) > _MAX_GRAM_ATOMS:
        return omp_torch.omp(x, atoms, mask, rules)

    with full_float32(x):
        gram = atoms @ atoms.T
    indices = x.new_zeros(len(x), rules.sparsity, dtype=torch.long)
    values = x.new_zeros(len(x), rules.sparsity)
    chunk_rows = max(1, _MAX_BASIS_ELEMENTS // (rules.sparsity * len(atoms)))
    for start in range(0, len(x), chunk_rows):
        rows = slice(start, start + chunk_rows)
        _code_chunk(x[rows], atoms, gram, rules, indices[rows], values[rows])
    return indices, values


def _code_chunk(
    x: Tensor, atoms: Tensor, gram: Tensor, rules: Rules, indices: Tensor, values: Tensor
) -> None:
    """Fill ``indices`` and ``values``, which start at zero, with the codes of ``x``."""
    # Rows are scaled to a largest entry of 1, so that their squares stay in range.
    scale = x.abs().amax(1, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
    x = x / scale
    energy = x.square().sum(1)
    if rules.tolerance:
        excess_energy = energy - (rules.tolerance / scale[:, 0]).square()
    else:
        excess_energy = 2 * energy  # No code can use this up.

    with full_float32(x):
        products = x @ atoms.T
    noise = rounding_noise(atoms)
    # Unused slots keep their part of the identity, so that the system can be solved.
    factor = torch.eye(rules.sparsity, dtype=x.dtype, device=x.device).repeat(len(x), 1, 1)
    with torch.cuda.device_of(x):
        pursue[(len(x),)](
            products=products,
            gram=gram,
            min_scores=noise * energy.sqrt(),
            excess_energies=excess_energy,
            basis=x.new_empty(len(x), rules.sparsity, len(atoms)),
            factor=factor,
            indices=indices,
            coordinates=values,
            n_atoms=len(atoms),
            sparsity=rules.sparsity,
            noise=noise,
            SIGNED=rules.signed,
            ATOMS=min(triton.next_power_of_2(len(atoms)), _MAX_BLOCK_ATOMS),
            SLOTS=triton.next_power_of_2(rules.sparsity),
        )
    solution = torch.linalg.solve_triangular(factor, values[:, :, None], upper=True)
    values[:] = solution[:, :, 0] * scale


@triton.jit(do_not_specialize=["n_atoms", "sparsity"])  # A size of 1 must not become a constant.
def pursue(
    products: tl.tensor,
    gram: tl.tensor,
    min_scores: tl.tensor,
    excess_energies: tl.tensor,
    basis: tl.tensor,
    factor: tl.tensor,
    indices: tl.tensor,
    coordinates: tl.tensor,
    n_atoms: tl.tensor,
    sparsity: tl.tensor,
    noise: tl.tensor,
    SIGNED: tl.constexpr,
    ATOMS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Choose one row's atoms, and write its coordinates c and the transposed factor L'.

    A row's excess energy is its squared norm less the squared tolerance. ``ATOMS`` is the size of
    a block of atoms, and ``SLOTS`` is the sparsity rounded up to a power of two.
    """
    row = tl.program_id(0).to(tl.int64)
    products += row * n_atoms
    basis += row * sparsity * n_atoms
    factor += row * sparsity * sparsity
    min_score = tl.load(min_scores + row)
    excess_energy = tl.load(excess_energies + row)
    slots = tl.arange(0, SLOTS)

    step = 0
    while (step < sparsity) & (excess_energy > 0):
        atom, score = _best_atom(products, n_atoms, min_score, SIGNED, ATOMS)
        gram_row = gram + tl.cast(atom, tl.int64) * n_atoms
        squared_length = tl.load(gram_row + atom)
        overlaps = tl.load(basis + slots * n_atoms + atom, mask=slots < step, other=0.0)
        pivot = squared_length - tl.sum(overlaps * overlaps, 0)
        if (score > min_score) & (pivot > noise * squared_length):
            diagonal = tl.sqrt(pivot)
            coordinate = tl.load(products + atom) / diagonal
            factor_column = tl.where(slots < step, overlaps, diagonal)
            tl.store(factor + slots * sparsity + step, factor_column, mask=slots <= step)
            tl.store(indices + row * sparsity + step, atom)
            tl.store(coordinates + row * sparsity + step, coordinate)

            tl.debug_barrier()  # Every thread has read this atom's product before it changes.
            if step + 1 < sparsity:
                _update(products, basis, gram_row, n_atoms, step, atom, diagonal, coordinate, ATOMS)
            tl.debug_barrier()  # The next step reads what other threads have written.
            excess_energy -= coordinate * coordinate
            step += 1
        else:
            excess_energy *= 0  # This ends the loop, since Triton has no ``break``.


@triton.jit
def _best_atom(
    products: tl.tensor,
    n_atoms: tl.tensor,
    min_score: tl.tensor,
    SIGNED: tl.constexpr,
    ATOMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The atom with the highest score and that score, or 0 and ``min_score`` if none is higher."""
    best_score = min_score
    best_atom = 0
    for first in range(0, n_atoms, ATOMS):
        columns = first + tl.arange(0, ATOMS)
        scores = tl.load(products + columns, mask=columns < n_atoms, other=0.0)
        if SIGNED:
            scores = tl.abs(scores)
        block_best = tl.max(scores, 0)
        best_atom = tl.where(block_best > best_score, first + tl.argmax(scores, 0), best_atom)
        best_score = tl.maximum(block_best, best_score)
    return best_atom, best_score


@triton.jit
def _update(
    products: tl.tensor,
    basis: tl.tensor,
    gram_row: tl.tensor,
    n_atoms: tl.tensor,
    step: tl.tensor,
    atom: tl.tensor,
    diagonal: tl.tensor,
    coordinate: tl.tensor,
    ATOMS: tl.constexpr,
) -> None:
    """Add the chosen atom's row to the basis, and take it out of the products.

    B[step] = (G[atom] - B[:step, atom] @ B[:step]) / diagonal, and p -= coordinate * B[step].
    """
    for first in range(0, n_atoms, ATOMS):
        columns = first + tl.arange(0, ATOMS)
        is_atom = columns < n_atoms
        basis_row = tl.load(gram_row + columns, mask=is_atom, other=0.0)
        for k in range(step):
            earlier_row = tl.load(basis + k * n_atoms + columns, mask=is_atom, other=0.0)
            basis_row -= tl.load(basis + k * n_atoms + atom) * earlier_row
        basis_row /= diagonal
        tl.store(basis + step * n_atoms + columns, basis_row, mask=is_atom)
        updated = tl.load(products + columns, mask=is_atom, other=0.0) - coordinate * basis_row
        tl.store(products + columns, updated, mask=is_atom)
