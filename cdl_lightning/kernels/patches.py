"""Loops over an image's patches. A patch is named by the flat position of its top left pixel."""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import kernel


@kernel
def accumulate(
    patches: ndarray,
    weights: ndarray,
    corners: ndarray,
    offsets: ndarray,
    total: ndarray,
    count: ndarray,
) -> None:
    """Add each weighted patch to ``total``, and its weight to ``count``."""
    for i in range(len(corners)):
        for k in range(len(offsets)):
            pixel = np.uintp(corners[i] + offsets[k])
            total[pixel] += weights[i] * patches[i, k]
            count[pixel] += weights[i]


@kernel
def distances(
    plane: ndarray,
    width: int,
    references: ndarray,
    windows: ndarray,
    offsets: ndarray,
    out: ndarray,
) -> None:
    """``out[i, r, c]``: the squared distance from reference i to the patch r, c into its window.

    The innermost loop runs along the window's row, where pixels are adjacent, and so vectorises.
    """
    for i in range(len(references)):
        for r in range(out.shape[1]):
            line = out[i, r]
            for c in range(len(line)):
                line[c] = 0
            for k in range(len(offsets)):
                value = plane[references[i] + offsets[k]]
                first = windows[i] + r * width + offsets[k]
                for c in range(len(line)):
                    difference = plane[np.uintp(first + c)] - value
                    line[c] += difference * difference
