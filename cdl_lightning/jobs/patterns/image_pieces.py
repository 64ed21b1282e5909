"""Images without their wild pixels, laid one below another and cut into pieces.

A piece is a band of rows, one tile of the baseline high.
"""

import math

import numpy as np
from numpy import ndarray

from cdl_lightning.dictionary.convolution import Shape
from cdl_lightning.jobs.patterns.baseline import tile_shape_of

# For learning, images are cut into strips of at most so many atom widths, so that a piece is small.
_ATOMS_PER_STRIP = 30

# A value is wild if it is so many times as far from its channel's median as this quantile of all
# values, and as all but so many of the values around it.
_WILD_RATIO = 10
_USUAL_QUANTILE = 0.9
_MAX_WILD_NEIGHBOURS = 3
# Each pixel of a thin line has at least so many like neighbours.
_NEIGHBOURS_IN_A_LINE = 2
_NEIGHBOURHOOD_RADIUS = 2


def join(images: list[ndarray], atom_shape: Shape) -> ndarray:
    """Images of (height, width, channels) as (channels, pieces, height of a piece, width).

    No piece holds two of them. Each has an atom's size of NaN above it and to its left, and at
    least as much on its other sides, for the events that its edges cut off.
    """
    top, left = atom_shape
    tile_height, tile_width = tile_shape_of(atom_shape)
    widest = max(image.shape[1] for image in images)
    width = tile_width * math.ceil((widest + 2 * left) / tile_width)
    padded = []
    for image in images:
        height = tile_height * math.ceil((len(image) + 2 * top) / tile_height)
        bottom = height - top - len(image)
        padding = ((0, 0), (top, bottom), (left, width - left - image.shape[1]))
        padded.append(np.pad(np.moveaxis(image, 2, 0), padding, constant_values=np.nan))
    joined = np.ascontiguousarray(np.concatenate(padded, 1))
    return joined.reshape(len(joined), -1, tile_height, width)


def strips(images: list[ndarray], atom_shape: Shape) -> list[ndarray]:
    """The images, with each wide one cut into upright strips of equal width."""
    widest = _ATOMS_PER_STRIP * atom_shape[1]
    return [
        strip
        for image in images
        for strip in np.array_split(image, math.ceil(image.shape[1] / widest), axis=1)
    ]


def without_wild_pixels(image: ndarray) -> ndarray:
    """A copy with NaN for each value that dwarfs its neighbours, and most of its channel."""
    cleaned = image.copy()
    for channel in np.moveaxis(cleaned, 2, 0):
        if not np.isnan(channel).all():
            channel[_wild_positions(channel)] = np.nan
    return cleaned


def count_lost(image: ndarray, cleaned: ndarray) -> int:
    """The number of pixels at which ``cleaned`` lacks a value that ``image`` has."""
    return int((np.isnan(cleaned) & ~np.isnan(image)).any(2).sum())


def _wild_positions(channel: ndarray) -> tuple[ndarray, ndarray]:
    deviations = abs(channel - np.nanmedian(channel))
    is_far = deviations > _WILD_RATIO * np.nanquantile(deviations, _USUAL_QUANTILE)
    rows, columns = np.nonzero(is_far)

    side = 2 * _NEIGHBOURHOOD_RADIUS + 1
    padded = np.pad(deviations, _NEIGHBOURHOOD_RADIUS)
    around = np.lib.stride_tricks.sliding_window_view(padded, (side, side))[rows, columns]
    is_comparable = _WILD_RATIO * around >= deviations[rows, columns, None, None]
    n_comparable_neighbours = is_comparable.sum((1, 2)) - 1
    is_wild = n_comparable_neighbours <= _MAX_WILD_NEIGHBOURS
    is_in_shape = n_comparable_neighbours >= _NEIGHBOURS_IN_A_LINE
    # Scattered faults seldom meet. So if most far values have like neighbours, those are shapes.
    if is_in_shape.sum() > len(is_in_shape) / 2:
        is_wild = ~is_in_shape
    return rows[is_wild], columns[is_wild]
