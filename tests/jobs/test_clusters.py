"""Clusters of tables, images, embeddings and sequences, and answers for a colleague."""

import json
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_mutual_info_score

import cdl_lightning as cdl
from cdl_lightning.model.scores import cluster_scores


def fit(x, k=None, seed=0, **settings):
    return cdl.DictionaryClusterer(k, seed, **settings).fit(x)


def accuracy(clusters, y):
    return cluster_scores(clusters, y)["accuracy"]


def test_accuracy_is_that_of_the_best_matching():
    scores = cluster_scores(np.array([0, 0, 0, 1, 1, 2, 2]), ["b", "b", "a", "a", "a", "b", None])
    assert scores["accuracy"] == pytest.approx(4 / 6)


def test_digits_beat_k_means_and_new_ones_are_assigned(digits):
    clusterer = fit(digits[0], 10)
    assert accuracy(clusterer.labels_, digits[1]) > 0.84
    assert (np.diff(np.bincount(clusterer.labels_)) <= 0).all()
    np.testing.assert_array_equal(clusterer.predict(digits[0]), clusterer.labels_)
    clusterer.save("m.safetensors")
    assert cdl.load("m.safetensors").evaluate(*digits[2:])["accuracy"] > 0.82


@pytest.mark.parametrize("flaw", ["none", "missing", "wild", "repeated", "useless"])
@pytest.mark.parametrize("seed", range(2))
def test_the_number_is_chosen(flaw, seed):
    x, y = make_blobs(600, 5, centers=4, cluster_std=1.5, random_state=1)
    rng = np.random.default_rng(seed)
    x = {
        "none": x,
        "missing": np.where(rng.random(x.shape) < 0.02, np.nan, x),
        "wild": np.vstack([x, np.full(5, 1e6)]),
        "repeated": np.vstack([x, np.tile(x[0], (300, 1))]),
        "useless": np.column_stack([x, rng.normal(0, 1000, 600), rng.integers(2, size=600)]),
    }[flaw]
    clusterer = fit(x, seed=seed)
    assert clusterer.n_clusters_ == 4 and accuracy(clusterer.labels_[:600], y) > 0.95
    assert "runners-up" in clusterer.summary_["result"] and not clusterer.summary_["notes"]


@pytest.mark.parametrize("width", [2, 8, 80])
@pytest.mark.parametrize("kind", ["random", "standard_normal"])
def test_noise_has_no_clear_clusters(kind, width):
    with pytest.warns(UserWarning, match="no clear clusters"):
        fit(getattr(np.random.default_rng(0), kind)((600, width)), steps=30 if width > 60 else None)


def test_a_table_s_probabilities_are_those_of_the_mixture():
    x = np.random.default_rng(0).normal([[-2], [2]], 1, (2, 3000)).reshape(-1, 1)
    probabilities = fit(x, 2).predict_proba([[0.0], [0.5], [3.0]]).max(1)
    np.testing.assert_allclose(probabilities, 1 / (1 + np.exp([0, -2, -12])), atol=0.09)


def test_sequences_of_any_length_are_clustered_by_their_patterns():
    rng, y = np.random.default_rng(0), np.arange(90) % 3
    x = [
        np.sin(np.arange(n) / (1 + 2 * kind) + rng.uniform(0, 7)) + rng.normal(0, 0.2, n)
        for kind, n in zip(y, rng.integers(60, 100, 90), strict=True)
    ]
    clusterer = fit(x[:60], 3)
    assert accuracy(clusterer.predict(x[60:]), y[60:]) > 0.9


@pytest.fixture(scope="module")
def customers():
    rng, kind = np.random.default_rng(0), np.repeat([0, 1, 2], [300, 200, 100])
    frame = pd.DataFrame(
        {
            "name": [f"=C{number}" for number in range(600)],
            "zip": rng.choice(["00712", "01067"], 600),
            "income": rng.normal(np.array([30_000, 90_000, 30_000])[kind], 6000).round(),
            "age": rng.normal(np.array([25, 45, 70])[kind], 4).round(),
            "plan": np.array(["Basic", "<b>Gold", "Basic"])[kind],
        }
    )
    return frame.assign(label=kind).sample(frac=1, random_state=0)


