"""ROC-AUC of DictionaryDetector beside IsolationForest and 5-NN, and its rate of false alarms."""

from __future__ import annotations

import harness

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import cdl_lightning as cdl


def main() -> None:
    options, alarms = harness.options(__doc__, seed=0), []
    table = harness.Table(
        "set",
        "contaminated: ours",
        "IsolationForest",
        "clean: ours",
        "5-NN",
        "alarms, % of normal rows",
        "seconds",
    )
    for name, train, y_train, test, y_test in harness.anomaly_sets(options.data):
        normal = train[y_train == 0]
        dirty, first = harness.timed(cdl.DictionaryDetector(random_state=options.seed).fit, train)
        clean, second = harness.timed(cdl.DictionaryDetector(0.05, True, options.seed).fit, normal)
        scaler = StandardScaler().fit(normal)
        scores = [
            -dirty.score_samples(test),
            -IsolationForest(random_state=options.seed).fit(train).score_samples(test),
            -clean.score_samples(test),
            NearestNeighbors()
            .fit(scaler.transform(normal))
            .kneighbors(scaler.transform(test))[0][:, -1],
        ]
        alarms.append(clean.predict(test[y_test == 0]) == -1)
        areas = (100 * float(roc_auc_score(y_test, s)) for s in scores)
        table.add(name, *areas, 100 * float(alarms[-1].mean()), max(first, second))
    table.add_mean()
    print(f"\nAlarms over all new normal rows: {np.concatenate(alarms).mean():.2%}")


if __name__ == "__main__":
    main()
