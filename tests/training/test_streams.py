"""Online K-SVD under a Trainer, and DictionaryLearner's use of it."""

import itertools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from sklearn.decomposition import MiniBatchDictionaryLearning, sparse_encode
from sklearn.preprocessing import normalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cdl_lightning as cdl
from cdl_lightning.dictionary.minibatch import start_from_rows

_parts = runpy.run_path(str(Path(__file__).with_name("stream_run.py")))
planted, online = _parts["planted"], _parts["online"]


def stream(x, size):
    yield from x.split(size)


def n_found(truth, atoms):
    return int(((truth @ torch.as_tensor(atoms).float().T).abs().amax(1) > 0.98).sum())


def learner(n_atoms=None, sparsity=None, **settings):
    return cdl.DictionaryLearner(n_atoms, sparsity, "reconstruct", 0, **settings)


def error(fitted, x):
    return np.linalg.norm(x - fitted.transform(x) @ fitted.components_) / np.linalg.norm(x)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-true"])
def test_an_endless_stream_of_tokens_gives_the_planted_atoms(trainer, precision):
    (truth, x), module, held = planted(12_000), online(), []
    watch = LambdaCallback(on_train_batch_end=lambda *_: held.append(len(module.waiting)))
    run = trainer(watch, max_steps=120, log_every_n_steps=7, precision=precision)
    run.fit(module, ((batch, None) for batch in itertools.cycle(x.view(-1, 4, 25, 20))))
    assert module.ksvd.rows_seen == 12_000 and max(held) == 2
    assert n_found(truth, cdl.load(run.log_dir).atoms) == 24
    assert torch.equal(cdl.load(run.checkpoint_callback.best_model_path).atoms, module.model.atoms)
    curve = EventAccumulator(run.log_dir).Reload().Scalars("train_explained_variance")
    assert len(curve) >= 17 and curve[-1].value > max(0.93, curve[0].value)


def test_small_batches_are_gathered_and_large_ones_divided(trainer):
    x, modules = planted(980)[1], [online(), online()]
    for module, size in zip(modules, (20, 240), strict=True):
        trainer(max_epochs=1).fit(module, stream(x, size))
    assert torch.equal(*(m.layer.weight for m in modules)) and modules[0].ksvd.rows_seen == 980
    modules = [cdl.OnlineKSVD(cdl.DictionaryLayer.from_atoms(x[:24]), 240) for _ in range(2)]
    for module, size in zip(modules, (240, 960), strict=True):
        trainer(max_epochs=1).fit(module, stream(x[20:], size))
    torch.testing.assert_close(*(module.layer.weight for module in modules), atol=1e-4, rtol=0)


@pytest.mark.parametrize("coder", [cdl.OMP(1), cdl.Lasso(0.3)], ids=repr)
def test_the_logged_scores_are_those_of_the_atoms_before_the_update(trainer, coder):
    x = torch.randn(50, 6) + 1
    x[:, 4:] = 0
    layer = cdl.DictionaryLayer.from_atoms(torch.eye(6)[1:], coder)
    z = layer(x).detach()
    squares = (x - layer.decode(z).detach()).square().sum()
    (run := trainer(max_epochs=1)).fit(cdl.OnlineKSVD(layer, 50), stream(x, 25))
    expected = {
        "train_explained_variance": 1 - squares / (x - x.mean(0)).square().sum(),
        "train_unused_atoms": torch.tensor(0.4),
    }
    if isinstance(coder, cdl.Lasso):
        expected["train_lasso_objective"] = (squares / 2 + 0.3 * z.abs().sum()) / 50
    torch.testing.assert_close(dict(run.callback_metrics), expected)


@pytest.mark.parametrize("step", [1, 70])
def test_a_resumed_stream_ends_with_the_atoms_of_an_unbroken_one(trainer, tmp_path, step):
    x, whole, resumed = planted(8000)[1], online(), online()
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1)
    trainer(saver, max_epochs=1).fit(whole, stream(x, 100))
    path = tmp_path / f"step={step}.ckpt"
    trainer(max_epochs=1).fit(resumed, stream(x[100 * step :], 100), ckpt_path=path)
    assert torch.equal(resumed.layer.weight, whole.layer.weight)


def test_missing_entries_are_left_out_and_bad_rows_are_refused(trainer):
    (truth, x), module = planted(12_000), online()
    x = x.masked_fill(torch.rand(x.shape) < 0.1, torch.nan)
    trainer(max_epochs=1).fit(module, torch.utils.data.DataLoader(x, 240))
    assert n_found(truth, module.model.atoms) == 24
    for bad, message in ((x[:, :5], "expected 20 features"), (x / 0, "must be finite")):
        with pytest.raises(ValueError, match=message):
            trainer().fit(online(), stream(bad, 240))


