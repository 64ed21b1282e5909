"""Joint sparse coding, in which the signals of a group use the same atoms."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import untraced
from cdl_lightning.coders.base import Coder, require_sparsity_fits
from cdl_lightning.coders.gradient import with_gradient
from cdl_lightning.kernels import simultaneous_torch


@dataclass
class SimultaneousOMP(Coder):
    """Minimises ``||X - Z D||`` greedily for each group X of signals, on one support for all.

    Each step adds the atom that lowers the group's squared error most, and refits every value. The
    input is (groups, signals, features). In a matrix, each row is a group by itself.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> group = torch.tensor([[[1.0, 0.9, 0.0], [0.0, 0.9, 1.0]]])
    >>> cdl.SimultaneousOMP(1)(group, torch.eye(3)).indices
    tensor([[1],
            [1]])

    Args:
        sparsity: The most atoms that a group may use.
    """

    sparsity: int
    takes_groups = True

    def __post_init__(self) -> None:
        self.sparsity = checks.whole("sparsity", self.sparsity)

    def check(self, n_features: int, n_atoms: int) -> None:
        require_sparsity_fits(self.sparsity, n_features, n_atoms)

    @untraced
    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        n_signals = signals.shape[1] if signals.ndim == 3 else 1
        rows = signals.flatten(0, -2)
        row_mask = None if mask is None else mask.flatten(0, -2)
        sparsity = min(self.sparsity, *atoms.shape)

        x = rows.detach().contiguous()
        dictionary = atoms.detach().contiguous()
        if x.is_cpu and mask is None and not x.is_complex():
            from cdl_lightning.kernels import simultaneous_cpu

            codes = simultaneous_cpu.pursue(x, dictionary, n_signals, sparsity)
        else:
            codes = simultaneous_torch.pursue(x, dictionary, row_mask, n_signals, sparsity)

        is_used = None
        if mask is None:  # A signal has the whole support, also where its own value is zero.
            by_group = codes.values.view(len(signals), n_signals, sparsity)
            is_used = by_group.any(1).repeat_interleave(n_signals, 0)
        return with_gradient(codes, rows, atoms, row_mask, is_used=is_used)


def are_groups(coder: Coder | None, x: object) -> bool:
    """Whether a user's ``x`` is (groups, signals, features) for this coder."""
    return getattr(coder, "takes_groups", False) and np.ndim(x) == 3  # type: ignore[arg-type]


@dataclass
class InGroups(Coder):
    """Codes a matrix whose consecutive rows form groups, so that learning can treat them as rows.

    Args:
        coder: One that ``takes_groups``.
        n_signals: The rows in a group. The last group may have fewer.
    """

    coder: Coder
    n_signals: int

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        def grouped(rows: Tensor) -> Tensor:
            padding = rows.new_zeros(-len(rows) % self.n_signals, rows.shape[1])
            return torch.cat([rows, padding]).unflatten(0, (-1, self.n_signals))

        codes = self.coder(grouped(signals), atoms, None if mask is None else grouped(mask))
        assert isinstance(codes, Codes)
        return Codes(codes.indices[: len(signals)], codes.values[: len(signals)], len(atoms))
