"""Gradients of codes whose support is held fixed: the one backward pass of OMP and the lassos.

Take one row x with the diagonal mask M. Let D be the atoms of its support, z their coefficients,
and r = (x - z D) M the residual. The code satisfies

    r D' = c

for a constant c, which is zero for least squares and ``alpha * sign(z)`` for the lasso. A small
change of x or of D changes neither the support nor c. So with the Gram matrix G = D M D',

    dz G = (dx - z dD) M D' + r dD'

Let g be the loss's gradient in z, and define

    v = g G^-1      u = v D M

The loss then changes by

    dz g' = (dx - z dD) u' + r dD' v'

Hence the gradient of x is u, and that of atom k is ``v_k r - z_k u``, summed over the rows that
use the atom. The code below calls v the adjoint.

For the elastic net and the group lasso, c is the penalty's gradient, which changes with z. The
penalty's Hessian H, its curvature, then adds to G, and the rest is the same.

For complex numbers, ' is the conjugate transpose, and the loss changes by the real part of dz g'.
The gradient of atom k is then ``conj(v_k) r - conj(z_k) u``.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.codes import Codes, summing_by_atom
from cdl_lightning.base.precision import full_float32
from cdl_lightning.base.tensors import mask_rows

# Autograd's context gets its attributes at run time, so torch has no type that describes it.
AutogradContext = Any
Curvature = Callable[[Codes], Tensor]
"""From some rows' codes to the Hessian of each one's penalty, (rows, slots, slots)."""

# How many numbers are gathered at once for the Gram matrices. On a CPU they should stay in cache.
_CPU_CHUNK_NUMBERS = 2**20
_GPU_CHUNK_NUMBERS = 2**26
# Gathering the atom of one slot costs about as much as this many entries of the full Gram matrix.
_GATHERING_COST = 40


def with_gradient(
    codes: Codes,
    signals: Tensor,
    atoms: Tensor,
    mask: Tensor | None,
    curvature: Curvature | None = None,
    is_used: Tensor | None = None,
) -> Codes:
    """The same codes, differentiable in the ``signals`` and ``atoms`` from which they were found.

    On each row's support, the values must be the least-squares solution for the entries that
    ``mask`` leaves visible, with or without a penalty. A penalty other than l1 must give its
    ``curvature``. ``is_used`` marks the slots of the support, which by default are those whose
    value is not zero.
    """
    needs_gradient = signals.requires_grad or atoms.requires_grad
    if not (torch.is_grad_enabled() and needs_gradient):
        return codes
    values = _FixedSupport.apply(
        signals, atoms, mask, codes.indices, codes.values, curvature, is_used
    )
    return Codes(codes.indices, values, codes.n_atoms)


class _FixedSupport(torch.autograd.Function):
    """Passes on the values that a coder found, with ``support_gradients`` as the backward pass."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,
        atoms: Tensor,
        mask: Tensor | None,
        indices: Tensor,
        values: Tensor,
        curvature: Curvature | None,
        is_used: Tensor | None,
    ) -> Tensor:
        ctx.is_used = is_used
        ctx.curvature = curvature
        ctx.save_for_backward(x, atoms, mask, indices, values)
        return values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: AutogradContext, grad_values: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_atoms = support_gradients(
            grad_values, *ctx.saved_tensors, curvature=ctx.curvature, is_used=ctx.is_used
        )
        return grad_x, grad_atoms, None, None, None, None, None


