"""sparse_encode beside scikit-learn's, and the structured coders beside SPAMS's."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial

import harness

import numpy as np
import sklearn.decomposition
import spams
import torch
from numpy import ndarray

import cdl_lightning as cdl

SIZES = ((64, 256), (256, 1024))
SPARSITY = 8
ALPHA = 0.1
L2 = 0.1
GROUP_ALPHA = 0.2
GROUP_ATOMS = 4
GROUP_SIGNALS = 8
# SPAMS's group lasso gets the loosest of these tolerances that comes so near to our objective.
TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
OBJECTIVE_MARGIN = 1e-5

Penalty = Callable[[ndarray], float]


def problem(n_features: int, n_atoms: int, n_rows: int, dtype: str) -> tuple[ndarray, ndarray]:
    """Gaussian rows and atoms, all of length 1."""
    x, atoms = harness.gaussian_problem(n_features, n_atoms, n_rows)
    return torch.nn.functional.normalize(x).numpy().astype(dtype), atoms.numpy().astype(dtype)


def objective(codes: ndarray, x: ndarray, atoms: ndarray, penalty: Penalty) -> float:
    codes = codes.astype(float).reshape(len(x), -1)
    return (((x - codes @ atoms) ** 2).sum() / 2 + penalty(codes)) / len(x)


def no_penalty(codes: ndarray) -> float:
    return 0.0


def l1_penalty(codes: ndarray, weights: ndarray | float = 1.0, l2: float = 0.0) -> float:
    return ALPHA * (weights * np.abs(codes)).sum() + l2 / 2 * (codes**2).sum()


def group_penalty(codes: ndarray) -> float:
    return GROUP_ALPHA * np.linalg.norm(codes.reshape(-1, GROUP_ATOMS), axis=1).sum()


def beside_scikit_learn() -> None:
    cases = {
        "omp": (cdl.OMP(SPARSITY), no_penalty),
        "lasso_lars": (cdl.Lasso(ALPHA), l1_penalty),
        "lasso_cd": (cdl.Lasso(ALPHA), l1_penalty),
        "threshold": (cdl.Threshold(ALPHA), no_penalty),
    }
    row_counts = (1, 100, 10_000)
    table = harness.Table("scikit-learn's time over ours", *map(str, row_counts), "objectives")
    for n_features, n_atoms in SIZES:
        for algorithm, (coder, penalty) in cases.items():
            settings = {"algorithm": algorithm, "n_nonzero_coefs": SPARSITY, "alpha": ALPHA}
            ratios = []
            for n_rows in row_counts:
                x, atoms = problem(n_features, n_atoms, n_rows, "float64")
                repeats = 1 + 20 // n_rows + (n_rows <= 100 or algorithm == "threshold")
                ours = harness.best_of(repeats + 1, cdl.sparse_encode, x, atoms, coder)
                peer = harness.best_of(
                    repeats, sklearn.decomposition.sparse_encode, x, atoms, **settings
                )
                ratios.append(peer.seconds / ours.seconds)
            objectives = [f"{objective(run.result, x, atoms, penalty):.6f}" for run in (ours, peer)]
            table.add(f"{algorithm}, {n_features} x {n_atoms}", *ratios, " and ".join(objectives))


def spams_group_lasso(x: ndarray, atoms: ndarray, tolerance: float) -> ndarray:
    start = np.zeros((len(atoms), len(x)), x.dtype, order="F")
    return spams.fistaFlat(
        x.T,
        atoms.T,
        start,
        loss="square",
        regul="group-lasso-l2",
        size_group=GROUP_ATOMS,
        lambda1=GROUP_ALPHA,
        tol=tolerance,
        it0=10,
        compute_gram=len(atoms) < 2 * x.shape[1],
        numThreads=torch.get_num_threads(),
    )


def loosest_tolerance(x: ndarray, atoms: ndarray, our_objective: float) -> float:
    for tolerance in TOLERANCES:
        reached = objective(spams_group_lasso(x, atoms, tolerance).T, x, atoms, group_penalty)
        if reached <= (1 + OBJECTIVE_MARGIN) * our_objective:
            break
    return tolerance


def beside_spams(table: harness.Table, x: ndarray, atoms: ndarray) -> None:
    def compare(name: str, coder: cdl.Coder, peer: Callable[[], object], penalty: Penalty) -> None:
        signals = x.reshape(-1, GROUP_SIGNALS, x.shape[1]) if coder.takes_groups else x
        ours = harness.best_of(3, cdl.DictionaryLayer.from_atoms(atoms, coder).encode, signals)
        result, seconds = harness.best_of(2, peer)
        peer_codes = result.T if isinstance(result, ndarray) else result.T.toarray()
        both_codes = (ours.result.to_dense().numpy(), peer_codes)
        objectives = [f"{objective(codes, x, atoms, penalty):.6f}" for codes in both_codes]
        title = f"{name}, {x.shape[1]} x {len(atoms)}"
        table.add(title, 1e3 * ours.seconds, 1e3 * seconds, seconds / ours.seconds, *objectives)

    threads = {"numThreads": torch.get_num_threads()}
    l1_settings = {"lambda1": ALPHA, "mode": harness.SPAMS_L1_MODE, **threads}
    peer = partial(spams.lasso, x.T, atoms.T, lambda2=L2, **l1_settings)
    compare("elastic net", cdl.Lasso(ALPHA, l2=L2), peer, partial(l1_penalty, l2=L2))

    weights = np.random.default_rng(0).uniform(0.5, 2, len(atoms)).astype(x.dtype)
    peer = partial(
        spams.lassoWeighted, x.T, atoms.T, np.tile(weights, (len(x), 1)).T, **l1_settings
    )
    coder = cdl.Lasso(ALPHA, weights=weights)
    compare("weighted lasso", coder, peer, partial(l1_penalty, weights=weights))

    starts = np.arange(0, len(x), GROUP_SIGNALS, dtype=np.int32)
    peer = partial(spams.somp, x.T, atoms.T, starts, L=SPARSITY, eps=0.0, **threads)
    compare("simultaneous OMP", cdl.SimultaneousOMP(SPARSITY), peer, no_penalty)

    coder = cdl.GroupLasso(GROUP_ALPHA, GROUP_ATOMS)
    sample = x[:200]
    our_objective = objective(cdl.sparse_encode(sample, atoms, coder), sample, atoms, group_penalty)
    peer = partial(spams_group_lasso, x, atoms, loosest_tolerance(sample, atoms, our_objective))
    compare("group lasso", coder, peer, group_penalty)


def main() -> None:
    options = harness.options(__doc__, data=False, scikit_learn=1, rows=4000)
    warnings.simplefilter("ignore")
    table = harness.Table("ms", "ours", "SPAMS", "ratio", "objective: ours", "SPAMS")
    for n_features, n_atoms in SIZES:
        beside_spams(table, *problem(n_features, n_atoms, options.rows, "float32"))
    if options.scikit_learn:
        beside_scikit_learn()


if __name__ == "__main__":
    main()
