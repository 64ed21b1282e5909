"""One whole SimCDL step, inside a Trainer, beside a torch loop over the signals under autograd."""

from __future__ import annotations

import time
from typing import Any

import harness

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer

import cdl_lightning as cdl
from cdl_lightning.cli.fit import quiet_lightning

FEATURES, ATOMS, BATCH = 504, 1520, 128


class Clock(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.times.append(time.perf_counter())


def our_step(x: torch.Tensor, sparsity: int, augment: list[Any]) -> float:
    module, clock = cdl.SimCDL(cdl.DictionaryLayer(FEATURES, ATOMS, cdl.OMP(sparsity))), Clock()
    off = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    with quiet_lightning():
        trainer = Trainer(accelerator="cpu", max_steps=40, callbacks=[clock], **off)
        trainer.fit(
            module, cdl.VectorDataModule(x, batch_size=BATCH, val_fraction=0.0, augment=augment)
        )
    return float(np.median(np.diff(clock.times[5:])))


def omp_of_one(signal: torch.Tensor, atoms: torch.Tensor, sparsity: int) -> torch.Tensor:
    residual, support = signal, []
    for _ in range(sparsity):
        support.append(int((atoms @ residual).abs().argmax()))
        chosen = atoms[support]
        values = torch.linalg.solve(chosen @ chosen.T, chosen @ signal)
        residual = signal - values @ chosen
    return signal.new_zeros(len(atoms)).index_put((torch.tensor(support),), values)


def loop_step(x: torch.Tensor, sparsity: int, augment: list[Any]) -> float:
    weight = torch.nn.Parameter(torch.randn(ATOMS, FEATURES))
    optimizer = torch.optim.Adam([weight])

    def step() -> None:
        views, mask = cdl.Compose(augment)(x[:BATCH].repeat(2, 1))
        atoms = torch.nn.functional.normalize(weight)
        if mask is None:
            z = torch.stack([omp_of_one(view, atoms, sparsity) for view in views])
        else:
            z = torch.stack(
                [omp_of_one(v[m], atoms[:, m], sparsity) for v, m in zip(views, mask, strict=True)]
            )
        optimizer.zero_grad()
        cdl.nt_xent(z[:BATCH], z[BATCH:]).backward()
        optimizer.step()

    return harness.best_of(3, step)[1]


def main() -> None:
    harness.options(__doc__, data=False)
    x = torch.randn(40 * BATCH, FEATURES, generator=torch.Generator().manual_seed(0))
    table = harness.Table("sparsity", "views", "ours, ms", "loop, ms", "ratio")
    views = {
        "rotation, cutout, noise": [cdl.Rotation(), cdl.Cutout(), cdl.Noise()],
        "noise": [cdl.Noise()],
    }
    for sparsity in (5, 40):
        for name, augment in views.items():
            ours, loop = our_step(x, sparsity, augment), loop_step(x, sparsity, augment)
            table.add(sparsity, name, 1e3 * ours, 1e3 * loop, loop / ours)


if __name__ == "__main__":
    main()
