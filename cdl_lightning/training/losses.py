"""NT-Xent and the reconstruction loss."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes, summing_by_atom
from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.tensors import unit_rows, working_dtype

# Sparse products beat dense ones for codes of up to this many slots, or this share of the atoms.
_MOST_SPARSE_SLOTS = 32
_MOST_SPARSE_SHARE = 1 / 8


def nt_xent(
    z1: Tensor | Codes, z2: Tensor | Codes, temperature: float = 0.5, *, ranks: Ranks = ALONE
) -> Tensor:
    """NT-Xent: the mean over all views i of ``-log softmax_k(cos(i, k) / temperature)[j]``.

    Here j is the other view of i, and k runs over every view but i. An all-zero code has cosine 0
    with everything, and no gradient.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> round(float(cdl.nt_xent(torch.eye(2), torch.eye(2), temperature=1.0)), 4)
    0.5514

    Args:
        z1: The codes of one view of each sample: dense, or compact as ``layer.sparse`` gives
            them, which is faster.
        z2: Those of the other views, in the same form and order.
        temperature: Lower values weigh the hardest negatives more.
        ranks: The processes of a run, if the views of all of them are to be negatives.
    """
    _require_pairs(z1, z2, ranks)
    temperature = checks.positive("temperature", temperature)
    if isinstance(z1, Codes) and isinstance(z2, Codes):
        with torch.autocast(z1.values.device.type, enabled=False):
            return _contrast_codes(z1, z2, temperature, ranks)
    if not (isinstance(z1, Tensor) and isinstance(z2, Tensor)):
        raise TypeError("z1 and z2 must both be tensors, or both be Codes")
    with torch.autocast(z1.device.type, enabled=False):
        views = unit_rows(torch.cat([z1, z2]).to(working_dtype(z1.dtype)))
        return _contrast_unit_rows(views, temperature, ranks)


def _require_pairs(z1: Tensor | Codes, z2: Tensor | Codes, ranks: Ranks) -> None:
    first, second = (_dense_shape(z) for z in (z1, z2))
    if len(first) != 2 or first != second:
        raise ValueError(f"z1 and z2 must be matrices of one shape, got {first} and {second}")
    refuse_complex("NT-Xent", *(z.values if isinstance(z, Codes) else z for z in (z1, z2)))
    if len(z1) * ranks.size < 2:
        raise ValueError(f"NT-Xent needs at least 2 rows to contrast, got {len(z1)}")


def _dense_shape(z: Tensor | Codes) -> tuple[int, ...]:
    if isinstance(z, Codes):
        return (*z.values.shape[:-1], z.n_atoms)
    return tuple(z.shape)


def _contrast_codes(z1: Codes, z2: Codes, temperature: float, ranks: Ranks) -> Tensor:
    if z1.values.shape != z2.values.shape:  # One of them has more slots.
        return nt_xent(z1.to_dense(), z2.to_dense(), temperature, ranks=ranks)
    values = torch.cat([z1.values, z2.values])
    values = unit_rows(values.to(working_dtype(values.dtype)))
    unit_codes = Codes(torch.cat([z1.indices, z2.indices]), values, z1.n_atoms)
    is_wide = values.shape[1] > max(_MOST_SPARSE_SLOTS, _MOST_SPARSE_SHARE * z1.n_atoms)
    if is_wide or ranks.size > 1:
        return _contrast_unit_rows(unit_codes.to_dense(), temperature, ranks)
    return _SparseContrast.apply(values, unit_codes.indices, z1.n_atoms, temperature)


def _contrast_unit_rows(views: Tensor, temperature: float, ranks: Ranks) -> Tensor:
    cosines = views @ ranks.gather(views).T
    return contrast(cosines, temperature, first_column=ranks.index * len(views))


def contrast(
    cosines: Tensor, temperature: float, first_column: int = 0, reduction: str = "mean"
) -> Tensor:
    """NT-Xent from the cosines of 2K views (rows) with all candidates (columns).

    The views themselves are the columns from ``first_column`` on. A view's positive is K rows away.
    """
    columns = torch.arange(len(cosines), device=cosines.device) + first_column
    positives = columns.roll(len(columns) // 2)
    logits = cosines / temperature
    logits.diagonal(first_column).fill_(-torch.inf)  # A view is not its own negative.
    return F.cross_entropy(logits, positives, reduction=reduction)


class _ContrastContext(Protocol):
    saved_tensors: tuple[Tensor, ...]
    n_atoms: int
    temperature: float

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _SparseContrast(torch.autograd.Function):
    """NT-Xent of n unit codes Z at temperature T, with sparse products in both directions.

    The logits are ``Z Z' / T``. Let P be their softmax, less 1 at each row's positive. Then the
    loss has the gradient ``P / n`` in the logits, and ``(P + P') Z / (n T)`` in Z. Of that, only
    the entries on the codes' supports are needed.
    """

    @staticmethod
    def forward(
        ctx: _ContrastContext, values: Tensor, indices: Tensor, n_atoms: int, temperature: float
    ) -> Tensor:
        n_views = len(values)
        transposed = values.new_zeros(n_atoms, n_views).scatter_add_(0, indices.T, values.T)
        logits = Codes(indices, values / temperature, n_atoms).decode(transposed)
        logits.diagonal().fill_(-torch.inf)
        log_probabilities = logits.log_softmax(1)
        views = torch.arange(n_views, device=values.device)
        positives = views.roll(n_views // 2)
        ctx.save_for_backward(values, indices, log_probabilities, views, positives)
        ctx.n_atoms = n_atoms
        ctx.temperature = temperature
        return -log_probabilities[views, positives].mean()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _ContrastContext, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, indices, log_probabilities, views, positives = ctx.saved_tensors
        errors = log_probabilities.exp()
        errors[views, positives] -= 1
        symmetric_errors = errors + errors.T.contiguous()
        by_atom = summing_by_atom(indices, ctx.n_atoms)(values, symmetric_errors)
        scale = loss_gradient * (1 / (ctx.temperature * len(values)))
        return by_atom.T.gather(1, indices) * scale, None, None, None


def reconstruction_loss(x: Tensor, mask: Tensor | None, codes: Codes, atoms: Tensor) -> Tensor:
    """The mean over the rows of ``||x - z D||^2 / ||x||^2``, on the observed entries.

    At a least-squares code the gradient through z vanishes, so z is held fixed.
    """
    x = x.to(working_dtype(atoms.dtype))
    fixed_codes = Codes(codes.indices, codes.values.detach(), codes.n_atoms)
    residual = x - fixed_codes.decode(atoms.to(x))
    if mask is not None:
        x = x * mask
        residual = residual * mask
    energies = x.square().sum(1)
    weights = torch.where(energies > 0, 1 / energies, 0)
    return (residual.square().sum(1) * weights).mean()
