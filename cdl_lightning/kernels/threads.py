"""Runs kernels on torch's own threads.

After each torch operation its OpenMP threads spin for some milliseconds. A second pool would
compete with them for the cores, so the work goes to the same team. Numba's threading layers,
which abort after a fork or under two calling threads, are never started.
"""

import ctypes
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

Spans = Iterator[tuple[int, int]]
"""The ``(start, stop)`` ranges of items that one thread is to work on."""

_IMPORTING_PROCESS = os.getpid()
_TeamFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# About 100 microseconds of multiply-adds: less than this does not pay for waking a thread.
_WORK_PER_THREAD = 3_000_000


def share(
    work: Callable[[Spans], None], n_items: int, grain: int, cost: float, unit: int | None = None
) -> None:
    """Divide items among as many threads as the job is worth, and wait for them.

    Args:
        work: Called once in each thread, with an iterator over one queue of spans that all share.
        n_items: The number of items, which the spans cover.
        grain: The number of items in a span.
        cost: The number of multiply-adds in the whole job.
        unit: A divisor of ``grain``. Spans shrink by whole units until they are about equally long.
    """
    queue = _cut_into_spans(n_items, grain, unit or grain)
    spans = iter(queue)
    team_size = min(n_threads(cost), len(queue))
    if team_size <= 1:
        work(spans)
        return

    errors: list[BaseException] = []

    def member(_: object) -> None:
        try:
            work(spans)
        except BaseException as error:  # Ctrl-C too: an exception cannot cross the C frames.
            errors.append(error)
            queue.clear()

    _run_team(member, team_size)
    if errors:
        raise errors[0]


def n_threads(cost: float) -> int:
    """How many threads a job of ``cost`` multiply-adds is worth."""
    return max(1, int(min(count(), cost / _WORK_PER_THREAD)))


def count() -> int:
    """Torch's number of threads, or 1 in a forked child, which has lost its parent's team."""
    if os.getpid() != _IMPORTING_PROCESS:
        return 1
    return torch.get_num_threads()


def _cut_into_spans(n_items: int, grain: int, unit: int) -> list[tuple[int, int]]:
    n_spans = math.ceil(n_items / grain)
    n_units = math.ceil(n_items / unit)
    starts = [unit * (n_units * span // n_spans) for span in range(n_spans)]
    return list(itertools.pairwise([*starts, n_items]))


def _run_team(member: Callable[[object], None], team_size: int) -> None:
    """Call ``member`` in each of ``team_size`` threads, which are OpenMP's if torch has them."""
    start_team = _openmp_entry()
    if start_team is None:
        with ThreadPoolExecutor(team_size) as pool:
            pool.map(member, range(team_size))
    else:
        start_team(_TeamFunction(member), None, team_size, 0)


@functools.cache
def _openmp_entry() -> Callable[..., None] | None:
    """The function behind ``#pragma omp parallel`` in the runtime that torch links, if any."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
