"""From a user's rows and mask to a coder's results, for the layer and for ``sparse_encode``."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base import tensors
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import holds_complex
from cdl_lightning.base.tensors import as_tensor, chunk_rows
from cdl_lightning.coders import OMP, Coder, Threshold

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

Array: TypeAlias = "Tensor | np.ndarray | csr_matrix"
"""Rows in a form that can be sliced. They become a dense tensor only one chunk at a time."""

_MOST_DEFAULT_SPARSITY = 8
# Each call of a coder prepares the atoms anew, so it gets this many of the usual chunks at once.
_CHUNKS_PER_CALL = 4
# A chunk of dense codes has at least so many rows, however many atoms there are.
_FEWEST_DENSE_ROWS = 256


def default_sparsity(n_features: int, n_atoms: int) -> int:
    """A quarter of the features or half of the atoms, whichever is less, and from 1 to 8."""
    return max(1, min(_MOST_DEFAULT_SPARSITY, n_features // 4, n_atoms // 2))


def checked_atoms(atoms: object) -> Tensor:
    """``as_atoms``, if they are all finite."""
    matrix = as_atoms(atoms)
    tensors.require_finite(matrix, what="atom")
    return matrix


def as_atoms(atoms: object) -> Tensor:
    """A user's atoms as a matrix of floats or complex numbers, in their own memory if possible."""
    tensors.refuse_masked(atoms, "atoms")
    matrix = tensors.as_real_or_complex(atoms).detach()
    if matrix.ndim != 2 or not matrix.numel():
        raise ValueError(f"atoms must be (n_atoms, n_features), got shape {tuple(matrix.shape)}")
    if not (matrix.is_floating_point() or matrix.is_complex()):
        matrix = matrix.float()
    return matrix


def checked_coder(coder: Coder | None, atoms: Tensor) -> Coder:
    """The coder, if it can serve these atoms; for None, OMP at a sparsity that suits them."""
    n_atoms, n_features = atoms.shape
    if coder is None:
        return OMP(sparsity=default_sparsity(n_features, n_atoms))
    if not callable(coder) or isinstance(coder, type):
        raise TypeError(f"coder must be an object such as OMP(sparsity=8), got {coder!r}")
    check_sizes = getattr(coder, "check", None)  # Any function can serve as a coder.
    if check_sizes:
        check_sizes(n_features, n_atoms)
    return coder


def as_array(x: object) -> Array:
    """The user's rows as a dense tensor, a NumPy array or a CSR matrix."""
    if isinstance(x, Tensor):
        return x if x.layout == torch.strided else x.to_dense()
    if tensors.is_sparse(x):
        return x.tocsr()
    return np.asarray(tensors.masked_as_nan(x))


def without_masked(mask: object, x: object) -> object:
    """The user's mask, which also hides the masked entries of ``x`` if that is an np.ma array."""
    if not isinstance(x, np.ma.MaskedArray) or not np.ma.is_masked(x):
        return mask
    is_observed = torch.from_numpy(~np.ma.getmaskarray(x))
    return is_observed if mask is None else is_observed & _checked_mask(mask, x.shape).cpu()


def _checked_mask(mask: object, x_shape: tuple[int, ...]) -> Tensor:
    """The user's mask as booleans, if it has the shape of x or of one row."""
    is_observed = tensors.as_mask(mask)
    if is_observed.shape not in (x_shape, x_shape[-1:]):
        raise ValueError(f"mask has shape {tuple(is_observed.shape)}, but x has {tuple(x_shape)}")
    return is_observed


def zero_hidden(x: Tensor, mask: Tensor | None) -> Tensor:
    """``x`` with zero wherever ``mask`` is False, even if it held NaN there."""
    if mask is None:
        return x
    return torch.where(mask, x, 0)


class Signals(NamedTuple):
    """An input of (..., n_features) as a matrix."""

    rows: Array
    mask: Tensor | None
    """Booleans of the rows' shape, on the atoms' device."""
    leading_shape: tuple[int, ...]

    @classmethod
    def of(cls, x: Array, mask: object, atoms: Tensor) -> Self:
        """``mask`` is None, or has the shape of ``x`` or of one row."""
        n_features = atoms.shape[1]
        if x.shape[-1:] != (n_features,):
            raise ValueError(f"expected rows of {n_features} features, got {tuple(x.shape)}")
        if holds_complex(x) and not atoms.is_complex():
            raise ValueError(
                "x is complex, and real atoms take only real numbers: make the layer from atoms "
                "of a complex type, or use sparse_encode"
            )
        row_mask = None
        if mask is not None:
            is_observed = _checked_mask(mask, x.shape).to(atoms.device)
            row_mask = is_observed.expand(x.shape).reshape(-1, n_features)
        return cls(x.reshape(-1, n_features), row_mask, tuple(x.shape[:-1]))

    def coded_chunks(self, coder: Coder, atoms: Tensor) -> Iterator[Codes | Tensor]:
        """The coder's result for one chunk of rows after another. No rows make one empty chunk."""
        has_groups = getattr(coder, "takes_groups", False) and len(self.leading_shape) > 1
        group_size = max(self.leading_shape[-1], 1) if has_groups else 1
        chunk_size = _rows_per_call(coder, atoms)
        chunk_size += -chunk_size % group_size  # No group is cut.

        for start in range(0, max(self.rows.shape[0], 1), chunk_size):
            stop = start + chunk_size
            mask = None if self.mask is None else self.mask[start:stop].contiguous()
            rows = as_tensor(self.rows[start:stop], atoms.dtype).to(atoms.device)
            chunk = zero_hidden(rows.contiguous(), mask)
            tensors.require_finite(chunk, first_row=start)
            if has_groups:
                chunk = chunk.unflatten(0, (len(chunk) // group_size, group_size))
                mask = None if mask is None else mask.view(chunk.shape)
            yield coder(chunk, atoms, mask)


def _rows_per_call(coder: Coder, atoms: Tensor) -> int:
    n_atoms, n_features = atoms.shape
    if isinstance(coder, Threshold):  # It prepares nothing, and its dense codes stay in cache.
        return chunk_rows(_CHUNKS_PER_CALL * n_atoms, least=_FEWEST_DENSE_ROWS)
    return _CHUNKS_PER_CALL * chunk_rows(n_features, least=n_atoms)
