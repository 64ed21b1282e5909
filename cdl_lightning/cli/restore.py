"""``cdl denoise``, ``cdl inpaint`` and ``cdl compress``."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cdl_lightning.base.files import output_file
from cdl_lightning.reading.media import Media, check_target, read_media, write_media
from cdl_lightning.reading.sounds import SoundFile
from cdl_lightning.restoration import compression, denoising, inpainting, masks, noise


def denoise(options: Namespace) -> None:
    _restore(options, "denoised", _denoise)


def inpaint(options: Namespace) -> None:
    _restore(options, "inpainted", _inpaint)


def compress(options: Namespace) -> None:
    _restore(options, "compressed", _compress)


def _denoise(options: Namespace, media: Media, out: Path, settings: dict[str, Any]) -> None:
    with warnings.catch_warnings(record=True) as notes:
        warnings.filterwarnings("always", noise.NOTHING_FOUND)
        if options.sigma is None:
            sigma = noise.estimate_noise(media.values, settings["signal"])
            print(f"Estimated noise: sigma {sigma:.4g}", flush=True)
        result = denoising.denoise(media.values, options.sigma, **settings)
    for note in dict.fromkeys(str(note.message) for note in notes):
        print(note)
    _finish(media, result, out)


def _inpaint(options: Namespace, media: Media, out: Path, settings: dict[str, Any]) -> None:
    marks = read_media(options.mask).values
    if marks.ndim == 3 and options.mask.suffix.lower() != ".npy":
        marks = marks[..., :3].mean(2) if marks.shape[2] > 2 else marks[..., 0]
    seen = masks.known(marks)
    if seen.all():
        raise ValueError(
            f"{options.mask} hides nothing: make it black (or 0) where values are missing"
        )
    if seen.shape not in (media.values.shape, media.values.shape[: 1 if settings["signal"] else 2]):
        raise ValueError(
            f"{options.mask} has shape {seen.shape}, but {options.input} has "
            f"{media.values.shape}: they must match"
        )
    print(f"Filling in {1 - np.mean(seen):.1%} of the values", flush=True)
    _finish(media, inpainting.inpaint(media.values, seen, **settings), out)


def _compress(options: Namespace, media: Media, out: Path, settings: dict[str, Any]) -> None:
    original = media.values
    result = compression.compress(original, options.sparsity, **settings)
    _finish(media, result.image, out)
    # JPEG and the codecs of sound lose more, and ADPCM pads its last block.
    written = read_media(out).values[: len(original)]
    psnr = compression.psnr(original, written, settings["signal"])
    print(f"Kept {result.share:.1%} of the coefficients: PSNR {psnr:.2f} dB")


def _restore(options: Namespace, outcome: str, job: Callable[..., None]) -> None:
    source = options.input
    media, out = read_media(source), options.out or source.with_stem(f"{source.stem}-{outcome}")
    settings = {"dictionary": options.dictionary, "patch": options.patch, "progress": True}
    with output_file(out, options.overwrite, source):
        check_target(media, source, out)
        job(options, media, out, settings | {"signal": isinstance(media, SoundFile)})


def _finish(media: Media, values: np.ndarray, out: Path) -> None:
    write_media(media, values, out)
    print(f"Wrote {out}")
