"""Which classifier a run chooses, what it tries on the way, and how it then plans the fit."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.jobs.classification.cross_validation import Choice, CrossValidation, Result
from cdl_lightning.jobs.classification.job import Classification, _contrast_steps
from cdl_lightning.jobs.classification.selection import (
    choose_classifier,
    looks_like_table,
    smallest_of_the_best,
)
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import DictionaryPlan

OPTIONS = DataOptions(seed=0)
UNIT_ROWS = cdl.Preprocessing(unit=True)


def blobs(n_rows=60, width=4):
    """Two classes, whose means are opposite each other."""
    y = np.arange(n_rows) % 2
    return np.random.default_rng(0).standard_normal((n_rows, width)) + 4 * y[:, None] - 2, y


def dataset_of(x, y):
    return cdl.VectorDataModule(x, y).dataset


def choose(dataset, may_be_table=False, **settings):
    recipe = cdl.Recipe(**settings)
    return choose_classifier(dataset.rows, dataset.schema, OPTIONS, recipe, may_be_table, False)


def plan_for(x, y, options=OPTIONS, **settings):
    return Classification().plan(dataset_of(x, y), options, cdl.Recipe(**settings), progress=False)


def result_with(brier_score, choice):
    return Result(choice, brier_scores=np.full(10, brier_score), accuracy=1.0)


@pytest.fixture
def tried(monkeypatch):
    """The list of all candidates by residuals that cross-validation scores."""
    choices = []
    score_residuals = CrossValidation.score_residuals

    def record(self, *args, **kwargs):
        results = score_residuals(self, *args, **kwargs)
        choices.extend(result.choice for result in results)
        return results

    monkeypatch.setattr(CrossValidation, "score_residuals", record)
    return choices


def test_the_look_of_the_columns_tells_a_table():
    def is_table(x):
        dataset = dataset_of(x, np.arange(50) % 2)
        return looks_like_table(dataset.rows.raw(), dataset.schema)

    wide = np.random.default_rng(0).standard_normal((50, 101))
    mixed_units = wide * np.logspace(0, 6, 101)
    frame = pd.DataFrame(wide).add_prefix("x")
    assert not is_table(wide)
    assert is_table(wide[:, :100])
    assert is_table(np.hstack([wide[:, :100], wide > 0]))
    assert is_table(frame.assign(colour=["red", "blue"] * 25))
    assert is_table(mixed_units)
    assert not is_table(np.where(wide > 0.5, mixed_units, 0))


def test_images_and_the_settings_of_a_dictionary_rule_out_a_table():
    x, y = blobs(n_rows=30, width=16)
    assert plan_for(x, y).dictionary is None
    assert plan_for(x, y, n_atoms=4).dictionary is None
    assert plan_for(x.reshape(-1, 4, 4), y).dictionary is not None
    assert plan_for(x, y, sparsity=1).dictionary is not None
    assert plan_for(x, y, replace(OPTIONS, preprocessing=UNIT_ROWS)).dictionary is not None


@pytest.mark.parametrize(
    ("width", "of_residuals", "is_table"),
    [(4, 0.21, True), (4, 0.19, False), (101, 0.3, False), (101, 0.31, True)],
)
def test_cross_validation_overrules_the_look(monkeypatch, width, of_residuals, is_table):
    """The prototypes' Brier score is 0.3. For a table, residuals must be lower by a third."""
    prototypes = result_with(0.3, Choice(UNIT_ROWS, is_table=True))
    residuals = result_with(of_residuals, Choice(UNIT_ROWS))
    monkeypatch.setattr(CrossValidation, "score_prototypes", lambda _: prototypes)
    monkeypatch.setattr(CrossValidation, "score_residuals", lambda *_, **__: [residuals])
    assert choose(dataset_of(*blobs(width=width)), may_be_table=True).choice.is_table == is_table


@pytest.mark.parametrize(("n_rows", "n_sampled", "n_folds"), [(900, 900, 3), (3000, 2400, 1)])
def test_the_cost_of_choosing_does_not_grow_with_the_data(n_rows, n_sampled, n_folds):
    dataset = dataset_of(*blobs(n_rows, width=101))
    validation = CrossValidation.on_sample(dataset.rows, dataset.schema, seed=0, sparsity=None)
    assert len(validation.raw) == n_sampled
    assert len(validation.test_folds) == n_folds


