"""Matching pursuit."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes, in_chunks
from cdl_lightning.coders.base import Coder
from cdl_lightning.kernels.omp_torch import inverse_visible_norms, rounding_noise


@dataclass
class MatchingPursuit(Coder):
    """Takes the best-matching atom out of the residual, ``n_iter`` times; atoms may repeat.

    Earlier coefficients are not refitted, so for the same atoms the error is above OMP's.
    Choose it for its simple, well-conditioned gradients.
    """

    n_iter: int = 10

    def __post_init__(self) -> None:
        self.n_iter = checks.whole("n_iter", self.n_iter)

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        return in_chunks(lambda x, seen: self._code(x, atoms, seen), signals, mask, len(atoms))

    def _code(self, residual: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes:
        weights = None if mask is None else inverse_visible_norms(atoms.detach(), mask)
        floor = rounding_noise(atoms) * residual.detach().abs().amax(1)
        chosen, values = [], []
        for _ in range(self.n_iter):
            with torch.no_grad():
                scores = (residual @ atoms.T).abs_()
                score, best = (scores if weights is None else scores.mul_(weights)).max(1)
            atom = F.embedding(best, atoms) if mask is None else F.embedding(best, atoms) * mask
            square = torch.where(score > floor, atom.square().sum(1), torch.inf)
            value = (residual * atom).sum(1) / square
            residual = residual - value[:, None] * atom
            chosen.append(best)
            values.append(value)
        # Going through dense codes gives an atom that was chosen twice a single slot.
        repeating = Codes(torch.stack(chosen, 1), torch.stack(values, 1), len(atoms))
        return Codes.from_dense(repeating.to_dense())
