"""Test accuracy of DictionaryClassifier with its defaults, beside an RBF SVM and DPL."""

from __future__ import annotations

import harness

import numpy as np
from dictlearn.classification import DPLClassifier
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

import cdl_lightning as cdl


def calibration_error(probabilities: np.ndarray, right: np.ndarray) -> float:
    """The gap between confidence and accuracy, averaged over ten bins of confidence."""
    confidence = probabilities.max(1)
    gaps = np.bincount((confidence * 10).astype(int).clip(0, 9), weights=confidence - right)
    return 100 * float(np.abs(gaps).sum() / len(right))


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
        train, y_train, test, y_test = harness.classification_set(options.data, name)
        ours, seconds = harness.timed(cdl.DictionaryClassifier(0).fit, train, y_train)
        others = (cdl.DictionaryClassifier(s).fit(train, y_train) for s in range(1, options.seeds))
        scores = [100 * model.score(test, y_test) for model in (ours, *others)]
        right = ours.predict(test) == y_test
        # Shuffling the columns hides that rows are images, which the peers do not use either.
        order = np.random.default_rng(0).permutation(train.shape[1])
        blind = cdl.DictionaryClassifier(0).fit(train[:, order], y_train)
        n_atoms = min(30, 3 * np.unique(y_train, return_counts=True)[1].min() // 4)
        peers = [SVC(C=100), DPLClassifier(n_components=n_atoms, random_state=0)]
        chosen = ours.summary_["chosen"]
        table.add(
            name,
            float(np.mean(scores)),
            float(np.ptp(scores)),
            seconds,
            calibration_error(ours.predict_proba(test), right),
            100 * blind.score(test[:, order], y_test),
            *(
                100
                * float(
                    np.mean(p.fit(normalize(train), y_train).predict(normalize(test)) == y_test)
                )
                for p in peers
            ),
            f"{chosen['n_atoms']} atoms; {chosen['preprocessing']}",
        )
    table.add_mean()


if __name__ == "__main__":
    main()
