"""The bags of rows that a detector's members are fitted on."""

from __future__ import annotations

import numpy as np
from numpy import ndarray


def draw_bags(n_rows: int, n_bags: int, size: int, rng: np.random.Generator) -> list[ndarray]:
    """Bags cut from successive shuffles, so that no row is in more than half of them."""
    size = max(1, min(size, n_rows // 2))
    bags: list[ndarray] = []
    while len(bags) < n_bags:
        n_cut = min(n_rows // size, n_bags - len(bags))
        bags.extend(rng.choice(n_rows, (n_cut, size), replace=False))
    return bags
