"""Runs kernels on torch's own threads.

After each torch operation its OpenMP threads spin for some milliseconds. A second pool would
compete with them for the cores, so the work goes to the same team. Numba's threading layers,
which abort after a fork or under two calling threads, are never started.
"""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

Spans = Iterator[tuple[int, int]]

_IMPORTING_PROCESS = os.getpid()
_TeamFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# About 100 microseconds of multiply-adds: less than this does not pay for waking a thread.
_WORK_PER_THREAD = 3_000_000


def share(
    work: Callable[[Spans], None], n_items: int, grain: int, cost: float, unit: int | None = None
) -> None:
    """Call ``work(spans)`` once in each thread; the threads draw from one queue of spans.

    Spans are ``(start, stop)`` pairs of ``grain`` items. ``cost`` is the job's multiply-adds.
    With a ``unit``, which divides ``grain``, spans shrink by whole units until they are even.
    """
    unit = unit or grain
    n_spans = -(-n_items // grain)
    n_units = -(-n_items // unit)
    starts = [unit * (n_units * span // n_spans) for span in range(n_spans)]
    queue = list(itertools.pairwise([*starts, n_items]))
    spans = iter(queue)
    team_size = min(n_threads(cost), len(queue))
    if team_size <= 1:
        return work(spans)
    errors: list[BaseException] = []

    def member(_: object) -> None:
        try:
            work(spans)
        except BaseException as error:  # Ctrl-C too: an exception cannot cross the C frames.
            errors.append(error)
            queue.clear()

    if start_team := _openmp_entry():
        start_team(_TeamFunction(member), None, team_size, 0)
    else:
        with ThreadPoolExecutor(team_size) as pool:
            pool.map(member, range(team_size))
    if errors:
        raise errors[0]


def n_threads(cost: float) -> int:
    """How many threads a job of so many multiply-adds is worth."""
    return max(1, int(min(count(), cost / _WORK_PER_THREAD)))


def count() -> int:
    """Torch's thread setting; 1 in a forked child, where the parent's team no longer exists."""
    return torch.get_num_threads() if os.getpid() == _IMPORTING_PROCESS else 1


@functools.cache
def _openmp_entry() -> Callable[..., None] | None:
    """The function behind ``#pragma omp parallel`` in the runtime that torch links, if any."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
