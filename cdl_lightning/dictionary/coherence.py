"""How alike a dictionary's atoms are, and what that guarantees."""

import math
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.complex_numbers import in_double, magnitudes_
from cdl_lightning.base.tensors import as_real_or_complex, chunk_rows, require_finite, unit_rows


class Overlaps(NamedTuple):
    """Two statistics of the absolute cosines between different atoms, as a named tuple."""

    largest: float
    """The mutual coherence."""
    mean: float
    """The mean coherence."""


def overlaps(atoms: Tensor | ArrayLike) -> Overlaps:
    """The mutual and the mean coherence of the rows ``atoms``, without a whole Gram matrix.

    >>> import cdl_lightning as cdl
    >>> largest, mean = cdl.metrics.overlaps([[1.0, 0.0], [0.0, 1.0], [0.6, 0.8]])
    >>> round(largest, 3), round(mean, 3)
    (0.8, 0.467)
    """
    atoms = as_real_or_complex(atoms).detach()
    if atoms.ndim != 2:
        raise ValueError(f"atoms must have shape (n_atoms, n_features), got {tuple(atoms.shape)}")
    require_finite(atoms, what="atom")
    if atoms.dtype != torch.float32:
        atoms = in_double(atoms)
    atoms = unit_rows(atoms)

    largest = 0.0
    total = 0.0
    step = chunk_rows(len(atoms), least=64)
    for start in range(0, len(atoms), step):
        above_diagonal = magnitudes_(atoms[start : start + step] @ atoms[start:].mH).triu_(1)
        largest = max(largest, float(above_diagonal.max()))
        total += float(above_diagonal.sum())
    n_pairs = math.comb(len(atoms), 2)
    return Overlaps(largest=min(largest, 1.0), mean=total / max(1, n_pairs))


def coherence(atoms: Tensor | ArrayLike) -> float:
    """Mutual coherence: the largest absolute cosine between two different rows of ``atoms``.

    >>> import cdl_lightning as cdl
    >>> round(cdl.coherence([[1.0, 0.0], [1.0, 1.0]]), 4)
    0.7071

    Args:
        atoms: (n_atoms, n_features), real or complex, and of any length.
    """
    return overlaps(atoms).largest


def welch_bound(n_atoms: int, n_features: int) -> float:
    """The lowest coherence that n atoms of m features can have.

    It is ``sqrt((n - m) / (m (n - 1)))``, or 0 if ``n <= m``.

    >>> import cdl_lightning as cdl
    >>> cdl.welch_bound(n_atoms=3, n_features=2)
    0.5

    Args:
        n_atoms: The number of atoms, n.
        n_features: The number of entries in an atom, m.
    """
    n = checks.whole("n_atoms", n_atoms)
    m = checks.whole("n_features", n_features)
    if n <= m:  # They can be orthogonal.
        return 0.0
    return math.sqrt((n - m) / (m * (n - 1)))


def guaranteed_sparsity(atoms: Tensor | ArrayLike) -> int:
    """The largest s below ``(1 + 1 / coherence(atoms)) / 2``.

    OMP and basis pursuit recover every code with at most s non-zeros from its exact signal.

    >>> import cdl_lightning as cdl
    >>> cdl.guaranteed_sparsity(cdl.bases.union(cdl.bases.identity(64), cdl.bases.dct(64)))
    3

    Args:
        atoms: (n_atoms, n_features). The result is at most the smaller of those two numbers.
    """
    bound = (1 + 1 / max(coherence(atoms), 1e-12)) / 2
    # The margin keeps rounding from turning a bound of exactly 2 into a promise for 2 atoms.
    below_bound = math.ceil(bound * (1 - 1e-6)) - 1
    return min(below_bound, *as_real_or_complex(atoms).shape)
