"""Histograms of the directions of an image's edges."""

import math

from numpy import ndarray

from cdl_lightning.kernels.jit import inlined, kernel


@kernel
def edge_histograms(
    images: ndarray, row_windows: ndarray, column_windows: ndarray, line: ndarray, out: ndarray
) -> None:
    """Sum each direction's strength in each cell of a grid.

    A pixel's strength is the magnitude of its gradient. It is shared between the two directions
    nearest to the gradient's angle, each by its nearness.

    Args:
        images: (images, height, width), with no NaN.
        row_windows: (height, cells down): each row's weight in each cell.
        column_windows: (width, cells across): the same for each column.
        line: Room for the sums over one row, (directions, cells across).
        out: (images, directions, cells down, cells across), which must be zero.
    """
    n_directions, n_across = line.shape
    for i in range(len(images)):
        for y in range(len(row_windows)):
            line[:] = 0
            for x in range(len(column_windows)):
                dx, dy = _sobel(images[i], y, x)
                strength = math.sqrt(dx**2 + dy**2)
                if not 0 < strength < math.inf:
                    continue
                # Angles are counted in steps from one direction to the next.
                angle = math.atan2(dy, dx) * (n_directions / (2 * math.pi))
                below = math.floor(angle)
                upper_part = strength * (angle - below)
                lower = below + n_directions if below < 0 else below
                upper = 0 if lower == n_directions - 1 else lower + 1
                for cell in range(n_across):
                    line[lower, cell] += (strength - upper_part) * column_windows[x, cell]
                    line[upper, cell] += upper_part * column_windows[x, cell]

            for direction in range(n_directions):
                for down in range(row_windows.shape[1]):
                    weight = row_windows[y, down]
                    for cell in range(n_across):
                        out[i, direction, down, cell] += weight * line[direction, cell]


@inlined
def _sobel(image: ndarray, y: int, x: int) -> tuple[float, float]:
    """Sobel's differences, left less right and above less below. The border's pixels repeat."""
    above = image[max(y - 1, 0)]
    level = image[y]
    below = image[min(y + 1, len(image) - 1)]
    left = max(x - 1, 0)
    right = min(x + 1, len(level) - 1)
    across = level[left] - level[right]
    down = above[x] - below[x]
    dx = (above[left] - above[right]) + 2 * across + (below[left] - below[right])
    dy = (above[left] - below[left]) + 2 * down + (above[right] - below[right])
    return dx, dy
