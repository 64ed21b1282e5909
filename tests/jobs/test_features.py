"""Sparse features without labels: the neighbours that they learn from, and their atoms."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.preprocessing import normalize

import cdl_lightning as cdl
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.dictionary.neighbours import Graph, best_metric
from cdl_lightning.jobs.features.report import Meaning, Strongest
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.views import ViewSampler


def test_the_graph_equals_a_plain_search_with_the_same_penalty():
    points = torch.tensor(normalize(np.random.default_rng(0).standard_normal((1501, 6)))).float()
    cosines = (points @ points.T).fill_diagonal_(-torch.inf)
    hubness = cosines.topk(10).values.mean(1)
    expected = (cosines - hubness / 2).topk(10).indices
    assert (Graph(points).neighbours == expected.numpy()).mean() > 0.999


def test_neighbours_are_found_under_large_differences_that_mean_nothing():
    """The rows that are nearest to a photo of a face share its lighting, and not its person."""
    rng = np.random.default_rng(0)
    persons = np.arange(900) % 90
    identity = rng.standard_normal((90, 60))[persons] + 0.2 * rng.standard_normal((900, 60))
    lighting = 12 * rng.standard_normal((900, 45))
    rows = Rows(np.hstack([lighting, identity]))
    metric = best_metric(rows, None, rng)
    graph = Graph(metric(rows))
    assert (persons[graph.neighbours] == persons[:, None]).mean() > 0.8


@pytest.mark.parametrize("task", ["features", "reconstruct"])
@pytest.mark.parametrize("non_negative", [False, True])
def test_every_atom_is_used(digits, task, non_negative):
    x = digits[0][:400]
    coder = cdl.OMP(2, non_negative=non_negative)
    learner = cdl.DictionaryLearner(250, task=task, coder=coder, sparse_output=True, random_state=0)
    codes = learner.fit(x).transform(x)
    assert sparse.issparse(codes)
    assert codes.getnnz(axis=0).min() > 0
    assert codes.getnnz(axis=1).max() == 2
    assert (codes.min() >= 0) == non_negative
    np.testing.assert_allclose(
        learner.inverse_transform(codes), learner.inverse_transform(codes.toarray()), atol=1e-5
    )


def test_non_negative_atoms_are_pure_and_explain_the_rows(digits):
    x, y, new, _ = digits
    coder = cdl.OMP(4, non_negative=True)
    readable = cdl.DictionaryLearner(90, coder=coder, random_state=0).fit(x)
    plain = cdl.DictionaryLearner(90, task="reconstruct", coder=coder, random_state=0).fit(x)

    def purity(learner):
        """How many of an atom's ten strongest rows show its commonest digit, on average."""
        strongest_rows = np.argsort(-learner.transform(x), axis=0)[:10].T
        return np.mean([np.bincount(y[rows]).max() for rows in strongest_rows])

    assert purity(readable) > max(8, purity(plain) + 0.5)
    residual = readable.inverse_transform(readable.transform(new)) - new
    assert (residual**2).sum() < 0.2 * ((new - x.mean(0)) ** 2).sum()


def test_readable_atoms_keep_a_column_that_is_often_missing():
    rng = np.random.default_rng(0)
    x = np.outer(rng.choice([-1, 1], 600), np.ones(8)) + 0.01 * rng.standard_normal((600, 8))
    x[rng.random(600) < 0.6, 0] = np.nan
    learner = cdl.DictionaryLearner(2, coder=cdl.OMP(1, non_negative=True), random_state=0).fit(x)
    np.testing.assert_allclose(np.abs(learner.components_), 8**-0.5, atol=0.02)


def test_pair_noise_lies_along_the_differences_within_pairs():
    x = np.random.default_rng(0).standard_normal((40, 3))
    shifted = x + np.array([0, 0, 2])
    rows = Rows(np.vstack([x, shifted]), targets=np.arange(80) % 40)

    def views(pair_noise):
        sampler = ViewSampler(DataOptions(augment=[]), Schema((3,)), "class", pair_noise, rows)
        return sampler.for_training(rows, like=torch.zeros(0).double(), rank=0, step=0).views

    noise = views(pair_noise=0.5) - views(pair_noise=0)
    assert not noise[:, :2].any()
    assert 0.9 < noise[:, 2].abs().max() <= 1


def test_the_strongest_rows_do_not_depend_on_the_blocks_and_are_of_the_stronger_sign():
    z = torch.randn(100, 6) * (torch.rand(100, 6) > 0.5)
    z[:, 0] -= 9
    z[:, 5] = 0
    strongest = Strongest(n_atoms=6, top=3)
    for start in range(0, 100, 30):
        strongest.add(cdl.Codes.from_dense(z[start : start + 30]), range(start, start + 30))

    most_used, *_, unused = strongest.ranked()
    assert most_used == Meaning(atom=0, share=1, items=z[:, 0].argsort()[:3].tolist())
    assert unused == Meaning(atom=5, share=0, items=[])
