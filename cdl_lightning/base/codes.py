"""Sparse codes, stored as the atoms each row uses and their coefficients."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.complex_numbers import weighted_sums
from cdl_lightning.base.tensors import chunk_rows, mask_rows, working_dtype

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

# ``embedding_bag`` is slow in float64. With fewer atoms than this for each slot of a code, a dense
# product decodes faster.
_DENSE_ATOMS_PER_SLOT = 32
# The indices of this many atoms fit int16, which NumPy sorts by radix, many times as fast as torch.
_MAX_INT16_ATOMS = 2**15


@dataclass(frozen=True, eq=False)
class Codes:
    """Compact sparse codes: the atoms that each row uses, and their coefficients.

    Row ``i`` stands for ``sum(values[i, k] * atoms[indices[i, k]] for k in slots)``. All rows have
    the same number of slots. A spare slot has value 0 and index 0.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> cdl.Codes(torch.tensor([[2, 0]]), torch.tensor([[1.5, 0.0]]), n_atoms=3).to_dense()
    tensor([[0.0000, 0.0000, 1.5000]])

    Args:
        indices: The atom in each slot, (rows, slots).
        values: The coefficient of that atom, (rows, slots).
        n_atoms: The number of atoms in the dictionary.
    """

    indices: Tensor
    values: Tensor
    n_atoms: int

    def __len__(self) -> int:
        return len(self.values)

    def to_dense(self) -> Tensor:
        """The codes as a tensor of shape (rows, n_atoms)."""
        dense = self.values.new_zeros(*self.values.shape[:-1], self.n_atoms)
        return dense.scatter_add_(-1, self.indices, self.values)

    def to_csr(self) -> "csr_matrix":
        """The codes as a SciPy sparse matrix of shape (rows, n_atoms), which is on the CPU.

        Several leading axes, such as contexts and tokens, become one.
        """
        from scipy.sparse import csr_matrix

        n_slots = self.values.shape[-1]
        indices = self.indices.cpu().numpy().reshape(-1, n_slots)
        values = self.values.detach().cpu().to(working_dtype(self.values.dtype)).numpy()
        values = values.reshape(-1, n_slots)
        is_used = values != 0
        row_indices = is_used.nonzero()[0]
        atom_indices = indices[is_used]
        shape = (len(values), self.n_atoms)
        return csr_matrix((values[is_used], (row_indices, atom_indices)), shape)

    def decode(self, atoms: Tensor) -> Tensor:
        """The signals ``z @ atoms`` that these codes stand for, (rows, n_features).

        Args:
            atoms: The dictionary, (n_atoms, n_features).
        """
        n_slots = self.values.shape[-1]
        if self.values.is_complex():
            atoms = atoms.to(torch.promote_types(atoms.dtype, torch.complex64))
        if atoms.dtype == torch.float64 and len(atoms) < _DENSE_ATOMS_PER_SLOT * n_slots:
            return self.to_dense().to(atoms) @ atoms

        indices = self.indices.reshape(-1, n_slots)
        values = self.values.reshape(-1, n_slots).to(atoms)
        signals = weighted_sums(indices, atoms, values)
        return signals.reshape(*self.values.shape[:-1], atoms.shape[1])

    def residual(self, x: Tensor, mask: Tensor | None, atoms: Tensor) -> Tensor:
        """What the codes leave unexplained: ``x - z @ atoms``, and 0 at hidden entries.

        Args:
            x: The rows that were coded.
            mask: True where an entry of ``x`` is observed; None if all are.
            atoms: The dictionary, (n_atoms, n_features).
        """
        residual = self.decode(atoms).neg_().add_(x)
        if mask is not None:
            residual.mul_(mask)
        return residual

    def usage(self) -> Tensor:
        """How many rows use each atom, (n_atoms,)."""
        is_used = (self.values != 0).flatten().long()
        return is_used.new_zeros(self.n_atoms).scatter_add_(0, self.indices.flatten(), is_used)

    def trimmed(self) -> Self:
        """The same codes without the trailing slots that no row uses. One slot always stays."""
        used_slots = (self.values != 0).any(0).nonzero()
        n_slots = int(used_slots[-1]) + 1 if len(used_slots) else 1
        indices = self.indices[:, :n_slots].contiguous()
        values = self.values[:, :n_slots].contiguous()
        return type(self)(indices, values, self.n_atoms)

    @classmethod
    def of(cls, codes: "Codes | Tensor") -> "Codes":
        """A coder's ``codes``, made compact if they are dense."""
        return codes if isinstance(codes, Codes) else cls.from_dense(codes)

    @classmethod
    def from_dense(cls, dense: Tensor) -> Self:
        """Compact codes for ``dense`` ones, with as many slots as the fullest row needs."""
        n_slots = 1
        if dense.numel():
            n_slots = max(1, int((dense != 0).sum(-1).max()))
        indices = dense.detach().abs().topk(n_slots, dim=-1).indices
        values = dense.gather(-1, indices)
        indices = indices.masked_fill(values == 0, 0)
        return cls(indices, values, dense.shape[-1])

    @classmethod
    def collect(cls, parts: Iterable[Self], n_rows: int) -> Self:
        """Stack the codes of consecutive chunks, holding only one chunk beside the result.

        Args:
            parts: The codes of each chunk. They may differ in their numbers of slots.
            n_rows: The number of rows in all chunks together.
        """
        parts = iter(parts)
        first = next(parts)
        if len(first) == n_rows:
            return first

        later_rows = (0, 0, 0, n_rows - len(first))
        indices = F.pad(first.indices, later_rows)
        values = F.pad(first.values, later_rows)
        start = len(first)
        for part in parts:
            n_slots = part.values.shape[1]
            if n_slots > values.shape[1]:
                more_slots = (0, n_slots - values.shape[1])
                indices = F.pad(indices, more_slots)
                values = F.pad(values, more_slots)
            stop = start + len(part)
            indices[start:stop, :n_slots] = part.indices
            values[start:stop, :n_slots] = part.values
            start = stop
        return cls(indices, values, first.n_atoms)


