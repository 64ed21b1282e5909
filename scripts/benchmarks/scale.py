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
from functools import partial
from pathlib import Path
from typing import NamedTuple

import harness

import numpy as np

import cdl_lightning as cdl
from cdl_lightning.cli.main import main as run_command

N_FEATURES = 64
N_CLASSES = 10
ROW_COUNTS = (200_000, 2_000_000)
WARM_UP_ROWS = 2000
ROWS_PER_SHARD = 100_000
# The features get one step of pretraining for every so many rows.
ROWS_PER_STEP = 1280
MEMORY_SAMPLING_SECONDS = 0.005


class ShardedRows(NamedTuple):
    """A folder that holds rows in shards/*.npy, and their classes in labels.npy."""

    folder: Path
    n_rows: int

    @property
    def shards(self) -> Path:
        return self.folder / "shards"

    @property
    def labels(self) -> Path:
        return self.folder / "labels.npy"


class Cost(NamedTuple):
    seconds: float
    added_megabytes: float


Work = Callable[[], object]
Job = Callable[[ShardedRows], Work]
"""A job prepares whatever is not to be measured, and returns the work that is."""


def write_rows(folder: Path, n_rows: int) -> ShardedRows:
    """Write float32 rows that scatter around the centres of their classes."""
    data = ShardedRows(folder, n_rows)
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((N_CLASSES, N_FEATURES))
    labels = rng.integers(N_CLASSES, size=n_rows)

    data.shards.mkdir(parents=True)
    np.save(data.labels, labels)
    for start in range(0, n_rows, ROWS_PER_SHARD):
        row_centres = centres[labels[start : start + ROWS_PER_SHARD]]
        rows = row_centres + 2 * rng.standard_normal(row_centres.shape)
        np.save(data.shards / f"{start}.npy", rows.astype(np.float32))
    return data


def encode_in_memory(data: ShardedRows, n_atoms: int, row_divisor: int = 1) -> Work:
    """Encode the first ``n_rows // row_divisor`` rows."""
    x = np.concatenate([np.load(path) for path in data.shards.glob("*.npy")])
    layer = cdl.DictionaryLayer(N_FEATURES, n_atoms, cdl.OMP(sparsity=8))
    return lambda: layer.encode(x[: data.n_rows // row_divisor])


def fit_features(data: ShardedRows) -> Work:
    recipe = cdl.Recipe(steps=data.n_rows // ROWS_PER_STEP)
    return lambda: harness.fit_recipe(recipe, data.shards)


def fit_reconstruction(data: ShardedRows) -> Work:
    recipe = cdl.Recipe(task="reconstruct", refine_iter=1)
    return lambda: harness.fit_recipe(recipe, data.shards)


def fit_classifier(data: ShardedRows) -> Work:
    recipe = cdl.Recipe(refine_iter=1)
    return lambda: harness.fit_recipe(recipe, data.shards, label=str(data.labels))


def encode_by_command(data: ShardedRows) -> Work:
    model_path = data.folder / "model.safetensors"
    cdl.save(harness.fit_recipe(cdl.Recipe(steps=0), data.shards), model_path)
    words = ["encode", model_path, data.shards, "--out", data.folder / "z.npz", "--overwrite"]
    return lambda: run_command([str(word) for word in words])


def detect_in_recording(data: ShardedRows) -> Work:
    """Fit and score a noisy sine wave with five steps for each row."""
    steps = np.arange(5 * data.n_rows)
    wave = np.sin(steps * np.pi / 50) + np.random.default_rng(0).normal(0, 0.1, len(steps))
    return lambda: cdl.SeriesDetector().fit(wave).score_samples(wave)


JOBS: dict[str, Job] = {
    "`layer.encode` in memory, 1,024 atoms": partial(encode_in_memory, n_atoms=1024),
    "the same on 50,000 atoms, a hundredth of the rows": partial(
        encode_in_memory, n_atoms=50_000, row_divisor=100
    ),
    "shards: features, a fifth of an epoch": fit_features,
    "shards: reconstruct, one pass and its refit": fit_reconstruction,
    "shards: classify, one pass and its refit": fit_classifier,
    "shards: `cdl encode` to .npz": encode_by_command,
    "`SeriesDetector`: fit and score, five times as many steps": detect_in_recording,
}


def anonymous_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    kilobytes = re.findall(r"RssAnon:\s+(\d+)", status)[0]
    return int(kilobytes) / 1024


def measure(job: Job, data: ShardedRows, warm_up_data: ShardedRows) -> Cost:
    """Run the job on a few rows, and then measure it on ``data`` while a thread samples memory."""
    warm_up = job(warm_up_data)
    warm_up()
    del warm_up  # Its arrays are freed before the memory is first sampled.

    work = job(data)
    is_done = threading.Event()
    megabytes = [anonymous_megabytes()]

    def sample_memory() -> None:
        while not is_done.wait(MEMORY_SAMPLING_SECONDS):
            megabytes.append(anonymous_megabytes())

    threading.Thread(target=sample_memory).start()
    seconds = harness.timed(work).seconds
    is_done.set()
    return Cost(seconds, added_megabytes=max(megabytes) - megabytes[0])


def main() -> None:
    harness.options(__doc__, data=False)
    table = harness.Table("job", "200,000 rows: seconds", "MB", "2 million: seconds", "MB")
    with tempfile.TemporaryDirectory() as root:
        warm_up_data = write_rows(Path(root, "warm"), WARM_UP_ROWS)
        data_sets = [write_rows(Path(root, str(n_rows)), n_rows) for n_rows in ROW_COUNTS]
        for title, job in JOBS.items():
            cells = []
            with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
                for data in data_sets:
                    cost = pool.submit(measure, job, data, warm_up_data).result()
                    cells += [cost.seconds, round(cost.added_megabytes)]
            table.add(title, *cells)


if __name__ == "__main__":
    main()
