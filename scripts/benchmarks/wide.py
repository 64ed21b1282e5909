"""Wide dictionaries: our time to encode and to learn, over a top-k autoencoder's to encode."""

from __future__ import annotations

import resource
from collections.abc import Callable, Iterator

import harness

import torch
from lightning.pytorch import Trainer
from torch import Tensor

import cdl_lightning as cdl

N_FEATURES = 768
SPARSITY = 32
BATCH_ROWS = 2048


def seconds(work: Callable[[], object], device: str, repeats: int) -> float:
    def finished() -> None:
        work()
        if device == "cuda":
            torch.cuda.synchronize()

    finished()
    return harness.best_of(repeats, finished)[1]


def stream(n_rows: int, device: str) -> Iterator[Tensor]:
    for _ in range(n_rows // BATCH_ROWS):
        yield torch.randn(BATCH_ROWS, N_FEATURES, device=device)


def learn(n_atoms: int, n_rows: int, device: str) -> None:
    layer = cdl.DictionaryLayer(N_FEATURES, n_atoms, cdl.OMP(SPARSITY, non_negative=True))
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = Trainer(accelerator=device, devices=1, max_epochs=1, **dict.fromkeys(quiet, False))
    trainer.fit(cdl.OnlineKSVD(layer), stream(n_rows, device))


def peak_gigabytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def compare(n_atoms: int, device: str) -> list[object]:
    coder = cdl.ShortlistOMP(SPARSITY, non_negative=True)
    layer = cdl.DictionaryLayer(N_FEATURES, n_atoms, coder).to(device)
    atoms = layer.weight.detach()
    cells: list[object] = []
    top_k = {}
    for n_rows, repeats in ((256, 5), (1, 20)):
        x = torch.randn(n_rows, N_FEATURES, device=device)
        top_k[n_rows] = seconds(lambda x=x: (x @ atoms.T).topk(SPARSITY), device, repeats)
        ours = seconds(lambda x=x: layer.encode(x), device, repeats)
        cells.append(f"{ours / top_k[n_rows]:.2f} ({1e3 * ours:.1f} ms)")
    # The first row for each atom only starts it, and is coded at once, so those do not count.
    n_learned = n_atoms * (16 if device == "cuda" else 2)
    per_row = harness.timed(learn, n_atoms, n_atoms + n_learned, device)[1] / n_learned
    cells.append(f"{per_row / (top_k[256] / 256):.2f} ({1 / per_row:,.0f} rows a second)")
    return [*cells, peak_gigabytes(device)]


def main() -> None:
    device = harness.options(__doc__, data=False, device="cpu").device
    learn(4096, 8192, device)  # This compiles the kernels.
    table = harness.Table("atoms", "256 rows", "one row", "learning", "peak GB")
    for n_atoms in (16_384, 32_768):
        table.add(n_atoms, *compare(n_atoms, device))


if __name__ == "__main__":
    main()
