"""ShortlistOMP's squared error over exact OMP's, and its time over OMP's, on held-out real rows."""

from __future__ import annotations

import harness

import numpy as np

import cdl_lightning as cdl


def measure(atoms: np.ndarray, x: np.ndarray, coder: cdl.Coder) -> tuple[float, float]:
    layer = cdl.DictionaryLayer.from_atoms(atoms, coder)
    codes, seconds = harness.best_of(3, layer.encode, x)
    return float(np.square(x - layer.decode(codes).detach().numpy()).sum()), seconds


def main() -> None:
    data = harness.options(__doc__).data
    patches = harness.patches(harness.grey_images(data))
    cases = [
        ("patches", patches, 256, 8),
        ("patches", patches, 4096, 12),
        ("usps", harness.classification_set(data, "usps")[::2], 1024, 8),
        ("banking77", harness.classification_set(data, "banking77")[::2], 2048, 16),
        ("cifar10", harness.classification_set(data, "cifar10")[::2], 4096, 32),
    ]
    table = harness.Table("set, atoms, s", "error", "non-negative", "2 rounds", "time", digits=3)
    for name, (train, test), n_atoms, sparsity in cases:
        learner = cdl.DictionaryLearner(n_atoms, sparsity, "reconstruct", 0, max_iter=4)
        atoms = learner.fit(train.astype(np.float32)).components_
        x = test[:1000].astype(np.float32)
        exact, exact_time = measure(atoms, x, cdl.OMP(sparsity))
        error, time = measure(atoms, x, cdl.ShortlistOMP(sparsity))
        exact_positive, _ = measure(atoms, x, cdl.OMP(sparsity, non_negative=True))
        positive, _ = measure(atoms, x, cdl.ShortlistOMP(sparsity, non_negative=True))
        short, _ = measure(atoms, x, cdl.ShortlistOMP(sparsity, rounds=2))
        ratios = error / exact, positive / exact_positive, short / exact
        table.add(f"{name}, {n_atoms}, {sparsity}", *ratios, f"{time / exact_time:.1f}")


if __name__ == "__main__":
    main()
