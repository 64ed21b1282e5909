"""ROC-AUC on tables in which 3% of the rows have one cell from another row."""

from __future__ import annotations

from pathlib import Path

import harness

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.preprocessing import scale

import cdl_lightning as cdl

BROKEN_SHARE = 0.03
# Tables with fewer numeric columns or rows are left out.
MIN_COLUMNS = 5
MIN_ROWS = 500


def numeric_tables(data_folder: Path) -> dict[str, np.ndarray]:
    """The numeric columns of each table that has enough of them, and enough rows."""
    tables = {}
    for name, (frame, _) in harness.labelled_tables(data_folder).items():
        x = frame.select_dtypes("number").to_numpy(float)
        if x.shape[1] >= MIN_COLUMNS and len(x) >= MIN_ROWS:
            tables[name] = x
    return tables


def with_foreign_cells(x: np.ndarray, rng: np.random.Generator) -> harness.LabelledRows:
    """A copy in which some rows have one cell from another row. The label is True for those.

    A cell is drawn again until it changes by at least its column's standard deviation.
    """
    n_rows, n_columns = x.shape
    changed = x.copy()
    is_broken = np.zeros(n_rows, bool)
    for row in rng.choice(n_rows, round(BROKEN_SHARE * n_rows), replace=False):
        while not is_broken[row]:
            column = rng.integers(n_columns)
            foreign_value = x[rng.integers(n_rows), column]
            deviation = x[:, column].std()
            if deviation > 0 and abs(foreign_value - x[row, column]) >= deviation:
                changed[row, column] = foreign_value
                is_broken[row] = True
    return harness.LabelledRows(changed, is_broken)


def detection_aucs(x: np.ndarray, seed: int) -> list[float]:
    """Break some rows, and give the ROC-AUC of each method when it fits and scores all rows."""
    rows, is_broken = with_foreign_cells(x, np.random.default_rng(seed))
    method_scores = [
        -cdl.DictionaryDetector(random_state=seed).fit(rows).score_samples(rows),
        -IsolationForest(random_state=seed).fit(rows).score_samples(rows),
        harness.fifth_neighbour_distances(scale(rows)),
    ]
    return [harness.roc_auc(is_broken, scores) for scores in method_scores]


def main() -> None:
    options = harness.options(__doc__, seeds=3)
    table = harness.Table("set", "ours", "IsolationForest", "5-NN")
    for name, x in numeric_tables(options.data).items():
        aucs = [detection_aucs(x, seed) for seed in range(options.seeds)]
        table.add(name, *np.mean(aucs, axis=0))
    table.add_mean()


if __name__ == "__main__":
    main()
