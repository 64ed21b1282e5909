from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import soundfile
from PIL import Image, ImageCms


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    ("dtype", "channels"),
    [("u1", 1), ("u1", 2), ("u1", 4), ("u2", 1), ("u2", 2), ("u2", 3), ("u2", 4)],
)
def test_depth_channels_and_alpha_are_kept(command, suffix, dtype, channels):
    if (suffix, dtype, channels) == ("tif", "u2", 2):
        pytest.skip("Pillow does not open 16-bit grey TIFF with alpha")
    has_alpha = channels in (2, 4)
    unit = np.iinfo(dtype).max / 255
    values = np.random.default_rng(0).normal(120 * unit, 10 * unit, (21, 27, channels))
    image = values.astype(dtype).squeeze()
    tags = {}
    if suffix == "tif" and has_alpha:
        # In TIFF's terms, the alpha is unassociated (2), and the colours are RGB (2) or grey (1).
        tags = {"extrasample": 2, "photometric": 2 if channels == 4 else 1}
    imagecodecs.imwrite(f"in.{suffix}", image, codec="tiff" if suffix == "tif" else suffix, **tags)

    command("denoise", f"in.{suffix}", "--sigma", 10 * unit)
    result = np.atleast_3d(imagecodecs.imread(f"in-denoised.{suffix}"))
    assert result.dtype == dtype
    assert result.shape == (21, 27, channels)
    assert result[..., 0].std() < 3 * unit
    assert result[..., 0].mean() == pytest.approx(120 * unit, rel=0.02)
    if has_alpha:
        np.testing.assert_array_equal(result[..., -1], image[..., -1])


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT"])
def test_sound(command, subtype):
    clean = 0.5 * np.sin(np.arange(3000)[:, None] / [7, 11])
    noisy = clean + np.random.default_rng(0).normal(0, 0.05, clean.shape)
    soundfile.write("in.wav", noisy, 8000, subtype)

    assert "Estimated noise" in command("denoise", "in.wav", "--out", "out.wav")
    result, rate = soundfile.read("out.wav")
    assert rate == 8000
    assert soundfile.info("out.wav").subtype == subtype
    assert (result - clean).std() < 0.02


def test_hum_is_removed_or_the_command_says_that_nothing_was(command):
    time = np.arange(8000) / 8000
    hum = 0.2 * np.sin(100 * np.pi * time)
    beeps = np.sin(3000 * time) * np.sin(12 * time).clip(0)
    soundfile.write("hum.wav", hum + 0.5 * beeps, 8000)
    assert "nothing" not in command("denoise", "hum.wav", "--dictionary", "dct")
    assert (soundfile.read("hum-denoised.wav")[0] - 0.5 * beeps).std() < 0.2 * hum.std()
    soundfile.write("tone.wav", hum[:2000], 8000)
    assert command("denoise", "tone.wav", "--dictionary", "dct").count("Next to nothing") == 1


def test_inpaint_compress_and_their_errors(command):
    image = np.add.outer(np.arange(32), 3 * np.arange(40)).astype("u1")
    mask = np.ones((32, 40), bool)
    mask[10:13] = False
    for name, array in {"in": image * mask, "mask": mask, "small": mask[:20]}.items():
        Image.fromarray(array).save(f"{name}.png")
    command("inpaint", "in.png", "--mask", "mask.png", "--out", "out.png")
    assert np.abs(np.asarray(Image.open("out.png"), int) - image).max() <= 3
    printed = command("compress", "out.png", "--sparsity=4", "--dictionary=haar")
    assert "Kept 6.2% of the coefficients: PSNR" in printed

    for name in ("broken.png", "broken.wav"):
        Path(name).write_text("hello")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments, message in {
        "inpaint in.png --mask small.png": r"small.png has shape \(20, 40\).*\(32, 40\)",
        "denoise in.png --out in.png": "is the input file",
        "denoise in.png --out out.wav": "could not keep",
        "denoise broken.png": "broken.png cannot be read",
        "denoise broken.wav": "broken.wav cannot be read",
    }.items():
        with pytest.raises(SystemExit, match=message):
            command(*arguments.split())
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("subtype", ["ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM"])
def test_compress_clips_loud_sound_and_prints_the_figure_of_the_file(command, subtype):
    soundfile.write("in.wav", 0.98 * np.sign(np.sin(np.arange(3000) / 9)), 8000, subtype)
    printed = command("compress", "in.wav", "--out=out.wav", "--dictionary=dct")
    before, _ = soundfile.read("in.wav")
    after, _ = soundfile.read("out.wav")
    psnr = 10 * np.log10(np.ptp(before) ** 2 / np.mean((before - after[: len(before)]) ** 2))
    assert f"PSNR {psnr:.2f} dB" in printed
    assert psnr > 15


def test_a_grey_picture_stored_as_rgb_is_denoised_and_keeps_its_profile(command):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    grey = np.random.default_rng(0).normal(120, 10, (40, 40)).astype("u1")
    Image.fromarray(grey).convert("RGB").save("in.png", icc_profile=profile)
    command("denoise", "in.png", "--out=out.tif")
    with Image.open("out.tif") as result:
        assert result.info["icc_profile"] == profile
        assert np.asarray(result).std() < 2
    with pytest.raises(SystemExit, match=r"out\.bmp could not keep.*profile"):
        command("denoise", "in.png", "--out=out.bmp")


def test_what_cannot_be_written_back_is_refused(command):
    Image.new("CMYK", (20, 20)).save("print.jpg")
    soundfile.write("phone.wav", np.zeros(1000), 8000, "G721_32")
    for name, message in {"print.jpg": "print.jpg is in CMYK", "phone.wav": "G721_32"}.items():
        with pytest.raises(SystemExit, match=message):
            command("denoise", name)


def test_volumes(command):
    clean = 100 + 3 * np.indices((9, 12, 14, 2)).sum(0).astype("i2")
    random = np.random.default_rng(0)
    mask = random.random(clean.shape[:3]) < 0.6
    np.save("noisy.npy", (clean + random.normal(0, 10, clean.shape)).astype("i2"))
    np.save("holed.npy", clean * mask[..., None])
    np.save("mask.npy", mask)
    Image.new("RGB", (20, 20)).save("photo.png")

    assert "Estimated noise" in command("denoise", "noisy.npy", "--volume")
    command("inpaint", "holed.npy", "--mask=mask.npy", "--volume")
    for name in ("noisy-denoised.npy", "holed-inpainted.npy"):
        assert np.load(name).dtype == "i2"
        assert (np.load(name) - clean).std() < 4

    for arguments, message in {
        "denoise noisy.npy --out=out.npy": "--volume",
        "inpaint holed.npy --mask=mask.npy --out=out.npy": "--volume",
        "denoise photo.png --volume": "only .npy files, but got photo.png",
        "denoise noisy.npy --volume --out=out.tif": "only .npy files, but got out.tif",
    }.items():
        with pytest.raises(SystemExit, match=message):
            command(*arguments.split())
