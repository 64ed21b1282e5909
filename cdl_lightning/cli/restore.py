"""``cdl denoise``, ``cdl inpaint`` and ``cdl compress``."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cdl_lightning.base.files import atomic, output_file
from cdl_lightning.reading.arrays import map_npy
from cdl_lightning.reading.pictures import PictureFile, read_picture, write_picture
from cdl_lightning.reading.sounds import SoundFile, read_sound, write_sound
from cdl_lightning.restoration import compression, denoising, inpainting, noise, picture

Media = PictureFile | SoundFile


def denoise(options: Namespace) -> None:
    with _opened(options, "denoised") as (media, out, settings):
        with warnings.catch_warnings(record=True) as notes:
            warnings.filterwarnings("always", noise.NOTHING_FOUND)
            if options.sigma is None:
                sigma = noise.estimate_noise(media.values, settings["signal"])
                print(f"Estimated noise: sigma {sigma:.4g}", flush=True)
            result = denoising.denoise(media.values, options.sigma, **settings)
        for note in dict.fromkeys(str(note.message) for note in notes):
            print(note)
        _write(replace(media, values=result), out)


def inpaint(options: Namespace) -> None:
    with _opened(options, "inpainted") as (media, out, settings):
        marks, shape = _read(options.mask).values, media.values.shape
        if marks.ndim == 3 and not _is_array(options.mask):
            marks = marks[..., :3].mean(2) if marks.shape[2] > 2 else marks[..., 0]
        seen = picture.known(marks)
        if seen.all():
            raise ValueError(f"{options.mask} hides nothing: make missing values black (0) in it")
        if seen.shape not in (shape, shape[: 1 if settings["signal"] else 2]):
            raise ValueError(f"{options.mask} has shape {seen.shape}, but the input has {shape}")
        print(f"Filling in {1 - np.mean(seen):.1%} of the values", flush=True)
        _write(replace(media, values=inpainting.inpaint(media.values, seen, **settings)), out)


def compress(options: Namespace) -> None:
    with _opened(options, "compressed") as (media, out, settings):
        result = compression.compress(media.values, options.sparsity, **settings)
        _write(replace(media, values=result.image), out)
        # JPEG and the codecs of sound lose more, and ADPCM pads its last block.
        written = _read(out).values[: len(media.values)]
        psnr = compression.psnr(media.values, written, settings["signal"])
        print(f"Kept {result.share:.1%} of the coefficients: PSNR {psnr:.2f} dB")


@contextmanager
def _opened(options: Namespace, outcome: str) -> Iterator[tuple[Media, Path, dict[str, Any]]]:
    """The input, the output's path, which is claimed and checked, and the shared settings."""
    source = options.input
    media, out = _read(source), options.out or source.with_stem(f"{source.stem}-{outcome}")
    settings = {"dictionary": options.dictionary, "patch": options.patch, "progress": True}
    with output_file(out, options.overwrite, source):
        _check_target(media, source, out)
        yield media, out, settings | {"signal": isinstance(media, SoundFile)}


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _read(path: Path) -> Media:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file; check the path")
    if _is_array(path):
        return PictureFile(map_npy(path))
    return read_sound(path) if path.suffix.lower() == ".wav" else read_picture(path)


def _check_target(media: Media, source: Path, out: Path) -> None:
    """Refuse, before the work is done, a result that could not be written as ``source`` was."""
    if isinstance(media, PictureFile) and media.converted_from:
        raise ValueError(f"{source} is in {media.converted_from}; convert it to RGB first")
    fits = not _is_array(source) or _is_usual_picture(media.values)
    allowed = {".npy", *(media.suffixes() if fits else ())}
    if out.suffix.lower() not in allowed:
        kept = "depth, channels or profile"
        if isinstance(media, SoundFile):
            kept = f"{media.subtype} sound"
        raise ValueError(
            f"{out} could not keep the {kept} of {source}; use {', '.join(sorted(allowed))}"
        )


def _is_usual_picture(values: np.ndarray) -> bool:
    if values.ndim == 2:
        return values.dtype in (np.uint8, np.uint16, np.int32, np.float32)
    return values.shape[2:] in ((2,), (3,), (4,)) and values.dtype in (np.uint8, np.uint16)


def _write(media: Media, out: Path) -> None:
    if _is_array(out):
        with atomic(out) as draft, draft.open("wb") as file:
            np.save(file, media.values)
    elif isinstance(media, SoundFile):
        write_sound(media, out)
    else:
        write_picture(media, out)
    print(f"Wrote {out}")
