"""OMP in plain batched torch: the twin of the compiled kernels, for any device."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# Numbers held at once for a chunk of rows.
_CHUNK_ELEMENTS = 2**26


def rounding_noise(atoms: Tensor) -> float:
    """The relative size below which an inner product of these atoms is rounding error.

    Every back end ends a row when its best score, or the next pivot, is this small.
    """
    return (8 + math.sqrt(atoms.shape[1])) * torch.finfo(atoms.dtype).eps


def inverse_visible_norms(atoms: Tensor, mask: Tensor) -> Tensor:
    """One over each atom's norm on each row's visible entries; 0 where it has next to none."""
    squares = mask.to(atoms.dtype) @ atoms.square().T
    return torch.where(squares > torch.finfo(atoms.dtype).eps, squares.rsqrt(), 0)


def omp(
    x: Tensor, atoms: Tensor, mask: Tensor | None, sparsity: int, tolerance: float | None
) -> tuple[Tensor, Tensor]:
    """Indices and values of the codes. Nothing here waits for the device."""
    step = max(1, _CHUNK_ELEMENTS // (3 * len(atoms) + 2 * sparsity * x.shape[1]))
    chunks = [slice(start, start + step) for start in range(0, max(len(x), 1), step)]
    parts = [
        _omp(x[rows], atoms, None if mask is None else mask[rows], sparsity, tolerance)
        for rows in chunks
    ]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])


def _omp(
    x: Tensor, atoms: Tensor, mask: Tensor | None, sparsity: int, tolerance: float | None
) -> tuple[Tensor, Tensor]:
    noise = rounding_noise(atoms)
    weights = None if mask is None else inverse_visible_norms(atoms, mask)
    # Rows are scaled to a largest entry of 1, so that their squares stay in range.
    scale = x.abs().amax(1, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
    residual = x / scale
    floor = noise * residual.norm(dim=1)
    active = torch.ones_like(floor, dtype=torch.bool)
    indices = x.new_zeros(len(x), sparsity, dtype=torch.long)
    coordinates = x.new_zeros(len(x), sparsity)
    basis = x.new_zeros(len(x), sparsity, x.shape[1])
    factor = torch.eye(sparsity, dtype=x.dtype, device=x.device).repeat(len(x), 1, 1)
    for k in range(sparsity):
        scores = (residual @ atoms.T).abs_()
        score, chosen = (scores if weights is None else scores.mul_(weights)).max(1)
        atom = atoms[chosen] if mask is None else atoms[chosen] * mask
        before = atom.square().sum(1)
        overlap = x.new_zeros(len(x), k)
        for _ in range(2):  # Classical Gram-Schmidt needs a second pass to be accurate.
            part = (basis[:, :k] @ atom[:, :, None])[:, :, 0]
            atom = atom - (part[:, None] @ basis[:, :k])[:, 0]
            overlap += part
        pivot = atom.square().sum(1)
        active &= (score > floor) & (pivot > noise * before)
        if tolerance:
            active &= residual.norm(dim=1) * scale[:, 0] > tolerance
        length = torch.where(active, pivot.sqrt(), 1)
        basis[:, k] = atom * (active / length)[:, None]
        factor[:, :k, k], factor[:, k, k] = overlap * active[:, None], length
        indices[:, k], coordinates[:, k] = chosen * active, (residual * basis[:, k]).sum(1)
        residual -= coordinates[:, k, None] * basis[:, k]
    values = torch.linalg.solve_triangular(factor, coordinates[:, :, None], upper=True)
    return indices, values[:, :, 0] * scale
