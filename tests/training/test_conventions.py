"""The pipeline behaves as a Lightning user expects."""

from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from scipy import sparse
from sklearn.linear_model import orthogonal_mp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from torch.optim import lr_scheduler
from torch.utils import data as td

import cdl_lightning as cdl


def simcdl(n_features=64, n_atoms=60, **settings):
    return cdl.SimCDL(cdl.DictionaryLayer(n_features, n_atoms, cdl.OMP(2)), **settings)


def stages():
    return cdl.AtomAssignment(), cdl.KSVDRefinement(3)


def colours(shares, seed):
    rng = np.random.default_rng(seed)
    y = rng.choice(["red", "green", "blue"], 300, p=shares)
    return pd.DataFrame({"size": 0.1 * rng.standard_normal(300), "colour": y}), y


@pytest.mark.parametrize("restored", [False, True])
def test_new_rows_are_read_with_the_model_s_columns_and_levels(trainer, restored):
    module, run = simcdl(4, 6), trainer(*stages())
    run.fit(module, cdl.VectorDataModule(*colours([0.5, 0.3, 0.2], 0)))
    if restored:
        module = cdl.SimCDL.load_from_checkpoint(run.checkpoint_callback.best_model_path)
    new, truth = colours([0, 0.2, 0.8], 1)
    new.assign(y=truth)[["y", "colour", "size"]].to_csv("new.csv", index=False)
    from_file = cdl.VectorDataModule("new.csv", label="y")
    for data in (cdl.VectorDataModule(new[["colour", "size"]], truth), from_file):
        assert run.test(module, data, verbose=False)[0]["test_accuracy"] == 1
        assert np.array_equal(np.concatenate(run.predict(module, data)), truth)


@pytest.mark.parametrize("with_stages", [False, True])
def test_the_best_checkpoint_holds_the_best_epoch_and_stages_start_there(
    trainer, digits, with_stages
):
    weights = []

    def watch(run, module):
        weights.append(module.layer.weight.detach().clone())
        module.log("best_at_1", abs(run.current_epoch - 1.0))

    module, extra = simcdl(), stages() if with_stages else ()
    watchers = ModelCheckpoint(monitor="best_at_1"), LambdaCallback(on_validation_epoch_end=watch)
    run = trainer(*extra, *watchers, max_epochs=4, num_sanity_val_steps=0)
    run.fit(module, data := cdl.VectorDataModule(*digits[:2]))
    assert torch.equal(module.fit_state.pretrained, weights[1])
    finished = module.model.layer.weight
    run.test(datamodule=data, ckpt_path="best", verbose=False)
    assert torch.equal(module.layer.weight, finished)
    assert torch.equal(finished, weights[1]) != with_stages


def test_a_layer_that_was_trained_elsewhere_is_kept(trainer, digits):
    layer = cdl.DictionaryLayer(64, 20)
    with torch.no_grad():
        layer.weight[3] = torch.eye(64)[5]
    atoms = layer.atoms.detach()
    trainer(max_epochs=0).fit(cdl.SimCDL(layer), cdl.VectorDataModule(digits[0]))
    assert torch.equal(layer.atoms, atoms)


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.batches = cdl.DictionaryLayer(64, 20), []

    def training_step(self, batch, _):
        self.batches.append(batch)
        return self.layer.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def test_a_module_of_one_s_own_gets_the_views_that_it_asks_for(trainer, digits):
    def first_batch(*labels, **options):
        module = Recorder()
        trainer(max_steps=1).fit(module, cdl.VectorDataModule(digits[0], *labels, **options))
        return module.batches[0]

    x, y = first_batch(digits[1])
    torch.testing.assert_close(first_batch(digits[1], augment=lambda b: b + 1), (x + 1, y))
    (a, b), labels = first_batch(digits[1], n_views=2)
    assert torch.equal(labels, y) and not torch.equal(a, b)
    assert all(torch.cosine_similarity(view, x).mean() > 0.85 for view in (a, b))
    views, labels = first_batch(n_views=3)
    assert len(views) == 3 and (labels == -1).all()
    with pytest.raises(ValueError, match="two views, but n_views=3"):
        trainer().fit(simcdl(), cdl.VectorDataModule(digits[0], n_views=3))


def test_no_setting_is_silently_ignored(trainer, wine):
    data = cdl.VectorDataModule(*wine[:2], augment=[cdl.Noise(0.3)])
    assert cdl.Recipe("classify").assemble(data).steps > 0
    with pytest.raises(ValueError, match="does not use augment"):
        cdl.Recipe("detect").assemble(data)
    with pytest.raises(ValueError, match=r"does not use penalty.*refine_iter"):
        cdl.Recipe("features", penalty=cdl.IDL(1.0)).assemble(data)
    with pytest.raises(ValueError, match="not to both"):
        trainer().fit(simcdl(13, augment=[cdl.Blur()]), data)


