"""Each setting of a Recipe or an estimator has its effect."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.preprocessing import normalize

import cdl_lightning as cdl


def assemble(x, y=None, val_fraction=0.0, **settings):
    data = cdl.VectorDataModule(x, y, val_fraction=val_fraction, seed=0)
    return cdl.Recipe(**settings).assemble(data)


def fit(x, y=None, val_fraction=0.0, **settings):
    data = cdl.VectorDataModule(x, y, val_fraction=val_fraction, seed=0)
    return cdl.Recipe(**settings).fit_quietly(data.dataset, data.options)


def atoms_of(x, y=None, **settings):
    return fit(x, y, **settings).atoms.numpy()


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((60, 6)) * np.linspace(2, 1, 6)


@pytest.mark.parametrize("refine_iter", [1, 3])
@pytest.mark.parametrize("method", ["approximate", "exact"])
def test_refinement_takes_the_passes_and_the_method_asked_for(x, method, refine_iter):
    """For a lone atom, AK-SVD is the power iteration, and K-SVD is its limit."""
    start = np.full((1, 6), 6**-0.5)
    settings = {"refine_iter": refine_iter, "refine_method": method}
    atom = atoms_of(x, task="reconstruct", start=start, sparsity=1, **settings)
    power = normalize(start @ np.linalg.matrix_power(x.T @ x, refine_iter))
    expected = power if method == "approximate" else np.linalg.svd(x)[2][:1]
    np.testing.assert_allclose(atom * np.sign(atom @ expected.T), expected, atol=1e-4)


def test_a_penalty_keeps_atoms_apart(x):
    def overlap(penalty):
        atoms = atoms_of(x + 3, task="reconstruct", n_atoms=6, sparsity=1, penalty=penalty)
        return np.square(atoms @ atoms.T)[~np.eye(6, dtype=bool)].mean()

    assert overlap(cdl.IDL(0.3)) < 0.9 * overlap(None)


@pytest.mark.parametrize(("method", "owners"), [("hungarian", [1, 0]), ("greedy", [0, 1])])
def test_the_assignment_is_the_one_asked_for(method, owners):
    """The first class likes the first atom a little better; the second class uses no other."""
    x, y = np.eye(2).repeat([12, 8], 0), np.zeros(20, int)
    x, y = np.vstack([x, np.eye(2)[y]]), np.append(y, y + 1)
    model = fit(x, y, start=np.eye(2), fixed=True, sparsity=1, assignment=method)
    assert model.predict(np.eye(2)).tolist() == owners


def test_pretraining_takes_the_steps_optimiser_and_rate_asked_for(trainer, x):
    steps = []
    watch = LambdaCallback(
        on_before_optimizer_step=lambda _, __, used: steps.append(
            (type(used), used.param_groups[0]["lr"])
        )
    )
    run = assemble(x, steps=7, optimizer="sgd", learning_rate=0.03, schedule="constant")
    settings = {"max_epochs": None} | run.trainer_settings()
    trainer(*run.stages, watch, **settings).fit(run.module, run.data)
    assert steps == [(torch.optim.SGD, 0.03)] * 7


@pytest.mark.parametrize(
    "setting",
    [{"temperature": 2.0}, {"positives": "views"}, {"reconstruction": 5.0}],
    ids=str,
)
def test_a_setting_of_the_loss_overrides_the_task_s(x, setting):
    assert not np.allclose(atoms_of(x, steps=3, **setting), atoms_of(x, steps=3), atol=1e-4)


@pytest.mark.parametrize("task", ["features", "reconstruct"])
def test_a_fixed_start_is_neither_pretrained_nor_refined(x, task):
    start = normalize(np.random.default_rng(1).standard_normal((9, 6)))
    atoms = atoms_of(x, task=task, start=start, sparsity=3, fixed=True, val_fraction=0.2)
    np.testing.assert_allclose(atoms, start, atol=1e-6)


@pytest.mark.parametrize("start", ["data", "random"])
def test_atoms_start_from_rows_unless_random_ones_are_asked_for(x, start):
    x = x @ np.eye(6, 30)
    atoms = atoms_of(x, task="reconstruct", n_atoms=9, start=start, refine_iter=0)
    are_rows = np.abs(atoms @ normalize(x).T).max(1) > 0.9
    assert are_rows.tolist() == [start == "data"] * 9


@pytest.mark.parametrize("task", ["features", "reconstruct", "detect"])
def test_only_classification_looks_at_labels(x, task):
    settings = {"task": task, "n_atoms": 8, "steps": 2, "val_fraction": 0.2}
    labelled = fit(x, np.arange(60) % 3, **settings)
    np.testing.assert_array_equal(labelled.atoms, atoms_of(x, **settings))
    assert labelled.classes is None


def test_a_learner_takes_its_size_sparsity_and_steps(x):
    short, long = (cdl.DictionaryLearner(9, 2, random_state=0, steps=n).fit(x) for n in (1, 4))
    assert short.components_.shape == (9, 6)
    assert (np.count_nonzero(short.transform(x), axis=1) == 2).all()
    assert not np.allclose(short.components_, long.components_)


@pytest.mark.parametrize("setting", [{"penalty": cdl.IDL(0.3)}, {"steps": 5}], ids=str)
def test_a_classifier_takes_its_penalty_and_steps(x, setting):
    usual = {"random_state": 0, "n_atoms": 8, "sparsity": 2, "steps": 0}
    plain, changed = (
        cdl.DictionaryClassifier(**settings).fit(x, np.arange(60) % 2).components_
        for settings in (usual, usual | setting)
    )
    assert not np.allclose(plain, changed, atol=1e-4)


def test_a_batch_size_that_no_pretraining_uses_gets_a_note(wine):
    data = cdl.VectorDataModule(wine[0], batch_size=16)
    with pytest.warns(UserWarning, match="batch_size applies to pretraining"):
        cdl.Recipe("reconstruct").assemble(data)
    assert not cdl.Recipe("reconstruct", steps=2).assemble(data).module.plan.notes
