"""The residuals that each group of atoms leaves, and the logits that follow from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.linear import solve_ridge
from cdl_lightning.base.tensors import consecutive_slices, mask_rows
from cdl_lightning.coders import OMP, Coder, code_with, coder_for_atoms, is_plain_omp
from cdl_lightning.dictionary.groups import atoms_by_group

if TYPE_CHECKING:
    from cdl_lightning.kernels.omp_groups import Groups, InEveryGroup

# The penalty on the squared length of the code in which all atoms compete.
_RIDGE = 0.1
# This is added to an error's ratio to the mean error, so that an exact fit has a finite logit.
_MIN_ERROR_RATIO = 1e-3
# A larger group is worth a call of the coder by itself.
_MOST_ATOMS_OF_SMALL_GROUP = 128


@dataclass(frozen=True, eq=False)
class GroupedAtoms:
    """Unit atoms in groups, each of which codes rows by itself.

    Small groups with plain OMP and no mask are all coded in one call of a kernel. Otherwise the
    coder is called for each group. The codes are the same, but the kernel finds an error by
    subtraction from the row's energy, so one that is lost in that energy's rounding is 0.
    """

    atoms: Tensor
    groups: Tensor
    """The number of each atom's group."""

    @cached_property
    def by_group(self) -> tuple[Tensor, ...]:
        """For each group, the indices of its atoms."""
        return atoms_by_group(self.groups)

    def residuals(self, x: Tensor, mask: Tensor | None, coder: Coder) -> Iterator[Tensor]:
        """For each group in turn, ``x - z D`` on its atoms, and zero where ``mask`` is False."""
        for indices in self.by_group:
            yield self._code(x, mask, coder, indices).residual(x, mask, self.atoms[indices])

    def separate_errors(self, x: Tensor, mask: Tensor | None, coder: Coder) -> Tensor:
        """Squared residuals, (rows, groups), with a sparse code of its own for each group."""
        if self._suits_kernel(coder, mask):
            return torch.from_numpy(self._in_every_group(x, coder).errors[:, :, -1])
        residuals = self.residuals(x, mask, coder)
        return torch.stack([residual.square().sum(1) for residual in residuals], 1)

    def errors_by_sparsity(
        self, x: Tensor, mask: Tensor | None, sparsities: Sequence[int]
    ) -> list[Tensor]:
        """``separate_errors`` at each sparsity. OMP's shorter codes are steps of the longest."""
        longest = OMP(max(sparsities))
        if not self._suits_kernel(longest, mask):
            return [self.separate_errors(x, mask, OMP(sparsity)) for sparsity in sparsities]
        errors = torch.from_numpy(self._in_every_group(x, longest).errors)
        return [errors[:, :, min(sparsity, errors.shape[2]) - 1] for sparsity in sparsities]

    def separate_codes(self, x: Tensor, mask: Tensor | None, coder: Coder) -> Tensor:
        """Each group's own dense code, in the columns of its atoms: (rows, atoms)."""
        if self._suits_kernel(coder, mask):
            sorted_codes = torch.from_numpy(self._in_every_group(x, coder).codes)
        else:
            codes = [self._code(x, mask, coder, indices).to_dense() for indices in self.by_group]
            sorted_codes = torch.cat(codes, 1)
        return sorted_codes.index_select(1, self._order.argsort().to(x.device))

    def own_codes(
        self, x: Tensor, mask: Tensor | None, coder: Coder, row_counts: Sequence[int]
    ) -> Codes:
        """The first ``row_counts[0]`` rows coded with the atoms of group 0, and so on."""
        if self._suits_kernel(coder, mask):
            from cdl_lightning.kernels.omp_groups import code_in_own_group

            group_of_row = np.repeat(np.arange(len(self.by_group)), row_counts)
            sparsity = self._sparsity(coder)
            slots = code_in_own_group(
                x.detach().contiguous(), group_of_row, self._kernel_groups, sparsity
            )
            indices = self._order.take(torch.from_numpy(slots.indices))
            return Codes(indices, torch.from_numpy(slots.values), len(self.atoms))

        parts = []
        for indices, rows in zip(self.by_group, consecutive_slices(row_counts), strict=True):
            codes = self._code(x[rows], mask_rows(mask, rows), coder, indices)
            parts.append(Codes(indices[codes.indices], codes.values, len(self.atoms)))
        return Codes.collect(parts, len(x))

    def joint_errors(self, x: Tensor) -> Tensor:
        """Squared residuals, (rows, groups), of each group's part of one ridge code over all atoms.

        This is collaborative representation. With a group's part z of that code and its atoms D,
        ``||x - z D||^2 = ||x||^2 + z . (z D D' - 2 x D')``, which is linear in x on either side.
        """
        z, factors = (x @ self._joint_maps).tensor_split(2, dim=1)
        errors = x.square().sum(1, keepdim=True).repeat(1, len(self.by_group))
        return errors.index_add_(1, self.groups, z * factors).clamp_min_(0)

    def _suits_kernel(self, coder: Coder, mask: Tensor | None) -> TypeGuard[OMP]:
        """Whether all groups can be coded in one call. A back end that was chosen is kept."""
        may_replace_coder = is_plain_omp(coder) and coder.backend == "auto"
        return may_replace_coder and mask is None and self._are_small_and_on_cpu

    @cached_property
    def _are_small_and_on_cpu(self) -> bool:
        is_real_on_cpu = self.atoms.is_cpu and not self.atoms.is_complex()
        return is_real_on_cpu and self._largest_size <= _MOST_ATOMS_OF_SMALL_GROUP

    @cached_property
    def _largest_size(self) -> int:
        return int(self.groups.bincount().max())

    @cached_property
    def _order(self) -> Tensor:
        """The indices of the atoms, sorted by group."""
        return torch.cat(self.by_group)

    @cached_property
    def _kernel_groups(self) -> "Groups":
        from cdl_lightning.kernels.omp_groups import Groups

        return Groups.of(self.atoms[self._order], sizes=self.groups.bincount().tolist())

    @cached_property
    def _joint_maps(self) -> Tensor:
        """Side by side, the maps from x to z and to ``z D D' - 2 x D'``, for each group's D."""
        to_codes = ridge_projector(self.atoms)
        to_factors = -2 * self.atoms.T
        for indices in self.by_group:
            atoms = self.atoms[indices]
            to_factors.index_add_(1, indices, to_codes[:, indices] @ (atoms @ atoms.T))
        return torch.cat([to_codes, to_factors], 1)

    def _code(self, x: Tensor, mask: Tensor | None, coder: Coder, indices: Tensor) -> Codes:
        group_coder = coder_for_atoms(coder, indices, len(self.atoms))
        return code_with(group_coder, x, self.atoms[indices], mask)

    def _in_every_group(self, x: Tensor, coder: OMP) -> "InEveryGroup":
        from cdl_lightning.kernels.omp_groups import code_in_every_group

        return code_in_every_group(
            x.detach().contiguous(), self._kernel_groups, self._sparsity(coder)
        )

    def _sparsity(self, coder: OMP) -> int:
        return min(coder.sparsity or 1, self._largest_size, self.atoms.shape[1])


def ridge_projector(atoms: Tensor) -> Tensor:
    """The matrix P for which ``z = x @ P`` minimises ``||x - z D||^2 + ridge ||z||^2``.

    P is both ``D' (D D' + ridge I)^-1`` and ``(D' D + ridge I)^-1 D'``. We take the smaller.
    """
    n_atoms, n_features = atoms.shape
    if n_atoms > n_features:
        return solve_ridge(atoms.T @ atoms, atoms.T, _RIDGE)
    return solve_ridge(atoms @ atoms.T, atoms, _RIDGE).T


def error_logits(errors: Tensor) -> Tensor:
    """Logits before calibration: minus the log of each class's error over the row's mean error."""
    mean_errors = errors.mean(1, keepdim=True).clamp_min(torch.finfo(errors.dtype).tiny)
    return -torch.log(errors / mean_errors + _MIN_ERROR_RATIO)
