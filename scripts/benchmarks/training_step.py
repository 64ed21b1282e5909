"""One whole SimCDL step, inside a Trainer, beside a torch loop over the signals under autograd."""

from __future__ import annotations

import time

import harness

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor

import cdl_lightning as cdl
from cdl_lightning.training.augmentations import Augmentation

N_FEATURES = 504
N_ATOMS = 1520
BATCH_SIZE = 128
N_STEPS = 40
# The median step time is taken after this many steps.
WARM_UP_STEPS = 5


class StepClock(Callback):
    """Records the time at which each training step ends."""

    def __init__(self) -> None:
        self.end_times: list[float] = []

    def on_train_batch_end(self, *_: object) -> None:
        self.end_times.append(time.perf_counter())


def time_our_step(x: Tensor, sparsity: int, augmentations: list[Augmentation]) -> float:
    """The median seconds from the end of one step of a Trainer to the end of the next."""
    module = cdl.SimCDL(cdl.DictionaryLayer(N_FEATURES, N_ATOMS, cdl.OMP(sparsity)))
    data = cdl.VectorDataModule(x, batch_size=BATCH_SIZE, val_fraction=0.0, augment=augmentations)
    clock = StepClock()
    harness.bare_trainer(max_steps=N_STEPS, callbacks=[clock]).fit(module, data)
    return float(np.median(np.diff(clock.end_times[WARM_UP_STEPS:])))


def plain_omp(signal: Tensor, atoms: Tensor, sparsity: int) -> Tensor:
    """The dense code of one signal, in torch operations that autograd can follow."""
    residual = signal
    support: list[int] = []
    for _ in range(sparsity):
        support.append(int((atoms @ residual).abs().argmax()))
        support_atoms = atoms[support]
        values = torch.linalg.solve(support_atoms @ support_atoms.T, support_atoms @ signal)
        residual = signal - values @ support_atoms
    return signal.new_zeros(len(atoms)).index_put((torch.tensor(support),), values)


def encode_in_loop(views: Tensor, mask: Tensor | None, atoms: Tensor, sparsity: int) -> Tensor:
    """Code the views one by one, each on its observed features."""
    if mask is None:
        return torch.stack([plain_omp(view, atoms, sparsity) for view in views])
    codes = []
    for view, view_mask in zip(views, mask, strict=True):
        codes.append(plain_omp(view[view_mask], atoms[:, view_mask], sparsity))
    return torch.stack(codes)


def time_loop_step(x: Tensor, sparsity: int, augmentations: list[Augmentation]) -> float:
    """The seconds of the same step in plain torch; the best of three."""
    weight = torch.nn.Parameter(torch.randn(N_ATOMS, N_FEATURES))
    optimizer = torch.optim.Adam([weight])

    def step() -> None:
        views, mask = cdl.Compose(augmentations)(x[:BATCH_SIZE].repeat(2, 1))
        codes = encode_in_loop(views, mask, torch.nn.functional.normalize(weight), sparsity)
        optimizer.zero_grad()
        cdl.nt_xent(codes[:BATCH_SIZE], codes[BATCH_SIZE:]).backward()
        optimizer.step()

    return harness.best_of(3, step).seconds


def main() -> None:
    harness.options(__doc__, data=False)
    harness.silence_lightning()
    x = torch.randn(N_STEPS * BATCH_SIZE, N_FEATURES, generator=torch.Generator().manual_seed(0))
    augmentation_sets = {
        "rotation, cutout, noise": [cdl.Rotation(), cdl.Cutout(), cdl.Noise()],
        "noise": [cdl.Noise()],
    }
    table = harness.Table("sparsity", "views", "ours, ms", "loop, ms", "ratio")
    for sparsity in (5, 40):
        for name, augmentations in augmentation_sets.items():
            our_seconds = time_our_step(x, sparsity, augmentations)
            loop_seconds = time_loop_step(x, sparsity, augmentations)
            ratio = loop_seconds / our_seconds
            table.add(sparsity, name, 1e3 * our_seconds, 1e3 * loop_seconds, ratio)


if __name__ == "__main__":
    main()
