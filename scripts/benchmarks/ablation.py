"""What pretraining, assignment and penalties change: mean and standard deviation over seeds."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness

import numpy as np
import torch
from features import probe_model
from sklearn.metrics import roc_auc_score

import cdl_lightning as cdl
from cdl_lightning.data.labels import place_in_class
from cdl_lightning.dictionary.assignment import (
    assign_atoms,
    atoms_by_group,
    count_usage,
    share_atoms,
)
from cdl_lightning.dictionary.refinement import Refinement, refine
from cdl_lightning.dictionary.residuals import residual, separate_errors

PASSES, UNIT = 10, cdl.Preprocessing(unit=True)
PAPER = {
    "start": "random",
    "steps": 10,
    "optimizer": "sgd",
    "learning_rate": 1e-3,
    "schedule": "constant",
    "reconstruction": 0,
}
# Ours comes first: the time that it takes, with its passes, is the others' budget.
STARTS: dict[str, dict[str, Any]] = {
    "our pretraining": {"steps": 150, "reconstruction": 10},
    "reconstruction term alone": {"steps": 150, "reconstruction": 10, "contrastive": 0},
    "the paper's recipe": PAPER,
    "data rows": {"steps": 0},
    "random": {"start": "random", "steps": 0},
}
Results = dict[str, dict[str, list[float]]]


class Job:
    """Pretrain, perhaps assign, and refine, with the rows and sizes held fixed."""

    def __init__(
        self, x: Any, y: Any, n_atoms: int, sparsity: int, steps: cdl.Preprocessing, seed: int
    ) -> None:
        self.n_atoms, self.coder, self.seed = n_atoms, cdl.OMP(sparsity), seed
        self.make_data = partial(
            cdl.VectorDataModule, x, y, val_fraction=0.0, preprocessing=steps, seed=seed
        )
        data = self.make_data()
        self.train, self.classes = data.options.prepare(data.dataset).train, data.dataset.classes

    def pretrain(self, settings: dict[str, Any]) -> torch.Tensor:
        paper, labelled = settings is PAPER, self.classes is not None
        augment = (
            [cdl.Rotation(), cdl.Cutout(), cdl.Noise(), cdl.Blur()] if paper else [cdl.Noise()]
        )
        positives: Any = "class" if labelled and not paper else "views"
        recipe = cdl.Recipe(
            "reconstruct",
            self.n_atoms,
            coder=self.coder,
            refine_iter=0,
            positives=positives,
            **settings,
        )
        atoms = (
            recipe.assemble(self.make_data(16 if paper else 128, augment=augment))
            .fit_quietly()
            .layer.atoms.detach()
        )
        return atoms

    def refine(
        self, atoms: torch.Tensor, until: float = 0, method: Any = "hungarian", penalty: Any = None
    ) -> list[torch.Tensor]:
        """The atoms after PASSES passes, and when the clock has also reached ``until``."""
        rows, pairs = self.train, [(torch.arange(len(atoms)), self.train)]
        if self.classes is not None:
            sizes = np.bincount(rows.targets)
            usage = count_usage([rows], atoms, self.coder, len(sizes)).numpy() / sizes[:, None]
            self.groups = torch.from_numpy(
                assign_atoms(usage, share_atoms(len(atoms), sizes), method)
            )
            pairs = list(zip(atoms_by_group(self.groups), rows.by_class(), strict=True))
        passes = refine(atoms, self.coder, pairs, Refinement(10**6, penalty=penalty), self.seed)
        early = late = [next(passes)[0] for _ in range(PASSES)][-1]
        while time.perf_counter() < until:
            late = next(passes)[0]
        return [early, late]

    def rows(self, raw: np.ndarray) -> torch.Tensor:
        return self.train.preprocessor(torch.from_numpy(raw))[0].float()

    def errors(self, atoms: torch.Tensor, raw: np.ndarray) -> torch.Tensor:
        return residual(self.rows(raw), None, atoms, self.coder).norm(dim=1)

    def accuracy(self, atoms: torch.Tensor, raw: np.ndarray, truth: np.ndarray) -> float:
        best = separate_errors(self.rows(raw), None, atoms, self.groups, self.coder).argmin(1)
        return 100 * float(np.mean(self.classes[best] == truth))


def compare_starts(
    job: Job, measure: Callable[[torch.Tensor], dict[str, float]], results: list[Results]
) -> None:
    budget = 0.0
    for name, settings in STARTS.items():
        began = time.perf_counter()
        both = job.refine(job.pretrain(settings), until=began + budget)
        budget = budget or time.perf_counter() - began
        for table, atoms in zip(results, both, strict=True):
            for column, value in measure(atoms).items():
                table[name][column].append(value)


def starts(data: Path, seed: int, results: list[Results]) -> None:
    for name in ("digits", "usps", "isolet"):
        x, y, new, truth = harness.classification_set(data, name)
        whole, split = Job(x, None, 128, 8, UNIT, seed), Job(x, y, 12 * len(set(y)), 5, UNIT, seed)

        def fit(atoms: torch.Tensor, job: Job = whole, new: Any = new) -> dict[str, float]:
            error = 100 * float(job.errors(atoms, new).square().mean().sqrt())
            return {"error, %": error, "coherence, %": 100 * cdl.coherence(atoms)}

        compare_starts(whole, fit, results)
        compare_starts(
            split, lambda a, j=split, t=(new, truth): {"accuracy": j.accuracy(a, *t)}, results
        )
    table = cdl.Preprocessing(centre=True, scale="columns", constant=3.0)
    for name, x, y, new, truth in harness.anomaly_sets(data):
        if name in ("cardiotocography", "landsat", "spambase"):
            job = Job(x[y == 0], None, 64, 1, table, seed)
            compare_starts(
                job,
                lambda a, j=job, x=new, y=truth: {
                    "ROC-AUC": 100 * roc_auc_score(y, j.errors(a, x))
                },
                results,
            )


def stages(data: Path, seed: int, results: Results) -> None:
    variants: dict[str, dict[str, Any]] = {"Hungarian": {}, "greedy": {"method": "greedy"}}
    variants |= {f"Hungarian, {p.__name__}": {"penalty": p()} for p in (cdl.IDL, cdl.IDB, cdl.ITDB)}
    for name in ("digits", "isolet", "yaleb"):
        x, y, new, truth = harness.classification_set(data, name)
        job = Job(x, y, 12 * len(set(y)), 5, UNIT, seed)
        start = job.pretrain(STARTS["our pretraining"])
        for variant, settings in variants.items():
            results[variant][name].append(
                job.accuracy(job.refine(start, **settings)[0], new, truth)
            )


def few_labels(data: Path, seed: int, results: Results) -> None:
    for name in ("digits", "usps", "isolet"):
        x, y, new, truth = harness.classification_set(data, name)
        few = place_in_class(y.astype(int), np.random.default_rng(seed))[0] < 5
        scores = {
            "classifier, labelled rows only": 100
            * cdl.DictionaryClassifier(seed).fit(x[few], y[few]).score(new, truth),
            "classifier, unlabelled rows too": 100
            * cdl.DictionaryClassifier(seed)
            .fit(x, np.where(few, y.astype(int), -1))
            .score(new, truth),
        }
        for label, steps in (
            ("probe on codes, no pretraining", 0),
            ("probe on codes, 500 steps", 500),
        ):
            model = cdl.DictionaryLearner(128, 8, random_state=seed, steps=steps).fit(x).model_
            scores[label] = probe_model(model, x[few], y[few], new, truth)
        for label, score in scores.items():
            results[label][name].append(score)


def main() -> None:
    options = harness.options(__doc__, seeds=5)
    titles = [
        f"start, then {PASSES} passes",
        "start, at equal time",
        "stages",
        "five labels a class",
    ]
    results: list[Results] = [defaultdict(lambda: defaultdict(list)) for _ in titles]
    Job(np.random.default_rng(0).random((999, 64)), None, 64, 4, UNIT, 0).pretrain(
        PAPER
    )  # Warms up.
    for seed in range(options.seeds):
        starts(options.data, seed, results[:2])
        stages(options.data, seed, results[2])
        few_labels(options.data, seed, results[3])
    for title, rows in zip(titles, results, strict=True):
        table = harness.Table(title, *next(iter(rows.values())))
        for name, columns in rows.items():
            table.add(name, *(harness.spread(values, options.seeds) for values in columns.values()))


if __name__ == "__main__":
    main()
