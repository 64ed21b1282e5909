"""Random streams named by what they are for, so that a resumed run draws the same numbers."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from cdl_lightning.base import checks

_GLOBAL_STREAM = threading.RLock()


def seed_from(random_state: Any) -> int:
    """As scikit-learn takes it; but None is fresh entropy, and leaves NumPy's own stream alone."""
    if random_state is None or hasattr(random_state, "randint"):
        return int((random_state or np.random.RandomState()).randint(2**31))
    return checks.whole("random_state", random_state, 0)


def numpy_stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])


def torch_stream(
    seed: int, purpose: str, *position: int, device: torch.device | str = "cpu"
) -> torch.Generator:
    state = numpy_stream(seed, purpose, *position).integers(2**63)
    return torch.Generator(device).manual_seed(int(state))


@contextmanager
def seeded(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """For users' code, which draws from torch's global stream: it is seeded, and then put back."""
    device = torch.device(device)
    gpus = [device] if device.type == "cuda" else []
    with _GLOBAL_STREAM, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield
