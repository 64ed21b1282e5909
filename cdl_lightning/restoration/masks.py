"""Which values say something about the content: the known ones, less the flat and the wild.

Values are (height, width, channels), and a signal has height 1.
"""

import numpy as np
from numpy import ndarray
from scipy import ndimage

from cdl_lightning.base.tensors import chunk_rows

# One more than a JPEG block, which can be flat in a noisy picture.
_FLAT_SIDE = 9


def known(marks: ndarray) -> ndarray:
    """True where a mask is nearer to its white than to black, so that JPEG's ripples do no harm.

    >>> known(np.array([0, 7, 249, 255]))
    array([False, False,  True,  True])
    """
    return marks if marks.dtype == bool else marks > marks.max() / 2


def flat(values: ndarray) -> ndarray:
    """Where a channel is constant over a whole window: bars, padding, burnt highlights, silence."""
    height, width = values.shape[:2]
    down = min(height, _FLAT_SIDE)
    size = (down, _FLAT_SIDE**2 // down | 1, 1)
    result, step = np.empty(values.shape, bool), chunk_rows(values[:, 0].size, least=256)
    for start in range(0, width, step):
        first = max(0, start - size[1])
        band = values[:, first : start + step + size[1]].astype(np.float64)
        centres = ndimage.maximum_filter(band, size) == ndimage.minimum_filter(band, size)
        windows = ndimage.maximum_filter(centres, size, mode="constant")
        result[:, start : start + step] = windows[:, start - first :][:, :step]
    return result


def wild(values: ndarray, seen: ndarray | None) -> ndarray:
    """Lone values far outside their channel's range, and any that would swamp all the others."""
    result = np.zeros(values.shape, bool)
    n_places = values[..., 0].size
    drawn = np.random.default_rng(0).choice(n_places, min(n_places, 2**18), replace=False)
    places = np.unravel_index(drawn, values.shape[:2])
    for channel, plane in enumerate(np.moveaxis(values, 2, 0)):
        usable = True if seen is None else seen[..., channel]
        sample = np.sort(plane[places][np.broadcast_to(usable, plane.shape)[places]])
        n_outside = max(8, len(sample) // 200)
        if len(sample) < 8 * n_outside or sample[n_outside] == sample[-1 - n_outside]:
            continue
        low, high = np.float64(sample[n_outside]), np.float64(sample[-1 - n_outside])
        far, swamping = (
            ((plane < low - widths * (high - low)) | (plane > high + widths * (high - low)))
            & usable
            for widths in (1, 1e4)
        )
        if far.any():
            around = np.ones((5, 5) if len(plane) > 1 else (1, 25))
            company = ndimage.convolve(far.view(np.uint8), around, mode="constant")
            result[..., channel] = swamping | (far & (company <= 4))
    return result
