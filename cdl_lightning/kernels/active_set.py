"""Non-negative OMP for the rows in which a refit would turn a value negative, on any device.

It is Lawson and Hanson's method, ended at ``sparsity`` atoms: an atom whose value reaches zero
leaves its slot to another.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.kernels.omp_torch import (
    full_product,
    inverse_visible_norms,
    rounding_noise,
    row_chunks,
)


def recode_negative(
    x: Tensor, atoms: Tensor, mask: Tensor | None, tolerance: float | None, codes: Codes
) -> None:
    """Replace, in place, each code that has a negative value."""
    wrong, sparsity = (codes.values < 0).any(1).nonzero()[:, 0], codes.values.shape[1]
    for part in row_chunks(x[wrong], atoms, 2 * sparsity) if len(wrong) else ():
        rows = wrong[part]
        seen = None if mask is None else mask[rows]
        device = "cpu" if x.is_mps else x.device  # Which has no float64.
        given = x[rows].to(device), atoms.to(device), None if seen is None else seen.to(device)
        indices, values = _solve(*given, sparsity, tolerance)
        codes.indices[rows], codes.values[rows] = indices.to(x.device), values.to(x.device)


def _solve(
    x: Tensor, atoms: Tensor, mask: Tensor | None, sparsity: int, tolerance: float | None
) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(1, keepdim=True)
    x, noise = (x / scale).double(), rounding_noise(atoms)
    weights = None if mask is None else inverse_visible_norms(atoms, mask)
    indices = torch.zeros(len(x), sparsity, dtype=torch.long, device=x.device)
    values, live = x.new_zeros(len(x), sparsity), torch.arange(len(x), device=x.device)
    residual, floor = x, noise * x.norm(dim=1)
    for _ in range(3 * sparsity):
        scores = full_product(residual.to(atoms), atoms.T)
        score, best = (scores if weights is None else scores * weights[live]).max(1)
        going = (score > floor[live]) & (values[live] == 0).any(1)
        if tolerance:
            going &= residual.norm(dim=1) * scale[live, 0] > tolerance
        if not len(live := live[going]):
            break
        used = values[live] > 0
        free = (~used).int().argmax(1)
        indices[live, free] = best[going]
        chosen = F.embedding(indices[live], atoms).double()
        chosen = chosen if mask is None else chosen * mask[live, None]
        used |= F.one_hot(free, sparsity).bool()
        values[live] = _refit(
            chosen @ chosen.mT, (chosen @ x[live, :, None])[..., 0], values[live], used
        )
        residual = x[live] - (values[live, None] @ chosen)[:, 0]
    order = (values == 0).int().argsort(dim=1, stable=True)
    values = (values.gather(1, order) * scale).to(atoms)
    return indices.gather(1, order) * (values > 0), values


def _refit(gram: Tensor, products: Tensor, values: Tensor, used: Tensor) -> Tensor:
    """Move toward the least-squares values, dropping each atom whose value reaches zero."""
    rows = torch.arange(len(values), device=values.device)
    while len(rows):
        own, old = used[rows], values[rows]
        system = gram[rows] * (own[:, :, None] & own[:, None]) + torch.diag_embed(~own)
        goal, failed = torch.linalg.solve_ex(system, products[rows] * own)
        goal = torch.where(failed[:, None] == 0, goal, old)
        steps = torch.where(own & (goal < 0), old / (old - goal), torch.inf)
        step, first = steps.min(1, keepdim=True)
        blocked = step.isfinite()
        moved = (old + step.clamp_max(1) * (goal - old)).clamp_min(0).scatter(1, first, 0)
        values[rows], used[rows] = torch.where(blocked, moved, goal), own.scatter(1, first, False)
        rows = rows[blocked[:, 0]]
    return values
