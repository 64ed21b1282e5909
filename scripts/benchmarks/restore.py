"""PSNR in dB: denoising at sigma 25 and inpainting beside the peers, then awkward inputs."""

from __future__ import annotations

import io

import harness
from harness import psnr

import bm3d
import numpy as np
from PIL import Image
from skimage.restoration import inpaint_biharmonic

import cdl_lightning as cdl

NOISE_SIGMA = 25
AWKWARD_NOISE_SIGMA = 20
OBSERVED_SHARE = 0.5
WILD_PIXEL_VALUE = 1e9
JPEG_QUALITIES = (75, 30)


def compare_denoising(images: dict[str, np.ndarray], rng: np.random.Generator) -> None:
    table = harness.Table(
        "denoise",
        "default",
        "seconds",
        "sigma estimated",
        "K-SVD alone",
        "DCT alone",
        "BM3D",
        "seconds",
        digits=2,
    )
    dct_atoms = cdl.bases.dct((8, 8), 256)
    for name, image in images.items():
        noisy = image + NOISE_SIGMA * rng.standard_normal(image.shape)
        ours = harness.timed(cdl.denoise, noisy, sigma=NOISE_SIGMA)
        peer = harness.timed(bm3d.bm3d, noisy, NOISE_SIGMA)
        sigma_estimated = cdl.denoise(noisy)
        ksvd_alone = cdl.denoise(noisy, NOISE_SIGMA, grouped=False)
        dct_alone = cdl.denoise(noisy, NOISE_SIGMA, grouped=False, dictionary=dct_atoms)
        table.add(
            name,
            psnr(ours.result, image),
            ours.seconds,
            psnr(sigma_estimated, image),
            psnr(ksvd_alone, image),
            psnr(dct_alone, image),
            psnr(peer.result, image),
            peer.seconds,
        )
    table.add_mean()


def compare_inpainting(images: dict[str, np.ndarray], rng: np.random.Generator) -> None:
    table = harness.Table("inpaint", "default", "seconds", "biharmonic", "seconds", digits=2)
    for name, image in images.items():
        mask = rng.random(image.shape) < OBSERVED_SHARE
        ours = harness.timed(cdl.inpaint, image * mask, mask=mask)
        peer = harness.timed(inpaint_biharmonic, image * mask, ~mask)
        table.add(
            name, psnr(ours.result, image), ours.seconds, psnr(peer.result, image), peer.seconds
        )
    table.add_mean()


def through_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """The image as it is read back from a JPEG file of this quality."""
    levels = image.round().clip(0, 255).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(levels).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def awkward_input_psnrs(image: np.ndarray, noisy: np.ndarray) -> dict[str, float]:
    """Denoise several forms of ``noisy`` with sigma estimated. Added pixels are not scored."""
    height, width = image.shape
    psnrs = {"plain": psnr(cdl.denoise(noisy), image)}

    as_rgb = np.dstack([noisy] * 3)
    psnrs["grey as RGB"] = psnr(cdl.denoise(as_rgb), image[..., None])

    bar_height = height // 2
    with_bars = np.pad(noisy, ((bar_height, bar_height), (0, 0)))
    psnrs["bars over half"] = psnr(cdl.denoise(with_bars)[bar_height:-bar_height], image)

    with_wild_pixel = noisy.copy()
    with_wild_pixel[height // 3, width // 3] = WILD_PIXEL_VALUE
    is_unchanged = with_wild_pixel == noisy
    psnrs["one wild pixel"] = psnr(cdl.denoise(with_wild_pixel)[is_unchanged], image[is_unchanged])

    for quality in JPEG_QUALITIES:
        psnrs[f"JPEG {quality}"] = psnr(cdl.denoise(through_jpeg(noisy, quality)), image)
    return psnrs


def compare_awkward_inputs(images: dict[str, np.ndarray], rng: np.random.Generator) -> None:
    psnrs_by_image = {}
    for name, image in images.items():
        noisy = image + AWKWARD_NOISE_SIGMA * rng.standard_normal(image.shape)
        psnrs_by_image[name] = awkward_input_psnrs(image, noisy)

    case_names = next(iter(psnrs_by_image.values())).keys()
    table = harness.Table("sigma 20, estimated", *case_names, digits=2)
    for name, psnrs in psnrs_by_image.items():
        table.add(name, *psnrs.values())
    table.add_mean()


def main() -> None:
    options = harness.options(__doc__)
    images = harness.grey_images(options.data)
    rng = np.random.default_rng(0)
    cdl.denoise(rng.random((64, 64)), sigma=0.1)  # This compiles the kernels.
    compare_denoising(images, rng)
    compare_inpainting(images, rng)
    compare_awkward_inputs(images, rng)


if __name__ == "__main__":
    main()
