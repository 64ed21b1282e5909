"""Gradients of codes whose support is held fixed: the one backward pass of every back end.

On its support S, a code z of x satisfies ``D_S M (x - z D_S) = c`` for the mask M and a constant
c (zero for least squares, ``alpha * sign(z)`` for the lasso). With g the gradient of z,
``v = (D_S M D_S')^-1 g``, ``u = M v D_S`` and the residual r, the gradient of x is u, and that of
atom k is ``v_k r - z_k u``.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.codes import Codes, summing_by_atom
from cdl_lightning.base.precision import full_float32

# Numbers of gathered atoms held at once. On a CPU they should stay in cache.
_CHUNK_ELEMENTS = {"cpu": 2**20}
_GATHERING_COST = 40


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
        return *support_gradients(grad, *ctx.saved_tensors), None, None, None


def support_gradients(
    grad: Tensor, x: Tensor, atoms: Tensor, mask: Tensor | None, indices: Tensor, z: Tensor
) -> tuple[Tensor, Tensor]:
    """Those of ``x`` and of the atoms."""
    visible = None if mask is None else mask.to(x.dtype)
    with torch.autocast(x.device.type, enabled=False), full_float32(x):
        v = _solve_on_supports(atoms, visible, indices, z != 0, grad)
        u = Codes(indices, v, len(atoms)).decode(atoms)
        u = u if visible is None else u * visible
        r = Codes(indices, z, len(atoms)).residual(x, mask, atoms)
        sum_by_atom = summing_by_atom(indices, len(atoms))
        return u, sum_by_atom(v, r).sub_(sum_by_atom(z, u))


def _solve_on_supports(
    atoms: Tensor, visible: Tensor | None, indices: Tensor, used: Tensor, grad: Tensor
) -> Tensor:
    v = torch.empty_like(grad)
    budget = _CHUNK_ELEMENTS.get(atoms.device.type, 2**26)
    step = max(1, budget // (indices.shape[1] * atoms.shape[1]))
    # Among few atoms, all products cost less than gathering each row's own.
    few = visible is None and len(atoms) ** 2 < _GATHERING_COST * indices.numel()
    table = atoms @ atoms.T if few else None
    step = max(1, budget // indices.shape[1] ** 2) if few else step
    for start in range(0, len(v), step):
        rows = slice(start, start + step)
        own, live = indices[rows], used[rows]
        if table is not None:
            gram = table.take(own[:, :, None] * len(atoms) + own[:, None])
        else:
            chosen = F.embedding(own, atoms)
            chosen = chosen if visible is None else chosen.mul_(visible[rows, None])
            gram = chosen @ chosen.mT
        gram.mul_(live[:, :, None] & live[:, None])
        gram.diagonal(dim1=1, dim2=2).add_(~live)  # A spare slot becomes a row of the identity.
        factor, failed = torch.linalg.cholesky_ex(gram)
        half = torch.linalg.solve_triangular(factor, (grad[rows] * live)[..., None], upper=False)
        solved = torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0]
        v[rows] = torch.where(failed[:, None] == 0, solved, 0)
    return v
