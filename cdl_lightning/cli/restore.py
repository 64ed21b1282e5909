"""``cdl denoise``, ``cdl inpaint`` and ``cdl compress``."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

import numpy as np
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.files import atomic, output_file
from cdl_lightning.reading.arrays import map_npy
from cdl_lightning.reading.pictures import PictureFile, read_picture, write_picture
from cdl_lightning.reading.sounds import SOUND_SUFFIXES, SoundFile, read_sound, write_sound
from cdl_lightning.restoration import compression, denoising, inpainting, masks, noise

Media = PictureFile | SoundFile


class _Settings(TypedDict):
    """The keyword arguments that ``denoise``, ``inpaint`` and ``compress`` all take."""

    dictionary: str | None
    patch: int | None
    signal: bool
    progress: bool


@dataclass(frozen=True)
class _Restoration:
    """One command's input, the path of its result, and its settings."""

    media: Media
    out: Path
    settings: _Settings

    def write(self, result: ndarray | Tensor) -> None:
        """Write the result to ``out``, with the input's rate, encoding, profile and so on."""
        media = replace(self.media, values=np.asarray(result))
        if _is_npy(self.out):
            with atomic(self.out) as draft, draft.open("wb") as file:
                np.save(file, media.values)
        elif isinstance(media, SoundFile):
            write_sound(media, self.out)
        else:
            write_picture(media, self.out)
        print(f"Wrote {self.out}")


def denoise(options: Namespace) -> None:
    """Run ``cdl denoise``, printing the noise's level if it is measured, and each warning once."""
    with _start(options, outcome="denoised", volume=options.volume) as restoration:
        noisy = restoration.media.values
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", noise.NOTHING_FOUND)
            if options.sigma is None:
                sigma = noise.estimate_noise(noisy, restoration.settings["signal"], options.volume)
                print(f"Estimated noise: sigma {sigma:.4g}", flush=True)
            result = denoising.denoise(
                noisy, options.sigma, volume=options.volume, **restoration.settings
            )

        distinct_messages = dict.fromkeys(str(warning.message) for warning in caught)
        for message in distinct_messages:
            print(message)
        restoration.write(result)


def inpaint(options: Namespace) -> None:
    """Run ``cdl inpaint``, printing the share of the values that the mask hides."""
    with _start(options, outcome="inpainted", volume=options.volume) as restoration:
        mask = _read_mask(options.mask, restoration.media)
        print(f"Filling in {1 - np.mean(mask):.1%} of the values", flush=True)
        result = inpainting.inpaint(
            restoration.media.values, mask, volume=options.volume, **restoration.settings
        )
        restoration.write(result)


def compress(options: Namespace) -> None:
    """Run ``cdl compress``, printing the share of coefficients and the written file's PSNR."""
    with _start(options, outcome="compressed") as restoration:
        original = restoration.media.values
        result = compression.compress(original, options.sparsity, **restoration.settings)
        restoration.write(result.image)

        # The file is read back, because JPEG and the codecs of sound lose more. It is cut to the
        # original's length, because ADPCM pads its last block.
        written = _read_media(restoration.out).values[: len(original)]
        psnr = compression.psnr(original, written, restoration.settings["signal"])
        print(f"Kept {result.share:.1%} of the coefficients: PSNR {psnr:.2f} dB")


@contextmanager
def _start(options: Namespace, outcome: str, volume: bool = False) -> Iterator[_Restoration]:
    """Read the input, and claim and check the output's path, which by default is NAME-outcome."""
    source = options.input
    media = _read_media(source)
    out = options.out or source.with_stem(f"{source.stem}-{outcome}")
    if volume:
        _check_volume_files(source, out)
    settings = _Settings(
        dictionary=options.dictionary,
        patch=options.patch,
        signal=isinstance(media, SoundFile),
        progress=True,
    )
    with output_file(out, options.overwrite, source):
        _check_output_format(media, source, out)
        yield _Restoration(media, out, settings)


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _check_volume_files(*paths: Path) -> None:
    for path in paths:
        if not _is_npy(path):
            raise ValueError(f"--volume reads and writes only .npy files, but got {path}")


def _read_media(path: Path) -> Media:
    """Read an array, a sound or a picture, according to the file's suffix."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file; check the path")
    if _is_npy(path):
        return PictureFile(map_npy(path))
    if path.suffix.lower() in SOUND_SUFFIXES:
        return read_sound(path)
    return read_picture(path)


def _read_mask(path: Path, media: Media) -> ndarray:
    """The mask in this file as booleans. It must hide something, and have the input's shape."""
    marks = _read_media(path).values
    # A picture counts by its brightness, without alpha. Only an array can mask single channels.
    if marks.ndim == 3 and not _is_npy(path):
        is_colour = marks.shape[2] > 2
        marks = marks[..., :3].mean(2) if is_colour else marks[..., 0]

    mask = masks.binarise(marks)
    if mask.all():
        raise ValueError(f"{path} hides nothing: make missing values black (0) in it")
    shape = media.values.shape
    n_sides = 1 if isinstance(media, SoundFile) else max(2, len(shape) - 1)
    if mask.shape not in (shape, shape[:n_sides]):
        raise ValueError(f"{path} has shape {mask.shape}, but the input has {shape}")
    return mask


def _check_output_format(media: Media, source: Path, out: Path) -> None:
    """Refuse, before the work is done, a result that could not be written as ``source`` was."""
    if isinstance(media, PictureFile) and media.converted_from:
        raise ValueError(f"{source} is in {media.converted_from}; convert it to RGB first")

    suffixes = {".npy"}
    if not _is_npy(source) or _fits_a_picture_file(media.values):
        suffixes |= media.suffixes()
    if out.suffix.lower() in suffixes:
        return

    if isinstance(media, SoundFile):
        properties = f"{media.subtype} sound"
    else:
        properties = "depth, channels or profile"
    raise ValueError(
        f"{out} could not keep the {properties} of {source}; use {', '.join(sorted(suffixes))}"
    )


def _fits_a_picture_file(values: ndarray) -> bool:
    """Whether some format of picture can hold an array of this shape and type."""
    if values.ndim == 2:
        return values.dtype in (np.uint8, np.uint16, np.int32, np.float32)
    has_picture_channels = values.ndim == 3 and values.shape[2] in (2, 3, 4)
    return has_picture_channels and values.dtype in (np.uint8, np.uint16)
