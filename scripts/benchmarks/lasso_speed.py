"""Milliseconds to solve the lasso for unit Gaussian signals, beside spams.lasso."""

from __future__ import annotations

import harness

import spams
import torch

import cdl_lightning as cdl

# Features, atoms, alpha, signals.
SHAPES = [
    (64, 256, 0.15, 20000),
    (64, 256, 0.02, 5000),
    (256, 1024, 0.1, 3000),
    (504, 1520, 0.08, 1200),
]


def objective(z: torch.Tensor, x: torch.Tensor, atoms: torch.Tensor, alpha: float) -> str:
    z, x, atoms = z.double(), x.double(), atoms.double()
    return f"{float(((x - z @ atoms).square().sum() / 2 + alpha * z.abs().sum()) / len(x)):.6f}"


def main() -> None:
    harness.options(__doc__, data=False)
    table = harness.Table(
        "features, atoms, alpha, signals",
        "non-zeros",
        "ours",
        "SPAMS",
        "ratio",
        "objective: ours",
        "SPAMS",
    )
    for m, n, alpha, n_signals in SHAPES:
        x, atoms = harness.gaussian_problem(m, n, n_signals)
        x = torch.nn.functional.normalize(x)
        layer = cdl.DictionaryLayer.from_atoms(atoms, cdl.Lasso(alpha))
        codes, ours = harness.best_of(3, layer.encode, x)
        settings = {"lambda1": alpha, "mode": 2, "numThreads": torch.get_num_threads()}
        answer, theirs = harness.best_of(3, spams.lasso, x.numpy().T, atoms.numpy().T, **settings)
        both = codes.to_dense(), torch.from_numpy(answer.T.toarray())
        used = float(codes.values.count_nonzero()) / n_signals
        table.add(
            (m, n, alpha, n_signals),
            used,
            1e3 * ours,
            1e3 * theirs,
            theirs / ours,
            *(objective(z, x, atoms, alpha) for z in both),
        )


if __name__ == "__main__":
    main()
