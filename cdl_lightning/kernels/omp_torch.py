"""OMP in plain batched torch: the twin of the compiled kernels, for any device and for ONNX.

It is also the only one for complex numbers, whose inner product with an atom d is ``x @ d.conj()``.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.complex_numbers import squared_magnitudes
from cdl_lightning.base.precision import full_float32

# A chunk of rows holds about so many numbers at once.
CHUNK_ELEMENTS = 2**26
# Non-negative OMP may drop atoms again, so it adds up to this many for each slot.
TURNS_PER_SLOT = 3


class Rules(NamedTuple):
    """When a row's pursuit ends, and which atoms it may choose."""

    sparsity: int
    """The most atoms in a code."""
    tolerance: float | None = None
    """The norm of a residual that is small enough."""
    signed: bool = True
    """If False, an atom is chosen only for a positive product with the residual."""


def omp(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules) -> tuple[Tensor, Tensor]:
    """The indices and values of the codes of ``x`` on unit atoms. Nothing waits for the device."""
    code = partial(pursue, rules=rules)
    with full_float32(x):
        return code_in_chunks(code, x, atoms, mask, _chunk_rows(atoms, rules))


def non_negative(
    x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules
) -> tuple[Tensor, Tensor]:
    """The indices and values of non-negative codes on unit atoms, by Lawson and Hanson's method."""
    home_device = x.device
    device = "cpu" if x.is_mps else home_device  # Apple's MPS has no float64.
    x = x.to(device)
    atoms = atoms.to(device)
    if mask is not None:
        mask = mask.to(device)

    code = partial(_lawson_hanson, rules=rules)
    with full_float32(x):
        indices, values = code_in_chunks(code, x, atoms, mask, _chunk_rows(atoms, rules))
    return indices.to(home_device), values.to(home_device)


def rounding_noise(atoms: Tensor) -> float:
    """The relative size below which an inner product of these atoms is rounding error.

    Every back end ends a row when its best score, or the next pivot, is this small.
    """
    return (8 + math.sqrt(atoms.shape[1])) * torch.finfo(atoms.dtype).eps


def inverse_visible_norms(atoms: Tensor, mask: Tensor) -> Tensor:
    """(rows, atoms): one over the atom's norm on the visible entries, or 0 if that is nearly 0."""
    with full_float32(atoms):
        squares = squared_magnitudes(atoms)
        squared_norms = mask.to(squares.dtype) @ squares.T
    return torch.where(squared_norms > torch.finfo(atoms.dtype).eps, squared_norms.rsqrt(), 0)


def row_scales(x: Tensor) -> Tensor:
    """(rows, 1): each row's largest absolute entry, or 1 for a zero row.

    The squares of a row that is divided by it stay within the float's range.
    """
    largest = x.abs().amax(1, keepdim=True)
    return torch.where(largest > 0, largest, 1)


def code_in_chunks(
    code: Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]],
    x: Tensor,
    atoms: Tensor,
    mask: Tensor | None,
    chunk_rows: int,
) -> tuple[Tensor, Tensor]:
    """Join the indices and values of ``code(x, atoms, mask)`` for ``chunk_rows`` rows at a time."""
    all_indices = []
    all_values = []
    for start in range(0, max(len(x), 1), chunk_rows):  # No rows are one empty chunk.
        rows = slice(start, start + chunk_rows)
        indices, values = code(x[rows], atoms, None if mask is None else mask[rows])
        all_indices.append(indices)
        all_values.append(values)
    return torch.cat(all_indices), torch.cat(all_values)


