import struct
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from cdl_lightning.reading import Layout, read
from cdl_lightning.reading.pictures import PictureFile, read_picture, write_picture

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def random(shape, dtype="u1", seed=0):
    rng = np.random.default_rng(seed)
    if dtype == "f4":
        return rng.normal(0, 1e3, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def png(path, values, **chunks):
    """With further chunks after the header."""
    plain = imagecodecs.png_encode(values)
    extra = b"".join(
        struct.pack(">I", len(body))
        + name.encode()
        + body
        + struct.pack(">I", zlib.crc32(name.encode() + body))
        for name, body in chunks.items()
    )
    Path(path).write_bytes(plain[:33] + extra + plain[33:])


def tiff(path, values, **changes):
    """One plain strip. Tags are given as t274=6."""
    height, width, channels = np.atleast_3d(values).shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: 1 + (channels > 2)}
    tags |= {273: 8, 277: channels, 278: height, 279: values.nbytes}
    tags |= {int(name[1:]): value for name, value in changes.items()}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    head = b"II*\0" + struct.pack("<I", 8 + values.nbytes)
    Path(path).write_bytes(
        head + values.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


def rows(path, shape=None):
    return read(Path(path), Layout(image_shape=shape)).rows


@pytest.mark.parametrize("seed", range(8))
def test_reading_what_was_written_gives_it_back(seed):
    rng = np.random.default_rng(seed)
    kinds = [(dtype, channels) for dtype in ("u1", "u2") for channels in ((), (2,), (3,), (4,))]
    for dtype, channels in [*kinds, ("i2", ()), ("i4", ()), ("u4", ()), ("f4", ())]:
        values = random((*rng.integers(1, 7 if seed % 2 else 40, 2), *channels), dtype, seed)
        tags = {"icc_profile": PROFILE, "dpi": (254, 127)} if rng.random() < 0.6 else {}
        picture = PictureFile(values, tags)
        for suffix in sorted(picture.suffixes() - {".jpg", ".jpeg"}):
            path = Path(f"picture{suffix}")
            write_picture(picture, path)
            back = read_picture(path)
            np.testing.assert_array_equal(back.values, values, strict=True, err_msg=suffix)
            assert back.tags.get("icc_profile") == tags.get("icc_profile")
            if tags and suffix != ".webp":
                assert tuple(map(float, back.tags["dpi"])) == pytest.approx(tags["dpi"])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_pictures_are_read_upright(orientation, dtype, channels):
    values = random((4, 6, *channels), dtype)
    places = Image.fromarray(np.arange(24, dtype="u1").reshape(4, 6))
    places.getexif()[274] = orientation
    tiff("a.tif", values, t274=orientation)
    png("a.png", values, eXIf=places.getexif().tobytes()[6:])
    expected = values.reshape(24, *channels)[np.asarray(ImageOps.exif_transpose(places))]
    for name in ("a.tif", "a.png"):
        np.testing.assert_array_equal(read_picture(Path(name)).values, expected)
        assert read(Path(name), Layout()).schema.image_shape == expected.shape


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_transparent_colour_becomes_alpha(dtype, channels):
    values = random((4, 6, channels), dtype) | 1
    values[1, 2] = 8
    png("a.png", values.squeeze(), tRNS=struct.pack(">H", 8) * channels)
    alpha = np.where(values[..., :1] == 8, 0, np.iinfo(dtype).max)
    np.testing.assert_array_equal(read_picture(Path("a.png")).values, np.dstack([values, alpha]))
    np.testing.assert_array_equal(rows("a.png").reshape(4, 6, -1)[1, 2], 255)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_min_is_white_is_read_as_it_looks(dtype):
    values = random((4, 6), dtype)
    tiff("a.tif", values, t262=0)
    np.testing.assert_array_equal(read_picture(Path("a.tif")).values, np.iinfo(dtype).max - values)


def test_planar_colour():
    values = random((3, 5, 6), "u2")
    imagecodecs.imwrite("a.tif", values, codec="tiff", photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(read_picture(Path("a.tif")).values, np.moveaxis(values, 0, 2))


def test_training_sees_every_level_of_deep_colour():
    values = random((4, 6, 3), "u2") >> 4
    png("a.png", values)
    np.testing.assert_allclose(rows("a.png")[0], values.ravel() / 257, rtol=1e-6)
    grey = values @ [0.299, 0.587, 0.114] / 257
    np.testing.assert_allclose(rows("a.png", (4, 6))[0], grey.ravel(), rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    ["1.png", "L.png", "L.pgm", "LA.png", "P.png", "P.gif", "RGB.jpg", "RGBA.png", "CMYK.jpg"],
)
@pytest.mark.parametrize("shape", [(7, 5), (7, 5, 3)])
def test_training_sees_8_bit_pictures_as_pillow_converts_and_resizes_them(name, shape):
    """Saved models depend on these very values."""
    mode = Path(name).stem
    Image.fromarray(random((20, 30, 3 + ("A" in mode)))).convert(mode).save(name)
    with Image.open(name) as image:
        if "A" in mode:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        expected = np.asarray(image.convert("RGB" if shape[2:] else "L").resize((5, 7)))
    np.testing.assert_array_equal(rows(name, shape)[0], expected.ravel())


def test_what_cannot_be_read_whole_is_refused_by_name():
    page = Image.fromarray(random((4, 6)))
    page.save("pages.tif", save_all=True, append_images=[page])
    Path("deep.ppm").write_bytes(b"P6 2 2 65535\n" + bytes(24))
    Path("twelve.pgm").write_bytes(b"P5 2 2 4095\n" + bytes(8))
    Path("text.pgm").write_bytes(b"P2 2 1 4095\n7 9")
    tiff("packed.tif", random((4, 6), "u2"), t258=12)
    tiff("premultiplied.tif", random((4, 6, 4), "u2"), t338=1)
    png("cut.png", random((40, 60, 3), "u2"))
    Path("cut.png").write_bytes(Path("cut.png").read_bytes()[:-900])
    for name, cause in {
        "pages.tif": "2 frames",
        "deep.ppm": "run to 65535",
        "twelve.pgm": "run to 4095",
        "text.pgm": "run to 4095",
        "packed.tif": "12 bits",
        "premultiplied.tif": "premultiplied",
        "cut.png": "",
    }.items():
        with pytest.raises(ValueError, match=f"{name} cannot be read.*{cause}"):
            rows(name)


def test_only_deep_colour_needs_imagecodecs(monkeypatch):
    png("colour.png", random((4, 6, 3), "u2"))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    for path in (Path("grey.png"), Path("grey.tif")):
        values = random((4, 6), "u2")
        write_picture(PictureFile(values), path)
        np.testing.assert_array_equal(read_picture(path).values, values)
    with pytest.raises(ValueError, match=r"colour.png.*pip install imagecodecs"):
        read_picture(Path("colour.png"))
