"""The cheapest coder: one matrix product, and no solver."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.coders.base import Coder
from cdl_lightning.coders.lasso import Lasso

# A lasso needs an alpha above 0, so it takes this one in place of a threshold of 0.
_LEAST_ALPHA = 1e-6


@dataclass
class Threshold(Coder):
    """Soft thresholding of the correlations c = x D': ``z = sign(c) * max(|c| - alpha, 0)``.

    That is the lasso's solution if the atoms are orthonormal. For other atoms the codes are quick
    features, but ``z D`` need not be near x. A hidden entry counts as zero. A complex
    correlation keeps its phase.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> cdl.Threshold(0.5)(torch.tensor([[0.25, -2.0, 1.0]]), torch.eye(3)) + 0
    tensor([[ 0.0000, -1.5000,  0.5000]])

    Args:
        alpha: In the units of the correlations.
        non_negative: Keep only the positive values.
    """

    alpha: float = 1.0
    non_negative: bool = False
    needs_unit_atoms = False

    def __post_init__(self) -> None:
        self.alpha = checks.within("alpha", self.alpha)
        self.non_negative = bool(checks.one_of("non_negative", self.non_negative, False, True))

    def for_atoms(self, atom_indices: Tensor, n_atoms: int) -> Coder:
        """The lasso of the same alpha, unless ``atom_indices`` has all ``n_atoms`` atoms.

        A class is judged by its residual. Its atoms are alike, so thresholding would fit badly.
        """
        if len(atom_indices) == n_atoms:
            return self
        return Lasso(self.alpha or _LEAST_ALPHA, self.non_negative)

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Tensor:
        correlations = signals @ atoms.mH
        if self.non_negative:
            refuse_complex("a non-negative Threshold", correlations)
            return correlations.sub_(self.alpha).relu_()
        if correlations.is_complex():
            return correlations.sgn() * (correlations.abs() - self.alpha).relu()
        return F.softshrink(correlations, self.alpha)
