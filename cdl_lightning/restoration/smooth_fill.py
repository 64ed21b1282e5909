"""Filling gaps smoothly from their rims."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def smooth_fill(total: Tensor, weight: Tensor, level: Tensor) -> Tensor:
    """Push and pull: each gap takes the value of a half-size image, filled in the same way.

    ``total`` is the values times their ``weight``; ``level`` serves if nothing is known at all.
    """
    if total.numel() == 1:
        return torch.where(weight > 0, total / weight, level)
    half = F.avg_pool2d(torch.stack([total, weight]), 2, ceil_mode=True, divisor_override=1)
    coarse = smooth_fill(half[0] / half[1].clamp_min(1), half[1].clamp_max(1), level)
    guess = F.interpolate(coarse[None, None], total.shape, mode="bilinear")[0]
    for _ in range(8):  # Averaging with the neighbours brings the gaps towards a harmonic fill.
        guess = F.avg_pool2d(F.pad(total + (1 - weight) * guess, (1, 1, 1, 1), "replicate"), 3, 1)
    return total + (1 - weight) * guess[0]
