"""Loops over the patches of a flattened image.

A patch is named by its *corner*, the flat position of its top left pixel. ``offsets`` has the
positions of a patch's pixels relative to its corner.
"""

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import kernel


@kernel
def gather(image: ndarray, corners: ndarray, offsets: ndarray, out: ndarray) -> None:
    """Copy the patch at each corner into a row of ``out``."""
    for i in range(len(corners)):
        for k in range(len(offsets)):
            out[i, k] = image[np.uintp(corners[i] + offsets[k])]


@kernel
def accumulate(
    patches: ndarray,
    weights: ndarray,
    corners: ndarray,
    offsets: ndarray,
    weighted_sums: ndarray,
    weight_sums: ndarray,
) -> None:
    """Add each patch times its weight to one flat image, and the weight itself to another."""
    for i in range(len(corners)):
        for k in range(len(offsets)):
            pixel = np.uintp(corners[i] + offsets[k])
            weighted_sums[pixel] += weights[i] * patches[i, k]
            weight_sums[pixel] += weights[i]


@kernel
def distances(
    image: ndarray,
    image_width: int,
    reference_corners: ndarray,
    window_corners: ndarray,
    offsets: ndarray,
    out: ndarray,
) -> None:
    """The squared distances from each reference patch to all patches of its search window.

    ``out[i, row, column]`` is for the patch that lies so far below, and to the right of,
    ``window_corners[i]``. The innermost loop runs over adjacent pixels, and so vectorises.
    """
    for i in range(len(reference_corners)):
        for row in range(out.shape[1]):
            row_distances = out[i, row]
            for column in range(len(row_distances)):
                row_distances[column] = 0

            for k in range(len(offsets)):
                reference_value = image[reference_corners[i] + offsets[k]]
                first_pixel = window_corners[i] + row * image_width + offsets[k]
                for column in range(len(row_distances)):
                    difference = image[np.uintp(first_pixel + column)] - reference_value
                    row_distances[column] += difference * difference
