"""Wide dictionaries: our time to encode and to learn, over a top-k autoencoder's to encode."""

from __future__ import annotations

import resource
from collections.abc import Callable, Iterator
from typing import NamedTuple

import harness

import torch
from torch import Tensor

import cdl_lightning as cdl

N_FEATURES = 768
SPARSITY = 32
ATOM_COUNTS = (16_384, 32_768)
ENCODED_ROWS = 256
LEARNING_BATCH_ROWS = 2048
# Learning is timed on this many rows for each atom, beyond the one that starts the atom.
CPU_ROWS_PER_ATOM = 2
GPU_ROWS_PER_ATOM = 16


class EncodingTimes(NamedTuple):
    """The seconds that we and a top-k encoder take for the same rows."""

    ours: float
    top_k: float

    def __str__(self) -> str:
        return f"{self.ours / self.top_k:.2f} ({1e3 * self.ours:.1f} ms)"


def best_seconds(work: Callable[[], object], device: str, repeats: int) -> float:
    """The shortest time until the device has finished the work, after one untimed run."""

    def work_and_wait() -> None:
        work()
        if device == "cuda":
            torch.cuda.synchronize()

    work_and_wait()
    return harness.best_of(repeats, work_and_wait).seconds


def time_encoding(
    layer: cdl.DictionaryLayer, n_rows: int, device: str, repeats: int
) -> EncodingTimes:
    atoms = layer.weight.detach()
    x = torch.randn(n_rows, N_FEATURES, device=device)
    top_k = best_seconds(lambda: (x @ atoms.T).topk(SPARSITY), device, repeats)
    ours = best_seconds(lambda: layer.encode(x), device, repeats)
    return EncodingTimes(ours, top_k)


def gaussian_batches(n_rows: int, device: str) -> Iterator[Tensor]:
    for _ in range(n_rows // LEARNING_BATCH_ROWS):
        yield torch.randn(LEARNING_BATCH_ROWS, N_FEATURES, device=device)


def learn(n_atoms: int, n_rows: int, device: str) -> None:
    """Run ``OnlineKSVD`` in a Trainer, over a stream of Gaussian rows."""
    layer = cdl.DictionaryLayer(N_FEATURES, n_atoms, cdl.OMP(SPARSITY, non_negative=True))
    trainer = harness.bare_trainer(accelerator=device, devices=1, max_epochs=1)
    trainer.fit(cdl.OnlineKSVD(layer), gaussian_batches(n_rows, device))


def learning_seconds_per_row(n_atoms: int, device: str) -> float:
    """The first row for each atom only starts it, and is coded at once, so it is not counted."""
    rows_per_atom = GPU_ROWS_PER_ATOM if device == "cuda" else CPU_ROWS_PER_ATOM
    n_counted_rows = n_atoms * rows_per_atom
    seconds = harness.timed(learn, n_atoms, n_atoms + n_counted_rows, device).seconds
    return seconds / n_counted_rows


def peak_gigabytes(device: str) -> float:
    """The most memory that this process has held so far on the device."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return kilobytes * 1024 / 1e9


def add_row(table: harness.Table, n_atoms: int, device: str) -> None:
    coder = cdl.ShortlistOMP(SPARSITY, non_negative=True)
    layer = cdl.DictionaryLayer(N_FEATURES, n_atoms, coder).to(device)
    batch_times = time_encoding(layer, ENCODED_ROWS, device, repeats=5)
    one_row_times = time_encoding(layer, 1, device, repeats=20)

    learning_per_row = learning_seconds_per_row(n_atoms, device)
    top_k_per_row = batch_times.top_k / ENCODED_ROWS
    learning = f"{learning_per_row / top_k_per_row:.2f} ({1 / learning_per_row:,.0f} rows a second)"
    table.add(n_atoms, batch_times, one_row_times, learning, peak_gigabytes(device))


def main() -> None:
    device = harness.options(__doc__, data=False, device="cpu").device
    learn(n_atoms=4096, n_rows=8192, device=device)  # This compiles the kernels.
    table = harness.Table("atoms", "256 rows", "one row", "learning", "peak GB")
    for n_atoms in ATOM_COUNTS:
        add_row(table, n_atoms, device)


if __name__ == "__main__":
    main()
