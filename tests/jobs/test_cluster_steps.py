"""Each step of clustering, against a formula or a planted case."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

import cdl_lightning as cdl
from cdl_lightning.data.preprocessing.steps import Edges
from cdl_lightning.data.schema import IgnoredColumn
from cdl_lightning.dictionary.neighbours import Graph
from cdl_lightning.jobs.clusters import counting, partition, stages
from cdl_lightning.jobs.clusters.head import GraphClusters
from cdl_lightning.jobs.clusters.profiles import describe_ignored


@pytest.fixture
def rankings(monkeypatch):
    """Records the rows, the reference and the result of each call of ``ranked_counts``."""
    calls = []
    ranked_counts = partition.ranked_counts

    def record(rows, reference, *arguments):
        candidates = ranked_counts(rows, reference, *arguments)
        calls.append((rows, reference, candidates))
        return candidates

    monkeypatch.setattr(partition, "ranked_counts", record)
    monkeypatch.setattr(counting, "ranked_counts", record)
    return calls


@pytest.fixture(scope="module")
def images(digits):
    return digits[0][:300].reshape(-1, 8, 8)


def fit(x, n_clusters=None, **settings):
    return cdl.DictionaryClusterer(n_clusters, random_state=0, **settings).fit(x)


def test_images_are_clustered_by_their_averaged_points_with_no_dictionary(images, rankings):
    clusterer = fit(images, 10)
    assert clusterer.model_.dictionary is None
    assert isinstance(clusterer.model_.head, GraphClusters)
    rows, reference, _ = rankings[0]
    torch.testing.assert_close(rows.smoothed, partition.diffused(rows.points))
    torch.testing.assert_close(reference.smoothed, partition.diffused(reference.points))


def test_steps_ask_for_a_dictionary_whose_codes_join_the_points(images, rankings):
    model = fit(images, 10, steps=2).model_
    assert model.dictionary is not None and model.head.uses_codes
    assert model.summary["chosen"]["pretraining_steps"] == 2
    rows, _, _ = rankings[0]
    codes = F.normalize(model.encode(images).to_dense().float())
    expected = partition.diffused(torch.cat([rows.points, 0.5 * codes], 1))
    torch.testing.assert_close(rows.smoothed, expected, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:The rows have no clear")
def test_edges_are_chosen_only_if_they_give_the_better_graph():
    rng = np.random.default_rng(0)
    kinds = np.arange(240) % 12
    rows, columns = np.mgrid[:16, :16]
    angles = np.pi * kinds[:, None, None] / 12
    across = rows * np.cos(angles) + columns * np.sin(angles)
    # Stripes of any phase and spacing share only their direction.
    spacings = rng.uniform(0.6, 1.6, (240, 1, 1))
    stripes = np.sin(spacings * across + rng.uniform(0, 7, (240, 1, 1)))
    assert fit(stripes, 12).model_.preprocessor.find(Edges)

    # Faint smooth shapes under strong noise show in the pixels, and not in their differences.
    shapes = np.kron(rng.normal(size=(24, 4, 4)), np.ones((4, 4)))[np.arange(240) % 24]
    noisy = shapes + 2 * rng.normal(size=shapes.shape)
    assert not fit(noisy, 12).model_.preprocessor.find(Edges)


def test_points_are_averaged_eight_times_over_the_symmetric_graph():
    points = F.normalize(torch.randn(100, 5))
    adjacency = torch.zeros(100, 100).scatter_(1, torch.from_numpy(Graph(points).neighbours), 1)
    expected = points
    for _ in range(8):
        expected = F.normalize((adjacency + adjacency.T) @ expected)
    torch.testing.assert_close(partition.diffused(points), expected, atol=1e-4, rtol=0)


def test_a_gaussian_cloud_cuts_about_as_many_edges_as_its_reference():
    x = np.random.default_rng(0).normal(size=(600, 6))
    with pytest.warns(UserWarning, match="no clear clusters"):
        assert 0.8 < fit(x, 3).summary_["chosen"]["cut_ratio"] < 1.25


@pytest.mark.filterwarnings("ignore:The rows have no clear")
def test_a_table_is_clipped_weighted_and_compared_with_its_shuffled_self(rankings):
    rng = np.random.default_rng(0)
    segment = rng.integers(2, size=1000)
    useless_flag = rng.integers(2, size=1000)
    fit(np.column_stack([rng.normal(6 * segment), segment, useless_flag]))
    rows, reference, candidates = rankings[0]

    numbers = rows.points[:, 0]
    assert (numbers == numbers.min()).sum() == (numbers == numbers.max()).sum() == 6
    np.testing.assert_allclose(rows.points[:, 1:].std(0), [1, 0.1], rtol=0.05)

    flags = reference.points[:, 1:]
    assert torch.equal(flags.sort(0).values, rows.points[:, 1:].sort(0).values)
    assert abs(np.corrcoef(reference.points[:, :2].T)[0, 1]) < 0.1

    # The two segments are about equally large, so 1 - sum(shares ** 2) is 0.5.
    halves = next(candidate for candidate in candidates if candidate.n_clusters == 2)
    assert halves.merit == pytest.approx((1 - halves.cut_ratio) ** 5 * 0.5, rel=0.01)
    for candidate in candidates:
        assert abs(candidate.merit) <= abs(1 - candidate.cut_ratio) ** 5


def test_the_head_for_two_clusters_gives_the_probabilities_of_scikit_learn():
    x = torch.randn(200, 3)
    labels = (x[:, 0] + torch.randn(200) > 0.5).long()
    coefficients, intercept = stages._logistic_regression(x, labels)
    expected = LogisticRegression(C=100).fit(x.numpy(), labels.numpy()).predict_proba(x.numpy())
    np.testing.assert_allclose((x @ coefficients + intercept).softmax(1), expected, atol=1e-3)


def test_clusters_are_numbered_by_size():
    sizes = [20, 100, 40, 80, 60]
    x = np.random.default_rng(0).normal(20 * np.repeat(np.eye(5), sizes, 0))
    clusterer = fit(x, 5)
    assert np.bincount(clusterer.labels_).tolist() == [100, 80, 60, 40, 20]
    assert clusterer.summary_["chosen"]["cluster_sizes"] == [100, 80, 60, 40, 20]


@pytest.mark.parametrize(("mean", "text"), [(12.34, "12.3"), (99.97, "100"), (999.7, "1,000")])
def test_an_ignored_column_s_mean_is_written_without_an_exponent(mean, text):
    column = IgnoredColumn("refund", np.array([mean]), levels=())
    assert describe_ignored(column, rows=np.array([0])) == text
