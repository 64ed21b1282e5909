from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cdl_lightning as cdl


def simcdl(n_atoms=40, coder=None, **settings):
    return cdl.SimCDL(cdl.DictionaryLayer(64, n_atoms, coder or cdl.OMP(4)), **settings)


def stages():
    return cdl.AtomAssignment(), cdl.KSVDRefinement(3)


def test_the_documented_run(trainer, digits):
    x, y, new, truth = digits
    module, data, monitor = (
        simcdl(160, cdl.OMP(5)),
        cdl.VectorDataModule(x, y),
        cdl.DictionaryMonitor(),
    )
    run = trainer(monitor, cdl.AtomAssignment(), cdl.KSVDRefinement(n_iter=10), max_epochs=10)
    run.fit(module, data)
    model, final = cdl.load(run.log_dir), Path(run.log_dir, "final.ckpt")
    assert (model.predict(new) == truth).mean() > 0.96 and monitor.final["val_accuracy"] > 0.94
    assert not torch.allclose(model.layer.atoms, module.fit_state.pretrained)
    restored = cdl.SimCDL.load_from_checkpoint(final)
    np.testing.assert_array_equal(restored.model.predict_proba(new), model.predict_proba(new))
    assert run.checkpoint_callback.best_model_path == str(final)
    tags = EventAccumulator(run.log_dir).Reload().Tags()
    assert set(tags["images"]) == {"atoms", "gram_matrix", "usage_by_class"}
    assert {"val_loss", "refinement_error", "val_uniformity", "final/val_accuracy"} <= set(
        tags["scalars"]
    )
    run.test(datamodule=data, ckpt_path="best", verbose=False)
    assert torch.equal(module.layer.weight, model.layer.weight)
    assert run.checkpoint_callback.best_model_path == str(final)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"positives": "class"},
        {"positives": "neighbours"},
        {"contrastive": 0, "reconstruction": 1},
        {"negatives": cdl.MomentumQueue()},
        {"negatives": cdl.MemoryBank()},
        {"coder": cdl.MatchingPursuit(4)},
        {"coder": cdl.Lasso(0.2)},
        {"optimizer": partial(torch.optim.RMSprop, alpha=0.9)},
    ],
    ids=str,
)
def test_pretraining_lowers_the_held_out_loss(trainer, digits, settings):
    module, data = simcdl(**settings), cdl.VectorDataModule(*digits[:2], val_fraction=0.25)
    trainer(max_epochs=0).fit(module, data)
    # Several draws of views for each new row, as one draw's loss varies by a percent.
    new = cdl.VectorDataModule(np.tile(digits[2], (3, 1)), np.tile(digits[3], 3))
    before = trainer().validate(module, new, verbose=False)[0]["val_loss"]
    run = trainer(max_epochs=12, check_val_every_n_epoch=12)
    run.fit(module, data)
    assert trainer().validate(module, new, verbose=False)[0]["val_loss"] < 0.98 * before
    assert module.curves["val_loss"]
    restored = cdl.SimCDL.load_from_checkpoint(Path(run.log_dir, "final.ckpt"))
    assert restored.layer.coder == cdl.load(run.log_dir).layer.coder == module.layer.coder


@pytest.mark.parametrize("ending", ["zero epochs", "early stop", "bf16-mixed", "64-true"])
def test_the_refined_model_is_saved_however_training_ends(trainer, digits, ending):
    module, refinement = simcdl(), cdl.KSVDRefinement(3)
    extra = [EarlyStopping("val_loss", min_delta=9, patience=1)] * (ending == "early stop")
    settings = {"zero epochs": {"max_epochs": 0}, "early stop": {"max_epochs": 50}}.get(
        ending, {"precision": ending}
    )
    run = trainer(cdl.AtomAssignment(), refinement, cdl.DictionaryMonitor(), *extra, **settings)
    run.fit(module, cdl.VectorDataModule(*digits[:2]))
    assert run.current_epoch < 5 and refinement.errors[-1] < refinement.errors[0]
    final = cdl.SimCDL.load_from_checkpoint(Path(run.log_dir, "final.ckpt"))
    for saved in (cdl.load(run.log_dir), final.model):
        assert torch.equal(saved.layer.weight, module.layer.weight)
        assert (saved.predict(digits[2]) == digits[3]).mean() > 0.9


@pytest.mark.parametrize("negatives", [type(None), cdl.MomentumQueue])
@pytest.mark.parametrize(
    "length", [{"max_epochs": 3}, {"max_epochs": None, "max_steps": 16}], ids=str
)
def test_a_run_resumed_from_any_checkpoint_equals_an_uninterrupted_one(
    trainer, digits, tmp_path, length, negatives
):
    def fit(*extra, ckpt_path=None):
        module, run = simcdl(negatives=negatives()), trainer(*stages(), *extra, **length)
        run.fit(module, cdl.VectorDataModule(*digits[:2]), ckpt_path=ckpt_path)
        return cdl.load(run.log_dir).atoms, Path(run.log_dir)

    def interrupt(run, *_):
        if run.global_step == 9:
            raise RuntimeError("interrupted")

    expected, folder = fit(
        ModelCheckpoint(tmp_path / "steps", "{step}", every_n_train_steps=2, save_top_k=-1)
    )
    with pytest.raises(RuntimeError, match="interrupted"):
        fit(LambdaCallback(on_before_backward=interrupt))
    left = folder.with_name("version_1") / "last.ckpt"
    assert torch.load(left)["global_step"] == 6
    mid_epoch, last_batch = tmp_path / "steps/step=8.ckpt", tmp_path / "steps/step=12.ckpt"
    for checkpoint in (left, mid_epoch, last_batch, folder / "last.ckpt", folder / "final.ckpt"):
        assert torch.equal(fit(ckpt_path=checkpoint)[0], expected), checkpoint


