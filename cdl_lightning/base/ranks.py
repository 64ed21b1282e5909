"""The processes of a run."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's ``index`` among ``size``. The default is a process on its own."""

    index: int = 0
    size: int = 1
    device: torch.device | str = "cpu"

    def share(self, n_items: int) -> slice:
        """This rank's part of a sequence; the parts do not overlap, and nothing is padded."""
        return slice(n_items * self.index // self.size, n_items * (self.index + 1) // self.size)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.to(self.device, copy=True).contiguous()
        torch.distributed.all_reduce(total)
        return total.to(tensor.device)

    def count(self, number: int) -> int:
        """The sum of the ranks' whole numbers."""
        return number if self.size == 1 else int(self.sum(torch.tensor(int(number))))

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's ``tensor``, along a new first axis. All must have one shape."""
        slots = tensor.new_zeros(self.size, *tensor.shape)
        slots[self.index] = tensor
        return self.sum(slots)

    def first(self, tensor: Tensor) -> Tensor:
        """Rank 0's ``tensor``, on every rank."""
        return self.sum(tensor if self.index == 0 else torch.zeros_like(tensor))

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, in order. Gradients flow back to the rank that made them."""
        if self.size == 1:
            return rows
        from torch.distributed.nn import all_gather

        return torch.cat(all_gather(rows.contiguous()))

    def collect(self, value: T) -> list[T]:
        """Every rank's ``value``, in order."""
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value)
        return values


ALONE = Ranks()
