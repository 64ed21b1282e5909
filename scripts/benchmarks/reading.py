"""Seconds to read a large CSV into rows, beside pyarrow's own reader."""

from __future__ import annotations

import tempfile
from pathlib import Path

import harness

import numpy as np
import pyarrow as pa
from pyarrow import csv

from cdl_lightning import reading


def main() -> None:
    options = harness.options(__doc__, data=False, rows=1_000_000, columns=50, repeats=3)
    rng, n_rows = np.random.default_rng(0), options.rows
    words = pa.array(["north", "south", "east", "west"])
    table = harness.Table("columns", "ours", "pyarrow", "ratio", digits=2)
    for name, n_categories in {"numbers": 0, "numbers and 5 categories": 5}.items():
        columns = [words.take(rng.integers(4, size=n_rows)) for _ in range(n_categories)]
        columns += [rng.normal(size=n_rows).round(6) for _ in range(options.columns - n_categories)]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            csv.write_csv(pa.table(columns, [f"c{i}" for i in range(len(columns))]), path)
            del columns
            ours, theirs = (
                harness.best_of(options.repeats, lambda r=read, p=path: r(p) and None)[1]
                for read in (reading.read, csv.read_csv)
            )
        table.add(name, ours, theirs, ours / theirs)


if __name__ == "__main__":
    main()
