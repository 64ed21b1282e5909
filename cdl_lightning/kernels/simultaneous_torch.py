"""Simultaneous OMP in plain torch, for any device, with masks and for complex numbers.

Each signal has an orthonormal basis of the support on its own visible entries. Adding an atom
lowers that signal's squared error by ``|c|² / n``, where c is the atom's product with the residual,
and n is the squared length of the atom's part outside the basis.
"""

import torch
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import squared_magnitudes
from cdl_lightning.base.precision import full_float32
from cdl_lightning.base.tensors import chunk_rows, mask_rows
from cdl_lightning.kernels.omp_torch import rounding_noise


def pursue(x: Tensor, atoms: Tensor, mask: Tensor | None, n_signals: int, sparsity: int) -> Codes:
    """The codes of the rows ``x``, of which each ``n_signals`` consecutive ones are a group."""
    numbers_per_group = n_signals * max(len(atoms), sparsity * x.shape[1])
    chunk_size = n_signals * chunk_rows(numbers_per_group)
    chunks = (slice(start, start + chunk_size) for start in range(0, max(len(x), 1), chunk_size))
    with full_float32(x):
        parts = (_pursue(x[c], atoms, mask_rows(mask, c), n_signals, sparsity) for c in chunks)
        return Codes.collect(parts, len(x))


def _pursue(x: Tensor, atoms: Tensor, mask: Tensor | None, n_signals: int, sparsity: int) -> Codes:
    noise = rounding_noise(atoms)
    visible = torch.ones_like(x.real) if mask is None else mask.to(x.real)
    largest_by_group = x.abs().amax(1).view(-1, n_signals).amax(1)
    scales = largest_by_group.repeat_interleave(n_signals)[:, None]
    residual = x / torch.where(scales > 0, scales, 1)  # Its squares then stay within range.
    least_gain = noise**2 * _sum_by_group(squared_magnitudes(residual).sum(1), n_signals)
    outside_lengths = visible @ squared_magnitudes(atoms).T

    indices = x.new_zeros(len(x), sparsity, dtype=torch.long)
    basis = x.new_zeros(len(x), sparsity, x.shape[1])
    coordinates = x.new_zeros(len(x), sparsity)
    # Column k has the coordinates of atom k in the basis. An unused slot keeps the identity's.
    triangle = torch.eye(sparsity).to(x).repeat(len(x), 1, 1)
    for k in range(sparsity):
        squared_products = squared_magnitudes(residual @ atoms.mH)
        gains = torch.where(outside_lengths > noise, squared_products / outside_lengths, 0)
        best_gains, best_atoms = _sum_by_group(gains, n_signals).max(1)
        goes_on = (best_gains > least_gain).repeat_interleave(n_signals)
        indices[:, k] = best_atoms.repeat_interleave(n_signals) * goes_on
        is_new = goes_on & (outside_lengths.gather(1, indices[:, k, None])[:, 0] > noise)

        # A step of Gram-Schmidt. A signal to which the atom adds nothing gets a zero vector.
        atom = atoms[indices[:, k]] * visible * is_new[:, None]
        inside = (basis[:, :k].conj() @ atom[..., None]).mT
        outside = atom - (inside @ basis[:, :k])[:, 0]
        length = torch.where(is_new, outside.norm(dim=1), 1)
        basis[:, k] = outside / length[:, None]
        triangle[:, :k, k] = inside[:, 0]
        triangle[:, k, k] = length

        coordinates[:, k] = torch.linalg.vecdot(basis[:, k], residual)
        residual -= coordinates[:, k, None] * basis[:, k]
        outside_lengths -= squared_magnitudes(basis[:, k] @ atoms.mH)
    values = torch.linalg.solve_triangular(triangle, coordinates[..., None], upper=True)[..., 0]
    return Codes(indices, values * scales, len(atoms))


def _sum_by_group(values: Tensor, n_signals: int) -> Tensor:
    return values.unflatten(0, (len(values) // n_signals, n_signals)).sum(1)
