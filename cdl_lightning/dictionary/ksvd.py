"""K-SVD as in its papers: a sweep that refits one atom after another, on the CPU."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder, GroupLasso, Lasso, Threshold
from cdl_lightning.dictionary.residuals import GroupedAtoms
from cdl_lightning.dictionary.update import CodedRows

# Exact K-SVD finds an atom by power iterations. They end after this many, or once the atom moves
# by less than so many times the machine's precision.
_MAX_POWER_ITERATIONS = 2000
_SETTLED_EPSILONS = 10


class Sweep(NamedTuple):
    """The result of one update of every atom."""

    atoms: Tensor
    energies: Tensor
    """Each atom's sum of squared values, which is 0 if no row used it."""
    rows: CodedRows
    """The rows as they were fitted. ``sweep`` updates their residuals, but not their codes."""


@torch.no_grad()
def ksvd_by_group(
    x: Tensor,
    row_counts: Sequence[int],
    grouped: GroupedAtoms,
    coder: Coder,
    n_iter: int,
    mask: Tensor | None = None,
) -> GroupedAtoms:
    """Plain AK-SVD of group 0 on the first ``row_counts[0]`` rows, and so on, in shared sweeps.

    The rows are zero where ``mask`` is False. Unlike ``passes.refine`` it has no batches, moves or
    ranks, so it suits trials with many tiny dictionaries.
    """
    for _ in range(n_iter):
        codes = grouped.own_codes(x, mask, coder, row_counts)
        rows = CodedRows(x, mask, codes, codes.residual(x, mask, grouped.atoms))
        grouped = replace(grouped, atoms=sweep(grouped.atoms, rows, coder).atoms)
    return grouped


def sweep(
    atoms: Tensor,
    rows: CodedRows,
    coder: Coder,
    exact: bool = False,
    inertia: Tensor | None = None,
    push: Tensor | None = None,
    positive: bool = False,
) -> Sweep:
    """Refit each atom and its coefficients in turn. The arguments are not changed.

    Args:
        atoms: Unit atoms, on any device.
        rows: The rows, as those atoms coded them.
        coder: Each refit lowers ``||x - z D||``, or with a ``Lasso`` that coder's own objective.
        exact: Take each atom's first singular pair, instead of AK-SVD's one step towards it.
        inertia: For mini-batches: the energy with which earlier ones hold each atom in place.
        push: A penalty's gradient, taken from each refitted atom before it is normalised.
        positive: Allow no negative entry in a refitted atom.
    """
    from cdl_lightning.kernels import ksvd

    refuse_complex("a sweep of K-SVD", atoms)
    # The kernel writes into these four.
    n_atoms, n_features = atoms.shape
    new_atoms = atoms.cpu().contiguous().clone()
    residual = rows.residual.to("cpu", copy=True)
    values = rows.codes.values.cpu().flatten().numpy().copy()
    energies = np.zeros(n_atoms)

    indices = rows.codes.indices.cpu().flatten().numpy()
    slots, atom_starts = _slots_by_atom(indices, values, n_atoms)
    inertia_array = np.zeros(n_atoms) if inertia is None else inertia.cpu().double().numpy()
    scratch_values = np.empty_like(values)
    scratch_atoms = np.empty((4, n_features), values.dtype)
    max_iterations = _MAX_POWER_ITERATIONS if exact else 1
    settled_square = (_SETTLED_EPSILONS * torch.finfo(atoms.dtype).eps) ** 2
    ksvd.sweep(
        ksvd.State(
            residual=residual.numpy(),
            values=values,
            new_values=scratch_values,
            vectors=scratch_atoms,
        ),
        ksvd.ByAtom(
            atoms=new_atoms.numpy(),
            starts=atom_starts,
            slots=slots,
            inertia=inertia_array,
            energies=energies,
        ),
        _as_array(rows.mask, like=new_atoms),
        _as_array(push, like=new_atoms),
        ksvd.Settings(
            dead_zone=_dead_zone(coder),
            positive=positive,
            max_rounds=max_iterations,
            tolerance=settled_square,
        ),
    )
    return Sweep(
        atoms=new_atoms.to(atoms),
        energies=torch.from_numpy(energies).to(atoms),
        rows=replace(rows, residual=residual.to(atoms)),
    )


def _slots_by_atom(indices: ndarray, values: ndarray, n_atoms: int) -> tuple[ndarray, ndarray]:
    """The used slots of flattened codes, sorted by atom, and where each atom's slots start.

    Those of atom j are ``slots[starts[j] : starts[j + 1]]``.
    """
    used_slots = np.flatnonzero(values)
    # NumPy sorts small integer types by radix.
    atom_of_slot = indices[used_slots].astype(np.min_scalar_type(n_atoms))
    slots = used_slots[atom_of_slot.argsort(kind="stable")]
    starts = np.append(0, np.bincount(atom_of_slot, minlength=n_atoms).cumsum())
    return slots, starts


def suits_sweep(coder: Coder) -> bool:
    """Whether a sweep, which refits each value by itself, lowers the coder's own objective."""
    if isinstance(coder, Lasso):
        return not coder.l2 and coder.weights is None
    return not isinstance(coder, GroupLasso | Threshold)


def _dead_zone(coder: Coder) -> tuple[float, float]:
    """The interval that soft thresholding maps to zero when a coefficient is refitted."""
    if not isinstance(coder, Lasso):
        return 0.0, 0.0
    if coder.non_negative:
        return -math.inf, coder.alpha
    return -coder.alpha, coder.alpha


def _as_array(tensor: Tensor | None, like: Tensor) -> ndarray | None:
    """A contiguous array of ``like``'s type for the kernel, or None for None."""
    if tensor is None:
        return None
    return tensor.to(like).contiguous().numpy()


def objective(x: Tensor, mask: Tensor | None, atoms: Tensor, coder: Coder) -> float:
    """The rows' mean of ``||x - z D||^2 / 2``, plus the coder's penalty if it has one."""
    return float(CodedRows.of(x, mask, atoms, coder).losses(coder).mean())


def positive_part(atoms: Tensor) -> Tensor:
    """Unit atoms with no negative entry. One that is mostly negative changes its sign first."""
    is_mostly_negative = atoms.sum(1, keepdim=True) < 0
    return unit_rows(torch.where(is_mostly_negative, -atoms, atoms).clamp_min(0))
