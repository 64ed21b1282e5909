"""Seconds from a fresh process to the first answer, with an empty kernel cache and a full one.

--baseline names a checkout of another release, to time beside this one.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

import harness

START = "import torch, cdl_lightning as cdl; x = torch.randn(2000, 64); "
DIGITS = "from sklearn.datasets import load_digits; x, y = load_digits(return_X_y=True); "
FIT = "cdl.DictionaryClassifier().fit"
PROGRAMS = {
    "first `layer.encode`": "cdl.DictionaryLayer(64, 256).encode(x)",
    "first `Lasso` code": "cdl.DictionaryLayer(64, 256, cdl.Lasso(1)).encode(x)",
    "first fit and prediction": FIT + "(x[:200], x[:200, 0] > 0).predict(x)",
    "the same on digits": DIGITS + FIT + "(x[:900], y[:900]).predict(x)",
}


def seconds(folder: str, release: str, *arguments: str) -> float:
    settings = {"NUMBA_CACHE_DIR": folder, "PYTHONPATH": os.path.abspath(release) * bool(release)}
    quiet = {"env": os.environ | settings, "cwd": folder, "capture_output": True, "check": True}
    return harness.timed(subprocess.run, [sys.executable, *arguments], **quiet)[1]


def main() -> None:
    baseline = harness.options(__doc__, data=False, baseline="").baseline
    releases = ["", baseline][: 1 + bool(baseline)]
    table = harness.Table(
        "", "compiling", "cached", *["baseline: compiling", "cached"] * bool(baseline), digits=2
    )
    for name, program in PROGRAMS.items():
        times = []
        for release in releases:
            with tempfile.TemporaryDirectory() as folder:
                times += [seconds(folder, release, "-c", START + program) for _ in range(2)]
        table.add(name, *times)
    table = harness.Table("best of five", "seconds", *["baseline"] * bool(baseline), digits=2)
    with tempfile.TemporaryDirectory() as folder:
        table.add(
            "`import torch`", min(seconds(folder, "", "-c", "import torch") for _ in range(5))
        )
        rows = (
            "from sklearn.datasets import load_wine; load_wine(as_frame=True).frame.to_csv('a.csv')"
        )
        seconds(folder, "", "-c", rows)
        for task in ("classify", "detect"):
            times = []
            for number, release in enumerate(releases):
                run, cdl = f"{task}{number}", (folder, release, "-m", "cdl_lightning")
                data = "--data.path", "a.csv", "--data.label", "target"
                seconds(*cdl, "fit", "--task", task, *data, "--out", run)
                times.append(min(seconds(*cdl, "predict", run, "a.csv") for _ in range(5)))
            table.add(f"`cdl predict`, {task}, 178 rows", *times)


if __name__ == "__main__":
    main()
