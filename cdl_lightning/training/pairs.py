"""Two views of each row of a batch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import working_dtype
from cdl_lightning.data.rows import Rows, stack
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.partners import Partners
from cdl_lightning.training.views import draw_view


class Pairs(NamedTuple):
    views: Tensor
    """2K rows: K samples, then their positives."""
    mask: Tensor | None
    ids: Tensor
    """Tell the K samples from all others."""


def draw_pairs(
    rows: Rows,
    partners: Partners,
    options: DataOptions,
    shape: tuple[int, ...],
    like: Tensor,
    *position: int,
    pair_noise: float = 0.0,
) -> Pairs:
    """On ``like``'s device, and a pure function of the seed and the ``position`` in the run."""
    like = like.new_empty(0, dtype=working_dtype(like.dtype))
    sides = rows, partners(rows, numpy_stream(options.seed, "partners", *position))
    # One side at a time: a user's function may change a whole batch in one way.
    views = [
        draw_view(options.augment, shape, side.load(like), options.seed, *position, number)
        for number, side in enumerate(sides)
    ]
    x, mask = stack(views)
    if pair_noise:
        generator = torch_stream(options.seed, "pair noise", *position, device=x.device)
        sizes = torch.rand(2, len(rows), 1, generator=generator, device=x.device).to(x)
        apart = (x[: len(rows)] - x[len(rows) :]) * (
            1 if mask is None else mask.view(2, len(rows), -1).all(0)
        )
        noise = torch.stack([apart.roll(1, 0), apart.roll(2, 0)]).mul_(pair_noise * sizes)
        x = x + noise.flatten(0, 1)
    return Pairs(x, mask, torch.from_numpy(rows.index).to(like.device, torch.long))
