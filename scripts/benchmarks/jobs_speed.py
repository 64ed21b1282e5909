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
from typing import Any

import harness

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs, make_classification
from sklearn.decomposition import MiniBatchDictionaryLearning
from sklearn.ensemble import HistGradientBoostingClassifier, IsolationForest
from sklearn.svm import SVC

import cdl_lightning as cdl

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


def table(n_rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    x, y = make_classification(n_rows, 35, n_informative=12, n_classes=3, random_state=0)
    frame = pd.DataFrame(x).add_prefix("x")
    for name in frame.columns[30:]:
        frame[name] = pd.qcut(frame[name], 5, labels=list("abcde"))
    return frame, y


def jobs(data: Path, share: float) -> Iterator[tuple[Any, ...]]:
    """The task, our estimator, the peer, training rows, their labels, and new rows."""
    n = int(20_000 * share)
    x, y = table(6 * n)
    peer = HistGradientBoostingClassifier(random_state=0)
    yield "classify", cdl.DictionaryClassifier(0), peer, x[:n], y[:n], x[n:]
    x, y, new, _ = harness.classification_set(data, "usps")
    few = slice(None, None, round(1 / share))
    yield "images", cdl.DictionaryClassifier(0), SVC(C=100), x[few], y[few], new
    x = make_blobs(5 * n, 30, centers=8, cluster_std=4, random_state=0)[0]
    yield "detect", cdl.DictionaryDetector(random_state=0), IsolationForest(), x, None, x
    yield "cluster", cdl.DictionaryClusterer(8, random_state=0), KMeans(8), x, None, x
    x = new[np.arange(n // 4) % len(new)]
    ours = cdl.DictionaryLearner(128, sparsity=8, task="reconstruct", random_state=0)
    peer = MiniBatchDictionaryLearning(128, max_iter=3, transform_n_nonzero_coefs=8)
    yield "reconstruct", ours, peer, x, None, new


def in_python(estimator: Any, x: Any, y: Any, new: Any) -> list[float]:
    fitted, fit = harness.best_of(2, lambda: clone(estimator).fit(x, y))
    answer = getattr(fitted, "predict", None) or fitted.transform
    return [fit, harness.best_of(2, answer, new)[1], harness.best_of(30, answer, new[:1])[1]]


def by_commands(task: str, peer: Any, x: Any, y: Any, new: Any) -> Iterator[float]:
    """Our fit, our prediction, and then the peer's."""
    with tempfile.TemporaryDirectory() as folder:
        train, new = (pd.DataFrame(rows).add_prefix("c") for rows in (x, new))
        train = train if y is None else train.assign(label=y)
        for name, rows in ("train", train), ("new", new):
            rows.to_csv(f"{folder}/{name}.csv", index=False, float_format="%.6g")
        Path(folder, "peer.pickle").write_bytes(pickle.dumps(peer))
        fit = f"fit --data.path train.csv --out run --task {task}"
        ours = fit + " --data.label label" * (y is not None), "predict run new.csv --out ours.csv"
        commands = [["-m", "cdl_lightning", *words.split()] for words in ours]
        for arguments in *commands, ["-c", PEER_FIT], ["-c", PEER_PREDICT]:
            quiet = {"cwd": folder, "capture_output": True, "check": True}
            yield harness.timed(subprocess.run, [sys.executable, *arguments], **quiet)[1]


def main() -> None:
    options = harness.options(__doc__, only="", commands=1)
    titles = "job", "peer", "rows", "fit", "many rows", "one row", "`cdl fit`", "`cdl predict`"
    results = harness.Table(*titles)
    for share in 1.0, 0.05:
        for task, ours, peer, x, y, new in jobs(options.data, share):
            if options.only not in task:
                continue
            pairs = list(zip(in_python(ours, x, y, new), in_python(peer, x, y, new), strict=True))
            if options.commands and task in ("classify", "detect"):
                fit, predict, peer_fit, peer_predict = by_commands(task, peer, x, y, new)
                pairs += [(fit, peer_fit), (predict, peer_predict)]
            cells = [f"{theirs / own:.2f} ({own:.2g} s)" for own, theirs in pairs]
            results.add(task, type(peer).__name__, f"{len(x):,}", *cells, *[""] * (5 - len(cells)))


if __name__ == "__main__":
    main()
