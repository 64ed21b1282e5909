"""ROC-AUC on tables in which 3% of the rows have one cell from another row."""

from typing import Any

import harness

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import scale

import cdl_lightning as cdl


def with_swapped_cells(x: Any, rng: Any) -> tuple[Any, Any]:
    changed, is_broken = x.copy(), np.zeros(len(x), bool)
    for row in rng.choice(len(x), round(0.03 * len(x)), replace=False):
        while not is_broken[row]:
            column, other = rng.integers(x.shape[1]), rng.integers(len(x))
            if abs(x[other, column] - x[row, column]) >= x[:, column].std() > 0:
                changed[row, column], is_broken[row] = x[other, column], True
    return changed, is_broken


def main() -> None:
    options = harness.options(__doc__, seeds=3)
    table = harness.Table("set", "ours", "IsolationForest", "5-NN")
    for path in sorted((options.data / "tables").glob("*.csv.gz")):
        x = pd.read_csv(path).drop(columns="label").select_dtypes("number").to_numpy(float)
        if x.shape[1] < 5 or len(x) < 500:
            continue
        areas = []
        for seed in range(options.seeds):
            rows, is_broken = with_swapped_cells(x, np.random.default_rng(seed))
            scores = (
                -cdl.DictionaryDetector(random_state=seed).fit(rows).score_samples(rows),
                -IsolationForest(random_state=seed).fit(rows).score_samples(rows),
                NearestNeighbors().fit(scale(rows)).kneighbors()[0][:, -1],
            )
            areas.append([100 * roc_auc_score(is_broken, score) for score in scores])
        table.add(path.name.split(".")[0], *map(float, np.mean(areas, 0)))
    table.add_mean()


if __name__ == "__main__":
    main()
