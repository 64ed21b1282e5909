"""A user's image, signal or volume, and its conversion to the planes that the methods work on.

A channel is as the user gave it, such as red. A plane is a mixture of channels that have been
scaled into [0, 1], such as brightness. A plane has two sides, or three in a volume, whose
voxels are called pixels too.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.tensors import refuse_masked
from cdl_lightning.restoration import masks

Shape = tuple[int, ...]
PictureLike = ArrayLike | Tensor

# Brightness and two colour differences. The matrix is orthonormal, so noise keeps its level.
_OPPONENT_COLOURS = F.normalize(
    torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]], dtype=torch.float64)
)
_DEFAULT_PATCH_SIDE = 8
_DEFAULT_SIGNAL_PATCH_LENGTH = 64
_DEFAULT_VOLUME_PATCH_VALUES = 64
_MOST_PATCH_VALUES = 1024
_MOST_CHANNELS = 4
_VOLUME_ADVICE = "; denoise and inpaint take a volume with volume=True (--volume)"


class Masked(NamedTuple):
    """Values whose first axis is the channel or the plane, with their mask."""

    values: Tensor
    mask: Tensor | None
    """True where a value is observed. None means that all are."""


class Picture:
    """An image, signal or volume, with its mask, its range and the mixing of its channels.

    Args:
        data: (length,), (height, width) or (height, width, 1 to 4 channels).
        signal: Whether to read a 2-D array as (length, channels).
        mask: True, or over half of its largest value, where a value is observed.
        volume: Whether to read the array as (depth, height, width), perhaps with channels last.

    Attributes:
        array: The input as a NumPy array of its own shape.
        device: The input's device if it is a tensor, and otherwise None.
        values: A view of ``array`` as (height, width, channels) without alpha. A signal has
            height 1. A volume is (depth, height, width, channels), and has no alpha.
        mask: Booleans of the shape of ``values``, or None if every value is observed.
        low, high: The range of the observed values.
        span: ``high - low``, or 1 if they are equal. Values are scaled as ``(x - low) / span``.
        mixing: (planes, channels), which turns scaled channels into planes.
        unmixing: (channels, planes), which turns planes back into scaled channels.
    """

    def __init__(
        self,
        data: PictureLike,
        signal: bool = False,
        mask: PictureLike | None = None,
        volume: bool = False,
    ) -> None:
        if signal and volume:
            raise ValueError("an array is a signal or a volume: give only one of the two")
        self.device: torch.device | None = None
        if isinstance(data, Tensor):
            self.device = data.device
            data = data.detach().cpu()
        if mask is None and np.ma.is_masked(data):
            raise ValueError("the input has masked entries (np.ma); inpaint can fill them in")
        self.array = np.asarray(data)
        self.is_signal = signal or self.array.ndim == 1
        self.is_volume = volume
        _check_array(self.array, self.is_signal, self.is_volume)

        self.values = self.as_channels(self.array)
        self.is_colour = not self.is_signal and self.values.shape[-1] == 3
        self.mask = None if mask is None else self._read_mask(mask)
        if self.mask is not None and np.ma.is_masked(data):
            self.mask = self.mask & self._read_mask(~np.ma.getmaskarray(np.asanyarray(data)))
        self._measure_range()

        # Channels can be mixed only if they are observed together. A mask that they share is
        # broadcast along the channels, so its stride there is 0.
        channels_share_mask = self.mask is None or self.mask.strides[-1] == 0
        self._mixes_colours = self.is_colour and channels_share_mask
        if self._mixes_colours:
            self.mixing = _OPPONENT_COLOURS
        else:
            self.mixing = torch.eye(self.values.shape[-1]).double()
        self.unmixing = self.mixing.T

    @property
    def sides(self) -> Shape:
        """The shape of a plane: (height, width), or (depth, height, width) in a volume."""
        return self.values.shape[:-1]

    @property
    def n_pixels(self) -> int:
        """The number of pixels, or of samples in a signal."""
        return self.values[..., 0].size

    def as_channels(self, array: ndarray) -> ndarray:
        """An array that is laid out like the input, as (*sides, channels) without alpha."""
        if self.is_volume:
            return array if array.ndim == 4 else array[..., None]
        if self.is_signal:
            return array.reshape(1, len(array), -1)
        channels = np.atleast_3d(array)
        has_alpha = channels.shape[2] in (2, 4)
        if has_alpha:
            return channels[:, :, :-1]
        return channels

    def _read_mask(self, user_mask: PictureLike) -> ndarray:
        """The user's mask, checked, as booleans that are broadcast to the shape of ``values``."""
        if isinstance(user_mask, Tensor):
            user_mask = user_mask.cpu()
        refuse_masked(user_mask, "mask")
        marks = np.asarray(user_mask)
        size = self.array.shape[:1] if self.is_signal else self.sides

        has_other_channels = marks.shape != self.array.shape and marks.shape[:-1] == size
        is_image = not self.is_signal and not self.is_volume
        if has_other_channels and is_image:  # Such as an RGB mask for a grey image.
            marks = self.as_channels(marks).mean(2)
        if marks.shape not in (size, self.array.shape):
            raise ValueError(f"the mask has shape {marks.shape}, but the input has {size}")

        mask = masks.binarise(self.as_channels(marks))
        if (mask == mask[..., :1]).all():  # The channels then share one mask, and can be mixed.
            mask = mask[..., :1]
        if not mask.any(tuple(range(len(self.sides)))).all():
            raise ValueError("the mask hides everything: make known values True (white) in it")
        return np.broadcast_to(mask, self.values.shape)

    def _measure_range(self) -> None:
        """Set ``low``, ``high`` and ``span`` from the observed values, which must be finite."""
        is_observed = True if self.mask is None else self.mask
        first_observed = self.values[np.unravel_index(np.argmax(is_observed), self.values.shape)]
        self.low = float(np.min(self.values, where=is_observed, initial=first_observed))
        self.high = float(np.max(self.values, where=is_observed, initial=first_observed))

        if not math.isfinite(self.high - self.low):
            *pixel, _ = np.argwhere(~np.isfinite(self.values) & is_observed)[0].tolist()
            position = pixel[1:] if self.is_signal else pixel
            raise ValueError(f"the value at {position} is not finite; inpaint can fill it in")
        self.span = self.high - self.low
        if self.span == 0:
            self.span = 1.0

    def hide_flat_regions(self) -> None:
        """Hide bars, padding and silence. In an image, a pixel must be flat in every channel."""
        is_flat = masks.flat_regions(self.values)
        if not self.is_signal:
            is_flat = np.all(is_flat, axis=-1, keepdims=True)
        self._hide(is_flat)

    def hide_wild_values(self) -> None:
        """Hide lone values far outside the range, and their whole pixel if colours are mixed."""
        is_wild = masks.wild_values(self.values, self.mask)
        if self._mixes_colours:
            is_wild = np.any(is_wild, axis=-1, keepdims=True)
        self._hide(is_wild)

    def _hide(self, is_hidden: ndarray) -> None:
        """Take values out of the mask and the range. ``is_hidden`` has all channels, or one."""
        if not is_hidden.any():
            return
        mask = ~is_hidden
        if self.mask is not None:
            mask = mask & self.mask[..., : is_hidden.shape[-1]]
        self.mask = np.broadcast_to(mask, self.values.shape)
        self._measure_range()

    def patch_shape(self, side: int | None) -> Shape:
        """The shape of a patch with this side, or the default one, cut down to fit the picture."""
        side = checks.whole("patch", side or self._default_patch_side(), least=2)
        shape = _cut_to_fit(side, self.sides)
        if math.prod(shape) > _MOST_PATCH_VALUES:
            raise ValueError(
                f"patch={side} is too large: a patch may hold up to {_MOST_PATCH_VALUES:,} values"
            )
        return shape

    def _default_patch_side(self) -> int:
        if self.is_volume:
            return cube_side(_DEFAULT_VOLUME_PATCH_VALUES, self.sides)
        return _DEFAULT_SIGNAL_PATCH_LENGTH if self.is_signal else _DEFAULT_PATCH_SIDE

    def sample_channels(self, patch_shape: Shape, max_patches: int) -> Masked:
        """Random patches of the scaled channels, as (channels, patches, values) in float64.

        All channels are cut at the same places, and have at most ``max_patches`` together.
        """
        n_channels = self.values.shape[-1]
        axes = tuple(range(len(self.sides)))
        corner_grid = count_corners(self.sides, patch_shape)
        n_corners = math.prod(corner_grid)
        n_patches = min(max_patches // n_channels, n_corners)
        flat_indices = np.random.default_rng(0).choice(n_corners, n_patches, replace=False)
        corners = np.unravel_index(flat_indices, corner_grid)

        def cut_patches(array: ndarray) -> ndarray:
            windows = sliding_window_view(array, patch_shape, axes)  # type: ignore[call-overload]
            return windows[corners].reshape(n_patches, n_channels, -1).swapaxes(0, 1)

        mask = None if self.mask is None else cut_patches(self.mask)
        return self._scale(cut_patches(self.values), mask)

    def sample_planes(self, patch_shape: Shape, max_patches: int) -> Masked:
        """The patches of ``sample_channels``, mixed into (planes, patches, values) in float32."""
        return self.mix(self.sample_channels(patch_shape, max_patches))

    def crop_channels(self, region: tuple[slice, ...]) -> Masked:
        """The scaled channels in this region, as (channels, *sides)."""
        mask = None if self.mask is None else np.moveaxis(self.mask[region], -1, 0)
        return self._scale(np.moveaxis(self.values[region], -1, 0), mask)

    def mix(self, channels: Masked) -> Masked:
        """Scaled channels as float32 planes. A plane has the mask of its heaviest channel."""
        planes = torch.tensordot(self.mixing, channels.values, 1).float()
        if channels.mask is None:
            return Masked(planes, None)
        heaviest_channels = self.mixing.abs().argmax(1)
        return Masked(planes, channels.mask[heaviest_channels])

    def _scale(self, values: ndarray, mask: ndarray | None) -> Masked:
        """The values as ``(x - low) / span`` in float64, and zero where they are hidden."""
        mask_tensor = None
        if mask is not None:
            values = np.where(mask, values, np.float64(self.low))
            mask_tensor = torch.from_numpy(mask.copy())
        scaled = torch.from_numpy(np.ascontiguousarray(values).astype(np.float64))
        return Masked(scaled.sub_(self.low).div_(self.span), mask_tensor)


def count_corners(sides: Shape, patch_shape: Shape) -> Shape:
    """At how many places a patch fits along each side."""
    return tuple(side - length + 1 for side, length in zip(sides, patch_shape, strict=True))


def cube_side(n_values: int, sides: Shape) -> int:
    """The side of the smallest cube that holds ``n_values`` when it is cut down to fit ``sides``.

    What a thin volume lacks in depth is thus made up in height and width.

    >>> [cube_side(64, (depth, 100, 100)) for depth in (100, 3, 2, 1)]
    [4, 5, 6, 8]
    """
    n_needed = min(n_values, math.prod(sides))
    side = 2
    while math.prod(_cut_to_fit(side, sides)) < n_needed:
        side += 1
    return side


def _cut_to_fit(side: int, sides: Shape) -> Shape:
    return tuple(min(side, length) for length in sides)


def _check_array(array: ndarray, is_signal: bool, is_volume: bool) -> None:
    """Refuse an array that is not numbers in the shape of an image, a signal or a volume."""
    if array.dtype.kind not in "iuf" or not array.size:
        raise ValueError(f"expected an array of numbers, got {array.dtype} {array.shape}")
    if is_volume:
        _check_volume_shape(array.shape)
        return

    allowed_ndims = (1, 2) if is_signal else (2, 3)
    has_too_many_channels = array.ndim == 3 and array.shape[2] > _MOST_CHANNELS
    if array.ndim not in allowed_ndims or has_too_many_channels:
        advice = _VOLUME_ADVICE if array.ndim in (3, 4) and not is_signal else ""
        raise ValueError(
            "expected (length,), (height, width) or (height, width, 1 to 4 channels), "
            f"got shape {array.shape}{advice}"
        )
    if is_signal and array.ndim == 2 and array.shape[1] > len(array):
        raise ValueError(f"a signal is (length, channels), got {array.shape}: transpose it")


def _check_volume_shape(shape: Shape) -> None:
    has_channels = len(shape) == 4 and shape[3] <= _MOST_CHANNELS
    if len(shape) != 3 and not has_channels:
        raise ValueError(
            "a volume is (depth, height, width) or (depth, height, width, 1 to 4 channels), "
            f"got shape {shape}"
        )
