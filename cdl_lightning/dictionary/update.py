"""The update of all atoms at once, on whatever device holds them.

With the codes Z fixed and R the residual, the best change C of the atoms solves

    (Z'Z + diag(inertia)) C = Z'R

Two steps of conjugate gradients, preconditioned by the diagonal, come close enough: the codes
change next anyway. The first step alone is parallel AK-SVD (Irofti and Dumitrescu, 2014) with a
line search. Every product is a sum over rows, so ranks add theirs, and get the same atoms.

A row's energy is its squared norm. An atom's energy is the sum of its squared values in the codes.
For complex numbers, Z' is the conjugate transpose, and a square is that of the magnitude.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from cdl_lightning.base.codes import Codes, SumByAtom, summing_by_atom
from cdl_lightning.base.complex_numbers import as_real_rows, squared_magnitudes
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.tensors import mask_rows, unit_rows
from cdl_lightning.coders import Coder, code_with, penalties_of

# The first step alone is parallel approximate K-SVD with a line search.
_CONJUGATE_GRADIENT_STEPS = 2
# A row is wild if it has over this many times the usual energy.
_WILD_ENERGY_RATIO = 50
# The usual energy is a mean, of energies that are clipped at this many times their geometric mean.
_CLIPPED_ENERGY_RATIO = 1000


def taming_weights(x: Tensor, ranks: Ranks = ALONE) -> Tensor:
    """A weight for each row's squared error: 1, or less for a wild row, to cap its energy.

    Zero rows do not count towards the usual energy. That is found from sums alone, as a median
    could not be, so it is the same however the rows are divided among the ranks.
    """
    energies = torch.linalg.vector_norm(x, dim=1).square()
    is_non_zero = energies > 0
    log_energies = torch.where(is_non_zero, energies, 1).log()
    log_sum, n_non_zero = ranks.sum(torch.stack([log_energies.sum(), is_non_zero.sum()]))
    geometric_mean = (log_sum / n_non_zero).exp()

    clipped = energies.clamp_max(_CLIPPED_ENERGY_RATIO * geometric_mean)
    max_energy = _WILD_ENERGY_RATIO * ranks.sum(clipped.sum()) / n_non_zero
    return torch.where(energies > max_energy, max_energy / energies, 1)


@dataclass(frozen=True)
class CodedRows:
    """This rank's part of some rows, with their codes and residuals.

    Whatever is summed by atom, or counted, covers the parts of all ranks, so all must ask for it.

    Attributes:
        x: The rows, which are zero where hidden.
        mask: True where an entry is observed, or None if all are.
        codes: The rows' codes z.
        residual: ``x - z D``, which is zero where hidden.
        ranks: The processes among which the rows are divided.
    """

    x: Tensor
    mask: Tensor | None
    codes: Codes
    residual: Tensor
    ranks: Ranks = ALONE

    @classmethod
    def of(
        cls, x: Tensor, mask: Tensor | None, atoms: Tensor, coder: Coder, ranks: Ranks = ALONE
    ) -> Self:
        """Code the rows ``x`` on these unit atoms."""
        codes = code_with(coder, x, atoms, mask)
        return cls(x, mask, codes, codes.residual(x, mask, atoms), ranks)

    def __getitem__(self, positions: Tensor | slice) -> Self:
        """The rows at these positions, or where these booleans are True."""
        codes = self.codes
        return replace(
            self,
            x=self.x[positions],
            mask=mask_rows(self.mask, positions),
            codes=Codes(codes.indices[positions], codes.values[positions], codes.n_atoms),
            residual=self.residual[positions],
        )

    def weighted(self, weights: Tensor) -> Self:
        """The rows, scaled so that each one's squared error is multiplied by its weight."""
        scales = weights.sqrt()[:, None]
        return replace(
            self,
            x=self.x * scales,
            codes=replace(self.codes, values=self.codes.values * scales),
            residual=self.residual * scales,
        )

    def tamed(self) -> Self:
        """The rows with any wild one weighted down, so that the others still count."""
        weights = taming_weights(self.x, self.ranks)
        n_wild = self.ranks.sum((weights < 1).sum())
        if n_wild:
            return self.weighted(weights)
        return self

    @cached_property
    def errors(self) -> Tensor:
        """Each row's squared residual."""
        return torch.linalg.vector_norm(self.residual, dim=1).square()

    def losses(self, coder: Coder) -> Tensor:
        """Each row's ``||x - z D||^2 / 2``, plus the coder's penalty if it has one."""
        penalties = penalties_of(coder, self.codes)
        return self.errors / 2 if penalties is None else self.errors / 2 + penalties

    def error_and_energy(self) -> Tensor:
        """Two sums over only this rank's rows: of the squared residuals and the squared rows."""
        return torch.stack([self.errors.sum(), torch.linalg.vector_norm(self.x).square()])

    @property
    def n_values(self) -> int:
        """The number of non-zeros in the codes."""
        return self.ranks.count(int(self.codes.values.count_nonzero()))

    @cached_property
    def energies(self) -> Tensor:
        """Each atom's sum of squared values."""
        squares = squared_magnitudes(self.codes.values)
        return self.sum_by_atom(squares, squares.new_ones(len(squares), 1))[:, 0]

    def sum_by_atom(self, weights: Tensor, rows: Tensor) -> Tensor:
        """For each atom, the sum of the ``rows`` whose codes use it, each times its slot's weight.

        ``weights`` has the shape of the codes' values. With those values, this is ``Z' rows``.
        """
        return self.ranks.sum(self._local_sum_by_atom(weights, rows))

    @cached_property
    def _local_sum_by_atom(self) -> SumByAtom:
        return summing_by_atom(self.codes.indices, self.codes.n_atoms)


