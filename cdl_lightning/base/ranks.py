"""The processes (ranks) of a distributed run, and the exchanges between them."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of a run. The default is a process on its own.

    Every method but ``share`` is a collective operation: all ranks must call it, in one order.

    Attributes:
        index: This process's rank.
        size: The number of processes.
        device: The device through which tensors are exchanged.
    """

    index: int = 0
    size: int = 1
    device: torch.device | str = "cpu"

    def share(self, n_items: int) -> slice:
        """This rank's part of a sequence. The parts do not overlap, and nothing is padded."""
        start = n_items * self.index // self.size
        stop = n_items * (self.index + 1) // self.size
        return slice(start, stop)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's ``tensor``, on that tensor's device."""
        if self.size == 1:
            return tensor
        total = tensor.to(self.device, copy=True).contiguous()
        torch.distributed.all_reduce(total)
        return total.to(tensor.device)

    def count(self, number: int) -> int:
        """The sum of every rank's whole ``number``."""
        if self.size == 1:
            return number
        return int(self.sum(torch.tensor(int(number))))

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's ``tensor``, along a new first axis. All must have one shape."""
        stacked = tensor.new_zeros(self.size, *tensor.shape)
        stacked[self.index] = tensor
        return self.sum(stacked)

    def first(self, tensor: Tensor) -> Tensor:
        """Rank 0's ``tensor``, on every rank."""
        contribution = tensor if self.index == 0 else torch.zeros_like(tensor)
        return self.sum(contribution)

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, in order of rank. Gradients flow back to the rank that made them."""
        if self.size == 1:
            return rows
        return _Gather.apply(rows, self)

    def collect(self, value: T) -> list[T]:
        """Every rank's ``value``, in order of rank. It may be anything that can be pickled."""
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value)
        return values


class _Gather(torch.autograd.Function):
    """Every rank uses every row, so a row's gradient is the sum of what all ranks find for it."""

    @staticmethod
    def forward(ctx: FunctionCtx, rows: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks  # type: ignore[attr-defined]
        rows = rows.contiguous()
        rows_by_rank = [torch.empty_like(rows) for _ in range(ranks.size)]
        torch.distributed.all_gather(rows_by_rank, rows)
        return torch.cat(rows_by_rank)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        ranks: Ranks = ctx.ranks  # type: ignore[attr-defined]
        return ranks.sum(gradient)[ranks.share(len(gradient))], None


ALONE = Ranks()
