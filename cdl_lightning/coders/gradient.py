"""Gradients of codes whose support is held fixed: the one backward pass of every back end.

On its support S, a code z of x satisfies ``D_S M (x - z D_S) = c`` for the mask M and a constant
c (zero for least squares, ``alpha * sign(z)`` for the lasso). With g the gradient of z,
``v = (D_S M D_S')^-1 g``, ``u = M v D_S`` and the residual r, the gradient of x is u, and that of
atom k is ``v_k r - z_k u``.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.codes import Codes

# Numbers of gathered atoms held at once. On a CPU they should stay in cache.
_CHUNK_ELEMENTS = {"cpu": 2**20}


def with_gradient(codes: Codes, signals: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes:
    """The same codes, differentiable in ``signals`` and ``atoms``."""
    if not (torch.is_grad_enabled() and (signals.requires_grad or atoms.requires_grad)):
        return codes
    values = _FixedSupport.apply(signals, atoms, mask, codes.indices, codes.values)
    return Codes(codes.indices, values, codes.n_atoms)


class _FixedSupport(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, atoms: Tensor, mask: Tensor | None, indices: Tensor, values: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, atoms, mask, indices, values)
        return values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, atoms, mask, indices, z = ctx.saved_tensors
        visible = None if mask is None else mask.to(x.dtype)
        with torch.autocast(x.device.type, enabled=False):
            v = _solve_on_supports(atoms, visible, indices, z != 0, grad)
            u = Codes(indices, v, len(atoms)).decode(atoms)
            r = x - Codes(indices, z, len(atoms)).decode(atoms)
            if visible is not None:
                u, r = u * visible, r * visible
            grad_atoms = None
            if ctx.needs_input_grad[1]:
                weights, rows = torch.cat([v, -z]), torch.cat([r, u])
                grad_atoms = _sum_by_atom(indices.repeat(2, 1), weights, rows, len(atoms))
        return u, grad_atoms, None, None, None


def _solve_on_supports(
    atoms: Tensor, visible: Tensor | None, indices: Tensor, used: Tensor, grad: Tensor
) -> Tensor:
    v = torch.empty_like(grad)
    budget = _CHUNK_ELEMENTS.get(atoms.device.type, 2**26)
    step = max(1, budget // (indices.shape[1] * atoms.shape[1]))
    for start in range(0, len(v), step):
        rows = slice(start, start + step)
        chosen = F.embedding(indices[rows], atoms)
        if visible is not None:
            chosen *= visible[rows, None]
        live = used[rows]
        gram = (chosen @ chosen.mT).mul_(live[:, :, None] & live[:, None])
        gram.diagonal(dim1=1, dim2=2).add_(~live)  # A spare slot becomes a row of the identity.
        factor, failed = torch.linalg.cholesky_ex(gram)
        half = torch.linalg.solve_triangular(factor, (grad[rows] * live)[..., None], upper=False)
        solved = torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0]
        v[rows] = torch.where(failed[:, None] == 0, solved, 0)
    return v


def _sum_by_atom(indices: Tensor, weights: Tensor, rows: Tensor, n_atoms: int) -> Tensor:
    """``dense(indices, weights).T @ rows``, sparse and in a fixed order of summation."""
    atoms, slots = indices.flatten().sort(stable=True)
    starts = torch.searchsorted(atoms, torch.arange(n_atoms, device=atoms.device))
    return F.embedding_bag(
        slots // indices.shape[1],
        rows,
        starts,
        per_sample_weights=weights.flatten()[slots],
        mode="sum",
    )
