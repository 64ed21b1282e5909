"""What the CPU's pursuits need to know of the rows' masks."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from cdl_lightning.kernels import products
from cdl_lightning.kernels.jit import kernel


class Masks(NamedTuple):
    """The masks of a block of rows. Without a mask, neither array has any rows."""

    visible: ndarray
    """(rows, features): 1 where an entry is observed, and 0 elsewhere."""
    weights: ndarray
    """(rows, atoms): one over the atom's norm on the visible entries, or 0 if that is nearly 0."""


NO_MASKS = {
    np.dtype(dtype): Masks(np.empty((0, 0), dtype), np.empty((0, 0), dtype))
    for dtype in (np.float32, np.float64)
}


class MaskReader:
    """Gives the ``Masks`` of any block of rows. With a mask, the atoms must have unit length."""

    def __init__(self, mask: Tensor | None, atoms: ndarray) -> None:
        self.mask = mask
        self.n_atoms = len(atoms)
        if mask is not None:
            self.packed_squares = products.pack(np.square(atoms))

    def block(self, start: int, stop: int, dtype: np.dtype) -> Masks:
        """The masks of the rows from ``start`` to ``stop``.

        ``dtype`` is that of the products. With a mask, it must be that of the atoms too.
        """
        if self.mask is None:
            return NO_MASKS[dtype]
        visible = self.mask.numpy()[start:stop].astype(dtype)
        weights = products.scratch(len(visible), self.n_atoms, dtype)
        eps = float(np.finfo(dtype).eps)
        _inverse_visible_norms(visible, np.arange(len(visible)), self.packed_squares, eps, weights)
        return Masks(visible, weights)


@kernel
def _inverse_visible_norms(
    visible: ndarray, rows: ndarray, packed_squares: ndarray, eps: float, out: ndarray
) -> None:
    """``out = 1 / sqrt(visible @ (atoms ** 2).T)``, and 0 where that product is at most ``eps``."""
    products.correlate(visible, rows, packed_squares, np.intp(0), out)
    as_float = out.dtype.type
    for i in range(len(rows)):
        for j in range(out.shape[1]):
            squared_norm = out[i, j]
            out[i, j] = as_float(1) / np.sqrt(squared_norm) if squared_norm > eps else as_float(0)
