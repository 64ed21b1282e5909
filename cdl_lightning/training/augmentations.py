"""Augmentations of vectors: batched, and drawn independently for every row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.seeds import seeded, torch_stream
from cdl_lightning.base.tensors import as_tensor, unit_rows, working_dtype

Mask = Tensor | None
View = tuple[Tensor, Mask]


class Augmentation:
    """Maps rows, their mask and a random generator to new rows and a new mask."""

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        return x, mask


def _draw(sample: Any, x: Tensor, generator: Generator | None, *shape: int) -> Tensor:
    return sample(shape, generator=generator, dtype=x.dtype, device=x.device)


@dataclass
class Rotation(Augmentation):
    """Turns each row in a random plane, by an angle uniform within ``degrees`` either way."""

    degrees: float = 2.0

    def __post_init__(self) -> None:
        self.degrees = checks.within("degrees", self.degrees)

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        if x.shape[1] < 2:
            return x, mask
        u, v = _draw(torch.randn, x, generator, 2, *x.shape)
        u = unit_rows(u)
        v = unit_rows(v.addcmul_(u, torch.linalg.vecdot(u, v)[:, None], value=-1))
        angle = (2 * _draw(torch.rand, x, generator, len(x), 1) - 1) * math.radians(self.degrees)
        a, b = torch.linalg.vecdot(x, u)[:, None], torch.linalg.vecdot(x, v)[:, None]
        cos, sin = angle.cos() - 1, angle.sin()
        return x.addcmul(u, a * cos - b * sin).addcmul_(v, a * sin + b * cos), mask


@dataclass
class Cutout(Augmentation):
    """Hides a random ``share`` of each row's features, always leaving one.

    They are left out of the fit. With ``masked=False`` they are set to zero instead.
    """

    share: float = 0.2
    masked: bool = True

    def __post_init__(self) -> None:
        self.share = checks.within("share", self.share, below=1)

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        n_hidden = min(round(self.share * x.shape[1]), x.shape[1] - 1)
        if not n_hidden:
            return x, mask
        ranks = torch.rand(x.shape, generator=generator, device=x.device)
        hidden = ranks.topk(n_hidden, sorted=False).indices
        if self.masked:
            mask = torch.ones_like(x, dtype=torch.bool) if mask is None else mask
            return x, mask.scatter(1, hidden, False)
        return x.scatter(1, hidden, 0), mask


@dataclass
class Noise(Augmentation):
    """Adds Gaussian noise whose sigma is uniform up to ``level`` times the row's RMS."""

    level: float = 0.2

    def __post_init__(self) -> None:
        self.level = checks.within("level", self.level)

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        rms = torch.linalg.vector_norm(x, dim=1, keepdim=True) / math.sqrt(x.shape[1])
        sigma = self.level * rms * _draw(torch.rand, x, generator, len(x), 1)
        return x.addcmul(_draw(torch.randn, x, generator, *x.shape), sigma), mask


@dataclass
class Blur(Augmentation):
    """A 3-tap Gaussian along the features, its width uniform up to ``sigma``. Not for tables."""

    sigma: float = 0.5

    def __post_init__(self) -> None:
        self.sigma = checks.positive("sigma", self.sigma)

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        side = torch.exp(-0.5 / (self.sigma * _draw(torch.rand, x, generator, len(x), 1)) ** 2)

        def smooth(rows: Tensor) -> Tensor:
            padded = F.pad(rows, (1, 1))
            return rows + side * (padded[:, 2:] + padded[:, :-2])

        # Dividing by the smoothed mask leaves out hidden neighbours, and those past either end.
        seen = torch.ones_like(x[:1]) if mask is None else mask.to(x.dtype)
        return smooth(x * seen) / smooth(seen).clamp_min(1), mask


Augment = Sequence[Augmentation | Callable] | Augmentation | Callable


@dataclass
class Compose(Augmentation):
    """Applies each of ``steps`` in turn. A plain function gets samples of ``shape``, and a seed."""

    steps: Sequence[Augmentation | Callable]
    shape: tuple[int, ...] = (-1,)

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        for step in self.steps:
            if isinstance(step, Augmentation):
                x, mask = step(x, mask, generator)
                continue
            seed = torch.randint(2**62, (), generator=generator, device=x.device)
            with seeded(int(seed), x.device):
                view = as_tensor(step(x.clone().reshape(len(x), *self.shape)))
            if view.shape[:1] != x.shape[:1] or view.numel() != x.numel():
                raise ValueError(
                    f"an augmentation must keep the batch's size, but for {len(x)} samples of "
                    f"{x.shape[1]} values it gave the shape {tuple(view.shape)}"
                )
            x = view.reshape(x.shape).to(x)
        return x, mask


def draw_view(
    augment: Augment | None, shape: tuple[int, ...], rows: View, seed: int, *position: int
) -> View:
    """One view of each row, the same for the same ``seed`` and ``position``."""
    steps = (Rotation(), Cutout(), Noise()) if augment is None else augment
    steps = steps.steps if isinstance(steps, Compose) else steps
    (x, mask), device = rows, rows[0].device
    generator = torch_stream(seed, "views", *position, device=device)
    with torch.autocast(device.type, enabled=False):
        compose = Compose(steps if isinstance(steps, Sequence) else [steps], shape)
        return compose(x.to(working_dtype(x.dtype)), mask, generator)
