"""Seconds from a fresh process to the first answer, with an empty kernel cache and a full one."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

import harness

START = "import torch, cdl_lightning as cdl; x = torch.randn(2000, 64); "
PROGRAMS = {
    "`cdl --help`": "from cdl_lightning.cli.main import main; main(['--help'])",
    "`import torch`, for comparison": "import torch",
    "first `layer.encode`": START + "cdl.DictionaryLayer(64, 256).encode(x)",
    "first `Lasso` code": START + "cdl.DictionaryLayer(64, 256, cdl.Lasso(1)).encode(x)",
    "first fit and prediction": START
    + "cdl.DictionaryClassifier().fit(x[:200], x[:200, 0] > 0).predict(x)",
}


def main() -> None:
    harness.options(__doc__, data=False)
    table = harness.Table("", "compiling", "cached")
    for name, program in PROGRAMS.items():
        with tempfile.TemporaryDirectory() as cache:
            settings = {
                "env": os.environ | {"NUMBA_CACHE_DIR": cache},
                "capture_output": True,
                "check": True,
            }
            runs = [
                harness.timed(subprocess.run, [sys.executable, "-c", program], **settings)
                for _ in range(2)
            ]
        table.add(name, *(seconds for _, seconds in runs))


if __name__ == "__main__":
    main()
