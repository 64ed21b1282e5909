"""Restoring a picture one tile at a time, so that the memory needed does not grow with it."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.progress import bar
from cdl_lightning.restoration.picture import Masked, Picture, cube_side

# A tile's span along each side.
Tile = tuple[slice, ...]
# Takes a tile's planes, (planes, *sides), and returns the restored planes.
RestorePlanes = Callable[[Masked], Tensor]

_TILE_SIDE = 512
# A volume's tiles hold more values than an image's, or most of the work would go to their margins.
_VOLUME_TILE_VALUES = 96**3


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
    """Tiles that cover the picture."""
    tile_side = _tile_side(picture)
    spans = [_even_spans(length, tile_side, alignment) for length in picture.sides]
    return list(itertools.product(*spans))


def _tile_side(picture: Picture) -> int:
    """A tile's usual side. One of a signal has half as many values as one of an image."""
    if picture.is_volume:
        return cube_side(_VOLUME_TILE_VALUES, picture.sides)
    return _TILE_SIDE**2 // 2 if picture.is_signal else _TILE_SIDE


def _even_spans(length: int, span_length: int, alignment: int) -> list[slice]:
    """Nearly equal parts of about ``span_length``, which start at multiples of ``alignment``."""
    n_spans = max(1, round(length / span_length))
    even_starts = [length * i // n_spans for i in range(n_spans)]
    starts = [start - start % alignment for start in even_starts]
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, length])]


def _restore_tile(picture: Picture, restore: RestorePlanes, tile: Tile, margin: int) -> ndarray:
    """The tile's new values in the input's units, as (*sides, channels) in float64."""
    region = tuple(slice(max(0, span.start - margin), span.stop + margin) for span in tile)
    channels = picture.crop_channels(region)
    planes = picture.mix(channels)

    # There may be fewer planes than channels. Adding only the change keeps what they leave out.
    change = restore(planes).double() - planes.values
    restored = channels.values.add_(torch.tensordot(picture.unmixing, change, 1))

    inner = tuple(
        slice(span.start - outer.start, span.stop - outer.start)
        for span, outer in zip(tile, region, strict=True)
    )
    scaled = restored.movedim(0, -1)[inner].numpy()
    return scaled * picture.span + picture.low
