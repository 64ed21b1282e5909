"""Groups of atoms: starting them from rows, assigning them to classes, and their residuals."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import chunk_rows, nearest, unit_rows
from cdl_lightning.coders import Coder, code_with
from cdl_lightning.data.labels import place_in_class
from cdl_lightning.data.rows import Rows


def count_usage(chunks: Iterable[Rows], atoms: Tensor, coder: Coder, n_classes: int) -> Tensor:
    """How many labelled rows of each class use each atom, by weight: (classes, atoms)."""
    usage = torch.zeros(n_classes * len(atoms), dtype=torch.float64)
    for rows in chunks:
        x, mask = rows.load(atoms)
        codes = code_with(coder, x, atoms, mask)
        cells = torch.from_numpy(rows.targets)[:, None] * len(atoms) + codes.indices.cpu()
        used = (codes.values.cpu() != 0) * torch.from_numpy(rows.weights)[:, None]
        usage += cells.flatten().bincount(used.flatten(), len(usage))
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


def assign_atoms(usage: ndarray, quotas: Any, method: str = "hungarian") -> ndarray:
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


RIDGE = 0.1


def residual(x: Tensor, mask: Tensor | None, atoms: Tensor, coder: Coder) -> Tensor:
    return code_with(coder, x, atoms, mask).residual(x, mask, atoms)


def group_residuals(
    x: Tensor, mask: Tensor | None, atoms: Tensor, groups: Tensor, coder: Coder
) -> Iterator[Tensor]:
    """What is left of the rows when each group codes them on its own."""
    return (residual(x, mask, atoms[own], coder) for own in atoms_by_group(groups))


def separate_errors(
    x: Tensor, mask: Tensor | None, atoms: Tensor, groups: Tensor, coder: Coder
) -> Tensor:
    """Squared residuals, (rows, groups), with a sparse code for each group."""
    residuals = group_residuals(x, mask, atoms, groups, coder)
    return torch.stack([left.square().sum(1) for left in residuals], 1)


def ridge_projector(atoms: Tensor) -> Tensor:
    """The matrix P for which ``x @ P`` minimises ``||x - z D||^2 + RIDGE ||z||^2``."""
    tall = len(atoms) > atoms.shape[1]
    gram = atoms.T @ atoms if tall else atoms @ atoms.T
    gram.diagonal().add_(RIDGE)
    return torch.linalg.solve(gram, atoms.T) if tall else torch.linalg.solve(gram, atoms).T


def joint_errors(x: Tensor, atoms: Tensor, groups: Tensor, projector: Tensor) -> Tensor:
    """Squared residuals of each group's part of one ridge code, in which all atoms compete."""
    z = x @ projector
    parts = (z[:, own] @ atoms[own] for own in atoms_by_group(groups))
    return torch.stack([(x - part).square().sum(1) for part in parts], 1)


def error_logits(errors: Tensor) -> Tensor:
    """Logits before calibration: minus the log of each class's error over the row's mean."""
    mean = errors.mean(1, keepdim=True)
    return -torch.log(errors / mean.clamp_min(torch.finfo(errors.dtype).tiny) + 1e-3)


def blend(separate: Tensor, joint: Tensor, joint_share: float) -> Tensor:
    return (1 - joint_share) * error_logits(separate) + joint_share * error_logits(joint)


def data_start(atoms: Tensor, rows: Rows, rng: np.random.Generator, blends: bool = True) -> Tensor:
    """``atoms``, replaced as far as they go by different rows, which it ``blends`` with others.

    The classes give equally many, as they will own equally many.
    """
    rows = rows.distinct()
    targets = rows.targets
    sizes = np.bincount(targets[targets >= 0])
    if 0 < len(sizes) <= len(atoms) <= sizes.sum():
        quotas = np.append(share_atoms(len(atoms), sizes), 0)
        chosen = np.flatnonzero(place_in_class(targets, rng, rows.weights)[0] < quotas[targets])
    else:
        chosen = rng.choice(len(rows), min(len(rows), len(atoms)), replace=False)
    start = unit_rows(rows[chosen].load(atoms)[0])
    if blends:
        others = rows.sample(rng, 2000).index
        start = blend_copies(start, rows.at(np.union1d(rows.index[chosen], others)))
    start = torch.cat([start, atoms[len(start) :]])
    return torch.where(start.any(1, keepdim=True), start, atoms)


# An atom is a copy of its nearest row if it is this much closer to it than to its third nearest.
_CLOSER = 0.25


def blend_copies(atoms: Tensor, rows: Rows) -> Tensor:
    """Each atom that is one of ``rows`` becomes half that row, and half the next two."""
    rows = rows.distinct()
    if len(rows) < 3:
        return atoms
    best, index = atoms.new_empty(len(atoms), 0), torch.empty(len(atoms), 0, dtype=torch.long)
    for start in range(0, len(rows), step := chunk_rows(atoms.shape[1], least=256)):
        chunk = unit_rows(rows[start : start + step].load(atoms)[0])
        cosines, numbers = nearest(atoms, chunk, min(3, len(chunk)), signed=False)
        best, which = torch.cat([best, cosines], 1).topk(3)
        index = torch.cat([index, start + numbers.cpu()], 1).gather(1, which.cpu())
    three = unit_rows(rows[index.flatten().numpy()].load(atoms)[0]).unflatten(0, (-1, 3))
    three *= (three @ atoms[:, :, None]).sign()
    distances = (three - atoms[:, None]).norm(dim=2).sort()
    nearest_row = three[torch.arange(len(atoms)), distances.indices[:, 0]]
    is_copy = distances.values[:, :1] < _CLOSER * distances.values[:, 2:]
    return torch.where(is_copy, unit_rows(nearest_row + three.sum(1)), atoms)
