"""A job that has no use for a dictionary trains and stores none."""

import numpy as np
import pytest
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
    closest = (rows @ model.atoms.T).abs().argmax(1)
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
