"""Measures of dictionaries and codes."""

import math
from typing import Any

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.tensors import as_tensor, chunk_rows, require_finite, unit_rows


def overlaps(atoms: Any) -> tuple[float, float]:
    """The largest and the mean absolute cosine between different atoms, block by block."""
    atoms = as_tensor(atoms).detach()
    if atoms.ndim != 2:
        raise ValueError(f"atoms must have shape (n_atoms, n_features), got {tuple(atoms.shape)}")
    require_finite(atoms, what="atom")
    atoms = unit_rows(atoms if atoms.dtype == torch.float32 else atoms.double())
    n_atoms, largest, total = len(atoms), 0.0, 0.0
    step = chunk_rows(n_atoms, least=64)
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


def reconstruction_error(estimate: Tensor, x: Tensor, mask: Tensor | None = None) -> float:
    """``||X - X'|| / ||X||`` over the visible entries."""
    error, whole = (float(t.norm() if mask is None else t[mask].norm()) for t in (x - estimate, x))
    return error / max(whole, 1e-300)


def unused_atoms(z: Tensor) -> float:
    """The share of the atoms that none of the dense codes uses."""
    return float((z == 0).all(0).float().mean())


def alignment(z1: Tensor, z2: Tensor) -> float:
    """The mean squared distance between the unit codes of a row's two views."""
    return float((unit_rows(z1) - unit_rows(z2)).square().sum(1).mean())


def uniformity(z: Tensor) -> float:
    """``log mean exp(-2 ||u - v||^2)`` over pairs of unit codes."""
    return float(torch.pdist(unit_rows(z)).square().mul(-2).exp().mean().log())