def test_a_metric_means_the_same_in_fit_validate_and_test(trainer, digits):
    module, data = simcdl(n_atoms=160), cdl.VectorDataModule(*digits[:2], val_fraction=0.25)
    best = ModelCheckpoint(monitor="val_accuracy", mode="max")
    run = trainer(cdl.AtomAssignment(), cdl.DictionaryMonitor(), best, max_epochs=1)
    run.fit(module, data)
    during = {name: float(value) for name, value in run.callback_metrics.items()}
    (validated,), (tested,) = (go(module, data, verbose=False) for go in (run.validate, run.test))
    assert validated == {name.replace("test_", "val_"): value for name, value in tested.items()}
    assert {name: during[name] for name in validated} == pytest.approx(validated, abs=0.01)
    listed = (Path(__file__).parents[2] / "docs/training.md").read_text("utf-8")
    assert len(validated) == 8 and all(f"`{name}`" in listed for name in validated)


def test_runs_can_be_compared_in_tensorboard(command):
    for n_atoms in (6, 9):
        options = f"--model.n_atoms={n_atoms}", "--model.steps=10", "--model.sparsity=2"
        command("fit", "--data.path=sklearn:wine", f"--out={n_atoms}", *options)
        events = EventAccumulator(f"{n_atoms}/tensorboard/version_0").Reload()
        records = events.PluginTagToContent("hparams")
        start = metadata.parse_session_start_info_plugin_data(
            records[metadata.SESSION_START_INFO_TAG]
        )
        assert start.hparams["n_atoms"].number_value == n_atoms
        assert metadata.EXPERIMENT_TAG not in records and min(events.Tags()["scalars"]) == "Score"
        summary = cdl.load(str(n_atoms)).summary
        assert events.Scalars("Score")[-1].value == pytest.approx(summary["held_out"]["value"])
        lengths = {"train_loss": 10, "refinement_error": 5, "refit/refinement_error": 5}
        assert {name: len(events.Scalars(name)) for name in lengths} == lengths
        text = Path(f"{n_atoms}/config.yaml").read_text()
        assert f"preprocessing: {summary['chosen']['preprocessing']}" in text
        assert yaml.safe_load(text)["data"]["preprocessing"] is None


class Counted(td.IterableDataset):
    """It can be read only once."""

    def __init__(self, x, y, numbers):
        self.rows, self.drawn = ((x[n % len(x)], y[n % len(x)]) for n in numbers), 0

    def __iter__(self):
        for row in self.rows:
            self.drawn += 1
            yield row


@pytest.mark.parametrize(
    ("numbers", "drawn", "steps"), [(count, 640, 5), (lambda: range(300), 300, 3)]
)
def test_each_row_of_a_stream_is_drawn_once_when_it_is_needed(
    trainer, digits, numbers, drawn, steps
):
    stream, module = Counted(*digits[:2], numbers()), simcdl()
    run = trainer(*stages(), max_epochs=None, max_steps=5)
    run.fit(module, td.DataLoader(stream, 128))
    assert (
        drawn <= stream.drawn <= drawn + 128 and run.global_step == steps
    )  # Lightning prefetches.
    assert len(module.fit_state.dataset.rows) == stream.drawn
    assert (module.model.predict(digits[2]) == digits[3]).mean() > 0.85


def test_any_callback_finds_the_finished_model_when_the_fit_ends(trainer, digits):
    seen, module = [], simcdl()

    class Negate(cdl.Stage):
        def run(self, state):
            seen.append(len(state.rows))
            state.layer.set_atoms(-state.atoms())

    reader = LambdaCallback(on_fit_end=lambda _, module: seen.append(module.model))
    trainer(reader, Negate(), cdl.AtomAssignment()).fit(module, cdl.VectorDataModule(*digits[:2]))
    assert seen == [816, module.model] and seen[1].summary["held_out"]
    torch.testing.assert_close(module.model.layer.weight, -module.fit_state.pretrained)


def test_a_loader_reshuffles_without_a_trainer(digits):
    data = cdl.VectorDataModule(digits[0], batch_size=100)
    loader = data.train_dataloader()
    epochs = [torch.cat(list(each)) for each in (loader, loader, data.train_dataloader())]
    assert len({tuple(epoch.sum(1).tolist()) for epoch in epochs}) == 3


