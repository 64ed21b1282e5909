"""Runs kernels on torch's own threads.

After each torch operation its OpenMP threads spin for some milliseconds. A second pool would
compete with them for the cores, so the work goes to the same team. Numba's threading layers,
which abort after a fork or under two calling threads, are never started.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

Spans = Iterator[tuple[int, int]]

_IMPORTING_PROCESS = os.getpid()
_TeamFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# About 100 microseconds of multiply-adds: less than this does not pay for waking a thread.
_WORK_PER_THREAD = 3_000_000


def share(work: Callable[[Spans], None], n_items: int, grain: int, cost: float) -> None:
    """Call ``work(spans)`` once in each thread; the threads draw from one queue of spans.

    Spans are ``(start, stop)`` pairs of ``grain`` items. ``cost`` is the job's multiply-adds.
    """
    queue = [(start, min(start + grain, n_items)) for start in range(0, n_items, grain)]
    spans = iter(queue)
    n_threads = min(count(), len(queue), int(cost // _WORK_PER_THREAD))
    if n_threads <= 1:
        return work(spans)
    errors: list[BaseException] = []

    def member(_: object) -> None:
        try:
            work(spans)
        except BaseException as error:  # Ctrl-C too: an exception cannot cross the C frames.
            errors.append(error)
            queue.clear()

    if start_team := _openmp_entry():
        start_team(_TeamFunction(member), None, n_threads, 0)
    else:
        with ThreadPoolExecutor(n_threads) as pool:
            pool.map(member, range(n_threads))
    if errors:
        raise errors[0]


def count() -> int:
    """Torch's thread setting; 1 in a forked child, where the parent's team no longer exists."""
    return torch.get_num_threads() if os.getpid() == _IMPORTING_PROCESS else 1


@functools.cache
def _openmp_entry() -> Callable[..., None] | None:
    """The function behind ``#pragma omp parallel`` in the runtime that torch links, if any."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
