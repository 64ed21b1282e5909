"""The group lasso, whose groups of atoms are used or left together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes, in_chunks
from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.tensors import untraced
from cdl_lightning.coders.base import Coder
from cdl_lightning.coders.gradient import with_gradient
from cdl_lightning.coders.lasso import warn_of_failures

if TYPE_CHECKING:  # Importing numba takes a while.
    from cdl_lightning.kernels.group_lasso import Blocks

# A row is done once a sweep changes its reconstruction by this share of its length.
_TOLERANCES = {torch.float32: 3e-6, torch.float64: 1e-12}


@dataclass
class GroupLasso(Coder):
    """Minimises ``||x - z D||^2 / 2 + alpha * sum over the groups g of ||z[g]||_2``.

    The atoms of a group are used or left together.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> coder = cdl.GroupLasso(1.0, groups=2)
    >>> coder(torch.tensor([[3.0, 4.0, 0.5, 0.5]]), torch.eye(4)).to_dense()
    tensor([[2.4000, 3.2000, 0.0000, 0.0000]])

    Args:
        alpha: In the units of x. It is the same for groups of any size.
        groups: A whole number for each atom, which those of a group share; or a list of each
            group's atoms, in which every atom occurs once; or one size, for consecutive atoms.
        max_iter: The most sweeps of block coordinate descent.
    """

    alpha: float
    groups: int | Sequence[int] | Sequence[Sequence[int]]
    max_iter: int = 100_000
    needs_unit_atoms = False

    def __post_init__(self) -> None:
        self.alpha = checks.positive("alpha", self.alpha)
        self.max_iter = checks.whole("max_iter", self.max_iter)
        if not isinstance(self.groups, Iterable):
            self.groups = checks.whole("groups", self.groups)
        else:
            self.groups = tuple(_group_of_each_atom(self.groups).tolist())

    def check(self, n_features: int, n_atoms: int) -> None:
        if isinstance(self.groups, int):
            if n_atoms % self.groups:
                raise ValueError(f"groups of {self.groups} do not cover n_atoms={n_atoms} evenly")
        elif len(self.groups) != n_atoms:
            raise ValueError(f"the groups cover {len(self.groups)} atoms, but n_atoms={n_atoms}")

    def group_of_atom(self, n_atoms: int) -> Tensor:
        """The group of each of ``n_atoms`` atoms, numbered from 0."""
        if isinstance(self.groups, int):
            return torch.arange(n_atoms) // self.groups
        return torch.tensor(self.groups).unique(return_inverse=True)[1]

    def for_atoms(self, atom_indices: Tensor, n_atoms: int) -> Self:
        return replace(self, groups=self.group_of_atom(n_atoms)[atom_indices.cpu()].tolist())

    def penalties(self, codes: Codes) -> Tensor:
        n_groups = int(self.group_of_atom(codes.n_atoms).max()) + 1
        squared_norms = codes.values.new_zeros(len(codes), n_groups)
        squared_norms.scatter_add_(1, self._groups_of_slots(codes), codes.values**2)
        return self.alpha * squared_norms.sqrt().sum(1)

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        refuse_complex("GroupLasso", signals, atoms)
        codes = self._solve(signals, atoms, mask)
        return with_gradient(codes, signals, atoms, mask, curvature=self._curvature)

    def _groups_of_slots(self, codes: Codes) -> Tensor:
        return self.group_of_atom(codes.n_atoms).to(codes.indices.device)[codes.indices]

    def _curvature(self, codes: Codes) -> Tensor:
        """For a group with the values z = t u and |u| = 1, it is ``alpha (I - u' u) / t``."""
        slot_groups = self._groups_of_slots(codes)
        is_same_group = slot_groups[:, :, None] == slot_groups[:, None]
        norms = (is_same_group * codes.values[:, None] ** 2).sum(2).sqrt()
        inverse_norms = torch.where(norms > 0, 1 / norms, 0)
        directions = codes.values * inverse_norms
        identity = torch.eye(codes.values.shape[1]).to(directions)
        projections = identity - is_same_group * directions[:, :, None] * directions[:, None]
        return self.alpha * inverse_norms[:, :, None] * projections

    @untraced
    def _solve(self, signals: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes:
        """The codes with no gradient. They are found on the CPU."""
        from cdl_lightning.kernels import group_lasso

        self.check(atoms.shape[1], len(atoms))
        dictionary = atoms.detach().cpu()
        group_of_atom = self.group_of_atom(len(atoms))
        settings = group_lasso.Settings(self.alpha, _TOLERANCES[atoms.dtype], self.max_iter)
        failures: list[int] = []

        def code(x: Tensor, x_mask: Tensor | None) -> Codes:
            dense = x.new_empty(len(x), len(atoms))
            for rows, visible_atoms in _by_mask(dictionary, x_mask):
                rotated = _Rotated.of(visible_atoms, group_of_atom)
                values, n_failed = group_lasso.solve(x[rows].numpy(), rotated.blocks, settings)
                dense[rows] = rotated.unrotated(torch.from_numpy(values))
                failures.append(n_failed)
            return Codes.from_dense(dense)

        cpu_mask = None if mask is None else mask.cpu()
        codes = in_chunks(code, signals.detach().cpu().contiguous(), cpu_mask, len(atoms))
        warn_of_failures(sum(failures), len(signals), self.max_iter)
        return Codes(codes.indices.to(signals.device), codes.values.to(signals), len(atoms))


def _group_of_each_atom(groups: Iterable[object]) -> ndarray:
    """Each atom's group, from a user's number for each atom or list of atoms for each group."""
    parts = [np.asarray(part) for part in groups]
    if not parts or any(part.size and part.dtype.kind not in "iu" for part in parts):
        raise ValueError("groups must hold whole numbers: one for each atom, or lists of atoms")
    if all(part.ndim == 0 for part in parts):
        return np.array(parts)

    atom_indices = np.concatenate([part.ravel() for part in parts]).astype(int)
    if atom_indices.min(initial=0) < 0:
        raise ValueError(f"groups has the atom {atom_indices.min()}, but atoms count from 0")
    # An index beyond the number of atoms leaves a lower one uncovered.
    counts = np.bincount(atom_indices.clip(max=len(atom_indices)))
    if (counts != 1).any():
        atom = np.flatnonzero(counts != 1)[0]
        raise ValueError(
            f"the groups must cover every atom once, but atom {atom} is in {counts[atom]} of them"
        )
    group_of_atom = np.empty(len(atom_indices), int)
    group_of_atom[atom_indices] = np.repeat(np.arange(len(parts)), [part.size for part in parts])
    return group_of_atom


def _by_mask(atoms: Tensor, mask: Tensor | None) -> Iterator[tuple[Tensor | slice, Tensor]]:
    """The positions of the rows that have one mask, and the atoms under that mask."""
    if mask is None or not len(mask):
        yield slice(None), atoms
        return
    masks, mask_of_row, counts = mask.unique(dim=0, return_inverse=True, return_counts=True)
    for row_mask, rows in zip(masks, mask_of_row.argsort().split(counts.tolist()), strict=True):
        yield rows, atoms * row_mask


class _Rotations(NamedTuple):
    """The rotations of all groups of one size."""

    atom_indices: Tensor
    """(groups, size)."""
    matrices: Tensor
    """(groups, size, size). Their columns are the eigenvectors of the groups' Gram matrices."""


class _Rotated(NamedTuple):
    """The atoms, each group of which is rotated within its own span to be orthogonal."""

    blocks: "Blocks"
    rotations: list[_Rotations]
    """In the order of the blocks."""

    @classmethod
    def of(cls, atoms: Tensor, group_of_atom: Tensor) -> "_Rotated":
        from cdl_lightning.kernels.group_lasso import Blocks

        # The groups of one size are rotated as a batch, so the blocks are sorted by size.
        by_group = group_of_atom.argsort(stable=True)
        sizes = group_of_atom.bincount()
        size_of_position = sizes[group_of_atom[by_group]]
        rotations = []
        parts = []
        for size in sizes.unique().tolist():
            atom_indices = by_group[size_of_position == size].view(-1, size)
            members = atoms[atom_indices].double()
            _, eigenvectors = torch.linalg.eigh(members @ members.mT)
            rotations.append(_Rotations(atom_indices, eigenvectors.to(atoms)))
            parts.append((eigenvectors.mT @ members).flatten(0, 1).to(atoms))

        rotated = torch.cat(parts)
        starts = np.append(0, sizes.sort().values.cumsum(0).numpy())
        squared_lengths = rotated.square().sum(1).numpy()
        longest = float(squared_lengths.max()) ** 0.5
        return cls(Blocks(rotated.numpy(), squared_lengths, starts, longest), rotations)

    def unrotated(self, values: Tensor) -> Tensor:
        """Dense codes on the blocks' atoms, as codes on the atoms that were given."""
        codes = torch.empty_like(values)
        parts = values.split([rotation.atom_indices.numel() for rotation in self.rotations], 1)
        for (atom_indices, matrices), part in zip(self.rotations, parts, strict=True):
            by_group = part.unflatten(1, atom_indices.shape)
            codes[:, atom_indices] = torch.einsum("rgk,gak->rga", by_group, matrices)
        return codes
