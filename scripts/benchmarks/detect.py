"""ROC-AUC of DictionaryDetector beside IsolationForest and 5-NN, and its rate of false alarms."""

from __future__ import annotations

from typing import NamedTuple

import harness

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.preprocessing import StandardScaler

import cdl_lightning as cdl

# The share of new normal rows that the clean detector is asked to flag.
ALARM_RATE = 0.05


class Comparison(NamedTuple):
    """Our ROC-AUC and a peer's on the test rows, and the time of our fit."""

    our_auc: float
    peer_auc: float
    seconds: float


def compare_contaminated(split: harness.Split, seed: int) -> Comparison:
    """Fit on all training rows, anomalies included, beside IsolationForest."""
    detector = cdl.DictionaryDetector(random_state=seed)
    seconds = harness.timed(detector.fit, split.x_train).seconds
    forest = IsolationForest(random_state=seed).fit(split.x_train)
    return Comparison(
        our_auc=harness.roc_auc(split.y_test, -detector.score_samples(split.x_test)),
        peer_auc=harness.roc_auc(split.y_test, -forest.score_samples(split.x_test)),
        seconds=seconds,
    )


def compare_clean(detector: cdl.DictionaryDetector, split: harness.Split) -> Comparison:
    """Fit ``detector`` on the normal training rows alone, beside 5-NN on standardised rows."""
    normal_rows = split.x_train[split.y_train == 0]
    seconds = harness.timed(detector.fit, normal_rows).seconds
    scaler = StandardScaler().fit(normal_rows)
    distances = harness.fifth_neighbour_distances(
        scaler.transform(normal_rows), scaler.transform(split.x_test)
    )
    return Comparison(
        our_auc=harness.roc_auc(split.y_test, -detector.score_samples(split.x_test)),
        peer_auc=harness.roc_auc(split.y_test, distances),
        seconds=seconds,
    )


def main() -> None:
    options = harness.options(__doc__, seed=0)
    table = harness.Table(
        "set",
        "contaminated: ours",
        "IsolationForest",
        "clean: ours",
        "5-NN",
        "alarms, % of normal rows",
        "seconds",
    )
    false_alarms = []
    for name, split in harness.anomaly_sets(options.data).items():
        contaminated = compare_contaminated(split, options.seed)
        clean_detector = cdl.DictionaryDetector(ALARM_RATE, novelty=True, random_state=options.seed)
        clean = compare_clean(clean_detector, split)
        is_false_alarm = clean_detector.predict(split.x_test[split.y_test == 0]) == -1
        false_alarms.append(is_false_alarm)
        table.add(
            name,
            contaminated.our_auc,
            contaminated.peer_auc,
            clean.our_auc,
            clean.peer_auc,
            harness.percent(is_false_alarm),
            max(contaminated.seconds, clean.seconds),
        )
    table.add_mean()
    print(f"\nAlarms over all new normal rows: {np.concatenate(false_alarms).mean():.2%}")


if __name__ == "__main__":
    main()
