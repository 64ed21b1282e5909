"""The residuals of rows under an ensemble of small dictionaries."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cdl_lightning.coders import code_with, coder_for_atoms, is_plain_omp
from cdl_lightning.data.rows import Masked
from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.model.body import Chunk, ModelBody

# Rows meet the atoms in batches, so that about this many products are in the CPU's cache at once.
_CACHED_NUMBERS = 2**18
_FEWEST_BATCH_ROWS = 64
# A perfect fit counts as this score, which a negative power leaves finite.
_LEAST_SCORE = 1e-12


class _Tiers(NamedTuple):
    """The atoms in tiers: every member's first, then the second of those that have one, and so on.

    The members are ordered from the largest to the smallest, so a tier's are the first so many.
    """

    atom_indices: Tensor
    shapes: list[tuple[int, int]]
    """For each run of equally wide tiers: their number, and their width."""
    place_of_member: Tensor
    """For each member, its place within a tier."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Ensemble:
    """A model's atoms, divided among members that each code a row by themselves."""

    groups: Tensor
    """For each atom, the number of its member."""
    power: float = 1.0
    """The members' scores are combined by their power mean with this exponent."""

    def combined(self, member_scores: Tensor, is_counted: Tensor | None = None) -> Tensor:
        """Each row's power mean of (rows, members), over the members that count."""
        if self.power != 1:
            member_scores = member_scores.clamp_min(_LEAST_SCORE) ** self.power
        if is_counted is None:
            return member_scores.mean(1) ** (1 / self.power)
        return ((member_scores * is_counted).sum(1) / is_counted.sum(1)) ** (1 / self.power)

    def member_scores(self, model: ModelBody, chunk: Chunk) -> Tensor:
        """(rows, members): the norm of each row's residual under each member.

        A row with missing cells has fewer terms in its norm. To make up for that, the norm is
        multiplied by sqrt(columns / observed columns).
        """
        x, mask = chunk.preprocessed
        dictionary = model.require_dictionary()
        if is_plain_omp(dictionary.coder) and dictionary.coder.sparsity == 1:
            norms = _one_atom_residual_norms(x, mask, dictionary.atoms, self._tiers)
        else:
            residuals = self.member_residuals(model, chunk.preprocessed)
            norms = torch.stack([residual.norm(dim=1) for residual in residuals], dim=1)
        if mask is None:
            return norms

        n_columns = chunk.raw.shape[1]
        n_observed = (~chunk.raw.isnan()).sum(1, keepdim=True).clamp_min(1)
        return norms * (n_columns / n_observed).sqrt()

    def member_residuals(self, model: ModelBody, rows: Masked) -> Iterator[Tensor]:
        """For each member in turn, the residuals of the preprocessed rows."""
        x, mask = rows
        dictionary = model.require_dictionary()
        return dictionary.in_groups(self.groups).residuals(x, mask, dictionary.coder)

    def mean_reconstruction(self, model: ModelBody, rows: Masked) -> Tensor:
        """The mean of the members' reconstructions, which also fill in the missing entries."""
        x, mask = rows
        dictionary = model.require_dictionary()
        members = atoms_by_group(self.groups)
        total = torch.zeros_like(x)
        for atom_indices in members:
            atoms = dictionary.atoms[atom_indices]
            coder = coder_for_atoms(dictionary.coder, atom_indices, len(dictionary.atoms))
            total += code_with(coder, x, atoms, mask).decode(atoms)
        return total / len(members)

    @cached_property
    def _tiers(self) -> _Tiers:
        members = atoms_by_group(self.groups)
        sizes = self.groups.bincount()
        largest_first = sizes.argsort(descending=True, stable=True)
        ordered = [members[member] for member in largest_first.tolist()]
        by_tier = pad_sequence(ordered, padding_value=-1)
        is_atom = by_tier >= 0
        widths, counts = is_atom.sum(1).unique_consecutive(return_counts=True)
        shapes = list(zip(counts.tolist(), widths.tolist(), strict=True))
        return _Tiers(by_tier[is_atom], shapes, place_of_member=largest_first.argsort())


def _one_atom_residual_norms(
    x: Tensor, mask: Tensor | None, atoms: Tensor, tiers: _Tiers
) -> Tensor:
    """(rows, members): the norm of the residual that each member's best single atom leaves.

    By Pythagoras, the atom d leaves a squared residual of ``|x|^2 - (x . d)^2 / |d|^2``, where
    all sums are over the row's observed entries. So one matrix product serves all members.

    Args:
        x: (rows, features), which is zero where an entry is missing.
        mask: True where an entry is observed, or None if all are.
        atoms: (atoms, features), of unit length.
        tiers: The members' atoms.
    """
    ordered_atoms = atoms[tiers.atom_indices]
    run_sizes = [count * width for count, width in tiers.shapes]
    batch_size = max(_FEWEST_BATCH_ROWS, _CACHED_NUMBERS // len(atoms))

    most_explained = x.new_zeros(len(tiers.place_of_member), len(x))
    for start in range(0, len(x), batch_size):
        batch = slice(start, start + batch_size)
        explained = (ordered_atoms @ x[batch].T).square_()
        if mask is not None:
            squared_lengths = ordered_atoms.square() @ mask[batch].to(x).T
            explained /= squared_lengths.clamp_min_(1e-300)
        for run, shape in zip(explained.split(run_sizes), tiers.shapes, strict=True):
            most_explained[: shape[1], batch].clamp_min_(run.unflatten(0, shape).amax(0))

    squared_norms = most_explained.neg_().add_(x.square().sum(1))
    return squared_norms.clamp_min_(0).sqrt_().index_select(0, tiers.place_of_member).T
