"""Nothing is lost, and a status of 0 means that the job is done."""

import csv
import io
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback

import cdl_lightning as cdl
from cdl_lightning.base.files import one_writer
from cdl_lightning.cli.main import main
from cdl_lightning.training.runner import FunctionStage

FIT = ["fit", "--data.path=sklearn:iris", "--task=reconstruct", "--out=run"]


@pytest.fixture
def quick(monkeypatch):
    """Reports take most of a small fit's time."""
    monkeypatch.setattr(
        "cdl_lightning.cli.fit.write_report",
        lambda model, path, *_: path.write_text(str(len(model.atoms))),
    )


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def resume(capsys):
    main(shlex.split(capsys.readouterr().err.split("To go on: cdl ")[1].splitlines()[0]))


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("stage", ["pretraining", "refinement"])
def test_a_stopped_fit_says_how_to_go_on_and_spares_the_old_run(
    quick, capsys, monkeypatch, stage, replaces
):
    if replaces:
        main([*FIT, "--model.n_atoms=5"])
        old = contents()
    target = (
        (cdl.SimCDL, "on_train_batch_end") if stage == "pretraining" else (FunctionStage, "run")
    )
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(*target, lambda *_: signal.raise_signal(signal.SIGTERM))
        main(
            [
                *FIT,
                "--model.n_atoms=7",
                f"--model.steps={9 * (stage == 'pretraining')}",
                "--overwrite",
            ]
        )
    assert stop.value.code == 143
    assert contents() == old if replaces else set(contents()) == {"config.yaml", "last.ckpt"}
    resume(capsys)
    assert len(cdl.load("run").atoms) == 7 and b"n_atoms: 7" in contents()["config.yaml"]
    assert [path.name for path in Path("run").iterdir() if path.is_dir()] == ["tensorboard"]


def test_a_fit_that_dies_at_any_write_leaves_the_old_run_or_the_new_one(quick, monkeypatch):
    main([*FIT, "--model.n_atoms=5"])
    old = contents()
    replace = Path.replace
    for last in range(30):
        calls = iter(range(last, -1, -1))
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", lambda *a, c=calls: replace(*a) if next(c, 0) else 1 / 0)
            try:
                main([*FIT, "--model.n_atoms=7", "--overwrite"])
                break
            except ZeroDivisionError:
                pass
        now = contents()
        if now["model.safetensors"] != old["model.safetensors"]:
            assert now["report.html"] == b"7" and b"n_atoms: 7" in now["config.yaml"]
        else:
            assert {name: now[name] for name in old} == old
    assert last > 6 and len(cdl.load("run").atoms) == 7


def test_no_file_of_the_user_s_is_replaced_unasked(quick, command):
    Path("run").mkdir()
    for name in ("config.yaml", "report.html"):
        Path("run", name).write_text("mine")
        with pytest.raises(SystemExit, match=f"already holds.*{name}.*--overwrite"):
            command(*FIT)
    command(*FIT[:-1], "--out=other")
    for out in ("run/mine.csv", "run/mine.npz"):
        Path(out).write_text("mine")
        with pytest.raises(SystemExit, match=r"exists.*--overwrite"):
            command("encode", "other", "sklearn:iris", "--out", out)
    assert set(contents().values()) == {b"mine"}
    command("encode", "other", "sklearn:iris", "--out=run/mine.csv", "--overwrite")
    assert len(Path("run/mine.csv").read_text().splitlines()) == 151
    Path("run/tensorboard/version_7").mkdir(parents=True)
    command(*FIT, "--overwrite")
    assert Path("run/tensorboard/version_7").exists() and contents()["mine.npz"] == b"mine"


def test_a_second_writer_is_refused(command):
    Path("run").mkdir()
    for path, arguments in (
        (Path("run"), FIT),
        (Path("z.csv"), ["encode", "a", "b", "--out=z.csv"]),
    ):
        with one_writer(path), pytest.raises(SystemExit, match="another command is writing"):
            command(*arguments)


def test_a_trainer_that_is_told_to_end_does_not_report_success(trainer, digits):
    stop = LambdaCallback(on_train_batch_start=lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as ended:
        trainer(stop).fit(cdl.SimCDL(cdl.DictionaryLayer(64, 9)), cdl.VectorDataModule(digits[0]))
    assert ended.value.code == 143


def test_any_label_and_id_survive_the_terminal_and_the_sheet(quick, monkeypatch):
    ids = ["x\r=1+1", *(f"r{i}" for i in range(19))]
    with open("t.csv", "w", encoding="utf-8", newline="") as file:
        lines = zip(ids, np.random.default_rng(0).random(20), ["Łódź", "Kraków"] * 10, strict=True)
        csv.writer(file).writerows([("id", "size", "town"), *lines])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    main(["fit", "--data.path=t.csv", "--data.label=town", "--out=run"])
    main(["predict", "run", "t.csv", "--out=p.csv"])
    with open("p.csv", encoding="utf-8", newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ids


def test_a_kernel_compiles_again_if_its_cache_is_damaged_or_cannot_be_written(tmp_path):
    Path("one.py").write_text(
        "from pathlib import Path\nfrom cdl_lightning.kernels.jit import kernel\n"
        "def add(x): return x + 1\n"
        "def files(kind): return [*Path('cache').rglob(kind)] or 1 / 0\n"
        "print(kernel(add)(1))\n"
        "for kind in ('*.nbc', '*.nbi'):\n"
        "    [f.write_bytes(f.read_bytes()[:60]) for f in files(kind)]; print(kernel(add)(1))\n"
        "[(f.unlink(), f.mkdir()) for f in files('*.nb?')]; print(kernel(add)(1))\n"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert (
        subprocess.check_output([sys.executable, "one.py"], env=environment).split() == [b"2"] * 4
    )


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_signal_inside_a_finaliser_still_ends_the_command(monkeypatch, goes_on):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def run(_):
        Garbage()
        for _ in range(3000 * goes_on):
            time.sleep(0.01)
        finished.append(True)

    finished = []
    monkeypatch.setattr("cdl_lightning.cli.main._run", run)
    with pytest.raises(SystemExit) as ended:
        main([])
    assert ended.value.code == 143 and not (goes_on and finished)


def test_a_run_is_replaced_where_there_are_no_links(quick, monkeypatch):
    def symlink_to(*_):
        raise PermissionError

    main([*FIT, "--model.n_atoms=5"])
    monkeypatch.setattr(Path, "symlink_to", symlink_to)
    main([*FIT, "--model.n_atoms=7", "--overwrite"])
    assert len(cdl.load("run").atoms) == 7 and contents()["report.html"] == b"7"
