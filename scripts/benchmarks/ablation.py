"""What each part earns: mean and standard deviation over seeds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import harness

import numpy as np
from features import probe_model

import cdl_lightning as cdl

ATOMS_PER_CLASS = 4
SPARSITY = 2
PRETRAINING_STEPS = 100
LONG_PRETRAINING_STEPS = 300
CONTRAST_STEPS = 300
WHITENING = 0.3


class Score(NamedTuple):
    """One seed's value for one cell of a table."""

    row: str
    column: str
    value: float


class Variant(NamedTuple):
    """A classifier's stages: settings of its ``Recipe``, and ``whiten`` of its preprocessing."""

    settings: dict[str, object]
    whiten: float | None = None


PAPER_PRETRAINING = {
    "start": "random",
    "steps": 10,
    "optimizer": "sgd",
    "learning_rate": 1e-3,
    "schedule": "constant",
    "positives": "views",
    "reconstruction": 0,
}
PRETRAINING = {"steps": PRETRAINING_STEPS}
CONTRAST = {"contrast_steps": CONTRAST_STEPS}
VARIANTS = {
    "K-SVD alone": Variant({}),
    "the paper's pretraining, then K-SVD": Variant(PAPER_PRETRAINING),
    "our pretraining, then K-SVD": Variant(PRETRAINING),
    "greedy assignment": Variant({"assignment": "greedy"}),
    "K-SVD with IDL": Variant({"penalty": cdl.IDL()}),
    "K-SVD with IDB": Variant({"penalty": cdl.IDB()}),
    "K-SVD with ITDB": Variant({"penalty": cdl.ITDB()}),
    "K-SVD, then contrast": Variant(CONTRAST),
    "pretraining, K-SVD and contrast": Variant(PRETRAINING | CONTRAST),
    "whitening and K-SVD": Variant({}, whiten=WHITENING),
    "whitening, K-SVD and contrast": Variant(CONTRAST, whiten=WHITENING),
}


def stage_scores(data_folder: Path, seed: int) -> Iterator[Score]:
    """The test accuracy of a small dictionary, trained with each variant's stages."""
    for name in ("digits", "isolet", "cifar10"):
        split = harness.classification_set(data_folder, name)
        n_atoms = ATOMS_PER_CLASS * split.n_classes
        ksvd_alone = {"n_atoms": n_atoms, "sparsity": SPARSITY, "contrast_steps": 0}
        for title, variant in VARIANTS.items():
            recipe = cdl.Recipe(**(ksvd_alone | variant.settings))
            preprocessing = cdl.Preprocessing(centre=True, whiten=variant.whiten, unit=True)
            model = harness.fit_recipe(
                recipe, split.x_train, split.y_train, preprocessing=preprocessing, seed=seed
            )
            yield Score(title, name, harness.accuracy_on_test(model, split))


def few_label_scores(data_folder: Path, seed: int) -> Iterator[Score]:
    """The test accuracy with few labels, with and without the use of the unlabelled rows."""
    for name in ("digits", "isolet"):
        split = harness.classification_set(data_folder, name)
        x = split.x_train
        y = split.y_train
        labelled = harness.draw_labelled_rows(y, seed)
        partial_labels = np.full(len(y), harness.UNLABELLED)
        partial_labels[labelled] = y[labelled]

        default = cdl.Recipe()
        no_contrast = cdl.Recipe(contrast_steps=0)
        models = {
            "the labelled rows alone": harness.fit_recipe(
                default, x[labelled], y[labelled], seed=seed
            ),
            "pseudo-labels": harness.fit_recipe(no_contrast, x, partial_labels, seed=seed),
            "pseudo-labels and contrast": harness.fit_recipe(default, x, partial_labels, seed=seed),
        }
        for title, model in models.items():
            yield Score(title, name, harness.accuracy_on_test(model, split))


def pretraining_scores(data_folder: Path, seed: int) -> Iterator[Score]:
    """The scores of the three tasks without labels, with and without pretraining."""
    usps = harness.classification_set(data_folder, "usps")
    landsat = harness.anomaly_sets(data_folder)["landsat"]
    normal_rows = landsat.x_train[landsat.y_train == 0]

    for steps in (0, LONG_PRETRAINING_STEPS):
        title = f"{steps} steps" if steps else "none"

        model = harness.fit_recipe(cdl.Recipe(steps=steps), usps.x_train, seed=seed)
        yield Score(title, "features: probe on usps", probe_model(model, usps))

        model = harness.fit_recipe(cdl.Recipe("reconstruct", steps=steps), usps.x_train, seed=seed)
        residual = model.decode(model.encode(usps.x_test)) - usps.x_test
        error = np.linalg.norm(residual) / np.linalg.norm(usps.x_test)
        yield Score(title, "reconstruct: error on usps, %", harness.percent(error))

        recipe = cdl.Recipe("detect", steps=steps, novelty=True)
        model = harness.fit_recipe(recipe, normal_rows, seed=seed)
        auc = harness.roc_auc(landsat.y_test, model.anomaly_score(landsat.x_test))
        yield Score(title, "detect: ROC-AUC on landsat", auc)


# Each table's title, and the function that gives its scores from the data's folder and a seed.
EXPERIMENTS: dict[str, Callable[[Path, int], Iterator[Score]]] = {
    "four atoms a class": stage_scores,
    "five labels a class": few_label_scores,
    "pretraining": pretraining_scores,
}


def print_table(title: str, scores: list[Score]) -> None:
    """Print each cell's spread over the seeds. Rows and columns keep the order of the scores."""
    cell_values = defaultdict(list)
    for score in scores:
        cell_values[score.row, score.column].append(score.value)

    rows = dict.fromkeys(score.row for score in scores)
    columns = dict.fromkeys(score.column for score in scores)
    table = harness.Table(title, *columns)
    for row in rows:
        table.add(row, *(harness.spread(cell_values[row, column]) for column in columns))


def main() -> None:
    options = harness.options(__doc__, seeds=3)
    for title, experiment in EXPERIMENTS.items():
        scores: list[Score] = []
        for seed in range(options.seeds):
            scores.extend(experiment(options.data, seed))
        print_table(title, scores)


if __name__ == "__main__":
    main()
