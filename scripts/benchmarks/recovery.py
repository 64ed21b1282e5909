"""The percentage of planted atoms that a dictionary learner finds, beside SPAMS."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import harness

import numpy as np
import spams
import torch

import cdl_lightning as cdl

# A true atom is recovered if its absolute cosine with some learned atom is above this.
RECOVERY_COSINE = 0.99
SPAMS_ITERATIONS = 500
SPAMS_L1_WEIGHT = 0.15


def normalize(rows: np.ndarray) -> np.ndarray:
    """Real or complex rows at length 1."""
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


class Problem(NamedTuple):
    x: np.ndarray
    atoms: np.ndarray


@dataclass(frozen=True)
class Case:
    """The test of Aharon, Elad and Bruckstein (2006), whose sizes are the defaults."""

    decibels: float
    """The ratio of signal to noise."""
    n_features: int = 20
    n_atoms: int = 50
    sparsity: int = 3
    n_rows: int = 1500
    pair_cosine: float | None = None
    """If given, the atoms come in pairs with this cosine."""
    is_zipf: bool = False
    """Whether atom k is used in proportion to 1 / k, in place of all equally often."""
    is_complex: bool = False
    """Whether the atoms, the values and the noise are complex. SPAMS cannot take such rows."""

    def draw(self, seed: int) -> Problem:
        """Random unit atoms, and noisy rows that sum a few of them with Gaussian values."""
        rng = np.random.default_rng(seed)
        atoms = self._draw_atoms(rng)
        supports = self._draw_supports(rng)
        values = self._draw_gaussian(rng, supports.shape)
        x = np.einsum("rs,rsf->rf", values, atoms[supports])

        noise_sigma = x.std() * 10 ** (-self.decibels / 20)
        x += noise_sigma * self._draw_gaussian(rng, x.shape)
        return Problem(x.astype(np.complex64 if self.is_complex else np.float32), atoms)

    def _draw_gaussian(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Values of variance 1. Complex ones have a uniform phase."""
        if self.is_complex:
            return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / np.sqrt(2)
        return rng.standard_normal(shape)

    def _draw_atoms(self, rng: np.random.Generator) -> np.ndarray:
        atoms = normalize(self._draw_gaussian(rng, (self.n_atoms, self.n_features)))
        if self.pair_cosine is not None:
            # The second atom of each pair turns, in the pair's plane, to that angle from the first.
            first = atoms[::2]
            second = atoms[1::2]
            orthogonal = normalize(second - (second * first).sum(axis=1, keepdims=True) * first)
            atoms[1::2] = self.pair_cosine * first + np.sqrt(1 - self.pair_cosine**2) * orthogonal
        return atoms

    def _draw_supports(self, rng: np.random.Generator) -> np.ndarray:
        """Each row's atom indices, of shape (rows, sparsity).

        The largest of log(weight) + Gumbel noise are a weighted draw without replacement.
        """
        keys = rng.gumbel(size=(self.n_rows, self.n_atoms))
        if self.is_zipf:
            weights = 1 / np.arange(1, self.n_atoms + 1)
            keys += np.log(weights)
        return np.argsort(-keys, axis=1)[:, : self.sparsity]


LARGE_CASE = Case(decibels=20, n_features=64, n_atoms=256, sparsity=6, n_rows=10_000)
CASES = {
    "10 dB": Case(decibels=10),
    "20 dB": Case(decibels=20),
    "no noise": Case(decibels=np.inf),
    "64 x 256": LARGE_CASE,
    "pairs at cosine 0.9": replace(LARGE_CASE, pair_cosine=0.9),
    "Zipf use": replace(LARGE_CASE, is_zipf=True),
    "complex, 10 dB": Case(decibels=10, is_complex=True),
    "complex, 20 dB": Case(decibels=20, is_complex=True),
    "complex, no noise": Case(decibels=np.inf, is_complex=True),
}

Learner = Callable[[np.ndarray, Case, int], np.ndarray]
"""From rows, their case and a seed to the learned atoms."""


def ours(x: np.ndarray, case: Case, seed: int) -> np.ndarray:
    learner = cdl.DictionaryLearner(case.n_atoms, case.sparsity, "reconstruct", random_state=seed)
    return learner.fit(x).components_


def spams_l0(x: np.ndarray, case: Case, _seed: int) -> np.ndarray:
    return train_spams(x, case.n_atoms, mode=harness.SPAMS_L0_MODE, lambda1=case.sparsity)


def spams_l1(x: np.ndarray, case: Case, _seed: int) -> np.ndarray:
    unit_rows = normalize(x)
    return train_spams(unit_rows, case.n_atoms, mode=harness.SPAMS_L1_MODE, lambda1=SPAMS_L1_WEIGHT)


def train_spams(x: np.ndarray, n_atoms: int, mode: int, lambda1: float) -> np.ndarray:
    atom_columns = spams.trainDL(
        x.T,
        K=n_atoms,
        mode=mode,
        lambda1=lambda1,
        iter=SPAMS_ITERATIONS,
        numThreads=torch.get_num_threads(),
        verbose=False,
    )
    return atom_columns.T


def percent_recovered(true_atoms: np.ndarray, learned_atoms: np.ndarray) -> float:
    cosines = np.abs(true_atoms @ normalize(learned_atoms).conj().T)
    return harness.percent(cosines.max(axis=1) > RECOVERY_COSINE)


def measure(case: Case, learners: dict[str, Learner], seeds: range) -> list[object]:
    """A row's cells: each learner's mean recovery and time, and then our lowest recovery."""
    recoveries = defaultdict(list)
    times = defaultdict(list)
    for seed in seeds:
        problem = case.draw(seed)
        for name, learner in learners.items():
            if case.is_complex and learner is not ours:
                continue
            atoms, seconds = harness.timed(learner, problem.x, case, seed)
            recoveries[name].append(percent_recovered(problem.atoms, atoms))
            times[name].append(seconds)

    cells = dict.fromkeys(learners, "real only")
    for name in recoveries:
        cells[name] = f"{fmean(recoveries[name]):.1f} ({fmean(times[name]):.2f})"
    return [*cells.values(), min(recoveries["ours"])]


def main() -> None:
    options = harness.options(__doc__, data=False, seeds=10, first_seed=0, peers=1)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    learners: dict[str, Learner] = {"ours": ours}
    if options.peers:
        learners |= {"SPAMS, l0": spams_l0, "SPAMS, l1": spams_l1}
    table = harness.Table("% recovered (seconds)", *learners, "our worst seed")

    small_case = CASES["10 dB"]
    ours(small_case.draw(seed=0).x, small_case, seed=0)  # This compiles the kernels.
    for title, case in CASES.items():
        table.add(title, *measure(case, learners, seeds))


if __name__ == "__main__":
    main()
