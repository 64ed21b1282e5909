"""Penalties that keep the classes' atoms apart during refinement.

The three formulas are those of Ilie-Ablachim and Dumitrescu's incoherent dictionary learning. In
them, d is an atom of the class that is being refined, and b runs over the other classes' atoms.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from cdl_lightning.base import checks


@dataclass
class Penalty(ABC):
    """Moves each refitted atom d against the penalty's gradient g(d), before it is normalised.

    The step is ``gamma * g(d) / max ||g||``, with the maximum over the atoms of the class. It is
    therefore free of the data's scale, as the refitted atom is.

    A penalty of your own subclasses this, and defines ``gradient``.

    >>> import torch
    >>> from cdl_lightning.dictionary.penalties import Penalty
    >>> class AwayFromMean(Penalty):
    ...     def gradient(self, atoms, others, generator):
    ...         return others.mean(0).expand_as(atoms)
    >>> AwayFromMean(gamma=0.1).push(torch.eye(2)[:1], torch.eye(2)[1:], torch.Generator())
    tensor([[0.0000, 0.1000]])

    Args:
        gamma: The longest step that an atom takes.
    """

    gamma: float = 0.05

    def __post_init__(self) -> None:
        checks.within("gamma", self.gamma)

    @abstractmethod
    def gradient(self, atoms: Tensor, others: Tensor, generator: Generator) -> Tensor:
        """g(d) for each of one class's atoms, in their shape.

        Args:
            atoms: The unit atoms of that class.
            others: Those of all other classes. Without classes, it is the very tensor ``atoms``.
            generator: The source of any random choice.
        """

    def push(self, atoms: Tensor, others: Tensor, generator: Generator) -> Tensor:
        """The step to subtract from each atom.

        Args:
            atoms, others, generator: As for ``gradient``.
        """
        gradient = self.gradient(atoms, others, generator)
        longest = gradient.norm(dim=1).max().clamp_min(1e-12)
        return gradient * (self.gamma / longest)


def _cosines(atoms: Tensor, others: Tensor) -> Tensor:
    """The cosine of each atom with each of the ``others``, and 0 for an atom with itself."""
    cosines = atoms @ others.T
    if others is atoms:
        cosines.fill_diagonal_(0)
    return cosines


@dataclass
class IDL(Penalty):
    """Lowers the sum of squared cosines with other classes: ``g(d) = 2 sum((d . b) b)``.

    Here d is an atom of the class that is being refined, and b runs over the other classes' atoms.
    It is a ``penalty`` for ``KSVDRefinement``, ``Recipe`` or ``DictionaryClassifier``.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> atoms, others = torch.tensor([[1.0, 0.0]]), torch.tensor([[0.6, 0.8]])
    >>> cdl.IDL(gamma=0.1).push(atoms, others, torch.Generator())
    tensor([[0.0600, 0.0800]])

    Args:
        gamma: The longest step that an atom takes.
    """

    def gradient(self, atoms: Tensor, others: Tensor, generator: Generator) -> Tensor:
        return 2 * _cosines(atoms, others) @ others


@dataclass
class IDB(Penalty):
    """A barrier, which pushes hardest on cosines above the bound ``m = 1 - margin / 2``.

    Let d be an atom of the class that is being refined, b run over the other classes' atoms, and
    ``v = d . b``. With the second sum only over the b for which ``|v| > m``::

        g(d) = sum(max(|v| / m, 1) v b) + barrier * sum(sign(v) b - d)

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> atoms, others = torch.tensor([[1.0, 0.0]]), torch.tensor([[0.6, 0.8]])
    >>> cdl.IDB(margin=1.0).gradient(atoms, others, torch.Generator())
    tensor([[0.0320, 1.3760]])

    Args:
        gamma: The longest step that an atom takes.
        margin: The squared distance that atoms of different classes should keep, below 2.
        barrier: The weight of the push away from the atoms that are closer than that.
    """

    margin: float = 1.3
    barrier: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.within("margin", self.margin, below=2)

    def gradient(self, atoms: Tensor, others: Tensor, generator: Generator) -> Tensor:
        cosines = _cosines(atoms, others)
        bound = 1 - self.margin / 2
        weights = (cosines.abs() / bound).clamp_min(1)
        coherence_term = (weights * cosines) @ others

        is_too_close = cosines.abs() > bound
        n_too_close = is_too_close.sum(1, keepdim=True)
        barrier_term = (cosines.sign() * is_too_close) @ others - n_too_close * atoms
        return coherence_term + self.barrier * barrier_term


@dataclass
class ITDB(Penalty):
    """A triplet hinge: an atom should be closer to those of its own class than to the others.

    Let d and p be two atoms of one class, and b an atom of another. Their triplet is active if
    ``|d . p| < |d . b| + margin / 2``. Over the active triplets::

        g(d) = sum(sign(d . b) b - sign(d . p) p)

    It needs classes, so ``AtomAssignment`` must come before the refinement.

    >>> import cdl_lightning as cdl
    >>> refinement = cdl.KSVDRefinement(penalty=cdl.ITDB(gamma=0.02))
    >>> stages = [cdl.AtomAssignment(), refinement]

    Args:
        gamma: The longest step that an atom takes.
        margin: By how much the squared distance from b should exceed that from p.
        share: The share of the other classes' atoms that is drawn for each step.
    """

    margin: float = 1.3
    share: float = 0.1

    def gradient(self, atoms: Tensor, others: Tensor, generator: Generator) -> Tensor:
        if others is atoms:
            raise ValueError("ITDB compares classes: put AtomAssignment before the refinement")
        n_negatives = max(1, round(self.share * len(others)))
        negatives = others[torch.randperm(len(others), generator=generator)[:n_negatives]]
        positive_cosines = atoms @ atoms.T
        negative_cosines = atoms @ negatives.T

        # A triplet is active if its positive's similarity is below its negative's threshold.
        similarities = positive_cosines.abs().fill_diagonal_(torch.inf)
        thresholds = negative_cosines.abs() + self.margin / 2
        # Sorting counts the active triplets without forming all of them.
        active_by_negative = torch.searchsorted(similarities.sort().values, thresholds)
        inactive_by_positive = torch.searchsorted(
            thresholds.sort().values, similarities, right=True
        )
        active_by_positive = len(negatives) - inactive_by_positive

        repulsion = (active_by_negative * negative_cosines.sign()) @ negatives
        attraction = (active_by_positive * positive_cosines.sign()) @ atoms
        return repulsion - attraction
