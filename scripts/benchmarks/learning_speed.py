"""Learning beside SPAMS: 256 atoms of patches, a wide dictionary, and one for the Lasso."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness

import dictlearn
import numpy as np
import spams
import torch

import cdl_lightning as cdl
from cdl_lightning.dictionary.ksvd import sweep
from cdl_lightning.dictionary.update import CodedRows

PATCH_ATOMS = 256
PATCH_SPARSITY = 8
WIDE_ATOMS = 2048
WIDE_SPARSITY = 16
LASSO_ATOMS = 128
LASSO_ALPHA = 0.1
LASSO_ROWS = 20_000
# Patches with a smaller norm are left out before the others are scaled to unit length.
MIN_PATCH_NORM = 1e-3
# Losses are printed, and compared with each other, to this many decimals.
LOSS_DECIMALS = 4

Loss = Callable[[np.ndarray], float]
"""From atoms to their loss on held-out rows."""


def relative_error(atoms: np.ndarray, x: np.ndarray, sparsity: int) -> float:
    layer = cdl.DictionaryLayer.from_atoms(atoms, cdl.OMP(sparsity))
    estimate = layer.decode(layer.encode(x)).detach().numpy()
    return float(np.linalg.norm(x - estimate) / np.linalg.norm(x))


def lasso_objective(atoms: np.ndarray, x: np.ndarray) -> float:
    """The mean over the rows of ½‖x - zD‖² + alpha ‖z‖₁."""
    layer = cdl.DictionaryLayer.from_atoms(atoms, cdl.Lasso(LASSO_ALPHA))
    codes = layer.encode(x).to_dense().numpy()
    squared_error = np.square(x - codes @ atoms).sum()
    return float((squared_error / 2 + LASSO_ALPHA * np.abs(codes).sum()) / len(x))


def format_loss(loss: float) -> str:
    return f"{loss:.{LOSS_DECIMALS}f}"


def race_spams(
    title: str,
    x_train: np.ndarray,
    n_atoms: int,
    coder: cdl.Coder,
    loss_of: Loss,
    spams_settings: dict[str, float],
) -> harness.Table:
    """Print a table of our default fit, SPAMS's fit, and our shortest fit that is as good."""
    table = harness.Table(title, "seconds", "on held-out rows", "time / ours", digits=2)
    learner = cdl.DictionaryLearner(n_atoms, task="reconstruct", random_state=0, coder=coder)
    our_seconds = harness.best_of(2, learner.fit, x_train).seconds
    table.add("`DictionaryLearner`", our_seconds, format_loss(loss_of(learner.components_)), 1.0)

    settings = {"K": n_atoms, "numThreads": torch.get_num_threads(), "verbose": False}
    columns = np.asfortranarray(x_train.T)
    peer = harness.best_of(2, spams.trainDL, columns, **settings, **spams_settings)
    peer_loss = loss_of(peer.result.T)
    table.add("`spams.trainDL`", peer.seconds, format_loss(peer_loss), peer.seconds / our_seconds)

    default_passes = learner.n_iter_
    for n_passes in range(1, 2 * default_passes):
        learner.set_params(max_iter=n_passes)
        seconds = harness.best_of(2, learner.fit, x_train).seconds
        loss = loss_of(learner.components_)
        if round(loss, LOSS_DECIMALS) <= round(peer_loss, LOSS_DECIMALS):
            ratio = f"SPAMS / this: {peer.seconds / seconds:.1f}"
            table.add(f"`max_iter={n_passes}`", seconds, format_loss(loss), ratio)
            break
    return table


def race_one_iteration(table: harness.Table, x_train: np.ndarray, loss_of: Loss) -> None:
    """Add rows for one iteration of AK-SVD, ours and dictlearn's, from the same atoms."""
    rows = torch.from_numpy(x_train)
    evenly_spaced_rows = rows[:: len(rows) // PATCH_ATOMS][:PATCH_ATOMS]
    start = torch.nn.functional.normalize(evenly_spaced_rows)
    coder = cdl.OMP(PATCH_SPARSITY)
    ours = harness.best_of(
        3, lambda: sweep(start, CodedRows.of(rows, None, start, coder), coder).atoms
    )
    table.add("one AK-SVD iteration", ours.seconds, format_loss(loss_of(ours.result.numpy())), 1.0)

    def fit_dictlearn(n_iter: int) -> np.ndarray:
        learner = dictlearn.DictionaryLearning(
            PATCH_ATOMS,
            fit_algorithm="aksvd",
            n_nonzero_coefs=PATCH_SPARSITY,
            max_iter=n_iter,
            dict_init=start.numpy().copy(),
            tol=0,
        )
        return learner.fit(x_train).components_

    # The difference leaves out whatever dictlearn does once for each fit.
    one_iteration = harness.best_of(2, fit_dictlearn, n_iter=1)
    three_iterations = harness.best_of(1, fit_dictlearn, n_iter=3)
    seconds = (three_iterations.seconds - one_iteration.seconds) / 2
    loss = loss_of(one_iteration.result)
    table.add("one in dictlearn", seconds, format_loss(loss), seconds / ours.seconds)


def patch_learning(data_folder: Path) -> None:
    x_train, x_test = harness.image_patches(data_folder)
    loss_of = partial(relative_error, x=x_test, sparsity=PATCH_SPARSITY)
    table = race_spams(
        "patches: error",
        x_train,
        n_atoms=PATCH_ATOMS,
        coder=cdl.OMP(PATCH_SPARSITY),
        loss_of=loss_of,
        spams_settings={"mode": harness.SPAMS_L0_MODE, "lambda1": PATCH_SPARSITY, "iter": 1000},
    )
    race_one_iteration(table, x_train, loss_of)


def wide_learning(data_folder: Path) -> None:
    split = harness.classification_set(data_folder, "banking77").as_float32()
    race_spams(
        "wide: error",
        split.x_train,
        n_atoms=WIDE_ATOMS,
        coder=cdl.OMP(WIDE_SPARSITY),
        loss_of=partial(relative_error, x=split.x_test, sparsity=WIDE_SPARSITY),
        spams_settings={"mode": harness.SPAMS_L0_MODE, "lambda1": WIDE_SPARSITY, "iter": 100},
    )


def sample_unit_patches(patches: np.ndarray) -> np.ndarray:
    """At most ``LASSO_ROWS`` random patches that are not flat, scaled to unit length."""
    patches = patches[np.linalg.norm(patches, axis=1) > MIN_PATCH_NORM]
    sample = np.random.default_rng(0).permutation(patches)[:LASSO_ROWS]
    return sample / np.linalg.norm(sample, axis=1, keepdims=True)


def lasso_learning(data_folder: Path) -> None:
    patches = harness.image_patches(data_folder)
    race_spams(
        "l1: objective",
        sample_unit_patches(patches.x_train),
        n_atoms=LASSO_ATOMS,
        coder=cdl.Lasso(LASSO_ALPHA),
        loss_of=partial(lasso_objective, x=sample_unit_patches(patches.x_test)),
        spams_settings={"mode": harness.SPAMS_L1_MODE, "lambda1": LASSO_ALPHA, "iter": 300},
    )


def main() -> None:
    protocols = {"patches": patch_learning, "wide": wide_learning, "l1": lasso_learning}
    options = harness.options(__doc__, only=",".join(protocols))
    for name in options.only.split(","):
        protocols[name](options.data)


if __name__ == "__main__":
    main()
