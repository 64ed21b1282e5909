"""What each default step earns: the job's benchmark with the step, and without it.

A step is removed by a public setting where there is one, and otherwise by patching the package.
--only chooses the steps whose job or name contains a word.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import harness

import clusters
import features
import numpy as np
import pandas as pd
import sequences
from sklearn.metrics import roc_auc_score

import cdl_lightning as cdl
from cdl_lightning.dictionary import neighbours

Settings = Mapping[str, object]
Suite = Callable[[Path, int, Settings], Iterator[float]]
"""From the data's folder, a seed and a Recipe's settings to a score for each data set."""


def fit(x: object, y: object, seed: int, settings: Settings, **options: object) -> cdl.Model:
    data = cdl.VectorDataModule(x, y, seed=seed, **options)
    return cdl.Recipe(**settings).fit_quietly(data.dataset, data.options)


def accuracy(model: cdl.Model, x: object, y: np.ndarray) -> float:
    return 100 * float(np.mean(model.predict(x) == y))


def probe(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for _, *rows in features.centred_sets(folder, features.SETS + features.MORE_SETS):
        sizes = {"n_atoms": 128, "sparsity": 8}
        model = fit(rows[0], None, seed, sizes | dict(settings), val_fraction=0.0)
        yield features.probe_model(model, *rows)


def classification(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for name in harness.CLASSIFICATION_SETS + harness.EMBEDDING_SETS:
        x, y, new, truth = harness.classification_set(folder, name)
        yield accuracy(fit(x, y, seed, settings), new, truth)


def tables(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for path in sorted((folder / "tables").glob("*.csv.gz")):
        frame = pd.read_csv(path)
        y = frame.pop("label").to_numpy()
        cut = int(0.7 * len(frame))
        yield accuracy(fit(frame[:cut], y[:cut], seed, settings), frame[cut:], y[cut:])


def clustering(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for _, x, y in clusters.labelled_sets(folder):
        model = fit(x, None, seed, {"task": "cluster", "n_clusters": len(set(y)), **settings})
        yield 100 * model.evaluate(x, y)["accuracy"]


def sequence_classes(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for _, x, y, new, truth in sequences.sets(folder):
        yield accuracy(fit(x, y, seed, settings, sequences=True), new, truth)


def sequence_clusters(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for _, x, y, _, _ in sequences.sets(folder):
        task = {"task": "cluster", "n_clusters": len(set(y))}
        model = fit(x, None, seed, task | dict(settings), sequences=True)
        yield 100 * model.evaluate(x, y)["accuracy"]


def flat_rows(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    """Sequences of one channel, given as plain rows and read as ``cdl fit`` reads them."""
    for _, x, y, new, truth in sequences.sets(folder):
        if x.shape[2] == 1 and x.shape[1] == new.shape[1]:
            data = cdl.VectorDataModule(x[..., 0], y, seed=seed)
            recipe = cdl.Recipe(**settings)
            model = recipe.fit_quietly(
                recipe.best_reading(data.dataset, data.options), data.options
            )
            yield accuracy(model, new[..., 0], truth)


def contaminated(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for _, x, _, new, truth in harness.anomaly_sets(folder):
        model = fit(x, None, seed, {"task": "detect", **settings})
        yield 100 * roc_auc_score(truth, model.anomaly_score(new))


def clean(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for _, x, y, new, truth in harness.anomaly_sets(folder):
        model = fit(x[y == 0], None, seed, {"task": "detect", "novelty": True, **settings})
        yield 100 * roc_auc_score(truth, model.anomaly_score(new))


@dataclass(frozen=True)
class Ablation:
    suite: Suite
    step: str
    settings: Settings = field(default_factory=dict)
    patches: Mapping[str, object] = field(default_factory=dict)
    """Replacements, by their paths within the package."""


def do_nothing(*_: object, **__: object) -> None:
    pass


NO_HEAD_STARTS = {
    "dictionary.neighbours._EDGES_HEAD_START": 0.0,
    "dictionary.neighbours._FULL_WHITENING": neighbours._FULL_WHITENING._replace(head_start=0.0),
}
ABLATIONS = [
    Ablation(probe, "pretraining", {"steps": 0}),
    Ablation(probe, "neighbours as positives", {"positives": "views"}),
    Ablation(probe, "pair noise", {"pair_noise": 0.0}),
    Ablation(probe, "the metrics' head starts", patches=NO_HEAD_STARTS),
    Ablation(
        probe, "moving unused atoms", patches={"jobs.features.job.use_every_atom": do_nothing}
    ),
    Ablation(classification, "K-SVD", {"refine_iter": 0}),
    Ablation(classification, "the contrast of residuals", {"contrast_steps": 0}),
    Ablation(tables, "column weights", {"contrast_steps": 0}),
    Ablation(clustering, "pretraining", {"steps": 0}),
    Ablation(clustering, "the metrics' head starts", patches=NO_HEAD_STARTS),
    Ablation(sequence_classes, "pretraining", {"steps": 0}),
    Ablation(sequence_classes, "K-SVD and pretraining", {"steps": 0, "start": "random"}),
    Ablation(sequence_classes, "K-SVD's passes and pretraining", {"steps": 0, "refine_iter": 0}),
    Ablation(sequence_clusters, "pretraining", {"steps": 0}),
    Ablation(sequence_clusters, "K-SVD and pretraining", {"steps": 0, "start": "random"}),
    Ablation(
        flat_rows,
        "trying them as sequences",
        patches={"jobs.sequences.job.SequenceClassification.adopt": do_nothing},
    ),
    Ablation(contaminated, "K-SVD", {"refine_iter": 0}),
    Ablation(contaminated, "trimming", patches={"jobs.detection.job._TRIM": 0.0}),
    Ablation(clean, "K-SVD", {"refine_iter": 0}),
]


def mean_scores(ablation: Ablation, folder: Path, n_seeds: int) -> np.ndarray:
    """For each seed, the mean over the data sets."""
    with contextlib.ExitStack() as patches:
        for path, replacement in ablation.patches.items():
            patches.enter_context(mock.patch(f"cdl_lightning.{path}", replacement))
        scores = [list(ablation.suite(folder, seed, ablation.settings)) for seed in range(n_seeds)]
    return np.mean(scores, axis=1)


def main() -> None:
    options = harness.options(__doc__, seeds=3, only="")
    warnings.simplefilter("ignore")

    @functools.cache
    def with_defaults(suite: Suite) -> np.ndarray:
        return mean_scores(Ablation(suite, "none"), options.data, options.seeds)

    table = harness.Table("benchmark", "step", "with", "without", "gain, by seed", digits=2)
    for ablation in ABLATIONS:
        job = ablation.suite.__name__.replace("_", " ")
        if options.only not in f"{job} {ablation.step}":
            continue
        default = with_defaults(ablation.suite)
        ablated = mean_scores(ablation, options.data, options.seeds)
        gains = ", ".join(f"{gain:+.2f}" for gain in default - ablated)
        table.add(job, ablation.step, float(default.mean()), float(ablated.mean()), gains)


if __name__ == "__main__":
    main()
