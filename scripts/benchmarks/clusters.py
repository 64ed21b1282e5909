"""Clustering beside k-means and UMAP: accuracy after Hungarian matching, and time.

--part is sets, tables, open (the number of clusters is left open), stability, scale, or all.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import harness

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics.cluster import adjusted_mutual_info_score, contingency_matrix
from sklearn.preprocessing import normalize, scale
from sklearn.utils import shuffle

import cdl_lightning as cdl

SETS = ("digits", "usps", "isolet", "mnist5k", "coil20", "faces", *harness.EMBEDDING_SETS)
MAX_ROWS = 4000
STABILITY_SEEDS = 5
# The numbers of blobs, rows and columns.
CLEAR_BLOBS = [
    (2, 200, 4),
    (3, 1000, 5),
    (5, 30_000, 8),
    (8, 800, 6),
    (13, 3000, 10),
    (37, 4000, 20),
]

Method = Callable[[np.ndarray, int, int], np.ndarray]
"""From rows, the number of clusters and a seed to each row's cluster."""


def labelled_sets(data_folder: Path) -> dict[str, harness.LabelledRows]:
    """The first ``MAX_ROWS`` rows of each set in float32, by name."""
    sets = {}
    for name in SETS:
        x, y = all_rows(data_folder, name)
        sets[name] = harness.LabelledRows(x[:MAX_ROWS].astype(np.float32), y[:MAX_ROWS])
    return sets


def all_rows(data_folder: Path, name: str) -> harness.LabelledRows:
    """The training rows of a set of embeddings; of any other set, all of its rows, shuffled."""
    if name == "faces":
        return harness.faces(data_folder)
    split = harness.classification_set(data_folder, name)
    if name in harness.EMBEDDING_SETS:
        return harness.LabelledRows(split.x_train, split.y_train)
    x = np.concatenate([split.x_train, split.x_test])
    y = np.concatenate([split.y_train, split.y_test])
    return harness.LabelledRows(x, y).shuffled()


def accuracy(clusters: np.ndarray, y: np.ndarray) -> float:
    """The percentage of correct rows under the best one-to-one matching of clusters to classes."""
    counts = contingency_matrix(y, clusters)
    matching = linear_sum_assignment(counts, maximize=True)
    return harness.percent(counts[matching].sum() / len(y))


def ours(x: np.ndarray | pd.DataFrame, n_clusters: int | None, seed: int) -> np.ndarray:
    return cdl.DictionaryClusterer(n_clusters, random_state=seed).fit_predict(x)


def k_means(x: np.ndarray | pd.DataFrame, n_clusters: int, seed: int) -> np.ndarray:
    return KMeans(n_clusters, n_init=10, random_state=seed).fit_predict(x)


def centred_unit_rows(x: np.ndarray) -> np.ndarray:
    return normalize(x - x.mean(axis=0))


def umap_embedding(x: np.ndarray) -> np.ndarray:
    """UMAP is not seeded, since a seed would keep it to one core."""
    from umap import UMAP

    return UMAP(n_components=10, min_dist=0).fit_transform(centred_unit_rows(x))


def k_means_on_unit_rows(x: np.ndarray, n_clusters: int, seed: int) -> np.ndarray:
    return k_means(centred_unit_rows(x), n_clusters, seed)


def umap_then_k_means(x: np.ndarray, n_clusters: int, seed: int) -> np.ndarray:
    return k_means(umap_embedding(x), n_clusters, seed)


def umap_then_hdbscan(x: np.ndarray) -> np.ndarray:
    return HDBSCAN(min_cluster_size=15).fit_predict(umap_embedding(x))


def mean_accuracy(
    method: Method, rows: harness.LabelledRows, seeds: range, warm_up: bool
) -> harness.Timed[float]:
    """The mean accuracy and time over the seeds. ``warm_up`` adds an untimed run before them."""
    n_clusters = len(np.unique(rows.y))
    if warm_up:
        method(rows.x, n_clusters, 0)
    runs = [harness.timed(method, rows.x, n_clusters, seed) for seed in seeds]
    accuracies = [accuracy(run.result, rows.y) for run in runs]
    return harness.Timed(fmean(accuracies), fmean(run.seconds for run in runs))


