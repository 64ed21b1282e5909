"""Groups of atoms: starting them from rows, and assigning them to classes.

A group is the atoms of one class, or of one member of an ensemble. As a tensor, ``groups`` holds
the number of each atom's group. As a sequence, it holds each ``Group`` with its rows.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cdl_lightning.base.tensors import chunk_rows, nearest, unit_rows
from cdl_lightning.coders import Coder, code_with
from cdl_lightning.data.labels import place_in_class
from cdl_lightning.data.rows import Rows

# Atoms that start as rows are blended with their neighbours among a sample of this many rows.
_BLENDING_SAMPLE_ROWS = 2000
# A blend is made of an atom's three nearest rows.
_ROWS_PER_BLEND = 3
# An atom is a copy if its distance from the nearest row is under this share of that from the third.
_COPY_DISTANCE_RATIO = 0.25


class Group(NamedTuple):
    """Atoms that learn together, and the rows that they learn from."""

    atom_indices: Tensor
    rows: Rows


def as_one_group(atoms: Tensor, rows: Rows) -> list[Group]:
    """All the atoms as the only group."""
    return [Group(torch.arange(len(atoms)), rows)]


def joined(groups: Sequence[Group]) -> Group:
    """The groups' atoms and rows, one group after another. The rows must have one source."""
    atom_indices = torch.cat([group.atom_indices for group in groups])
    row_numbers = np.concatenate([group.rows.index for group in groups])
    return Group(atom_indices, groups[0].rows.at(row_numbers))


# Starting atoms from rows.


def data_start(
    atoms: Tensor, groups: Sequence[Group], rng: np.random.Generator, blends: bool = True
) -> Tensor:
    """Atoms that start as random, different rows of their group, at unit length.

    Args:
        atoms: The atoms to replace. Some stay if there are too few rows, or a drawn row is zero.
        groups: The atoms' indices, and the rows to draw from for them.
        rng: The source of the draws.
        blends: Whether to blend each atom with its nearest rows, so that none is a copy of a row.
    """
    draws = []
    neighbourhoods = []
    for atom_indices, group_rows in groups:
        rows = group_rows.distinct()
        drawn = rows[_draw_positions(rows, len(atom_indices), rng)]
        started = atom_indices[: len(drawn)]
        draws.append(Group(started, drawn))
        if blends:
            sample = rows.sample(rng, _BLENDING_SAMPLE_ROWS)
            neighbourhoods.append(Group(started, rows.at(np.union1d(drawn.index, sample.index))))

    started, drawn = joined(draws)
    start = atoms.index_copy(0, started.to(atoms.device), _load_unit_rows(drawn, like=atoms))
    start = blend_copies(start, neighbourhoods)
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


def blend_copies(atoms: Tensor, groups: Sequence[Group]) -> Tensor:
    """The atoms, where each near copy of a row becomes half that row and a quarter of the next two.

    So a saved model holds no training row. An atom is compared with the rows of its group, at unit
    length and with either sign.
    """
    groups = [Group(atom_indices, rows.distinct()) for atom_indices, rows in groups]
    groups = [group for group in groups if len(group.rows) >= _ROWS_PER_BLEND]
    if not groups:
        return atoms
    indices = torch.cat([group.atom_indices for group in groups]).to(atoms.device)
    compared = atoms[indices]
    neighbours = _load_unit_rows(_nearest_rows(atoms, groups), like=atoms)
    neighbours = neighbours.unflatten(0, (len(compared), _ROWS_PER_BLEND))
    neighbours *= (neighbours @ compared[:, :, None]).sign()

    distances, by_distance = (neighbours - compared[:, None]).norm(dim=2).sort()
    is_copy = distances[:, 0] < _COPY_DISTANCE_RATIO * distances[:, -1]
    nearest_rows = neighbours[torch.arange(len(compared)), by_distance[:, 0]]
    blends = unit_rows(nearest_rows + neighbours.sum(1))  # The nearest row counts twice.
    return atoms.index_copy(0, indices, torch.where(is_copy[:, None], blends, compared))


def _nearest_rows(atoms: Tensor, groups: Sequence[Group]) -> Rows:
    """For the groups' atoms in turn, the three rows of each with the largest absolute cosines."""
    most_rows = max(len(group.rows) for group in groups)
    most_atoms = max(len(group.atom_indices) for group in groups)
    numbers_per_group = most_rows * (most_atoms + atoms.shape[1])
    if len(groups) <= chunk_rows(numbers_per_group, least=0):
        positions = _nearest_positions_at_once(atoms, groups)
    else:
        positions = [_nearest_positions(atoms[indices], rows) for indices, rows in groups]
    row_numbers = [
        group.rows.index[group_positions.flatten().numpy()]
        for group, group_positions in zip(groups, positions, strict=True)
    ]
    return groups[0].rows.at(np.concatenate(row_numbers))


def _nearest_positions_at_once(atoms: Tensor, groups: Sequence[Group]) -> list[Tensor]:
    """``_nearest_positions`` for each of some small groups, which are padded to one size."""
    atom_counts = [len(group.atom_indices) for group in groups]
    row_counts = [len(group.rows) for group in groups]
    indices, rows = joined(groups)
    padded_atoms = pad_sequence(list(atoms[indices].split(atom_counts)), batch_first=True)
    x = _load_unit_rows(rows, like=atoms)
    padded_rows = pad_sequence(list(x.split(row_counts)), batch_first=True)

    cosines = (padded_atoms @ padded_rows.mH).abs().cpu()
    is_padding = torch.arange(max(row_counts)) >= torch.tensor(row_counts)[:, None, None]
    positions = cosines.masked_fill_(is_padding, -1).topk(_ROWS_PER_BLEND).indices
    return [padded[:count] for padded, count in zip(positions, atom_counts, strict=True)]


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
