"""Picture files, and folders of them with a subfolder for each class.

Pictures are read upright and with their depth, transparency and colour profile. Pillow reads every
header, and the pixels that it can hold exactly. It would cut 16-bit colour to 8 bits, so such
pixels go through imagecodecs.
"""

import io
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy import ndarray
from PIL import ExifTags, Image, ImageOps

from cdl_lightning.base.files import atomic
from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.reading.layout import Layout, check_size, natural_order

_TAG = ExifTags.Base
_TIFF = {".tif", ".tiff"}
_SAVING: dict[str, dict[str, Any]] = {
    ".jpg": {"quality": 95},
    ".jpeg": {"quality": 95},
    ".webp": {"lossless": True, "exact": True},
}
# A PNG's signature and header, after which its other chunks may follow.
_PNG_HEAD = 33
SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".gif", ".webp"}
# Larger images are scaled down to this side, unless the user gives a shape.
LONGEST_SIDE = 64
_BLOCK_IMAGES = 256
# The weights of Pillow's conversion to grey (ITU-R 601).
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


@dataclass(frozen=True)
class PictureFile:
    values: ndarray
    """(height, width) or (height, width, channels), in the file's units. Alpha is last."""
    tags: dict[str, Any] = field(default_factory=dict)
    """``icc_profile`` and ``dpi``, where the file has them."""
    converted_from: str | None = None
    """The colours, such as CMYK, that were turned into RGB and cannot be written back."""

    def suffixes(self) -> set[str]:
        """Of the formats that can hold this picture."""
        channels = np.atleast_3d(self.values).shape[2]
        if self.values.dtype == np.uint16:  # Pillow opens no such TIFF of grey and alpha.
            return {".png"} if channels == 2 else _TIFF | {".png"}
        if self.values.dtype != np.uint8:
            return set(_TIFF)
        found = _TIFF | {".png"} | ({".webp"} if channels > 2 else set())
        if channels in (1, 3):
            found |= {".jpg", ".jpeg"}
            if "icc_profile" not in self.tags:
                found |= {".bmp", ".pgm", ".ppm"}
        return found


def read_picture(path: Path) -> PictureFile:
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


def _decode(image: Any, path: Path) -> PictureFile:
    # A camera's JPEG (MPO) holds previews after the photograph.
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise ValueError(f"it holds {image.n_frames} frames; save each as a file of its own")
    tags = {key: image.info[key] for key in ("icc_profile", "dpi") if image.info.get(key)}
    deep = _DEEP_READERS[image.format](image, path) if image.format in _DEEP_READERS else None
    if deep is not None:
        return PictureFile(_upright(deep, image.getexif().get(_TAG.Orientation, 1)), tags)
    upright: Any = ImageOps.exif_transpose(image)
    mode = upright.mode
    if mode[0] not in "IF":
        colours = "L" if Image.getmodebase(mode) == "L" else "RGB"
        upright = upright.convert(colours + "A" * upright.has_transparency_data)
    values = np.asarray(upright)
    if mode.startswith("I;16") or (mode, image.format) == ("I", "PPM"):
        values = values.astype(np.uint16)
    if image.format == "TIFF" and values.itemsize > 1 and _white_is_zero(image):
        values = ~values
    if mode in ("CMYK", "LAB"):
        return PictureFile(values, converted_from=mode)
    return PictureFile(values, tags)


def _deep_png(image: Any, path: Path) -> ndarray | None:
    plain_grey = image.mode == "I;16" and not image.has_transparency_data
    if ";16" not in image.tile[0].args or plain_grey:
        return None
    return _imagecodecs().png_decode(path.read_bytes())


def _deep_tiff(image: Any, path: Path) -> ndarray | None:
    tags = image.tag_v2
    bits = max(tags.get(_TAG.BitsPerSample, (1,)))
    kind = " uif"[tags.get(_TAG.SampleFormat, (1,))[0]]
    if kind == "u" and bits <= 8:
        return None
    if bits % 8:
        raise ValueError(f"its samples are packed in {bits} bits; save it with 16")
    if image.mode == "CMYK" or 1 in tags.get(_TAG.ExtraSamples, ()):
        raise ValueError("it is 16-bit CMYK or has premultiplied alpha; save it as RGB or RGBA")
    if kind != "u" and _white_is_zero(image):
        raise ValueError("its floats count from white (MinIsWhite); save it as MinIsBlack")
    if len(image.getbands()) == 1 and f"{kind}{bits}" in ("u16", "i32", "f32"):
        return None
    values = _imagecodecs().tiff_decode(path.read_bytes())
    planar = values.ndim == 3 and tags.get(_TAG.PlanarConfiguration) == 2
    return np.moveaxis(values, 0, -1) if planar else values


def _refuse_deep_pnm(image: Any, path: Path) -> None:
    """Pillow would stretch these to 16 bits if grey, and cut them to 8 if colour."""
    decoder, _, _, arguments = image.tile[0]
    largest = arguments[1] if decoder.startswith("ppm") and image.mode != "1" else 0
    if largest > 255 and (largest, image.mode) != (65535, "I"):
        raise ValueError(
            f"its values run to {largest}, and PGM and PPM are read only with 8 bits or as "
            "16-bit grey; save it as PNG or TIFF"
        )


