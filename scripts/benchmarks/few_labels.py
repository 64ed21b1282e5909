"""Test accuracy with five labels a class, with and without the unlabelled rows."""

from __future__ import annotations

import harness

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import cdl_lightning as cdl


def main() -> None:
    options = harness.options(__doc__, seed=0)
    table = harness.Table("set", "ours", "seconds", "labelled rows alone", "logistic regression")
    for name in ("digits", "isolet", "mnist5k", "banking77"):
        train, y_train, test, y_test = harness.classification_set(options.data, name)
        x, y, results = train[:4000], y_train[:4000].astype(int), []
        for rng in map(np.random.default_rng, range(2)):
            own_rows = (rng.permutation(np.flatnonzero(y == c))[:5] for c in np.unique(y))
            few = np.isin(np.arange(len(y)), np.concatenate(list(own_rows)))
            model = cdl.DictionaryClassifier(options.seed)
            seconds = harness.timed(model.fit, x, np.where(few, y, -1))[1]
            ours, alone = model.score(test, y_test), model.fit(x[few], y[few]).score(test, y_test)
            peer = LogisticRegression(C=30).fit(normalize(x[few] - x.mean(0)), y[few])
            linear = peer.score(normalize(test - x.mean(0)), y_test)
            results.append([100 * ours, seconds, 100 * alone, 100 * linear])
        table.add(name, *np.mean(results, 0).tolist())
    table.add_mean()


if __name__ == "__main__":
    main()
