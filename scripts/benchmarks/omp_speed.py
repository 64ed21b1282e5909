"""Milliseconds to code Gaussian float32 signals, the Gram matrix included; best of three, warm.

--sweep 1 adds odd shapes on a kept layer, against SPAMS only.
"""

from __future__ import annotations

from statistics import geometric_mean
from typing import Any

import harness

import dictlearn
import numpy as np
import spams
import torch
from scipy import sparse
from sklearn.decomposition import sparse_encode

import cdl_lightning as cdl

SWEEP = [
    (2, 3, 1, 100000),
    (8, 16, 3, 100000),
    (13, 37, 4, 50000),
    (33, 65, 16, 20000),
    (64, 256, 1, 50000),
    (64, 256, 32, 10000),
    (128, 129, 60, 3000),
    (256, 512, 128, 500),
    (2048, 10, 3, 10000),
    (1000, 100, 20, 5000),
    (64, 8192, 8, 4000),
    (32, 14000, 4, 2000),
    (504, 1520, 10, 32),
    (64, 256, 8, 100),
]
FEW = [
    (64, 256, 8, 1),
    (64, 256, 8, 10),
    (256, 1024, 32, 4),
    (504, 1520, 10, 1),
    (504, 1520, 10, 3),
    (504, 1520, 40, 1),
    (768, 4096, 16, 2),
]
MASKED = [(64, 256, 8, 10000), (504, 1520, 5, 256), (504, 1520, 40, 256)]


def ours(
    x: torch.Tensor, atoms: torch.Tensor, s: int, mask: torch.Tensor | None = None
) -> cdl.Codes:
    return cdl.DictionaryLayer.from_atoms(atoms, cdl.OMP(s)).encode(x, mask)


def with_spams(
    x: torch.Tensor, atoms: torch.Tensor, s: int, mask: torch.Tensor | None = None
) -> Any:
    # Without eps and lambda1, SPAMS returns all zeros in some processes.
    settings = {"L": s, "eps": 0.0, "lambda1": 0.0, "numThreads": torch.get_num_threads()}
    if mask is None:
        return spams.omp(x.numpy().T, atoms.numpy().T, **settings).T
    return spams.ompMask(x.numpy().T, atoms.numpy().T, mask.numpy().T, **settings).T


def error(codes: Any, x: torch.Tensor, atoms: torch.Tensor, mask: Any = 1) -> float:
    if isinstance(codes, cdl.Codes):
        estimate = codes.decode(atoms)
    else:
        estimate = torch.from_numpy(sparse.csr_array(codes) @ atoms.numpy())
    return float(((x - estimate) * mask).norm() / (x * mask).norm())


def against_spams(title: str, shapes: list[tuple[int, ...]], hidden: float = 0) -> None:
    table = harness.Table(title, "ours", "SPAMS", "ratio", "error: ours", "SPAMS", digits=3)
    for m, n, s, n_signals in shapes:
        x, atoms = harness.gaussian_problem(m, n, n_signals)
        mask = (
            torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) > hidden
            if hidden
            else None
        )
        kept, repeats = (
            cdl.DictionaryLayer.from_atoms(atoms, cdl.OMP(s)),
            3 if n_signals > 100 else 50,
        )
        a, mine = harness.best_of(repeats, kept.encode, x, mask)
        b, theirs = harness.best_of(repeats, with_spams, x, atoms, s, mask)
        errors = (f"{error(z, x, atoms, 1 if mask is None else mask):.4f}" for z in (a, b))
        table.add((m, n, s, n_signals), 1e3 * mine, 1e3 * theirs, f"{theirs / mine:.1f}", *errors)


def main() -> None:
    options = harness.options(__doc__, data=False, sweep=0, slow_peers=1)
    for _ in range(20):
        ours(*harness.gaussian_problem(64, 256, 5000), 8)
    table, ratios = (
        harness.Table(
            "features, atoms, s, signals",
            "ours",
            "floor",
            "SPAMS",
            "dictlearn",
            "scikit-learn",
            "fastest peer / ours",
            "error: ours",
            "SPAMS",
        ),
        [],
    )
    for m, n, s, n_signals in harness.OMP_SHAPES:
        x, atoms = harness.gaussian_problem(m, n, n_signals)
        codes, seconds = harness.best_of(3, ours, x, atoms, s)
        floor = harness.best_of(3, lambda a, b: (b @ b.T, a @ b.T), x, atoms)[1]
        answer, first = harness.best_of(3, with_spams, x, atoms, s)
        peers = [first, np.inf, np.inf]
        if options.slow_peers:
            arguments = {"algorithm": "omp", "n_nonzero_coefs": s}
            peers[1] = harness.best_of(
                3, dictlearn.sparse_encode, x.numpy(), atoms.numpy(), **arguments
            )[1]
            peers[2] = harness.best_of(1, sparse_encode, x.numpy(), atoms.numpy(), **arguments)[1]
        errors = error(codes, x, atoms), error(answer, x, atoms)
        assert abs(errors[0] - errors[1]) < 0.01, f"the answers differ: {errors}"
        ratios.append(min(peers) / seconds)
        times = (1e3 * t for t in (seconds, floor, *peers))
        table.add((m, n, s, n_signals), *times, ratios[-1], *(f"{e:.4f}" for e in errors))
    print(f"\nGeometric mean of the ratios: {geometric_mean(ratios):.1f}")
    against_spams("a fifth hidden", MASKED, hidden=0.2)
    against_spams("a few signals", FEW)
    if options.sweep:
        against_spams("features, atoms, s, signals", SWEEP)


if __name__ == "__main__":
    main()
