"""The dictionary as a torch module."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from cdl_lightning.base import checks, tensors
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import as_tensor, chunk_rows, is_traced, unit_rows, working_dtype
from cdl_lightning.coders import BUILT_IN, OMP, Coder, code_with

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

_Array: TypeAlias = "Tensor | np.ndarray | csr_matrix"
"""Rows in a form that can be sliced. They become a dense tensor only one chunk at a time."""

_MAX_DICTIONARY_NUMBERS = 2**31
_FEWEST_DEFAULT_ATOMS = 16
_MOST_DEFAULT_ATOMS = 1024
_MOST_DEFAULT_SPARSITY = 8
# Each call of a coder prepares the atoms anew, so it gets this many of the usual chunks at once.
_CHUNKS_PER_CALL = 4


def default_sparsity(n_features: int, n_atoms: int) -> int:
    """A quarter of the features or half of the atoms, whichever is less, and from 1 to 8."""
    return max(1, min(_MOST_DEFAULT_SPARSITY, n_features // 4, n_atoms // 2))


class _ToDense(nn.Module):
    """``Codes.to_dense`` as a module, so that hooks can be put on it."""

    def forward(self, codes: Codes) -> Tensor:
        return codes.to_dense()


class DictionaryLayer(nn.Module):
    """Unit atoms, and a coder that writes each row as a sparse sum of them.

    >>> layer = DictionaryLayer.from_atoms(torch.eye(3), coder=OMP(sparsity=1))
    >>> layer.encode(torch.tensor([[0.5, -2.0, 0.0]])).to_dense()
    tensor([[ 0., -2.,  0.]])

    Args:
        n_features: The length of a row.
        n_atoms: The number of atoms; by default twice ``n_features``, from 16 to 1,024.
        coder: By default OMP, with a sparsity of at most 8 that suits the sizes.
        generator: The source of the random start; torch's own by default.
    """

    def __init__(
        self,
        n_features: int,
        n_atoms: int | None = None,
        coder: Coder | None = None,
        generator: torch.Generator | None = None,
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
        random_atoms = unit_rows(torch.randn(n_atoms, n_features, generator=generator))
        self._set_up(random_atoms, coder)
        self._random_start_checksums = _row_checksums(self.weight)

    @classmethod
    def from_atoms(cls, atoms: object, coder: Coder | None = None) -> Self:
        """A layer with a normalised copy of these atoms, of their float type and on their device.

        Args:
            atoms: A tensor or an array of (n_atoms, n_features).
            coder: By default OMP, with a sparsity of at most 8 that suits the sizes.
        """
        tensors.refuse_masked(atoms, "atoms")
        weight = as_tensor(atoms).detach()
        if weight.ndim != 2 or not weight.numel():
            shape = tuple(weight.shape)
            raise ValueError(f"atoms must be (n_atoms, n_features), got shape {shape}")
        if not weight.is_floating_point():
            weight = weight.float()
        tensors.require_finite(weight, what="atom")

        layer = cls.__new__(cls)  # ``__init__`` would draw random atoms from torch's generator.
        nn.Module.__init__(layer)
        layer._set_up(unit_rows(weight).contiguous(), coder)
        return layer

    def _set_up(self, atoms: Tensor, coder: Coder | None) -> None:
        """The part that both constructors share: check the coder, and set every attribute."""
        self.n_atoms, self.n_features = atoms.shape
        self.coder = coder or OMP(sparsity=default_sparsity(self.n_features, self.n_atoms))
        if not callable(self.coder) or isinstance(self.coder, type):
            raise TypeError(f"coder must be an object such as OMP(sparsity=8), got {coder!r}")
        check_sizes = getattr(self.coder, "check", None)  # Any function can serve as a coder.
        if check_sizes:
            check_sizes(self.n_features, self.n_atoms)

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
        """Compact codes, with no gradient. ``x`` and ``mask`` are as in ``forward``."""
        mask = _without_masked(mask, x)
        rows = self.entry(_as_array(x))
        if mask is None:
            codes = self._encode_by_shortcut(rows)
            if codes is not None:
                return codes
        with torch.no_grad():
            return self._code(rows, mask, self.coder)

    def _encode_by_shortcut(self, x: _Array) -> Codes | None:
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
        return self._code(self.entry(_as_array(x)), _without_masked(mask, x), coder or self.coder)

    def _code(self, x: _Array, mask: object, coder: Coder) -> Codes:
        """Check ``x``, code its rows in at least float32, and give the codes its leading axes."""
        if x.shape[-1:] != (self.n_features,):
            raise ValueError(f"expected rows of {self.n_features} features, got {tuple(x.shape)}")
        row_mask = None if mask is None else self._mask_of_rows(mask, x.shape)
        rows = x.reshape(-1, self.n_features)

        with torch.autocast(self.weight.device.type, enabled=False):
            atoms = unit_rows(self.weight.to(working_dtype(self.weight.dtype)))
            if is_traced() and isinstance(coder, OMP):
                # A traced graph cannot branch on values, so OMP's operator checks them itself.
                assert isinstance(rows, Tensor)
                codes = code_with(coder, _zero_hidden(rows.to(atoms), row_mask), atoms, row_mask)
            else:
                chunks = self._code_chunks(rows, atoms, row_mask, coder)
                codes = Codes.collect(chunks, rows.shape[0])

        shape = (*x.shape[:-1], codes.values.shape[1])
        values = codes.values.reshape(shape).to(self.weight.dtype)
        return Codes(codes.indices.reshape(shape), values, self.n_atoms)

    def _mask_of_rows(self, mask: object, x_shape: tuple[int, ...]) -> Tensor:
        """The user's mask as booleans of (rows, n_features), on the layer's device."""
        is_observed = tensors.as_mask(mask).to(self.weight.device)
        if is_observed.shape not in (x_shape, x_shape[-1:]):
            mask_shape = tuple(is_observed.shape)
            raise ValueError(f"mask has shape {mask_shape}, but x has {tuple(x_shape)}")
        return is_observed.expand(x_shape).reshape(-1, self.n_features)

    def _code_chunks(
        self, rows: _Array, atoms: Tensor, mask: Tensor | None, coder: Coder
    ) -> Iterator[Codes]:
        """The codes of one chunk of rows after another. No rows at all make one empty chunk."""
        chunk_size = _CHUNKS_PER_CALL * chunk_rows(self.n_features, least=self.n_atoms)
        for start in range(0, max(rows.shape[0], 1), chunk_size):
            stop = start + chunk_size
            chunk_mask = None if mask is None else mask[start:stop].contiguous()
            chunk = as_tensor(rows[start:stop]).to(atoms).contiguous()
            chunk = _zero_hidden(chunk, chunk_mask)
            tensors.require_finite(chunk, first_row=start)
            yield code_with(coder, chunk, atoms, chunk_mask)

    def decode(self, codes: object) -> Tensor:
        """The rows ``codes @ atoms``, for compact ``Codes`` or dense ones of (..., n_atoms)."""
        if isinstance(codes, Codes):
            self._require_n_atoms(codes.n_atoms)
            return codes.decode(self.atoms)
        tensors.refuse_masked(codes, "codes")
        dense_codes = as_tensor(codes).to(self.weight)
        self._require_n_atoms(dense_codes.shape[-1])
        return dense_codes @ self.atoms

    def _require_n_atoms(self, n_atoms: int) -> None:
        if n_atoms != self.n_atoms:
            raise ValueError(f"the codes are for {n_atoms} atoms, but the layer has {self.n_atoms}")

    def extra_repr(self) -> str:
        return f"n_features={self.n_features}, n_atoms={self.n_atoms}, coder={self.coder!r}"


def _row_checksums(weight: Tensor) -> Tensor:
    """The sum of each row's float32 bit patterns, which no device or cast to float64 changes."""
    return weight.detach().float().view(torch.int32).sum(1)


