"""Random streams named by what they are for, so that a resumed run draws the same numbers."""

from __future__ import annotations

import zlib

import numpy as np
import torch


def numpy_stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])


def torch_stream(
    seed: int, purpose: str, *position: int, device: torch.device | str = "cpu"
) -> torch.Generator:
    state = numpy_stream(seed, purpose, *position).integers(2**63)
    return torch.Generator(device).manual_seed(int(state))
