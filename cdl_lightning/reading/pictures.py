"""Picture files, read upright and with their depth, transparency and colour profile.

Pillow reads every header, and the pixels that it can hold exactly. It would cut 16-bit colour to
8 bits, so such "deep" pixels go through imagecodecs.
"""

from __future__ import annotations

import io
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypedDict, cast

import numpy as np
from numpy import ndarray
from PIL import ExifTags, Image, ImageOps

from cdl_lightning.base.files import atomic

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile
    from PIL.TiffImagePlugin import TiffImageFile

_TAG = ExifTags.Base
_TIFF_SUFFIXES = {".tif", ".tiff"}

# The values of TIFF's tags. A sample format is given with NumPy's letter for its kind of number.
_SAMPLE_FORMATS = {1: "u", 2: "i", 3: "f"}
_PREMULTIPLIED_ALPHA = 1
_SEPARATE_PLANES = 2
_MIN_IS_WHITE = 0

# The EXIF orientations that need each step in order to come upright.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_UPSIDE_DOWN_ORIENTATIONS = (3, 4, 7, 8)
_MIRRORED_ORIENTATIONS = (2, 3, 6, 7)

# The length of a PNG's signature and header, after which its other chunks may follow.
_PNG_HEADER_BYTES = 33
_JPEG_QUALITY = 95


class PictureTags(TypedDict, total=False):
    """The metadata that a picture keeps when it is written back."""

    icc_profile: bytes
    dpi: tuple[float, float]


@dataclass(frozen=True)
class PictureFile:
    """A picture, with all that is needed to write it as it was stored."""

    values: ndarray
    """(height, width) or (height, width, channels), in the file's units. Alpha is last."""
    tags: PictureTags = field(default_factory=PictureTags)
    converted_from: str | None = None
    """The colours, such as CMYK, that were turned into RGB and cannot be written back."""

    def suffixes(self) -> set[str]:
        """Return the suffixes of the formats that can hold this picture."""
        n_channels = np.atleast_3d(self.values).shape[2]
        if self.values.dtype == np.uint16 and n_channels == 2:
            return {".png"}  # Pillow opens no 16-bit TIFF of grey and alpha.
        if self.values.dtype == np.uint16:
            return {".png", *_TIFF_SUFFIXES}
        if self.values.dtype != np.uint8:
            return set(_TIFF_SUFFIXES)

        suffixes = {".png", *_TIFF_SUFFIXES}
        if n_channels > 2:
            suffixes.add(".webp")
        is_opaque = n_channels in (1, 3)
        if is_opaque:
            suffixes |= {".jpg", ".jpeg"}
        if is_opaque and "icc_profile" not in self.tags:
            suffixes |= {".bmp", ".pgm", ".ppm"}
        return suffixes


