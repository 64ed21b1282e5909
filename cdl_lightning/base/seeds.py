"""Random streams named by what they are for, so that a resumed run draws the same numbers."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

import numpy as np
import torch

from cdl_lightning.base import checks

# Torch's global stream belongs to the process, so one thread at a time seeds it and puts it back.
_GLOBAL_STREAM_LOCK = threading.RLock()


@runtime_checkable
class _RandomState(Protocol):
    """NumPy's ``RandomState``, or the module ``numpy.random`` itself."""

    def randint(self, high: int, /) -> int: ...


def seed_from(random_state: object) -> int:
    """The seed for scikit-learn's ``random_state``: a whole number, a ``RandomState`` or None.

    Unlike in scikit-learn, None takes fresh entropy, and leaves NumPy's global stream alone.
    """
    if random_state is None:
        random_state = np.random.RandomState()
    if isinstance(random_state, _RandomState):
        return int(random_state.randint(2**31))
    return checks.whole("random_state", random_state, least=0)


def numpy_stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """A generator that depends only on these arguments, and not on any earlier draws.

    Args:
        seed: The run's seed.
        purpose: What the numbers are for, such as "split".
        position: Tells apart the streams of one purpose, such as by the number of the pass.
    """
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])


def torch_stream(
    seed: int, purpose: str, *position: int, device: torch.device | str = "cpu"
) -> torch.Generator:
    """A torch generator on ``device``, seeded from the ``numpy_stream`` of the other arguments."""
    torch_seed = numpy_stream(seed, purpose, *position).integers(2**63)
    return torch.Generator(device).manual_seed(int(torch_seed))


@contextmanager
def seeded(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed torch's global streams on the CPU and on ``device``, and put them back after the block.

    This makes users' code repeatable, since it draws from those streams.
    """
    device = torch.device(device)
    gpus = [device] if device.type == "cuda" else []
    with _GLOBAL_STREAM_LOCK, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield
