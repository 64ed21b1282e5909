"""A folder of images, with a subfolder for each class."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cdl_lightning.data.readers.layout import Block, Layout, check_size, natural_order
from cdl_lightning.data.schema import Schema

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".gif", ".webp"}
# Larger images are scaled down to this side, unless the user gives a shape.
LONGEST_SIDE = 64
_BLOCK_IMAGES = 256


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


@contextmanager
def opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"{file} cannot be read as an image ({error}); replace or remove it"
        ) from error


def _common_shape(files: list[Path]) -> tuple[int, ...]:
    sizes, colour = Counter[tuple[int, int]](), False
    for file in files:
        with opened(file) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            sizes[image.size if turned else image.size[::-1]] += 1
            colour |= Image.getmodebase(image.mode) != "L"
    size = sizes.most_common(1)[0][0]
    shrink = min(1, LONGEST_SIDE / max(size))
    return (*(max(1, round(side * shrink)) for side in size), *[3] * colour)


def _pixels(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    """One row, from 0 to 255 whatever the bit depth."""
    with opened(file) as original:
        image = ImageOps.exif_transpose(original)
        if image.mode.startswith("I"):
            image = Image.fromarray(np.asarray(image, np.float32) / 257)
        elif image.mode != "F":
            if image.has_transparency_data:  # A drawing may be all alpha: lay it on white.
                image = Image.alpha_composite(
                    Image.new("RGBA", image.size, "white"), image.convert("RGBA")
                )
            image = image.convert("RGB" if shape[2:] == (3,) else "L")
        pixels = np.atleast_3d(np.asarray(image.resize((shape[1], shape[0])), np.float32))
    return np.broadcast_to(pixels, (*shape[:2], math.prod(shape[2:]))).ravel()
