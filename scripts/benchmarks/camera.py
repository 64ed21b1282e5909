"""PSNR in dB on photographs with a camera's own noise, beside non-local means."""

from __future__ import annotations

from pathlib import Path

import harness

import numpy as np
from PIL import Image
from skimage.restoration import denoise_nl_means

import cdl_lightning as cdl


def read_photograph(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path).convert("RGB"))


def non_local_means(image: np.ndarray) -> np.ndarray:
    """scikit-image's denoiser, for an image with levels from 0 to 255."""
    return 255 * denoise_nl_means(
        image / 255, patch_size=5, patch_distance=6, h=0.025, sigma=0.02, channel_axis=-1
    )


def main() -> None:
    folder = harness.options(__doc__).data / "camera"
    noisy_paths = sorted(folder.glob("*_noisy.png"))
    if not noisy_paths:
        raise SystemExit(f"{folder} holds no pairs of NAME_noisy.png and NAME_clean.png")
    cdl.denoise(np.random.default_rng(0).random((64, 64)), sigma=0.1)  # This compiles the kernels.

    table = harness.Table(
        "camera", "noisy", "ours", "seconds", "non-local means", "seconds", digits=2
    )
    for noisy_path in noisy_paths:
        name = noisy_path.name.removesuffix("_noisy.png")
        noisy = read_photograph(noisy_path)
        clean = read_photograph(folder / f"{name}_clean.png")
        ours = harness.timed(cdl.denoise, noisy)
        peer = harness.timed(non_local_means, noisy)
        table.add(
            name,
            harness.psnr(noisy, clean),
            harness.psnr(ours.result, clean),
            ours.seconds,
            harness.psnr(peer.result, clean),
            peer.seconds,
        )
    table.add_mean()


if __name__ == "__main__":
    main()
