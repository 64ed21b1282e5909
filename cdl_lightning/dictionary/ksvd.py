"""K-SVD as in its papers: a sweep that refits one atom after another, on the CPU."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder, Lasso
from cdl_lightning.dictionary.update import CodedRows

_EXACT_ROUNDS = 2000


class Sweep(NamedTuple):
    atoms: Tensor
    energies: Tensor
    """Each atom's sum of squared values: 0 where no row used it."""
    rows: CodedRows
    """With the residuals that the sweep left."""


@torch.no_grad()
def ksvd_step(x: Tensor, atoms: Tensor, coder: Coder, mask: Tensor | None = None) -> Tensor:
    """The atoms after one iteration of AK-SVD on ``x``, which is zero where hidden."""
    return sweep(atoms, CodedRows.of(x, mask, atoms, coder), coder).atoms


def sweep(
    atoms: Tensor,
    rows: CodedRows,
    coder: Coder,
    exact: bool = False,
    inertia: Tensor | None = None,
    push: Tensor | None = None,
    positive: bool = False,
) -> Sweep:
    """Each atom's update lowers ``||x - z D||``, or with a ``Lasso`` that coder's own objective.

    Args:
        exact: Take each atom's first singular pair, instead of AK-SVD's one step towards it.
        inertia: For mini-batches: the energy with which earlier ones hold each atom in place.
        push: A penalty's gradient, taken from each refitted atom before it is normalised.
        positive: Allow no negative entry in a refitted atom.
    """
    from cdl_lightning.kernels import ksvd

    dead_zone = (0.0, 0.0)
    if isinstance(coder, Lasso):
        dead_zone = (-math.inf if coder.non_negative else -coder.alpha, coder.alpha)
    residual = rows.residual.to("cpu", copy=True)
    refitted = atoms.cpu().contiguous().clone()
    n_atoms, n_features = atoms.shape
    values = rows.codes.values.cpu().flatten().numpy().copy()
    slots = np.flatnonzero(values)
    # NumPy sorts small integer types by radix.
    owners = rows.codes.indices.cpu().flatten().numpy()[slots].astype(np.min_scalar_type(n_atoms))
    starts = np.append(0, np.bincount(owners, minlength=n_atoms).cumsum())
    energies = np.zeros(n_atoms)
    held = np.zeros(n_atoms) if inertia is None else inertia.cpu().double().numpy()
    by_atom = (refitted.numpy(), starts, slots[owners.argsort(kind="stable")], held, energies)
    visible = None if rows.mask is None else rows.mask.to(refitted).contiguous().numpy()
    pushed = None if push is None else push.to(refitted).contiguous().numpy()
    work = np.empty((4, n_features), values.dtype)
    state = (residual.numpy(), values, np.empty_like(values), work)
    rounds = _EXACT_ROUNDS if exact else 1
    settled = (10 * torch.finfo(atoms.dtype).eps) ** 2
    ksvd.sweep(state, by_atom, visible, pushed, (dead_zone, positive, rounds, settled))
    return Sweep(
        atoms=refitted.to(atoms),
        energies=torch.from_numpy(energies).to(atoms),
        rows=replace(rows, residual=residual.to(atoms)),
    )


def objective(x: Tensor, mask: Tensor | None, atoms: Tensor, coder: Coder) -> float:
    """The rows' mean of ``||x - z D||^2 / 2``, plus ``alpha ||z||_1`` if the coder is a Lasso."""
    return float(CodedRows.of(x, mask, atoms, coder).losses(coder).mean())


def positive_part(atoms: Tensor) -> Tensor:
    """Unit atoms with no negative entry. One that is mostly negative changes its sign first."""
    return unit_rows(torch.where(atoms.sum(1, keepdim=True) < 0, -atoms, atoms).clamp_min(0))
