"""Accuracy of a linear probe with five labels a class, on codes learned without labels."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness

import numpy as np
from scipy.io import loadmat
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import cdl_lightning as cdl

SETS = ("digits", "usps", "isolet", "mnist5k")
MORE_SETS = ("faces", *harness.EMBEDDING_SETS)


def faces(data: Path) -> tuple[Any, ...]:
    file = loadmat(data / "files" / "yaleb_32x32.mat")
    order = np.random.default_rng(0).permutation(len(file["fea"]))
    x, y = file["fea"][order], file["gnd"].ravel()[order]
    return x[:1600], y[:1600], x[1600:], y[1600:]


def centred_sets(data: Path, names: tuple[str, ...] = SETS) -> Iterator[tuple[Any, ...]]:
    for name in names:
        rows = faces(data) if name == "faces" else harness.classification_set(data, name)
        train, y_train, test, y_test = rows
        train, test = train.astype(np.float32), test.astype(np.float32)
        yield name, train - train.mean(0), y_train, test - train.mean(0), y_test


def probe(train: Any, y_train: Any, test: Any, y_test: Any) -> float:
    train, test, scores = normalize(train), normalize(test), []
    for draw in range(6):
        rng = np.random.default_rng(draw)
        few = np.concatenate(
            [rng.choice(np.flatnonzero(y_train == c), 5, replace=False) for c in np.unique(y_train)]
        )
        scores.append(
            LogisticRegression(C=30, max_iter=1000)
            .fit(train[few], y_train[few])
            .score(test, y_test)
        )
    return 100 * float(np.mean(scores))


def probe_model(model: cdl.Model, train: Any, y_train: Any, test: Any, y_test: Any) -> float:
    z_train, z_test = (model.encode(x).to_dense().numpy() for x in (train, test))
    return probe(z_train, y_train, z_test, y_test)


def main() -> None:
    options = harness.options(__doc__, seed=0)
    table = harness.Table("set", "our codes", "seconds", "K-SVD codes", "dense input")
    for name, *rows in centred_sets(options.data, SETS + MORE_SETS):
        ours, seconds = harness.timed(
            cdl.DictionaryLearner(128, 8, random_state=options.seed).fit, rows[0]
        )
        ksvd = cdl.DictionaryLearner(128, 8, "reconstruct", options.seed).fit(rows[0])
        table.add(
            name,
            probe_model(ours.model_, *rows),
            seconds,
            probe_model(ksvd.model_, *rows),
            probe(*rows),
        )
    table.add_mean()


if __name__ == "__main__":
    main()
