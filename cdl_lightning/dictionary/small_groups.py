"""Learning many small groups of atoms as one dictionary.

An update of a few atoms spends its time on calls and not on numbers. If each row is coded with only
its own group's atoms, one sweep over all atoms gives what a sweep for each group would.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.tensors import consecutive_slices
from cdl_lightning.coders import OMP, Coder
from cdl_lightning.dictionary.groups import Group
from cdl_lightning.dictionary.minibatch import MiniBatchLearner, Refinement
from cdl_lightning.dictionary.moves import Moves, move_atoms
from cdl_lightning.dictionary.residuals import GroupedAtoms
from cdl_lightning.dictionary.update import CodedRows

# With more multiply-adds than this in a group's products with its rows, the calls hardly count.
_MOST_PRODUCTS_PER_GROUP = 2**22


def can_learn_together(
    atoms: Tensor, coder: Coder, groups: Sequence[Group], settings: Refinement
) -> bool:
    """Whether the groups are small, and a sweep of all their rows updates each by itself."""
    is_plain_sweep = not (settings.all_at_once or settings.batch_size or settings.penalty)
    if not (is_plain_sweep and atoms.is_cpu and type(coder) is OMP):
        return False
    n_products = sum(len(indices) * len(rows) for indices, rows in groups) * atoms.shape[1]
    return n_products <= _MOST_PRODUCTS_PER_GROUP * len(groups)


class SmallGroupsLearner(MiniBatchLearner):
    """Its atoms, and the rows of its only batch, are those of the groups one after another."""

    def __init__(self, coder: Coder, settings: Refinement, groups: Sequence[Group]) -> None:
        self.atom_counts = [len(group.atom_indices) for group in groups]
        self.row_counts = [len(group.rows) for group in groups]
        self.kept_counts = [count - int(settings.trim * count) for count in self.row_counts]
        self.group_of_atom = torch.repeat_interleave(torch.tensor(self.atom_counts))
        super().__init__(coder, settings, n_rows=sum(self.row_counts))

    def _code(self, x: Tensor, mask: Tensor | None, atoms: Tensor) -> CodedRows:
        grouped = GroupedAtoms(atoms, self.group_of_atom)
        codes = grouped.own_codes(x, mask, self.coder, self.row_counts)
        return CodedRows(x, mask, codes, codes.residual(x, mask, atoms))

    def _without_worst(self, rows: CodedRows) -> CodedRows:
        """Each group leaves out its own worst rows."""
        if not self.settings.trim:
            return rows
        errors = rows.errors.numpy()
        kept = []
        row_slices = consecutive_slices(self.row_counts)
        for members, n_kept in zip(row_slices, self.kept_counts, strict=True):
            best_first = members.start + errors[members].argsort(kind="stable")
            kept.append(best_first[:n_kept])
        return rows[torch.from_numpy(np.concatenate(kept))]

    def _move_unused(self, atoms: Tensor, rows: CodedRows, is_unused: Tensor) -> Moves:
        """An unused atom becomes a row of its own group."""
        atom_slices = consecutive_slices(self.atom_counts)
        row_slices = consecutive_slices(self.kept_counts)
        moves = Moves(atoms.clone(), is_changed=torch.zeros_like(is_unused))
        for group in self.group_of_atom[is_unused].unique().tolist():
            members = atom_slices[group]
            in_group = move_atoms(atoms[members], rows[row_slices[group]], is_unused[members])
            moves.atoms[members] = in_group.atoms
            moves.is_changed[members] = in_group.is_changed
        return moves
