"""How alike a dictionary's atoms are, and what that guarantees."""

from __future__ import annotations

import math
from typing import Any

import torch

from cdl_lightning.base import checks
from cdl_lightning.base.tensors import as_tensor, require_finite, unit_rows

_BLOCK_ELEMENTS = 2**23


def overlaps(atoms: Any) -> tuple[float, float]:
    """The largest and the mean absolute cosine between different atoms, block by block."""
    atoms = as_tensor(atoms).detach()
    if atoms.ndim != 2:
        raise ValueError(f"atoms must have shape (n_atoms, n_features), got {tuple(atoms.shape)}")
    require_finite(atoms, what="atom")
    atoms = unit_rows(atoms if atoms.dtype == torch.float32 else atoms.double())
    n_atoms, largest, total = len(atoms), 0.0, 0.0
    step = max(1, _BLOCK_ELEMENTS // max(n_atoms, 1))
    for start in range(0, n_atoms, step):
        block = (atoms[start : start + step] @ atoms[start:].T).abs_().triu_(1)
        largest, total = max(largest, float(block.max())), total + float(block.sum())
    return min(largest, 1.0), total / max(1, math.comb(n_atoms, 2))


def coherence(atoms: Any) -> float:
    """Mutual coherence: the largest absolute cosine between two different atoms (rows).

    >>> round(coherence([[1.0, 0.0], [1.0, 1.0]]), 4)
    0.7071
    """
    return overlaps(atoms)[0]


def welch_bound(n_atoms: int, n_features: int) -> float:
    """The lowest coherence that ``n_atoms`` atoms of ``n_features`` entries can have."""
    n, m = checks.whole("n_atoms", n_atoms), checks.whole("n_features", n_features)
    return math.sqrt((n - m) / (m * (n - 1))) if n > m else 0.0


def guaranteed_sparsity(atoms: Any) -> int:
    """The largest s below ``(1 + 1 / coherence) / 2``.

    OMP and basis pursuit recover every code with at most s non-zeros from its exact signal.
    """
    bound = (1 + 1 / max(coherence(atoms), 1e-12)) / 2
    # The margin keeps rounding from turning a bound of exactly 2 into a promise for 2 atoms.
    return min(math.ceil(bound * (1 - 1e-6)) - 1, *as_tensor(atoms).shape)
