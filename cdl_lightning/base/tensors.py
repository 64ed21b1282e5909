"""Users' arrays as tensors, and the operations on rows that every part needs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")
# Squares of larger values would overflow float32, in which training runs.
LARGEST_VALUE = 1e16
_CHUNK_NUMBERS = 2**21


def as_tensor(data: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Share memory where torch can; copy reversed, read-only and byte-swapped arrays."""
    if not isinstance(data, Tensor):
        array = data.toarray() if is_sparse(data) else np.asarray(data)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"expected real numbers, got an array of {array.dtype}")
        data = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if data.is_complex():
        raise ValueError(f"expected real numbers, got a tensor of {data.dtype}")
    return data if dtype is None else data.to(dtype)


def as_mask(mask: Any) -> Tensor:
    """Booleans, from booleans or from zeros and ones."""
    mask = as_tensor(mask)
    if mask.dtype != torch.bool and not is_traced():
        others = mask[(mask != 0) & (mask != 1)]
        if len(others):
            raise ValueError(
                f"mask holds {float(others[0]):g}, but it is no weight: give True or 1 where an "
                "entry is observed, and False or 0 where it is hidden"
            )
    return mask.bool()


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Coders and losses compute in float32, or in float64 when given it."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_traced() -> bool:
    """Whether a compiler or an exporter is recording, so that no tensor's values can be read."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps ``torch.compile`` out of a driver of kernels, whose buffers it would take for values.

    ``torch.compiler.disable`` alone would import the compiler as soon as it is applied.
    """

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*arguments, **keywords)
        return function(*arguments, **keywords)

    return call


def unit_rows(rows: Tensor) -> Tensor:
    """Rows scaled to length 1. A zero row stays zero, and its gradient is zero too."""
    norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows * (1 / torch.where(norms > 0, norms, torch.inf))


def chunk_rows(row_size: int, least: int = 1) -> int:
    """How many rows to work on at once, if each takes ``row_size`` numbers."""
    return max(least, _CHUNK_NUMBERS // max(row_size, 1))


def class_means(x: Tensor, targets: Tensor) -> Tensor:
    """The mean row of each class number; zero for a class with no rows."""
    sizes = targets.bincount()
    sums = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, targets, x)
    return sums / sizes.clamp_min(1)[:, None]


def nearest(
    queries: Tensor, points: Tensor, k: int, *, signed: bool = True, skip_self: bool = False
) -> tuple[Tensor, Tensor]:
    """Each query's ``k`` largest inner products with the ``points``, and those points' numbers.

    With ``signed=False`` absolute values count. With ``skip_self``, query i is point i.
    """
    # topk of a whole row is slow, so the k best groups of columns are found first.
    n_groups = max(-(-len(points) // 32), min(len(points), 4 * k))
    columns = torch.nn.functional.pad(points, (0, 0, 0, -len(points) % n_groups))
    offsets = torch.arange(0, len(columns), n_groups, device=points.device)
    step, found = chunk_rows(len(columns)), []
    # One buffer: fresh ones, between the small results, would fragment the heap.
    buffer = queries.new_empty(min(len(queries), step), len(columns))
    for number, block in enumerate(queries.split(step)):
        products = torch.mm(block, columns.T, out=buffer[: len(block)])
        products = products if signed else products.abs_()
        products[:, len(points) :] = -torch.inf
        if skip_self:
            products.diagonal(number * step).fill_(-torch.inf)
        groups = products.view(len(block), len(offsets), n_groups).amax(1).topk(k).indices
        candidates = (groups[:, :, None] + offsets).flatten(1)
        values, which = products.gather(1, candidates).topk(k)
        found.append((values, candidates.gather(1, which)))
    return torch.cat([values for values, _ in found]), torch.cat([index for _, index in found])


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
    bad = (raw.to(working_dtype(raw.dtype)).abs() > LARGEST_VALUE).nonzero()
    if len(bad):
        row, column = bad[0].tolist()
        name = repr(columns[column]) if columns else column
        raise ValueError(
            f"row {first_row + row}, column {name} is {float(raw[row, column]):g}: values must be "
            f"finite and within {LARGEST_VALUE:g}; leave it empty (NaN) if it is unknown"
        )


def is_sparse(x: Any) -> bool:
    return hasattr(x, "tocsr")
