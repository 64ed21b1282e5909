"""The stage that divides the atoms among the members of a detector."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.dictionary.starts import data_start
from cdl_lightning.jobs.detection.head import Detector
from cdl_lightning.training.pipeline import Work
from cdl_lightning.training.runtime import Runtime
from cdl_lightning.training.state import FitState


class EnsembleAssignment(Work):
    """Each member of an ensemble gets some atoms and its own bag of rows.

    Args:
        sizes: The number of atoms in each member.
        bags: The numbers of the rows that each member is fitted on; or how many to draw for it,
            which is at most half, so that each row can be held out.
        restart: Start each member from rows of its bag, instead of from the layer's atoms.
    """

    def __init__(
        self, sizes: Sequence[int], bags: int | Sequence[np.ndarray], restart: bool = True
    ) -> None:
        self.sizes, self.bags, self.restart = list(sizes), bags, restart

    def check(self, state: FitState, earlier: Sequence[Work]) -> None:
        if sum(self.sizes) != state.layer.n_atoms:
            raise ValueError(f"a detector needs n_atoms={state.layer.n_atoms} for this start")

    def run(self, state: FitState, runtime: Runtime) -> None:
        rows, rng, atoms = state.split.train, state.stream("bags"), state.atoms()
        numbers = self.bags
        if isinstance(numbers, int):
            # Repeated rows are drawn as often as they stand, but must not make the bags larger.
            size = min(numbers, len(rows.distinct()) // 2)
            numbers = draw_bags(len(rows), len(self.sizes), size, rng)
        bags = [rows[np.sort(bag)] for bag in numbers]
        groups = torch.repeat_interleave(torch.tensor(self.sizes))
        state.bags, state.head = bags, Detector(groups)
        if self.restart:
            members = zip(atoms_by_group(groups), bags, strict=True)
            starts = [data_start(atoms[own], bag, rng) for own, bag in members]
            state.layer.set_atoms(torch.cat(starts))


def draw_bags(n_rows: int, n_bags: int, size: int, rng: np.random.Generator) -> list[ndarray]:
    """Bags cut from successive shuffles, so that no row is in more than half of them."""
    size = max(1, min(size, n_rows // 2))
    bags: list[ndarray] = []
    while len(bags) < n_bags:
        n_cut = min(n_rows // size, n_bags - len(bags))
        bags.extend(rng.choice(n_rows, (n_cut, size), replace=False))
    return bags
