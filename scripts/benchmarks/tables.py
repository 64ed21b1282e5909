"""Test accuracy on ordinary tables, beside an SVM, boosted trees and a random forest."""

from __future__ import annotations

import harness
from harness import LabelledTable

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.svm import SVC

import cdl_lightning as cdl


def accuracy(classifier: BaseEstimator, data: LabelledTable) -> float:
    """Fit on the table's training rows, and return the accuracy on the others."""
    n_train = data.n_training_rows
    classifier.fit(data.frame[:n_train], data.y[:n_train])
    return harness.percent(classifier.score(data.frame[n_train:], data.y[n_train:]))


def with_one_hot_categories(data: LabelledTable) -> LabelledTable:
    return LabelledTable(pd.get_dummies(data.frame, dtype=float), data.y)


def with_standardised_numbers(data: LabelledTable) -> LabelledTable:
    """Standardise the numeric columns by their training rows. A constant one is only centred."""
    numbers = data.frame.select_dtypes("number")
    training_numbers = numbers[: data.n_training_rows]
    scale = training_numbers.std(ddof=0).replace(0, 1)
    standardised = (numbers - training_numbers.mean()) / scale
    return LabelledTable(data.frame.assign(**standardised), data.y)


def main() -> None:
    options = harness.options(__doc__, seeds=1)
    table = harness.Table(
        "set",
        "ours",
        "spread",
        "seconds",
        "ours, one-hot",
        "`contrast_steps=0`",
        "SVM",
        "boosted trees",
        "random forest",
    )
    for name, data in harness.labelled_tables(options.data).items():
        one_hot = with_one_hot_categories(data)
        standardised = with_one_hot_categories(with_standardised_numbers(data))
        runs = [
            harness.timed(accuracy, cdl.DictionaryClassifier(random_state=seed), data)
            for seed in range(options.seeds)
        ]
        accuracies = [run.result for run in runs]
        table.add(
            name,
            np.mean(accuracies),
            np.ptp(accuracies),
            min(run.seconds for run in runs),
            accuracy(cdl.DictionaryClassifier(random_state=0), one_hot),
            accuracy(cdl.DictionaryClassifier(random_state=0, contrast_steps=0), data),
            accuracy(SVC(C=3), standardised),
            accuracy(HistGradientBoostingClassifier(random_state=0), one_hot),
            accuracy(RandomForestClassifier(random_state=0), one_hot),
        )
    table.add_mean()


if __name__ == "__main__":
    main()
