"""Milliseconds for OMP on a device: the torch path, Triton, and orthogonal-matching-pursuit-gpu.

With --device cpu it compares the torch path and that package, and leaves Triton out.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import harness

import torch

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


def peer(atoms: torch.Tensor, sparsity: int) -> Callable[[torch.Tensor], torch.Tensor]:
    from orthogonal_matching_pursuit_gpu import run_omp

    return lambda x: run_omp(atoms.T, x, sparsity, tol=None, normalize=False, fit_intercept=False)


def main() -> None:
    device = harness.options(__doc__, data=False, device="cuda").device
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    print(torch.cuda.get_device_name() if device == "cuda" else "No GPU is used.")
    backends = ["torch", "triton"] if device == "cuda" and find_spec("triton") else ["torch"]
    has_peer = find_spec("orthogonal_matching_pursuit_gpu") is not None
    peer_columns = ["the package", "package / our best"] if has_peer else []
    table = harness.Table("features, atoms, s, signals", *backends, *peer_columns)
    for shape in harness.OMP_SHAPES:
        n_features, n_atoms, sparsity, n_signals = shape
        x, atoms = (t.to(device) for t in harness.gaussian_problem(n_features, n_atoms, n_signals))
        coders = [cdl.OMP(sparsity, backend=backend) for backend in backends]
        solvers = [cdl.DictionaryLayer.from_atoms(atoms, coder) for coder in coders]
        if has_peer:
            solvers.append(peer(atoms, sparsity))
        with torch.no_grad():
            results = [measure(partial(solve, x), x, atoms) for solve in solvers]
        times, errors = zip(*results, strict=True)
        assert max(errors) - min(errors) < 1e-3, f"the answers differ: {errors}"
        ratio = [times[-1] / min(times[:-1])] if has_peer else []
        table.add(shape, *times, *ratio)


if __name__ == "__main__":
    main()
