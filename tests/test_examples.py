"""Every config, script and Python example of the docs runs. The tutorials have their own tests."""

import pkgutil
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning import pytorch

import cdl_lightning as cdl

ROOT = Path(__file__).parents[1]


def augmentations_in(config):
    """The objects that a config's ``data.augment`` describes; None if it leaves them open."""
    steps = yaml.safe_load(config.read_text())["data"].get("augment")
    if steps is None:
        return None
    return [pkgutil.resolve_name(step["class_path"])(**step["init_args"]) for step in steps]


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_config(command, config):
    printed = command("fit", "--config", config)
    assert "runs/digits/model.safetensors" in printed and "tensorboard --logdir" in printed
    assert cdl.load("runs/digits").summary["held_out"]["value"] >= 0.97
    assert augmentations_in(Path("runs/digits/config.yaml")) == augmentations_in(config)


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


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python\n" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_python_example_runs(digits, examples, page):
    """The examples of one page share their names, and take their inputs from these."""
    rng = np.random.default_rng(0)
    x, y, new, truth = digits
    picture = np.kron(x[0].reshape(8, 8), np.ones((5, 5))) * 15
    scan = np.stack([picture[:16, :16]] * 8)
    names = {"cdl": cdl, "torch": torch, "nn": torch.nn, **vars(torch.utils.data), **vars(pytorch)}
    names |= {"X": x, "y": y, "X_new": new, "y_new": truth, "x": torch.tensor(x[:50])}
    names |= {
        "own-parts.md": {"X": torch.tensor(x), "y": torch.tensor(y)},
        "embeddings.md": {"sample": x, "x": x, "names": range(len(x)), "queries": new[:5]},
        "pairs.md": {"queries": x, "documents": x + rng.normal(0, 2, x.shape)},
        "recordings.md": {"x": np.sin(np.arange(2000) / 5) + 0.1 * rng.standard_normal(2000)},
        "patterns.md": {
            "x": np.sin(np.arange(2000) / 5)[:, None] ** 9,
            "images": np.kron(np.eye(3), np.pad(np.tri(6), 4)),
        },
        "sequences.md": {"signals": x[:100].reshape(-1, 32, 2), "y": y[:100]},
        "restoration.md": dict.fromkeys(["noisy", "holed", "photo"], picture)
        | dict.fromkeys(["noisy_scan", "holed_scan"], scan)
        | {"seen": rng.random(picture.shape) > 0.3, "seen_voxels": rng.random(scan.shape) > 0.3},
    }.get(page.name, {})
    for example in examples(page):
        exec(example, names)
    if "labels" in names:
        assert (names["labels"] == names["y_new"]).mean() > 0.9


def test_every_public_name_can_be_the_first_one_used():
    program = "import cdl_lightning as c; c.bases, c.metrics; [getattr(c, n) for n in c.__all__]"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
