"""Clustering beside k-means and UMAP: accuracy after Hungarian matching, and time.

--part is sets, tables, open (the number of clusters is left open), scale, or all.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness

import numpy as np
import pandas as pd
from scipy.io import loadmat
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_mutual_info_score
from sklearn.preprocessing import normalize, scale

import cdl_lightning as cdl
from cdl_lightning.model.scores import cluster_scores


def labelled_sets(data: Path) -> Iterator[tuple[str, Any, Any]]:
    for name in ("digits", "usps", "isolet", "mnist5k", "coil20", "faces", *harness.EMBEDDING_SETS):
        if name == "faces":
            file = loadmat(data / "files" / "yaleb_32x32.mat")
            x, y = file["fea"], file["gnd"].ravel()
        else:
            x, y, more, more_labels = harness.classification_set(data, name)
        if name not in ("faces", *harness.EMBEDDING_SETS):
            x, y = np.concatenate([x, more]), np.concatenate([y, more_labels])
        is_shuffled = name not in harness.EMBEDDING_SETS
        order = np.random.default_rng(0).permutation(len(x)) if is_shuffled else np.arange(len(x))
        yield name, x[order[:4000]].astype(np.float32), y[order[:4000]]


def accuracy(clusters: Any, y: Any) -> float:
    return 100 * cluster_scores(clusters, y)["accuracy"]


def ours(x: Any, k: int | None, seed: int, **settings: Any) -> Any:
    return cdl.DictionaryClusterer(k, seed, **settings).fit_predict(x)


def k_means(x: Any, k: int, seed: int) -> Any:
    return KMeans(k, n_init=10, random_state=seed).fit_predict(normalize(x - x.mean(0)))


def umap_then(x: Any, k: int | None, seed: int) -> Any:
    """Unseeded, as a seed would keep UMAP to one core."""
    from umap import UMAP

    points = UMAP(n_components=10, min_dist=0).fit_transform(normalize(x - x.mean(0)))
    second = KMeans(k, n_init=10, random_state=seed) if k else HDBSCAN(min_cluster_size=15)
    return second.fit_predict(points)


def on_sets(data: Path, seeds: range) -> None:
    table = harness.Table("set", "ours", "seconds", "UMAP, k-means", "seconds", "k-means")
    for name, x, y in labelled_sets(data):
        k, cells = len(set(y)), []
        for method in (ours, umap_then, k_means):
            if not table.rows:
                method(x, k, 0)
            runs = [harness.timed(method, x, k, seed) for seed in seeds]
            cells += np.mean([(accuracy(found, y), seconds) for found, seconds in runs], 0).tolist()
        table.add(name, *cells[:5])
    table.add_mean()


def left_open(data: Path, seeds: range) -> None:
    table = harness.Table(
        "adjusted mutual information", "ours", "clusters", "UMAP, HDBSCAN", "true"
    )
    for name, x, y in labelled_sets(data):
        found = [[method(x, None, seed) for seed in seeds] for method in (ours, umap_then)]
        own, peer = (np.mean([adjusted_mutual_info_score(y, f) for f in runs]) for runs in found)
        counts = ", ".join(str(clusters.max() + 1) for clusters in found[0])
        table.add(name, 100 * float(own), counts, 100 * float(peer), len(set(y)))
    table.add_mean()


def on_tables(data: Path, seeds: range) -> None:
    table = harness.Table("table", "ours", "k-means")
    for path in sorted((data / "tables").glob("*.csv.gz")):
        y = (frame := pd.read_csv(path)).pop("label")
        numbers, k = frame.select_dtypes("number").columns, y.nunique()
        plain = pd.get_dummies(frame.assign(**{n: scale(frame[n]) for n in numbers}), dtype=float)
        own = [accuracy(ours(frame, k, seed), y) for seed in seeds]
        peer = [accuracy(KMeans(k, n_init=10, random_state=s).fit_predict(plain), y) for s in seeds]
        table.add(path.name.split(".")[0], float(np.mean(own)), float(np.mean(peer)))
    table.add_mean()


def at_scale(data: Path, seeds: range) -> None:
    table = harness.Table("rows of 64 features", "seconds", "accuracy")
    for n_rows in (10_000, 100_000, 1_000_000):
        x, y = make_blobs(n_rows, 64, centers=10, cluster_std=6, random_state=0)
        found, seconds = harness.timed(ours, x.astype(np.float32), None, 0)
        table.add(f"{n_rows:,}", seconds, accuracy(found, y))


def main() -> None:
    options = harness.options(__doc__, seeds=3, part="all")
    warnings.simplefilter("ignore")
    parts = {"sets": on_sets, "tables": on_tables, "open": left_open, "scale": at_scale}
    for name, part in parts.items():
        if options.part in (name, "all"):
            part(options.data, range(options.seeds))


if __name__ == "__main__":
    main()
