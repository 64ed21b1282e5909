"""Milliseconds to code Gaussian float32 signals, the Gram matrix included; best of three, warm.

--sweep 1 adds odd shapes on a kept layer, against SPAMS only.
"""

from __future__ import annotations

import math
from statistics import geometric_mean

import harness
from harness import OmpShape

import dictlearn
import sklearn.decomposition
import spams
import torch
from scipy import sparse
from torch import Tensor

import cdl_lightning as cdl

SWEEP_SHAPES = [
    OmpShape(2, 3, 1, 100000),
    OmpShape(8, 16, 3, 100000),
    OmpShape(13, 37, 4, 50000),
    OmpShape(33, 65, 16, 20000),
    OmpShape(64, 256, 1, 50000),
    OmpShape(64, 256, 32, 10000),
    OmpShape(128, 129, 60, 3000),
    OmpShape(256, 512, 128, 500),
    OmpShape(2048, 10, 3, 10000),
    OmpShape(1000, 100, 20, 5000),
    OmpShape(64, 8192, 8, 4000),
    OmpShape(32, 14000, 4, 2000),
    OmpShape(504, 1520, 10, 32),
    OmpShape(64, 256, 8, 100),
]
FEW_SIGNAL_SHAPES = [
    OmpShape(64, 256, 8, 1),
    OmpShape(64, 256, 8, 10),
    OmpShape(256, 1024, 32, 4),
    OmpShape(504, 1520, 10, 1),
    OmpShape(504, 1520, 10, 3),
    OmpShape(504, 1520, 40, 1),
    OmpShape(768, 4096, 16, 2),
]
MASKED_SHAPES = [
    OmpShape(64, 256, 8, 10000),
    OmpShape(504, 1520, 5, 256),
    OmpShape(504, 1520, 40, 256),
]
REPEATS = 3
# Batches of up to this many signals are timed more often.
SMALL_BATCH = 100
SMALL_BATCH_REPEATS = 50
WARM_UP_RUNS = 20
# SPAMS picks atoms by a slightly different rule, so only the relative errors have to agree.
ERROR_TOLERANCE = 0.01


def encode_on_new_layer(x: Tensor, atoms: Tensor, sparsity: int) -> cdl.Codes:
    """A new layer has to compute its Gram matrix, as the peers do."""
    return cdl.DictionaryLayer.from_atoms(atoms, cdl.OMP(sparsity)).encode(x)


def encode_with_spams(
    x: Tensor, atoms: Tensor, sparsity: int, mask: Tensor | None = None
) -> sparse.spmatrix:
    """Codes of shape (signals, atoms). SPAMS itself takes signals and atoms as columns."""
    # Without eps and lambda1, SPAMS returns all zeros in some processes.
    settings = {"L": sparsity, "eps": 0.0, "lambda1": 0.0, "numThreads": torch.get_num_threads()}
    if mask is None:
        return spams.omp(x.numpy().T, atoms.numpy().T, **settings).T
    return spams.ompMask(x.numpy().T, atoms.numpy().T, mask.numpy().T, **settings).T


def gram_and_correlations(x: Tensor, atoms: Tensor) -> tuple[Tensor, Tensor]:
    """The two products with which Batch-OMP starts. Their time is the table's floor."""
    return atoms @ atoms.T, x @ atoms.T


def relative_error(
    codes: cdl.Codes | sparse.spmatrix, x: Tensor, atoms: Tensor, mask: Tensor | None = None
) -> float:
    """‖x - zD‖ / ‖x‖ over the observed entries of all signals."""
    if isinstance(codes, cdl.Codes):
        estimate = codes.decode(atoms)
    else:
        estimate = torch.from_numpy(sparse.csr_array(codes) @ atoms.numpy())
    if mask is not None:
        x = x * mask
        estimate = estimate * mask
    return float((x - estimate).norm() / x.norm())


def time_slow_peers(x: Tensor, atoms: Tensor, sparsity: int) -> list[float]:
    """The seconds of dictlearn, and of one run of scikit-learn."""
    arrays = (x.numpy(), atoms.numpy())
    settings = {"algorithm": "omp", "n_nonzero_coefs": sparsity}
    return [
        harness.best_of(REPEATS, dictlearn.sparse_encode, *arrays, **settings).seconds,
        harness.best_of(1, sklearn.decomposition.sparse_encode, *arrays, **settings).seconds,
    ]


