"""Test accuracy of DictionaryClassifier with its defaults, beside an RBF SVM and DPL."""

from __future__ import annotations

import harness

import numpy as np
from dictlearn.classification import DPLClassifier
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

import cdl_lightning as cdl

CONFIDENCE_BINS = 10
MAX_DPL_ATOMS_PER_CLASS = 30


def fit_ours(split: harness.Split, seed: int) -> cdl.DictionaryClassifier:
    return cdl.DictionaryClassifier(random_state=seed).fit(split.x_train, split.y_train)


def calibration_error(classifier: cdl.DictionaryClassifier, split: harness.Split) -> float:
    """The expected calibration error on the test rows, in points.

    That is the gap between confidence and accuracy in each bin of confidence, averaged over the
    bins in proportion to their rows.
    """
    is_correct = classifier.predict(split.x_test) == split.y_test
    confidence = classifier.predict_proba(split.x_test).max(axis=1)
    bins = (confidence * CONFIDENCE_BINS).astype(int).clip(0, CONFIDENCE_BINS - 1)
    summed_gaps = np.bincount(bins, weights=confidence - is_correct)
    return harness.percent(np.abs(summed_gaps).sum() / len(is_correct))


def accuracy_with_shuffled_columns(split: harness.Split) -> float:
    """Our accuracy when we cannot tell that the rows are images, which the peers never use."""
    order = np.random.default_rng(0).permutation(split.x_train.shape[1])
    shuffled = split.map_samples(lambda x: x[:, order])
    return harness.percent(fit_ours(shuffled, seed=0).score(shuffled.x_test, shuffled.y_test))


def peer_accuracies(split: harness.Split) -> list[float]:
    """The test accuracies of the SVM and of DPL, on unit rows."""
    _, class_sizes = np.unique(split.y_train, return_counts=True)
    atoms_per_class = min(MAX_DPL_ATOMS_PER_CLASS, 3 * class_sizes.min() // 4)
    unit_rows = split.map_samples(normalize)

    accuracies = []
    for peer in (SVC(C=100), DPLClassifier(n_components=atoms_per_class, random_state=0)):
        peer.fit(unit_rows.x_train, unit_rows.y_train)
        accuracies.append(harness.percent(peer.predict(unit_rows.x_test) == unit_rows.y_test))
    return accuracies


def main() -> None:
    options = harness.options(__doc__, seeds=1)
    table = harness.Table(
        "set",
        "ours",
        "spread",
        "seconds",
        "calibration error",
        "ours, columns shuffled",
        "RBF SVM",
        "DPL",
        "chosen",
    )
    for name in harness.CLASSIFICATION_SETS:
        split = harness.classification_set(options.data, name)
        first_fit, seconds = harness.timed(fit_ours, split, seed=0)
        other_fits = [fit_ours(split, seed) for seed in range(1, options.seeds)]
        accuracies = [
            harness.percent(classifier.score(split.x_test, split.y_test))
            for classifier in [first_fit, *other_fits]
        ]
        chosen = first_fit.summary_["chosen"]
        table.add(
            name,
            np.mean(accuracies),
            np.ptp(accuracies),
            seconds,
            calibration_error(first_fit, split),
            accuracy_with_shuffled_columns(split),
            *peer_accuracies(split),
            f"{chosen['n_atoms']} atoms; {chosen['preprocessing']}",
        )
    table.add_mean()


if __name__ == "__main__":
    main()
