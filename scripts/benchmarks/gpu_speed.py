"""Milliseconds for OMP on a device: the torch path, Triton, and orthogonal-matching-pursuit-gpu.

With --device cpu it compares the torch path and that package, and leaves Triton out.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import harness

import torch
from torch import Tensor

import cdl_lightning as cdl

# The solvers' relative errors must agree this closely for their times to be compared.
ERROR_TOLERANCE = 1e-3

Solver = Callable[[Tensor], Tensor]
"""From signals to their dense codes."""


class Measurement(NamedTuple):
    milliseconds: float
    relative_error: float


def peer_solver(atoms: Tensor, sparsity: int) -> Solver:
    from orthogonal_matching_pursuit_gpu import run_omp

    return lambda x: run_omp(atoms.T, x, sparsity, tol=None, normalize=False, fit_intercept=False)


@torch.no_grad()
def measure(solver: Solver, x: Tensor, atoms: Tensor) -> Measurement:
    """The best of three runs, after an untimed one whose codes give the error."""

    def solve_and_wait() -> Tensor:
        codes = solver(x)
        if x.is_cuda:
            torch.cuda.synchronize()
        return codes

    codes = solve_and_wait()
    seconds = harness.best_of(3, solve_and_wait).seconds
    return Measurement(1e3 * seconds, float((x - codes @ atoms).norm() / x.norm()))


def time_solvers(
    shape: harness.OmpShape, device: str, backends: list[str], has_peer: bool
) -> list[float]:
    """The milliseconds of each of our backends, and then of the peer if it is installed."""
    problem = harness.gaussian_problem(shape.n_features, shape.n_atoms, shape.n_signals)
    x = problem.x.to(device)
    atoms = problem.atoms.to(device)
    solvers: list[Solver] = [
        cdl.DictionaryLayer.from_atoms(atoms, cdl.OMP(shape.sparsity, backend=backend))
        for backend in backends
    ]
    if has_peer:
        solvers.append(peer_solver(atoms, shape.sparsity))

    measurements = [measure(solver, x, atoms) for solver in solvers]
    errors = tuple(measurement.relative_error for measurement in measurements)
    assert max(errors) - min(errors) < ERROR_TOLERANCE, f"the answers differ: {errors}"
    return [measurement.milliseconds for measurement in measurements]


def main() -> None:
    device = harness.options(__doc__, data=False, device="cuda").device
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    print(torch.cuda.get_device_name() if device == "cuda" else "No GPU is used.")

    backends = ["torch"]
    if device == "cuda" and find_spec("triton"):
        backends.append("triton")
    has_peer = find_spec("orthogonal_matching_pursuit_gpu") is not None
    peer_columns = ["the package", "package / our best"] if has_peer else []

    table = harness.Table("features, atoms, s, signals", *backends, *peer_columns)
    for shape in harness.OMP_SHAPES:
        times = time_solvers(shape, device, backends, has_peer)
        if has_peer:
            *our_times, peer_time = times
            table.add(shape, *our_times, peer_time, peer_time / min(our_times))
        else:
            table.add(shape, *times)


if __name__ == "__main__":
    main()
