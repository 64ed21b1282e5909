"""Purity and unexplained variance of 1,024 atoms at sparsity 8, beside a sparse autoencoder."""

from __future__ import annotations

from typing import Any

import harness

import numpy as np
import torch

import cdl_lightning as cdl

ATOMS, SPARSITY = 1024, 8


class Autoencoder:
    """Top-k, with unit decoder rows: 1,500 Adam steps of 256 rows."""

    def fit(self, x: Any) -> Autoencoder:
        generator, self.mean = torch.Generator().manual_seed(0), x.mean(0)
        self.scale = float(np.linalg.norm(x - self.mean, axis=1).mean())
        start = torch.nn.functional.normalize(torch.randn(ATOMS, x.shape[1], generator=generator))
        parts = self.encoder, self.decoder, self.bias = start, start.clone(), torch.zeros(ATOMS)
        optimizer = torch.optim.Adam([part.requires_grad_() for part in parts], 2e-3)
        rows = torch.from_numpy((x - self.mean) / self.scale)
        for _ in range(1500):
            batch = rows[torch.randint(len(rows), (256,), generator=generator)]
            optimizer.zero_grad()
            (self._code(batch).decode(self.decoder) - batch).square().sum(1).mean().backward()
            optimizer.step()
            self.decoder.data = torch.nn.functional.normalize(self.decoder.data)
        return self

    def _code(self, x: torch.Tensor) -> cdl.Codes:
        values, indices = (x @ self.encoder.T + self.bias).topk(SPARSITY)
        return cdl.Codes(indices, values.relu(), ATOMS)

    def transform(self, x: Any) -> Any:
        return (
            self._code(torch.from_numpy((x - self.mean) / self.scale)).to_dense().detach().numpy()
        )

    def inverse_transform(self, z: Any) -> Any:
        return z @ self.decoder.detach().numpy() * self.scale + self.mean


def main() -> None:
    options, coder = harness.options(__doc__, seed=0), cdl.OMP(SPARSITY, non_negative=True)
    table = harness.Table("set", "", "purity", "of atoms", "unexplained", "unused", "seconds")
    for name in harness.EMBEDDING_SETS:
        train, y, test, _ = harness.classification_set(options.data, name)
        train, test = train.astype(np.float32), test.astype(np.float32)
        learners = {
            f"`task={task!r}`": cdl.DictionaryLearner(ATOMS, None, task, options.seed, coder=coder)
            for task in ("features", "reconstruct")
        }
        for title, learner in (learners | {"autoencoder": Autoencoder()}).items():
            seconds, z = harness.timed(learner.fit, train)[1], learner.transform(train)
            uses = (z > 0).sum(0)
            strongest = y[np.argsort(-z[:, uses >= 10], 0)[:10]].T
            purity = np.mean([np.unique(own, return_counts=True)[1].max() for own in strongest])
            left = learner.inverse_transform(learner.transform(test)) - test
            share = (left**2).sum() / ((test - test.mean(0)) ** 2).sum()
            cells = 10 * float(purity), len(strongest), f"{share:.3f}", (uses == 0).sum(), seconds
            table.add(name, title, *cells)


if __name__ == "__main__":
    main()
