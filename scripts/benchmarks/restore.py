"""PSNR in dB: denoising at sigma 25 and inpainting beside the peers, then awkward inputs."""

from __future__ import annotations

import io

import harness

import bm3d
import numpy as np
from PIL import Image
from skimage.restoration import inpaint_biharmonic

import cdl_lightning as cdl


def psnr(estimate: np.ndarray, truth: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / np.mean((estimate - truth) ** 2)))


def through_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(image.round().clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def awkward_cases(image: np.ndarray, noisy: np.ndarray) -> dict[str, float]:
    """With sigma estimated. Only the picture's own pixels are scored."""
    bar, wild = len(image) // 2, noisy.copy()
    wild[len(image) // 3, image.shape[1] // 3] = 1e9
    tame = wild == noisy
    return {
        "plain": psnr(cdl.denoise(noisy), image),
        "grey as RGB": psnr(cdl.denoise(np.dstack([noisy] * 3)), image[..., None]),
        "bars over half": psnr(cdl.denoise(np.pad(noisy, ((bar, bar), (0, 0))))[bar:-bar], image),
        "one wild pixel": psnr(cdl.denoise(wild)[tame], image[tame]),
        **{f"JPEG {q}": psnr(cdl.denoise(through_jpeg(noisy, q)), image) for q in (75, 30)},
    }


def main() -> None:
    images, rng = harness.grey_images(harness.options(__doc__).data), np.random.default_rng(0)
    cdl.denoise(rng.random((64, 64)), 0.1)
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
    for name, image in images.items():
        noisy = image + 25 * rng.standard_normal(image.shape)
        ours, seconds = harness.timed(cdl.denoise, noisy, sigma=25)
        peer, peer_seconds = harness.timed(bm3d.bm3d, noisy, 25)
        others = [
            cdl.denoise(noisy),
            cdl.denoise(noisy, 25, grouped=False),
            cdl.denoise(noisy, 25, grouped=False, dictionary=cdl.bases.dct((8, 8), 256)),
        ]
        table.add(
            name,
            psnr(ours, image),
            seconds,
            *(psnr(o, image) for o in others),
            psnr(peer, image),
            peer_seconds,
        )
    table.add_mean()
    table = harness.Table("inpaint", "default", "seconds", "biharmonic", "seconds", digits=2)
    for name, image in images.items():
        seen = rng.random(image.shape) < 0.5
        ours, seconds = harness.timed(cdl.inpaint, image * seen, mask=seen)
        peer, peer_seconds = harness.timed(inpaint_biharmonic, image * seen, ~seen)
        table.add(name, psnr(ours, image), seconds, psnr(peer, image), peer_seconds)
    table.add_mean()
    cases = {
        name: awkward_cases(image, image + 20 * rng.standard_normal(image.shape))
        for name, image in images.items()
    }
    table = harness.Table("sigma 20, estimated", *next(iter(cases.values())), digits=2)
    for name, figures in cases.items():
        table.add(name, *figures.values())
    table.add_mean()


if __name__ == "__main__":
    main()