def test_every_documented_candidate_is_tried_on_images(tried, digits):
    x, y = digits[:2]
    is_two_classes = (y == 3) | (y == 8)
    choose(dataset_of(x[is_two_classes][:120].reshape(-1, 8, 8), y[is_two_classes][:120]))
    assert {choice.preprocessing.edges for choice in tried} == {False, True}
    assert {choice.preprocessing.whiten for choice in tried} == {None, 3.0, 0.3}
    assert {choice.atoms_per_class for choice in tried} == {1, 6, 24, 128}
    assert {choice.sparsity for choice in tried} == {1, 3, 10}
    assert {choice.joint_share for choice in tried} == {0, 0.5, 1}


def test_the_rest_is_chosen_at_the_size_that_was_asked_for(tried):
    choose(dataset_of(*blobs()), n_atoms=9)
    assert {choice.atoms_per_class for choice in tried} == {5}


def test_classes_that_differ_only_in_sign_are_told_apart_by_an_appended_constant():
    choice, accuracy = choose(dataset_of(*blobs()), n_atoms=2)
    assert choice.preprocessing.constant
    assert accuracy > 0.95


def test_the_fewest_atoms_within_a_twentieth_of_the_best_score_win():
    scores_by_size = {128: 0.40, 24: 0.41, 6: 0.42, 1: 0.43}
    results = [result_with(score, Choice(UNIT_ROWS, n)) for n, score in scores_by_size.items()]
    assert smallest_of_the_best(results).choice.atoms_per_class == 6


def test_gaps_in_training_are_imputed():
    x, y = blobs()
    assert not choose(dataset_of(x, y), n_atoms=2).choice.preprocessing.impute
    x[0, 0] = np.nan
    assert choose(dataset_of(x, y), n_atoms=2).choice.preprocessing.impute


def test_rows_of_no_weight_do_not_count_in_the_choice():
    x, y = blobs(n_rows=120)
    is_wrong = np.arange(120) >= 60
    dataset = dataset_of(x, y ^ is_wrong).weighted(np.where(is_wrong, 1e-6, 1))
    assert choose(dataset, n_atoms=2).accuracy > 0.95


def test_the_default_fit_by_residuals_is_k_svd_on_no_more_atoms_than_rows():
    x, y = blobs(n_rows=4)
    plan = plan_for(x, y, sparsity=1)
    assert plan.dictionary.n_atoms == 4
    assert plan.steps == 0
    assert plan_for(x, y, learning_rate=0.1).steps > 0
    chosen = cdl.DictionaryClassifier(0, sparsity=1).fit(x, y).summary_["chosen"]
    assert chosen["refinement_passes"] == 5


@pytest.mark.parametrize(
    ("asked_atoms", "n_rows", "width", "steps"),
    [
        (None, 3000, 50, 120),
        (100, 3000, 50, 1000),
        (None, 299, 50, 0),  # There are under three rows for each atom.
        (None, 3000, 3000, 0),  # Even 100 steps would cost too much.
    ],
)
def test_the_default_number_of_contrast_steps(asked_atoms, n_rows, width, steps):
    dictionary = DictionaryPlan(n_atoms=100, sparsity=1)
    assert _contrast_steps(cdl.Recipe(n_atoms=asked_atoms), dictionary, n_rows, width) == steps


@pytest.mark.parametrize("has_gaps", [False, True])
def test_the_logits_equal_their_formula(has_gaps):
    """Each class has one atom, which leaves the residual of a projection."""
    data = cdl.VectorDataModule(*blobs(), preprocessing=UNIT_ROWS, seed=0)
    model = cdl.Recipe(n_atoms=2, sparsity=1).fit_quietly(data.dataset, data.options)
    head = replace(model.head, joint_share=0.5)
    atoms = model.atoms.double()[head.groups.argsort()]
    mask = torch.tensor([True, True, True, not has_gaps]).repeat(5, 1)
    x = torch.randn(5, 4).double() * mask

    def logits_of(errors):
        return -torch.log(errors / errors.mean(1, keepdim=True) + 0.001)

    observed_atoms = atoms * mask[0]
    coefficients = x @ atoms.T / observed_atoms.square().sum(1)
    separate = (x[:, None] - coefficients[:, :, None] * observed_atoms).square().sum(2)
    best = separate.argmin(1)
    completed = torch.where(mask, x, coefficients[range(5), best, None] * atoms[best])
    ridge_code = completed @ atoms.T @ (atoms @ atoms.T + 0.1 * torch.eye(2)).inverse()
    joint = (completed[:, None] - ridge_code[:, :, None] * atoms).square().sum(2)

    logits = head.class_logits(model, x, mask if has_gaps else None)
    expected = (logits_of(separate) + logits_of(joint)) / 2
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
