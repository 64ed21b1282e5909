"""PSNR in dB on photographs with a camera's own noise, beside non-local means."""

from __future__ import annotations

import harness

import numpy as np
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio
from skimage.restoration import denoise_nl_means

import cdl_lightning as cdl


def psnr(estimate: np.ndarray, truth: np.ndarray) -> float:
    return float(peak_signal_noise_ratio(truth / 255, estimate / 255, data_range=1))


def non_local_means(image: np.ndarray) -> np.ndarray:
    return 255 * denoise_nl_means(image / 255, 5, 6, 0.025, sigma=0.02, channel_axis=-1)


def main() -> None:
    folder = harness.options(__doc__).data / "camera"
    paths = sorted(folder.glob("*_noisy.png"))
    if not paths:
        raise SystemExit(f"{folder} holds no pairs of NAME_noisy.png and NAME_clean.png")
    cdl.denoise(np.random.default_rng(0).random((64, 64)), 0.1)
    table = harness.Table(
        "camera", "noisy", "ours", "seconds", "non-local means", "seconds", digits=2
    )
    for path in paths:
        name = path.name.removesuffix("_noisy.png")
        noisy, clean = (
            np.asarray(Image.open(folder / f"{name}_{kind}.png").convert("RGB"))
            for kind in ("noisy", "clean")
        )
        ours, seconds = harness.timed(cdl.denoise, noisy)
        peer, peer_seconds = harness.timed(non_local_means, noisy)
        table.add(
            name, psnr(noisy, clean), psnr(ours, clean), seconds, psnr(peer, clean), peer_seconds
        )
    table.add_mean()


if __name__ == "__main__":
    main()
