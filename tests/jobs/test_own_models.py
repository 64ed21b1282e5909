"""A job that has no use for a dictionary trains and stores none."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import cdl_lightning as cdl


@pytest.mark.parametrize("task", ["classify", "cluster"])
def test_a_table_s_model_has_no_dictionary(trainer, wine, task):
    x, y, new, truth = wine
    recipe = cdl.Recipe(task)
    run = recipe.assemble(cdl.VectorDataModule(x, y))
    fit = trainer(*run.stages, cdl.DictionaryMonitor(), **run.trainer_settings())
    fit.fit(run.module, run.data)

    model = cdl.load(fit.log_dir)
    assert "atoms" not in load_file(f"{fit.log_dir}/model.safetensors")
    assert "coder" not in model.summary["chosen"]
    quiet = recipe.fit_quietly(run.data.dataset, run.data.options)
    np.testing.assert_array_equal(quiet.predict_proba(new), model.predict_proba(new))
    assert model.evaluate(new, truth)["accuracy"] > 0.9
    predicted = fit.predict(run.module, cdl.VectorDataModule(new), ckpt_path="best")
    np.testing.assert_array_equal(np.concatenate(predicted), model.predict(new))

    # A code names the closest of the head's own prototypes or centres.
    rows = model.preprocess(next(model.chunks(new)).raw)[0]
    closest = (rows @ model.atoms.T).argmax(1)
    assert model.encode(new).indices[:, 0].tolist() == closest.tolist()

    with pytest.raises(ValueError, match="takes no coder"):
        cdl.load(fit.log_dir, coder=cdl.OMP(2))
    with pytest.raises(TypeError, match=r"opens with cdl\.load"):
        cdl.SimCDL.load_from_checkpoint(f"{fit.log_dir}/final.ckpt")


def test_a_table_s_clusterer_learns_atoms_only_if_asked_and_its_clusters_stay(wine):
    plain = cdl.DictionaryClusterer(3, 0).fit(wine[0])
    asked = cdl.DictionaryClusterer(3, 0, n_atoms=7, sparsity=2).fit(wine[0])
    assert asked.components_.shape == (7, 13)
    assert asked.model_.encode(wine[0]).values.shape[1] == 2
    np.testing.assert_array_equal(asked.labels_, plain.labels_)


def test_a_stage_of_one_s_own_is_told_that_there_are_no_atoms(trainer, wine):
    class Negate(cdl.Stage):
        def run(self, state):
            state.layer.set_atoms(-state.atoms())

    run = cdl.Recipe().assemble(cdl.VectorDataModule(*wine[:2]))
    with pytest.raises(ValueError, match="trains no dictionary"):
        trainer(*run.stages, Negate(), **run.trainer_settings()).fit(run.module, run.data)


def two_blobs(n_rows, width):
    rng = np.random.default_rng(0)
    y = (np.arange(n_rows) % 3 == 0).astype(int)
    return rng.normal(size=(2, width))[y] + rng.normal(size=(n_rows, width)), y


@pytest.mark.parametrize("width", [40, 100], ids=["table", "graph"])
def test_a_code_names_the_row_s_cluster_and_an_empty_row_gets_the_shares(width):
    rng = np.random.default_rng(0)
    y = np.repeat(range(4), [160, 120, 80, 40])
    x = 2 * rng.normal(size=(4, width))[y] + rng.normal(size=(400, width))
    clusterer = cdl.DictionaryClusterer(4, 0).fit(x)
    assert clusterer.labels_.tolist() == y.tolist()
    assert clusterer.model_.encode(x).indices[:, 0].tolist() == y.tolist()
    empty = np.full((1, width), np.nan)
    np.testing.assert_allclose(clusterer.predict_proba(empty), [[0.4, 0.3, 0.2, 0.1]])


@pytest.mark.parametrize("n_rows", [20, 30, 100])
def test_fewer_rows_than_columns_are_clustered(n_rows):
    """Whitening along as many axes as there are rows would put all of them equally far apart."""
    x, y = two_blobs(n_rows, 100)
    assert cdl.DictionaryClusterer(2, 0).fit(x).labels_.tolist() == y.tolist()


def test_a_run_with_no_weights_resumes_whatever_its_preprocessing_was(trainer, wine):
    def fit(**resume):
        run = cdl.Recipe().assemble(cdl.VectorDataModule(*wine[:2]))
        fitting = trainer(*run.stages, **run.trainer_settings())
        fitting.fit(run.module, run.data, **resume)
        return run.module.model.predict_proba(wine[2]), fitting.log_dir

    expected, folder = fit()
    checkpoint = torch.load(f"{folder}/final.ckpt")
    checkpoint["cdl"]["origin"]["preprocessing"] = "that of an earlier release"
    torch.save(checkpoint, "earlier.ckpt")
    np.testing.assert_array_equal(fit(ckpt_path="earlier.ckpt")[0], expected)


def test_a_checkpoint_of_sequences_is_tested_by_its_accuracy(trainer):
    y = np.arange(40) % 2
    x = np.sin(np.arange(30) * (1 + y[:, None]) + np.arange(40)[:, None])[..., None]
    run = cdl.Recipe(n_atoms=4).assemble(cdl.VectorDataModule(x, y, sequences=True))
    fitting = trainer(*run.stages, **run.trainer_settings())
    fitting.fit(run.module, run.data)
    loaded = cdl.SimCDL.load_from_checkpoint(f"{fitting.log_dir}/final.ckpt")
    new = cdl.VectorDataModule(-x, y, sequences=True)
    assert trainer().test(loaded, new, verbose=False) == [{"test_accuracy": 1.0}]
