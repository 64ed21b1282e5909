import base64
import csv
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import cdl_lightning as cdl
from cdl_lightning.cli.main import main

NAMES = ["<script>alert(1)</script>", "=1+1", "$\\frac{$ 酒"]


def table(x, y):
    frame = pd.DataFrame(x, columns=[*NAMES, *(f"f{i}" for i in range(10))])
    return frame.assign(id=[f"{i:03}" for i in range(len(x))], cultivar=np.array(NAMES)[y])


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, wine):
    """Holds train.csv, new.csv and a finished run."""
    folder = tmp_path_factory.mktemp("wine")
    table(*wine[:2]).to_csv(folder / "train.csv", index=False)
    table(*wine[2:]).to_csv(folder / "new.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PL_GLOBAL_SEED", "0")
        main(
            [
                "fit",
                f"--data.path={folder}/train.csv",
                "--data.label=cultivar",
                "--data.id=id",
                f"--out={folder}/run",
            ]
        )
    return folder


def test_predictions_keep_ids_and_order_and_hold_no_formulas(command, folder, wine):
    table(*wine[2:]).iloc[:, ::-1].assign(note="extra").to_csv(
        "new.csv", sep=";", decimal=",", index=False, encoding="utf-16"
    )
    command("predict", folder / "run", "new.csv", "--out", "p.csv", "--details")
    rows = rows_of("p.csv")
    assert [row["id"] for row in rows] == [f"{i:03}" for i in range(60)]
    safe = np.array([NAMES[0], "'=1+1", NAMES[2]])
    assert np.mean([row["label"] for row in rows] == safe[wine[3]]) >= 0.94
    expected = cdl.load(folder / "run").predict_proba(wine[2]).max(1)
    np.testing.assert_allclose([float(row["probability"]) for row in rows], expected, rtol=1e-6)


def test_a_row_with_no_values_gets_no_answer(command, folder):
    Path("new.csv").write_bytes((folder / "new.csv").read_bytes() + b"," * 13 + b"last,\n")
    assert command("predict", folder / "run", "new.csv").splitlines()[-1] == "last,,"


def test_the_report_is_self_contained_and_names_stay_text(command, folder):
    options = "--data.label=cultivar", "--data.id=id", "--model.sparsity=2", "--out=atoms"
    command("fit", f"--data.path={folder}/train.csv", *options)
    for run, n_pictures in ((folder / "run", 2), (Path("atoms"), 5)):
        page = (run / "report.html").read_text("utf-8")
        sources = re.findall(r'src="([^"]*)"', page)
        assert "<script" not in page and "&lt;script&gt;" in page and len(sources) == n_pictures
    atoms = ElementTree.fromstring(
        base64.b64decode(sources[0].removeprefix("data:image/svg+xml;base64,"))
    )
    assert set(NAMES) <= set(atoms.itertext())


def test_a_table_s_training_curve_is_titled_by_what_it_learns(folder):
    page = (folder / "run/report.html").read_text("utf-8")
    (svg,) = re.findall(r'alt="Training" src="[^,]*,([^"]*)"', page)
    assert "Column weights" in ElementTree.fromstring(base64.b64decode(svg)).itertext()


def test_the_saved_config_repeats_the_run_and_nothing_is_overwritten(command, folder):
    config = folder / "run/config.yaml"
    before = (folder / "run/model.safetensors").read_bytes()
    with pytest.raises(SystemExit, match="already holds a model"):
        command("fit", "--config", config, "--out", folder / "run")
    printed = command("fit", "--config", config)
    assert (
        "118 rows, 13 features" in printed
        and "baseline" in printed
        and len(printed.splitlines()) < 12
    )
    assert (
        Path("runs/train/model.safetensors").read_bytes()
        == before
        == (folder / "run/model.safetensors").read_bytes()
    )


def test_codes_in_every_form_and_in_small_blocks(command, folder, wine, monkeypatch):
    monkeypatch.setattr("cdl_lightning.reading.delimited._BLOCK_CELLS", 100)
    expected = cdl.load(folder / "run").encode(wine[2]).to_dense().numpy()
    for extra in (["--out=z.csv"], ["--out=z.npz"], ["--out=dense.csv", "--dense"]):
        command("encode", folder / "run", folder / "new.csv", *extra)
    np.testing.assert_allclose(sparse.load_npz("z.npz").toarray(), expected, rtol=1e-6)
    np.testing.assert_allclose(pd.read_csv("dense.csv", index_col="id"), expected, rtol=1e-6)
    compact = pd.read_csv("z.csv")
    np.testing.assert_allclose(
        compact["value_1"], expected[range(60), compact["atom_1"]], rtol=1e-6
    )


