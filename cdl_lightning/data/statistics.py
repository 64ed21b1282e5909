"""Statistics of columns, in which NaN is a missing entry."""

from __future__ import annotations

import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows


def column_moments(raw: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation over its known entries; exactly 0 if constant."""
    x = raw.double()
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
