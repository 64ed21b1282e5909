"""Test accuracy with five labels a class, with and without the unlabelled rows."""

from __future__ import annotations

from typing import NamedTuple

import harness

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import cdl_lightning as cdl

SETS = ("digits", "isolet", "mnist5k", "banking77")
MAX_TRAINING_ROWS = 4000
# Each figure is the mean over this many draws of the labelled rows.
N_DRAWS = 2


class Figures(NamedTuple):
    """The table's columns: test accuracies in percent, and the time of our fit on all rows."""

    with_unlabelled_rows: float
    seconds: float
    labelled_rows_alone: float
    logistic_regression: float


def measure(split: harness.Split, draw: int, seed: int) -> Figures:
    """``draw`` seeds the choice of the labelled rows, and ``seed`` our classifier."""
    x = split.x_train[:MAX_TRAINING_ROWS]
    y = split.y_train[:MAX_TRAINING_ROWS].astype(int)
    is_labelled = np.zeros(len(y), bool)
    is_labelled[harness.draw_labelled_rows(y, draw)] = True

    classifier = cdl.DictionaryClassifier(random_state=seed)
    seconds = harness.timed(classifier.fit, x, np.where(is_labelled, y, harness.UNLABELLED)).seconds
    with_unlabelled_rows = classifier.score(split.x_test, split.y_test)

    classifier.fit(x[is_labelled], y[is_labelled])
    labelled_rows_alone = classifier.score(split.x_test, split.y_test)

    mean = x.mean(axis=0)
    peer = LogisticRegression(C=30).fit(normalize(x[is_labelled] - mean), y[is_labelled])
    peer_accuracy = peer.score(normalize(split.x_test - mean), split.y_test)
    return Figures(
        with_unlabelled_rows=harness.percent(with_unlabelled_rows),
        seconds=seconds,
        labelled_rows_alone=harness.percent(labelled_rows_alone),
        logistic_regression=harness.percent(peer_accuracy),
    )


def main() -> None:
    options = harness.options(__doc__, seed=0)
    table = harness.Table("set", "ours", "seconds", "labelled rows alone", "logistic regression")
    for name in SETS:
        split = harness.classification_set(options.data, name)
        draws = [measure(split, draw, options.seed) for draw in range(N_DRAWS)]
        table.add(name, *np.mean(draws, axis=0))
    table.add_mean()


if __name__ == "__main__":
    main()
