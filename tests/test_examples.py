"""Every config, script and README example runs."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning import pytorch

import cdl_lightning as cdl

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_config(command, config):
    printed = command("fit", "--config", config)
    assert "runs/digits/model.safetensors" in printed and "tensorboard --logdir" in printed
    assert cdl.load("runs/digits").summary["held_out"]["value"] >= 0.97
    given, saved = (
        yaml.safe_load(Path(p).read_text()) for p in (config, "runs/digits/config.yaml")
    )
    assert saved["data"]["augment"] is None or (
        [step["class_path"] for step in saved["data"]["augment"]]
        == [step["class_path"] for step in given["data"]["augment"]]
    )


@pytest.mark.parametrize("script", sorted((ROOT / "scripts").glob("*.py")), ids=lambda p: p.name)
def test_script(monkeypatch, script):
    arguments, result = {
        "train_encoder.py": (["--steps", "5", "--seeds", "1"], "encoder/**/model.safetensors"),
        "train_digits.py": ([], "model.safetensors"),
        "restoration_pictures.py": (["--side", "40"], "compression.png"),
    }[script.name]
    monkeypatch.setattr(sys, "argv", [script.name, *arguments])
    runpy.run_path(str(script), run_name="__main__")
    assert len(list(Path().rglob(result))) == 1


def test_readme(digits):
    names = dict(zip(("X", "y", "X_new"), (part[:300] for part in digits), strict=False))
    for example in re.findall(
        r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL
    ):
        exec(example, names)
    assert (names["labels"] == digits[3][:300]).mean() > 0.9


def test_the_page_on_own_parts(digits):
    names = {"cdl": cdl, "torch": torch, "nn": torch.nn, **vars(torch.utils.data), **vars(pytorch)}
    names |= {"X": torch.tensor(digits[0]), "y": torch.tensor(digits[1]), "X_new": digits[2]}
    for example in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/own-parts.md").read_text("utf-8"), re.DOTALL
    ):
        exec(example, names)
    assert (names["labels"] == digits[3]).mean() > 0.9 and names["codes"].n_atoms == 128
