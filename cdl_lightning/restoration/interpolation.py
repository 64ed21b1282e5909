"""Filling the gaps of a plane smoothly, without a dictionary."""

import torch
import torch.nn.functional as F
from torch import Tensor

# At each scale the gaps are averaged with their neighbours so often, towards a harmonic fill.
_SMOOTHING_STEPS = 8


def smooth_fill(weighted_values: Tensor, weights: Tensor, fallback: Tensor) -> Tensor:
    """Push-pull interpolation: gaps take their values from a half-size plane, filled likewise.

    Args:
        weighted_values: A plane of two or three sides: each value times its weight.
        weights: From 0 in a gap to 1 where the value is observed.
        fallback: The value to fill in if nothing at all is observed.
    """
    if weighted_values.numel() == 1:
        return torch.where(weights > 0, weighted_values / weights, fallback)

    # Sum blocks of side 2, and scale down any block whose weight exceeds 1.
    block_values = _block_sums(weighted_values)
    block_weights = _block_sums(weights)
    half_size = smooth_fill(
        block_values / block_weights.clamp_min(1), block_weights.clamp_max(1), fallback
    )

    mode = "trilinear" if weights.ndim == 3 else "bilinear"
    guess = F.interpolate(half_size[None, None], weights.shape, mode=mode)[0, 0]
    for _ in range(_SMOOTHING_STEPS):
        guess = _neighbourhood_means(weighted_values + (1 - weights) * guess)
    return weighted_values + (1 - weights) * guess


def _block_sums(plane: Tensor) -> Tensor:
    """The sums over blocks of side 2. A side of odd length is padded with zeros."""
    padding = [amount for side in reversed(plane.shape) for amount in (0, side % 2)]
    pool = F.avg_pool3d if plane.ndim == 3 else F.avg_pool2d
    return pool(F.pad(plane[None], padding), kernel_size=2, divisor_override=1)[0]


def _neighbourhood_means(plane: Tensor) -> Tensor:
    """The mean over the box of side 3 around each pixel. The plane's border is repeated."""
    padded = F.pad(plane[None], (1, 1) * plane.ndim, "replicate")
    pool = F.avg_pool3d if plane.ndim == 3 else F.avg_pool2d
    return pool(padded, kernel_size=3, stride=1)[0]
