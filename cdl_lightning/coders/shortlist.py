"""A greedy coder for wide dictionaries."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import untraced
from cdl_lightning.coders.base import Coder, require_sparsity_fits
from cdl_lightning.coders.gradient import with_gradient
from cdl_lightning.coders.omp import OMP
from cdl_lightning.kernels import shortlist_torch
from cdl_lightning.kernels.shortlist_torch import Schedule

if TYPE_CHECKING:  # Importing numba takes a while.
    from cdl_lightning.kernels.pursuit import Slots


@dataclass
class ShortlistOMP(Coder):
    """Minimises ``||x - z D||`` about as well as OMP, but looks at all atoms only a few times.

    Choose it for thousands of atoms. Each round pools the support so far with the atoms that best
    match its residual, and chooses a larger support within that pool by orthogonal least squares.
    Complex rows get the codes of exact OMP, at its speed.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> cdl.ShortlistOMP(2)(torch.tensor([[0.5, -2.0, 0.1]]), torch.eye(3)).to_dense()
    tensor([[ 0.5000, -2.0000,  0.0000]])

    Args:
        sparsity: The most atoms that a row may use.
        rounds: How often the residual is correlated with all atoms. Fewer rounds are faster, and
            leave a larger error.
        non_negative: Keep every value above zero.
    """

    sparsity: int
    rounds: int = 4
    non_negative: bool = False

    def __post_init__(self) -> None:
        self.sparsity = checks.whole("sparsity", self.sparsity)
        self.rounds = checks.whole("rounds", self.rounds)
        self.non_negative = bool(checks.one_of("non_negative", self.non_negative, False, True))

    def check(self, n_features: int, n_atoms: int) -> None:
        require_sparsity_fits(self.sparsity, n_features, n_atoms)

    @untraced
    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        if signals.is_complex():
            return OMP(self.sparsity, non_negative=self.non_negative)(signals, atoms, mask)
        x = signals.detach().contiguous()
        dictionary = atoms.detach().contiguous()
        if x.is_cpu:
            slots = self._on_cpu(x, dictionary, mask)
            indices = torch.from_numpy(slots.indices)
            values = torch.from_numpy(slots.values)
        else:
            indices, values = shortlist_torch.pursue(x, dictionary, mask, self.schedule(atoms))
        return with_gradient(Codes(indices, values, len(atoms)), signals, atoms, mask)

    def encode_unchecked(self, x: Tensor, weight: Tensor) -> Codes | None:
        from cdl_lightning.kernels.omp_cpu import finite_codes

        return finite_codes(self._on_cpu(x, weight, None), len(weight))

    def _on_cpu(self, x: Tensor, atoms: Tensor, mask: Tensor | None) -> "Slots":
        """The compiled kernel's codes on the unit rows of ``atoms``, as NumPy arrays."""
        from cdl_lightning.kernels import shortlist_cpu

        return shortlist_cpu.pursue(x, atoms, mask, self.schedule(atoms))

    def schedule(self, atoms: Tensor) -> Schedule:
        """The size of the support after each round, and of the shortlist, for these atoms.

        :meta private:
        """
        return Schedule.of(self.sparsity, self.rounds, atoms, signed=not self.non_negative)
