"""The bags of rows that a detector's members are fitted on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.data.fingerprints import fingerprints
from cdl_lightning.data.rows import Rows


def draw_bags(n_rows: int, n_bags: int, size: int, rng: np.random.Generator) -> list[ndarray]:
    """Bags cut from successive shuffles, so that no row is in more than half of them."""
    size = min(size, n_rows // 2)
    bags: list[ndarray] = []
    while len(bags) < n_bags:
        n_cut = min(n_rows // size, n_bags - len(bags))
        bags.extend(rng.choice(n_rows, (n_cut, size), replace=False))
    return bags


def unique_fingerprints(bags: Sequence[Rows]) -> Tensor:
    """(bags, rows) fingerprints, with 0 for a row that has a twin: its twin is fair evidence."""
    marks = torch.stack([fingerprints(bag.raw()) for bag in bags])
    first = np.unique(np.concatenate([bag.index for bag in bags]), return_index=True)[1]
    values, counts = marks.flatten()[first].unique(return_counts=True)
    return marks.masked_fill(torch.isin(marks, values[counts > 1]), 0)
