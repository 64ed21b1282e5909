"""Test accuracy with four atoms a class, with and without the last, contrastive stage."""

from __future__ import annotations

import harness

import cdl_lightning as cdl

ATOMS_PER_CLASS = 4
SPARSITY = 2


def mean_accuracy(split: harness.Split, n_seeds: int, contrast_steps: int | None) -> float:
    """The mean test accuracy over the seeds. ``contrast_steps=None`` is the default contrast."""
    accuracies = []
    for seed in range(n_seeds):
        classifier = cdl.DictionaryClassifier(
            random_state=seed,
            n_atoms=ATOMS_PER_CLASS * split.n_classes,
            sparsity=SPARSITY,
            contrast_steps=contrast_steps,
        )
        classifier.fit(split.x_train, split.y_train)
        accuracies.append(classifier.score(split.x_test, split.y_test))
    return harness.percent(accuracies)


def main() -> None:
    options = harness.options(__doc__, seeds=3)
    table = harness.Table("set", "ours", "`contrast_steps=0`", "gain", digits=2)
    for name in (*harness.CLASSIFICATION_SETS, *harness.EMBEDDING_SETS):
        split = harness.classification_set(options.data, name)
        with_contrast = mean_accuracy(split, options.seeds, contrast_steps=None)
        without_contrast = mean_accuracy(split, options.seeds, contrast_steps=0)
        table.add(name, with_contrast, without_contrast, with_contrast - without_contrast)
    table.add_mean()


if __name__ == "__main__":
    main()
