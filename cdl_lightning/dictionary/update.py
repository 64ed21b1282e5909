"""The update of all atoms at once, on whatever device holds them.

With the codes Z fixed and R the residual, the best change C of the atoms solves

    (Z'Z + diag(inertia)) C = Z'R

Two steps of conjugate gradients, preconditioned by the diagonal, come close enough: the codes
change next anyway. The first step alone is parallel AK-SVD (Irofti and Dumitrescu, 2014) with a
line search. Every product is a sum over rows, so ranks add theirs, and get the same atoms.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from cdl_lightning.base.codes import Codes, SumByAtom, summing_by_atom
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder, Lasso, code_with

_STEPS = 2
# No row counts for more than this many usual ones.
_WILD_ENERGY = 50
# The usual energy is a mean, of energies that are clipped at this many times their geometric mean.
_CLIPPED_ENERGY = 1000


def taming_weights(x: Tensor, ranks: Ranks = ALONE) -> Tensor:
    """1 for every row but a wild one. It takes only sums, so any division among ranks will do."""
    energies = torch.linalg.vector_norm(x, dim=1).square()
    is_counted = energies > 0
    logs = torch.where(is_counted, energies, 1).log()
    total, count = ranks.sum(torch.stack([logs.sum(), is_counted.sum()]))
    clipped = energies.clamp_max(_CLIPPED_ENERGY * (total / count).exp())
    ceiling = _WILD_ENERGY * ranks.sum(clipped.sum()) / count
    return torch.where(energies > ceiling, ceiling / energies, 1)


@dataclass(frozen=True)
class CodedRows:
    """This rank's part of some rows, with their codes and residuals, which are zero if hidden."""

    x: Tensor
    mask: Tensor | None
    codes: Codes
    residual: Tensor
    ranks: Ranks = ALONE

    @classmethod
    def of(
        cls, x: Tensor, mask: Tensor | None, atoms: Tensor, coder: Coder, ranks: Ranks = ALONE
    ) -> Self:
        codes = code_with(coder, x, atoms, mask)
        return cls(x, mask, codes, codes.residual(x, mask, atoms), ranks)

    def __getitem__(self, positions: Tensor) -> Self:
        indices = self.codes.indices[positions]
        codes = Codes(indices, self.codes.values[positions], self.codes.n_atoms)
        mask = None if self.mask is None else self.mask[positions]
        return type(self)(self.x[positions], mask, codes, self.residual[positions], self.ranks)

    def weighted(self, weights: Tensor) -> Self:
        """The same rows, with each one's squared error multiplied by its weight."""
        roots = weights.sqrt()[:, None]
        codes = Codes(self.codes.indices, self.codes.values * roots, self.codes.n_atoms)
        return type(self)(self.x * roots, self.mask, codes, self.residual * roots, self.ranks)

    def tamed(self) -> Self:
        """The same rows, but a wild one is weighted down, so that the others still count."""
        weights = taming_weights(self.x, self.ranks)
        return self.weighted(weights) if self.ranks.sum((weights < 1).sum()) else self

    def losses(self, coder: Coder) -> Tensor:
        """Each row's ``||x - z D||^2 / 2``, plus ``alpha ||z||_1`` if the coder is a Lasso."""
        if isinstance(coder, Lasso):
            return self.errors / 2 + coder.alpha * self.codes.values.abs().sum(1)
        return self.errors / 2

    def sum_by_atom(self, weights: Tensor, rows: Tensor) -> Tensor:
        """``W' rows`` over all ranks, where W holds these weights in the codes' slots."""
        return self.ranks.sum(self._sum_by_atom(weights, rows))

    def total_by_atom(self, weights: Tensor) -> Tensor:
        """For each atom, the sum of the weights in its slots."""
        return self.sum_by_atom(weights, weights.new_ones(len(weights), 1))[:, 0]

    @property
    def n_values(self) -> int:
        """The non-zeros in the codes of all ranks."""
        return self.ranks.count(int(self.codes.values.count_nonzero()))

    @cached_property
    def energies(self) -> Tensor:
        """Each atom's sum of squared values."""
        return self.total_by_atom(self.codes.values.square())

    @cached_property
    def errors(self) -> Tensor:
        """Each row's squared residual."""
        return torch.linalg.vector_norm(self.residual, dim=1).square()

    @cached_property
    def _sum_by_atom(self) -> SumByAtom:
        return summing_by_atom(self.codes.indices, self.codes.n_atoms)


def update_atoms(
    atoms: Tensor,
    rows: CodedRows,
    inertia: Tensor,
    push: Tensor | None = None,
    positive: bool = False,
) -> Tensor:
    """Unit atoms that fit the rows better, with the codes that they have.

    Args:
        inertia: The energy with which earlier batches hold each atom in place.
        push: A penalty's gradient, taken from each atom in use before it is normalised.
        positive: Allow no negative entry.
    """
    values = rows.codes.values
    descent = rows.sum_by_atom(values, rows.residual)
    # A Lasso's residual pulls each atom outward. The multiplier of its unit length cancels that.
    multiplier = torch.linalg.vecdot(descent, atoms).clamp_min_(0)[:, None]
    descent.addcmul_(multiplier, atoms, value=-1)
    damping = inertia[:, None] + multiplier
    if rows.ranks.count(rows.mask is not None):  # All ranks must add sums of one shape.
        visible = torch.ones_like(rows.x) if rows.mask is None else rows.mask.to(values)
        diagonal = rows.sum_by_atom(values.square(), visible) + damping
    else:
        diagonal = rows.energies[:, None] + damping
    preconditioner = _ratio(torch.ones_like(diagonal), diagonal)
    if positive:  # An entry that presses against zero stays there.
        preconditioner = preconditioner * ((atoms > 0) | (descent > 0))
    moved = _conjugate_gradients(rows, descent, damping, preconditioner).add_(atoms)
    if push is not None:
        moved -= push * (rows.energies[:, None] > 0)
    if positive:
        moved = torch.where(moved.amax(1, keepdim=True) > 0, moved.clamp_min(0), atoms)
    return unit_rows(moved)


def _conjugate_gradients(
    rows: CodedRows, descent: Tensor, damping: Tensor, preconditioner: Tensor
) -> Tensor:
    """Nearly solves ``(Z'Z + diag(damping)) C = descent``; with a mask, for each column."""
    direction = descent * preconditioner
    slope = _inner(descent, direction)
    change = torch.zeros_like(descent)
    for step in range(_STEPS):
        effect = rows.codes.decode(direction)
        if rows.mask is not None:
            effect.mul_(rows.mask)
        resistance = damping * direction
        curvature = rows.ranks.sum(_inner(effect, effect)) + _inner(direction, resistance)
        length = _ratio(slope, curvature)
        change.addcmul_(length, direction)
        if step + 1 < _STEPS:
            resistance += rows.sum_by_atom(rows.codes.values, effect)
            descent = resistance.mul_(-length).add_(descent)
            steepest = descent * preconditioner
            new_slope = _inner(descent, steepest)
            direction = steepest.addcmul_(_ratio(new_slope, slope), direction)
            slope = new_slope
    return change


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.flatten(), b.flatten())


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """Zero where ``b`` is, as for an atom that no row uses."""
    return torch.where(b > torch.finfo(b.dtype).tiny, a / b, 0)
