"""Telling whether two rows are the same."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def fingerprints(raw: Tensor) -> Tensor:
    """A 64-bit hash of each row, the same whether its values come as float32 or float64."""
    bits = (raw.float() + 0.0).nan_to_num(torch.inf).contiguous().numpy().view(np.uint32)
    columns = np.arange(raw.shape[1], dtype=np.uint64) << np.uint64(32)
    mixed = bits + columns
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's constants
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(multiplier)
    return torch.from_numpy((mixed ^ (mixed >> np.uint64(32))).sum(1).view(np.int64))
