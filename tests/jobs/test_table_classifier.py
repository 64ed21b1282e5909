"""The parts of a table's classifier: its preprocessing, its prototypes and its kernel."""

import numpy as np
import pytest
import torch
from scipy.stats import rankdata, zscore

import cdl_lightning as cdl
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.tables.column_weights import learn_kernel
from cdl_lightning.jobs.tables.head import MaternKernel
from cdl_lightning.jobs.tables.prototypes import find_prototypes
from cdl_lightning.jobs.tables.stages import plan_table
from cdl_lightning.training.options import DataOptions


def first_column_decides(n_rows=150):
    x = np.random.default_rng(0).standard_normal((n_rows, 3))
    return x, (x[:, 0] > 0).astype(int)


def prototypes_of(x, n_prototypes):
    """The prototypes of rows that are all of one class."""
    rows = Rows(x, np.zeros(len(x), int))
    kernel = MaternKernel.plain(torch.from_numpy(x).float())
    return find_prototypes(rows, np.array([n_prototypes]), kernel, np.random.default_rng(0)).numpy()


def test_a_column_becomes_three_parts_soft_z_score_and_one_part_rank():
    """The formula is exact at the quantiles that are knots, and interpolated between them."""
    x = np.random.default_rng(0).exponential(size=(300, 1)) ** 1.5
    data = cdl.VectorDataModule(x, np.arange(300) % 2, val_fraction=0, seed=0)
    model = cdl.Recipe(contrast_steps=0).fit_quietly(data.dataset, data.options)
    warped, _ = model.preprocess(torch.from_numpy(x))
    ranks = 12**0.5 * rankdata(x, axis=0) / 300
    expected = zscore(0.75 * 3 * np.arcsinh(zscore(x) / 3) + 0.25 * ranks)
    np.testing.assert_allclose(warped, expected, atol=0.08)


def test_a_missing_cell_is_imputed_from_the_other_columns_though_training_had_no_gaps():
    x, y = first_column_decides()
    x[:, 1] = x[:, 0] + 0.1 * x[:, 1]
    model = cdl.DictionaryClassifier(0, contrast_steps=0).fit(x, y).model_
    whole, _ = model.preprocess(torch.from_numpy(x))
    imputed, _ = model.preprocess(torch.from_numpy(x * [np.nan, 1, 1]))
    assert (imputed - whole)[:, 0].std() < 0.4  # The column's own spread is 1.


def test_each_row_is_in_one_prototype_with_at_least_two_others():
    """The rows are one-hot, so a prototype shows which of them it is the mean of."""
    is_member = prototypes_of(np.eye(20), n_prototypes=6) > 0
    assert is_member.sum(0).tolist() == [1] * 20
    assert sorted(is_member.sum(1)) == [3, 3, 3, 3, 4, 4]


def test_more_prototypes_than_the_rows_can_hide_in_are_repeats():
    prototypes = prototypes_of(np.eye(9), n_prototypes=7)
    assert len(np.unique(prototypes, axis=0)) == 3
    assert (prototypes > 0).sum(1).tolist() == [3] * 7


def test_a_prototype_is_the_mean_of_rows_that_are_near_each_other():
    x = np.random.default_rng(0).permutation(np.add.outer([0, 10, 20, 30], [-1.0, 0, 1]).ravel())
    assert np.sort(prototypes_of(x[:, None], n_prototypes=4)[:, 0]).tolist() == [0, 10, 20, 30]


@pytest.mark.parametrize(("n_classes", "n_prototypes"), [(2, 512), (10, 960), (100, 1536)])
def test_the_number_of_prototypes_goes_by_the_number_of_classes(n_classes, n_prototypes):
    plan = plan_table(DataOptions(), cdl.Recipe(), np.full(n_classes, 10_000), width=10)
    assert plan.chosen["n_atoms"] == n_prototypes


def test_noisy_labels_get_a_larger_ridge():
    x, y = first_column_decides()

    def learned_ridge(targets):
        *_, (kernel, _) = learn_kernel(Rows(x, targets), 2, 25, np.random.default_rng(0))
        return float(kernel.ridge)

    assert learned_ridge(y ^ (np.arange(150) % 4 == 0)) > 2 * learned_ridge(y)


def test_column_weights_that_held_out_rows_reject_are_undone(monkeypatch):
    blind_to_first_column = MaternKernel(torch.tensor([0.0, 1, 1]), ridge=torch.tensor(0.1))
    monkeypatch.setattr(
        "cdl_lightning.jobs.tables.stages.learn_kernel", lambda *_: [(blind_to_first_column, 0.0)]
    )
    x, y = first_column_decides()
    classifier = cdl.DictionaryClassifier(0).fit(x, y)
    assert classifier.summary_["chosen"]["column_weight_steps"] == 0
    assert classifier.score(x, y) > 0.9
