"""OnlineKSVD as a whole LightningModule, with a mean, an attention mask and huge rows."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import cdl_lightning as cdl

_parts = runpy.run_path(str(Path(__file__).with_name("activations_run.py")))
contexts = _parts["contexts"]
online = _parts["online"]
explained = _parts["explained"]

# No test loses a row without expecting the note.
pytestmark = pytest.mark.filterwarnings("error:.* rows w(as|ere) huge")


@pytest.fixture
def fit(trainer):
    def run(x, module=None, **settings):
        module = module or online()
        batches = x.split(10) if isinstance(x, torch.Tensor) else x
        trainer(max_epochs=1, logger=False, **settings).fit(module, iter(batches))
        return module

    return run


@pytest.fixture
def score(trainer):
    def run(module, batches):
        [result] = trainer(logger=False).test(module, iter(batches), verbose=False)
        return result["test_explained_variance"]

    return run


def mean_of(x):
    return x.flatten(0, -2).double().nanmean(0).float()


# Validation, testing and prediction.


@pytest.mark.parametrize("center", [False, True])
def test_each_loader_is_scored_over_all_its_rows_about_their_own_mean(trainer, center):
    uneven = contexts(40, seed=1)
    uneven[:20] = 5 * uneven[:20] + 3
    uneven[3, 4, 5] = torch.nan
    held_out = [uneven, contexts(9, seed=2) + 10]
    loaders = [DataLoader(x, 4) for x in held_out]
    module = online(center)
    run = trainer(max_epochs=1)
    run.fit(module, DataLoader(contexts(100), 10), loaders)
    results = dict(run.callback_metrics)
    for result in run.test(module, loaders, verbose=False):
        results |= result
    for number, x in enumerate(held_out):
        for prefix in ("val", "test"):
            logged = results[f"{prefix}_explained_variance/dataloader_idx_{number}"]
            assert logged == pytest.approx(explained(module.model, x), rel=1e-4)


@pytest.mark.parametrize("settings", [{}, {"limit_train_batches": 2}])
def test_validation_sees_the_last_rows_of_an_epoch_and_changes_nothing(trainer, settings):
    x = contexts(25)
    module = online()
    run = trainer(max_epochs=1, **settings)
    run.fit(module, DataLoader(x, 10), DataLoader(x + 1, 10))
    logged = run.callback_metrics["val_explained_variance"]
    assert logged == pytest.approx(explained(module.model, x + 1), rel=1e-4)
    unvalidated = online()
    trainer(max_epochs=1, **settings).fit(unvalidated, DataLoader(x, 10))
    torch.testing.assert_close(module.state_dict(), unvalidated.state_dict(), rtol=0, atol=0)


def test_forward_and_predict_give_the_model_s_codes_in_the_shape_of_the_input(trainer, fit):
    module = fit(contexts(100))
    x = contexts(6, seed=1)
    x[0, 1, 2] = torch.nan
    expected = module.model.encode(x).to_dense().float()
    assert expected.shape == (6, 16, 32)
    torch.testing.assert_close(module(x), expected)
    torch.testing.assert_close(module(x.view(2, 3, 16, 20).numpy()).flatten(0, 1), expected)
    torch.testing.assert_close(module(x[1, 1]), expected[1, 1])
    rows = module.decode(module(x)).detach()
    np.testing.assert_allclose(rows, module.model.decode(expected), atol=1e-5)

    mask = torch.rand(6, 16) < 0.7
    batch = {"x": x.masked_fill(~mask[..., None], torch.inf), "attention_mask": mask.long()}
    [codes] = trainer().predict(module, iter([batch]))
    torch.testing.assert_close(codes, expected * mask[..., None])


def test_a_model_encodes_tokens_and_its_other_answers_say_what_to_do(fit):
    model = fit(contexts(50)).model
    x = contexts(3, seed=1).numpy()
    observed = np.random.default_rng(0).random(x.shape) < 0.9
    flat = model.encode(x.reshape(-1, 20), observed.reshape(-1, 20))
    np.testing.assert_array_equal(
        model.encode(x, observed).to_csr().toarray(), flat.to_dense().numpy()
    )
    with pytest.raises(ValueError, match="whole tokens"):
        model.encode(x, observed[..., 0])
    with pytest.raises(ValueError, match=r"x.reshape\(-1, 20\)"):
        model.anomaly_score(x)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_every_precision_validates_and_reloads(trainer, precision):
    module = online()
    run = trainer(cdl.DictionaryMonitor(), max_epochs=1, precision=precision)
    held_out = contexts(20, seed=1)
    run.fit(module, DataLoader(contexts(300), 10), DataLoader(held_out, 10))
    logged = run.callback_metrics["val_explained_variance"]
    assert logged == pytest.approx(explained(module.model, held_out), abs=2e-3)
    loaded = cdl.OnlineKSVD.load_from_checkpoint(f"{run.log_dir}/final.ckpt")
    assert torch.equal(loaded.model.atoms, module.model.atoms)


# Checkpoints, logs and callbacks.


def test_the_mean_is_learned_and_saved(trainer):
    x = contexts(300) + 5
    x[::7, 3, 2] = torch.nan
    x[..., 4] = 7
    x[..., 5] = torch.nan
    module = online()
    run = trainer(max_epochs=1)
    run.fit(module, DataLoader(x, 10))
    torch.testing.assert_close(module.mean, mean_of(x).nan_to_num())
    path = f"{run.log_dir}/final.ckpt"
    loaded = cdl.OnlineKSVD.load_from_checkpoint(path, weights_only=True)
    assert torch.equal(loaded(x), module(x)) and loaded.hparams == module.hparams
    for model in (cdl.load(run.log_dir), cdl.load(path), loaded.model):
        assert explained(model, x) == explained(module.model, x) > 0.85


@pytest.mark.parametrize("step", [1, 14])
def test_a_resumed_run_equals_an_unbroken_one(trainer, fit, tmp_path, step):
    x = contexts(302)
    x[:, 0] *= 30
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1)
    whole = online()
    with pytest.warns(UserWarning, match="302 of the 4,832"):
        trainer(saver, max_epochs=1).fit(whole, iter(x.split(10)))
    path = tmp_path / f"step={step}.ckpt"
    resumed = cdl.OnlineKSVD.load_from_checkpoint(path)
    with pytest.warns(UserWarning, match="302 of the 4,832"):
        trainer(max_epochs=1).fit(resumed, iter(x.split(10)[step:]), ckpt_path=path)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert resumed.model.summary == whole.model.summary
    with pytest.raises(ValueError, match=r"center=True, but this module has .* center=False"):
        trainer().fit(online(center=False), iter(x.split(10)), ckpt_path=path)


def test_a_checkpoint_from_before_the_mean_was_learned_resumes(trainer, fit):
    parts = runpy.run_path(str(Path(__file__).with_name("stream_run.py")))
    path = Path(__file__).parents[1] / "fixtures/v6-stream.ckpt"
    batches = parts["planted"](2000)[1].split(100)
    resumed = parts["online"]()
    trainer(max_epochs=1).fit(resumed, iter(batches[7:]), ckpt_path=path)
    whole = fit(batches, parts["online"]())
    torch.testing.assert_close(resumed.layer.weight, whole.layer.weight, atol=1e-3, rtol=0)
    loaded = cdl.OnlineKSVD.load_from_checkpoint(path, layer=parts["online"]().layer)
    assert torch.equal(cdl.load(path).atoms, loaded.model.atoms)


def test_monitors_stop_the_run_and_keep_the_best_epoch(trainer):
    """The worst score counts as the best here, so that it is not the last."""
    watched = {"monitor": "val_explained_variance", "mode": "min"}
    saver = ModelCheckpoint(**watched)
    run = trainer(saver, EarlyStopping(patience=2, **watched), max_epochs=9)
    module = online()
    held_out = DataLoader(contexts(20, seed=1), 10)
    run.fit(module, DataLoader(contexts(60), 10), held_out)
    assert run.current_epoch == 3
    assert run.callback_metrics["val_explained_variance"] > saver.best_model_score + 0.01
    [result] = run.validate(module, held_out, ckpt_path="best", verbose=False)
    assert result["val_explained_variance"] == pytest.approx(saver.best_model_score.item())


def test_tensorboard_gets_every_update_the_settings_and_the_monitor_s_metrics(trainer):
    monitor = cdl.DictionaryMonitor()
    module = online()
    run = trainer(monitor, max_epochs=1)
    x = contexts(20, seed=1)
    run.fit(module, DataLoader(contexts(100), 10), DataLoader(x, 7))
    events = EventAccumulator(run.log_dir).Reload()
    assert [point.step for point in events.Scalars("train_explained_variance")] == [3, 6, 9, 10]
    assert {"atoms", "gram_matrix"} <= set(events.Tags()["images"])
    assert events.PluginTagToContent("hparams")
    logged = yaml.safe_load(Path(run.log_dir, "hparams.yaml").read_text())
    assert {
        "n_atoms": 32,
        "sparsity": 2,
        "batch_size": 480,
        "center": True,
    }.items() <= logged.items()

    error = (x - module.decode(module(x))).norm().item() / (x - module.mean).norm().item()
    assert run.callback_metrics["val_reconstruction_error"] == pytest.approx(error, rel=1e-4)
    [result] = run.test(module, DataLoader(x, 7), verbose=False)
    assert result["test_reconstruction_error"] == pytest.approx(error, rel=1e-4)
    assert result["mutual_coherence"] == pytest.approx(monitor.final["mutual_coherence"])


def test_a_data_module_s_images_are_rows_and_its_contexts_are_tokens(trainer, digits):
    module = cdl.OnlineKSVD(cdl.DictionaryLayer(64, 32), center=True)
    images = digits[0].reshape(-1, 8, 8)
    trainer(max_epochs=1).fit(module, cdl.VectorDataModule(images))
    [result] = trainer().test(module, cdl.VectorDataModule(images[:99] + 1), verbose=False)
    expected = explained(module.model, torch.tensor(digits[0][:99] + 1))
    assert result["test_explained_variance"] == pytest.approx(expected, rel=1e-4)

    module = online()
    data = cdl.VectorDataModule(contexts(100), batch_size=10)
    run = trainer(max_epochs=1)
    run.fit(module, data)
    assert module.ksvd.rows_seen == 90 * 16
    during_fit = run.callback_metrics["val_explained_variance"]
    [result] = run.test(module, data, verbose=False)
    assert result["test_explained_variance"] == pytest.approx(during_fit)


def test_what_the_model_could_not_follow_is_refused(trainer):
    x = contexts(10).flatten(0, 1)
    with pytest.raises(ValueError, match="no preprocessing"):
        trainer().fit(online(), cdl.VectorDataModule(x, preprocessing=cdl.Preprocessing(unit=True)))
    with pytest.raises(ValueError, match="remove the stage"):
        trainer(cdl.KSVDRefinement()).fit(online(), DataLoader(x, 40))


# The attention mask.


@pytest.mark.parametrize("filler", [0, 1e30, torch.nan, torch.inf])
def test_masked_tokens_are_left_out_whatever_they_hold(fit, score, filler):
    x = contexts(100)
    mask = torch.rand(100, 16) < 0.7
    mask[:10] = False
    pairs = list(zip(x.split(10), mask.split(10), strict=True))
    masked = [{"x": x.masked_fill(~m[..., None], filler), "attention_mask": m} for x, m in pairs]
    dropped = [x[m] for x, m in pairs]
    module = fit(masked)
    torch.testing.assert_close(module.state_dict(), fit(dropped).state_dict(), rtol=0, atol=0)
    assert score(module, masked) == pytest.approx(explained(module.model, x[mask]), rel=1e-4)


def test_a_stream_of_only_padding_gets_a_warning(fit):
    with pytest.warns(UserWarning, match="Nothing was learned"):
        fit([{"x": contexts(4), "attention_mask": torch.zeros(4, 16)}])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"hidden": torch.ones(2, 3, 20)}, r"gave the keys \['hidden'\]"),
        ({"x": torch.ones(2, 3, 20), "mask": torch.ones(2, 3)}, "gave the keys"),
        ({"x": torch.ones(2, 3, 20), "attention_mask": torch.ones(3, 2)}, r"needs \(2, 3\)"),
        ({"x": torch.ones(2, 3, 20), "attention_mask": torch.full((2, 3), -1e9)}, "0 for padding"),
        ({"x": [torch.ones(3, 20)]}, "its x is list"),
        (torch.ones(20), "its x is torch.Size"),
        (torch.ones(2, 4, 5), "expected 20 features"),
        ((torch.ones(2, 20),) * 3, "3 parts"),
    ],
)
def test_a_bad_batch_is_named(fit, batch, message):
    with pytest.raises(ValueError, match=message):
        fit([batch])


# Huge rows.


@pytest.mark.parametrize("seed", range(3))
def test_huge_first_tokens_decide_nothing_and_are_named_and_reconstructed(fit, score, seed):
    x = contexts(640, seed)
    clean = fit(x[40:, 1:])
    x[:, 0] = 30 * torch.linspace(1, 2, 20) / 2 + x[:, 0]
    with pytest.warns(UserWarning, match=r"600 of the 9,600 .* 600 .* \(position 0\)") as caught:
        module = fit(x[40:])
    model = module.model
    assert model.summary["notes"][0] in [str(warning.message) for warning in caught]
    torch.testing.assert_close(module.mean, mean_of(x[40:, 1:]))
    ordinary = explained(model, x[:40, 1:])
    assert ordinary > explained(clean.model, x[:40, 1:]) - 0.02
    with pytest.warns(UserWarning, match="40 of the 640 test rows were huge"):
        assert score(module, x[:40].split(1)) == pytest.approx(ordinary, rel=1e-4)
    first = x[:40, 0].numpy()
    assert np.linalg.norm(first - model.decode(model.encode(first))) < 0.05 * np.linalg.norm(first)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("size", [1e6, 1e30])
@pytest.mark.parametrize("row", [0, 5000, 9600])
def test_one_wild_row_decides_nothing(fit, score, center, size, row):
    """The last row is alone in its update."""
    x = contexts(601).flatten(0, 1)[:9601]
    x[7, 7] = torch.nan
    others = torch.arange(len(x)) != row
    clean = explained(fit(x.split(160), online(center)).model, x)
    x[row] = size
    with pytest.warns(UserWarning, match="1 of the 9,601 training rows was huge"):
        module = fit(x.split(160), online(center))
    if center:
        torch.testing.assert_close(module.mean, mean_of(x[others]))
    ordinary = explained(module.model, x[others])
    assert ordinary > clean - 0.03
    with pytest.warns(UserWarning, match="1 of the 9,601 test rows"):
        assert score(module, x.split(1600)) == pytest.approx(ordinary, rel=1e-4)


def test_the_training_score_leaves_out_huge_rows_and_positions_skip_padding(trainer):
    x = contexts(30)
    x[:, 5] *= 30
    mask = (torch.arange(16) >= 3).expand(30, 16)
    module = cdl.OnlineKSVD(cdl.DictionaryLayer.from_atoms(torch.eye(20), cdl.OMP(9)))
    expected = explained(module.model, x[:, [3, 4, *range(6, 16)]])
    run = trainer(max_epochs=1)
    with pytest.warns(UserWarning, match=r"\(position 2\)"):
        run.fit(module, iter([{"x": x, "attention_mask": mask}]))
    assert run.callback_metrics["train_explained_variance"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("filler", [0, 0.7])
@pytest.mark.parametrize("n_fillers", [5, 14, 16])
def test_rows_among_copies_of_one_row_are_not_huge(fit, score, filler, n_fillers):
    x = contexts(100)
    x[:, :n_fillers] = filler
    module = fit(x)
    assert module.model.summary["notes"] == []
    torch.testing.assert_close(module.mean, mean_of(x))
    expected = explained(module.model, x) if n_fillers < 16 else 0
    assert score(module, x.split(10)) == pytest.approx(expected, rel=1e-4)


def test_a_heavy_tail_loses_few_rows_and_the_note_counts_them(fit):
    x = torch.randn(300, 16, 20) * torch.randn(300, 16, 1).exp()
    with pytest.warns(UserWarning, match="^[1-6][0-9] of the 4,800 training rows were huge"):
        [note] = fit(x).model.summary["notes"]
    assert "position" not in note