def support_gradients(
    grad_values: Tensor,
    x: Tensor,
    atoms: Tensor,
    mask: Tensor | None,
    indices: Tensor,
    values: Tensor,
    *,
    curvature: Curvature | None = None,
    is_used: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss's gradients in ``x`` and in ``atoms``, given its gradient g in the codes' values.

    With each row's support D, code z, mask M and residual r, as the module's docstring derives:

        adjoint = g (D M D' + H)^-1
        grad_x = adjoint D M
        grad_atoms[k] = sum over the rows of (conj(adjoint_k) r - conj(z_k) grad_x)
    """
    n_atoms = len(atoms)
    codes = Codes(indices, values, n_atoms)
    if is_used is None:
        is_used = values != 0
    float_mask = None if mask is None else mask.to(x.dtype)
    with torch.autocast(x.device.type, enabled=False), full_float32(x):
        adjoint = _solve_on_supports(grad_values, atoms, float_mask, codes, is_used, curvature)

        grad_x = Codes(indices, adjoint, n_atoms).decode(atoms)
        if float_mask is not None:
            grad_x = grad_x * float_mask

        residual = codes.residual(x, mask, atoms)
        sum_by_atom = summing_by_atom(indices, n_atoms)
        grad_atoms = sum_by_atom(adjoint, residual).sub_(sum_by_atom(values, grad_x))
    return grad_x, grad_atoms


def _solve_on_supports(
    right_sides: Tensor,
    atoms: Tensor,
    mask: Tensor | None,
    codes: Codes,
    is_used: Tensor,
    curvature: Curvature | None,
) -> Tensor:
    """For each row, the solution v of ``v (D M D' + H) = right_side``, where D is its support.

    ``right_sides`` and the result are (rows, slots). They are solved for as columns, so each Gram
    matrix here is the transpose, which for complex atoms is the conjugate.
    """
    indices = codes.indices
    n_atoms, n_features = atoms.shape
    n_slots = indices.shape[1]
    chunk_numbers = _CPU_CHUNK_NUMBERS if atoms.device.type == "cpu" else _GPU_CHUNK_NUMBERS
    # Among few atoms, all their products cost less than gathering each row's atoms.
    if mask is None and n_atoms**2 < _GATHERING_COST * indices.numel():
        full_gram = atoms.conj() @ atoms.T
        chunk_size = max(1, chunk_numbers // n_slots**2)
    else:
        full_gram = None
        chunk_size = max(1, chunk_numbers // (n_slots * n_features))

    solutions = torch.empty_like(right_sides)
    for start in range(0, len(solutions), chunk_size):
        chunk = slice(start, start + chunk_size)
        supports = indices[chunk]
        if full_gram is None:
            grams = _gathered_grams(atoms, supports, mask_rows(mask, chunk))
        else:
            grams = full_gram.take(supports[:, :, None] * n_atoms + supports[:, None])
        if curvature is not None:
            grams += curvature(Codes(supports, codes.values[chunk], n_atoms))
        solutions[chunk] = _solve_used_slots(grams, right_sides[chunk], is_used[chunk])
    return solutions


def _gathered_grams(atoms: Tensor, supports: Tensor, mask: Tensor | None) -> Tensor:
    """The Gram matrix of each row's support over its visible entries, (rows, slots, slots)."""
    support_atoms = F.embedding(supports, atoms)
    if mask is not None:
        support_atoms.mul_(mask[:, None])
    return support_atoms.conj() @ support_atoms.mT


def _solve_used_slots(grams: Tensor, right_sides: Tensor, is_used: Tensor) -> Tensor:
    """Solve each row's system by Cholesky's method, overwriting ``grams``.

    The solution is zero in spare slots, and in a whole row whose Gram matrix is singular.
    """
    # A spare slot gets a row and a column of the identity, and a zero on the right side.
    grams.mul_(is_used[:, :, None] & is_used[:, None])
    grams.diagonal(dim1=1, dim2=2).add_(~is_used)
    right_sides = (right_sides * is_used)[..., None]

    lower, error_codes = torch.linalg.cholesky_ex(grams)
    halfway = torch.linalg.solve_triangular(lower, right_sides, upper=False)
    solutions = torch.linalg.solve_triangular(lower.mH, halfway, upper=True)[..., 0]
    return torch.where(error_codes[:, None] == 0, solutions, 0)