_DEEP_READERS: dict[str, Any] = {"PNG": _deep_png, "TIFF": _deep_tiff, "PPM": _refuse_deep_pnm}


def _white_is_zero(image: Any) -> bool:
    """Pillow inverts such a TIFF only up to 8 bits."""
    return image.tag_v2.get(_TAG.PhotometricInterpretation) == 0


def _upright(values: ndarray, orientation: int) -> ndarray:
    turned = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    down, across = (-1 if orientation in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(turned[::down, ::across])


def write_picture(picture: PictureFile, path: Path) -> None:
    """``path`` must have one of the picture's ``suffixes``."""
    values, suffix = picture.values, path.suffix.lower()
    plain_grey = values.ndim == 2 and values.dtype in (np.uint16, np.int32, np.float32)
    with atomic(path) as draft:
        if values.dtype == np.uint8 or plain_grey:
            Image.fromarray(values).save(draft, **picture.tags, **_SAVING.get(suffix, {}))
        else:
            encode = _encode_tiff if suffix in _TIFF else _encode_png
            draft.write_bytes(encode(np.ascontiguousarray(values), picture.tags))


def _encode_png(values: ndarray, tags: dict[str, Any]) -> bytes:
    """imagecodecs writes no tags, so their chunks come from a picture of one pixel."""
    Image.new("L", (1, 1)).save(buffer := io.BytesIO(), "PNG", **tags)
    tagged, pixels = buffer.getvalue(), _imagecodecs().png_encode(values)
    chunks = tagged[_PNG_HEAD : tagged.rindex(b"IDAT") - 4]
    return pixels[:_PNG_HEAD] + chunks + pixels[_PNG_HEAD:]


def _encode_tiff(values: ndarray, tags: dict[str, Any]) -> bytes:
    return _imagecodecs().tiff_encode(
        values,
        photometric="rgb" if values.ndim == 3 else "minisblack",
        extrasample="unassalpha" if values.shape[2:] == (4,) else None,
        iccprofile=tags.get("icc_profile"),
        resolution=tuple(map(float, tags["dpi"])) if "dpi" in tags else None,
        resolutionunit="inch" if "dpi" in tags else None,
    )


def _imagecodecs() -> ModuleType:
    try:
        import imagecodecs
    except ImportError as error:
        raise ValueError("a picture of this depth needs: pip install imagecodecs") from error
    return imagecodecs


def stream_images(path: Path, layout: Layout, whole: bool = False) -> Iterator[Block]:
    root, found = (path, path.rglob("*")) if path.is_dir() else (path.parent, iter([path]))
    names = (file.relative_to(root) for file in found if file.suffix.lower() in SUFFIXES)
    files = sorted((n for n in names if not any(p[0] == "." for p in n.parts)), key=natural_order)
    if not files:
        raise ValueError(f"{path} holds no images and no .npy files; give a data file in it")
    if layout.n_features is not None and layout.image_shape is None:
        raise ValueError(f"{path} holds images, but the model was not trained on images")
    some = [root / file for file in files[:: len(files) // 200 + 1]]
    shape = layout.image_shape or _common_shape(some)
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


def _common_shape(files: list[Path]) -> tuple[int, ...]:
    shapes = [np.atleast_3d(read_picture(file).values).shape for file in files]
    size = Counter(shape[:2] for shape in shapes).most_common(1)[0][0]
    colour = any(shape[2] > 2 for shape in shapes)
    shrink = min(1, LONGEST_SIDE / max(size))
    return (*(max(1, round(side * shrink)) for side in size), *[3] * colour)


def _pixels(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    """One row, from 0 to 255 at 8 and 16 bits. It is laid on white: a drawing may be all alpha."""
    values = read_picture(file).values
    opaque = _opaque_bytes if values.dtype == np.uint8 else _opaque_floats
    parts = [part.resize((shape[1], shape[0])) for part in opaque(values, shape[2:] == (3,))]
    pixels = np.dstack([np.asarray(part, np.float32) for part in parts])
    return np.broadcast_to(pixels, (*shape[:2], math.prod(shape[2:]))).ravel()


def _opaque_bytes(values: np.ndarray, colour: bool) -> list[Image.Image]:
    image = Image.fromarray(values)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return [image.convert("RGB" if colour else "L")]


def _opaque_floats(values: np.ndarray, colour: bool) -> list[Image.Image]:
    """A picture for each channel, as Pillow has floats only in grey."""
    pixels = np.atleast_3d(values).astype(np.float32)
    if values.dtype.kind != "f" and values.itemsize > 1:
        pixels /= 257
    if pixels.shape[2] in (2, 4):
        pixels = 255 - (255 - pixels[..., :-1]) * pixels[..., -1:] / 255
    if pixels.shape[2] == 3 and not colour:
        pixels = pixels @ _LUMA
    return [Image.fromarray(channel) for channel in np.moveaxis(pixels, 2, 0)]
