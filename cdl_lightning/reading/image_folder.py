"""A folder of images as rows of pixels, with a subfolder for each class."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy import ndarray
from PIL import Image

from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.reading import folders
from cdl_lightning.reading.layout import Layout, check_size, check_width
from cdl_lightning.reading.pictures import read_picture

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".gif", ".webp"}
# Larger images are scaled down to this side, unless the user gives a shape.
_LONGEST_SIDE = 64
# The commonest size is judged by at most this many images, spread evenly over the folder.
_IMAGES_TO_JUDGE = 200
_BLOCK_IMAGES = 256
# The weights of Pillow's conversion to grey (ITU-R 601).
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)


class ImageFolder:
    """Images that are resized to one shape. A row's id is its file, and its label its subfolder.

    Args:
        path: A folder with images at any depth, or one image.
        layout: It may give the shape. By default that is the images' commonest.
    """

    def __init__(self, path: Path, layout: Layout) -> None:
        self._path = path
        self._layout = layout
        if path.is_dir():
            self._root = path
            listing = folders.list_folder(path)
        else:
            self._root = path.parent
            listing = folders.Listing(files=[Path(path.name)], folders=[])
        self._files = listing.with_suffix(IMAGE_SUFFIXES)
        self._notes = listing.notes_on_rest(self._files, "they are no images")
        if not self._files:
            raise ValueError(f"{path} holds no images and no .npy files; give a data file in it")
        if layout.n_features is not None and layout.image_shape is None:
            raise ValueError(f"{path} holds images, but the model was not trained on images")

        shape = layout.image_shape or self._commonest_shape()
        self._schema = Schema(shape, id_column="file", image_shape=shape)
        check_width(path, self._schema.n_features)

    def read(self) -> Block:
        """Read all images. If none is in a subfolder, the rows have no labels."""
        check_size(self._path, len(self._files), self._schema.n_features)
        labels = self._labels_of(self._files)
        groups = None
        if self._layout.group is not None:
            groups = folders.groups_of_files(self._root, self._files, self._layout.group)
        return Block(
            rows=np.concatenate([block.rows for block in self.stream()]),
            schema=self._schema,
            labels=labels if any(labels) else None,
            ids=[file.as_posix() for file in self._files],
            notes=self._notes,
            groups=groups,
        )

    def stream(self) -> Iterator[Block]:
        """Yield the images a block at a time."""
        for start in range(0, len(self._files), _BLOCK_IMAGES):
            files = self._files[start : start + _BLOCK_IMAGES]
            rows = [_read_pixels(self._root / file, self._schema.shape) for file in files]
            yield Block(
                rows=np.stack(rows),
                schema=self._schema,
                labels=self._labels_of(files),
                notes=self._notes if start == 0 else (),
                ids=[file.as_posix() for file in files],
            )

    def _labels_of(self, files: list[Path]) -> list[str]:
        level = folders.label_level(self._layout)
        return [folders.folder_name(file, level) for file in files]

    def _commonest_shape(self) -> tuple[int, ...]:
        """Return the commonest size, scaled down if large, with 3 channels if any is in colour."""
        stride = len(self._files) // _IMAGES_TO_JUDGE + 1
        pictures = (read_picture(self._root / file) for file in self._files[::stride])
        shapes = [np.atleast_3d(picture.values).shape for picture in pictures]

        size, _ = Counter(shape[:2] for shape in shapes).most_common(1)[0]
        scale = min(1, _LONGEST_SIDE / max(size))
        height, width = (max(1, round(side * scale)) for side in size)
        if any(n_channels > 2 for _, _, n_channels in shapes):
            return (height, width, 3)
        return (height, width)


def _read_pixels(file: Path, shape: tuple[int, ...]) -> ndarray:
    """Read one image as a flat row of ``shape``. Values of 8 or 16 bits run from 0 to 255.

    A transparent image is laid on white, because a drawing may be all in its alpha channel.
    """
    height, width = shape[:2]
    n_channels = math.prod(shape[2:])
    in_colour = shape[2:] == (3,)

    values = read_picture(file).values
    if values.dtype == np.uint8:
        images = [_opaque_8_bit_image(values, in_colour)]
    else:
        images = _opaque_float_channels(values, in_colour)

    resized = [np.asarray(image.resize((width, height)), np.float32) for image in images]
    return np.broadcast_to(np.dstack(resized), (height, width, n_channels)).ravel()


def _opaque_8_bit_image(values: ndarray, in_colour: bool) -> Image.Image:
    """Lay 8-bit pixels on white, and convert them to RGB or to grey."""
    image = Image.fromarray(values)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB" if in_colour else "L")


def _opaque_float_channels(values: ndarray, in_colour: bool) -> list[Image.Image]:
    """Lay deeper pixels on white. Each channel is an image, as Pillow has floats only in grey."""
    pixels = np.atleast_3d(values).astype(np.float32)
    if values.dtype.kind != "f" and values.itemsize > 1:
        pixels /= 257  # This takes 65,535 to 255.

    has_alpha = pixels.shape[2] in (2, 4)
    if has_alpha:
        colours = pixels[..., :-1]
        alpha = pixels[..., -1:]
        pixels = 255 - (255 - colours) * alpha / 255
    if pixels.shape[2] == 3 and not in_colour:
        pixels = pixels @ _LUMA_WEIGHTS
    return [Image.fromarray(channel) for channel in np.moveaxis(pixels, 2, 0)]
