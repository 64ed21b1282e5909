"""Denoising at sigma 25 and inpainting half the pixels: PSNR in dB beside the peers."""

from __future__ import annotations

import harness

import bm3d
import numpy as np
from skimage.restoration import inpaint_biharmonic

import cdl_lightning as cdl


def psnr(estimate: np.ndarray, truth: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / np.mean((estimate - truth) ** 2)))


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


if __name__ == "__main__":
    main()
