"""torchmetrics classes for dictionaries and their codes, each with a function for one batch.

No result depends on how the rows are divided among batches or processes. Keyword arguments of the
classes are those of ``torchmetrics.Metric``.
"""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import in_double, refuse_complex, squared_magnitudes
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.dictionary.coherence import coherence as coherence
from cdl_lightning.dictionary.coherence import guaranteed_sparsity as guaranteed_sparsity
from cdl_lightning.dictionary.coherence import overlaps as overlaps
from cdl_lightning.dictionary.coherence import welch_bound as welch_bound


class _Ratio(Metric):
    """A quotient of two sums."""

    higher_is_better = False
    full_state_update = False
    numerator: Tensor
    denominator: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("numerator", "denominator"):
            self.add_state(name, torch.tensor(0.0, dtype=torch.float64), dist_reduce_fx="sum")

    def compute(self) -> Tensor:
        return self.numerator / self.denominator.clamp_min(1e-300)


class ReconstructionError(_Ratio):
    """``||X - estimate|| / ||X||`` over the observed entries of all rows."""

    def update(self, estimate: Tensor, x: Tensor, mask: Tensor | None = None) -> None:
        residual = x - estimate
        if mask is not None:
            residual = residual[mask]
            x = x[mask]
        self.numerator += squared_magnitudes(in_double(residual)).sum()
        self.denominator += squared_magnitudes(in_double(x)).sum()

    def compute(self) -> Tensor:
        return super().compute().sqrt()


class Alignment(_Ratio):
    """The mean of ``||u - u'||^2``, where u and u' are the unit codes of a row's two views."""

    def update(self, z1: Tensor, z2: Tensor) -> None:
        self.numerator += squared_magnitudes(in_double(unit_rows(z1) - unit_rows(z2))).sum()
        self.denominator += len(z1)


class MutualCoherence(_Ratio):
    """The largest absolute cosine between different atoms, of the last dictionary given."""

    def update(self, atoms: Tensor) -> None:
        self.numerator.fill_(overlaps(atoms).largest)
        self.denominator.fill_(1)


class MeanCoherence(_Ratio):
    """The mean absolute cosine between different atoms, of the last dictionary given."""

    def update(self, atoms: Tensor) -> None:
        self.numerator.fill_(overlaps(atoms).mean)
        self.denominator.fill_(1)


class UnusedAtoms(Metric):
    """The share of ``n_atoms`` atoms that no row has used. It takes dense or compact codes."""

    higher_is_better = False
    full_state_update = False
    usage: Tensor

    def __init__(self, n_atoms: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("usage", torch.zeros(n_atoms, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, codes: Codes | Tensor) -> None:
        if isinstance(codes, Codes):
            self.usage += codes.usage()
        else:
            self.usage += (codes != 0).sum(0)

    def compute(self) -> Tensor:
        return (self.usage == 0).double().mean()


class Uniformity(Metric):
    """``log mean exp(-2 ||u - v||^2)`` over all pairs of unit codes.

    It keeps every dense code that it is given, and its time grows with their number squared.
    """

    higher_is_better = False
    full_state_update = False
    unit_codes: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("unit_codes", [], dist_reduce_fx="cat")

    def update(self, z: Tensor) -> None:
        refuse_complex("Uniformity", z)
        self.unit_codes.append(unit_rows(z.detach()))

    def compute(self) -> Tensor:
        distances = torch.pdist(dim_zero_cat(self.unit_codes))
        return torch.exp(-2 * distances.square()).mean().log()


def reconstruction_error(estimate: Tensor, x: Tensor, mask: Tensor | None = None) -> float:
    """``ReconstructionError`` of one batch."""
    return _of_one_batch(ReconstructionError(sync_on_compute=False), estimate, x, mask)


def unused_atoms(z: Tensor) -> float:
    """``UnusedAtoms`` of one batch of dense codes."""
    return _of_one_batch(UnusedAtoms(z.shape[1], sync_on_compute=False), z)


def alignment(z1: Tensor, z2: Tensor) -> float:
    """``Alignment`` of the dense codes of two views of one batch."""
    return _of_one_batch(Alignment(sync_on_compute=False), z1, z2)


def uniformity(z: Tensor) -> float:
    """``Uniformity`` of one batch of dense codes."""
    return _of_one_batch(Uniformity(sync_on_compute=False), z)


def _of_one_batch(metric: Metric, first: Tensor, *others: Tensor | None) -> float:
    metric.to(first.device).update(first, *others)
    return float(metric.compute())
