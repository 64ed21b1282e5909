"""Measures of dictionaries and codes: coherence, and torchmetrics classes.

No metric depends on how the rows are batched.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes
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


class _Ratio(Metric):
    higher_is_better = False
    full_state_update = False
    above: Tensor
    below: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("above", "below"):
            self.add_state(name, torch.tensor(0.0, dtype=torch.float64), dist_reduce_fx="sum")

    def compute(self) -> Tensor:
        return self.above / self.below.clamp_min(1e-300)


class ReconstructionError(_Ratio):
    """``||X - X'|| / ||X||`` over the visible entries of all rows."""

    def update(self, estimate: Tensor, x: Tensor, mask: Tensor | None = None) -> None:
        seen = torch.ones_like(x, dtype=torch.bool) if mask is None else mask
        self.above += torch.where(seen, x - estimate, 0).double().square().sum()
        self.below += torch.where(seen, x, 0).double().square().sum()

    def compute(self) -> Tensor:
        return super().compute().sqrt()


class Alignment(_Ratio):
    """The mean squared distance between the unit codes of a row's two views."""

    def update(self, z1: Tensor, z2: Tensor) -> None:
        self.above += (unit_rows(z1) - unit_rows(z2)).square().sum()
        self.below += len(z1)


class MutualCoherence(_Ratio):
    """The largest absolute cosine between different atoms, of the last dictionary given."""

    _statistic = 0

    def update(self, atoms: Tensor) -> None:
        self.above.fill_(overlaps(atoms)[self._statistic])
        self.below.fill_(1)


class MeanCoherence(MutualCoherence):
    """The mean absolute cosine between different atoms, of the last dictionary given."""

    _statistic = 1


class UnusedAtoms(Metric):
    """The share of atoms that no row has used."""

    higher_is_better = False
    full_state_update = False
    usage: Tensor

    def __init__(self, n_atoms: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("usage", torch.zeros(n_atoms, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, codes: Codes | Tensor) -> None:
        self.usage += codes.usage() if isinstance(codes, Codes) else (codes != 0).sum(0)

    def compute(self) -> Tensor:
        return (self.usage == 0).float().mean()


class Uniformity(Metric):
    """``log mean exp(-2 ||u - v||^2)`` over pairs of unit codes. It keeps every code."""

    higher_is_better = False
    full_state_update = False
    codes: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("codes", [], dist_reduce_fx="cat")

    def update(self, z: Tensor) -> None:
        self.codes.append(unit_rows(z.detach()))

    def compute(self) -> Tensor:
        z = dim_zero_cat(self.codes)
        kernel = torch.exp(-2 * torch.cdist(z, z).square()).fill_diagonal_(0)
        return (kernel.sum() / (len(z) * (len(z) - 1))).log()
