"""ShortlistOMP's squared error over exact OMP's, and its time over OMP's, on held-out real rows."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import harness

import numpy as np

import cdl_lightning as cdl

LEARNING_PASSES = 4
MAX_TEST_ROWS = 1000


class Case(NamedTuple):
    set_name: str
    n_atoms: int
    sparsity: int


CASES = [
    Case("patches", 256, 8),
    Case("patches", 4096, 12),
    Case("usps", 1024, 8),
    Case("banking77", 2048, 16),
    Case("cifar10", 4096, 32),
]


class Measurement(NamedTuple):
    squared_error: float
    seconds: float


def load_rows(data_folder: Path, set_name: str) -> harness.UnlabelledSplit:
    """The training and test rows in float32."""
    if set_name == "patches":
        return harness.image_patches(data_folder)
    split = harness.classification_set(data_folder, set_name).as_float32()
    return harness.UnlabelledSplit(split.x_train, split.x_test)


def measure(atoms: np.ndarray, x: np.ndarray, coder: cdl.Coder) -> Measurement:
    layer = cdl.DictionaryLayer.from_atoms(atoms, coder)
    codes, seconds = harness.best_of(3, layer.encode, x)
    residual = x - layer.decode(codes).detach().numpy()
    return Measurement(float(np.square(residual).sum()), seconds)


def add_row(table: harness.Table, case: Case, rows: harness.UnlabelledSplit) -> None:
    """Learn the case's atoms, and compare each form of ShortlistOMP with its exact counterpart."""
    sparsity = case.sparsity
    learner = cdl.DictionaryLearner(
        case.n_atoms, sparsity, "reconstruct", random_state=0, max_iter=LEARNING_PASSES
    )
    atoms = learner.fit(rows.x_train).components_
    x = rows.x_test[:MAX_TEST_ROWS]

    exact = measure(atoms, x, cdl.OMP(sparsity))
    shortlist = measure(atoms, x, cdl.ShortlistOMP(sparsity))
    exact_non_negative = measure(atoms, x, cdl.OMP(sparsity, non_negative=True))
    shortlist_non_negative = measure(atoms, x, cdl.ShortlistOMP(sparsity, non_negative=True))
    two_rounds = measure(atoms, x, cdl.ShortlistOMP(sparsity, rounds=2))
    table.add(
        f"{case.set_name}, {case.n_atoms}, {sparsity}",
        shortlist.squared_error / exact.squared_error,
        shortlist_non_negative.squared_error / exact_non_negative.squared_error,
        two_rounds.squared_error / exact.squared_error,
        f"{shortlist.seconds / exact.seconds:.1f}",
    )


def main() -> None:
    options = harness.options(__doc__)
    table = harness.Table("set, atoms, s", "error", "non-negative", "2 rounds", "time", digits=3)
    for case in CASES:
        add_row(table, case, load_rows(options.data, case.set_name))


if __name__ == "__main__":
    main()