def update_atoms(
    atoms: Tensor,
    rows: CodedRows,
    inertia: Tensor,
    push: Tensor | None = None,
    positive: bool = False,
) -> Tensor:
    """Unit atoms that fit the rows better with their present codes, as the module describes.

    Args:
        atoms: The unit atoms that coded the rows.
        rows: The rows, with their codes Z and residual R.
        inertia: The energy with which earlier batches hold each atom in place.
        push: A penalty's gradient, taken from each atom in use before it is normalised.
        positive: Allow no negative entry.
    """
    descent = rows.sum_by_atom(rows.codes.values, rows.residual)  # Z'R
    # A Lasso's residual pulls each atom outward. The Lagrange multiplier of the atom's unit length
    # cancels that pull, and adds to the system's diagonal.
    multipliers = torch.linalg.vecdot(descent, atoms).real.clamp_min_(0)[:, None]
    descent.addcmul_(multipliers, atoms, value=-1)
    damping = inertia[:, None] + multipliers

    diagonal = _gram_diagonal(rows) + damping
    preconditioner = _ratio_or_zero(torch.ones_like(diagonal), diagonal)
    if positive:  # An entry that is zero, and would become negative, stays out of the system.
        preconditioner = preconditioner * ((atoms > 0) | (descent > 0))
    new_atoms = _conjugate_gradients(rows, descent, damping, preconditioner).add_(atoms)

    if push is not None:
        is_used = rows.energies[:, None] > 0
        new_atoms -= push * is_used
    if positive:  # An atom of which clipping would leave nothing stays as it was.
        has_positive_entry = new_atoms.amax(1, keepdim=True) > 0
        new_atoms = torch.where(has_positive_entry, new_atoms.clamp_min(0), atoms)
    return unit_rows(new_atoms)


def _gram_diagonal(rows: CodedRows) -> Tensor:
    """The diagonal of Z'Z, (n_atoms, 1); with a mask, one for each column's observed rows."""
    # If any rank has a mask, all go that way, since they must add up tensors of one shape.
    if not rows.ranks.count(rows.mask is not None):
        return rows.energies[:, None]
    squares = squared_magnitudes(rows.codes.values)
    is_observed = squares.new_ones(rows.x.shape) if rows.mask is None else rows.mask.to(squares)
    return rows.sum_by_atom(squares, is_observed)


def _conjugate_gradients(
    rows: CodedRows, right_side: Tensor, damping: Tensor, preconditioner: Tensor
) -> Tensor:
    """Nearly solve ``A C = right_side`` for C, where ``A = Z'Z + diag(damping)``.

    This is preconditioned conjugate gradients from C = 0, with the whole matrix C as one vector.
    With a mask, each column of C has its own A, over the rows in which that column is observed.
    """
    solution = torch.zeros_like(right_side)
    remainder = right_side  # right_side - A C
    direction = remainder * preconditioner
    remainder_square = _inner(remainder, direction)
    for step in range(1, _CONJUGATE_GRADIENT_STEPS + 1):
        # With P the direction, the curvature P' A P is |Z P|^2 + P' diag(damping) P.
        decoded = rows.codes.decode(direction)
        if rows.mask is not None:
            decoded.mul_(rows.mask)
        damped = damping * direction
        curvature = rows.ranks.sum(_inner(decoded, decoded)) + _inner(direction, damped)
        step_length = _ratio_or_zero(remainder_square, curvature)
        solution.addcmul_(step_length, direction)
        if step == _CONJUGATE_GRADIENT_STEPS:
            break

        a_times_direction = damped.add_(rows.sum_by_atom(rows.codes.values, decoded))
        remainder = a_times_direction.mul_(-step_length).add_(remainder)
        preconditioned = remainder * preconditioner
        previous_square = remainder_square
        remainder_square = _inner(remainder, preconditioned)
        momentum = _ratio_or_zero(remainder_square, previous_square)
        direction = preconditioned.addcmul_(momentum, direction)
    return solution


def _inner(a: Tensor, b: Tensor) -> Tensor:
    """The inner product of two matrices, taken as real vectors."""
    return torch.dot(as_real_rows(a).flatten(), as_real_rows(b).flatten())


def _ratio_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The ratio, or zero where the denominator vanishes, as it does for an unused atom."""
    is_positive = denominator > torch.finfo(denominator.dtype).tiny
    return torch.where(is_positive, numerator / denominator, 0)
