"""A user's image or signal: its channels, its units, its tiles, and the values that count.

Those are the known ones, less the flat and the wild.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.progress import bar
from cdl_lightning.base.tensors import chunk_rows

Shape = tuple[int, int]

_TILE_SIDE = 512
# One more than a JPEG block, which can be flat in a noisy picture.
_FLAT_SIDE = 9
# Brightness and two colour differences. It is orthonormal, so noise keeps its level.
OPPONENT = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]], dtype=torch.float64))


class Picture:
    """``values`` is (height, width, channels) without alpha; a signal has height 1.

    Planes are handed out as float32: the values that are ``seen`` are shifted and scaled into
    [0, 1], so units do not matter, and the channels are mixed by the rows of ``mixing``.
    """

    def __init__(self, data: Any, signal: bool = False, seen: Any = None) -> None:
        self._device = data.device if isinstance(data, Tensor) else None
        self.array = array = np.asarray(data.detach().cpu() if self._device else data)
        if array.dtype.kind not in "iuf" or not array.size:
            raise ValueError(f"expected an array of numbers, got {array.dtype} {array.shape}")
        self.signal = signal or array.ndim == 1
        if array.ndim not in ((1, 2) if self.signal else (2, 3)) or array.shape[2:] > (4,):
            raise ValueError(
                "expected (length,), (height, width) or (height, width, 1 to 4 channels), "
                f"got shape {array.shape}"
            )
        if self.signal and array.ndim == 2 and array.shape[1] > len(array):
            raise ValueError(f"a signal is (length, channels), got {array.shape}: transpose it")
        self.values = self._view(array)
        self.colour = not self.signal and self.values.shape[2] == 3
        self.seen = None if seen is None else self._mask(seen)
        self._find_range()
        # Channels can be mixed only where they are known together.
        self._mixes = self.colour and (self.seen is None or not self.seen.strides[2])
        self.mixing = OPPONENT if self._mixes else torch.eye(self.values.shape[2]).double()
        self.unmixing = self.mixing.T

    def _find_range(self) -> None:
        seen = True if self.seen is None else self.seen
        first = self.values[np.unravel_index(np.argmax(seen), self.values.shape)]
        self.low = float(np.min(self.values, where=seen, initial=first))
        self.high = float(np.max(self.values, where=seen, initial=first))
        if not math.isfinite(self.high - self.low):
            place = np.argwhere(~np.isfinite(self.values) & seen)[0, int(self.signal) : 2]
            raise ValueError(f"the value at {place.tolist()} is not finite; inpaint can fill it in")
        self.span = self.high - self.low or 1.0

    def hide(self, where: ndarray) -> None:
        """Leave these values out of the range, and mark them in the masks that are handed out."""
        if where.any():
            seen = ~where if self.seen is None else ~where & self.seen[..., : where.shape[2]]
            self.seen = np.broadcast_to(seen, self.values.shape)
            self._find_range()

    def hide_wild(self) -> None:
        found = wild(self.values, self.seen)
        self.hide(found.max(2, keepdims=True) if self._mixes else found)

    def _view(self, array: ndarray) -> ndarray:
        if self.signal:
            return array.reshape(1, len(array), -1)
        channels = np.atleast_3d(array)
        return channels[:, :, :-1] if channels.shape[2] in (2, 4) else channels

    def _mask(self, seen: Any) -> ndarray:
        mask = np.asarray(seen.cpu() if isinstance(seen, Tensor) else seen)
        size = self.array.shape[: 1 if self.signal else 2]
        if mask.shape != self.array.shape and mask.shape[:-1] == size and not self.signal:
            mask = self._view(mask).mean(2)
        if mask.shape not in (size, self.array.shape):
            raise ValueError(f"the mask has shape {mask.shape}, but the input has {size}")
        mask = known(self._view(mask))
        if (mask == mask[..., :1]).all():
            mask = mask[..., :1]
        if not mask.any((0, 1)).all():
            raise ValueError("the mask hides everything: make known values True (white) in it")
        return np.broadcast_to(mask, self.values.shape)

    def patch_shape(self, side: int | None) -> Shape:
        side = checks.whole("patch", side or (64 if self.signal else 8), least=2)
        height, width = self.values.shape[:2]
        if min(side, height) * min(side, width) > 1024:
            raise ValueError(f"patch={side} is too large: a patch may hold up to 1,024 values")
        return min(side, height), min(side, width)

    def _scaled(self, values: ndarray, seen: ndarray | None) -> tuple[Tensor, Tensor | None]:
        """The values in [0, 1], zero where hidden, and their mask."""
        filled = values if seen is None else np.where(seen, values, np.float64(self.low))
        mask = None if seen is None else torch.from_numpy(seen.copy())
        return torch.from_numpy((filled.astype(np.float64) - self.low) / self.span), mask

    def cut(self, patch: Shape, most: int) -> tuple[Tensor, Tensor | None]:
        """Random patches of the unmixed channels, (channels, patches, values), and their mask.

        There are at most ``most`` in all channels together.
        """
        room = [n - p + 1 for n, p in zip(self.values.shape, patch, strict=False)]
        most = min(most // self.values.shape[2], math.prod(room))
        drawn = np.random.default_rng(0).choice(math.prod(room), most, replace=False)
        corners = np.unravel_index(drawn, room)

        def take(array: ndarray) -> ndarray:
            windows = sliding_window_view(array, patch, (0, 1))  # type: ignore[call-overload]
            return windows[corners].reshape(most, array.shape[2], -1).swapaxes(0, 1)

        return self._scaled(take(self.values), None if self.seen is None else take(self.seen))

    def sample(self, patch: Shape, most: int) -> tuple[Tensor, Tensor | None]:
        """Random patches of the planes, (planes, patches, values), and their mask."""
        return self._mixed(*self.cut(patch, most))

    def _mixed(self, channels: Tensor, seen: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A plane is known where the channel that weighs most in it is."""
        planes = torch.tensordot(self.mixing, channels, 1).float()
        return planes, None if seen is None else seen[self.mixing.abs().argmax(1)]

    def map_tiles(
        self,
        restore: Callable[[Tensor, Tensor | None], Tensor],
        margin: int,
        stage: str,
        progress: bool | None,
        multiple: int = 1,
        keep: ndarray | None = None,
        clip: bool = False,
    ) -> Any:
        """A copy of the input in which ``restore(planes, mask)`` has replaced each tile.

        Values stay as they are where ``keep`` is True. ``clip`` holds the others to the range.
        """
        result = np.array(self.array, order="C")
        target = self._view(result)
        side = _TILE_SIDE**2 // 2 if self.signal else _TILE_SIDE
        tiles = list(itertools.product(*(_spans(n, side, multiple) for n in target.shape[:2])))
        for inner in bar(tiles, stage, len(tiles) > 1 if progress is None else progress):
            outer = tuple(slice(max(0, s.start - margin), s.stop + margin) for s in inner)
            top, left = (min(s.start, margin) for s in inner)
            height, width = target[inner].shape[:2]
            seen = None if self.seen is None else np.moveaxis(self.seen[outer], 2, 0)
            channels, mask = self._scaled(np.moveaxis(self.values[outer], 2, 0), seen)
            planes, mask = self._mixed(channels, mask)
            # Adding the change keeps whatever of the channels the planes leave out.
            change = restore(planes, mask).double() - planes
            channels += torch.tensordot(self.unmixing, change, 1)
            cropped = channels[:, top : top + height, left : left + width]
            values = cropped.movedim(0, -1).numpy() * self.span + self.low
            if clip:
                values = values.clip(self.low, self.high)
            if result.dtype.kind != "f":
                values = values.round().clip(np.iinfo(result.dtype).min, np.iinfo(result.dtype).max)
            changed = True if keep is None else ~keep[inner]
            np.copyto(target[inner], values, casting="unsafe", where=changed)
        return torch.from_numpy(result).to(self._device) if self._device else result


