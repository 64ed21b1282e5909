"""Operations that serve real and complex tensors alike, where torch's own serve only one kind.

For a real tensor, each is just torch's own operation.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def holds_complex(data: object) -> bool:
    """Whether a tensor, a sparse matrix or anything that NumPy can read has a complex type."""
    if isinstance(data, Tensor):
        return data.is_complex()
    dtype = getattr(data, "dtype", None)
    if not isinstance(dtype, np.dtype):
        dtype = np.asarray(data).dtype
    return dtype.kind == "c"


def refuse_complex(name: str, *tensors: Tensor) -> None:
    """Raise a ValueError if any tensor is complex. ``name`` says what cannot take it."""
    if any(tensor.is_complex() for tensor in tensors):
        raise ValueError(f"{name} takes only real numbers, not complex ones")


def squared_magnitudes(values: Tensor) -> Tensor:
    """``|values| ** 2``, which is real."""
    if values.is_complex():
        return values.real.square() + values.imag.square()
    return values.square()


def magnitudes_(values: Tensor) -> Tensor:
    """``|values|``, which overwrites them if they are real."""
    return values.abs() if values.is_complex() else values.abs_()


def in_double(values: Tensor) -> Tensor:
    """In float64, or in complex128 if they are complex."""
    return values.to(torch.promote_types(values.dtype, torch.float64))


def as_real_rows(rows: Tensor) -> Tensor:
    """Complex rows as real ones of twice the width, with each entry's two parts side by side."""
    if rows.is_complex():
        return torch.view_as_real(rows.resolve_conj()).flatten(-2)
    return rows


def as_complex_rows(real_rows: Tensor) -> Tensor:
    """The inverse of ``as_real_rows``."""
    return torch.view_as_complex(real_rows.unflatten(-1, (real_rows.shape[-1] // 2, 2)))


def take_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """``rows[indices]``. An embedding is faster, but has no complex gradient."""
    return rows[indices] if rows.is_complex() else F.embedding(indices, rows)


def weighted_sums(
    indices: Tensor, rows: Tensor, weights: Tensor, offsets: Tensor | None = None
) -> Tensor:
    """The sum of ``weights * rows[indices]`` over each bag, with the bags of ``embedding_bag``.

    The weights and the rows are of one type.
    """
    if not rows.is_complex():
        return F.embedding_bag(indices, rows, offsets, per_sample_weights=weights, mode="sum")
    real_rows = as_real_rows(rows)
    by_real_parts = weighted_sums(indices, real_rows, weights.real.contiguous(), offsets)
    by_imaginary_parts = weighted_sums(indices, real_rows, weights.imag.contiguous(), offsets)
    return as_complex_rows(by_real_parts) + 1j * as_complex_rows(by_imaginary_parts)
