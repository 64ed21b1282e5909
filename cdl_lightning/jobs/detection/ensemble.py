"""The stage that divides the atoms among the members of a detector."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.dictionary.starts import data_start
from cdl_lightning.jobs.detection.head import Detector
from cdl_lightning.training.state import FitState


def assign_to_members(
    state: FitState, sizes: Sequence[int], bags: int | Sequence[ndarray], restart: bool = True
) -> None:
    """Gives each member of an ensemble some atoms and its own bag of rows.

    Args:
        state: The fit.
        sizes: The number of atoms in each member.
        bags: The numbers of the rows that each member is fitted on; or how many to draw for it,
            which is at most half, so that each row can be held out.
        restart: Start each member from rows of its bag, instead of from the layer's atoms.
    """
    if sum(sizes) != state.layer.n_atoms:
        raise ValueError(f"a detector needs n_atoms={state.layer.n_atoms} for this start")
    rows, rng, atoms = state.rows, state.stream("bags"), state.atoms("cpu")
    if isinstance(bags, int):
        # Repeated rows are drawn as often as they stand, but must not make the bags larger.
        bags = draw_bags(len(rows), len(sizes), min(bags, len(rows.distinct()) // 2), rng)
    groups = torch.repeat_interleave(torch.tensor(sizes))
    state.group_rows, state.head = [rows[np.sort(bag)] for bag in bags], Detector(groups)
    if restart:
        members = zip(atoms_by_group(groups), state.group_rows, strict=True)
        state.layer.set_atoms(torch.cat([data_start(atoms[own], bag, rng) for own, bag in members]))


def draw_bags(n_rows: int, n_bags: int, size: int, rng: np.random.Generator) -> list[ndarray]:
    """Bags cut from successive shuffles, so that no row is in more than half of them."""
    size = max(1, min(size, n_rows // 2))
    bags: list[ndarray] = []
    while len(bags) < n_bags:
        n_cut = min(n_rows // size, n_bags - len(bags))
        bags.extend(rng.choice(n_rows, (n_cut, size), replace=False))
    return bags
