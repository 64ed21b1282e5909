"""One run leaves no mark on the next, on its inputs, or on the models that came before."""

import dataclasses
import logging
import threading
import warnings
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import MPSAccelerator

import cdl_lightning as cdl


def simcdl(**settings):
    return cdl.SimCDL(cdl.DictionaryLayer(64, 40, cdl.OMP(4)), **settings)


@pytest.mark.parametrize(("first", "second"), [("features", "classify"), ("detect", "reconstruct")])
def test_a_data_module_serves_each_run_as_a_new_one_would(trainer, wine, first, second):
    def fit(task, data):
        run = cdl.Recipe(task, n_atoms=12, steps=2).assemble(data)
        trainer(*run.stages, **{"max_epochs": None} | run.trainer_settings()).fit(run.module, data)
        return run.module.model

    used = cdl.VectorDataModule(*wine[:2])
    fit(first, used)
    assert torch.equal(fit(second, used).atoms, fit(second, cdl.VectorDataModule(*wine[:2])).atoms)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
@pytest.mark.parametrize("task", ["features", "reconstruct", "classify", "detect"])
def test_a_quiet_fit_equals_a_trainer_s(trainer, wine, task, optimizer):
    recipe = cdl.Recipe(task, n_atoms=12, steps=7, optimizer=optimizer, refine_iter=2)
    run = recipe.assemble(cdl.VectorDataModule(*wine[:2], 32))
    trainer(*run.stages, **{"max_epochs": None} | run.trainer_settings()).fit(run.module, run.data)
    quiet = recipe.fit_quietly(run.data.dataset, run.data.options)
    assert torch.equal(quiet.atoms, run.module.model.atoms)
    assert quiet.summary == run.module.model.summary


