"""Time and added memory at 200,000 and at 2 million rows of 64 features. Linux only.

Each job runs in a process of its own. Memory is anonymous resident memory, which leaves out
the mapped pages of a file.
"""

from __future__ import annotations

import re
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness

import numpy as np

import cdl_lightning as cdl
from cdl_lightning.cli.main import main as command

SHARD = 100_000


def anonymous_megabytes() -> float:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def prepare(job: str, folder: Path) -> Callable[[], object]:
    """Everything that is not to be measured happens here."""
    n_rows = len(np.load(folder / "labels.npy", mmap_mode="r"))

    def fit(labels: str | None = None, **settings: object) -> cdl.Model:
        data = cdl.VectorDataModule(folder / "shards", label=labels)
        return cdl.Recipe(**settings).fit_quietly(data.dataset, data.options)

    if "atoms" in job:
        wide = "50,000" in job
        x = np.concatenate([np.load(p) for p in (folder / "shards").glob("*.npy")])
        layer = cdl.DictionaryLayer(64, 50_000 if wide else 1024, cdl.OMP(8))
        return lambda: layer.encode(x[: n_rows // 100] if wide else x)
    if "SeriesDetector" in job:
        steps = np.arange(5 * n_rows)
        wave = np.sin(steps * np.pi / 50) + np.random.default_rng(0).normal(0, 0.1, len(steps))
        return lambda: cdl.SeriesDetector().fit(wave).score_samples(wave)
    if "cdl encode" in job:
        cdl.save(fit(steps=0), folder / "model.safetensors")
        paths = [folder / "model.safetensors", folder / "shards", "--out", folder / "z.npz"]
        return lambda: command(["encode", *map(str, paths), "--overwrite"])
    if "features" in job:
        return lambda: fit(steps=n_rows // 1280)
    if "classify" in job:
        return lambda: fit(str(folder / "labels.npy"), refine_iter=1)
    return lambda: fit(task="reconstruct", refine_iter=1)


def measure(job: str, folder: Path) -> tuple[float, float]:
    prepare(job, folder.parent / "warm")()
    work, done = prepare(job, folder), threading.Event()
    levels = [anonymous_megabytes()]

    def watch() -> None:
        while not done.wait(0.005):
            levels.append(anonymous_megabytes())

    threading.Thread(target=watch).start()
    seconds = harness.timed(work)[1]
    done.set()
    return seconds, max(levels) - levels[0]


def write_rows(folder: Path, n_rows: int) -> Path:
    rng = np.random.default_rng(0)
    centres, labels = rng.standard_normal((10, 64)), rng.integers(10, size=n_rows)
    (folder / "shards").mkdir(parents=True)
    np.save(folder / "labels.npy", labels)
    for start in range(0, n_rows, SHARD):
        rows = centres[labels[start : start + SHARD]]
        np.save(
            folder / f"shards/{start}.npy", (rows + 2 * rng.standard_normal(rows.shape)).astype("f")
        )
    return folder


def main() -> None:
    harness.options(__doc__, data=False)
    jobs = [
        "`layer.encode` in memory, 1,024 atoms",
        "the same on 50,000 atoms, a hundredth of the rows",
        "shards: features, a tenth of an epoch",
        "shards: reconstruct, one pass and its refit",
        "shards: classify, one pass and its refit",
        "shards: `cdl encode` to .npz",
        "`SeriesDetector`: fit and score, five times as many steps",
    ]
    table = harness.Table("job", "200,000 rows: seconds", "MB", "2 million: seconds", "MB")
    with tempfile.TemporaryDirectory() as root:
        write_rows(Path(root, "warm"), 2000)
        folders = [write_rows(Path(root, str(n)), n) for n in (200_000, 2_000_000)]
        for job in jobs:
            with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
                figures = [pool.submit(measure, job, folder).result() for folder in folders]
            table.add(
                job, *(cell for seconds, memory in figures for cell in (seconds, round(memory)))
            )


if __name__ == "__main__":
    main()
