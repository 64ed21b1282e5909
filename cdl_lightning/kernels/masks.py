"""What the CPU's pursuits need to know of the rows' masks."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from cdl_lightning.kernels import products
from cdl_lightning.kernels.jit import kernel


class Masks(NamedTuple):
    """For a block of rows. Without a mask, neither array has any rows."""

    visible: ndarray
    """1 where an entry is observed, and 0 elsewhere."""
    weights: ndarray
    """One over each atom's norm on the row's visible entries; 0 if it is all but hidden."""


NO_MASKS = {
    np.dtype(kind): Masks(np.empty((0, 0), kind), np.empty((0, 0), kind))
    for kind in (np.float32, np.float64)
}


class MaskReader:
    """Gives the ``Masks`` of any block of rows. With a mask, the atoms must have unit length."""

    def __init__(self, mask: Tensor | None, atoms: ndarray) -> None:
        self.mask = mask
        self.atoms = atoms
        if mask is not None:
            self.squares = products.pack(np.square(atoms))

    def block(self, start: int, stop: int, dtype: np.dtype) -> Masks:
        """``dtype`` is that of the scores. With a mask it must be that of the atoms too."""
        if self.mask is None:
            return NO_MASKS[dtype]
        visible = self.mask.numpy()[start:stop].astype(dtype)
        weights = products.scratch(len(visible), len(self.atoms), dtype)
        eps = float(np.finfo(dtype).eps)
        _inverse_norms(visible, np.arange(len(visible)), self.squares, eps, weights)
        return Masks(visible, weights)


@kernel
def _inverse_norms(
    visible: ndarray, rows: ndarray, squares: ndarray, eps: float, out: ndarray
) -> None:
    products.correlate(visible, rows, squares, np.intp(0), out)
    one = out.dtype.type(1)
    zero = out.dtype.type(0)
    for i in range(len(rows)):
        for j in range(out.shape[1]):
            out[i, j] = one / np.sqrt(out[i, j]) if out[i, j] > eps else zero
