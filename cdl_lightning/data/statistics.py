"""Statistics of columns that a few extreme cells or rows cannot upset, and principal axes."""

from typing import NamedTuple

import torch
from torch import Tensor

from cdl_lightning.base.complex_numbers import in_double
from cdl_lightning.base.tensors import unit_rows

# A cell is wild if it lies beyond its column's bulk by this many times the bulk's range.
_WILD_DISTANCE = 3
# A column that is mostly one value has rare large ones by nature, and gets this distance instead.
_WILD_DISTANCE_IF_SPARSE = 100
# A standard deviation below this share of the mean is the rounding error of a constant column.
_ROUNDING_SPREAD = 1e-13
# Units are mixed if the widest column spreads this many times as far as the lower quartile's.
_MIXED_UNITS_RATIO = 5
# An eigenvalue below this share of the largest counts as zero.
_NEGLIGIBLE_VARIANCE = 1e-6


def without_wild_cells(x: Tensor) -> Tensor:
    """``x`` with NaN in place of each cell that lies far beyond the bulk of its column.

    The bulk leaves out a hundredth of the cells at either end, and at least three if that is no
    more than a tenth. A column whose bulk is a single value has no wild cells.
    """
    n_trimmed = max(len(x) // 100, min(3, len(x) // 10))
    high = _kth_largest(x, n_trimmed + 1)
    low = -_kth_largest(-x, n_trimmed + 1)

    is_sparse = ((x == low) | (x == high)).sum(0) > len(x) / 2
    distance_in_ranges = torch.where(is_sparse, _WILD_DISTANCE_IF_SPARSE, _WILD_DISTANCE)
    distance = torch.where(high > low, distance_in_ranges * (high - low), torch.inf)
    return x.masked_fill((x > high + distance) | (x < low - distance), torch.nan)


def _kth_largest(x: Tensor, k: int) -> Tensor:
    """The k-th largest cell of each column, where NaN counts as the smallest."""
    return x.nan_to_num(-torch.inf).topk(k, dim=0, sorted=False).values.amin(0)


def shortened(x: Tensor, times: float = 5) -> Tensor:
    """Rows cut back to ``times`` the median length, so that no wild row outweighs the others."""
    lengths = x.norm(dim=1, keepdim=True)
    max_length = times * lengths.median()
    if max_length > 0:
        return x * (max_length / lengths).clamp_max(1)
    return x


class Moments(NamedTuple):
    mean: Tensor
    spread: Tensor
    """The standard deviation, which is exactly 0 for a constant column."""


def column_moments(raw: Tensor) -> Moments:
    """Each column's mean and standard deviation in float64, without missing and wild cells."""
    x = without_wild_cells(raw).double()
    mean = x.nanmean(0).nan_to_num()
    spread = (x - mean).square_().nanmean(0).nan_to_num().sqrt()
    varies = spread > _ROUNDING_SPREAD * mean.abs()
    return Moments(mean, torch.where(varies, spread, 0))


def has_mixed_units(raw: Tensor) -> bool:
    """Whether the columns' spreads differ so much that they must be in different units."""
    spreads = column_moments(raw).spread
    spreads = spreads[spreads > 0]
    if not len(spreads):
        return False
    lower_quartile = spreads.quantile(0.25, interpolation="lower")
    return bool(spreads.max() > _MIXED_UNITS_RATIO * lower_quartile)


class PrincipalAxes(NamedTuple):
    axes: Tensor
    """Unit eigenvectors as rows, the strongest first."""
    variances: Tensor
    """Their eigenvalues."""


def principal_axes(x: Tensor, most: int) -> PrincipalAxes:
    """Up to ``most`` leading eigenvectors of ``x.mH @ x / len(x)``, with their eigenvalues.

    ``x`` is not centred here, and must have no missing entry. Axes of no variance are left out.
    """
    # For wide rows, x @ x.T is the smaller matrix. It has the same non-zero eigenvalues, and for
    # each of its eigenvectors u, u @ x points along an axis.
    is_wide = x.shape[1] > len(x)
    gram = x @ x.mH if is_wide else x.mH @ x
    eigenvalues, eigenvectors = torch.linalg.eigh(in_double(gram) / len(x))

    weakest_first = (eigenvalues > _NEGLIGIBLE_VARIANCE * eigenvalues[-1]).nonzero()[:, 0]
    leading = weakest_first.flip(0)[:most]
    axes = eigenvectors.mH[leading].to(x)
    if is_wide:
        axes = unit_rows(axes @ x)
    return PrincipalAxes(axes, eigenvalues[leading].to(x.real))