def test_a_resumed_run_takes_the_rate_that_it_is_given(trainer, digits):
    first, second = trainer(max_epochs=1), trainer(max_epochs=2)
    first.fit(simcdl(), cdl.VectorDataModule(digits[0]))
    module, last = (
        simcdl(learning_rate=0.123, schedule="constant"),
        Path(first.log_dir, "last.ckpt"),
    )
    second.fit(module, cdl.VectorDataModule(digits[0]), ckpt_path=last)
    assert second.optimizers[0].param_groups[0]["lr"] == 0.123


def test_given_atoms_and_zero_steps_are_those_atoms(trainer, digits):
    atoms = torch.randn(12, 64)
    loaded = cdl.DictionaryLayer(64, 12)
    loaded.load_state_dict({"weight": atoms})
    for layer in (cdl.DictionaryLayer.from_atoms(atoms), loaded):
        run = trainer(max_epochs=0)
        run.fit(cdl.SimCDL(layer), cdl.VectorDataModule(digits[0]))
        torch.testing.assert_close(
            cdl.load(run.log_dir).layer.atoms, torch.nn.functional.normalize(atoms)
        )


@pytest.mark.parametrize("n_rows", [129, 10, 2])
def test_any_number_of_rows_trains_with_no_lone_row(trainer, digits, n_rows):
    module = simcdl()
    trainer(cdl.DictionaryMonitor(), log_every_n_steps=1).fit(
        module, cdl.VectorDataModule(digits[0][:n_rows], val_fraction=0)
    )
    assert len(module.curves["train_loss"]) == 2 and all(
        loss > 0.1 for _, loss in module.curves["train_loss"]
    )


def test_counts_and_metrics_do_not_depend_on_the_batch_size(trainer, digits):
    results = []
    for batch_size in (100, 7):
        assignment, monitor = cdl.AtomAssignment(), cdl.DictionaryMonitor()
        data = cdl.VectorDataModule(digits[0][:101], digits[1][:101], batch_size, val_fraction=0)
        trainer(assignment, monitor, max_epochs=0).fit(simcdl(), data)
        results.append((assignment.usage.tolist(), monitor.final))
    assert results[0] == results[1] and np.sum(results[0][0]) <= 101 * 4


def test_text_labels_a_tiny_class_and_unlabelled_rows(trainer, digits):
    x, y = digits[:2]
    names = np.array([{3: "three", 7: "seven"}.get(label) for label in y], object)
    names[np.flatnonzero(y == 0)[:2]] = "zero"
    module, assignment = simcdl(10, cdl.OMP(3)), cdl.AtomAssignment("greedy")
    trainer(assignment, cdl.KSVDRefinement(3)).fit(module, cdl.VectorDataModule(x, names))
    assert assignment.quotas.tolist() == module.model.head.groups.bincount().tolist() == [4, 4, 2]
    for label, name in ((3, "three"), (7, "seven"), (0, "zero")):
        assert (module.model.predict(x[y == label]) == name).mean() > 0.85


def test_refinement_before_assignment_is_global(trainer, digits):
    first, second = simcdl(), simcdl()
    trainer(cdl.KSVDRefinement(3), cdl.AtomAssignment()).fit(
        first, cdl.VectorDataModule(*digits[:2])
    )
    trainer(cdl.KSVDRefinement(3)).fit(second, cdl.VectorDataModule(*digits[:2]))
    assert torch.equal(first.layer.atoms, second.layer.atoms)
    assert (first.model.predict(digits[2]) == digits[3]).mean() > 0.6
    with pytest.raises(ValueError, match="AtomAssignment"):
        second.model.predict(digits[2])


def test_files_follow_the_trainer_and_no_model_is_overwritten(trainer, digits, tmp_path):
    def files(**settings):
        trainer(max_epochs=0, **settings).fit(simcdl(), cdl.VectorDataModule(digits[0]))
        return sorted(
            p.suffix for p in tmp_path.rglob("*") if p.suffix in (".ckpt", ".safetensors")
        )

    assert files(enable_checkpointing=False, logger=False) == []
    assert files(enable_checkpointing=False) == [".safetensors"]
    files(logger=False)
    assert files(logger=False) == [".ckpt"] * 2 + [".safetensors"] * 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, y: (simcdl(5), cdl.VectorDataModule(x, y)), "n_atoms=5.*10 classes"),
        (lambda x, y: (simcdl(), cdl.VectorDataModule(x)), "needs labels"),
        (lambda x, y: (simcdl(), cdl.VectorDataModule(x, y * 0)), "one class"),
        (lambda x, y: (simcdl(), cdl.VectorDataModule(x[:, :60], y)), "n_features=64.*60"),
        (lambda x, y: (simcdl(temperature=0), None), "temperature"),
        (lambda x, y: (None, cdl.VectorDataModule(x, y, batch_size=1)), "batch_size.*1"),
        (lambda x, y: (None, cdl.VectorDataModule(x, y[1:])), "900 rows but 899 labels"),
        (
            lambda x, y: (None, cdl.VectorDataModule(np.where(x == 16, np.inf, x))),
            "row 0, column .* is inf",
        ),
    ],
)
def test_bad_input_stops_before_training(trainer, digits, build, message):
    run = trainer(*stages())
    with pytest.raises(ValueError, match=message):
        run.fit(*build(*digits[:2]))
    assert run.global_step == 0
