"""Statistics of columns, in which NaN is a missing entry."""

import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows


def without_wild_cells(x: Tensor) -> Tensor:
    """NaN for cells that lie beyond a column's bulk by more than three times its range.

    The bulk leaves out a hundredth of the cells at either end, and three or more. A column that
    is mostly one value has rare large ones by nature, and gets a hundred times its range.
    """
    n_out = max(len(x) // 100, min(3, len(x) // 10))
    high = x.nan_to_num(-torch.inf).topk(n_out + 1, dim=0, sorted=False).values.amin(0)
    low = -(-x).nan_to_num(-torch.inf).topk(n_out + 1, dim=0, sorted=False).values.amin(0)
    is_sparse = ((x == low) | (x == high)).sum(0) > len(x) / 2
    reach = torch.where(high > low, torch.where(is_sparse, 100, 3) * (high - low), torch.inf)
    return x.masked_fill((x > high + reach) | (x < low - reach), torch.nan)


def shortened(x: Tensor, times: float = 5) -> Tensor:
    """Rows cut back to ``times`` the median length, so that no wild one outweighs the rest."""
    lengths = x.norm(dim=1, keepdim=True)
    longest = times * lengths.median()
    return x * (longest / lengths).clamp_max(1) if longest > 0 else x


def column_moments(raw: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation, without wild cells; exactly 0 if constant."""
    x = without_wild_cells(raw).double()
    mean = x.nanmean(0).nan_to_num()
    spread = (x - mean).square_().nanmean(0).nan_to_num().sqrt()
    return mean, torch.where(spread > 1e-13 * mean.abs(), spread, 0)


def has_mixed_units(raw: Tensor) -> bool:
    """Whether the widest column spreads over five times as far as the lower quartile's."""
    spread = column_moments(raw)[1]
    spread = spread[spread > 0]
    return bool(len(spread) and spread.max() > 5 * spread.quantile(0.25, interpolation="lower"))


def principal_axes(x: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The leading eigenvectors (as rows) and eigenvalues of ``x.T @ x / len(x)``."""
    wide = x.shape[1] > len(x)  # Then the smaller matrix x @ x.T has the same spectrum.
    values, vectors = torch.linalg.eigh((x @ x.T if wide else x.T @ x).double() / len(x))
    keep = (values > 1e-6 * values[-1]).nonzero()[:, 0].flip(0)[:most]
    axes = vectors.T[keep].to(x)
    return unit_rows(axes @ x) if wide else axes, values[keep].to(x)
