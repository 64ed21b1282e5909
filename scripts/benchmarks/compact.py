"""Test accuracy with four atoms a class, with and without the last, contrastive stage."""

from __future__ import annotations

import harness

import numpy as np

import cdl_lightning as cdl


def main() -> None:
    options = harness.options(__doc__, seeds=3)
    table = harness.Table("set", "ours", "`contrast_steps=0`", "gain", digits=2)
    for name in (*harness.CLASSIFICATION_SETS, *harness.EMBEDDING_SETS):
        train, y_train, test, y_test = harness.classification_set(options.data, name)
        size, scores = {"n_atoms": 4 * len(set(y_train)), "sparsity": 2}, []
        for seed in range(options.seeds):
            fits = (cdl.DictionaryClassifier(seed, contrast_steps=n, **size) for n in (None, 0))
            scores.append([model.fit(train, y_train).score(test, y_test) for model in fits])
        ours, plain = 100 * np.mean(scores, 0)
        table.add(name, ours, plain, ours - plain)
    table.add_mean()


if __name__ == "__main__":
    main()
