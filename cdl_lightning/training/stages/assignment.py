"""Callbacks that divide the atoms into groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from lightning.pytorch import Trainer

from cdl_lightning.base import checks
from cdl_lightning.base.progress import bar
from cdl_lightning.dictionary.assignment import (
    assign_atoms,
    atoms_by_group,
    count_usage,
    share_atoms,
)
from cdl_lightning.dictionary.ensemble import draw_bags, unique_fingerprints
from cdl_lightning.dictionary.starts import data_start
from cdl_lightning.training.datamodule import VectorDataModule, ranks_of
from cdl_lightning.training.stages.stage import Stage, shows_progress

if TYPE_CHECKING:
    from cdl_lightning.training.module import SimCDL

MAX_HUNGARIAN_ATOMS = 20_000


def class_sizes(data: VectorDataModule) -> np.ndarray:
    """The training rows in each class; an error if there is nothing to tell apart."""
    if data.classes is None:
        raise ValueError("classification needs labels: give y, or --data.label")
    if len(data.classes) < 2:
        found = (
            f"one class, {data.classes.tolist()[0]!r}" if len(data.classes) else "no labelled rows"
        )
        raise ValueError(
            f"{data.source} has {found}, and classification needs two or more; add rows of another "
            "class, or look for anomalies with --task detect"
        )
    return np.bincount(data.everything[data.split[0]].labelled().targets)


class AtomAssignment(Stage):
    """Gives each class an equal share of the atoms: those that its rows use most.

    Usage is counted relative to a class's size, so a large class does not take every good atom.
    Afterwards ``usage`` holds the counts, (classes, atoms), and ``quotas`` the shares.

    Args:
        method: "hungarian" maximises the total usage; "greedy" goes class by class.
    """

    def __init__(self, method: Literal["hungarian", "greedy"] = "hungarian") -> None:
        self.method = checks.one_of("method", method, "hungarian", "greedy")

    def check(self, module: SimCDL) -> None:
        self.sizes = class_sizes(module.data)
        if self.method == "hungarian" and module.layer.n_atoms > MAX_HUNGARIAN_ATOMS:
            raise ValueError(
                f"n_atoms={module.layer.n_atoms} is over the {MAX_HUNGARIAN_ATOMS:,} that the "
                "Hungarian method takes, as it needs a square table of them; use 'greedy'"
            )
        self.quotas = share_atoms(
            module.layer.n_atoms, np.bincount(module.data.everything.labelled().targets)
        )

    def run(self, trainer: Trainer, module: SimCDL) -> None:
        ranks, rows, atoms = ranks_of(trainer), module.data.train.labelled(), module.begin_stage()
        chunks = bar(
            list(rows[ranks.share(len(rows))].chunks()), "assigning", shows_progress(trainer)
        )
        self.usage = ranks.sum(count_usage(chunks, atoms, module.layer.coder, len(self.sizes)))
        groups = assign_atoms(self.usage.numpy() / self.sizes[:, None], self.quotas, self.method)
        module.model.task, module.model.groups = "classify", torch.from_numpy(groups)
        module.group_rows = module.data.train.by_class()


class EnsembleAssignment(Stage):
    """Makes a detector: each member of an ensemble gets some atoms and its own bag of rows.

    Args:
        sizes: The number of atoms in each member.
        bag_size: The rows that a member is fitted on: at most half, so that each can be held out.
        contamination: The share of rows that the threshold flags.
        restart: Start each member from rows of its bag, instead of from the layer's atoms.
    """

    def __init__(
        self, sizes: Sequence[int], bag_size: int, contamination: float, restart: bool = True
    ) -> None:
        self.sizes, self.bag_size = list(sizes), checks.whole("bag_size", bag_size)
        self.contamination, self.restart = checks.positive("contamination", contamination), restart
        if contamination > 0.5:
            raise ValueError(f"contamination must be at most 0.5, got {contamination!r}")

    def check(self, module: SimCDL) -> None:
        if len(self.sizes) < 2 or sum(self.sizes) != module.layer.n_atoms:
            raise ValueError(
                f"two or more members must share n_atoms={module.layer.n_atoms}, got {self.sizes}"
            )

    def run(self, trainer: Trainer, module: SimCDL) -> None:
        rows, rng, atoms = module.data.train, module.data.stream("bags"), module.begin_stage()
        model = module.model
        module.group_rows = [
            rows[bag] for bag in draw_bags(len(rows), len(self.sizes), self.bag_size, rng)
        ]
        model.task, model.groups = "detect", torch.repeat_interleave(torch.tensor(self.sizes))
        model.fitted_rows = unique_fingerprints(module.group_rows)
        model.summary["contamination"] = self.contamination
        if self.restart:
            members = zip(atoms_by_group(model.groups), module.group_rows, strict=True)
            module.layer.set_atoms(
                torch.cat([data_start(atoms[own], bag, rng) for own, bag in members])
            )
