"""Seconds from a fresh process to the first answer, with an empty kernel cache and a full one.

--baseline names a checkout of another release, to time beside this one.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

import harness

# A release is named by the PYTHONPATH that selects it. An empty one leaves the installed package.
INSTALLED_RELEASE = ""
REPEATS = 5

PREAMBLE = "import torch, cdl_lightning as cdl; x = torch.randn(2000, 64); "
PROGRAMS = {
    "first `layer.encode`": "cdl.DictionaryLayer(64, 256).encode(x)",
    "first `Lasso` code": "cdl.DictionaryLayer(64, 256, cdl.Lasso(1)).encode(x)",
    "first fit and prediction": (
        "cdl.DictionaryClassifier().fit(x[:200], x[:200, 0] > 0).predict(x)"
    ),
    "the same on digits": (
        "from sklearn.datasets import load_digits; x, y = load_digits(return_X_y=True); "
        "cdl.DictionaryClassifier().fit(x[:900], y[:900]).predict(x)"
    ),
}
WRITE_WINE_TABLE = (
    "from sklearn.datasets import load_wine; load_wine(as_frame=True).frame.to_csv('a.csv')"
)


def run_python(arguments: list[str], folder: str, release: str = INSTALLED_RELEASE) -> float:
    """Run a fresh Python in ``folder``, which is also its kernel cache, and return the seconds."""
    environment = os.environ | {"NUMBA_CACHE_DIR": folder, "PYTHONPATH": release}
    command = [sys.executable, *arguments]
    return harness.timed(
        subprocess.run, command, env=environment, cwd=folder, capture_output=True, check=True
    ).seconds


def best_time(arguments: list[str], folder: str, release: str = INSTALLED_RELEASE) -> float:
    return min(run_python(arguments, folder, release) for _ in range(REPEATS))


def time_first_answers(releases: list[str]) -> None:
    """Run each program twice for each release: the first run fills the cache for the second."""
    baseline_columns = ["baseline: compiling", "cached"] if len(releases) > 1 else []
    table = harness.Table("", "compiling", "cached", *baseline_columns, digits=2)
    for name, program in PROGRAMS.items():
        arguments = ["-c", PREAMBLE + program]
        times = []
        for release in releases:
            with tempfile.TemporaryDirectory() as folder:
                compiling = run_python(arguments, folder, release)
                cached = run_python(arguments, folder, release)
            times += [compiling, cached]
        table.add(name, *times)


def time_predict_command(releases: list[str]) -> None:
    """Time ``cdl predict`` on a small table, beside the import of torch alone."""
    baseline_columns = ["baseline"] if len(releases) > 1 else []
    table = harness.Table("best of five", "seconds", *baseline_columns, digits=2)
    with tempfile.TemporaryDirectory() as folder:
        table.add("`import torch`", best_time(["-c", "import torch"], folder))

        run_python(["-c", WRITE_WINE_TABLE], folder)
        for task in ("classify", "detect"):
            times = []
            for number, release in enumerate(releases):
                run = f"{task}{number}"
                fit = f"fit --task {task} --data.path a.csv --data.label target --out {run}"
                run_python(["-m", "cdl_lightning", *fit.split()], folder, release)
                predict = ["-m", "cdl_lightning", "predict", run, "a.csv"]
                times.append(best_time(predict, folder, release))
            table.add(f"`cdl predict`, {task}, 178 rows", *times)


def main() -> None:
    options = harness.options(__doc__, data=False, baseline="")
    releases = [INSTALLED_RELEASE]
    if options.baseline:
        releases.append(os.path.abspath(options.baseline))
    time_first_answers(releases)
    time_predict_command(releases)


if __name__ == "__main__":
    main()