def test_partial_fit_finds_the_planted_atoms_and_needs_no_lightning():
    (truth, x), fitted = planted(30_000), learner(24, 2)
    for part in x.split(500):
        fitted.partial_fit(part.numpy())
    assert n_found(truth, fitted.components_) == 24
    np.testing.assert_allclose(fitted.model_.atoms, fitted.components_, atol=1e-6)
    assert not hasattr(cdl.DictionaryLearner(task="features"), "partial_fit")
    program = "import sys, numpy, cdl_lightning as c; c.DictionaryLearner(task='reconstruct')"
    program += ".partial_fit(numpy.eye(9)); assert 'lightning' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_a_few_more_rows_do_not_undo_a_fit(digits):
    x, _, new, _ = digits
    fitted = learner(64, 4).fit(x)
    before, atoms = error(fitted, new), fitted.components_
    assert error(fitted.partial_fit(x[:16]).partial_fit(x[16:32]), new) < 1.03 * before
    assert not np.allclose(fitted.components_, atoms)


def test_dict_init_and_max_iter_give_the_power_iteration():
    x, start = np.random.default_rng(0).standard_normal((60, 6)), np.ones((1, 6))
    for n in (0, 3):
        fitted = learner(sparsity=1, dict_init=start, max_iter=n).fit(x)
        expected = normalize(start @ np.linalg.matrix_power(x.T @ x, n))
        np.testing.assert_allclose(fitted.components_, expected, atol=1e-5)
        assert fitted.n_iter_ == n
    with pytest.raises(ValueError, match="dict_init has 1 atoms"):
        learner(4, dict_init=start).fit(x)
    with pytest.raises(ValueError, match="need task='reconstruct'"):
        cdl.DictionaryLearner(max_iter=3).fit(x)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_positive_atoms_have_no_negative_entry_and_are_learned(method):
    rng = np.random.default_rng(0)
    truth = np.kron(np.eye(4), np.full(4, 0.5))
    x = truth[rng.integers(4, size=5000)] + 0.1 * rng.standard_normal((5000, 16))
    atoms = getattr(learner(12, 1, positive_dict=True), method)(x).components_
    assert atoms.min() >= 0 and (truth @ atoms.T).max(1).min() > 0.97
    assert getattr(learner(12, 1), method)(x).components_.min() < 0


def test_passes_stop_when_the_held_out_error_stops_falling(digits):
    x, _, new, _ = digits
    stopped, long = learner(64, 4).fit(x), learner(64, 4, max_iter=40).fit(x)
    assert 30 < stopped.n_iter_ < 45 and error(stopped, new) < 1.02 * error(long, new)


def test_learning_with_the_lasso_reaches_scikit_learn_s_objective(digits):
    x = normalize(digits[0] - digits[0].mean(0))

    def objective(atoms):
        z = sparse_encode(x, atoms, algorithm="lasso_lars", alpha=0.2)
        return (np.square(x - z @ atoms).sum() / 2 + 0.2 * np.abs(z).sum()) / len(x)

    ours = learner(32, coder=cdl.Lasso(0.2), max_iter=30).fit(x)
    peer = MiniBatchDictionaryLearning(32, alpha=0.2, max_iter=8, batch_size=128, random_state=0)
    assert objective(ours.components_) < 1.005 * objective(peer.fit(x).components_)
    assert ours.summary_["lasso_objective"] == pytest.approx(objective(ours.components_), 1e-4)


def test_a_stream_trains_under_loss_scaling(trainer):
    """That of "16-mixed", which Lightning itself would use only on a GPU."""
    truth, x = planted(12_000)
    module = online()
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    run = trainer(max_steps=40, plugins=plugin)
    run.fit(module, stream(x, 240))
    assert run.global_step == 40 and n_found(truth, module.model.atoms) == 24


def test_a_stream_starts_from_different_rows_in_any_order():
    rows = torch.randn(6, 5)
    x = torch.cat([rows.repeat(20, 1), torch.zeros(9, 5)])
    random = torch.nn.functional.normalize(torch.randn(8, 5))
    start = start_from_rows(random, x)
    assert torch.equal(start, start_from_rows(random, x.flip(0)))
    assert n_found(torch.nn.functional.normalize(rows), start[:6]) == 6
    assert torch.equal(start[6:], random[6:])


def test_a_wide_stream_waits_for_a_row_for_each_atom(trainer):
    module = cdl.OnlineKSVD(cdl.DictionaryLayer(20, 300, cdl.OMP(2)), 100)
    seen = []
    watch = LambdaCallback(on_train_batch_end=lambda *_: seen.append(module.ksvd.rows_seen))
    trainer(watch, max_epochs=1).fit(module, stream(planted(400)[1], 100))
    assert seen == [0, 0, 300, 400]


def test_a_value_beyond_half_precision_is_named(trainer):
    x = planted(480)[1]
    x[300, 2] = 1e5
    with pytest.raises(ValueError, match="column 2 is inf"):
        trainer(precision="16-true").fit(online(), stream(x, 240))


def test_a_data_module_gives_a_stream_every_training_row(trainer):
    module = cdl.OnlineKSVD(cdl.DictionaryLayer(8, 16))
    trainer(max_epochs=1).fit(module, cdl.VectorDataModule(torch.randn(200, 4, 8), val_fraction=0))
    assert module.ksvd.rows_seen == 800