def compare_on_sets(data_folder: Path, seeds: range) -> None:
    table = harness.Table("set", "ours", "seconds", "UMAP, k-means", "seconds", "k-means")
    for name, rows in labelled_sets(data_folder).items():
        warm_up = name == SETS[0]  # Imports and compilation are not timed.
        our_runs = mean_accuracy(ours, rows, seeds, warm_up)
        umap_runs = mean_accuracy(umap_then_k_means, rows, seeds, warm_up)
        k_means_runs = mean_accuracy(k_means_on_unit_rows, rows, seeds, warm_up)
        table.add(
            name,
            our_runs.result,
            our_runs.seconds,
            umap_runs.result,
            umap_runs.seconds,
            k_means_runs.result,
        )
    table.add_mean()


def compare_on_tables(data_folder: Path, seeds: range) -> None:
    """We get each frame as it is, and k-means gets standardised numbers and one-hot categories."""
    table = harness.Table("table", "ours", "k-means")
    for name, (frame, y) in harness.labelled_tables(data_folder).items():
        n_clusters = len(np.unique(y))
        standardised = {column: scale(frame[column]) for column in frame.select_dtypes("number")}
        numeric_frame = pd.get_dummies(frame.assign(**standardised), dtype=float)

        our_scores = [accuracy(ours(frame, n_clusters, seed), y) for seed in seeds]
        peer_scores = [accuracy(k_means(numeric_frame, n_clusters, seed), y) for seed in seeds]
        table.add(name, fmean(our_scores), fmean(peer_scores))
    table.add_mean()


def compare_with_open_count(data_folder: Path, seeds: range) -> None:
    """Each method chooses the number of clusters itself."""
    table = harness.Table(
        "adjusted mutual information", "ours", "clusters", "UMAP, HDBSCAN", "true"
    )
    for name, (x, y) in labelled_sets(data_folder).items():
        our_runs = [ours(x, n_clusters=None, seed=seed) for seed in seeds]
        peer_runs = [umap_then_hdbscan(x) for _ in seeds]
        table.add(
            name,
            harness.percent([adjusted_mutual_info_score(y, clusters) for clusters in our_runs]),
            ", ".join(str(clusters.max() + 1) for clusters in our_runs),
            harness.percent([adjusted_mutual_info_score(y, clusters) for clusters in peer_runs]),
            len(np.unique(y)),
        )
    table.add_mean()


def choices_of_count(x: np.ndarray | pd.DataFrame) -> tuple[str, int]:
    """The numbers that several seeds choose, each with the rows reordered; and how many warn."""
    counts = []
    n_warned = 0
    for seed in range(STABILITY_SEEDS):
        clusterer = cdl.DictionaryClusterer(random_state=seed).fit(shuffle(x, random_state=seed))
        counts.append(clusterer.n_clusters_)
        n_warned += any("clusters" in note for note in clusterer.summary_["notes"])
    return ", ".join(map(str, counts)), n_warned


def check_stability(data_folder: Path) -> None:
    """On real tables the seeds should agree or warn, and on clear clusters none should warn."""
    table = harness.Table("table", "clusters, by seed", "runs that warn")
    for name, (frame, _) in harness.labelled_tables(data_folder).items():
        table.add(name, *choices_of_count(frame))
    for n_blobs, n_rows, n_columns in CLEAR_BLOBS:
        x, _ = make_blobs(n_rows, n_columns, centers=n_blobs, center_box=(-15, 15), random_state=0)
        table.add(f"{n_blobs} blobs in {n_rows:,} x {n_columns}", *choices_of_count(x))


def time_at_scale() -> None:
    table = harness.Table("rows of 64 features", "seconds", "accuracy")
    for n_rows in (10_000, 100_000, 1_000_000):
        x, y = make_blobs(n_rows, n_features=64, centers=10, cluster_std=6, random_state=0)
        clusters, seconds = harness.timed(ours, x.astype(np.float32), n_clusters=None, seed=0)
        table.add(f"{n_rows:,}", seconds, accuracy(clusters, y))


def main() -> None:
    options = harness.options(__doc__, seeds=3, part="all")
    warnings.simplefilter("ignore")
    seeds = range(options.seeds)
    if options.part in ("sets", "all"):
        compare_on_sets(options.data, seeds)
    if options.part in ("tables", "all"):
        compare_on_tables(options.data, seeds)
    if options.part in ("open", "all"):
        compare_with_open_count(options.data, seeds)
    if options.part in ("stability", "all"):
        check_stability(options.data)
    if options.part in ("scale", "all"):
        time_at_scale()


if __name__ == "__main__":
    main()
