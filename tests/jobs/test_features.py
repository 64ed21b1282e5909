import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.preprocessing import normalize

import cdl_lightning as cdl
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.dictionary.neighbours import Graph, best_metric
from cdl_lightning.jobs.features.report import Strongest
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.views import ViewSampler


def test_the_graph_equals_a_plain_search_with_the_same_penalty():
    points = torch.tensor(normalize(np.random.default_rng(0).standard_normal((1501, 6)))).float()
    likeness = (points @ points.T).fill_diagonal_(-9)
    expected = (likeness - likeness.topk(10).values.mean(1) / 2).topk(10).indices
    assert (Graph(points).neighbours == expected.numpy()).mean() > 0.999


def test_neighbours_are_found_under_large_differences_that_mean_nothing():
    """As a face's nearest rows share its lighting."""
    rng, kinds = np.random.default_rng(0), np.arange(900) % 90
    identity = rng.standard_normal((90, 60))[kinds] + 0.2 * rng.standard_normal((900, 60))
    rows = Rows(np.hstack([12 * rng.standard_normal((900, 45)), identity]))
    graph = Graph(best_metric(rows, None, rng)(rows))
    assert (kinds[graph.neighbours] == kinds[:, None]).mean() > 0.8


@pytest.mark.parametrize("task", ["features", "reconstruct"])
@pytest.mark.parametrize("non_negative", [False, True])
def test_every_atom_is_used(digits, task, non_negative):
    coder = cdl.OMP(2, non_negative=non_negative)
    settings = {"coder": coder, "sparse_output": True, "random_state": 0}
    learner = cdl.DictionaryLearner(250, task=task, **settings).fit(digits[0][:400])
    codes = learner.transform(digits[0][:400])
    assert sparse.issparse(codes) and codes.getnnz(0).min() > 0 and codes.getnnz(1).max() == 2
    assert (codes.min() >= 0) == non_negative
    np.testing.assert_allclose(
        learner.inverse_transform(codes), learner.inverse_transform(codes.toarray()), atol=1e-5
    )


def test_non_negative_atoms_are_pure_and_explain_the_rows(digits):
    x, y, new, _ = digits
    learner = cdl.DictionaryLearner(90, coder=cdl.OMP(4, non_negative=True), random_state=0).fit(x)
    plain = cdl.DictionaryLearner(90, None, "reconstruct", 0, coder=learner.coder).fit(x)
    ours, theirs = (
        np.mean([np.bincount(y[rows]).max() for rows in np.argsort(-one.transform(x), 0)[:10].T])
        for one in (learner, plain)
    )
    assert ours > max(8, theirs + 0.5)
    left = learner.inverse_transform(learner.transform(new)) - new
    assert (left**2).sum() < 0.2 * ((new - x.mean(0)) ** 2).sum()


def test_readable_atoms_keep_a_column_that_is_often_missing():
    rng = np.random.default_rng(0)
    x = np.outer(rng.choice([-1, 1], 600), np.ones(8)) + 0.01 * rng.standard_normal((600, 8))
    x[rng.random(600) < 0.6, 0] = np.nan
    learner = cdl.DictionaryLearner(2, coder=cdl.OMP(1, non_negative=True), random_state=0).fit(x)
    np.testing.assert_allclose(np.abs(learner.components_), 8**-0.5, atol=0.02)


def test_pair_noise_lies_along_the_differences_within_pairs():
    x = np.random.default_rng(0).standard_normal((40, 3))
    rows = Rows(np.vstack([x, x + np.array([0, 0, 2])]))
    rows, like = rows.relabelled(np.arange(80) % 40), torch.zeros(0).double()
    plain, noisy = (
        ViewSampler(DataOptions(augment=[]), Schema((3,)), "class", noise, rows)
        for noise in (0, 0.5)
    )
    added = noisy.for_training(rows, like, 0, 0).views - plain.for_training(rows, like, 0, 0).views
    assert not added[:, :2].any() and 0.9 < added[:, 2].abs().max() <= 1


def test_the_strongest_rows_do_not_depend_on_the_blocks_and_are_of_the_stronger_sign():
    z = torch.randn(100, 6) * (torch.rand(100, 6) > 0.5)
    z[:, 0], z[:, 5] = z[:, 0] - 9, 0
    strongest = Strongest(6, 3)
    for start in range(0, 100, 30):
        strongest.add(cdl.Codes.from_dense(z[start : start + 30]), range(start, start + 30))
    ranked = strongest.ranked()
    assert ranked[0] == (0, 1, z[:, 0].argsort()[:3].tolist()) and ranked[-1] == (5, 0, [])
