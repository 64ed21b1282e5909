"""Test accuracy with four atoms a class, with and without the last, contrastive stage."""

from __future__ import annotations

import harness

import cdl_lightning as cdl


def main() -> None:
    options = harness.options(__doc__, seed=0)
    table = harness.Table("set", "ours", "seconds", "`contrast_steps=0`", "gain", digits=2)
    for name in (*harness.CLASSIFICATION_SETS, *harness.EMBEDDING_SETS):
        train, y_train, test, y_test = harness.classification_set(options.data, name)
        model = cdl.DictionaryClassifier(options.seed, n_atoms=4 * len(set(y_train)), sparsity=2)
        seconds = harness.timed(model.fit, train, y_train)[1]
        ours = 100 * model.score(test, y_test)
        plain = 100 * model.set_params(contrast_steps=0).fit(train, y_train).score(test, y_test)
        table.add(name, ours, seconds, plain, ours - plain)
    table.add_mean()


if __name__ == "__main__":
    main()
