"""Filling the gaps of a plane smoothly, without a dictionary."""

import torch
import torch.nn.functional as F
from torch import Tensor

# At each scale the gaps are averaged with their neighbours so often, towards a harmonic fill.
_SMOOTHING_STEPS = 8


def smooth_fill(weighted_values: Tensor, weights: Tensor, fallback: Tensor) -> Tensor:
    """Push-pull interpolation: gaps take their values from a half-size plane, filled likewise.

    Args:
        weighted_values: (height, width), each value times its weight.
        weights: From 0 in a gap to 1 where the value is observed.
        fallback: The value to fill in if nothing at all is observed.
    """
    if weighted_values.numel() == 1:
        return torch.where(weights > 0, weighted_values / weights, fallback)

    # Sum blocks of 2 x 2, and scale down any block whose weight exceeds 1.
    block_values, block_weights = F.avg_pool2d(
        torch.stack([weighted_values, weights]), 2, ceil_mode=True, divisor_override=1
    )
    half_size = smooth_fill(
        block_values / block_weights.clamp_min(1), block_weights.clamp_max(1), fallback
    )

    guess = F.interpolate(half_size[None, None], weighted_values.shape, mode="bilinear")[0]
    for _ in range(_SMOOTHING_STEPS):
        filled = weighted_values + (1 - weights) * guess
        guess = F.avg_pool2d(F.pad(filled, (1, 1, 1, 1), "replicate"), kernel_size=3, stride=1)
    return weighted_values + (1 - weights) * guess[0]
