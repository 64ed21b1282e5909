"""Users' arrays as tensors, and rows of unit length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Squares of larger values would overflow float32, in which training runs.
LARGEST_VALUE = 1e16


def as_tensor(data: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Share memory where torch can; copy reversed, read-only and byte-swapped arrays."""
    if not isinstance(data, Tensor):
        array = np.asarray(data)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"expected real numbers, got an array of {array.dtype}")
        data = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if data.is_complex():
        raise ValueError(f"expected real numbers, got a tensor of {data.dtype}")
    return data if dtype is None else data.to(dtype)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Coders and losses compute in float32, or in float64 when given it."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_traced() -> bool:
    """Whether a compiler or an exporter is recording, so that no tensor's values can be read."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def unit_rows(rows: Tensor) -> Tensor:
    """Rows scaled to length 1. A zero row stays zero, and its gradient is zero too."""
    if not is_traced() and rows.requires_grad and torch.is_grad_enabled():
        return _UnitRows.apply(rows)
    norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows * (1 / torch.where(norms > 0, norms, torch.inf))


class _UnitRows(torch.autograd.Function):
    """Written out because autograd's own backward makes four times as many passes."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        scale = torch.where(norms > 0, 1 / norms, 0)
        unit = rows * scale
        ctx.save_for_backward(unit, scale)
        return unit

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        unit, scale = ctx.saved_tensors
        product = grad * unit
        along = product.sum(-1, keepdim=True)
        return torch.addcmul(grad, unit, along, value=-1, out=product).mul_(scale)


def require_finite(rows: Tensor, first_row: int = 0, what: str = "row") -> None:
    if torch.isfinite(rows.detach().sum()):  # One fast pass; only a bad sum needs a closer look.
        return
    bad = (~torch.isfinite(rows)).nonzero()
    if len(bad):
        row, column = bad[0].tolist()
        hint = "; hide missing entries with a mask" if what == "row" else ""
        raise ValueError(
            f"{what} {first_row + row}, column {column} is {float(rows.detach()[row, column])}: "
            f"values must be finite in {str(rows.dtype).removeprefix('torch.')}{hint}"
        )


def refuse_infinity(raw: Tensor, first_row: int = 0, columns: Sequence[str] | None = None) -> None:
    """In raw rows NaN is a missing entry, but infinity, or nearly that, is a mistake."""
    if not raw.numel() or float(raw.abs().amax()) <= LARGEST_VALUE:
        return
    bad = (raw.abs() > LARGEST_VALUE).nonzero()
    if len(bad):
        row, column = bad[0].tolist()
        name = repr(columns[column]) if columns else column
        raise ValueError(
            f"row {first_row + row}, column {name} is {float(raw[row, column]):g}: values must be "
            f"finite and within {LARGEST_VALUE:g}; leave it empty (NaN) if it is unknown"
        )


def is_sparse(x: Any) -> bool:
    return hasattr(x, "tocsr")
