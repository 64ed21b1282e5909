"""Learning 256 atoms on image patches: time to SPAMS's held-out error, and one AK-SVD iteration."""

from __future__ import annotations

import harness

import dictlearn
import numpy as np
import spams
import torch
from numpy.lib.stride_tricks import sliding_window_view

import cdl_lightning as cdl
from cdl_lightning.dictionary.ksvd import ksvd_step


def patches(images: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    rng, parts = np.random.default_rng(0), []
    for image in images.values():
        every = sliding_window_view(image / 255, (8, 8)).reshape(-1, 64)
        drawn = every[rng.choice(len(every), 12_000, replace=False)].astype(np.float32)
        parts.append(drawn - drawn.mean(1, keepdims=True))
    return np.concatenate([p[:10_000] for p in parts]), np.concatenate([p[10_000:] for p in parts])


def error(atoms: np.ndarray, x: np.ndarray) -> str:
    layer = cdl.DictionaryLayer.from_atoms(atoms, cdl.OMP(8))
    estimate = layer.decode(layer.encode(x)).detach().numpy()
    return f"{np.linalg.norm(x - estimate) / np.linalg.norm(x):.4f}"


def main() -> None:
    train, test = patches(harness.grey_images(harness.options(__doc__).data))
    table = harness.Table("", "seconds", "held-out error", "time / ours", digits=2)
    learner = cdl.DictionaryLearner(256, 8, "reconstruct", random_state=0)
    ours = harness.best_of(3, learner.fit, train)[1]
    table.add("`DictionaryLearner`", ours, error(learner.components_, test), 1.0)
    settings = {
        "K": 256,
        "mode": 3,
        "lambda1": 8,
        "iter": 1000,
        "numThreads": torch.get_num_threads(),
    }
    atoms, seconds = harness.best_of(3, spams.trainDL, train.T, verbose=False, **settings)
    table.add("`spams.trainDL`", seconds, error(atoms.T, test), seconds / ours)

    start = torch.nn.functional.normalize(torch.from_numpy(train[:: len(train) // 256][:256]))
    sweep, ours = harness.best_of(3, ksvd_step, torch.from_numpy(train), start, cdl.OMP(8))
    table.add("one AK-SVD iteration", ours, error(sweep.atoms.numpy(), test), 1.0)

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


if __name__ == "__main__":
    main()
