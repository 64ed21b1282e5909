"""Test accuracy on ordinary tables, beside an SVM, boosted trees and a random forest."""

from __future__ import annotations

import harness

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.svm import SVC

import cdl_lightning as cdl


def main() -> None:
    options = harness.options(__doc__, seeds=1)
    peers = "SVM", "boosted trees", "random forest"
    table = harness.Table(
        "set", "ours", "spread", "seconds", "ours, one-hot", "`contrast_steps=0`", *peers
    )
    for path in sorted((options.data / "tables").glob("*.csv.gz")):
        frame = pd.read_csv(path)
        y, cut = frame.pop("label").to_numpy(), int(0.7 * len(frame))
        hot, numbers = pd.get_dummies(frame, dtype=float), frame.select_dtypes("number")
        scaled = (numbers - numbers[:cut].mean()) / numbers[:cut].std(ddof=0).replace(0, 1)

        def accuracy(model, x, y=y, cut=cut) -> float:
            return 100 * float(model.fit(x[:cut], y[:cut]).score(x[cut:], y[cut:]))

        runs = [
            harness.timed(accuracy, cdl.DictionaryClassifier(s), frame)
            for s in range(options.seeds)
        ]
        scores, seconds = np.array(runs).T
        table.add(
            path.name.split(".")[0],
            *map(float, (scores.mean(), np.ptp(scores), seconds.min())),
            accuracy(cdl.DictionaryClassifier(0), hot),
            accuracy(cdl.DictionaryClassifier(0, contrast_steps=0), frame),
            accuracy(SVC(C=3), hot.assign(**scaled)),
            accuracy(HistGradientBoostingClassifier(random_state=0), hot),
            accuracy(RandomForestClassifier(random_state=0), hot),
        )
    table.add_mean()


if __name__ == "__main__":
    main()