def test_a_dictionary_that_learned_to_reconstruct_is_scored_so_and_gives_residuals(trainer, digits):
    module, new = simcdl(contrastive=0, reconstruction=1), digits[2][:20].astype(float)
    trainer().fit(module, cdl.VectorDataModule(digits[0]))
    score, atoms = module.model.summary["held_out"], module.model.atoms.numpy()
    assert score["measure"] == "relative error" and score["value"] < score["baseline_value"]
    left = new - orthogonal_mp(atoms.T, new.T, n_nonzero_coefs=2).T @ atoms
    np.testing.assert_allclose(module.model.anomaly_score(new), np.linalg.norm(left, axis=1))


def test_a_detector_of_unit_rows_gives_reasons_in_the_rows_own_units(command, wine):
    options = "--task=detect", "--data.preprocessing={unit: true}", "--out=run"
    command("fit", "--data.path=sklearn:wine", *options)
    row = wine[0][:1].copy()
    row[0, 4] *= 5
    (fault, *_), usual = cdl.load("run").explain(row)[0], wine[0][0, 4]
    assert fault.column == "magnesium" and fault.expected == pytest.approx(usual, rel=0.5)


def test_a_model_does_not_keep_a_gpu_s_back_end(digits):
    module = cdl.SimCDL(cdl.DictionaryLayer(64, 20, cdl.OMP(2, backend="triton")))
    assert module.model.layer.coder == cdl.OMP(2) and len(module.model.encode(digits[2])) == 897


def test_sparse_rows_and_stacks_of_images_are_converted(digits):
    layer, x = cdl.DictionaryLayer(64, 20), digits[0][:60]
    for rows in (sparse.coo_matrix(x), sparse.csr_array(x), torch.tensor(x).to_sparse()):
        torch.testing.assert_close(layer(rows), layer(x))
        torch.testing.assert_close(layer.encode(rows).to_dense(), layer(x))
    images, learner = x.reshape(-1, 8, 8), cdl.DictionaryLearner(10, steps=1)
    assert np.array_equal(learner.fit(images).transform(images), learner.transform(x))
    assert learner.model_.schema.image_shape == (8, 8)


def test_pretraining_has_a_sparsity_of_its_own(trainer, digits):
    def first_loss(sparsity, **settings):
        layer = cdl.DictionaryLayer.from_atoms(digits[2][:30], cdl.OMP(sparsity))
        module = cdl.SimCDL(layer, **settings)
        trainer(max_steps=1).fit(module, cdl.VectorDataModule(digits[0]))
        assert module.model.layer.coder == cdl.OMP(sparsity)
        return module.curves["train_loss"][0][1]

    assert first_loss(2, pretrain_sparsity=9) == first_loss(9) != first_loss(2)
    with pytest.raises(ValueError, match="pretrain_sparsity=61 cannot exceed n_atoms=60"):
        simcdl(pretrain_sparsity=61)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": torch.optim.RMSprop, "schedule": partial(lr_scheduler.StepLR, step_size=2)},
        {"optimizer": partial(torch.optim.Adagrad, lr=0.1), "pretrain_sparsity": 4},
        {"optimizer": partial(torch.optim.LBFGS, max_iter=2)},
        {"schedule": partial(lr_scheduler.ReduceLROnPlateau, patience=0)},
        {"negatives": cdl.MomentumQueue()},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_trainer_takes_any_optimiser_and_scheduler(trainer, wine, settings):
    recipe = cdl.Recipe("features", n_atoms=12, steps=7, **settings)
    run = recipe.assemble(data := cdl.VectorDataModule(wine[0], batch_size=32))
    trainer(*run.stages, **{"max_epochs": None} | run.trainer_settings()).fit(run.module, run.data)
    untrained = cdl.Recipe("features", n_atoms=12, steps=0).fit_quietly(data.dataset, data.options)
    assert not torch.allclose(untrained.atoms, run.module.model.atoms, atol=1e-4)
    if "negatives" in settings:
        assert torch.equal(
            recipe.fit_quietly(data.dataset, data.options).atoms, run.module.model.atoms
        )
    else:
        with pytest.raises(ValueError, match="needs a Trainer"):
            recipe.fit_quietly(data.dataset, data.options)


def test_a_refitted_model_is_not_tested_on_rows_that_it_has_learned(trainer):
    rng = np.random.default_rng(0)
    data = cdl.VectorDataModule(rng.standard_normal((300, 40)), rng.integers(2, size=300))
    module = cdl.SimCDL(cdl.DictionaryLayer(40, 300, cdl.OMP(1)))
    fit = trainer(cdl.AtomAssignment(), cdl.KSVDRefinement(2, refit=True), max_epochs=0)
    fit.fit(module, data)
    assert fit.test(module, data, verbose=False)[0]["test_accuracy"] < 0.8
    with pytest.raises(ValueError, match="no row has one of the model's classes"):
        fit.test(module, cdl.VectorDataModule(rng.standard_normal((9, 40)), ["a"] * 9))