def read_picture(path: Path) -> PictureFile:
    """Read the picture at ``path``. One that cannot be read exactly is refused."""
    try:
        # Given a path, Pillow maps the file, and scrambles a TIFF that is stored on its side.
        with path.open("rb") as file, Image.open(file) as image:
            return _decode(image, path)
    except Image.UnidentifiedImageError as error:
        raise ValueError(
            f"{path} cannot be read as an image: it is damaged, or of a kind that Pillow does "
            "not open; replace or remove it"
        ) from error
    except (OSError, SyntaxError, ValueError, RuntimeError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from error


def _decode(image: ImageFile, path: Path) -> PictureFile:
    """Decode an opened picture with imagecodecs if it is deep, and otherwise with Pillow."""
    # Only formats that may have several frames have this attribute. Those of a camera's JPEG (MPO)
    # are previews, which follow the photograph.
    n_frames = getattr(image, "n_frames", 1)
    if n_frames > 1 and image.format != "MPO":
        raise ValueError(f"it holds {n_frames} frames; save each as a file of its own")
    if image.format == "PPM":
        _refuse_deep_pnm(image)

    tags = PictureTags()
    if image.info.get("icc_profile"):
        tags["icc_profile"] = image.info["icc_profile"]
    if image.info.get("dpi"):
        tags["dpi"] = image.info["dpi"]

    deep_values = None
    if image.format == "PNG":
        deep_values = _decode_deep_png(image, path)
    elif image.format == "TIFF":
        deep_values = _decode_deep_tiff(cast("TiffImageFile", image), path)
    if deep_values is None:
        return _decode_with_pillow(image, tags)
    orientation = image.getexif().get(_TAG.Orientation, 1)
    return PictureFile(_turn_upright(deep_values, orientation), tags)


def _decode_with_pillow(image: ImageFile, tags: PictureTags) -> PictureFile:
    """Decode to 8-bit grey or RGB with any alpha, or to one channel of wider numbers."""
    upright = ImageOps.exif_transpose(image)
    mode = upright.mode
    is_wide_grey = mode.startswith(("I", "F"))
    if not is_wide_grey:
        plain_mode = "L" if Image.getmodebase(mode) == "L" else "RGB"
        if upright.has_transparency_data:
            plain_mode += "A"
        upright = upright.convert(plain_mode)

    values = np.asarray(upright)
    is_16_bit_pgm = image.format == "PPM" and mode == "I"  # Pillow holds these in 32 bits.
    if mode.startswith("I;16") or is_16_bit_pgm:
        values = values.astype(np.uint16)
    # Pillow inverts a TIFF that counts from white only if it has up to 8 bits.
    is_wide_tiff = image.format == "TIFF" and values.itemsize > 1
    if is_wide_tiff and _counts_from_white(cast("TiffImageFile", image)):
        values = ~values

    if mode in ("CMYK", "LAB"):
        return PictureFile(values, converted_from=mode)
    return PictureFile(values, tags)


def _decode_deep_png(image: ImageFile, path: Path) -> ndarray | None:
    """Decode a 16-bit PNG with colour or transparency. Return None for any that Pillow can hold."""
    raw_mode = str(image.tile[0].args)
    is_opaque_grey = image.mode == "I;16" and not image.has_transparency_data
    if ";16" not in raw_mode or is_opaque_grey:
        return None
    return _imagecodecs().png_decode(path.read_bytes())


def _decode_deep_tiff(image: TiffImageFile, path: Path) -> ndarray | None:
    """Decode a TIFF that Pillow cannot hold exactly, or refuse it. Return None for any other."""
    tags = image.tag_v2
    bits = max(tags.get(_TAG.BitsPerSample, (1,)))
    kind = _SAMPLE_FORMATS[tags.get(_TAG.SampleFormat, (1,))[0]]
    if kind == "u" and bits <= 8:
        return None

    if bits % 8:
        raise ValueError(f"its samples are packed in {bits} bits; save it with 16")
    if image.mode == "CMYK" or _PREMULTIPLIED_ALPHA in tags.get(_TAG.ExtraSamples, ()):
        raise ValueError("it is 16-bit CMYK or has premultiplied alpha; save it as RGB or RGBA")
    if kind != "u" and _counts_from_white(image):
        raise ValueError("its floats count from white (MinIsWhite); save it as MinIsBlack")

    is_grey = len(image.getbands()) == 1
    if is_grey and f"{kind}{bits}" in ("u16", "i32", "f32"):
        return None
    values = _imagecodecs().tiff_decode(path.read_bytes())
    if values.ndim == 3 and tags.get(_TAG.PlanarConfiguration) == _SEPARATE_PLANES:
        return np.moveaxis(values, 0, -1)
    return values


def _counts_from_white(image: TiffImageFile) -> bool:
    return image.tag_v2.get(_TAG.PhotometricInterpretation) == _MIN_IS_WHITE


def _refuse_deep_pnm(image: ImageFile) -> None:
    """Refuse a PGM or PPM that Pillow would stretch to 16 bits if grey, or cut to 8 if colour."""
    decoder, _, _, arguments = image.tile[0]
    # Only Pillow's "ppm" decoders rescale. Their second argument is the file's largest value.
    if not decoder.startswith("ppm") or image.mode == "1":
        return
    _, largest_value = cast(tuple[str, int], arguments)
    is_full_16_bit_grey = largest_value == 65535 and image.mode == "I"
    if largest_value > 255 and not is_full_16_bit_grey:
        raise ValueError(
            f"its values run to {largest_value}, and PGM and PPM are read only with 8 bits or as "
            "16-bit grey; save it as PNG or TIFF"
        )


def _turn_upright(values: ndarray, orientation: int) -> ndarray:
    """Undo an EXIF orientation, as ``ImageOps.exif_transpose`` does for Pillow's images."""
    if orientation in _TRANSPOSED_ORIENTATIONS:
        values = values.swapaxes(0, 1)
    if orientation in _UPSIDE_DOWN_ORIENTATIONS:
        values = values[::-1]
    if orientation in _MIRRORED_ORIENTATIONS:
        values = values[:, ::-1]
    return np.ascontiguousarray(values)


def write_picture(picture: PictureFile, path: Path) -> None:
    """Write ``picture`` to ``path``, which must have one of the picture's ``suffixes``."""
    values = picture.values
    suffix = path.suffix.lower()
    is_wide_grey = values.ndim == 2 and values.dtype in (np.uint16, np.int32, np.float32)
    with atomic(path) as draft:
        if values.dtype == np.uint8 or is_wide_grey:
            _save_with_pillow(picture, draft, suffix)
        elif suffix in _TIFF_SUFFIXES:
            draft.write_bytes(_encode_deep_tiff(np.ascontiguousarray(values), picture.tags))
        else:
            draft.write_bytes(_encode_deep_png(np.ascontiguousarray(values), picture.tags))


def _save_with_pillow(picture: PictureFile, path: Path, suffix: str) -> None:
    """Save JPEG at a high quality, and WebP without loss even under transparent pixels."""
    image = Image.fromarray(picture.values)
    if suffix in (".jpg", ".jpeg"):
        image.save(path, **picture.tags, quality=_JPEG_QUALITY)
    elif suffix == ".webp":
        image.save(path, **picture.tags, lossless=True, exact=True)
    else:
        image.save(path, **picture.tags)


def _encode_deep_png(values: ndarray, tags: PictureTags) -> bytes:
    """Encode a PNG. imagecodecs writes no tags, so Pillow makes their chunks for a single pixel."""
    buffer = io.BytesIO()
    Image.new("L", (1, 1)).save(buffer, "PNG", **tags)
    one_pixel = buffer.getvalue()
    pixels_start = one_pixel.rindex(b"IDAT") - 4  # Four bytes of length precede a chunk's name.
    tag_chunks = one_pixel[_PNG_HEADER_BYTES:pixels_start]

    untagged = _imagecodecs().png_encode(values)
    return untagged[:_PNG_HEADER_BYTES] + tag_chunks + untagged[_PNG_HEADER_BYTES:]


def _encode_deep_tiff(values: ndarray, tags: PictureTags) -> bytes:
    """Encode a TIFF of grey, RGB or RGBA, whose alpha is not premultiplied."""
    resolution = None
    resolution_unit = None
    if "dpi" in tags:
        resolution = tuple(map(float, tags["dpi"]))
        resolution_unit = "inch"
    return _imagecodecs().tiff_encode(
        values,
        photometric="rgb" if values.ndim == 3 else "minisblack",
        extrasample="unassalpha" if values.shape[2:] == (4,) else None,
        iccprofile=tags.get("icc_profile"),
        resolution=resolution,
        resolutionunit=resolution_unit,
    )


def _imagecodecs() -> ModuleType:
    """Import the optional package that deep pictures need."""
    try:
        import imagecodecs
    except ImportError as error:
        raise ValueError("a picture of this depth needs: pip install imagecodecs") from error
    return imagecodecs
