"""Single images and sounds, read and written with their bit depth and their alpha."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray
from PIL import Image, ImageOps

from cdl_lightning.base.files import atomic
from cdl_lightning.data.readers.arrays import map_npy
from cdl_lightning.data.readers.image_folder import SUFFIXES, opened

MAX_SAMPLES = 2**30
_DEEP_SUFFIXES = (".png", ".tif", ".tiff")
_PCM_BITS = {"PCM_U8": 8, "PCM_S8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32}


@dataclass
class Media:
    """Values in the file's own units, and what is needed to write them back."""

    values: ndarray
    is_sound: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


def read_media(path: Path) -> Media:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file; check the path")
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return Media(map_npy(path))
    return _read_sound(path) if suffix == ".wav" else _read_image(path)


def _read_image(path: Path) -> Media:
    with opened(path) as image:
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            raise ValueError(f"{path} holds several frames; save the one you want on its own")  # type: ignore[attr-defined]
        settings: dict[str, Any] = {
            key: image.info[key] for key in ("icc_profile", "dpi") if key in image.info
        }
        if image.mode in ("RGB", "RGBA") and _bits(image) == 16:
            import imagecodecs  # Pillow would cut these to 8 bits.

            planar = image.format == "TIFF" and image.tag_v2.get(284) == 2  # type: ignore[attr-defined]
            try:
                values = imagecodecs.imread(path)
            except (RuntimeError, ValueError) as error:
                raise OSError(error) from error
            return Media(np.moveaxis(values, 0, -1) if planar else values)
        upright = ImageOps.exif_transpose(image)
        if upright.mode == "1":
            upright = upright.convert("L")
        elif upright.mode not in ("L", "LA", "RGB", "RGBA", "F") and upright.mode[0] != "I":
            settings.pop("icc_profile", None)
            upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
        values = np.asarray(upright)
        deep = upright.mode.startswith("I;16") or (upright.mode == "I" and image.format == "PPM")
        return Media(values.astype(np.uint16) if deep else values, settings=settings)


def _bits(image: Any) -> int:
    if image.format == "TIFF":
        return max(image.tag_v2.get(258, (8,)))  # BitsPerSample
    return 16 if image.format == "PNG" and ";16" in image.tile[0].args else 8


def _read_sound(path: Path) -> Media:
    import soundfile

    try:
        info = soundfile.info(path)
        if info.frames * info.channels > MAX_SAMPLES:
            raise ValueError(f"{path} has more than {MAX_SAMPLES:,} samples; split it")
        bits = _PCM_BITS.get(info.subtype, 0)
        kind = (
            "int32"
            if bits > 16
            else "int16"
            if bits
            else "float64"
            if info.subtype == "DOUBLE"
            else "float32"
        )
        values = soundfile.read(path, dtype=kind)[0]
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} cannot be read as a WAV file ({error.error_string})") from error
    if bits:  # libsndfile fills the integer's top bits.
        values >>= 8 * values.itemsize - bits
    return Media(values, True, {"samplerate": info.samplerate, "subtype": info.subtype})


def check_target(media: Media, path: Path) -> None:
    """Refuse, before the work is done, a format that could not hold the result."""
    values, allowed = media.values, {".npy"}
    if media.is_sound:
        allowed.add(".wav")
    elif values.ndim > 1 and values.dtype == np.uint8:
        alpha = values.shape[2:] in ((2,), (4,))
        allowed |= {*_DEEP_SUFFIXES, ".webp"} if alpha else SUFFIXES - {".gif"}
    elif values.ndim > 1 and values.dtype == np.uint16:
        allowed.update(_DEEP_SUFFIXES)
    elif values.ndim == 2 and values.dtype in (np.float32, np.int32):
        allowed |= {".tif", ".tiff"}
    if path.suffix.lower() not in allowed:
        raise ValueError(
            f"{path} could not keep the input's depth or channels; use {', '.join(sorted(allowed))}"
        )


def write_media(media: Media, values: ndarray, path: Path) -> None:
    """Write ``values`` in the manner of ``media``."""
    suffix = path.suffix.lower()
    with atomic(path) as draft:
        if suffix == ".npy":
            with draft.open("wb") as file:
                np.save(file, values)
        elif media.is_sound:
            import soundfile

            if bits := _PCM_BITS.get(media.settings["subtype"]):
                values = values.clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) << (
                    8 * values.itemsize - bits
                )
            soundfile.write(draft, values, **media.settings)
        elif values.ndim == 3 and values.itemsize > 1:
            import imagecodecs

            encode: Any = imagecodecs.png_encode if suffix == ".png" else imagecodecs.tiff_encode
            draft.write_bytes(encode(values))
        else:
            quality: dict[str, Any] = (
                {"quality": 95} if suffix in (".jpg", ".jpeg", ".webp") else {}
            )
            Image.fromarray(values).save(draft, **media.settings, **quality)
