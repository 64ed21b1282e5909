"""OMP in plain batched torch: the twin of the compiled kernels, for any device and for ONNX."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.precision import full_float32

# Numbers held at once for a chunk of rows.
_CHUNK_ELEMENTS = 2**26
# Non-negative OMP may drop atoms again. It takes at most so many for each slot.
TURNS_PER_SLOT = 3


class Rules(NamedTuple):
    """When a row ends; and unless ``signed``, an atom is picked only for a positive match."""

    sparsity: int
    tolerance: float | None = None
    signed: bool = True


Pursuit = Callable[[Tensor, Tensor, Tensor | None, Rules], tuple[Tensor, Tensor]]


def rounding_noise(atoms: Tensor) -> float:
    """The relative size below which an inner product of these atoms is rounding error.

    Every back end ends a row when its best score, or the next pivot, is this small.
    """
    return (8 + math.sqrt(atoms.shape[1])) * torch.finfo(atoms.dtype).eps


def inverse_visible_norms(atoms: Tensor, mask: Tensor) -> Tensor:
    """One over each atom's norm on each row's visible entries; 0 where it has next to none."""
    with full_float32(atoms):
        squares = mask.to(atoms.dtype) @ atoms.square().T
    return torch.where(squares > torch.finfo(atoms.dtype).eps, squares.rsqrt(), 0)


def omp(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules) -> tuple[Tensor, Tensor]:
    """Indices and values of the codes. Nothing here waits for the device."""
    return _in_chunks(pursue, x, atoms, mask, rules)


def _in_chunks(
    code: Pursuit, x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules
) -> tuple[Tensor, Tensor]:
    step = max(1, _CHUNK_ELEMENTS // (3 * len(atoms) + 3 * rules.sparsity * x.shape[1]))
    parts = []
    with full_float32(x):
        for start in range(0, max(len(x), 1), step):
            rows = slice(start, start + step)
            parts.append(code(x[rows], atoms, None if mask is None else mask[rows], rules))
    return torch.cat([indices for indices, _ in parts]), torch.cat([values for _, values in parts])


def pursue(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules) -> tuple[Tensor, Tensor]:
    """All rows at once, in operations that ONNX has.

    Each orthonormal vector is followed by the weights that make it out of the chosen atoms, and
    the residual by minus the values. So no system is solved.
    """
    sparsity, tolerance, signed = rules
    noise, width = rounding_noise(atoms), int(atoms.shape[1])
    weights = None if mask is None else inverse_visible_norms(atoms, mask)
    # Rows are scaled to a largest entry of 1, so that their squares stay in range.
    scale = x.abs().amax(1, keepdim=True)
    scale = torch.where(scale > 0, scale, 1)
    left = F.pad(x / scale, (0, sparsity))
    floor = noise * _energy(left[:, :width]).sqrt()
    active, basis, indices = floor > 0, None, []
    for k in range(sparsity):
        scores = left[:, :width] @ atoms.T
        scores = scores.abs() if signed else scores
        score, chosen = (scores if weights is None else scores * weights).max(1, keepdim=True)
        atom = F.embedding(chosen[:, 0], atoms)
        atom = atom if mask is None else atom * mask
        before = _energy(atom)
        atom = torch.cat([atom, F.pad(torch.ones_like(floor), (k, sparsity - k - 1))], 1)
        for _ in range(2):  # Classical Gram-Schmidt needs a second pass to be accurate.
            if basis is not None:
                part = atom[:, None, :width] @ basis[:, :, :width].transpose(1, 2)
                atom = atom - (part @ basis)[:, 0]
        pivot = _energy(atom[:, :width])
        active = active & (score > floor) & (pivot > noise * before)
        if tolerance:
            active = active & (_energy(left[:, :width]).sqrt() * scale > tolerance)
        atom = atom * torch.where(active, pivot.rsqrt(), 0)
        left = left - (left[:, :width] * atom[:, :width]).sum(1, keepdim=True) * atom
        basis = atom[:, None] if basis is None else torch.cat([basis, atom[:, None]], 1)
        indices.append(chosen * active)
    return torch.cat(indices, 1), 0 - left[:, width:] * scale


def _energy(rows: Tensor) -> Tensor:
    return (rows * rows).sum(1, keepdim=True)


def non_negative(
    x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules
) -> tuple[Tensor, Tensor]:
    """Indices and values by Lawson and Hanson's method, ended at the rules' sparsity.

    An atom whose value reaches zero leaves its slot to another.
    """
    device = "cpu" if x.is_mps else x.device  # Which has no float64.
    mask = None if mask is None else mask.to(device)
    indices, values = _in_chunks(_lawson_hanson, x.to(device), atoms.to(device), mask, rules)
    return indices.to(x.device), values.to(x.device)


def _lawson_hanson(
    x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules
) -> tuple[Tensor, Tensor]:
    sparsity, tolerance, _ = rules
    scale = x.abs().amax(1, keepdim=True)
    x, noise = (x / scale).double(), rounding_noise(atoms)
    weights = None if mask is None else inverse_visible_norms(atoms, mask)
    indices = torch.zeros(len(x), sparsity, dtype=torch.long, device=x.device)
    values, live = x.new_zeros(len(x), sparsity), torch.arange(len(x), device=x.device)
    residual, floor = x, noise * x.norm(dim=1)
    for _ in range(TURNS_PER_SLOT * sparsity):
        scores = residual.to(atoms) @ atoms.T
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
        values[live] = _refit(chosen, x[live], values[live], used)
        residual = x[live] - (values[live, None] @ chosen)[:, 0]
    order = (values == 0).int().argsort(dim=1, stable=True)
    values = (values.gather(1, order) * scale).to(atoms)
    return indices.gather(1, order) * (values > 0), values


def _refit(chosen: Tensor, x: Tensor, values: Tensor, used: Tensor) -> Tensor:
    """Move toward the least-squares values, dropping each atom whose value reaches zero."""
    gram, products = chosen @ chosen.mT, (chosen @ x[..., None])[..., 0]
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
