"""Rows that become a flat, dense array only a block at a time."""

import math
from typing import Any

from numpy import ndarray


class StackRows:
    """A mapped stack whose order on disk would make flattening it a copy of the whole."""

    def __init__(self, stack: Any) -> None:
        self.stack, self.dtype = stack, stack.dtype
        self.shape = (stack.shape[0], math.prod(stack.shape[1:]))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: ndarray | slice) -> ndarray:
        return self.stack[index].reshape(-1, self.shape[1])


class SparseRows(StackRows):
    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix.tocsr())

    def __getitem__(self, index: ndarray | slice) -> ndarray:
        return self.stack[index].toarray()
