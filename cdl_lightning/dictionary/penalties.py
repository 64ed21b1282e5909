"""Penalties that keep the classes' atoms apart during refinement.

The three formulas are those of Ilie-Ablachim and Dumitrescu's incoherent dictionary learning.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from cdl_lightning.base import checks


@dataclass
class Penalty(ABC):
    """Turns an update into ``d = normalise(x F / |x|^2 - gamma * g(d) / largest |g|)``.

    Both terms are free of the data's scale: ``gamma`` is the longest step that an atom takes.
    """

    gamma: float = 0.05

    def __post_init__(self) -> None:
        checks.within("gamma", self.gamma)

    @abstractmethod
    def gradient(self, own: Tensor, others: Tensor, generator: Generator) -> Tensor:
        """g(d) for each atom of a class. Without classes, ``others`` is ``own`` itself."""

    def push(self, own: Tensor, others: Tensor, generator: Generator) -> Tensor:
        g = self.gradient(own, others, generator)
        return g * (self.gamma / g.norm(dim=1).max().clamp_min(1e-12))


def _cosines(own: Tensor, others: Tensor) -> Tensor:
    cosines = own @ others.T
    return cosines.fill_diagonal_(0) if others is own else cosines


@dataclass
class IDL(Penalty):
    """Lowers the sum of squared cosines with other classes: ``g = 2 sum(v_k b_k)``."""

    def gradient(self, own: Tensor, others: Tensor, generator: Generator) -> Tensor:
        return 2 * _cosines(own, others) @ others


@dataclass
class IDB(Penalty):
    """A barrier: it pushes hardest on cosines above ``1 - margin / 2``."""

    margin: float = 1.3
    barrier: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.within("margin", self.margin, below=2)

    def gradient(self, own: Tensor, others: Tensor, generator: Generator) -> Tensor:
        v, bound = _cosines(own, others), 1 - self.margin / 2
        close = v.abs() > bound
        weighted = ((v.abs() / bound).clamp_min(1) * v) @ others
        return weighted + self.barrier * ((v.sign() * close) @ others - close.sum(1, True) * own)


@dataclass
class ITDB(Penalty):
    """A triplet hinge: an atom should be closer to its own class than to a ``share`` of others."""

    margin: float = 1.3
    share: float = 0.1

    def gradient(self, own: Tensor, others: Tensor, generator: Generator) -> Tensor:
        if others is own:
            raise ValueError("ITDB compares classes: put AtomAssignment before the refinement")
        n_drawn = max(1, round(self.share * len(others)))
        others = others[torch.randperm(len(others), generator=generator)[:n_drawn]]
        u, v = own @ own.T, own @ others.T
        near, far = u.abs().fill_diagonal_(torch.inf), v.abs() + self.margin / 2
        # Sorting counts the active pairs (near < far) without forming all of them.
        per_other = torch.searchsorted(near.sort().values, far)
        per_own = len(others) - torch.searchsorted(far.sort().values, near, right=True)
        return (per_other * v.sign()) @ others - (per_own * u.sign()) @ own
