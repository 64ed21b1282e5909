"""Users' arrays as tensors, and the operations on rows that every part needs."""

import cmath
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, TypeGuard, TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.complex_numbers import magnitudes_

if TYPE_CHECKING:
    from scipy.sparse import spmatrix

P = ParamSpec("P")
T = TypeVar("T")

# Squares of larger values would overflow float32, in which training runs.
LARGEST_VALUE = 1e16
# NumPy's letters for booleans, integers with and without sign, floats and complex numbers.
_NUMERIC_KINDS = "biufc"
# Work that goes chunk by chunk holds about this many numbers at once.
_CHUNK_NUMBERS = 2**21
# A chunk stays in the CPU's cache if it is cut as if there were this many copies of it.
CACHED_COPIES = 8
# ``nearest`` deals the points into buckets of at most this many.
_POINTS_PER_BUCKET = 32
# It makes at least this many buckets for each neighbour that it looks for.
_BUCKETS_PER_NEIGHBOUR = 4


def as_tensor(data: object, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor of real numbers, from a tensor, a sparse matrix or anything that NumPy can read.

    Memory is shared where torch can share it. Reversed, read-only and byte-swapped arrays are
    copied. Without ``dtype``, the numbers keep their type. A masked entry becomes NaN. Complex
    numbers are refused, unless ``dtype`` is complex.
    """
    tensor = as_real_or_complex(data)
    if tensor.is_complex() and (dtype is None or not dtype.is_complex):
        raise ValueError(f"expected real numbers, got {_type_name(tensor)}")
    if dtype is None:
        return tensor
    return tensor.to(dtype)


def as_real_or_complex(data: object) -> Tensor:
    """As ``as_tensor``, for the callers that can work with complex numbers too."""
    tensor = data if isinstance(data, Tensor) else _from_array(data)
    return tensor.resolve_conj() if tensor.is_complex() else tensor


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _from_array(data: object) -> Tensor:
    array = data.toarray() if is_sparse(data) else np.asarray(masked_as_nan(data))
    if array.dtype.kind not in _NUMERIC_KINDS:
        raise ValueError(f"expected real numbers, got an array of {array.dtype}")
    if min(array.strides, default=0) < 0:  # A reversed axis of length 1 passes for contiguous.
        array = array.copy()
    native_dtype = array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, native_dtype, ["C_CONTIGUOUS", "WRITEABLE"]))


def masked_as_nan(data: T) -> T:
    """``data``, with NaN for the masked entries of an ``np.ma`` array, or of such arrays in a list.

    NumPy's conversions drop the mask and keep the values under it, so this must come before them.
    Masked text becomes None. Input with no mask is returned as it is.
    """
    if isinstance(data, list | tuple) and _holds_masked_arrays(data):
        return cast(T, [masked_as_nan(item) for item in data])
    if not isinstance(data, np.ma.MaskedArray):
        return data
    if not np.ma.is_masked(data):
        return cast(T, data.data)
    if data.dtype.kind not in _NUMERIC_KINDS:
        return masked_as_none(data)
    float_type = data.dtype if data.dtype.kind in "fc" else np.float64
    return cast(T, np.where(data.mask, np.nan, data.data.astype(float_type, copy=False)))


def _holds_masked_arrays(items: Sequence[object]) -> bool:
    """Whether a list has a masked array in it, at any depth."""
    item_types = set(map(type, items))
    if any(issubclass(item_type, np.ma.MaskedArray) for item_type in item_types):
        return True
    if not item_types & {list, tuple}:
        return False
    return any(isinstance(item, list | tuple) and _holds_masked_arrays(item) for item in items)


def masked_as_none(values: T) -> T:
    """Labels or names, with None for the masked entries of an ``np.ma`` array."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if not np.ma.is_masked(values):
        return cast(T, values.data)
    objects = values.data.astype(object)
    objects[values.mask] = None
    return cast(T, objects)


def refuse_masked(data: object, name: str) -> None:
    """Refuse an ``np.ma`` array with masked entries, where no value may be missing."""
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise ValueError(f"{name} has masked entries (np.ma), but none may be missing")


def is_sparse(x: object) -> "TypeGuard[spmatrix]":
    """Whether ``x`` is a SciPy sparse matrix. Unlike ``issparse``, this does not import SciPy."""
    return hasattr(x, "tocsr")


def as_mask(mask: object) -> Tensor:
    """A boolean tensor, from booleans or from zeros and ones. Other values are refused."""
    refuse_masked(mask, "mask")
    tensor = as_tensor(mask)
    if tensor.dtype != torch.bool and not is_traced():
        invalid = tensor[(tensor != 0) & (tensor != 1)]
        if len(invalid):
            raise ValueError(
                f"mask holds {float(invalid[0]):g}, but it is no weight: give True or 1 where an "
                "entry is observed, and False or 0 where it is hidden"
            )
    return tensor.bool()


def mask_rows(mask: Tensor | None, rows: Tensor | slice) -> Tensor | None:
    """``mask[rows]``, or None if there is no mask."""
    return None if mask is None else mask[rows]


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which coders and losses compute: ``dtype``, in at least single precision."""
    if dtype == torch.float64:
        return torch.float64
    if dtype.is_complex:
        return torch.promote_types(dtype, torch.complex64)
    return torch.float32


def is_traced() -> bool:
    """Whether a compiler or an exporter is recording, so that no tensor's values can be read."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator that keeps ``torch.compile`` out of a function that calls compiled kernels.

    The compiler does not see that a kernel fills its output buffers, and would take them as they
    were made. ``torch.compiler.disable`` alone would import the compiler as soon as it is applied.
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
    """How many rows to work on at once if each takes ``row_size`` numbers; ``least`` or more."""
    return max(least, _CHUNK_NUMBERS // max(row_size, 1))


def consecutive_slices(lengths: Iterable[int]) -> list[slice]:
    """Slices of these lengths, each of which starts where the last one ends."""
    bounds = itertools.accumulate(lengths, initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def class_means(x: Tensor, targets: Tensor) -> Tensor:
    """The mean row of each class number in ``targets``, and zeros for a class with no rows."""
    class_sizes = targets.bincount()
    sums = x.new_zeros(len(class_sizes), x.shape[1]).index_add_(0, targets, x)
    return sums / class_sizes.clamp_min(1)[:, None]


class Nearest(NamedTuple):
    """The result of ``nearest``. Both tensors are (queries, k), with the nearest point first."""

    products: Tensor
    indices: Tensor


def nearest(
    queries: Tensor, points: Tensor, k: int, *, signed: bool = True, skip_self: bool = False
) -> Nearest:
    """Each query's ``k`` largest inner products with the ``points``, and those points' indices.

    Args:
        queries: (n_queries, n_features).
        points: (n_points, n_features).
        k: The number of neighbours.
        signed: If False, the absolute values of the products count, and are returned. Complex
            points need that.
        skip_self: Query i is point i, and must not find itself.
    """
    n_points = len(points)
    n_buckets = max(
        math.ceil(n_points / _POINTS_PER_BUCKET), min(n_points, _BUCKETS_PER_NEIGHBOUR * k)
    )
    padded_points = F.pad(points, (0, 0, 0, -n_points % n_buckets))
    chunk_size = chunk_rows(len(padded_points))
    # All chunks share one buffer. Fresh ones, between the small results, would fragment the heap.
    buffer = queries.new_empty(min(len(queries), chunk_size), len(padded_points))

    results = []
    for number, chunk in enumerate(queries.split(chunk_size)):
        products = torch.mm(chunk, padded_points.mH, out=buffer[: len(chunk)])
        if not signed:
            products = magnitudes_(products)
        products[:, n_points:] = -torch.inf
        if skip_self:
            products.diagonal(number * chunk_size).fill_(-torch.inf)
        results.append(_top_k_by_buckets(products, k, n_buckets))
    return Nearest(
        products=torch.cat([result.products for result in results]),
        indices=torch.cat([result.indices for result in results]),
    )


def _top_k_by_buckets(products: Tensor, k: int, n_buckets: int) -> Nearest:
    """The ``k`` largest entries of each row, faster than by ``topk`` of the whole row.

    Column j is in bucket ``j % n_buckets``. The k largest entries all lie in the k buckets with
    the largest maxima, so only those are searched.
    """
    offsets = torch.arange(0, products.shape[1], n_buckets, device=products.device)
    bucket_maxima = products.view(len(products), len(offsets), n_buckets).amax(1)
    best_buckets = bucket_maxima.topk(k).indices
    candidates = (best_buckets[:, :, None] + offsets).flatten(1)
    best = products.gather(1, candidates).topk(k)
    return Nearest(best.values, candidates.gather(1, best.indices))


def has_nan(x: Tensor) -> bool:
    """Whether an entry is NaN, found in one pass. Infinities of both signs count too."""
    return cmath.isnan(x.detach().sum().item())


def require_finite(rows: Tensor, first_row: int = 0, what: str = "row") -> None:
    """Raise a ValueError that names the first NaN or infinite entry, if there is one.

    Args:
        rows: A matrix, which may be a chunk of a larger one.
        first_row: The number that the message gives to the first of these rows.
        what: What the message calls a row, such as "atom".
    """
    if cmath.isfinite(rows.detach().sum().item()):  # Only a bad sum needs a closer look.
        return
    bad_entries = (~torch.isfinite(rows)).nonzero()
    if len(bad_entries):
        row, column = bad_entries[0].tolist()
        hint = "; hide missing entries with a mask" if what == "row" else ""
        raise ValueError(
            f"{what} {first_row + row}, column {column} is {rows[row, column].item()}: "
            f"values must be finite in {_type_name(rows)}{hint}"
        )


def refuse_infinity(raw: Tensor, first_row: int = 0, columns: Sequence[str] | None = None) -> None:
    """Raise a ValueError that names the first entry beyond ``LARGEST_VALUE``, if there is one.

    Args:
        raw: Raw rows, in which NaN is a missing entry and no mistake.
        first_row: The number that the message gives to the first of these rows.
        columns: The columns' names for the message, if they have any.
    """
    values = raw.detach().to(working_dtype(raw.dtype))
    if float(torch.linalg.vector_norm(values)) <= LARGEST_VALUE:  # One pass clears most rows.
        return
    bad_entries = (values.abs() > LARGEST_VALUE).nonzero()
    if len(bad_entries):
        row, column = bad_entries[0].tolist()
        name = repr(columns[column]) if columns else column
        raise ValueError(
            f"row {first_row + row}, column {name} is {raw[row, column].item():g}: values must be "
            f"finite and within {LARGEST_VALUE:g}; leave it empty (NaN) if it is unknown"
        )
