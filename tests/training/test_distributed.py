"""Two real gloo processes on loopback."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cdl_lightning as cdl

SCRIPT = Path(__file__).with_name("ddp_run.py")
KILLER = """
import os, signal
from lightning.pytorch import Callback

class Killer(Callback):
    def on_train_batch_start(self, trainer, *_):
        if os.environ["KILL"] and trainer.global_rank == 1 and trainer.global_step == 45:
            os.kill(os.getpid(), signal.SIGKILL)
"""


def launch(*arguments, **environment):
    loopback = {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    settings = {"env": os.environ | loopback | environment, "capture_output": True, "text": True}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], timeout=300, check=False, **settings
    )


def test_two_ranks_equal_one_process(tmp_path):
    alone = runpy.run_path(str(SCRIPT))["run"](tmp_path / "one", 1)
    result = launch(SCRIPT, tmp_path / "two", 2)
    assert result.returncode == 0, result.stderr
    assert "all_gather" not in result.stderr  # Torch has deprecated its differentiable one.
    first, second = (torch.load(tmp_path / f"two/rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(alone["gradients"]) == 8 and all(g.abs().max() > 1e-4 for g in alone["gradients"])
    for name in ("gradients", "usage", "classes", "metrics", "accuracy", "pairs"):
        torch.testing.assert_close(first[name], alone[name], rtol=1e-5, atol=1e-6, msg=name)
    assert first["errors"][-1] == pytest.approx(alone["errors"][-1], rel=0.05)
    torch.testing.assert_close(first["search"], alone["search"])
    own = first["own parts"]
    assert (
        own["rows"] == 1001
        and own["tested"] == pytest.approx(own["accuracy"])
        and own["tested"] > 0.8
    )
    assert len(list((tmp_path / "two/classes").rglob("*.safetensors"))) == 1


def test_a_killed_rank_ends_the_run_and_the_run_resumes(tmp_path):
    Path("killer.py").write_text(KILLER)
    fit = ["-m", "cdl_lightning", "fit"]
    settings = "--data.path sklearn:wine --data.batch_size 8 --model.steps 60"
    settings += " --trainer.callbacks killer.Killer"
    ddp = "--trainer.accelerator cpu --trainer.devices 2 --trainer.strategy ddp"
    killed = launch(*fit, *settings.split(), *ddp.split(), "--out", "run", KILL="yes")
    assert killed.returncode != 0 and not Path("run/model.safetensors").exists()
    assert 0 < torch.load("run/last.ckpt")["global_step"] <= 45
    resumed = launch(*fit, "--config", "run/config.yaml", "--ckpt_path", "run/last.ckpt", KILL="")
    assert resumed.returncode == 0, resumed.stderr
    assert (
        resumed.stdout.count("Held out") == 1 and torch.load("run/final.ckpt")["global_step"] == 60
    )
    assert cdl.load("run").summary["held_out"]["value"] > 0.9


def test_two_ranks_learn_one_dictionary_from_their_streams(tmp_path, trainer):
    result = launch(script := SCRIPT.with_name("stream_run.py"), tmp_path)
    assert result.returncode == 0, result.stderr
    (first, n_rows), (second, _) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    truth = runpy.run_path(str(script))["planted"](1)[0]
    assert torch.equal(first, second) and n_rows == 12_000
    assert ((truth @ first.T).abs().amax(1) > 0.98).sum() == 24
    alone = runpy.run_path(str(script))["online"]()
    batches = runpy.run_path(str(script))["noisy"]().view(-1, 100, 20)
    trainer(max_epochs=1).fit(alone, iter(batches))
    torch.testing.assert_close(first, alone.layer.weight.data, atol=2e-3, rtol=0)
    assert torch.equal(cdl.load(tmp_path / "lightning_logs/version_0").dictionary.weight, first)


def test_two_ranks_agree_with_one_on_the_mean_the_huge_rows_and_the_scores(tmp_path):
    script = SCRIPT.with_name("activations_run.py")
    result = launch(script, tmp_path / "two")
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(tmp_path / f"two/rank{rank}.pt") for rank in (0, 1))
    with pytest.warns(UserWarning, match="were huge"):
        alone = runpy.run_path(str(script))["run"](tmp_path / "one", 1)
    assert first.pop("notes") == second.pop("notes") == alone.pop("notes") != []
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(first["resumed atoms"], first["atoms"])
    torch.testing.assert_close(first["mean"], alone["mean"])
    torch.testing.assert_close(first["atoms"], alone["atoms"], atol=5e-3, rtol=0)
    torch.testing.assert_close(first["scores"], first["scores by hand"], atol=1e-5, rtol=0)
