"""Groups of atoms: starting them from rows, assigning them to classes, and their residuals.

A group is the atoms of one class, or of one member of an ensemble. ``groups`` always holds the
number of each atom's group.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.linear import solve_ridge
from cdl_lightning.base.tensors import chunk_rows, nearest, unit_rows
from cdl_lightning.coders import Coder, code_with, coder_for_atoms
from cdl_lightning.data.labels import place_in_class
from cdl_lightning.data.rows import Rows

# The penalty on the squared length of the code in which all atoms compete.
_RIDGE = 0.1
# This is added to an error's ratio to the mean error, so that an exact fit has a finite logit.
_MIN_ERROR_RATIO = 1e-3
# Atoms that start as rows are blended with their neighbours among a sample of this many rows.
_BLENDING_SAMPLE_ROWS = 2000
# A blend is made of an atom's three nearest rows.
_ROWS_PER_BLEND = 3
# An atom is a copy if its distance from the nearest row is under this share of that from the third.
_COPY_DISTANCE_RATIO = 0.25


# Starting atoms from rows.


def data_start(atoms: Tensor, rows: Rows, rng: np.random.Generator, blends: bool = True) -> Tensor:
    """Atoms that start as random, different rows at unit length.

    Args:
        atoms: The atoms to replace. Some stay if there are too few rows, or a drawn row is zero.
        rows: The rows to draw from.
        rng: The source of the draws.
        blends: Whether to blend each atom with its nearest rows, so that none is a copy of a row.
    """
    rows = rows.distinct()
    drawn = rows[_draw_positions(rows, len(atoms), rng)]
    start = _load_unit_rows(drawn, like=atoms)
    if blends:
        sample = rows.sample(rng, _BLENDING_SAMPLE_ROWS)
        start = blend_copies(start, rows.at(np.union1d(drawn.index, sample.index)))
    start = torch.cat([start, atoms[len(start) :]])
    is_non_zero = start.any(1, keepdim=True)
    return torch.where(is_non_zero, start, atoms)


def _draw_positions(rows: Rows, n_atoms: int, rng: np.random.Generator) -> ndarray:
    """The positions of a row for each atom, or of all rows if they are fewer.

    If there are enough labelled rows, each class gives as many as it will later have atoms.
    """
    targets = rows.targets
    class_sizes = np.bincount(targets[targets >= 0])
    if not 0 < len(class_sizes) <= n_atoms <= class_sizes.sum():
        return rng.choice(len(rows), min(len(rows), n_atoms), replace=False)
    # The last quota is that of the unlabelled rows, whose target is -1.
    quotas = np.append(share_atoms(n_atoms, class_sizes), 0)
    places = place_in_class(targets, rng, rows.weights).places
    return np.flatnonzero(places < quotas[targets])


def blend_copies(atoms: Tensor, rows: Rows) -> Tensor:
    """The atoms, where each near copy of a row becomes half that row and a quarter of the next two.

    So a saved model holds no training row. All rows count at unit length and with either sign.
    """
    rows = rows.distinct()
    if len(rows) < _ROWS_PER_BLEND:
        return atoms
    positions = _nearest_positions(atoms, rows)
    neighbours = _load_unit_rows(rows[positions.flatten().numpy()], like=atoms)
    neighbours = neighbours.unflatten(0, (len(atoms), _ROWS_PER_BLEND))
    neighbours *= (neighbours @ atoms[:, :, None]).sign()

    distances, by_distance = (neighbours - atoms[:, None]).norm(dim=2).sort()
    is_copy = distances[:, 0] < _COPY_DISTANCE_RATIO * distances[:, -1]
    nearest_rows = neighbours[torch.arange(len(atoms)), by_distance[:, 0]]
    blends = unit_rows(nearest_rows + neighbours.sum(1))  # The nearest row counts twice.
    return torch.where(is_copy[:, None], blends, atoms)


def _nearest_positions(atoms: Tensor, rows: Rows) -> Tensor:
    """For each atom, the positions of the three rows with the largest absolute cosines.

    The rows are read in chunks, and each chunk's best compete with the best so far.
    """
    best_cosines = atoms.new_empty(len(atoms), 0)
    best_positions = torch.empty(len(atoms), 0, dtype=torch.long)
    chunk_size = chunk_rows(atoms.shape[1], least=256)
    for start in range(0, len(rows), chunk_size):
        chunk = _load_unit_rows(rows[start : start + chunk_size], like=atoms)
        in_chunk = nearest(atoms, chunk, min(_ROWS_PER_BLEND, len(chunk)), signed=False)
        cosines = torch.cat([best_cosines, in_chunk.products], 1)
        positions = torch.cat([best_positions, start + in_chunk.indices.cpu()], 1)
        best_cosines, winners = cosines.topk(_ROWS_PER_BLEND)
        best_positions = positions.gather(1, winners.cpu())
    return best_positions


def _load_unit_rows(rows: Rows, like: Tensor) -> Tensor:
    x, _ = rows.load(like)
    return unit_rows(x)


# Assigning atoms to classes.


def count_usage(chunks: Iterable[Rows], atoms: Tensor, coder: Coder, n_classes: int) -> Tensor:
    """The total weight of each class's rows that use each atom, (classes, atoms).

    All rows in the ``chunks`` must be labelled.
    """
    n_atoms = len(atoms)
    usage = torch.zeros(n_classes * n_atoms, dtype=torch.float64)
    for rows in chunks:
        x, mask = rows.load(atoms)
        codes = code_with(coder, x, atoms, mask)
        # Each slot of a code votes for one entry of the flattened (class, atom) table.
        entries = torch.from_numpy(rows.targets)[:, None] * n_atoms + codes.indices.cpu()
        votes = (codes.values.cpu() != 0) * torch.from_numpy(rows.weights)[:, None]
        usage += entries.flatten().bincount(weights=votes.flatten(), minlength=len(usage))
    return usage.view(n_classes, n_atoms)


def share_atoms(n_atoms: int, class_sizes: ndarray) -> ndarray:
    """Each class's number of atoms: equal quotas, with the remainder going to the largest classes.

    No class gets more atoms than it has rows, unless there are more atoms than rows in all.

    >>> share_atoms(10, np.array([50, 70, 60])).tolist()
    [3, 4, 3]
    """
    n_classes = len(class_sizes)
    if n_atoms < n_classes:
        raise ValueError(f"n_atoms={n_atoms} is less than the {n_classes} classes")
    has_enough_rows = class_sizes.sum() >= n_atoms

    quotas = np.zeros(n_classes, int)
    n_remaining = n_atoms
    # The smallest classes go first, so that the larger ones share what those cannot use.
    for n_served, target in enumerate(np.argsort(class_sizes, kind="stable")):
        quota = n_remaining // (n_classes - n_served)
        if has_enough_rows:
            quota = min(quota, max(class_sizes[target], 1))
        quotas[target] = quota
        n_remaining -= quota
    return quotas


def assign_atoms(
    usage: ndarray, quotas: ndarray | Sequence[int], method: str = "hungarian"
) -> ndarray:
    """Each atom's class.

    Args:
        usage: How much each class uses each atom, (classes, atoms).
        quotas: The number of atoms that each class gets.
        method: "hungarian" maximises the total usage; "greedy" lets the classes choose their most
            used atoms one after another.
    """
    if method == "hungarian":
        from scipy.optimize import linear_sum_assignment

        # Each class has a seat for each atom of its quota, and atoms are matched with seats.
        class_of_seat = np.repeat(np.arange(len(usage)), quotas)
        _, seat_of_atom = linear_sum_assignment(usage[class_of_seat].T, maximize=True)
        return class_of_seat[seat_of_atom]

    groups = np.full(usage.shape[1], -1)
    for target, quota in enumerate(quotas):
        unassigned = np.flatnonzero(groups < 0)
        most_used_first = unassigned[np.argsort(-usage[target, unassigned], kind="stable")]
        groups[most_used_first[:quota]] = target
    return groups


def atoms_by_group(groups: Tensor) -> tuple[Tensor, ...]:
    """For each group, the indices of its atoms."""
    group_sizes = groups.bincount().tolist()
    return torch.argsort(groups, stable=True).split(group_sizes)


# Each group's residuals, and the logits that follow from them.


def residual(x: Tensor, mask: Tensor | None, atoms: Tensor, coder: Coder) -> Tensor:
    """``x - z @ atoms`` for the coder's codes z, and zero where ``mask`` is False."""
    return code_with(coder, x, atoms, mask).residual(x, mask, atoms)


