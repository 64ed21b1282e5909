"""The percentage of planted atoms that a dictionary learner finds, beside SPAMS."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

import harness

import numpy as np
import spams
import torch
from sklearn.preprocessing import normalize

import cdl_lightning as cdl


@dataclass(frozen=True)
class Case:
    """After Aharon, Elad and Bruckstein (2006), whose sizes are the defaults."""

    decibels: float
    n_features: int = 20
    n_atoms: int = 50
    sparsity: int = 3
    n_rows: int = 1500
    pair_cosine: float | None = None
    is_zipf: bool = False

    def draw(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and the true atoms."""
        rng = np.random.default_rng(seed)
        atoms = normalize(rng.standard_normal((self.n_atoms, self.n_features)))
        if self.pair_cosine is not None:
            first = atoms[::2]
            across = normalize(atoms[1::2] - (atoms[1::2] * first).sum(1, keepdims=True) * first)
            atoms[1::2] = self.pair_cosine * first + np.sqrt(1 - self.pair_cosine**2) * across
        # The largest of these keys are a draw without replacement, in proportion to the weights.
        weights = 1 / np.arange(1, self.n_atoms + 1) if self.is_zipf else 1
        keys = np.log(weights) + rng.gumbel(size=(self.n_rows, self.n_atoms))
        support = np.argsort(-keys, axis=1)[:, : self.sparsity]
        x = np.einsum("rs,rsf->rf", rng.standard_normal(support.shape), atoms[support])
        x += x.std() * 10 ** (-self.decibels / 20) * rng.standard_normal(x.shape)
        return x.astype(np.float32), atoms


LARGE = {"n_features": 64, "n_atoms": 256, "sparsity": 6, "n_rows": 10_000}
CASES = {
    "10 dB": Case(10),
    "20 dB": Case(20),
    "no noise": Case(np.inf),
    "64 x 256": Case(20, **LARGE),
    "pairs at cosine 0.9": Case(20, **LARGE, pair_cosine=0.9),
    "Zipf use": Case(20, **LARGE, is_zipf=True),
}


def ours(x: np.ndarray, case: Case, seed: int) -> np.ndarray:
    learner = cdl.DictionaryLearner(case.n_atoms, case.sparsity, "reconstruct", seed)
    return learner.fit(x).components_


def with_spams(x: np.ndarray, case: Case, mode: int, lambda1: float) -> np.ndarray:
    settings = {"K": case.n_atoms, "iter": 500, "numThreads": torch.get_num_threads()}
    return spams.trainDL(x.T, mode=mode, lambda1=lambda1, verbose=False, **settings).T


LEARNERS = {
    "ours": ours,
    "SPAMS, l0": lambda x, case, _: with_spams(x, case, 3, case.sparsity),
    "SPAMS, l1": lambda x, case, _: with_spams(normalize(x), case, 2, 0.15),
}


def recovered(truth: np.ndarray, atoms: np.ndarray) -> float:
    return 100 * float((np.abs(truth @ normalize(atoms).T).max(1) > 0.99).mean())


def main() -> None:
    options = harness.options(__doc__, data=False, seeds=10, first_seed=0, peers=1)
    names = list(LEARNERS) if options.peers else ["ours"]
    table = harness.Table("% recovered (seconds)", *names, "our worst seed")
    ours(CASES["10 dB"].draw(0)[0], CASES["10 dB"], 0)  # This compiles the kernels.
    for title, case in CASES.items():
        scores = {name: [] for name in names}
        seconds = {name: [] for name in names}
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            x, truth = case.draw(seed)
            for name in names:
                atoms, spent = harness.timed(LEARNERS[name], x, case, seed)
                scores[name].append(recovered(truth, atoms))
                seconds[name].append(spent)
        cells = [f"{fmean(scores[name]):.1f} ({fmean(seconds[name]):.2f})" for name in names]
        table.add(title, *cells, min(scores["ours"]))


if __name__ == "__main__":
    main()
