"""Sparse codes, stored as the atoms each row uses and their coefficients."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import chunk_rows, working_dtype


@dataclass(frozen=True, eq=False)
class Codes:
    """Row ``i`` stands for ``sum(values[i, k] * atoms[indices[i, k]] for k in slots)``.

    A spare slot has value 0 and index 0.

    >>> import torch
    >>> Codes(torch.tensor([[2, 0]]), torch.tensor([[1.5, 0.0]]), n_atoms=3).to_dense()
    tensor([[0.0000, 0.0000, 1.5000]])
    """

    indices: Tensor
    values: Tensor
    n_atoms: int

    def __len__(self) -> int:
        return len(self.values)

    def to_dense(self) -> Tensor:
        dense = self.values.new_zeros(*self.values.shape[:-1], self.n_atoms)
        return dense.scatter_add_(-1, self.indices, self.values)

    def to_csr(self) -> Any:
        """As a SciPy sparse matrix, which is on the CPU."""
        from scipy.sparse import csr_matrix

        indices = self.indices.cpu().numpy()
        values = self.values.detach().cpu().to(working_dtype(self.values.dtype)).numpy()
        used = values != 0
        places = used.nonzero()[0], indices[used]
        return csr_matrix((values[used], places), (len(self), self.n_atoms))

    def decode(self, atoms: Tensor) -> Tensor:
        """The signals that these codes stand for, with no dense codes in between."""
        width = self.values.shape[-1]
        indices, values = self.indices.reshape(-1, width), self.values.reshape(-1, width)
        if atoms.dtype == torch.float64 and len(atoms) < 32 * width:  # The bags are then slow.
            return self.to_dense().to(atoms) @ atoms
        signals = F.embedding_bag(indices, atoms, per_sample_weights=values.to(atoms), mode="sum")
        return signals.reshape(*self.values.shape[:-1], atoms.shape[1])

    def residual(self, x: Tensor, mask: Tensor | None, atoms: Tensor) -> Tensor:
        """What is left of the rows that were coded; zero where they are hidden."""
        left = self.decode(atoms).neg_().add_(x)
        return left if mask is None else left.mul_(mask)

    def usage(self) -> Tensor:
        """How many rows use each atom."""
        used = (self.values != 0).flatten().long()
        return used.new_zeros(self.n_atoms).scatter_add_(0, self.indices.flatten(), used)

    def trimmed(self) -> Self:
        """The same codes without the trailing slots that no row uses."""
        used = (self.values != 0).any(0).nonzero()
        width = int(used[-1]) + 1 if len(used) else 1
        indices, values = self.indices[:, :width], self.values[:, :width]
        return type(self)(indices.contiguous(), values.contiguous(), self.n_atoms)

    @classmethod
    def from_dense(cls, dense: Tensor) -> Self:
        width = max(1, int((dense != 0).sum(-1).max())) if dense.numel() else 1
        indices = dense.detach().abs().topk(width, dim=-1).indices
        values = dense.gather(-1, indices)
        return cls(indices * (values != 0), values, dense.shape[-1])

    @classmethod
    def collect(cls, parts: Iterable[Self], n_rows: int) -> Self:
        """Stack the codes of consecutive chunks, holding only one chunk beside the result."""
        parts = iter(parts)
        first = next(parts)
        stop = len(first)
        if stop == n_rows:
            return first
        room = 0, 0, 0, n_rows - stop
        indices, values = F.pad(first.indices, room), F.pad(first.values, room)
        for part in parts:
            width = part.values.shape[1]
            if width > values.shape[1]:
                indices, values = (F.pad(t, (0, width - t.shape[1])) for t in (indices, values))
            start, stop = stop, stop + len(part)
            indices[start:stop, :width], values[start:stop, :width] = part.indices, part.values
        return cls(indices, values, first.n_atoms)


def in_chunks(
    code: Callable[[Tensor, Tensor | None], Codes], x: Tensor, mask: Tensor | None, row_size: int
) -> Codes:
    """Code a few rows at a time, for coders that hold ``row_size`` numbers for each row."""
    step = chunk_rows(row_size)
    spans = (slice(start, start + step) for start in range(0, max(len(x), 1), step))
    parts = (code(x[rows], None if mask is None else mask[rows]).trimmed() for rows in spans)
    return Codes.collect(parts, len(x))


SumByAtom = Callable[[Tensor, Tensor], Tensor]


def summing_by_atom(indices: Tensor, n_atoms: int) -> SumByAtom:
    """Computes ``dense(indices, weights).T @ rows``, sparse and in a fixed order of summation."""
    flat = indices.flatten()
    if flat.is_cpu and n_atoms <= 2**15:  # NumPy sorts these by radix, many times as fast.
        slots = torch.from_numpy(flat.numpy().astype("int16").argsort(kind="stable"))
    else:
        slots = flat.argsort(stable=True)
    starts = torch.searchsorted(flat[slots], torch.arange(n_atoms, device=flat.device))
    owners = slots // indices.shape[1]
    return lambda weights, rows: F.embedding_bag(
        owners, rows, starts, per_sample_weights=weights.take(slots), mode="sum"
    )