def group_residuals(
    x: Tensor, mask: Tensor | None, atoms: Tensor, groups: Tensor, coder: Coder
) -> Iterator[Tensor]:
    """For each group in turn, the residuals of the rows when only its atoms code them."""
    for indices in atoms_by_group(groups):
        yield residual(x, mask, atoms[indices], coder_for_atoms(coder, indices, len(atoms)))


def separate_errors(
    x: Tensor, mask: Tensor | None, atoms: Tensor, groups: Tensor, coder: Coder
) -> Tensor:
    """Squared residuals, (rows, groups), with a sparse code of its own for each group."""
    residuals = group_residuals(x, mask, atoms, groups, coder)
    return torch.stack([group_residual.square().sum(1) for group_residual in residuals], 1)


def ridge_projector(atoms: Tensor) -> Tensor:
    """The matrix P for which ``z = x @ P`` minimises ``||x - z D||^2 + ridge ||z||^2``.

    P is both ``D' (D D' + ridge I)^-1`` and ``(D' D + ridge I)^-1 D'``. We take the smaller.
    """
    n_atoms, n_features = atoms.shape
    if n_atoms > n_features:
        return solve_ridge(atoms.T @ atoms, atoms.T, _RIDGE)
    return solve_ridge(atoms @ atoms.T, atoms, _RIDGE).T


def joint_errors(x: Tensor, atoms: Tensor, groups: Tensor, projector: Tensor) -> Tensor:
    """Squared residuals, (rows, groups), of each group's part of one ridge code over all atoms.

    This is collaborative representation. ``projector`` is the atoms' ``ridge_projector``.
    """
    z = x @ projector
    errors = []
    for indices in atoms_by_group(groups):
        reconstruction = z[:, indices] @ atoms[indices]
        errors.append((x - reconstruction).square().sum(1))
    return torch.stack(errors, 1)


def error_logits(errors: Tensor) -> Tensor:
    """Logits before calibration: minus the log of each class's error over the row's mean error."""
    mean_errors = errors.mean(1, keepdim=True).clamp_min(torch.finfo(errors.dtype).tiny)
    return -torch.log(errors / mean_errors + _MIN_ERROR_RATIO)


def blend_logits(separate: Tensor, joint: Tensor, joint_share: float) -> Tensor:
    """The weighted mean of the logits from ``separate_errors`` and from ``joint_errors``."""
    return (1 - joint_share) * error_logits(separate) + joint_share * error_logits(joint)