def test_segments_from_a_workbook_to_a_workbook(command, customers):
    customers.drop(columns="label").to_csv("t.csv", index=False)
    printed = command("fit", "--data.path=t.csv", "--task=cluster", "--out=run")
    assert re.search(r"Result +3 clusters, of 300 down to 100 rows.*runners-up", printed)
    page = Path("run/report.html").read_text("utf-8")
    titles = re.findall("<h2>(.*?)</h2>", page)
    assert titles == ["A map of the rows", "The clusters", "The run"]
    assert "OMP" not in page + printed
    assert re.search(r"<td>1<td>200<td>33%.*income</b>: higher, about (89|90),000", page)
    assert "&lt;b&gt;Gold in 100% (overall 33%)" in page
    customers.to_csv("new.csv", index=False)
    command("test", "run", "new.csv", "--out=scores.json")
    scores = json.loads(Path("scores.json").read_text())
    assert scores["accuracy"] == scores["adjusted_mutual_information"] == pytest.approx(1)
    for suffix in ("xlsx", "parquet", "csv"):
        command("predict", "run", "new.csv", "--keep=plan,age", f"--out=a.{suffix}")
    header, first, *_ = openpyxl.load_workbook("a.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == ["name", "plan", "age", "cluster", "probability"]
    assert "".join(cell.data_type for cell in first) == "ssnnn" and first[0].value[0] == "="
    answers = pd.read_parquet("a.parquet")
    assert answers.name.tolist() == customers.name.tolist()
    assert adjusted_mutual_info_score(answers.cluster, customers.label) == pytest.approx(1)
    assert pd.read_csv("a.csv").name.tolist() == ("'" + customers.name).tolist()


def test_a_classifier_ranks_by_one_class_and_names_the_columns(command, customers):
    customers.assign(label=np.where(customers.age > 60, "left", "stayed")).to_csv(
        "t.csv", index=False
    )
    command("fit", "--data.path=t.csv", "--data.label=label", "--out=run")
    command("predict", "run", "t.csv", "--top=20", "--keep=label", "--out=top.parquet")
    top = pd.read_parquet("top.parquet")
    assert top.probability_left.is_monotonic_decreasing and set(top.input_label) == {"left"}
    assert len(top) == 20 and top.reason.str.match(r"age is \d\d").all()
    assert command("predict", "run", "t.csv", "--top=1", "--class=stayed").count("stayed") == 2
    with pytest.raises(SystemExit, match="none of the model's"):
        command("predict", "run", "t.csv", "--top=1", "--class=gone")


def test_embeddings_are_described_by_their_typical_texts(command):
    rng, topic = np.random.default_rng(0), np.arange(200) % 2
    vectors = rng.normal(size=(2, 80))[topic] + rng.normal(size=(200, 80))
    texts = [f"a note on {['cats', 'tax'][t]} number {n}" for n, t in enumerate(topic)]
    pd.DataFrame({"text": texts, "vector": list(vectors)}).to_parquet("t.parquet")
    command("fit", "--data.path=t.parquet", "--task=cluster", "--model.n_clusters=2", "--out=run")
    lines = re.findall(
        r"<tr><td>\d<td>100<td>50%<td>(.*)", Path("run/report.html").read_text("utf-8")
    )
    assert sorted(line.count("cats") for line in lines) == [0, 3]


def test_a_small_far_segment_gets_its_own_cluster():
    x = np.random.default_rng(0).standard_normal((3000, 4))
    x[:1500, 0] += 8
    x[:24, 1] += 50
    labels = cdl.DictionaryClusterer(3, 0).fit_predict(x)
    assert np.flatnonzero(labels == 2).tolist() == list(range(24))


@pytest.mark.parametrize("seed", range(3))
def test_a_useless_column_splits_no_segment(seed):
    rng = np.random.default_rng(seed)
    x, segment = rng.standard_normal((450, 3)), rng.choice(3, 450, p=[0.5, 0.3, 0.2])
    x[:, :2] += np.array([[0, 0], [9, 20], [20, 8]])[segment]
    labels = cdl.DictionaryClusterer(random_state=0).fit_predict(x)
    assert labels.any() and all(len(set(labels[segment == s])) == 1 for s in range(3))


@pytest.mark.parametrize("k", [None, 3])
@pytest.mark.parametrize("width", [2, 5, 100])
def test_identical_rows_apart_from_the_others_are_a_cluster(k, width):
    blobs, _ = make_blobs(2000, width, centers=8 * np.eye(2, width), random_state=0)
    x = np.vstack([np.full((3000, width), -1.0 if width > 60 else -4.0), blobs])
    assert fit(x, k).summary_["chosen"]["cluster_sizes"] == [3000, 1000, 1000]


@pytest.mark.parametrize(("n_clusters", "width"), [(13, 10), (130, 80)])
def test_a_number_between_the_tried_ones_is_found(n_clusters, width):
    x, _ = make_blobs(24 * n_clusters, width, centers=n_clusters, random_state=0)
    clusterer = fit(x)
    assert clusterer.n_clusters_ == n_clusters
    assert not clusterer.summary_["notes"]


def test_the_number_depends_on_neither_seed_nor_order_and_a_close_call_warns():
    x, _ = make_blobs(500, 2, centers=9, random_state=2)
    counts = set()
    for seed in range(3):
        with pytest.warns(UserWarning, match="unstable: some samples of these rows give"):
            counts.add(fit(np.random.default_rng(seed).permutation(x), seed=seed).n_clusters_)
    assert len(counts) == 1


def test_the_report_shows_ignored_columns_and_says_nothing_twice(command):
    rng = np.random.default_rng(0)
    is_large = np.arange(400) % 2 == 0
    spend = rng.normal(100 + 100 * is_large, 10)
    frame = pd.DataFrame(
        {
            "spend": spend,
            "spend_in_cents": 100 * spend + rng.normal(size=400),
            "age": rng.normal(40 + 10 * is_large, 8),
            "churn": np.where(np.arange(400) % 8 == 0, "<b>yes", "no"),
            "refund": 3.0 * is_large,
        }
    )
    frame.to_csv("t.csv", index=False)
    options = ["--task=cluster", "--model.n_clusters=2", "--data.ignore=[churn,refund]"]
    command("fit", "--data.path=t.csv", "--out=run", *options)
    page = Path("run/report.html").read_text("utf-8")
    assert "<th>churn<th>refund" in page
    assert "<td>&lt;b&gt;yes: 25%<td>3<" in page
    assert "<td>&lt;b&gt;yes: 0%<td>0<" in page
    assert page.count("<b>spend") == page.count("<b>age") == 2


@pytest.mark.parametrize("decimals", [1, 8])
def test_a_mass_of_copies_within_a_cluster_does_not_change_the_number(decimals):
    x = make_blobs(800, 2, centers=4, random_state=1)[0].round(decimals)
    assert fit(np.vstack([x, np.tile(x[3], (600, 1))])).n_clusters_ == fit(x).n_clusters_
