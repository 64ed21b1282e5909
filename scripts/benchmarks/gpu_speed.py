"""Milliseconds for OMP on a device: the torch path, Triton, and orthogonal-matching-pursuit-gpu.

With --device cpu it compares the torch path and that package, and leaves Triton out.
"""

from __future__ import annotations

from collections.abc import Callable

import harness

import torch
from orthogonal_matching_pursuit_gpu import run_omp

import cdl_lightning as cdl


def measure(
    solve: Callable[[], torch.Tensor], x: torch.Tensor, atoms: torch.Tensor
) -> tuple[float, float]:
    """The time and the relative error."""

    def finished() -> torch.Tensor:
        z = solve()
        if x.is_cuda:
            torch.cuda.synchronize()
        return z

    z = finished()
    return 1e3 * harness.best_of(3, finished)[1], float((x - z @ atoms).norm() / x.norm())


def main() -> None:
    device = harness.options(__doc__, data=False, device="cuda").device
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    backends = ["torch", "triton"] if device == "cuda" else ["torch"]
    print(torch.cuda.get_device_name() if device == "cuda" else "No GPU is used.")
    table = harness.Table(
        "features, atoms, s, signals", *backends, "the package", "package / our best"
    )
    for m, n, s, n_signals in harness.OMP_SHAPES:
        x, atoms = (t.to(device) for t in harness.gaussian_problem(m, n, n_signals))
        solvers = [cdl.DictionaryLayer.from_atoms(atoms, cdl.OMP(s, backend=b)) for b in backends]
        solvers.append(
            lambda x, d=atoms.T, s=s: run_omp(
                d, x, s, tol=None, normalize=False, fit_intercept=False
            )
        )
        with torch.no_grad():
            times, errors = zip(
                *(measure(lambda f=f, x=x: f(x), x, atoms) for f in solvers), strict=True
            )
        assert max(errors) - min(errors) < 1e-3, f"the answers differ: {errors}"
        table.add((m, n, s, n_signals), *times, times[-1] / min(times[:-1]))


if __name__ == "__main__":
    main()
