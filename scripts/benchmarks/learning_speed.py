"""Learning beside SPAMS: 256 atoms of patches, a wide dictionary, and one for the Lasso."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness

import dictlearn
import numpy as np
import spams
import torch

import cdl_lightning as cdl
from cdl_lightning.dictionary.ksvd import ksvd


def error(atoms: np.ndarray, x: np.ndarray, sparsity: int = 8) -> str:
    layer = cdl.DictionaryLayer.from_atoms(atoms, cdl.OMP(sparsity))
    estimate = layer.decode(layer.encode(x)).detach().numpy()
    return f"{np.linalg.norm(x - estimate) / np.linalg.norm(x):.4f}"


def lasso_objective(atoms: np.ndarray, x: np.ndarray) -> str:
    z = cdl.DictionaryLayer.from_atoms(atoms, cdl.Lasso(0.1)).encode(x).to_dense().numpy()
    return f"{(np.square(x - z @ atoms).sum() / 2 + 0.1 * np.abs(z).sum()) / len(x):.4f}"


def race(
    title: str, train: np.ndarray, n_atoms: int, coder: cdl.Coder, score: Callable, **peer: Any
) -> harness.Table:
    """``DictionaryLearner`` with its defaults, and ``spams.trainDL`` with the ``peer`` settings."""
    table = harness.Table(title, "seconds", "on held-out rows", "time / ours", digits=2)
    learner = cdl.DictionaryLearner(n_atoms, task="reconstruct", random_state=0, coder=coder)
    ours = harness.best_of(2, learner.fit, train)[1]
    table.add("`DictionaryLearner`", ours, score(learner.components_), 1.0)
    peer |= {"K": n_atoms, "numThreads": torch.get_num_threads(), "verbose": False}
    atoms, seconds = harness.best_of(2, spams.trainDL, np.asfortranarray(train.T), **peer)
    table.add("`spams.trainDL`", seconds, score(atoms.T), seconds / ours)
    for n_passes in range(1, 2 * learner.n_iter_):  # The fewest that do as well as SPAMS.
        short = harness.best_of(2, learner.set_params(max_iter=n_passes).fit, train)[1]
        if float(reached := score(learner.components_)) <= float(score(atoms.T)):
            table.add(
                f"`max_iter={n_passes}`", short, reached, f"SPAMS / this: {seconds / short:.1f}"
            )
            break
    return table


def wide_learning(data: Path) -> None:
    train, test = (x.astype(np.float32) for x in harness.classification_set(data, "banking77")[::2])
    score = partial(error, x=test, sparsity=16)
    race("wide: error", train, 2048, cdl.OMP(16), score, mode=3, lambda1=16, iter=100)


def l1_learning(data: Path) -> None:
    def unit_sample(x: np.ndarray) -> np.ndarray:
        x = np.random.default_rng(0).permutation(x[np.linalg.norm(x, axis=1) > 1e-3])[:20_000]
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    train, test = map(unit_sample, harness.patches(harness.grey_images(data)))
    score = partial(lasso_objective, x=test)
    race("l1: objective", train, 128, cdl.Lasso(0.1), score, mode=2, lambda1=0.1, iter=300)


def patch_learning(data: Path) -> None:
    train, test = harness.patches(harness.grey_images(data))
    score = partial(error, x=test)
    table = race("patches: error", train, 256, cdl.OMP(8), score, mode=3, lambda1=8, iter=1000)

    start = torch.nn.functional.normalize(torch.from_numpy(train[:: len(train) // 256][:256]))
    swept, ours = harness.best_of(3, ksvd, torch.from_numpy(train), start, cdl.OMP(8), 1)
    table.add("one AK-SVD iteration", ours, error(swept.numpy(), test), 1.0)

    def peer(n_iter: int) -> np.ndarray:
        settings = {
            "n_nonzero_coefs": 8,
            "max_iter": n_iter,
            "dict_init": start.numpy().copy(),
            "tol": 0,
        }
        return (
            dictlearn.DictionaryLearning(256, fit_algorithm="aksvd", **settings)
            .fit(train)
            .components_
        )

    # The difference leaves out whatever dictlearn does once for each fit.
    (atoms, one), three = harness.best_of(2, peer, 1), harness.best_of(1, peer, 3)[1]
    table.add("one in dictlearn", (three - one) / 2, error(atoms, test), (three - one) / 2 / ours)


def main() -> None:
    protocols = {"patches": patch_learning, "wide": wide_learning, "l1": l1_learning}
    options = harness.options(__doc__, only=",".join(protocols))
    for name in options.only.split(","):
        protocols[name](options.data)


if __name__ == "__main__":
    main()
