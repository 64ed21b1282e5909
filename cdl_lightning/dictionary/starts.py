"""Starting a dictionary from rows of the data."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.labels import place_in_class
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.assignment import share_atoms
from cdl_lightning.dictionary.blending import blend_copies


def data_start(atoms: Tensor, rows: Rows, rng: np.random.Generator) -> Tensor:
    """``atoms``, replaced as far as they go by different rows, blended with their nearest.

    The classes give equally many, as they will own equally many.
    """
    rows = rows.distinct()
    targets = rows.targets
    sizes = np.bincount(targets[targets >= 0])
    if 0 < len(sizes) <= len(atoms) <= sizes.sum():
        quotas = np.append(share_atoms(len(atoms), sizes), 0)
        chosen = np.flatnonzero(place_in_class(targets, rng)[0] < quotas[targets])
    else:
        chosen = rng.choice(len(rows), min(len(rows), len(atoms)), replace=False)
    start = unit_rows(rows[chosen].load(atoms)[0])
    others = rows.sample(rng, 2000).index
    start = blend_copies(start, rows.at(np.union1d(rows.index[chosen], others)))
    start = torch.cat([start, atoms[len(start) :]])
    return torch.where(start.any(1, keepdim=True), start, atoms)