def _chunk_rows(atoms: Tensor, rules: Rules) -> int:
    """How many rows fit a chunk, with three copies of their scores and of their bases."""
    n_atoms, n_features = atoms.shape
    return max(1, CHUNK_ELEMENTS // (3 * (n_atoms + rules.sparsity * n_features)))


def pursue(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules) -> tuple[Tensor, Tensor]:
    """OMP on all rows at once, in operations that ONNX has.

    ONNX cannot solve a system, so each vector is extended by one entry for each slot, which says
    how much of that slot's atom it contains. The k-th atom starts as ``[d, e_k]`` and the residual
    as ``[x, 0]``. Gram-Schmidt carries those entries along, so the residual ends as ``[r, -z]``.
    """
    n_features = int(atoms.shape[1])
    noise = rounding_noise(atoms)
    weights = None if mask is None else inverse_visible_norms(atoms, mask)
    scale = row_scales(x)
    residual = F.pad(x / scale, (0, rules.sparsity))
    min_score = noise * _energy(residual[:, :n_features]).sqrt()

    is_active = min_score > 0
    basis = None
    indices = []
    for k in range(rules.sparsity):
        scores = _atom_scores(residual[:, :n_features], atoms, weights, rules.signed)
        score, index = scores.max(1, keepdim=True)
        atom = F.embedding(index[:, 0], atoms)
        if mask is not None:
            atom = atom * mask
        slot = F.pad(torch.ones_like(min_score), (k, rules.sparsity - k - 1))
        direction = _orthogonalise(torch.cat([atom, slot], 1), basis, n_features)
        pivot = _energy(direction[:, :n_features])

        is_active = is_active & (score > min_score) & (pivot > noise * _energy(atom))
        if rules.tolerance:
            residual_norm = _energy(residual[:, :n_features]).sqrt() * scale
            is_active = is_active & (residual_norm > rules.tolerance)

        # A finished row gets a zero direction, which changes nothing.
        direction = direction * torch.where(is_active, pivot.rsqrt(), 0)
        products = residual[:, :n_features] * direction[:, :n_features].conj()
        coordinate = products.sum(1, keepdim=True)
        residual = residual - coordinate * direction
        basis = direction[:, None] if basis is None else torch.cat([basis, direction[:, None]], 1)
        indices.append(index * is_active)

    values = 0 - residual[:, n_features:] * scale  # A bare minus would leave -0.0 in unused slots.
    return torch.cat(indices, 1), values


def _atom_scores(residual: Tensor, atoms: Tensor, weights: Tensor | None, signed: bool) -> Tensor:
    """(rows, atoms): the products, absolute if ``signed``, times any ``inverse_visible_norms``."""
    scores = residual @ atoms.conj().T
    if signed:
        scores = scores.abs()
    if weights is not None:
        scores = scores * weights
    return scores


def _orthogonalise(vectors: Tensor, basis: Tensor | None, n_features: int) -> Tensor:
    """Project each row's basis out of its vector. Products take only the first ``n_features``."""
    if basis is None:
        return vectors
    for _ in range(2):  # Classical Gram-Schmidt needs a second pass to be accurate.
        overlaps = vectors[:, None, :n_features] @ basis[:, :, :n_features].conj().transpose(1, 2)
        vectors = vectors - (overlaps @ basis)[:, 0]
    return vectors


def _energy(rows: Tensor) -> Tensor:
    return squared_magnitudes(rows).sum(1, keepdim=True)


def _lawson_hanson(
    x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules
) -> tuple[Tensor, Tensor]:
    """Each turn puts a row's best atom in a free slot, and refits its values in float64."""
    scale = x.abs().amax(1, keepdim=True)
    x = (x / scale).double()
    min_score = rounding_noise(atoms) * x.norm(dim=1)
    weights = None if mask is None else inverse_visible_norms(atoms, mask)
    indices = x.new_zeros(len(x), rules.sparsity, dtype=torch.long)
    values = x.new_zeros(len(x), rules.sparsity)

    active = torch.arange(len(x), device=x.device)
    residual = x  # This has only the active rows.
    for _ in range(TURNS_PER_SLOT * rules.sparsity):
        active_weights = None if weights is None else weights[active]
        scores = _atom_scores(residual.to(atoms), atoms, active_weights, signed=False)
        score, best_atom = scores.max(1)
        continues = (score > min_score[active]) & (values[active] == 0).any(1)
        if rules.tolerance:
            continues &= residual.norm(dim=1) * scale[active, 0] > rules.tolerance
        active = active[continues]
        if len(active) == 0:
            break

        is_used = values[active] > 0
        free_slot = (~is_used).int().argmax(1)
        indices[active, free_slot] = best_atom[continues]
        is_used |= F.one_hot(free_slot, rules.sparsity).bool()

        support = F.embedding(indices[active], atoms).double()
        if mask is not None:
            support = support * mask[active, None]
        values[active] = _refit(support, x[active], values[active], is_used)
        residual = x[active] - (values[active, None] @ support)[:, 0]

    used_first = (values == 0).int().argsort(dim=1, stable=True)
    values = (values.gather(1, used_first) * scale).to(atoms)
    return indices.gather(1, used_first) * (values > 0), values


def _refit(support: Tensor, x: Tensor, values: Tensor, is_used: Tensor) -> Tensor:
    """Move toward the least-squares values, and drop each atom whose value reaches zero.

    ``support`` is (rows, slots, features). ``values`` and ``is_used`` are changed in place.
    """
    gram = support @ support.mT
    products = (support @ x[..., None])[..., 0]
    rows = torch.arange(len(values), device=values.device)
    while len(rows):
        used = is_used[rows]
        current = values[rows]

        # An unused slot gets the equation 1 * z = 0. A singular system leaves the values alone.
        system = gram[rows] * (used[:, :, None] & used[:, None]) + torch.diag_embed(~used)
        solution, error_code = torch.linalg.solve_ex(system, products[rows] * used)
        target = torch.where(error_code[:, None] == 0, solution, current)

        # A row is blocked at the fraction of the way where its first value reaches zero.
        fractions = torch.where(used & (target < 0), current / (current - target), torch.inf)
        fraction, blocking_slot = fractions.min(1, keepdim=True)
        is_blocked = fraction.isfinite()
        stopped = current + fraction.clamp_max(1) * (target - current)
        stopped = stopped.clamp_min(0).scatter(1, blocking_slot, 0)

        values[rows] = torch.where(is_blocked, stopped, target)
        is_used[rows] = used.scatter(1, blocking_slot, False)
        rows = rows[is_blocked[:, 0]]
    return values