def add_row_of_all_peers(table: harness.Table, shape: OmpShape, with_slow_peers: bool) -> float:
    """Time one shape, add its row, and return the fastest peer's time over ours."""
    x, atoms = harness.gaussian_problem(shape.n_features, shape.n_atoms, shape.n_signals)
    ours = harness.best_of(REPEATS, encode_on_new_layer, x, atoms, shape.sparsity)
    floor_seconds = harness.best_of(REPEATS, gram_and_correlations, x, atoms).seconds
    spams_run = harness.best_of(REPEATS, encode_with_spams, x, atoms, shape.sparsity)
    if with_slow_peers:
        peer_seconds = [spams_run.seconds, *time_slow_peers(x, atoms, shape.sparsity)]
    else:
        peer_seconds = [spams_run.seconds, math.inf, math.inf]

    our_error = relative_error(ours.result, x, atoms)
    spams_error = relative_error(spams_run.result, x, atoms)
    assert abs(our_error - spams_error) < ERROR_TOLERANCE, (
        f"the answers differ: ({our_error}, {spams_error})"
    )

    ratio = min(peer_seconds) / ours.seconds
    milliseconds = [1e3 * seconds for seconds in (ours.seconds, floor_seconds, *peer_seconds)]
    table.add(shape, *milliseconds, ratio, f"{our_error:.4f}", f"{spams_error:.4f}")
    return ratio


def compare_with_all_peers(with_slow_peers: bool) -> None:
    table = harness.Table(
        "features, atoms, s, signals",
        "ours",
        "floor",
        "SPAMS",
        "dictlearn",
        "scikit-learn",
        "fastest peer / ours",
        "error: ours",
        "SPAMS",
    )
    ratios = []
    for shape in harness.OMP_SHAPES:
        ratios.append(add_row_of_all_peers(table, shape, with_slow_peers))
    print(f"\nGeometric mean of the ratios: {geometric_mean(ratios):.1f}")


def compare_with_spams(title: str, shapes: list[OmpShape], hidden_share: float = 0) -> None:
    """Print a table in which our layer is kept between the runs, and its Gram matrix with it."""
    table = harness.Table(title, "ours", "SPAMS", "ratio", "error: ours", "SPAMS", digits=3)
    for shape in shapes:
        x, atoms = harness.gaussian_problem(shape.n_features, shape.n_atoms, shape.n_signals)
        mask = None
        if hidden_share:
            mask = torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) > hidden_share

        layer = cdl.DictionaryLayer.from_atoms(atoms, cdl.OMP(shape.sparsity))
        repeats = REPEATS if shape.n_signals > SMALL_BATCH else SMALL_BATCH_REPEATS
        ours = harness.best_of(repeats, layer.encode, x, mask)
        peer = harness.best_of(repeats, encode_with_spams, x, atoms, shape.sparsity, mask)
        table.add(
            shape,
            1e3 * ours.seconds,
            1e3 * peer.seconds,
            f"{peer.seconds / ours.seconds:.1f}",
            f"{relative_error(ours.result, x, atoms, mask):.4f}",
            f"{relative_error(peer.result, x, atoms, mask):.4f}",
        )


def main() -> None:
    options = harness.options(__doc__, data=False, sweep=0, slow_peers=1)
    for _ in range(WARM_UP_RUNS):
        x, atoms = harness.gaussian_problem(n_features=64, n_atoms=256, n_signals=5000)
        encode_on_new_layer(x, atoms, sparsity=8)

    compare_with_all_peers(with_slow_peers=bool(options.slow_peers))
    compare_with_spams("a fifth hidden", MASKED_SHAPES, hidden_share=0.2)
    compare_with_spams("a few signals", FEW_SIGNAL_SHAPES)
    if options.sweep:
        compare_with_spams("features, atoms, s, signals", SWEEP_SHAPES)


if __name__ == "__main__":
    main()
