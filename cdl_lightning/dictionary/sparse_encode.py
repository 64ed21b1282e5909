"""Sparse codes on a user's own atoms, from NumPy arrays to NumPy arrays."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import as_real_rows, holds_complex
from cdl_lightning.base.tensors import require_finite
from cdl_lightning.coders import Coder
from cdl_lightning.dictionary.coding import (
    Array,
    Signals,
    as_array,
    as_atoms,
    checked_coder,
    without_masked,
)

_SINGLE_TENSOR_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.complex64)
_SINGLE_ARRAY_TYPES = (np.float16, np.float32, np.complex64)


def sparse_encode(
    x: object, atoms: object, coder: Coder | None = None, mask: object = None
) -> ndarray:
    """Dense codes z of (..., n_atoms), such that ``z @ atoms`` approximates ``x``.

    The atoms may have any length. A greedy coder chooses among them as if they had length 1. The
    penalty of a lasso, and a threshold, apply to the values on the atoms as they are. The codes are
    in float32 if both arrays are, and otherwise in float64. If either array is complex, so are the
    codes, in complex64 or complex128.

    >>> import cdl_lightning as cdl
    >>> cdl.sparse_encode([[1.0, 6.0]], [[4.0, 0.0], [0.0, 2.0]], cdl.OMP(1))
    array([[0., 3.]])

    Args:
        x: An array, a tensor or a sparse matrix of (..., n_features).
        atoms: (n_atoms, n_features). None of them may be zero.
        coder: By default OMP, with a sparsity of at most 8 that suits the sizes.
        mask: True where an entry is observed, in the shape of ``x`` or of one row.
    """
    rows = as_array(x)
    dictionary = as_atoms(atoms).cpu()
    dictionary = dictionary.to(_type_of_codes(rows, as_array(atoms)))
    coder = checked_coder(coder, dictionary)
    signals = Signals.of(rows, without_masked(mask, x), dictionary)

    lengths = _checked_lengths(dictionary)
    is_rescaled = getattr(coder, "needs_unit_atoms", True)  # Any function can serve as a coder.
    if is_rescaled:
        dictionary = dictionary / lengths[:, None]

    # NumPy's zeros are not written until they are used, and sparse codes use few of them.
    codes = np.zeros((*signals.leading_shape, len(dictionary)), dictionary.numpy().dtype)
    remaining = torch.from_numpy(codes).view(-1, len(dictionary))
    with torch.no_grad():
        for part in signals.coded_chunks(coder, dictionary):
            _write(part, lengths if is_rescaled else None, out=remaining[: len(part)])
            remaining = remaining[len(part) :]
    return codes


def _type_of_codes(*arrays: Array) -> torch.dtype:
    is_single = all(map(_fits_single_precision, arrays))
    if any(map(holds_complex, arrays)):
        return torch.complex64 if is_single else torch.complex128
    return torch.float32 if is_single else torch.float64


def _fits_single_precision(array: Array) -> bool:
    """Whether it holds floats of at most single precision."""
    if isinstance(array, Tensor):
        return array.dtype in _SINGLE_TENSOR_TYPES
    return array.dtype.type in _SINGLE_ARRAY_TYPES


def _checked_lengths(atoms: Tensor) -> Tensor:
    """The atoms' lengths, which also show in the same pass whether one is zero or not finite."""
    real_atoms = as_real_rows(atoms)
    # The squares of a float32 may lie outside its range.
    lengths = torch.linalg.vector_norm(real_atoms, dim=1, dtype=torch.float64).to(real_atoms.dtype)
    if not np.isfinite(lengths.numpy()).all():
        require_finite(atoms, what="atom")
    if not lengths.numpy().all():
        raise ValueError(f"atom {int(lengths.argmin())} is zero, so it has no direction: remove it")
    return lengths


def _write(codes: Codes | Tensor, lengths: Tensor | None, out: Tensor) -> None:
    """Put the codes into the zeros ``out``, divided by any ``lengths`` of their atoms."""
    if isinstance(codes, Tensor):
        out.copy_(codes if lengths is None else codes / lengths)
        return
    values = codes.values if lengths is None else codes.values / lengths.take(codes.indices)
    out.scatter_add_(1, codes.indices, values)