@pytest.mark.parametrize("task", ["detect", "features", "reconstruct"])
def test_the_other_tasks(command, wine, task):
    np.save("x.npy", wine[0])
    np.save("new.npy", wine[2][:2] * [[1], [9]])
    command(
        "fit",
        "--data.path=x.npy",
        "--out=run",
        "--model.steps=5",
        *["--task", task] * (task != "features"),
    )
    assert cdl.load("run").task == task
    page = Path("run/report.html").read_text("utf-8")
    assert ("Held out" in page) == (task != "detect")
    assert ("not on the scale of the score" in page) == (task == "features")
    if task == "detect":
        lines = command("predict", "run", "new.npy", "--details").splitlines()
        assert [line.split(",")[1] for line in lines] == ["label", "normal", "anomaly"]
    else:
        with pytest.raises(SystemExit, match="use cdl encode"):
            command("predict", "run", "new.npy")


def test_coders_bases_penalties_and_negatives_come_from_a_config(command, digits):
    np.savez("d.npz", X=digits[0][:200], y=digits[1][:200])
    Path("fixed.yaml").write_text(
        "task: reconstruct\ndata: {path: d.npz, image_shape: [8, 8]}\n"
        "model:\n  start: dct+haar\n  fixed: true\n"
        "  coder: {class_path: cdl_lightning.Lasso, init_args: {alpha: 2, non_negative: true}}"
    )
    command("fit", "--config=fixed.yaml", "--out=fixed")
    layer = cdl.load("fixed").layer
    torch.testing.assert_close(layer.atoms, cdl.bases.by_name("dct+haar", (8, 8), None))
    assert layer.coder == cdl.Lasso(2, True)
    plugs = "--model.coder=cdl_lightning.MatchingPursuit --model.penalty=cdl_lightning.IDB"
    plugs += " --model.negatives=cdl_lightning.MemoryBank"
    command(
        "fit",
        "--data.path=d.npz",
        "--model.start=gabor",
        "--trainer.max_epochs=2",
        "--out=trained",
        *plugs.split(),
    )
    assert cdl.load("trained").layer.coder == cdl.MatchingPursuit()
    assert torch.load("trained/final.ckpt")["global_step"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit", "--data.path"),
        ("fit --data.path absent.csv", "absent.csv: no such file"),
        (
            "fit --data.path {0}/train.csv --data.label cultivar --model.n_atoms 2",
            "n_atoms=2.*3 classes",
        ),
        ("fit --data.path one.csv --data.label y", "one.csv has one class"),
        ("fit --data.path one.csv --task sing", "task"),
        ("fit --data.path one.csv --ckpt_path one.csv", "no checkpoint"),
        ("fit --data.path one.csv --data.ignore y --trainer.devices 0", "trainer's settings"),
        ("predict {0}/run one.csv --out p.csv", "one.csv has no column"),
        ("predict {0}/run late.csv --out p.csv", "late.csv, line 62"),
        ("predict {0}/run late.csv --out late.csv", "is the input"),
        ("predict one.csv late.csv --out p.csv", "not a model file"),
    ],
)
def test_bad_input_gives_one_message_and_leaves_nothing(
    command, folder, monkeypatch, arguments, message
):
    monkeypatch.setattr("cdl_lightning.reading.delimited._BLOCK_CELLS", 100)
    Path("one.csv").write_text("x,y\n1,a\n2,a\n")
    Path("late.csv").write_bytes((folder / "new.csv").read_bytes() + b"1,2\n")
    with pytest.raises(SystemExit, match=f"(?s)^cdl: error: .*{message}"):
        command(*arguments.format(folder).split())
    assert sorted(path.name for path in Path().rglob("*") if path.is_file()) == [
        "late.csv",
        "one.csv",
    ]


def test_a_late_failure_keeps_the_model(command, wine, monkeypatch):
    monkeypatch.setattr(cdl.DictionaryMonitor, "teardown", lambda *_, **__: 1 / 0)
    np.save("x.npy", wine[0])
    settings = "--task=reconstruct --trainer.enable_checkpointing=false"
    with pytest.raises(ZeroDivisionError):
        command("fit", "--data.path=x.npy", "--out=run", *settings.split())
    assert cdl.load("run").task == "reconstruct"


def test_the_commands_end_quietly_beside_triton():
    pytest.importorskip("triton")
    np.save("x.npy", np.random.default_rng(0).standard_normal((100, 8)))
    np.save("y.npy", np.arange(100) % 2)
    fit = "fit --data.path x.npy --data.label y.npy --model.steps 2 --out run"
    for command in (fit, "predict run x.npy"):
        program = [sys.executable, "-m", "cdl_lightning", *command.split()]
        result = subprocess.run(program, capture_output=True, text=True, check=True)
        assert "leaked" not in result.stderr


def test_help_and_predict_import_little(folder):
    def imported(*arguments):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "cdl_lightning", *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        return {line.split("|")[-1].strip() for line in result.stderr.splitlines()}

    assert not imported("--help") & {"torch", "numpy"}
    modules = imported("predict", folder / "run", folder / "new.csv")
    assert "torch" in modules and not modules & {
        "lightning",
        "matplotlib",
        "sklearn",
        "torchmetrics",
    }
