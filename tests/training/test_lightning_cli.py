"""SimCDL and its callbacks under Lightning's own command line."""

import sys
from pathlib import Path

import pytest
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
