"""SimCDL and its callbacks under Lightning's own command line."""

import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

import cdl_lightning as cdl

CONFIG = """
seed_everything: 0
data: {path: "sklearn:digits"}
model:
  layer:
    class_path: cdl_lightning.DictionaryLayer
    init_args:
      n_features: 64
      n_atoms: 60
      coder: {class_path: cdl_lightning.OMP, init_args: {sparsity: 3}}
trainer:
  max_epochs: 1
  accelerator: cpu
  enable_progress_bar: false
  callbacks: [cdl_lightning.AtomAssignment, cdl_lightning.KSVDRefinement]
"""


@pytest.fixture
def lightning_cli(monkeypatch):
    def run(command, *arguments):
        Path("config.yaml").write_text(CONFIG)
        monkeypatch.setattr(sys, "argv", ["main.py", command, "--config=config.yaml", *arguments])
        return LightningCLI(cdl.SimCDL, cdl.VectorDataModule)

    return run


def test_fit(lightning_cli):
    model = cdl.load(lightning_cli("fit").trainer.log_dir)
    assert model.layer.coder == cdl.OMP(3) and model.summary["held_out"]["value"] > 0.9


def test_a_checkpoint_serves_testing_and_resuming(lightning_cli):
    negatives = "--model.negatives=cdl_lightning.MemoryBank"
    first = lightning_cli("fit", negatives).trainer
    final, last = (f"--ckpt_path={first.log_dir}/{name}.ckpt" for name in ("final", "last"))
    tested = lightning_cli("test", final).trainer.callback_metrics["test_accuracy"]
    assert tested == pytest.approx(cdl.load(first.log_dir).summary["held_out"]["value"])
    resumed = lightning_cli("fit", last, "--trainer.max_epochs=2")
    assert resumed.trainer.global_step == 2 * first.global_step
    assert isinstance(resumed.model.negatives, cdl.MemoryBank)
    assert "_instantiator" not in torch.load(f"{first.log_dir}/final.ckpt")["hyper_parameters"]


def test_lightning_s_own_optimiser_options(lightning_cli):
    trainer = lightning_cli("fit", "--optimizer=RMSprop", "--optimizer.lr=0.002").trainer
    assert isinstance(trainer.optimizers[0], torch.optim.RMSprop)


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [("optimizer", "lr_scheduler"), ("model.optimizer", "model.schedule")],
)
def test_cdl_fit_takes_any_optimiser_and_scheduler(command, optimizer, scheduler):
    options = [f"--{optimizer}=RMSprop", f"--{optimizer}.lr=0.04", f"--{scheduler}=StepLR"]
    options += [f"--{scheduler}.step_size=2", f"--{scheduler}.gamma=0.5", "--model.steps=5"]
    command("fit", "--data.path=sklearn:wine", "--task=features", "--out=run", *options)
    command("fit", "--config=run/config.yaml", "--out=again")
    (group,) = torch.load("again/final.ckpt")["optimizer_states"][0]["param_groups"]
    assert group["lr"] == pytest.approx(0.01) and "centered" in group


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ("adam", 0.00625, "cosine")),
        (["--optimizer=AdamW", "--optimizer.lr=0.01"], ("AdamW", 0.01, "constant")),
        (
            [
                "--optimizer=SGD",
                "--optimizer.lr=0.1",
                "--lr_scheduler=ExponentialLR",
                "--lr_scheduler.gamma=0.5",
            ],
            ("SGD", 0.1, "ExponentialLR"),
        ),
    ],
)
def test_the_logged_optimiser_is_the_one_that_ran(lightning_cli, options, expected):
    folder = Path(lightning_cli("fit", *options).trainer.log_dir)
    logged = yaml.safe_load((folder / "hparams.yaml").read_text())
    assert (logged["optimizer"], logged["learning_rate"], logged["schedule"]) == expected


def test_a_stream_s_module_is_fitted_scored_and_resumed(monkeypatch):
    config = yaml.safe_load(CONFIG)
    config["model"]["center"] = True
    config["trainer"]["callbacks"] = ["cdl_lightning.DictionaryMonitor"]
    Path("config.yaml").write_text(yaml.safe_dump(config))

    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", ["main.py", command, "--config=config.yaml", *arguments])
        return LightningCLI(cdl.OnlineKSVD, cdl.VectorDataModule)

    first = run("fit")
    score = first.trainer.callback_metrics["val_explained_variance"]
    assert score > 0.6
    path = f"{first.trainer.log_dir}/final.ckpt"
    for command, prefix in (("validate", "val"), ("test", "test")):  # Both take the held-out rows.
        metrics = run(command, f"--ckpt_path={path}").trainer.callback_metrics
        assert metrics[f"{prefix}_explained_variance"] == pytest.approx(score)
    resumed = run("fit", f"--ckpt_path={path}", "--trainer.max_epochs=2").model
    assert resumed.ksvd.rows_seen == 2 * first.model.ksvd.rows_seen
    assert torch.equal(cdl.OnlineKSVD.load_from_checkpoint(path).mean, first.model.mean)
    assert cdl.load(path).schema.image_shape == (8, 8)
