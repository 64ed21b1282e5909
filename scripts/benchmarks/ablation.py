"""What each part earns: mean and standard deviation over seeds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness

import numpy as np
from features import probe_model
from sklearn.metrics import roc_auc_score

import cdl_lightning as cdl

# A table's title, a row, a column and a value.
Cells = Iterator[tuple[str, str, str, float]]
PAPER = {
    "start": "random",
    "steps": 10,
    "optimizer": "sgd",
    "learning_rate": 1e-3,
    "schedule": "constant",
    "positives": "views",
    "reconstruction": 0,
}
VARIANTS: dict[str, dict[str, Any]] = {
    "K-SVD alone": {},
    "the paper's pretraining, then K-SVD": PAPER,
    "our pretraining, then K-SVD": {"steps": 100},
    "greedy assignment": {"assignment": "greedy"},
    **{f"K-SVD with {p.__name__}": {"penalty": p()} for p in (cdl.IDL, cdl.IDB, cdl.ITDB)},
    "K-SVD, then contrast": {"contrast_steps": 300},
    "pretraining, K-SVD and contrast": {"steps": 100, "contrast_steps": 300},
    "whitening and K-SVD": {"whiten": 0.3},
    "whitening, K-SVD and contrast": {"whiten": 0.3, "contrast_steps": 300},
}


def fit(x: Any, y: Any, seed: int, steps: Any = None, **settings: Any) -> cdl.Model:
    data = cdl.VectorDataModule(x, y, preprocessing=settings.pop("preprocessing", None), seed=seed)
    return cdl.Recipe(steps=steps, **settings).fit_quietly(data.dataset, data.options)


def stages(data: Path, seed: int) -> Cells:
    for name in ("digits", "isolet", "cifar10"):
        x, y, new, truth = harness.classification_set(data, name)
        for variant, changes in VARIANTS.items():
            settings = {"n_atoms": 4 * len(set(y)), "sparsity": 2, "contrast_steps": 0} | changes
            steps = cdl.Preprocessing(centre=True, whiten=settings.pop("whiten", None), unit=True)
            model = fit(x, y, seed, preprocessing=steps, **settings)
            yield "four atoms a class", variant, name, 100 * np.mean(model.predict(new) == truth)


def few_labels(data: Path, seed: int) -> Cells:
    for name in ("digits", "isolet"):
        x, y, new, truth = harness.classification_set(data, name)
        rng = np.random.default_rng(seed)
        few = np.concatenate([rng.permutation(np.flatnonzero(y == c))[:5] for c in set(y)])
        some = np.where(np.isin(np.arange(len(y)), few), y.astype(int), -1)
        for variant, model in {
            "the labelled rows alone": fit(x[few], y[few], seed),
            "pseudo-labels": fit(x, some, seed, contrast_steps=0),
            "pseudo-labels and contrast": fit(x, some, seed),
        }.items():
            yield "five labels a class", variant, name, 100 * np.mean(model.predict(new) == truth)


def other_tasks(data: Path, seed: int) -> Cells:
    x, y, new, truth = harness.classification_set(data, "usps")
    _, rows, odd, test, test_odd = next(s for s in harness.anomaly_sets(data) if s[0] == "landsat")
    for variant, steps in (("none", 0), ("300 steps", 300)):
        score = probe_model(fit(x, None, seed, steps), x, y, new, truth)
        yield "pretraining", variant, "features: probe on usps", score
        model = fit(x, None, seed, steps, task="reconstruct")
        error = np.linalg.norm(model.decode(model.encode(new)) - new) / np.linalg.norm(new)
        yield "pretraining", variant, "reconstruct: error on usps, %", 100 * error
        model = fit(rows[odd == 0], None, seed, steps, task="detect", novelty=True)
        area = roc_auc_score(test_odd, model.anomaly_score(test))
        yield "pretraining", variant, "detect: ROC-AUC on landsat", 100 * area


def main() -> None:
    options = harness.options(__doc__, seeds=3)
    results: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for seed in range(options.seeds):
        for part in (stages, few_labels, other_tasks):
            for title, row, column, value in part(options.data, seed):
                results[title][row][column].append(float(value))
    for title, rows in results.items():
        table = harness.Table(title, *next(iter(rows.values())))
        for name, columns in rows.items():
            table.add(name, *(harness.spread(values, options.seeds) for values in columns.values()))


if __name__ == "__main__":
    main()
