"""One iteration of K-SVD: code the rows, sweep the atoms, refill the unused ones."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder, code_with

_EXACT_ROUNDS = 2000


class Sweep(NamedTuple):
    atoms: Tensor
    energies: Tensor
    """Each atom's sum of squared coefficients: 0 where no row used it."""
    errors: Tensor
    """Each row's squared residual after the sweep."""
    error_before: float
    """Their sum before it: the error of the atoms as they came."""


@torch.no_grad()
def ksvd_step(
    x: Tensor,
    atoms: Tensor,
    coder: Coder,
    mask: Tensor | None = None,
    *,
    exact: bool = False,
    inertia: Tensor | None = None,
    push: Tensor | None = None,
) -> Sweep:
    """Code ``x`` (zero where hidden) on its device, then update every atom on the CPU.

    Args:
        exact: Take each atom's first singular pair, instead of AK-SVD's one step towards it.
        inertia: For mini-batches: the energy with which earlier ones hold each atom in place.
        push: A penalty's gradient, taken from each refitted atom before it is normalised.
    """
    from cdl_lightning.kernels import ksvd

    codes: Codes = code_with(coder, x, atoms, mask)
    residual = codes.decode(atoms).neg_().add_(x)
    residual = (residual if mask is None else residual.mul_(mask)).cpu()
    before = float(torch.linalg.vector_norm(residual, dim=1).double().square().sum())
    new = atoms.cpu().contiguous().clone()
    values = codes.values.cpu().flatten().numpy().copy()
    starts, slots = np.zeros(len(new) + 2, np.int64), np.empty(len(values), np.int64)
    ksvd.slots_by_atom(codes.indices.cpu().flatten().numpy(), values, starts, slots)
    energies = np.zeros(len(new))
    ksvd.sweep(
        new.numpy(),
        residual.numpy(),
        None if mask is None else mask.to(new).contiguous().numpy(),
        values,
        starts,
        slots,
        np.zeros(len(new)) if inertia is None else inertia.cpu().double().numpy(),
        None if push is None else push.to(new).contiguous().numpy(),
        _EXACT_ROUNDS if exact else 1,
        (10 * torch.finfo(new.dtype).eps) ** 2,
        np.empty((4, new.shape[1]), values.dtype),
        np.empty_like(values),
        energies,
    )
    errors = torch.linalg.vector_norm(residual, dim=1).double().square()
    return Sweep(new.to(x.device), torch.from_numpy(energies), errors, before)


def refill(atoms: Tensor, unused: Tensor, x: Tensor, errors: Tensor) -> Tensor:
    """Replace the ``unused`` atoms by the worst-fitted rows, each by a different one.

    With more unused atoms than rows the rows repeat: a class must not keep foreign atoms.
    """
    n_unused = int(unused.sum())
    if not n_unused:
        return atoms
    candidates = x.any(1).cpu().nonzero()[:, 0]
    if not len(candidates):
        return atoms
    worst = candidates[errors[candidates].topk(min(n_unused, len(candidates))).indices]
    rows = unit_rows(x[worst[torch.arange(n_unused) % len(worst)]])
    return atoms.index_put((unused.to(atoms.device),), rows)
