"""Purity and unexplained variance of 1,024 atoms at sparsity 8, beside a sparse autoencoder."""

from __future__ import annotations

import harness

import numpy as np
import torch

import cdl_lightning as cdl

N_ATOMS = 1024
SPARSITY = 8
# An atom's purity is judged on this many of its rows, and only if it has that many.
STRONGEST_ROWS = 10
AUTOENCODER_STEPS = 1500
AUTOENCODER_BATCH_ROWS = 256
AUTOENCODER_LEARNING_RATE = 2e-3


class Autoencoder:
    """A top-k autoencoder with unit decoder rows, as a scikit-learn transformer."""

    def fit(self, x: np.ndarray) -> Autoencoder:
        self.mean = x.mean(axis=0)
        self.scale = float(np.linalg.norm(x - self.mean, axis=1).mean())
        rows = self._standardise(x)

        generator = torch.Generator().manual_seed(0)
        start = torch.nn.functional.normalize(torch.randn(N_ATOMS, x.shape[1], generator=generator))
        self.encoder = start.clone().requires_grad_()
        self.decoder = start.clone().requires_grad_()
        self.bias = torch.zeros(N_ATOMS, requires_grad=True)
        parameters = [self.encoder, self.decoder, self.bias]
        optimizer = torch.optim.Adam(parameters, lr=AUTOENCODER_LEARNING_RATE)

        for _ in range(AUTOENCODER_STEPS):
            batch = rows[torch.randint(len(rows), (AUTOENCODER_BATCH_ROWS,), generator=generator)]
            optimizer.zero_grad()
            residual = self._encode(batch).decode(self.decoder) - batch
            residual.square().sum(dim=1).mean().backward()
            optimizer.step()
            self.decoder.data = torch.nn.functional.normalize(self.decoder.data)
        return self

    def transform(self, x: np.ndarray) -> np.ndarray:
        return self._encode(self._standardise(x)).to_dense().detach().numpy()

    def inverse_transform(self, codes: np.ndarray) -> np.ndarray:
        return codes @ self.decoder.detach().numpy() * self.scale + self.mean

    def _standardise(self, x: np.ndarray) -> torch.Tensor:
        return torch.from_numpy((x - self.mean) / self.scale)

    def _encode(self, rows: torch.Tensor) -> cdl.Codes:
        values, indices = (rows @ self.encoder.T + self.bias).topk(SPARSITY)
        return cdl.Codes(indices, values.relu(), N_ATOMS)


Learner = cdl.DictionaryLearner | Autoencoder


def atom_purities(codes: np.ndarray, y: np.ndarray) -> list[float]:
    """For each atom with enough rows, the commonest label's share of its strongest rows."""
    has_enough_rows = (codes > 0).sum(axis=0) >= STRONGEST_ROWS
    strongest_rows = np.argsort(-codes[:, has_enough_rows], axis=0)[:STRONGEST_ROWS]

    purities = []
    for atom_rows in strongest_rows.T:
        _, label_counts = np.unique(y[atom_rows], return_counts=True)
        purities.append(label_counts.max() / STRONGEST_ROWS)
    return purities


def unexplained_variance(learner: Learner, x: np.ndarray) -> float:
    residual = learner.inverse_transform(learner.transform(x)) - x
    return float(np.square(residual).sum() / np.square(x - x.mean(axis=0)).sum())


def make_learners(seed: int) -> dict[str, Learner]:
    coder = cdl.OMP(SPARSITY, non_negative=True)
    learners: dict[str, Learner] = {}
    for task in ("features", "reconstruct"):
        learner = cdl.DictionaryLearner(N_ATOMS, task=task, random_state=seed, coder=coder)
        learners[f"`task={task!r}`"] = learner
    learners["autoencoder"] = Autoencoder()
    return learners


def main() -> None:
    options = harness.options(__doc__, seed=0)
    table = harness.Table("set", "", "purity", "of atoms", "unexplained", "unused", "seconds")
    for name in harness.EMBEDDING_SETS:
        split = harness.classification_set(options.data, name).as_float32()
        for title, learner in make_learners(options.seed).items():
            seconds = harness.timed(learner.fit, split.x_train).seconds
            codes = learner.transform(split.x_train)
            purities = atom_purities(codes, split.y_train)
            is_used = (codes > 0).any(axis=0)
            table.add(
                name,
                title,
                harness.percent(purities),
                len(purities),
                f"{unexplained_variance(learner, split.x_test):.3f}",
                np.count_nonzero(~is_used),
                seconds,
            )


if __name__ == "__main__":
    main()