def test_a_model_never_changes(trainer, digits):
    x, y, new, _ = digits
    module = simcdl()
    trainer(cdl.AtomAssignment(), cdl.KSVDRefinement(3)).fit(module, cdl.VectorDataModule(x, y))
    kept, expected = module.model, module.model.predict_proba(new)
    trainer(cdl.AtomAssignment()).fit(module, cdl.VectorDataModule(x[:, ::-1], y))
    module.layer.coder.sparsity = 1
    kept.atoms.zero_(), kept.layer.weight.data.zero_(), kept.summary.clear()
    np.testing.assert_array_equal(kept.predict_proba(new), expected)
    assert kept.summary["held_out"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        kept.head = None


def test_a_model_is_calibrated_whatever_the_order_of_its_stages(trainer, digits):
    x, y, new, truth = digits
    module = simcdl()
    trainer(cdl.KSVDRefinement(3, refit=True), cdl.AtomAssignment()).fit(
        module, cdl.VectorDataModule(x, y, val_fraction=0.3)
    )
    right = module.model.predict(new) == truth
    assert module.model.summary["held_out"]["measure"] == "accuracy"
    assert module.model.predict_proba(new).max(1).mean() == pytest.approx(right.mean(), abs=0.08)


def test_a_run_resumes_only_on_what_it_began_with(trainer, digits):
    x, y = digits[:2]
    run = trainer(max_epochs=1)
    run.fit(simcdl(), cdl.VectorDataModule(x, y))
    for data, message in (
        (cdl.VectorDataModule(x[:800], y[:800]), "900 rows.*not 800 rows"),
        (cdl.VectorDataModule(x + 1, y), "other values"),
        (cdl.VectorDataModule(x, y[::-1]), "other labels"),
        (cdl.VectorDataModule(x, y, preprocessing=cdl.Preprocessing(centre=True)), "unit.*centred"),
        (cdl.VectorDataModule(x, y, seed=1), "held-out rows"),
    ):
        with pytest.raises(ValueError, match=f"checkpoint was trained with.*{message}"):
            trainer().fit(simcdl(), data, ckpt_path=Path(run.log_dir, "last.ckpt"))


def test_settings_that_a_task_does_not_use_are_refused_by_name(wine):
    for settings, message in (
        ({"task": "reconstruct", "contamination": 7}, "contamination"),
        ({"task": "reconstruct", "contamination": 0.1}, "'reconstruct' does not use contamination"),
        ({"task": "classify", "assignment": "nonsense"}, "assignment must be one of"),
        ({"task": "detect", "assignment": "greedy"}, "does not use assignment"),
        ({"task": "detect", "temperature": 0.1}, "set steps.*temperature"),
        ({"novelty": True}, "'classify' does not use novelty"),
    ):
        with pytest.raises(ValueError, match=message):
            cdl.Recipe(**settings).assemble(cdl.VectorDataModule(*wine[:2]))


def test_subclasses_are_used_or_refused(trainer, digits):
    class Rectified(cdl.DictionaryLayer):
        def forward(self, x, mask=None):
            return super().forward(x, mask).relu()

    class Bank(cdl.MemoryBank):
        pass

    data, run = cdl.VectorDataModule(digits[0]), trainer(max_epochs=1)
    with pytest.raises(TypeError, match=r"Rectified overrides forward.*coder of your own"):
        trainer().fit(cdl.SimCDL(Rectified(64, 20)), data)
    run.fit(simcdl(negatives=Bank()), data)
    with pytest.raises(ValueError, match=r"Bank.*negatives=\.\.\."):
        cdl.SimCDL.load_from_checkpoint(Path(run.log_dir, "final.ckpt"))
    module = cdl.SimCDL.load_from_checkpoint(Path(run.log_dir, "final.ckpt"), negatives=Bank())
    assert len(module.negatives.state["ids"]) == 768


def test_a_run_at_a_url_keeps_its_model_beside_its_logs(trainer, digits):
    module, run = simcdl(), trainer(default_root_dir="memory://bucket/run", max_epochs=1)
    run.fit(module, cdl.VectorDataModule(digits[0]))
    names = {name.split("/")[-1] for name in fsspec.filesystem("memory").ls(run.log_dir, False)}
    assert {"model.safetensors", "final.ckpt"} <= names and not list(Path().iterdir())
    assert torch.equal(cdl.load(run.log_dir).atoms, module.model.atoms)


def test_a_trainer_that_picks_mps_runs_on_the_cpu(monkeypatch, digits):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(
        "lightning.fabric.accelerators.mps.MPSAccelerator.is_available", lambda: True
    )
    run, module = Trainer(max_epochs=1, callbacks=[cdl.AtomAssignment()]), simcdl()
    assert run.strategy.root_device.type == "mps"
    run.fit(module, cdl.VectorDataModule(digits[0].astype(float), digits[1]))
    assert run.test(module, cdl.VectorDataModule(*digits[2:]))[0]["test_accuracy"] > 0.5
    online = cdl.OnlineKSVD(cdl.DictionaryLayer(64, 16))
    Trainer(max_epochs=1).fit(online, iter(torch.tensor(digits[0]).split(300)))
    assert online.ksvd.rows_seen == 900


@pytest.mark.parametrize(
    ("n_rows", "n_atoms", "accelerator"),
    [(300, 8192, "cpu"), (10_000, 64, "cpu"), (10_000, 8192, "cuda")],
)
def test_the_command_takes_a_gpu_only_for_a_large_job(
    command, monkeypatch, n_rows, n_atoms, accelerator
):
    class Chosen(BaseException):
        pass

    def stop(_, **settings):
        raise Chosen(settings["accelerator"])

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("lightning.pytorch.cli.LightningCLI.instantiate_trainer", stop)
    np.save("x.npy", np.random.default_rng(0).standard_normal((n_rows, 64), "f"))
    with pytest.raises(Chosen, match=accelerator):
        command("fit", "--data.path=x.npy", "--task=reconstruct", f"--model.n_atoms={n_atoms}")


def test_the_command_takes_one_device_unless_asked(command, monkeypatch):
    monkeypatch.setattr(
        "lightning.pytorch.accelerators.CPUAccelerator.auto_device_count", lambda _: 8
    )
    monkeypatch.setattr(Trainer, "fit", lambda run, *_, **__: 1 / (run.world_size - 1))
    with pytest.raises(ZeroDivisionError):
        command("fit", "--data.path=sklearn:wine", "--task=reconstruct")


def test_estimators_in_two_threads_touch_neither_cuda_nor_the_log(monkeypatch, wine):
    def fit(results):
        results.append(cdl.DictionaryLearner(random_state=0, steps=30).fit(wine[0]).components_)

    fit(results := [])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    for module, name in ((torch.cuda, "get_rng_state_all"), (torch.accelerator, "current_stream")):
        monkeypatch.setattr(module, name, lambda *_: 1 / 0)
    before = logging.getLogger("lightning.pytorch").level, list(warnings.filters)
    threads = [threading.Thread(target=fit, args=(results,)) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(results) == 3 and all(np.array_equal(result, results[0]) for result in results)
    assert (logging.getLogger("lightning.pytorch").level, warnings.filters) == before
