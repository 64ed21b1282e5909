"""Restoring a picture one tile at a time, so that the memory needed does not grow with it."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.progress import bar
from cdl_lightning.restoration.picture import Masked, Picture

# A tile's rows and columns.
Tile = tuple[slice, slice]
# Takes a tile's planes, (planes, height, width), and returns the restored planes.
RestorePlanes = Callable[[Masked], Tensor]

_TILE_SIDE = 512


def map_tiles(
    picture: Picture,
    restore: RestorePlanes,
    *,
    margin: int,
    title: str,
    progress: bool | None,
    alignment: int = 1,
    unchanged: ndarray | None = None,
    clip: bool = False,
) -> ndarray | Tensor:
    """A copy of the input, in its own units, shape and type, in which every tile is restored.

    Args:
        picture: The input.
        restore: Gives the restored planes of a tile with its margin.
        margin: How many pixels of context ``restore`` gets around a tile.
        title: The label of the progress bar.
        progress: Whether to show the bar; by default only if there are several tiles.
        alignment: Tiles start at multiples of this.
        unchanged: True where the input's values must stay, in the shape of ``picture.values``.
        clip: Whether to hold the new values to the range of the observed ones.
    """
    result = np.array(picture.array, order="C")
    result_channels = picture.as_channels(result)
    tiles = _tiles(picture, alignment)
    if progress is None:
        progress = len(tiles) > 1

    for tile in bar(tiles, title, progress):
        values = _restore_tile(picture, restore, tile, margin)
        if clip:
            values = values.clip(picture.low, picture.high)
        if result.dtype.kind != "f":
            limits = np.iinfo(result.dtype)
            values = values.round().clip(limits.min, limits.max)
        may_change = True if unchanged is None else ~unchanged[tile]
        np.copyto(result_channels[tile], values, casting="unsafe", where=may_change)

    if picture.device is None:
        return result
    return torch.from_numpy(result).to(picture.device)


def _tiles(picture: Picture, alignment: int) -> list[Tile]:
    """Tiles that cover the picture. One of a signal has half as many values as one of an image."""
    side = _TILE_SIDE**2 // 2 if picture.is_signal else _TILE_SIDE
    height, width = picture.values.shape[:2]
    row_spans = _even_spans(height, side, alignment)
    column_spans = _even_spans(width, side, alignment)
    return list(itertools.product(row_spans, column_spans))


def _even_spans(length: int, span_length: int, alignment: int) -> list[slice]:
    """Nearly equal parts of about ``span_length``, which start at multiples of ``alignment``."""
    n_spans = max(1, round(length / span_length))
    even_starts = [length * i // n_spans for i in range(n_spans)]
    starts = [start - start % alignment for start in even_starts]
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, length])]


def _restore_tile(picture: Picture, restore: RestorePlanes, tile: Tile, margin: int) -> ndarray:
    """The tile's new values in the input's units, as (height, width, channels) in float64."""
    rows, columns = tile
    top = max(0, rows.start - margin)
    left_edge = max(0, columns.start - margin)
    region = (slice(top, rows.stop + margin), slice(left_edge, columns.stop + margin))
    channels = picture.crop_channels(region)
    planes = picture.mix(channels)

    # There may be fewer planes than channels. Adding only the change keeps what they leave out.
    change = restore(planes).double() - planes.values
    restored = channels.values.add_(torch.tensordot(picture.unmixing, change, 1))

    inner_rows = slice(rows.start - top, rows.stop - top)
    inner_columns = slice(columns.start - left_edge, columns.stop - left_edge)
    scaled = restored[:, inner_rows, inner_columns].movedim(0, -1).numpy()
    return scaled * picture.span + picture.low
