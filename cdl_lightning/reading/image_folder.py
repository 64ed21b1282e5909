"""A folder of images, with a subfolder for each class."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from cdl_lightning.data.block import Block
from cdl_lightning.data.schema import Schema
from cdl_lightning.reading.layout import Layout, check_size, natural_order
from cdl_lightning.reading.pictures import read_picture

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".gif", ".webp"}
# Larger images are scaled down to this side, unless the user gives a shape.
LONGEST_SIDE = 64
_BLOCK_IMAGES = 256
# The weights of Pillow's conversion to grey (ITU-R 601).
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


def stream_images(path: Path, layout: Layout, whole: bool = False) -> Iterator[Block]:
    root, found = (path, path.rglob("*")) if path.is_dir() else (path.parent, iter([path]))
    names = (file.relative_to(root) for file in found if file.suffix.lower() in SUFFIXES)
    files = sorted((n for n in names if not any(p[0] == "." for p in n.parts)), key=natural_order)
    if not files:
        raise ValueError(f"{path} holds no images and no .npy files; give a data file in it")
    if layout.n_features is not None and layout.image_shape is None:
        raise ValueError(f"{path} holds images, but the model was not trained on images")
    shape = layout.image_shape or _common_shape(
        [root / file for file in files[:: len(files) // 200 + 1]]
    )
    check_size(path, len(files) * whole, math.prod(shape))
    for start in range(0, len(files), _BLOCK_IMAGES):
        block = files[start : start + _BLOCK_IMAGES]
        rows = np.stack([_pixels(root / file, shape) for file in block])
        labels = [file.parts[0] if len(file.parts) > 1 else "" for file in block]
        schema = Schema(shape, id_column="file", image_shape=shape)
        yield Block(rows, schema, labels, [file.as_posix() for file in block])


def read_images(path: Path, layout: Layout) -> Block:
    blocks = list(stream_images(path, layout, whole=True))
    labels = [label for block in blocks for label in block.labels]
    rows = np.concatenate([block.rows for block in blocks])
    ids = [name for block in blocks for name in block.ids or ()]
    return Block(rows, blocks[0].schema, labels if any(labels) else None, ids)


def _common_shape(files: list[Path]) -> tuple[int, ...]:
    shapes = [np.atleast_3d(read_picture(file).values).shape for file in files]
    size = Counter(shape[:2] for shape in shapes).most_common(1)[0][0]
    colour = any(shape[2] > 2 for shape in shapes)
    shrink = min(1, LONGEST_SIDE / max(size))
    return (*(max(1, round(side * shrink)) for side in size), *[3] * colour)


def _pixels(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    """One row, from 0 to 255 at 8 and 16 bits. It is laid on white: a drawing may be all alpha."""
    values = read_picture(file).values
    opaque = _opaque_bytes if values.dtype == np.uint8 else _opaque_floats
    parts = [part.resize((shape[1], shape[0])) for part in opaque(values, shape[2:] == (3,))]
    pixels = np.dstack([np.asarray(part, np.float32) for part in parts])
    return np.broadcast_to(pixels, (*shape[:2], math.prod(shape[2:]))).ravel()


def _opaque_bytes(values: np.ndarray, colour: bool) -> list[Image.Image]:
    image = Image.fromarray(values)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return [image.convert("RGB" if colour else "L")]


def _opaque_floats(values: np.ndarray, colour: bool) -> list[Image.Image]:
    """A picture for each channel, as Pillow has floats only in grey."""
    pixels = np.atleast_3d(values).astype(np.float32)
    if values.dtype.kind != "f" and values.itemsize > 1:
        pixels /= 257
    if pixels.shape[2] in (2, 4):
        pixels = 255 - (255 - pixels[..., :-1]) * pixels[..., -1:] / 255
    if pixels.shape[2] == 3 and not colour:
        pixels = pixels @ _LUMA
    return [Image.fromarray(channel) for channel in np.moveaxis(pixels, 2, 0)]