def in_chunks(
    code: Callable[[Tensor, Tensor | None], Codes], x: Tensor, mask: Tensor | None, row_size: int
) -> Codes:
    """``code(x, mask)``, computed a few rows at a time, and without unused trailing slots.

    This bounds the memory of a coder that holds ``row_size`` numbers for each row.
    """
    chunk_size = chunk_rows(row_size)

    def coded_chunks() -> Iterator[Codes]:
        # With no rows there is still one chunk, from which the result gets its type.
        for start in range(0, max(len(x), 1), chunk_size):
            chunk = slice(start, start + chunk_size)
            yield code(x[chunk], mask_rows(mask, chunk)).trimmed()

    return Codes.collect(coded_chunks(), len(x))


SumByAtom = Callable[[Tensor, Tensor], Tensor]


def summing_by_atom(indices: Tensor, n_atoms: int) -> SumByAtom:
    """A function of ``(weights, rows)`` that gives each atom the weighted sum of its rows.

    It computes ``Codes(indices, weights, n_atoms).to_dense().mH @ rows`` with no dense matrix, and
    in a fixed order of summation. So complex weights count as their conjugates. The slots are
    sorted by atom here, once for all its calls.
    """
    atom_of_slot = indices.flatten()
    if atom_of_slot.is_cpu and n_atoms <= _MAX_INT16_ATOMS:
        sorted_slots = torch.from_numpy(atom_of_slot.numpy().astype("int16").argsort(kind="stable"))
    else:
        sorted_slots = atom_of_slot.argsort(stable=True)
    all_atoms = torch.arange(n_atoms, device=indices.device)
    atom_starts = torch.searchsorted(atom_of_slot[sorted_slots], all_atoms)
    row_indices = sorted_slots // indices.shape[1]

    def sum_by_atom(weights: Tensor, rows: Tensor) -> Tensor:
        sorted_weights = weights.take(sorted_slots).conj().resolve_conj()
        return weighted_sums(row_indices, rows, sorted_weights, atom_starts)

    return sum_by_atom
