"""Simultaneous OMP on the CPU, for signals with no mask. ``simultaneous_torch`` is its plain twin.

Only products with the atoms are kept. For the support's orthonormal basis q, row k of U is
``q[k] D'``, which follows from the Gram matrix: for the atom j that joins in step k,

    U[k] = (G[j] - U[:k, j] @ U[:k]) / sqrt(n[j]),    where n = 1 - sum of U[:k]²

The group's products C with its residuals then lose ``C[:, j] / sqrt(n[j])`` times U[k].
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.kernels import omp_costs, products, scoring, simd, threads
from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.omp_torch import rounding_noise
from cdl_lightning.kernels.pursuit import Slots, back_substitute
from cdl_lightning.kernels.rowwise import dot, energy
from cdl_lightning.kernels.simd import fma, if_greater, lanes, load, splat, store

# The rows of ``Work.by_atom``.
_OUTSIDE = 0  # This is n.
_GAIN = 1
_N_ATOM_ROWS = 2
# A row of G takes about so many times as long by itself as within the whole matrix.
_LONE_ROW_COST = 8


class Problem(NamedTuple):
    """A block of whole groups, and the atoms."""

    x: ndarray
    products: ndarray
    """C, for every row of the block."""
    atoms: ndarray
    gram: ndarray
    """It has no rows if it is not worth having."""
    n_signals: int
    noise: float


class Work(NamedTuple):
    """One thread's arrays."""

    by_atom: ndarray
    basis_products: ndarray
    """U."""
    factor: ndarray
    """As ``back_substitute`` takes it."""


def pursue(signals: Tensor, dictionary: Tensor, n_signals: int, sparsity: int) -> Codes:
    """The rows' codes on unit atoms. Each ``n_signals`` consecutive rows are a group."""
    x = signals.numpy()
    atoms = dictionary.numpy()
    n_atoms = len(atoms)
    n_groups = len(x) // n_signals
    panels = products.pack(atoms)
    gram = products.scratch(0, n_atoms, atoms.dtype)
    gram_pays = _LONE_ROW_COST * n_groups * sparsity > n_atoms
    if gram_pays and omp_costs.gram_fits(n_atoms, atoms.dtype):
        gram = products.gram(atoms, panels)
    codes = Slots.zeros(x, sparsity)
    groups_per_block = max(1, products.BLOCK_ROWS // n_signals)
    noise = rounding_noise(dictionary)

    def work(spans: threads.Spans) -> None:
        block_products = products.scratch(groups_per_block * n_signals, n_atoms, atoms.dtype)
        arrays = Work(
            by_atom=products.scratch(_N_ATOM_ROWS, n_atoms, atoms.dtype),
            basis_products=products.scratch(sparsity, n_atoms, atoms.dtype),
            factor=np.empty((sparsity, sparsity), atoms.dtype),
        )
        for first_group, stop_group in spans:
            start = first_group * n_signals
            stop = stop_group * n_signals
            products.correlate(x, np.arange(start, stop), panels, 0, block_products)
            problem = Problem(x[start:stop], block_products, atoms, gram, n_signals, noise)
            _code_block(problem, arrays, codes.between(start, stop))

    threads.share(work, n_groups, groups_per_block, cost=len(x) * atoms.size)
    return Codes(torch.from_numpy(codes.indices), torch.from_numpy(codes.values), n_atoms)


@kernel
def _code_block(problem: Problem, work: Work, codes: Slots) -> None:
    for first in range(0, len(problem.x), problem.n_signals):
        rows = range(first, first + problem.n_signals)
        group_energy = 0.0
        for i in rows:
            group_energy += energy(problem.x, i)
        if group_energy == 0:
            continue

        # The products are scaled as for a group of length 1, so that their squares stay in range.
        length = np.sqrt(group_energy)
        _start_group(problem, first, 1 / length, work)
        size = 0
        while size < codes.values.shape[1]:
            atom, gain = scoring.strongest(work.by_atom, _GAIN, np.bool_(False))
            if gain <= problem.noise**2:
                break
            _extend_basis(problem, atom, size, work)
            for i in rows:
                codes.indices[i, size] = atom
                codes.values[i, size] = problem.products[i, atom] * work.factor[size, size]
            if size + 1 < codes.values.shape[1]:
                _project_out(problem, first, size, work, codes.values)
            size += 1

        for i in rows:
            back_substitute(work.factor, np.intp(0), size, codes.values, i)
            for k in range(size):
                codes.values[i, k] *= length


@loop
def _start_group(problem: Problem, first: int, scale: float, work: Work) -> None:
    """Scale the group's products, and set the gains for an empty support."""
    by_atom = work.by_atom
    for column in range(0, by_atom.shape[1], lanes(by_atom)):
        squares = splat(0, by_atom)
        for i in range(first, first + problem.n_signals):
            scaled = simd.multiply(load(problem.products, i, column), splat(scale, by_atom))
            store(problem.products, i, column, scaled)
            squares = fma(scaled, scaled, squares)
        store(by_atom, _GAIN, column, squares)
        store(by_atom, _OUTSIDE, column, splat(1, by_atom))


@loop
def _extend_basis(problem: Problem, atom: int, k: int, work: Work) -> None:
    """Set row k of U and of the factor."""
    basis_products = work.basis_products
    if len(problem.gram):
        for j in range(basis_products.shape[1]):
            basis_products[k, j] = problem.gram[atom, j]
    else:
        for j in range(basis_products.shape[1]):
            is_atom = j < len(problem.atoms)
            basis_products[k, j] = dot(problem.atoms, atom, problem.atoms, j) if is_atom else 0

    for m in range(k):
        work.factor[k, m] = basis_products[m, atom]
    work.factor[k, k] = 1 / np.sqrt(work.by_atom[_OUTSIDE, atom])
    for column in range(0, basis_products.shape[1], lanes(basis_products)):
        row = load(basis_products, k, column)
        for m in range(k):
            weight = splat(-work.factor[k, m], basis_products)
            row = fma(weight, load(basis_products, m, column), row)
        scaled = simd.multiply(row, splat(work.factor[k, k], basis_products))
        store(basis_products, k, column, scaled)


@loop
def _project_out(problem: Problem, first: int, k: int, work: Work, coordinates: ndarray) -> None:
    """Take basis vector k out of the residuals and the atoms, and renew the gains."""
    by_atom = work.by_atom
    zeros = splat(0, by_atom)
    least_outside = splat(problem.noise, by_atom)
    for column in range(0, by_atom.shape[1], lanes(by_atom)):
        along = load(work.basis_products, k, column)
        squares = zeros
        for i in range(first, first + problem.n_signals):
            weight = splat(-coordinates[i, k], by_atom)
            product = fma(weight, along, load(problem.products, i, column))
            store(problem.products, i, column, product)
            squares = fma(product, product, squares)

        outside = simd.subtract(load(by_atom, _OUTSIDE, column), simd.multiply(along, along))
        store(by_atom, _OUTSIDE, column, outside)
        gains = if_greater(outside, least_outside, simd.divide(squares, outside), zeros)
        store(by_atom, _GAIN, column, gains)
