"""The dictionary as a torch module."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from cdl_lightning.base import checks, tensors
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import as_real_rows, refuse_complex
from cdl_lightning.base.tensors import as_tensor, is_traced, unit_rows, working_dtype
from cdl_lightning.coders import BUILT_IN, OMP, Coder, code_with
from cdl_lightning.dictionary.coding import (
    Array,
    Signals,
    as_array,
    checked_atoms,
    checked_coder,
    without_masked,
    zero_hidden,
)

_MAX_DICTIONARY_NUMBERS = 2**31
_FEWEST_DEFAULT_ATOMS = 16
_MOST_DEFAULT_ATOMS = 1024


class _ToDense(nn.Module):
    """``Codes.to_dense`` as a module, so that hooks can be put on it."""

    def forward(self, codes: Codes) -> Tensor:
        return codes.to_dense()


class DictionaryLayer(nn.Module):
    """Unit atoms, and a coder that writes each row as a sparse sum of them.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> layer = cdl.DictionaryLayer.from_atoms(torch.eye(3), coder=cdl.OMP(sparsity=1))
    >>> codes = layer.encode(torch.tensor([[0.5, -2.0, 0.0]]))
    >>> codes.to_dense()
    tensor([[ 0., -2.,  0.]])
    >>> layer.decode(codes).shape
    torch.Size([1, 3])

    Args:
        n_features: The length of a row.
        n_atoms: The number of atoms; by default twice ``n_features``, from 16 to 1,024.
        coder: By default OMP, with a sparsity of at most 8 that suits the sizes.
        generator: The source of the random start; torch's own by default.
        complex: Whether the atoms, and so the codes, are complex.

    Attributes:
        weight: The parameter behind the atoms, (n_atoms, n_features). Its rows may have any length.
        n_features, n_atoms, coder: The arguments, with their defaults filled in.
    """

    def __init__(
        self,
        n_features: int,
        n_atoms: int | None = None,
        coder: Coder | None = None,
        generator: torch.Generator | None = None,
        *,
        complex: bool = False,
    ) -> None:
        super().__init__()
        n_features = checks.whole("n_features", n_features)
        if n_atoms is None:
            n_atoms = min(max(2 * n_features, _FEWEST_DEFAULT_ATOMS), _MOST_DEFAULT_ATOMS)
        n_atoms = checks.whole("n_atoms", n_atoms)
        if n_atoms * n_features > _MAX_DICTIONARY_NUMBERS:
            raise ValueError(
                f"n_atoms={n_atoms} x {n_features} is over {_MAX_DICTIONARY_NUMBERS:,} numbers"
            )
        dtype = torch.complex64 if complex else None
        random_atoms = unit_rows(torch.randn(n_atoms, n_features, generator=generator, dtype=dtype))
        self._set_up(random_atoms, coder)
        self._random_start_checksums = _row_checksums(self.weight)

    @classmethod
    def from_atoms(cls, atoms: object, coder: Coder | None = None) -> Self:
        """A layer with a normalised copy of these atoms, of their float type and on their device.

        Args:
            atoms: A tensor or an array of (n_atoms, n_features), real or complex.
            coder: By default OMP, with a sparsity of at most 8 that suits the sizes.
        """
        weight = checked_atoms(atoms)
        layer = cls.__new__(cls)  # ``__init__`` would draw random atoms from torch's generator.
        nn.Module.__init__(layer)
        layer._set_up(unit_rows(weight).contiguous(), coder)
        return layer

    def _set_up(self, atoms: Tensor, coder: Coder | None) -> None:
        """The part that both constructors share: check the coder, and set every attribute."""
        self.n_atoms, self.n_features = atoms.shape
        self.coder = checked_coder(coder, atoms)
        self.weight = nn.Parameter(atoms)
        self.entry = nn.Identity()
        """Every method's rows pass through this, so a forward hook on it sees them all."""
        self.to_dense = _ToDense()
        """The last step of ``forward``, so a forward hook on it sees the compact codes."""
        self._random_start_checksums = torch.empty(0, dtype=torch.long)

    @property
    def atoms(self) -> Tensor:
        """``weight`` with unit rows, whatever an optimiser has done to it."""
        return unit_rows(self.weight)

    @property
    def is_random(self) -> bool:
        """Whether the atoms are still the random ones that the layer was made with."""
        return torch.equal(_row_checksums(self.weight).cpu(), self._random_start_checksums.cpu())

    @torch.no_grad()
    def set_atoms(self, atoms: Tensor) -> None:
        """Overwrite the weight with the normalised rows of ``atoms``, which must have its shape."""
        if atoms.shape != self.weight.shape:
            raise ValueError(f"expected atoms of {self.weight.shape}, got {atoms.shape}")
        if not self.weight.is_complex():
            refuse_complex("a layer of real atoms", atoms)
        self.weight.copy_(unit_rows(atoms))

    @torch.no_grad()
    def renormalise(self) -> None:
        """Undo an optimiser's drift in length, which would slowly lower its effective rate."""
        self.weight.div_(self.weight.norm(dim=1, keepdim=True).clamp_min_(1e-6))

    def forward(self, x: object, mask: object = None) -> Tensor:
        """Dense codes of (..., n_atoms), differentiable in the atoms and in ``x``.

        Args:
            x: A tensor, an array or a SciPy sparse matrix of (..., n_features).
            mask: True where an entry is observed, in the shape of ``x`` or of one row.
        """
        return self.to_dense(self.sparse(x, mask))

    def encode(self, x: object, mask: object = None) -> Codes:
        """Compact ``Codes``, with no gradient.

        Args:
            x: A tensor, an array or a SciPy sparse matrix of (..., n_features).
            mask: True where an entry is observed, in the shape of ``x`` or of one row.
        """
        mask = without_masked(mask, x)
        rows = self.entry(as_array(x))
        if mask is None:
            codes = self._encode_by_shortcut(rows)
            if codes is not None:
                return codes
        with torch.no_grad():
            return self._code(rows, mask, self.coder)

    def _encode_by_shortcut(self, x: Array) -> Codes | None:
        """A built-in coder's codes with no copy of the rows or the atoms; None if it cannot."""
        if type(self.coder) not in BUILT_IN:
            return None
        weight = self.weight.detach()
        rows = _as_kernel_rows(x, weight)
        if rows is None:
            return None
        codes = self.coder.encode_unchecked(rows, weight)
        if codes is None or x.ndim == 2:
            return codes
        return Codes(codes.indices[0], codes.values[0], self.n_atoms)  # ``x`` is a single vector.

    def sparse(self, x: object, mask: object = None, coder: Coder | None = None) -> Codes:
        """Compact codes whose values carry gradients.

        Args:
            x: As in ``forward``.
            mask: As in ``forward``.
            coder: It stands in for the layer's own.
        """
        return self._code(self.entry(as_array(x)), without_masked(mask, x), coder or self.coder)

    def _code(self, x: Array, mask: object, coder: Coder) -> Codes:
        """Check ``x``, code its rows in at least float32, and give the codes its leading axes."""
        signals = Signals.of(x, mask, self.weight)
        with torch.autocast(self.weight.device.type, enabled=False):
            atoms = unit_rows(self.weight.to(working_dtype(self.weight.dtype)))
            if is_traced() and isinstance(coder, OMP):
                # A traced graph cannot branch on values, so OMP's operator checks them itself.
                assert isinstance(signals.rows, Tensor)
                rows = zero_hidden(signals.rows.to(atoms), signals.mask)
                codes = code_with(coder, rows, atoms, signals.mask)
            else:
                chunks = map(Codes.of, signals.coded_chunks(coder, atoms))
                codes = Codes.collect(chunks, signals.rows.shape[0])

        shape = (*x.shape[:-1], codes.values.shape[1])
        values = codes.values.reshape(shape).to(self.weight.dtype)
        return Codes(codes.indices.reshape(shape), values, self.n_atoms)

    def decode(self, codes: object) -> Tensor:
        """The rows ``z @ atoms`` for ``codes`` z that are compact, or dense of (..., n_atoms)."""
        if isinstance(codes, Codes):
            self._require_n_atoms(codes.n_atoms)
            return codes.decode(self.atoms)
        tensors.refuse_masked(codes, "codes")
        dense_codes = as_tensor(codes, self.weight.dtype).to(self.weight.device)
        self._require_n_atoms(dense_codes.shape[-1])
        return dense_codes @ self.atoms

    def _require_n_atoms(self, n_atoms: int) -> None:
        if n_atoms != self.n_atoms:
            raise ValueError(f"the codes are for {n_atoms} atoms, but the layer has {self.n_atoms}")

    def extra_repr(self) -> str:
        return f"n_features={self.n_features}, n_atoms={self.n_atoms}, coder={self.coder!r}"


def _row_checksums(weight: Tensor) -> Tensor:
    """The sum of each row's float32 bit patterns, which no device or cast to float64 changes."""
    return as_real_rows(weight.detach()).float().view(torch.int32).sum(1)


def _as_kernel_rows(x: Array, weight: Tensor) -> Tensor | None:
    """One row or several as a matrix, if a compiled kernel can read them and ``weight`` in place.

    Both must then be contiguous, on the CPU, and of one type, which is float32 or float64.
    """
    if is_traced() or tensors.is_sparse(x):
        return None
    if x.ndim > 2 or x.shape[-1:] != weight.shape[1:]:
        return None
    if isinstance(x, np.ndarray):
        # ``carray`` means C-contiguous, aligned and writeable, so that torch can share the memory.
        if not (x.flags.carray and x.dtype in (np.float32, np.float64)):
            return None
        x = torch.from_numpy(x)
    if x.dtype != weight.dtype or x.dtype not in (torch.float32, torch.float64):
        return None
    if not (x.is_cpu and weight.is_cpu and x.is_contiguous() and weight.is_contiguous()):
        return None
    rows = x.detach()
    return rows if rows.ndim == 2 else rows[None]
