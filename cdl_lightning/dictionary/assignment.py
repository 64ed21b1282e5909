"""Giving each class the atoms that it uses most."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.coders import Coder, code_with
from cdl_lightning.data.rows import Rows


def count_usage(chunks: Iterable[Rows], atoms: Tensor, coder: Coder, n_classes: int) -> Tensor:
    """How many labelled rows of each class use each atom: (classes, atoms)."""
    usage = torch.zeros(n_classes * len(atoms), dtype=torch.long)
    for rows in chunks:
        x, mask = rows.load(atoms)
        codes = code_with(coder, x, atoms, mask)
        cells = torch.from_numpy(rows.targets)[:, None] * len(atoms) + codes.indices.cpu()
        usage += cells[codes.values.cpu() != 0].bincount(minlength=len(usage))
    return usage.view(n_classes, -1)


def share_atoms(n_atoms: int, class_sizes: ndarray) -> ndarray:
    """Equal quotas, the remainder going to the largest classes.

    No class gets more atoms than it has rows while another could still use them.

    >>> share_atoms(10, np.array([50, 70, 60])).tolist()
    [3, 4, 3]
    """
    if n_atoms < len(class_sizes):
        raise ValueError(f"n_atoms={n_atoms} is less than the {len(class_sizes)} classes")
    room = np.maximum(class_sizes, 1) if class_sizes.sum() >= n_atoms else np.inf + class_sizes
    quotas, left = np.zeros(len(class_sizes), int), n_atoms
    for done, group in enumerate(np.argsort(class_sizes, kind="stable")):
        quotas[group] = min(room[group], left // (len(quotas) - done))
        left -= quotas[group]
    return quotas


def assign_atoms(
    usage: ndarray,
    quotas: Sequence[int] | ndarray,
    method: Literal["hungarian", "greedy"] = "hungarian",
) -> ndarray:
    """Each atom's class, given each class's ``usage`` of each atom.

    "hungarian" maximises the total usage; "greedy" lets the classes choose one after another.
    """
    if method == "hungarian":
        from scipy.optimize import linear_sum_assignment

        seats = np.repeat(np.arange(len(usage)), quotas)
        return seats[linear_sum_assignment(usage[seats].T, maximize=True)[1]]
    groups = np.full(usage.shape[1], -1)
    for group, quota in enumerate(quotas):
        free = np.flatnonzero(groups < 0)
        groups[free[np.argsort(-usage[group, free], kind="stable")[:quota]]] = group
    return groups


def atoms_by_group(groups: Tensor) -> tuple[Tensor, ...]:
    """For each group, the numbers of its atoms."""
    return torch.argsort(groups, stable=True).split(groups.bincount().tolist())