def _spans(size: int, side: int, multiple: int) -> list[slice]:
    """Nearly equal parts of about ``side``, which start at multiples of ``multiple``."""
    n_parts = max(1, round(size / side))
    starts = [size * i // n_parts // multiple * multiple for i in range(n_parts)]
    return [slice(a, b) for a, b in itertools.pairwise([*starts, size])]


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
        beyond = np.maximum(low - plane, plane - high)
        far, swamping = ((beyond > widths * (high - low)) & usable for widths in (1, 1e4))
        if far.any():
            around = np.ones((5, 5) if len(plane) > 1 else (1, 25))
            company = ndimage.convolve(far.view(np.uint8), around, mode="constant")
            result[..., channel] = swamping | (far & (company <= 4))
    return result


def smooth_fill(total: Tensor, weight: Tensor, level: Tensor) -> Tensor:
    """Push-pull interpolation: gaps take their values from a half-size image, filled likewise.

    ``total`` is the values times their ``weight``; ``level`` serves if nothing is known at all.
    """
    if total.numel() == 1:
        return torch.where(weight > 0, total / weight, level)
    half = F.avg_pool2d(torch.stack([total, weight]), 2, ceil_mode=True, divisor_override=1)
    coarse = smooth_fill(half[0] / half[1].clamp_min(1), half[1].clamp_max(1), level)
    guess = F.interpolate(coarse[None, None], total.shape, mode="bilinear")[0]
    for _ in range(8):  # Averaging with the neighbours brings the gaps towards a harmonic fill.
        guess = F.avg_pool2d(F.pad(total + (1 - weight) * guess, (1, 1, 1, 1), "replicate"), 3, 1)
    return total + (1 - weight) * guess[0]
