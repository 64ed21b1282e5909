"""The features benchmark at batch 16, with and without negatives from beyond the batch."""

from __future__ import annotations

import harness

import features
import numpy as np

import cdl_lightning as cdl

SETS = ("digits", "usps", "isolet", "mnist5k")
BATCH_SIZE = 16


def probe_accuracy(recipe: cdl.Recipe, split: harness.Split, seed: int) -> float:
    model = harness.fit_recipe(
        recipe, split.x_train, batch_size=BATCH_SIZE, val_fraction=0.0, seed=seed
    )
    return features.probe_model(model, split)


def main() -> None:
    options = harness.options(__doc__, seeds=3)
    table = harness.Table("negatives", *SETS, "mean")
    splits = [features.centred_set(options.data, name) for name in SETS]
    # A recipe copies its negatives for each fit, so no fit sees those of another.
    sources = {
        "the batch alone": None,
        "`MomentumQueue`": cdl.MomentumQueue(),
        "`MemoryBank`": cdl.MemoryBank(),
    }
    for name, negatives in sources.items():
        recipe = cdl.Recipe("features", features.N_ATOMS, features.SPARSITY, negatives=negatives)
        accuracies = np.empty((options.seeds, len(splits)))
        for seed in range(options.seeds):
            accuracies[seed] = [probe_accuracy(recipe, split, seed) for split in splits]
        set_cells = [harness.spread(set_accuracies) for set_accuracies in accuracies.T]
        table.add(name, *set_cells, harness.spread(accuracies.mean(axis=1)))


if __name__ == "__main__":
    main()
