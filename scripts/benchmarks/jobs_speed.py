"""Every estimator beside the peer that a user would pick: fit, many answers, and one answer.

The command line's times include the imports and the CSV files, for the peer too.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import harness

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs, make_classification
from sklearn.decomposition import MiniBatchDictionaryLearning
from sklearn.ensemble import HistGradientBoostingClassifier, IsolationForest
from sklearn.svm import SVC

import cdl_lightning as cdl

# Every job is timed at these shares of its full size, which is a multiple of TABLE_ROWS.
SIZE_SHARES = (1.0, 0.05)
TABLE_ROWS = 20_000
NUMERIC_COLUMNS = 30
CATEGORICAL_COLUMNS = 5
# For the jobs that are timed as commands too, the options of `cdl fit`.
FIT_OPTIONS = {
    "classify": "--data.label label",
    "images": "--data.label label",
    "detect": "--task detect",
    "cluster": "--task cluster --model.n_clusters 8",
}

# These programs are the peer's counterparts of `cdl fit` and `cdl predict`.
PEER_FIT = """
import pickle, pandas
rows, model = pandas.read_csv("train.csv"), pickle.load(open("peer.pickle", "rb"))
rows = rows.astype({name: "category" for name in rows.select_dtypes(exclude="number")})
model.fit(rows.drop(columns="label", errors="ignore"), rows.get("label"))
pickle.dump(model, open("peer.pickle", "wb"))
"""
PEER_PREDICT = """
import pickle, pandas
rows, model = pandas.read_csv("new.csv"), pickle.load(open("peer.pickle", "rb"))
rows = rows.astype({name: "category" for name in rows.select_dtypes(exclude="number")})
pandas.Series(model.predict(rows)).to_csv("peer.csv")
"""

Rows = np.ndarray | pd.DataFrame


class Job(NamedTuple):
    name: str
    ours: BaseEstimator
    peer: BaseEstimator
    x_train: Rows
    x_new: Rows
    y_train: np.ndarray | None = None
    method: str = "predict"
    """The method of both estimators that answers for new rows."""


class Times(NamedTuple):
    """The seconds that we and the peer take for the same work."""

    ours: float
    peer: float

    def __str__(self) -> str:
        return f"{self.peer / self.ours:.2f} ({self.ours:.2g} s)"


def synthetic_table(n_rows: int) -> harness.LabelledTable:
    """A table with three classes, whose last columns are cut into five categories each."""
    n_columns = NUMERIC_COLUMNS + CATEGORICAL_COLUMNS
    x, y = make_classification(n_rows, n_columns, n_informative=12, n_classes=3, random_state=0)
    frame = pd.DataFrame(x).add_prefix("x")
    for column in frame.columns[NUMERIC_COLUMNS:]:
        frame[column] = pd.qcut(frame[column], 5, labels=list("abcde"))
    return harness.LabelledTable(frame, y)


def classification_jobs(usps: harness.Split, size_share: float) -> Iterator[Job]:
    n_rows = int(TABLE_ROWS * size_share)
    frame, y = synthetic_table(6 * n_rows)  # There are five new rows for each training row.
    yield Job(
        "classify",
        ours=cdl.DictionaryClassifier(random_state=0),
        peer=HistGradientBoostingClassifier(random_state=0),
        x_train=frame[:n_rows],
        y_train=y[:n_rows],
        x_new=frame[n_rows:],
    )

    stride = round(1 / size_share)
    yield Job(
        "images",
        ours=cdl.DictionaryClassifier(random_state=0),
        peer=SVC(C=100),
        x_train=usps.x_train[::stride],
        y_train=usps.y_train[::stride],
        x_new=usps.x_test,
    )


def unsupervised_jobs(usps: harness.Split, size_share: float) -> Iterator[Job]:
    n_rows = int(TABLE_ROWS * size_share)
    blobs, _ = make_blobs(5 * n_rows, n_features=30, centers=8, cluster_std=4, random_state=0)
    detector = cdl.DictionaryDetector(random_state=0)
    yield Job("detect", ours=detector, peer=IsolationForest(), x_train=blobs, x_new=blobs)
    clusterer = cdl.DictionaryClusterer(n_clusters=8, random_state=0)
    yield Job("cluster", ours=clusterer, peer=KMeans(n_clusters=8), x_train=blobs, x_new=blobs)

    repeated_rows = np.arange(n_rows // 4) % len(usps.x_test)
    yield Job(
        "reconstruct",
        ours=cdl.DictionaryLearner(128, sparsity=8, task="reconstruct", random_state=0),
        peer=MiniBatchDictionaryLearning(128, max_iter=3, transform_n_nonzero_coefs=8),
        x_train=usps.x_test[repeated_rows],
        x_new=usps.x_test,
        method="transform",
    )


def time_estimator(estimator: BaseEstimator, job: Job) -> list[float]:
    """The seconds to fit, to answer for all new rows, and to answer for one."""
    fitted, fit_seconds = harness.best_of(2, lambda: clone(estimator).fit(job.x_train, job.y_train))
    answer = getattr(fitted, job.method)
    many_rows_seconds = harness.best_of(2, answer, job.x_new).seconds
    one_row_seconds = harness.best_of(30, answer, job.x_new[:1]).seconds
    return [fit_seconds, many_rows_seconds, one_row_seconds]


def time_in_python(job: Job) -> list[Times]:
    our_times = time_estimator(job.ours, job)
    peer_times = time_estimator(job.peer, job)
    return [Times(ours, peer) for ours, peer in zip(our_times, peer_times, strict=True)]


def write_files(job: Job, folder: Path) -> None:
    """Write the rows as train.csv and new.csv, and the unfitted peer as peer.pickle."""
    train = pd.DataFrame(job.x_train).add_prefix("c")
    if job.y_train is not None:
        train = train.assign(label=job.y_train)
    train.to_csv(folder / "train.csv", index=False, float_format="%.6g")
    new = pd.DataFrame(job.x_new).add_prefix("c")
    new.to_csv(folder / "new.csv", index=False, float_format="%.6g")
    (folder / "peer.pickle").write_bytes(pickle.dumps(job.peer))


def time_commands(job: Job) -> list[Times]:
    """The times to fit from a CSV file and to predict for another, each in a fresh process."""
    fit = f"fit --data.path train.csv --out run --overwrite {FIT_OPTIONS[job.name]}"
    predict = "predict run new.csv --out ours.csv --overwrite"

    with tempfile.TemporaryDirectory() as folder:

        def run_python(*arguments: str) -> float:
            command = [sys.executable, *arguments]
            return harness.best_of(
                2, subprocess.run, command, cwd=folder, capture_output=True, check=True
            ).seconds

        write_files(job, Path(folder))
        our_fit = run_python("-m", "cdl_lightning", *fit.split())
        our_prediction = run_python("-m", "cdl_lightning", *predict.split())
        peer_fit = run_python("-c", PEER_FIT)
        peer_prediction = run_python("-c", PEER_PREDICT)
    return [Times(our_fit, peer_fit), Times(our_prediction, peer_prediction)]


def main() -> None:
    options = harness.options(__doc__, only="", commands=1)
    table = harness.Table(
        "job", "peer", "rows", "fit", "many rows", "one row", "`cdl fit`", "`cdl predict`"
    )
    usps = harness.classification_set(options.data, "usps")
    for size_share in SIZE_SHARES:
        for job in [*classification_jobs(usps, size_share), *unsupervised_jobs(usps, size_share)]:
            if options.only not in job.name:
                continue
            cells: list[object] = [job.name, type(job.peer).__name__, f"{len(job.x_train):,}"]
            cells += time_in_python(job)
            if options.commands and job.name in FIT_OPTIONS:
                cells += time_commands(job)
            else:
                cells += ["", ""]
            table.add(*cells)


if __name__ == "__main__":
    main()
