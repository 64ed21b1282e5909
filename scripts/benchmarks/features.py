"""Accuracy of a linear probe with five labels a class, on codes learned without labels."""

from __future__ import annotations

from pathlib import Path

import harness

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import cdl_lightning as cdl

SETS = ("digits", "usps", "isolet", "mnist5k", "faces", *harness.EMBEDDING_SETS)
N_ATOMS = 128
SPARSITY = 8
TRAINING_FACES = 1600
# The probe's accuracy is the mean over this many draws of the labelled rows.
PROBE_DRAWS = 6


def centred_set(data_folder: Path, name: str) -> harness.Split:
    """One of ``SETS`` in float32, less the mean of its training rows."""
    if name == "faces":
        x, y = harness.faces(data_folder)
        split = harness.Split(
            x_train=x[:TRAINING_FACES],
            y_train=y[:TRAINING_FACES],
            x_test=x[TRAINING_FACES:],
            y_test=y[TRAINING_FACES:],
        )
    else:
        split = harness.classification_set(data_folder, name)
    split = split.as_float32()
    mean = split.x_train.mean(axis=0)
    return split.map_samples(lambda rows: rows - mean)


def probe(split: harness.Split) -> float:
    """The test accuracy of logistic regression on unit rows, with a few labels for each class."""
    x_train, y_train, x_test, y_test = split.map_samples(normalize)
    class_rows = [np.flatnonzero(y_train == label) for label in np.unique(y_train)]

    accuracies = []
    for seed in range(PROBE_DRAWS):
        rng = np.random.default_rng(seed)
        labelled = np.concatenate(
            [rng.choice(rows, harness.LABELS_PER_CLASS, replace=False) for rows in class_rows]
        )
        classifier = LogisticRegression(C=30, max_iter=1000)
        classifier.fit(x_train[labelled], y_train[labelled])
        accuracies.append(classifier.score(x_test, y_test))
    return harness.percent(accuracies)


def probe_model(model: cdl.Model, split: harness.Split) -> float:
    """The probe's accuracy on the model's codes."""
    return probe(split.map_samples(lambda rows: model.encode(rows).to_dense().numpy()))


def main() -> None:
    options = harness.options(__doc__, seed=0)
    table = harness.Table("set", "our codes", "seconds", "K-SVD codes", "dense input")
    for name in SETS:
        split = centred_set(options.data, name)
        ours = cdl.DictionaryLearner(N_ATOMS, SPARSITY, random_state=options.seed)
        seconds = harness.timed(ours.fit, split.x_train).seconds
        ksvd = cdl.DictionaryLearner(N_ATOMS, SPARSITY, "reconstruct", random_state=options.seed)
        ksvd.fit(split.x_train)
        table.add(
            name,
            probe_model(ours.model_, split),
            seconds,
            probe_model(ksvd.model_, split),
            probe(split),
        )
    table.add_mean()


if __name__ == "__main__":
    main()