def _as_array(x: object) -> _Array:
    """The user's rows as a dense tensor, a NumPy array or a CSR matrix."""
    if isinstance(x, Tensor):
        return x if x.layout == torch.strided else x.to_dense()
    if tensors.is_sparse(x):
        return x.tocsr()
    return np.asarray(tensors.masked_as_nan(x))


def _without_masked(mask: object, x: object) -> object:
    """The user's mask, which also hides the masked entries of ``x`` if that is an np.ma array."""
    if not isinstance(x, np.ma.MaskedArray) or not np.ma.is_masked(x):
        return mask
    is_observed = torch.from_numpy(~np.ma.getmaskarray(x))
    return is_observed if mask is None else is_observed & tensors.as_mask(mask).cpu()


def _zero_hidden(x: Tensor, mask: Tensor | None) -> Tensor:
    """``x`` with zero wherever ``mask`` is False, even if it held NaN there."""
    if mask is None:
        return x
    return torch.where(mask, x, 0)


def _as_kernel_rows(x: _Array, weight: Tensor) -> Tensor | None:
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
    if x.dtype != weight.dtype or x.dtype != working_dtype(x.dtype):
        return None
    if not (x.is_cpu and weight.is_cpu and x.is_contiguous() and weight.is_contiguous()):
        return None
    rows = x.detach()
    return rows if rows.ndim == 2 else rows[None]
