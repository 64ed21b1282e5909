"""What every compiled pursuit has: rules for stopping, slots for its codes, and a last solve."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import loop


class Stopping(NamedTuple):
    """When a row's pursuit ends before it has filled its slots."""

    signed: bool
    """If False, the pursuit ends when no atom has a positive product with the residual."""
    squared_tolerance: float
    """The squared norm of a residual that is small enough."""
    noise: float
    """The relative size of rounding errors."""


class Slots(NamedTuple):
    """Sparse codes as two arrays of (rows, sparsity). An unused slot has the value 0."""

    indices: ndarray
    values: ndarray

    @classmethod
    def zeros(cls, x: ndarray, sparsity: int) -> "Slots":
        """Empty codes for the rows of ``x``."""
        shape = (len(x), sparsity)
        return cls(np.zeros(shape, np.int64), np.zeros(shape, x.dtype))

    @property
    def sparsity(self) -> int:
        return self.values.shape[1]

    def between(self, start: int, stop: int) -> "Slots":
        """A view of the codes of the rows from ``start`` to ``stop``."""
        return Slots(self.indices[start:stop], self.values[start:stop])


@loop
def back_substitute(factor: ndarray, first: int, size: int, values: ndarray, i: int) -> None:
    """Turn ``values[i]`` from coordinates c in the orthonormalised support into the atoms' values.

    This solves ``L' z = c`` in place. L is the Cholesky factor of the support's Gram matrix. It
    lies in ``factor[first : first + size]``, with its diagonal inverted.
    """
    for k in range(size - 1, -1, -1):
        value = values[i, k] * factor[first + k, k]
        values[i, k] = value
        for j in range(k):
            values[i, j] -= value * factor[first + k, j]
