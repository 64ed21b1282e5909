"""A user's arrays as checked images, and as a Dataset to learn from."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.base.files import is_path
from cdl_lightning.base.tensors import LARGEST_VALUE, as_tensor
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema
from cdl_lightning.dictionary.convolution import Shape
from cdl_lightning.model.body import UserInput

# In a fit, a 3-D array is one image if its last axis is no longer, and else a stack of grey ones.
_MAX_COLOURS = 4


@dataclass(frozen=True, eq=False)
class Images:
    """Images with equally many channels. As a source of rows, it has the first one's pixels."""

    arrays: list[ndarray]
    """Each is (height, width, channels), with NaN where a value is missing."""
    atom_shape: Shape
    given_shapes: Shape | list[Shape]
    """The shape of the user's array, or those of the items of their list."""

    @classmethod
    def read(cls, x: UserInput, atom_shape: Shape, n_channels: int | None = None) -> Self:
        """One image, a stack or a list. In a fit, the first image sets ``n_channels``."""
        given_shapes: Shape | list[Shape]
        if isinstance(x, list | tuple) and _is_list_of_images(x):
            arrays = [_as_array(item, f"image {number}") for number, item in enumerate(x)]
            given_shapes = [array.shape for array in arrays]
        else:
            array = _as_array(x, "x")
            arrays = list(array) if _is_stack(array.shape, n_channels) else [array]
            given_shapes = array.shape
        if not arrays:
            raise ValueError("x holds no images")

        images = []
        for number, array in enumerate(arrays):
            images.append(_checked(array, f"image {number}", atom_shape, n_channels))
            n_channels = images[0].shape[2]
        return cls(images, atom_shape, given_shapes)

    def in_given_form(self, arrays: list[ndarray]) -> ndarray | list[ndarray]:
        """An array for each image, with the axes of the user's input."""
        if isinstance(self.given_shapes, list):
            return list(map(np.reshape, arrays, self.given_shapes))
        return np.stack(arrays).reshape(self.given_shapes)

    def as_dataset(self) -> Dataset:
        first = self.arrays[0]
        return Dataset(
            rows=Rows(self),
            classes=None,
            schema=Schema(first.shape[2:]),
            checksum=zlib.crc32(np.ascontiguousarray(first).data),
            kind="images",
        )

    @property
    def shape(self) -> tuple[int, ...]:
        height, width, n_channels = self.arrays[0].shape
        return height * width, n_channels

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: ndarray) -> ndarray:
        return self.arrays[0].reshape(self.shape)[index]


def _is_list_of_images(x: Sequence[UserInput]) -> bool:
    """A list of rows is not: it is one image."""
    return len(x) == 0 or np.ndim(x[0]) != 1  # type: ignore[arg-type]


def _is_stack(shape: Shape, n_channels: int | None) -> bool:
    if len(shape) != 3:
        return len(shape) == 4
    if n_channels is None:
        return shape[2] > _MAX_COLOURS
    return n_channels == 1 and shape[2] > 1


def _as_array(source: UserInput, name: str) -> ndarray:
    if is_path(source):
        raise ValueError(f"{name} is a path, but images must be arrays: read it first")
    try:
        return as_tensor(source, torch.float64).numpy(force=True)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _checked(array: ndarray, name: str, atom_shape: Shape, n_channels: int | None) -> ndarray:
    """The array as (height, width, channels)."""
    if array.ndim not in (2, 3) or np.less(array.shape[:2], atom_shape).any() or not array.size:
        raise ValueError(
            f"{name} has shape {array.shape}, not (height, width) or (height, width, channels) "
            f"with at least an atom's {atom_shape[0]} x {atom_shape[1]} pixels; several images are "
            "a list or (images, height, width, channels)"
        )
    image = np.atleast_3d(array)
    if n_channels not in (None, image.shape[2]):
        raise ValueError(f"{name} has {image.shape[2]} channel(s), where {n_channels} are expected")
    if (abs(image) > LARGEST_VALUE).any():
        raise ValueError(
            f"{name} holds infinity or a value beyond {LARGEST_VALUE:g}: use NaN for a missing one"
        )
    return image
