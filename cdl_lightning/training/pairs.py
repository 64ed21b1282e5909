"""Two views of each row of a batch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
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
) -> Pairs:
    """On ``like``'s device, and a pure function of the seed and the ``position`` in the run."""
    like = like.new_empty(0, dtype=working_dtype(like.dtype))
    sides = rows, partners(rows, numpy_stream(options.seed, "partners", *position))
    # One side at a time: a user's function may change a whole batch in one way.
    views = [
        draw_view(options.augment, shape, side.load(like), options.seed, *position, number)
        for number, side in enumerate(sides)
    ]
    return Pairs(*stack(views), torch.from_numpy(rows.index).to(like.device, torch.long))
