"""PSNR in dB: denoising at sigma 25 and inpainting beside the peers; awkward inputs; volumes."""

from __future__ import annotations

import io
from collections.abc import Callable

import harness
from harness import psnr

import bm3d
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from scipy import ndimage
from skimage.restoration import inpaint_biharmonic

import cdl_lightning as cdl

NOISE_SIGMA = 25
AWKWARD_NOISE_SIGMA = 20
OBSERVED_SHARE = 0.5
WILD_PIXEL_VALUE = 1e9
JPEG_QUALITIES = (75, 30)
VOLUME_SIDE = 64
N_ELLIPSOIDS = 14
# A photograph moves by so many rows and columns from one slice to the next.
DRIFT = np.array([0.3, 0.5])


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


def make_volumes(images: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Two phantoms, and the middle of two photographs that drift, with levels from 0 to 255."""
    shape = (VOLUME_SIDE,) * 3
    field = ndimage.gaussian_filter(rng.standard_normal(shape), sigma=3)
    volumes = {"smooth": 255 * (field - field.min()) / np.ptp(field)}

    positions = np.moveaxis(np.indices(shape), 0, -1) / VOLUME_SIDE
    volumes["ellipsoids"] = np.full(shape, 40.0)
    for _ in range(N_ELLIPSOIDS):
        centre = rng.uniform(0.15, 0.85, 3)
        radii = rng.uniform(0.08, 0.35, 3)
        is_inside = np.linalg.norm((positions - centre) / radii, axis=-1) < 1
        volumes["ellipsoids"][is_inside] = rng.uniform(60, 230)

    for name in ("barbara", "boat"):
        start = len(images[name]) // 2
        middle = slice(start, start + VOLUME_SIDE)
        frames = [ndimage.shift(images[name], step * DRIFT) for step in range(VOLUME_SIDE)]
        volumes[f"{name}, drifting"] = np.stack(frames)[:, middle, middle]
    return volumes


def slice_by_slice(restore: Callable[..., ArrayLike], *volumes: np.ndarray) -> np.ndarray:
    return np.stack([restore(*slices) for slices in zip(*volumes, strict=True)])


def volume_table(title: str) -> harness.Table:
    return harness.Table(title, "as a volume", "seconds", "slice by slice", "seconds", digits=2)


def compare_volume_denoising(volumes: dict[str, np.ndarray], rng: np.random.Generator) -> None:
    table = volume_table("denoise, sigma estimated")
    for name, volume in volumes.items():
        noisy = volume + NOISE_SIGMA * rng.standard_normal(volume.shape)
        whole = harness.timed(cdl.denoise, noisy, volume=True)
        sliced = harness.timed(slice_by_slice, cdl.denoise, noisy)
        table.add(
            name,
            psnr(whole.result, volume),
            whole.seconds,
            psnr(sliced.result, volume),
            sliced.seconds,
        )


def compare_volume_inpainting(volumes: dict[str, np.ndarray], rng: np.random.Generator) -> None:
    table = volume_table("inpaint")
    for name, volume in volumes.items():
        mask = rng.random(volume.shape) < OBSERVED_SHARE
        whole = harness.timed(cdl.inpaint, volume * mask, mask, volume=True)
        sliced = harness.timed(slice_by_slice, cdl.inpaint, volume * mask, mask)
        table.add(
            name,
            psnr(whole.result, volume),
            whole.seconds,
            psnr(sliced.result, volume),
            sliced.seconds,
        )


def main() -> None:
    options = harness.options(__doc__)
    images = harness.grey_images(options.data)
    rng = np.random.default_rng(0)
    cdl.denoise(rng.random((64, 64)), sigma=0.1)  # This compiles the kernels.
    compare_denoising(images, rng)
    compare_inpainting(images, rng)
    compare_awkward_inputs(images, rng)

    volume_rng = np.random.default_rng(0)
    volumes = make_volumes(images, volume_rng)
    compare_volume_denoising(volumes, volume_rng)
    compare_volume_inpainting(volumes, volume_rng)


if __name__ == "__main__":
    main()
