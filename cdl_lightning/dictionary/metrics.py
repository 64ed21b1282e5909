"""torchmetrics classes for dictionaries and their codes, and functions for one batch.

No result depends on how the rows are divided among batches or processes.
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
        """The value over all that ``update`` has been given."""
        return self.numerator / self.denominator.clamp_min(1e-300)


class ReconstructionError(_Ratio):
    """``||X - estimate|| / ||X||`` over the observed entries of all rows.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> error = cdl.metrics.ReconstructionError()
    >>> error.update(torch.tensor([[3.0, 0.0]]), torch.tensor([[3.0, 4.0]]))
    >>> round(float(error.compute()), 3)
    0.8

    Args:
        kwargs: The settings of ``torchmetrics.Metric``.
    """

    def update(self, estimate: Tensor, x: Tensor, mask: Tensor | None = None) -> None:
        """Add a batch.

        Args:
            estimate: The rows as they were rebuilt.
            x: The true rows, in the same shape.
            mask: True where an entry of ``x`` is observed; None if all are.
        """
        residual = x - estimate
        if mask is not None:
            residual = residual[mask]
            x = x[mask]
        self.numerator += squared_magnitudes(in_double(residual)).sum()
        self.denominator += squared_magnitudes(in_double(x)).sum()

    def compute(self) -> Tensor:
        return super().compute().sqrt()


class Alignment(_Ratio):
    """The mean of ``||u - u'||^2``, where u and u' are the unit codes of a row's two views.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> alignment = cdl.metrics.Alignment()
    >>> alignment.update(torch.tensor([[2.0, 0.0]]), torch.tensor([[0.0, 1.0]]))
    >>> round(float(alignment.compute()), 3)
    2.0

    Args:
        kwargs: The settings of ``torchmetrics.Metric``.
    """

    def update(self, z1: Tensor, z2: Tensor) -> None:
        """Add the dense codes ``z1`` and ``z2`` of a batch's two views, each (rows, n_atoms)."""
        self.numerator += squared_magnitudes(in_double(unit_rows(z1) - unit_rows(z2))).sum()
        self.denominator += len(z1)


class MutualCoherence(_Ratio):
    """The largest absolute cosine between different atoms, of the last dictionary given.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> coherence = cdl.metrics.MutualCoherence()
    >>> coherence.update(torch.tensor([[1.0, 0.0], [0.0, 1.0], [0.6, 0.8]]))
    >>> round(float(coherence.compute()), 3)
    0.8

    Args:
        kwargs: The settings of ``torchmetrics.Metric``.
    """

    def update(self, atoms: Tensor) -> None:
        """Measure ``atoms`` of (n_atoms, n_features), in place of any earlier ones."""
        self.numerator.fill_(overlaps(atoms).largest)
        self.denominator.fill_(1)


class MeanCoherence(_Ratio):
    """The mean absolute cosine between different atoms, of the last dictionary given.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> coherence = cdl.metrics.MeanCoherence()
    >>> coherence.update(torch.tensor([[1.0, 0.0], [0.0, 1.0], [0.6, 0.8]]))
    >>> round(float(coherence.compute()), 3)
    0.467

    Args:
        kwargs: The settings of ``torchmetrics.Metric``.
    """

    def update(self, atoms: Tensor) -> None:
        """Measure ``atoms`` of (n_atoms, n_features), in place of any earlier ones."""
        self.numerator.fill_(overlaps(atoms).mean)
        self.denominator.fill_(1)


class UnusedAtoms(Metric):
    """The share of the atoms that no row has used.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> unused = cdl.metrics.UnusedAtoms(n_atoms=4)
    >>> unused.update(torch.tensor([[1.0, 0.0, 0.0, 0.0], [0.0, 2.0, -1.0, 0.0]]))
    >>> float(unused.compute())
    0.25

    Args:
        n_atoms: The number of atoms in the dictionary.
        kwargs: The settings of ``torchmetrics.Metric``.
    """

    higher_is_better = False
    full_state_update = False
    usage: Tensor

    def __init__(self, n_atoms: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("usage", torch.zeros(n_atoms, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, codes: Codes | Tensor) -> None:
        """Add a batch's ``codes``, which are compact, or dense of (rows, n_atoms)."""
        if isinstance(codes, Codes):
            self.usage += codes.usage()
        else:
            self.usage += (codes != 0).sum(0)

    def compute(self) -> Tensor:
        """The value over all that ``update`` has been given."""
        return (self.usage == 0).double().mean()


class Uniformity(Metric):
    """``log mean exp(-2 ||u - v||^2)`` over all pairs of unit codes.

    It keeps every dense code that it is given, and its time grows with their number squared.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> uniformity = cdl.metrics.Uniformity()
    >>> uniformity.update(torch.eye(3))
    >>> round(float(uniformity.compute()), 3)
    -4.0

    Args:
        kwargs: The settings of ``torchmetrics.Metric``.
    """

    higher_is_better = False
    full_state_update = False
    unit_codes: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("unit_codes", [], dist_reduce_fx="cat")

    def update(self, z: Tensor) -> None:
        """Add a batch's dense codes ``z``, (rows, n_atoms)."""
        refuse_complex("Uniformity", z)
        self.unit_codes.append(unit_rows(z.detach()))

    def compute(self) -> Tensor:
        """The value over all that ``update`` has been given."""
        distances = torch.pdist(dim_zero_cat(self.unit_codes))
        return torch.exp(-2 * distances.square()).mean().log()


def reconstruction_error(estimate: Tensor, x: Tensor, mask: Tensor | None = None) -> float:
    """``||x - estimate|| / ||x||`` over the observed entries of one batch.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> x = torch.tensor([[3.0, 4.0]])
    >>> round(cdl.metrics.reconstruction_error(torch.tensor([[3.0, 0.0]]), x), 3)
    0.8

    Args:
        estimate: The rows as they were rebuilt.
        x: The true rows, in the same shape.
        mask: True where an entry of ``x`` is observed; None if all are.
    """
    return _of_one_batch(ReconstructionError(sync_on_compute=False), estimate, x, mask)


def unused_atoms(z: Tensor) -> float:
    """The share of the atoms that no row of the dense codes ``z`` uses.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> cdl.metrics.unused_atoms(torch.eye(4)[:3])
    0.25
    """
    return _of_one_batch(UnusedAtoms(z.shape[1], sync_on_compute=False), z)


def alignment(z1: Tensor, z2: Tensor) -> float:
    """The mean of ``||u - u'||^2``, where u and u' are the unit codes of a row's two views.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> cdl.metrics.alignment(torch.eye(2), 2 * torch.eye(2))
    0.0

    Args:
        z1: The dense codes of one view of each row, (rows, n_atoms).
        z2: Those of the other views, in the same order.
    """
    return _of_one_batch(Alignment(sync_on_compute=False), z1, z2)


def uniformity(z: Tensor) -> float:
    """``log mean exp(-2 ||u - v||^2)`` over all pairs of the dense codes ``z``, at unit length.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> round(cdl.metrics.uniformity(torch.eye(3)), 3)
    -4.0
    """
    return _of_one_batch(Uniformity(sync_on_compute=False), z)


def _of_one_batch(metric: Metric, first: Tensor, *others: Tensor | None) -> float:
    metric.to(first.device).update(first, *others)
    return float(metric.compute())
