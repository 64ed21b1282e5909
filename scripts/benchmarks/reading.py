"""Seconds to read a large CSV into rows, beside pyarrow's own reader."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import harness

import numpy as np
import pyarrow as pa
from pyarrow import csv

from cdl_lightning import reading

CATEGORIES = ("north", "south", "east", "west")
# Each case's name, and how many of its columns hold categories.
CASES = {"numbers": 0, "numbers and 5 categories": 5}


def write_table(
    path: Path, n_rows: int, n_columns: int, n_categorical: int, rng: np.random.Generator
) -> None:
    """Write random categories in the first columns, and Gaussian numbers in the others."""
    categories = pa.array(CATEGORIES)
    columns = []
    for _ in range(n_categorical):
        columns.append(categories.take(rng.integers(len(CATEGORIES), size=n_rows)))
    for _ in range(n_columns - n_categorical):
        columns.append(rng.normal(size=n_rows).round(6))
    names = [f"c{index}" for index in range(len(columns))]
    csv.write_csv(pa.table(columns, names), path)


def time_reader(read: Callable[[Path], object], path: Path, repeats: int) -> float:
    def read_and_discard() -> None:
        """``best_of`` would otherwise hold the rows of every run in memory."""
        read(path)

    return harness.best_of(repeats, read_and_discard).seconds


def main() -> None:
    options = harness.options(__doc__, data=False, rows=1_000_000, columns=50, repeats=3)
    rng = np.random.default_rng(0)
    table = harness.Table("columns", "ours", "pyarrow", "ratio", digits=2)
    for name, n_categorical in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            write_table(path, options.rows, options.columns, n_categorical, rng)
            our_seconds = time_reader(reading.read, path, options.repeats)
            peer_seconds = time_reader(csv.read_csv, path, options.repeats)
        table.add(name, our_seconds, peer_seconds, our_seconds / peer_seconds)


if __name__ == "__main__":
    main()
