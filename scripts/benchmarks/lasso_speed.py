"""Milliseconds to solve the lasso for unit Gaussian signals, beside spams.lasso."""

from __future__ import annotations

from typing import NamedTuple

import harness

import spams
import torch
from torch import Tensor

import cdl_lightning as cdl


class Case(NamedTuple):
    n_features: int
    n_atoms: int
    alpha: float
    n_signals: int


CASES = [
    Case(64, 256, 0.15, 20000),
    Case(64, 256, 0.02, 5000),
    Case(256, 1024, 0.1, 3000),
    Case(504, 1520, 0.08, 1200),
]


def mean_objective(codes: Tensor, x: Tensor, atoms: Tensor, alpha: float) -> float:
    """The mean over the signals of ½‖x - zD‖² + alpha ‖z‖₁, computed in float64."""
    codes = codes.double()
    residual = x.double() - codes @ atoms.double()
    return float((residual.square().sum() / 2 + alpha * codes.abs().sum()) / len(x))


def add_row(table: harness.Table, case: Case) -> None:
    x, atoms = harness.gaussian_problem(case.n_features, case.n_atoms, case.n_signals)
    x = torch.nn.functional.normalize(x)

    layer = cdl.DictionaryLayer.from_atoms(atoms, cdl.Lasso(case.alpha))
    our_codes, our_seconds = harness.best_of(3, layer.encode, x)
    settings = {
        "lambda1": case.alpha,
        "mode": harness.SPAMS_L1_MODE,
        "numThreads": torch.get_num_threads(),
    }
    peer = harness.best_of(3, spams.lasso, x.numpy().T, atoms.numpy().T, **settings)
    peer_codes = torch.from_numpy(peer.result.T.toarray())

    table.add(
        tuple(case),
        float(our_codes.values.count_nonzero()) / case.n_signals,
        1e3 * our_seconds,
        1e3 * peer.seconds,
        peer.seconds / our_seconds,
        f"{mean_objective(our_codes.to_dense(), x, atoms, case.alpha):.6f}",
        f"{mean_objective(peer_codes, x, atoms, case.alpha):.6f}",
    )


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
    for case in CASES:
        add_row(table, case)


if __name__ == "__main__":
    main()
