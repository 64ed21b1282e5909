"""The features benchmark at batch 16, with and without negatives from beyond the batch."""

from __future__ import annotations

import harness

from features import SETS, centred_sets, probe_model

import cdl_lightning as cdl


def main() -> None:
    options = harness.options(__doc__, seeds=3)
    table, sets = harness.Table("negatives", *SETS, "mean"), list(centred_sets(options.data))
    sources = {
        "the batch alone": type(None),
        "`MomentumQueue`": cdl.MomentumQueue,
        "`MemoryBank`": cdl.MemoryBank,
    }
    for name, source in sources.items():
        scores = []
        for seed in range(options.seeds):
            for _, *rows in sets:
                data = cdl.VectorDataModule(rows[0], batch_size=16, val_fraction=0.0, seed=seed)
                recipe = cdl.Recipe("features", 128, 8, negatives=source())
                scores.append(probe_model(recipe.fit_quietly(data.dataset, data.options), *rows))
        columns = [*(scores[i :: len(sets)] for i in range(len(sets))), scores]
        table.add(name, *(harness.spread(column, options.seeds) for column in columns))


if __name__ == "__main__":
    main()
